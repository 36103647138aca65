"""The spellings that a secret takes on its way into a log."""

import re
from base64 import b64encode, urlsafe_b64encode
from collections.abc import Iterable, Iterator
from html.entities import html5
from itertools import groupby
from typing import TypeAlias

from eventgraph.core.codec.shapes import is_text
from eventgraph.core.errors import InvalidArgument
from eventgraph.core.redacted import REDACTED

Span: TypeAlias = tuple[int, int]

_SECRET_CHARS_MIN = 4
_PART_CHARS_MIN = 8  # A shorter part of a secret could be anything.
_PART_CHARS_MAX = 256
_OWN_WORDS = (
    *("kwargs", "model_request", "messages", "role", "system", "user", "assistant"),
    *("content", "tool_calls", "tool_call_id", "name", "arguments"),
)
_ESCAPE_CHARS_MAX = 32
_SLASHES_MAX = 8  # What quoting three times over makes of one.
_SLASH = r"(?:\\|%(?:25)?5[Cc])"
_SHORT_FORMS = {
    " ": r"\+|%2[Bb]",
    "'": r"""'\\*"'\\*"'|'\\+''""",  # Inside a shell's single quotes.
    **{char: _SLASH + letter for char, letter in zip("\b\f\n\r\t", "bfnrt", strict=True)},
}


class Secret:
    def __init__(self, text: str) -> None:
        if not is_text(text) or len(text.strip()) < _SECRET_CHARS_MIN or text in REDACTED:
            raise InvalidArgument(
                f"A secret is text of at least {_SECRET_CHARS_MIN} characters, and no part of "
                f"{REDACTED!r}. Nothing was changed."
            )
        if any(text in word for word in _OWN_WORDS):
            raise InvalidArgument(
                "The text is part of a word that effects and messages are stored with, which "
                "could not be read without it. Give a longer text. Nothing was changed."
            )
        self.text = text
        encoded = set(_encoded(text))
        escaped_chars = sum(1 if _is_plain(char) else _ESCAPE_CHARS_MAX for char in text)
        self.longest = max(escaped_chars, *map(len, encoded))
        self._whole = re.compile(f"{_escaped(text)}|{_any_of(encoded)}")
        self._cut = re.compile(f"{self._whole.pattern}|{_shortened(text)}")

    def spans(self, text: str) -> list[Span]:
        pattern = self._cut if "..." in text or "…" in text else self._whole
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


def _escaped(text: str) -> str:
    """A pattern for `text`, however Python, JSON, URLs, HTML or a shell quote it.

    Encoders disagree on which characters to escape, so each character may take any of its forms.
    """
    parts = []
    for char, repeats in groupby(text):
        count = len(list(repeats))
        if _is_plain(char):
            parts.append(char * count)
        elif char == "\\":  # As one run, since there are many ways to divide one.
            parts.append(f"(?:{'|'.join(_forms(char))}){{{count},{count * _SLASHES_MAX}}}")
        else:
            parts.append(f"(?:{_SLASH}{{0,{_SLASHES_MAX}}}(?:{'|'.join(_forms(char))})){{{count}}}")
    return "".join(parts)


def _is_plain(char: str) -> bool:
    return char.isascii() and char.isalnum()


def _forms(char: str) -> Iterator[str]:
    """Patterns for one character, longest first. They come after any number of backslashes."""
    code, data, slashes = ord(char), char.encode(), f"{_SLASH}{{1,{_SLASHES_MAX}}}"
    units = char.encode("utf-16-be").hex(" ", 2).split()
    names = [name.rstrip(";") for name, named in html5.items() if named == char]
    entities = dict.fromkeys([f"#0*{code}", f"#x0*{code:x}", *names])
    yield f"&(?:amp;)?(?i:{'|'.join(entities)});"
    yield "".join(f"%(?:25)?(?i:{byte:02x})" for byte in data)
    if char != "\\":
        escapes = [
            slashes.join(f"u{unit}" for unit in units),
            slashes.join(f"x{byte:02x}" for byte in data),
            f"x{code:02x}|u{code:08x}",
        ]
        yield f"{_SLASH}(?i:{'|'.join(escapes)})"
    if char in _SHORT_FORMS:
        yield _SHORT_FORMS[char]
    yield re.escape(char)


def _encoded(text: str) -> Iterator[str]:
    """As bytes (matched as Latin-1), in hex, and inside base64, as in a Basic credential."""
    data = text.encode()
    yield from (data.decode("latin-1"), data.hex(), data.hex().upper())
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
    return rf"(?:{beginnings})(?=\.\.\.|…)|(?:(?<=\.\.\.)|(?<=…))(?:{ends})"
