"""Removing a secret from a log."""

from eventgraph.core.codec.wire import REDACTED
from eventgraph.debug.redaction.whole_log import Redaction, redact

__all__ = ["REDACTED", "Redaction", "redact"]
