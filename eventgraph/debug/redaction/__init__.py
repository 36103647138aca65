"""Removing a secret from a log."""

from eventgraph.core.redacted import REDACTED
from eventgraph.debug.redaction.whole_log import Redaction, redact

__all__ = ["REDACTED", "Redaction", "redact"]
