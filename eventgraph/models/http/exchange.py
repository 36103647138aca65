"""One model call over its attempts: when to try again, and after how long. No I/O."""

import random
import re
import time
import zlib
from abc import ABC, abstractmethod
from codecs import BOM_UTF8
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import mktime_tz, parsedate_tz
from ipaddress import ip_address
from typing import Any, NamedTuple
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

import msgspec
from msgspec.structs import replace

from eventgraph.core.errors import InvalidArgument
from eventgraph.core.events import Usage
from eventgraph.models.messages import Delta, OnDelta, Reply, Request, StopReason, settle
from eventgraph.models.provider import (
    BrokenReply,
    ConnectionFailed,
    ErrorResponse,
    ModelError,
    ReplyTooLarge,
)

# Where requests go, with the secrets that it takes to get there.


_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_SECRET_NAME = re.compile(r"auth|key|token|secret|cookie|sig", re.IGNORECASE)
_PLACEHOLDER_CHARS_MAX = 7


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


# Reading the errors that servers report, whose shapes differ from one to the next.


# Once a reply has begun its status is spent, and only its name tells an error's kind.
_STATUS_BY_CODE = {
    "invalid_request_error": 400,
    "context_length_exceeded": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "conflict_error": 409,
    "request_too_large": 413,
    "insufficient_quota": 429,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "timeout_error": 504,
    "overloaded_error": 529,
}
# Both vendors report an empty account with the status of a rate limit.
_OUT_OF_FUNDS = frozenset({"insufficient_quota", "enforced_spend_limit_reached"})


class Complaint(NamedTuple):
    """What a server said was wrong."""

    message: str
    code: str | None = None
    status: int = 500
    out_of_funds: bool = False


def is_error(data: object) -> bool:
    """Whether JSON that came with a successful status reports an error all the same."""
    return isinstance(data, dict) and (bool(data.get("error")) or data.get("object") == "error")


def read_complaint(body: str) -> Complaint:
    """Find the message and the code in `body`. If it has no known shape, it is the message."""
    try:
        data = msgspec.json.decode(body)
    except (msgspec.DecodeError, RecursionError):
        return Complaint(body)
    match data:
        case {"error": dict(error)} | [{"error": dict(error)}] | dict(error):
            message = error.get("message") or error.get("error") or error.get("detail") or body
            code, kind = error.get("code"), error.get("type")
            details = error.get("details")
            detail = details.get("error_code") if isinstance(details, dict) else None
            names = [name for name in (detail, code, kind) if isinstance(name, str)]
            statuses = [code] if isinstance(code, int) and 400 <= code < 600 else []
            statuses += [_STATUS_BY_CODE[name] for name in names if name in _STATUS_BY_CODE]
            name, status = next(iter(names), None), next(iter(statuses), 500)
            return Complaint(str(message), name, status, not _OUT_OF_FUNDS.isdisjoint(names))
    return Complaint(body)


def is_passing(status: int, said: Complaint, headers: Mapping[str, str]) -> bool:
    """Whether the same request may succeed later."""
    if (advice := headers.get("x-should-retry")) in ("true", "false"):
        return advice == "true"
    if said.out_of_funds:
        return read_retry_after(headers) is not None
    return status in (408, 409, 429) or status >= 500


