"""Undoing a body's compression, a bounded piece at a time."""

import zlib
from collections.abc import Iterator

_PIECE_BYTES = 2**16
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Unpacker:
    """Takes the value of `Content-Encoding`. What cannot be unpacked raises `zlib.error`."""

    def __init__(self, encoding: str = "") -> None:
        self.encoding = encoding.strip().lower()
        self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        if self.encoding not in ("gzip", "x-gzip", "deflate", "br", "zstd"):
            yield chunk  # Some servers put a character set there.
            return
        while True:
            if self._inflater.eof:  # A gzip body may be several, joined.
                self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
            yield (piece := self._inflater.decompress(chunk, _PIECE_BYTES))
            inflater = self._inflater
            chunk = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            if not chunk and len(piece) < _PIECE_BYTES:
                return
