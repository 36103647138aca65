"""Memory across threads: items under a namespace and a key, kept as the events of one ledger.

`calls` has what a user can ask, `shared` answers it from the ledger, `index` is the cache that
makes it quick, `words` cuts up text, and `postings` ranks by it. `engine/memory.py` serves a task.
"""
