"""One attempt at a model call over HTTP, as a state machine that does no I/O.

An `HttpExchange` is given the response of an `Endpoint` as it arrives, and gives a reply or an
error. Whoever has a response's bytes can use it, with the reader of their format.
"""

import re
import zlib
from codecs import BOM_UTF8
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from ipaddress import ip_address
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

import msgspec

from eventgraph.core.errors import InvalidArgument
from eventgraph.models.http.reading import (
    Decompressor,
    EventDecoder,
    ReplyReader,
    ServerEvent,
    is_error,
    is_transient,
    read_error,
    read_retry_after,
)
from eventgraph.models.messages import OnDelta, Reply
from eventgraph.models.provider import (
    BrokenReply,
    ConnectionFailed,
    ErrorResponse,
    ModelError,
    ReplyTooLarge,
)
from eventgraph.models.vendors import ADVICE, says

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_SECRET_NAME = re.compile(r"auth|key|token|secret|cookie|sig", re.IGNORECASE)
_PLACEHOLDER_CHARS_MAX = 7
_KEPT_BYTES_MAX = 2**20
"""How much is kept of a body that is needed only to word an error."""
_QUOTED_CHARS_MAX = 1000


class Endpoint:
    """A URL and its headers. `str` gives the URL without credentials or query.

    Raises `InvalidArgument`, which quotes neither, if they cannot be sent. `key_advice` is added
    to the error if the server demands a key.
    """

    def __init__(
        self, base_url: str, path: str, headers: Mapping[str, str], key_advice: str = ""
    ) -> None:
        self.key_advice = key_advice
        base = _split(base_url)
        self._parts = base._replace(path=_join(base.path, path))
        self.base = f"{base.scheme}://{base.netloc.rpartition('@')[2]}{base.path.rstrip('/')}"
        self.url = self._parts.geturl()
        self.host = base.hostname or ""
        self.headers = {name.lower(): _checked(name, value) for name, value in headers.items()}

    def __str__(self) -> str:
        scheme, location, path, *_ = self._parts
        return f"{scheme}://{location.rpartition('@')[2]}{path}"

    def redact(self, text: str) -> str:
        """Return `text` without the credentials, which some servers quote in their errors."""
        for secret in sorted(self._secrets(), key=len, reverse=True):
            pattern = re.escape(secret)
            if len(secret) <= _PLACEHOLDER_CHARS_MAX:  # A key such as "x" is in many words.
                pattern = rf"(?<!\w){pattern}(?!\w)"
            text = re.sub(pattern, "[redacted]", text)
        return text

    def _secrets(self) -> set[str]:
        named = [*self.headers.items(), *parse_qsl(self._parts.query)]
        secrets = {value.rpartition(" ")[2] for name, value in named if _SECRET_NAME.search(name)}
        return {*secrets, unquote(self._parts.password or "")} - {""}


def is_https_to(url: str, hosts: Collection[str]) -> bool:
    """Whether `url` names exactly one of `hosts`, over HTTPS on its usual port.

    All that precedes the path must match, so that no parser of URLs can find another host in it.
    """
    parts = _split(url)
    return parts.scheme == "https" and parts.netloc.lower().removesuffix(":443") in hosts


def is_loopback(host: str) -> bool:
    """Whether `host` is this machine, where no proxy could reach it."""
    try:
        address = ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def _split(url: str) -> SplitResult:
    try:
        parts = urlsplit(url.strip())
        host = (parts.hostname or "").encode("idna")  # A socket would raise on "a..b".
        if parts.scheme in ("http", "https") and host and parts.port != 0:
            return parts
    except ValueError:
        pass
    raise InvalidArgument("base_url must be an HTTP URL, such as 'http://localhost:11434/v1'.")


def _join(base: str, path: str) -> str:
    """Append `path`, without doubling a version that `base` already ends with."""
    return (base.rstrip("/") + path).replace("/v1/v1/", "/v1/")


def _checked(name: str, value: str) -> str:
    value = value.strip()
    if not (_HEADER_NAME.fullmatch(name) and value.isascii() and value.isprintable()):
        raise InvalidArgument("The API key and the headers must be printable ASCII, on one line.")
    return value


class HttpExchange:
    """One attempt at a call: it is told what happens on a connection, and says what came of it.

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
        self._decompressor = Decompressor()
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
        self.has_output = False
        """Whether any of the model's text, or of a call, has arrived."""
        self.complaint = ""
        """All that the server said of an error, without credentials."""

    @property
    def done(self) -> bool:
        """Whether the rest of the body can be left unread."""
        return self._error is not None or self._reader.ended

    def begin(self, status: int, headers: Mapping[str, str]) -> None:
        """Take the head of the response. Header names are looked up in lower case."""
        self._status, self._headers = status, headers
        self._decompressor = Decompressor(headers.get("content-encoding", ""))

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
            yield from self._decompressor.feed(chunk)
        except zlib.error as problem:
            encoding = self._decompressor.encoding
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

    def _read_events(self, events: Iterable[ServerEvent]) -> None:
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
        self.has_output |= self._reader.called
        for delta in deltas:
            if delta.text or delta.reasoning:
                self.has_output = True
                if self._on_delta is not None:
                    self._on_delta(delta)

    def _error_response(self, body: str) -> ErrorResponse:
        reported = read_error(body)
        in_reply = self._status < 300
        status = reported.status if in_reply else self._status
        verb = "broke off its reply with error" if in_reply else "answered"
        message = (
            f"{self._endpoint} {verb} {status}: {self._quote(reported.message) or '(no message)'}"
        )
        said = reported.message, reported.code or "", reported.subject
        self.complaint = " ".join(filter(None, map(self._quote, said)))
        message += "".join(
            f"\n{tip}" for words, tip in ADVICE.items() if says(words, self.complaint)
        )
        if status in (401, 403) and self._endpoint.key_advice:
            message += f"\n{self._endpoint.key_advice}"
        return ErrorResponse(
            message,
            status=status,
            code=reported.code and self._quote(reported.code),
            retry_after=read_retry_after(self._headers),
            retryable=is_transient(status, reported, {} if in_reply else self._headers),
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
