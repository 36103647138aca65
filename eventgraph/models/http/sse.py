"""Decoding server-sent events, without I/O."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_BLANK_LINES = re.compile(rb"\n\n+")
_DATA = re.compile(r"^\ufeff?data(?:: ?(.*))?$", re.MULTILINE)
_NAME = re.compile(r"^\ufeff?event:(.*)$", re.MULTILINE)


class Event(NamedTuple):
    name: str
    data: str


class EventDecoder:
    """Turns a body into events, wherever its chunks happen to be cut.

    Lines end at CR and LF alone, and not at U+2028, which JSON strings may hold.
    """

    def __init__(self) -> None:
        self._unfinished = bytearray()
        self._after_cr = False

    def feed(self, chunk: bytes) -> Iterator[Event]:
        """Yield the events that `chunk` completes."""
        if not chunk:
            return
        rest = chunk.removeprefix(b"\n") if self._after_cr else chunk
        self._after_cr = chunk.endswith(b"\r")
        rest = rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if self._unfinished.endswith(b"\n"):  # It may be half of a blank line.
            del self._unfinished[-1]
            rest = b"\n" + rest
        *finished, rest = _BLANK_LINES.split(rest)
        for end in finished:
            self._unfinished += end
            text = self._unfinished.decode(errors="replace")
            self._unfinished.clear()
            if data := "\n".join(_DATA.findall(text)):
                names = _NAME.findall(text)
                yield Event(names[-1].strip() if names else "", data)
        self._unfinished += rest

    def close(self) -> Iterator[Event]:
        """Yield a last event that lacks its closing blank line."""
        return self.feed(b"\r\r")
