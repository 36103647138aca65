"""One HTTP exchange with a model, from the bytes received to a reply or an error. No I/O."""

import zlib
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import msgspec

from eventgraph.models.errors import (
    BrokenReply,
    ConnectionFailed,
    ErrorResponse,
    ModelError,
    ReplyTooLarge,
)
from eventgraph.models.http.endpoint import Endpoint
from eventgraph.models.http.error_bodies import (
    is_error,
    is_passing,
    read_complaint,
    read_retry_after,
)
from eventgraph.models.http.reader import ReplyReader
from eventgraph.models.http.sse import Event, EventDecoder
from eventgraph.models.http.unpacking import Unpacker
from eventgraph.models.reply import OnDelta, Reply

_KEPT_BYTES_MAX = 2**20
"""Of a body that is needed only to word an error."""
_QUOTED_CHARS_MAX = 1000


class Attempt:
    """Is told what happens on a connection, and says what came of it.

    Whether a body is a stream is judged by its content: servers answer a request for a stream
    with plain JSON, and mislabel both.
    """

    def __init__(
        self, endpoint: Endpoint, reader: ReplyReader, on_delta: OnDelta | None, max_bytes: int
    ) -> None:
        self._endpoint = endpoint
        self._reader = reader
        self._on_delta = on_delta
        self._max_bytes = max_bytes
        self._unpacker = Unpacker()
        self._decoder = EventDecoder()
        self._status = 0
        self._headers: Mapping[str, str] = {}
        self._body = bytearray()
        self._opening = b""
        """The body's first byte that is not blank."""
        self._received = self._unpacked = 0
        self._is_stream = False
        self._failure = ""
        self._error: ModelError | None = None
        self.timed_out = False
        """Whether the request was sent and the server then fell silent."""
        self.spoke = False
        """Whether any of the model's text, or of a call, has arrived."""

    @property
    def done(self) -> bool:
        """Whether the rest of the body can be left unread."""
        return self._error is not None or self._reader.ended

    def begin(self, status: int, headers: Mapping[str, str]) -> None:
        """Take the head of the response. Header names are looked up in lower case."""
        self._status, self._headers = status, headers
        self._unpacker = Unpacker(headers.get("content-encoding", ""))

    def feed(self, chunk: bytes) -> None:
        """Take the next bytes of the body, as sent, and pass on the deltas that they complete."""
        self._received += len(chunk)
        for piece in self._unpack(chunk):
            self._unpacked += len(piece)
            if max(self._received, self._unpacked) > self._max_bytes:
                self._error = self._too_large()
            else:
                self._take(piece)
            if self.done:
                return

    def fail(self, reason: str, *, sent: bool, timed_out: bool) -> None:
        """Take the failure of the connection. `sent` is False if no request can have left."""
        self._failure = f": {self._quote(reason)}"
        self.timed_out = sent and timed_out
        if not self._status:
            problem = "No response from" if sent else "Cannot connect to"
            message = f"{problem} {self._endpoint}{self._failure}"
            self._error = ConnectionFailed(message, maybe_accepted=sent)

    def outcome(self) -> Reply | ModelError:
        """Say what came of the exchange, once it is over."""
        if isinstance(self._error, ReplyTooLarge):
            return self._error
        if self._status >= 300:
            return self._error_response(self._text())
        self._read_events(self._decoder.close())
        if self._body and not (self._is_stream or self.done):
            self._read(self._reader.read_whole, self._text())
        if self._error is not None:
            return self._error
        reply = self._reader.finish()
        self._deliver()
        return reply or self._broken(f"ended before it was complete{self._failure}")

    def _unpack(self, chunk: bytes) -> Iterator[bytes]:
        try:
            yield from self._unpacker.feed(chunk)
        except zlib.error as problem:
            encoding = self._unpacker.encoding
            self._error = self._broken(f"is packed as {encoding} and cannot be unpacked: {problem}")

    def _take(self, piece: bytes) -> None:
        self._opening = self._opening or piece.lstrip(b" \t\r\n" + BOM_UTF8)[:1]
        is_reply = self._status < 300
        is_whole = is_reply and self._opening == b"{"
        if is_whole or (not self._is_stream and len(self._body) < _KEPT_BYTES_MAX):
            self._body += piece
        if is_reply and not is_whole:
            self._read_events(self._decoder.feed(piece))

    def _text(self) -> str:
        return self._body.decode("utf-8-sig", errors="replace")

    def _read_events(self, events: Iterable[Event]) -> None:
        for name, data in events:
            self._is_stream = True
            if self.done:
                break
            if name == "error":
                self._error = self._error_response(data)
            elif data.strip() == "[DONE]":
                self._reader.ended = True
            else:
                self._read(self._reader.read_event, data)

    def _read(self, read: Callable[[Any], None], text: str) -> None:
        try:
            data = msgspec.json.decode(text)
            if is_error(data):
                self._error = self._error_response(text)
            else:
                read(data)
        except (msgspec.DecodeError, RecursionError) as problem:
            detail = self._failure or f": {self._quote(f'{problem}, in {text}')}"
            self._error = self._broken(f"cannot be read{detail}")
        self._deliver()

    def _deliver(self) -> None:
        deltas, self._reader.deltas = self._reader.deltas, []
        self.spoke |= self._reader.called
        for delta in deltas:
            if delta.text or delta.reasoning:
                self.spoke = True
                if self._on_delta is not None:
                    self._on_delta(delta)

    def _error_response(self, body: str) -> ErrorResponse:
        said = read_complaint(body)
        in_reply = self._status < 300
        status = said.status if in_reply else self._status
        verb = "broke off its reply with error" if in_reply else "answered"
        message = f"{self._endpoint} {verb} {status}: {self._quote(said.message) or '(no message)'}"
        if status in (401, 403) and self._endpoint.key_advice:
            message += f"\n{self._endpoint.key_advice}"
        return ErrorResponse(
            message,
            status=status,
            code=said.code and self._quote(said.code),
            retry_after=read_retry_after(self._headers),
            retryable=is_passing(status, said, {} if in_reply else self._headers),
            # A time-out or a 5xx may come from a gateway whose model is still at work.
            maybe_accepted=in_reply or status in (408, 499) or status >= 500,
        )

    def _broken(self, problem: str) -> BrokenReply:
        return BrokenReply(f"The reply from {self._endpoint} {problem}")

    def _too_large(self) -> ReplyTooLarge:
        status = f", which has status {self._status}," if self._status >= 300 else ""
        return ReplyTooLarge(
            f"The reply from {self._endpoint}{status} is over {self._max_bytes:,} bytes long. "
            "If that is intended, raise the provider's `max_reply_bytes`.",
            limit=self._max_bytes,
        )

    def _quote(self, text: str) -> str:
        # Redact first: the cut could leave half of a key.
        return self._endpoint.redact(text).strip()[:_QUOTED_CHARS_MAX]
