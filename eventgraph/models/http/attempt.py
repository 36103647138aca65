"""One HTTP exchange with a model, from the bytes received to a reply or an error. No I/O."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec

from eventgraph.models.errors import BrokenReply, ConnectionFailed, ErrorResponse, ModelError
from eventgraph.models.http.endpoint import Endpoint
from eventgraph.models.http.error_bodies import is_error, read_complaint, read_retry_after
from eventgraph.models.http.reader import ReplyReader
from eventgraph.models.http.sse import Event, EventDecoder
from eventgraph.models.reply import OnDelta, Reply

RESPONSE_BYTES_MAX = 256 * 2**20
_QUOTED_CHARS_MAX = 1000


class Attempt:
    """Is told what happens on a connection, and says what came of it.

    Whether a body is a stream is judged by its content: servers answer a request for a stream
    with plain JSON, and mislabel both.
    """

    def __init__(self, endpoint: Endpoint, reader: ReplyReader, on_delta: OnDelta | None) -> None:
        self._endpoint = endpoint
        self._reader = reader
        self._on_delta = on_delta
        self._decoder = EventDecoder()
        self._status = 0
        self._retry_after_s: float | None = None
        self._body = bytearray()
        self._size = 0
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
        self._status = status
        self._retry_after_s = read_retry_after(headers)

    def feed(self, chunk: bytes) -> None:
        """Take the next bytes of the body, and pass on the deltas that they complete."""
        self._size += len(chunk)
        if self._size > RESPONSE_BYTES_MAX:
            self._error = self._broken(f"is over {RESPONSE_BYTES_MAX} bytes long")
        if not self._is_stream:
            self._body += chunk
        if self._status < 300:
            self._read_events(self._decoder.feed(chunk))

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
        body = self._body.decode(errors="replace")
        if self._status >= 300:
            return self._error_response(body)
        self._read_events(self._decoder.close())
        if body and not (self._is_stream or self.done):
            self._read(self._reader.read_whole, body)
        if self._error is not None:
            return self._error
        reply = self._reader.finish()
        self._deliver()
        return reply or self._broken(f"ended before it was complete{self._failure}")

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
        return ErrorResponse(
            f"{self._endpoint} {verb} {status}: {self._quote(said.message) or '(no message)'}",
            status=status,
            code=said.code and self._quote(said.code),
            retry_after_s=self._retry_after_s,
            retryable=status in (408, 429) or status >= 500,
            # A time-out or a 5xx may come from a gateway whose model is still at work.
            maybe_accepted=in_reply or status in (408, 499) or status >= 500,
        )

    def _broken(self, problem: str) -> BrokenReply:
        return BrokenReply(f"The reply from {self._endpoint} {problem}")

    def _quote(self, text: str) -> str:
        # Redact first: the cut could leave half of a key.
        return self._endpoint.redact(text).strip()[:_QUOTED_CHARS_MAX]
