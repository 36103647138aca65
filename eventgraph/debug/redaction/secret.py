"""The spellings that a secret takes on its way into a log."""

import json
import re
from base64 import b64encode, urlsafe_b64encode
from collections.abc import Iterable, Iterator
from typing import TypeAlias
from urllib.parse import quote, quote_plus

from eventgraph.core.codec.shapes import is_text
from eventgraph.core.errors import InvalidArgument

REDACTED = "[REDACTED]"
"""What stands in a stored string where a secret, or a piece of one, stood."""

Span: TypeAlias = tuple[int, int]

_SECRET_CHARS_MIN = 4
_PART_CHARS_MIN = 8  # A shorter part of a secret could be anything.
_PART_CHARS_MAX = 256


class Secret:
    def __init__(self, text: str) -> None:
        if not is_text(text) or len(text.strip()) < _SECRET_CHARS_MIN or text in REDACTED:
            raise InvalidArgument(
                f"A secret is text of at least {_SECRET_CHARS_MIN} characters, and no part of "
                f"{REDACTED!r}. Nothing was changed."
            )
        self.text = text
        spellings = {*_escaped({text, *_escaped([text])}), *_encoded(text)}
        self.longest = max(map(len, spellings))
        self._whole = re.compile(_any_of(spellings))
        self._cut = re.compile(f"{self._whole.pattern}|{_shortened(text)}")

    def spans(self, text: str) -> list[Span]:
        pattern = self._cut if "..." in text else self._whole
        return [match.span() for match in pattern.finditer(text)]

    def hide(self, text: str) -> str:
        return blank(text, self.spans(text))


def blank(text: str, spans: Iterable[Span]) -> str:
    """`text` with `REDACTED` in place of each span. Spans may overlap."""
    kept, reached = [], 0
    for start, stop in sorted(spans):
        if start >= reached:
            kept += [text[reached:start], REDACTED]
        reached = max(reached, stop)
    return "".join([*kept, text[reached:]])


def _any_of(spellings: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))


def _escaped(texts: Iterable[str]) -> Iterator[str]:
    """As Python, JSON and URLs quote them."""
    for text in texts:
        yield text
        for literal in (repr(text)[1:-1], ascii(text)[1:-1], repr(text.encode())[2:-1]):
            yield literal
            yield re.sub(r"\\?'", r"\\'", literal)  # As in a longer text with both quotes.
        for string in (json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]):
            yield string
            yield string.replace("/", r"\/")
        yield from (quote(text), quote(text, safe=""), quote_plus(text))


def _encoded(text: str) -> Iterator[str]:
    """As bytes, which are matched as Latin-1, and inside base64, as in a Basic credential."""
    data = text.encode()
    yield data.decode("latin-1")
    yield text.encode("utf-16-le").decode("latin-1")
    for skipped in range(3):  # Only whole groups of three bytes are free of their neighbours.
        groups = data[skipped:][: (len(data) - skipped) // 3 * 3]
        if len(groups) >= _PART_CHARS_MIN:
            yield from (b64encode(groups).decode(), urlsafe_b64encode(groups).decode())


def _shortened(text: str) -> str:
    """A pattern for the beginning or end of `text` beside "...", as errors abbreviate values."""
    lengths = range(_PART_CHARS_MIN, min(len(text), _PART_CHARS_MAX))
    beginnings = _any_of({text, *(text[:length] for length in lengths)})
    ends = _any_of({text, *(text[-length:] for length in lengths)})
    return rf"(?:{beginnings})(?=\.\.\.)|(?<=\.\.\.)(?:{ends})"
