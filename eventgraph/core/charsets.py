"""A user's file as text, and that text as bytes again in the file's own encoding."""

import codecs
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatch

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "cp1251", "cp932", "cp949", "gb18030"]
"""The likeliest first, to settle a tie. Given all, the library takes rare look-alikes for them."""

_MARKS = {
    codecs.BOM_UTF32_LE: "utf_32_le",  # It begins with the mark of UTF-16, so it comes first.
    codecs.BOM_UTF32_BE: "utf_32_be",
    codecs.BOM_UTF16_LE: "utf_16_le",
    codecs.BOM_UTF16_BE: "utf_16_be",
    codecs.BOM_UTF8: "utf_8",
}


class TextFile(NamedTuple):
    """A file's text with its line ends as they are, and how it is stored."""

    text: str = ""
    encoding: str = "utf_8"
    mark: bytes = b""
    """The byte-order mark."""

    def encode(self, text: str) -> bytes:
        """Other text, stored as this file is. Raises `UnicodeEncodeError`."""
        return self.mark + text.encode(self.encoding)


def as_unicode_file(data: bytes) -> TextFile | None:
    """None unless the file is text in UTF-8, or in the encoding of its byte-order mark."""
    mark = next((mark for mark in _MARKS if data.startswith(mark)), b"")
    encoding = _MARKS.get(mark, "utf_8")
    with suppress(UnicodeDecodeError):
        if "\0" not in (text := data[len(mark) :].decode(encoding)):
            return TextFile(text, encoding, mark)
    return None


def as_text_file(data: bytes) -> TextFile | None:
    """None if the file is binary."""
    if (file := as_unicode_file(data)) or data.startswith(tuple(_MARKS)) or b"\0" in data:
        return file
    match = _likeliest([data])
    return None if match is None else TextFile(str(match), match.encoding)


def decode_text(data: bytes, *, is_whole: bool = True) -> str | None:
    """A user's file as text, from Unicode or a common Windows encoding. None if it is binary.

    Unless `is_whole`, `data` is the file's beginning, and may end inside a character.
    """
    # A character has up to four bytes, and one that is cut would rule the right encoding out.
    match = _likeliest([data] if is_whole else [data[: len(data) - cut] for cut in range(4)])
    return None if match is None else str(match)


def _likeliest(readings: list[bytes]) -> "CharsetMatch | None":
    from charset_normalizer import from_bytes  # It is slow to import.

    found = (from_bytes(each, cp_isolation=_ENCODINGS, threshold=1) for each in readings)
    matches = sorted(match for each in found for match in each)
    # Text is hardly ever valid UTF-8 by chance, however odd the library finds its words.
    likely = [match for match in matches if match.encoding == "utf_8" or not matches[0] < match]
    return min(likely, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
