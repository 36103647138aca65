"""The mark that redaction leaves in place of a secret, and what text with that mark stands for."""

from typing import Any

REDACTED = "[REDACTED]"
"""What stands in a stored string where a secret, or a piece of one, stood."""
REDACTION_NAMESPACE = "eventgraph.redaction"
"""That of the extension event with which a redaction ends each thread that it changed."""


def stands_for(stored: Any, text: Any) -> bool:
    """Whether `stored` is `text` with some spans redacted. Both are strings, or both bytes."""
    first, *middle = stored.split(REDACTED if isinstance(stored, str) else REDACTED.encode())
    if not middle:
        return False
    last, position = middle.pop(), len(first)
    for piece in middle:
        if (position := text.find(piece, position)) < 0:
            return False
        position += len(piece)
    return bool(text.startswith(first) and text[position:].endswith(last))
