"""Decoding server-sent events, without I/O."""

from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import NamedTuple


class Event(NamedTuple):
    name: str
    data: str


class EventDecoder:
    """Turns a body into events, wherever its chunks happen to be cut.

    It splits bytes and not text, since text also breaks at U+2028, which JSON strings may hold.
    """

    def __init__(self) -> None:
        self._line = bytearray()
        self._after_cr = False
        self._name = ""
        self._data: list[str] = []

    def feed(self, chunk: bytes) -> Iterator[Event]:
        """Yield the events that `chunk` completes."""
        for line in self._lines(chunk):
            field, _, value = line.partition(":")
            if field == "data":
                self._data.append(value.removeprefix(" "))
            elif field == "event":
                self._name = value.strip()
            elif not line:
                event = Event(self._name, "\n".join(self._data))
                self._name, self._data = "", []
                if event.data:
                    yield event

    def close(self) -> Iterator[Event]:
        """Yield a last event that lacks its closing blank line."""
        return self.feed(b"\r\r")

    def _lines(self, chunk: bytes) -> Iterator[str]:
        for piece in chunk.splitlines(keepends=True):
            ends_split_crlf = self._after_cr and piece == b"\n"
            self._after_cr = piece.endswith(b"\r")
            self._line += piece.rstrip(b"\r\n")
            if piece.endswith((b"\r", b"\n")) and not ends_split_crlf:
                yield self._line.removeprefix(BOM_UTF8).decode(errors="replace")
                self._line.clear()
