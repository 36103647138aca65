"""Removing a secret from a log.

A secret is found:

- In values, dict keys, initial values, questions, answers, effects, progress, errors and
  tracebacks, also of deleted threads that forks stand on.
- Spelled as itself, composed or decomposed, and with or without invisible marks such as a
  zero-width space; Python, JSON, URL, HTML or shell escapes, also mixed and nested; bytes; hex;
  base64 (but for up to two bytes at each end); its beginning or end beside `...` or `…`.
- Split across a task's progress, the events of a recorded response, a channel's writes, a list's
  items, or the versions of a growing text. Each piece becomes `[REDACTED]`. In the first two, other
  strings may come between the pieces, and the stream may break off in the secret's second half.

Case counts. A redaction is refused, and nothing changes, if an affected thread is running or any is
damaged. So is a secret that is under 4 characters, is in a thread's or graph's names, or is stored
as a number, UUID or date. Each changed thread ends with an extension event in the namespace
`eventgraph.redaction`, which lists the changed positions.
"""

from eventgraph.core.codec.wire import REDACTED
from eventgraph.debug.redaction.whole_log import Redaction, redact

__all__ = ["REDACTED", "Redaction", "redact"]
