"""The layers of a response, from its bytes up to a reply or an error. No I/O.

`Decompressor` undoes the body's compression, `EventDecoder` cuts a stream into events, and a wire
format's `ReplyReader` builds the reply from their JSON. `read_error` reads what a server says in
place of a reply. httpx and httpx-sse could do the first two, but not within a limit on size.
"""

import re
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from eventgraph.core.events import Usage
from eventgraph.models.messages import Delta, Reply, StopReason

_PIECE_BYTES = 2**16
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Decompressor:
    """Undoes a `Content-Encoding`, a bounded piece at a time. Raises `zlib.error` if it cannot."""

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


# Server-sent events.


_BLANK_LINES = re.compile(rb"\n\n+")
_DATA = re.compile(r"^\ufeff?data(?:: ?(.*))?$", re.MULTILINE)
_NAME = re.compile(r"^\ufeff?event:(.*)$", re.MULTILINE)


class ServerEvent(NamedTuple):
    name: str
    data: str


class EventDecoder:
    """Turns a body into events, wherever its chunks happen to be cut.

    Lines end at CR and LF alone, and not at U+2028, which JSON strings may hold.
    """

    def __init__(self) -> None:
        self._unfinished = bytearray()
        self._after_cr = False

    def feed(self, chunk: bytes) -> Iterator[ServerEvent]:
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
                yield ServerEvent(names[-1].strip() if names else "", data)
        self._unfinished += rest

    def close(self) -> Iterator[ServerEvent]:
        """Yield a last event that lacks its closing blank line."""
        return self.feed(b"\r\r")


# Replies.


# One table serves all formats, since gateways pass on the word of the model behind them.
_STOP_WORDS: dict[StopReason, tuple[str, ...]] = {
    # `settle` makes "end" into "tool_calls" if the reply really has calls.
    "end": ("stop", "end_turn", "stop_sequence", "tool_calls", "tool_use"),
    "length": (
        "length",
        "model_length",
        "max_tokens",
        "max_output_tokens",
        "max_messages",
        "model_context_window_exceeded",
    ),
    "refusal": (
        "refusal",
        "content_filter",
        "content_filtered",
        "guardrail_intervened",
        "safety",
        "recitation",
        "prohibited_content",
        "blocklist",
        "spii",
    ),
}
_STOP_REASONS = {word: reason for reason, words in _STOP_WORDS.items() for word in words}

_TOKENS_MAX = 2**40


def reported_usage(*counts: int | None) -> Usage:
    """An impossible count, such as -1, is unreported: it would throw off every sum and budget."""
    usage = Usage(*(n if n is not None and 0 <= n < _TOKENS_MAX else None for n in counts))
    if usage.input_tokens is not None and usage.input_tokens < (cached := usage.cached_tokens or 0):
        return replace(usage, input_tokens=usage.input_tokens + cached)  # They were left out.
    return usage


def with_hidden_reasoning(usage: Usage, total: int | None) -> Usage:
    """Gemini and xAI count thinking in their `total` alone, where `Usage` has it in the output."""
    if usage.total_tokens is None or not usage.total_tokens < (total or 0) < _TOKENS_MAX:
        return usage
    hidden = (total or 0) - usage.total_tokens
    output = (usage.output_tokens or 0) + hidden
    return replace(usage, output_tokens=output, reasoning_tokens=usage.reasoning_tokens or hidden)


class ReplyReader(ABC):
    """Builds one reply from decoded JSON. A wrong shape raises `msgspec.ValidationError`."""

    may_hide_a_cut = False
    """Whether some servers of the format call a reply complete that the token limit has ended."""

    def __init__(self) -> None:
        self.deltas: list[Delta] = []
        """The text read since the caller last emptied this list."""
        self.called = False
        """Whether any part of a tool call has arrived."""
        self.ended = False
        """Whether the server has said that nothing follows."""
        self.paused = False
        """Whether the server wants the finished reply sent back, to go on with it."""
        self.complaint = ""
        """The server's reason for ending a reply that it could not use itself."""
        self.fingerprint = ""
        """What the server says of its own make."""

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
    # Gemini adds its own word after a colon.
    return _STOP_REASONS.get(word.lower().partition(":")[0], "other") if word else "end"


# Errors, whose shapes differ from one server to the next.


# An error in the middle of a reply has no HTTP status of its own, so its name stands for one.
_STATUS_BY_CODE = {
    "context_length_exceeded": 400,
    "data_residency_mismatch": 400,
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
_BAD_REQUEST = re.compile("^invalid_|image|policy")
"""Found in the other names that blame the request, which another attempt would not help."""
# Both vendors report an empty account with the status of a rate limit.
_OUT_OF_FUNDS = frozenset({"insufficient_quota", "enforced_spend_limit_reached"})


class ReportedError(NamedTuple):
    """An error as the server worded it."""

    message: str
    code: str | None = None
    status: int = 500
    out_of_funds: bool = False
    subject: str = ""
    """The parameter at fault, or what the model wrote that the server could not read."""


def is_error(data: object) -> bool:
    """Whether JSON that came with a successful status reports an error all the same."""
    match data:
        case {"object": "error"} | {"type": "error" | "response.failed"}:
            return True
    return isinstance(data, dict) and bool(data.get("error"))


def read_error(body: str) -> ReportedError:
    """Find the message and the code in `body`. If it has no known shape, it is the message."""
    try:
        data = msgspec.json.decode(body)
    except (msgspec.DecodeError, RecursionError):
        return ReportedError(body)
    match data:
        case (
            {"error": dict(error)}
            | [{"error": dict(error)}]
            | {"response": {"error": dict(error)}}
            | dict(error)
        ):
            return _reported(error, body)
    return ReportedError(body)


def _reported(error: dict[str, Any], body: str) -> ReportedError:
    message = str(error.get("message") or error.get("error") or error.get("detail") or body)
    match error:
        case {"metadata": {"raw": cause}} if cause:  # A gateway's own message says little.
            message += f": {cause}"
    code, details = error.get("code"), error.get("details")
    detail = details.get("error_code") if isinstance(details, dict) else None
    names = [name for name in (detail, code, error.get("type")) if isinstance(name, str)]
    statuses = [code] if isinstance(code, int) and 400 <= code < 600 else []
    statuses += [_STATUS_BY_CODE[name] for name in names if name in _STATUS_BY_CODE]
    statuses += [400 for name in names if _BAD_REQUEST.search(name)]
    return ReportedError(
        message,
        next(iter(names), None),
        next(iter(statuses), 500),
        not _OUT_OF_FUNDS.isdisjoint(names),
        str(error.get("failed_generation") or error.get("param") or ""),
    )


def is_transient(status: int, reported: ReportedError, headers: Mapping[str, str]) -> bool:
    """Whether the same request may succeed later."""
    if (advice := headers.get("x-should-retry")) in ("true", "false"):
        return advice == "true"
    if reported.out_of_funds:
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