def read_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the seconds that a response asks its client to wait, if it does."""
    for name, unit_s in ("retry-after-ms", 0.001), ("retry-after", 1.0):
        with suppress(KeyError, ValueError):
            return max(0.0, float(headers[name]) * unit_s)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(0.0, mktime_tz(date) - time.time())
    return None


# Decoding server-sent events, without I/O.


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


# Undoing a body's compression, a bounded piece at a time.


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


# What a wire format supplies in order to have its replies read.


# One table serves both formats, since gateways pass on the word of the model behind them.
_STOP_WORDS: dict[StopReason, tuple[str, ...]] = {
    # Whether there are calls is better told from the calls.
    "end": ("stop", "end_turn", "stop_sequence", "tool_calls", "tool_use"),
    "length": (
        "length",
        "model_length",
        "max_tokens",
        "max_output_tokens",
        "model_context_window_exceeded",
    ),
    "refusal": (
        "refusal",
        "content_filter",
        "content_filtered",
        "guardrail_intervened",
        "safety",
        "recitation",
    ),
}
_STOP_REASONS = {word: reason for reason, words in _STOP_WORDS.items() for word in words}

_TOKENS_MAX = 2**40


def reported_usage(*counts: int | None) -> Usage:
    """An impossible count, such as -1, is unreported: it would throw off every sum and budget."""
    return Usage(*(n if n is not None and 0 <= n < _TOKENS_MAX else None for n in counts))


class ReplyReader(ABC):
    """Builds one reply from decoded JSON. A wrong shape raises `msgspec.ValidationError`."""

    def __init__(self) -> None:
        self.deltas: list[Delta] = []
        """The text read since the caller last emptied this list."""
        self.called = False
        """Whether any part of a tool call has arrived."""
        self.ended = False
        """Whether the server has said that nothing follows."""

    @abstractmethod
    def read_event(self, data: object) -> None:
        """Take the next event of a stream."""

    @abstractmethod
    def read_whole(self, data: object) -> None:
        """Take a reply that came in one piece."""

    @abstractmethod
    def finish(self) -> Reply | None:
        """Return the reply, or None if what was read falls short of one."""


def stop_reason_of(word: str | None) -> StopReason:
    """Translate a server's reason for stopping. Some servers give none for a whole reply."""
    return _STOP_REASONS.get(word.lower(), "other") if word else "end"


# One HTTP exchange with a model, from the bytes received to a reply or an error. No I/O.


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


# One model call over its attempts: when to try again, and after how long. No I/O.


WAIT_S_MAX = 60.0


@dataclass(frozen=True)
class Patience:
    """How long and how often a provider tries, and how much it reads."""

    timeout: float
    retries: int
    backoff: float
    max_reply_bytes: int


@dataclass(repr=False)
class Call:
    """A driver makes an `attempt`, has it `judge`d, and either has its reply or waits to repeat."""

    request: Request
    body: bytes
    endpoint: Endpoint
    patience: Patience
    new_reader: Callable[[], ReplyReader]
    on_delta: OnDelta | None
    _attempts: int = field(default=0, init=False)
    _maybe_accepted: bool = field(default=False, init=False)

    def attempt(self) -> Attempt:
        """Begin the next attempt."""
        self._attempts += 1
        return Attempt(
            self.endpoint, self.new_reader(), self.on_delta, self.patience.max_reply_bytes
        )

    @property
    def is_on_last_attempt(self) -> bool:
        """If so, it must not risk a used connection, which the server may be closing."""
        return self._attempts > self.patience.retries

    def judge(self, attempt: Attempt) -> Reply | float:
        """Return the reply, or the seconds to wait before another attempt, or raise the error."""
        outcome = attempt.outcome()
        if isinstance(outcome, Reply):
            reply = replace(outcome, model=outcome.model or self.request.model)
            return settle(reply, self.request.messages)
        self._maybe_accepted |= outcome.maybe_accepted
        if self._may_retry(attempt, outcome):
            return self._backoff_s() if outcome.retry_after is None else outcome.retry_after
        outcome.maybe_accepted = self._maybe_accepted
        outcome.attempts = self._attempts
        raise outcome

    def _may_retry(self, attempt: Attempt, error: ModelError) -> bool:
        # A model that was at work gets paid, so only the caller may choose to ask it again.
        was_at_work = attempt.spoke or attempt.timed_out or isinstance(error, BrokenReply)
        return (
            error.retryable
            and not was_at_work
            and not self.is_on_last_attempt
            and (error.retry_after or 0) <= WAIT_S_MAX
        )

    def _backoff_s(self) -> float:
        doubled_s = self.patience.backoff * 2.0 ** min(self._attempts - 1, 32)
        return min(doubled_s, WAIT_S_MAX) * random.uniform(0.5, 1)
