"""A thread's folder: recording what changes in it, and writing what the log has back to disk."""
