"""One request as an effect: what is logged of each way that it can end, and what the caller gets.

    What happened                                   Logged as      The caller gets
    a whole response                                its result     the response
    an error status, or a reply that broke off      a failure      the response
    a lost connection, where resending is harmless  a failure      httpx2's error
    a lost connection, where it is not              in doubt       a pause, and a question

A failure is given again when the task runs again, so an SDK's retries keep their places. If the
task failed with it, the engine forgets it, and `recover` sends the request anew.

An `Exchange` does no I/O, so the sync and the async client share every decision.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import httpx2
import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from eventgraph.core.errors import InDoubt, LimitExceeded
from eventgraph.engine.context import Context, effect_call
from eventgraph.engine.effects import EffectCall
from eventgraph.engine.failures import IndirectFailure
from eventgraph.integrations.http.credentials import Credentials, account_of, names_a_credential
from eventgraph.integrations.http.formats import WireRequest, read_model_request
from eventgraph.integrations.http.replies import ReplyParser, written
from eventgraph.integrations.http.requests import SAFE_METHODS, logged_request, logged_url
from eventgraph.integrations.http.sessions import note_recalled
from eventgraph.integrations.prompts import model_call
from eventgraph.models.messages import Message, Reply, settle

BODY_BYTES_MAX = 64 * 2**20
"""The limit on a request's body, and on a response's once it is unpacked."""

_UNSENT = (
    httpx2.ConnectError,
    httpx2.ConnectTimeout,
    httpx2.PoolTimeout,
    httpx2.ProxyError,
    httpx2.UnsupportedProtocol,
    httpx2.LocalProtocolError,
)
_UNPACKED = frozenset({"gzip", "deflate", "br", "zstd"})
_EVENT_ENDS = (b"\n\n", b"\r\n\r\n")


class LoggedResponse(Struct, frozen=True, omit_defaults=True):
    """The result of a request's effect. Its body is `text` if it is UTF-8, or else `data`."""

    status: int = 200
    headers: dict[str, str] = {}
    text: str = ""
    data: bytes = b""
    url: str = ""
    """Where redirects led, if there were any."""
    partial: bool = False
    """Whether the caller closed it before its end."""
    cookies: list[str] = []
    """The names of the cookies that it set."""

    @property
    def content(self) -> bytes:
        return self.data or self.text.encode()


class RequestFailed(IndirectFailure):
    """What a request's effect raises. The caller gets its response, or httpx2's own error."""

    response: dict[str, Any] | None
    """The fields of a `LoggedResponse`, as far as one came."""
    error: str | None
    """The name of the error that ended the connection."""

    def __init__(self, message: str, response: LoggedResponse | None, error: str | None) -> None:
        super().__init__(message)
        self.response, self.error = asdict(response) if response else None, error


def too_large(what: str) -> LimitExceeded:
    return LimitExceeded(
        f"{what} is over the {BODY_BYTES_MAX:,} bytes that can be recorded. Move it with a plain "
        "client, inside a step that returns a file's name.",
        limit=BODY_BYTES_MAX,
    )


class Exchange:
    """A request of any API. Its effect's function calls `begin`, `feed` and `result` in turn."""

    drain_s: float | None = 1.0
    """How long a stream that its caller has closed gets to end by itself."""

    def __init__(
        self, ctx: Context, request: httpx2.Request, credentials: Credentials, *, stream: bool
    ) -> None:
        self._ctx, self.request, self.is_streamed = ctx, request, stream
        self.is_repeatable = request.method in SAFE_METHODS
        self.live: httpx2.Response | None = None
        """The server's response, unless the log answers."""
        self.relay: Callable[[bytes], object] | None = None
        """Takes the body of a successful response as it arrives, beginning with no bytes."""
        self.is_abandoned = False
        """Whether the caller has closed the response, and will wait for no more of it."""
        self._credentials, self._url = credentials, logged_url(request.url, credentials)
        self._body, self._relayed = bytearray(), 0
        self._is_partial = False
        self._logged: LoggedResponse | None = None
        self._failure: RequestFailed | None = None

    def effect(self, fetch: Callable[..., Any]) -> EffectCall:
        call = self._call(fetch)
        call.subject = partial(account_of, self.request)
        call.on_known = self._relay_logged
        return call

    def _call(self, fetch: Callable[..., Any]) -> EffectCall:
        key = f"http:{self.request.method} {self.request.url.host}"
        logged = logged_request(self.request, self._credentials)
        call = effect_call(
            self._ctx, "http", key, fetch, logged, self.is_repeatable, LoggedResponse
        )
        if (whole := self._credentials.with_whole_path(self._url)) != self._url:
            call.formerly = {**logged, "url": whole}
        return call

    # Inside the effect's function.

    def begin(self, response: httpx2.Response) -> None:
        self.live = response
        for each in *response.history, response:
            self._credentials.learn(each.request.headers, each.request.url)
            self._credentials.learn(each.headers, each.request.url)
        if self.relay and response.is_success:
            self.relay(b"")

    def feed(self, chunk: bytes) -> bool:
        """Take the next bytes of the body, unpacked. Says whether to read on."""
        if self.is_abandoned:
            self._is_partial = True
            return False
        if len(self._body) + len(chunk) > BODY_BYTES_MAX:
            error = too_large(f"The response to {self.request.method} {self._url}")
            raise error if self.is_repeatable else InDoubt(str(error))
        self._body += chunk
        return self._pass_on(chunk)

    @contextmanager
    def connection_errors(self) -> Iterator[None]:
        """Turns httpx2's errors, whose texts may quote credentials, into the effect's."""
        try:
            yield
        except httpx2.RequestError as error:
            if not self.is_abandoned:
                raise self._lost(error) from None
            self._is_partial = True

    def result(self) -> Any:
        assert self.live is not None
        if self.live.is_error:
            self._reject(f"was answered with status {self.live.status_code}.")
        return self._as_logged(self._credentials.hide_in_content)

    def _pass_on(self, chunk: bytes) -> bool:
        self._relay_up_to(len(self._body))
        return True

    def _relay_up_to(self, end: int) -> None:
        if self.relay and self.live and self.live.is_success and end > self._relayed:
            self.relay(bytes(self._body[self._relayed : end]))
            self._relayed = end

    def _lost(self, error: httpx2.RequestError) -> Exception:
        self._credentials.learn(error.request.headers, error.request.url)
        name = next(k.__name__ for k in type(error).__mro__ if hasattr(httpx2, k.__name__))
        message = self._described(f"ended with {name}: {error}")
        if self.is_repeatable or (isinstance(error, _UNSENT) and error.request is self.request):
            response = self._as_logged(self._credentials.hide_in_error) if self.live else None
            return RequestFailed(message, response, name)
        return InDoubt(message)

    def _reject(self, problem: str) -> NoReturn:
        response = self._as_logged(self._credentials.hide_in_error)
        raise RequestFailed(self._described(problem), response, None)

    def _described(self, problem: str) -> str:
        return f"{self.request.method} {self._url} {self._credentials.hide_in_text(problem)}"

    def _as_logged(self, hide: Callable[[bytes], bytes]) -> LoggedResponse:
        assert self.live is not None
        link, content = self._credentials.hide_in_link, hide(bytes(self._body))
        headers = _for_unpacked(self.live).items()
        response = LoggedResponse(
            self.live.status_code,
            {name: link(value) for name, value in headers if not names_a_credential(name)},
            url=link(str(self.live.url)) if self.live.history else "",
            partial=self._is_partial,
            cookies=self._cookies_set(),
        )
        try:
            return replace(response, text=content.decode())
        except UnicodeDecodeError:
            return replace(response, data=content)

    def _cookies_set(self) -> list[str]:
        assert self.live is not None
        responses = *self.live.history, self.live
        return sorted({cookie.name for each in responses for cookie in each.cookies.jar})

    # Once the effect has ended, or was found in the log.

    def _relay_logged(self, result: Any) -> None:
        """A stream's end waits for the steps that its reader calls, so its body cannot wait."""
        if self.relay and self.live is None:
            self.succeed(result)
            assert self._logged is not None
            early = self._logged.content[: self._relayable(self._logged.content)]
            self.relay(b"")
            self.relay(early)
            self._relayed = len(early)

    def _relayable(self, content: bytes) -> int:
        """How much of a whole body its caller could have read before the effect ended."""
        return len(content)

    def succeed(self, result: Any) -> None:
        self._logged = result
        if self.live is None:
            note_recalled(self._ctx, self.request, result.cookies)

    def fail(self, failure: RequestFailed) -> None:
        self._failure = failure
        self._logged = LoggedResponse(**failure.response) if failure.response else None

    def response(self, body: httpx2.SyncByteStream | httpx2.AsyncByteStream) -> httpx2.Response:
        """What the caller gets, of the live response or else of the logged one."""
        live, logged, request = self.live, self._logged, self.request
        if live:
            response = _RecordedResponse(live.status_code, headers=_for_unpacked(live), stream=body)
            response.history, response.next_request = live.history, live.next_request
            request = live.request
        elif logged:
            whole = self._credentials.with_whole_path
            # httpx2 takes only ASCII in headers that are given as text.
            headers = [(name.encode(), whole(v).encode()) for name, v in logged.headers.items()]
            response = _RecordedResponse(logged.status, headers=headers, stream=body)
            request = httpx2.Request(request.method, whole(logged.url)) if logged.url else request
            if self._failure:
                response.headers["retry-after-ms"] = "1"  # An SDK has waited once already.
        else:
            raise self._connection_error()
        response.request, response.logged_url = request, self._url
        response.failure = self._failure
        return response

    def rest(self) -> Iterator[bytes]:
        """The part of the body that was not relayed, and then the error that ended it, if any."""
        assert self._logged is not None
        if self.live is None:
            yield self._logged.content[self._relayed :]
        else:
            rest = bytes(self._body[self._relayed :])
            yield self._credentials.hide_in_error(rest) if self._failure else rest
        if self._failure and self._failure.error:
            raise self._connection_error()
        if self._logged.partial:
            message = f"The response from {self._url} was closed here when it was recorded."
            raise httpx2.ReadError(message, request=self.request)

    def _connection_error(self) -> httpx2.RequestError:
        assert self._failure is not None
        named = getattr(httpx2, self._failure.error or "", None)
        is_known = isinstance(named, type) and issubclass(named, httpx2.RequestError)
        kind: Any = named if is_known else httpx2.TransportError
        error: httpx2.RequestError = kind(str(self._failure), request=self.request)
        error.__cause__ = self._failure
        return error


class ModelExchange(Exchange):
    """A request to a model. Its effect is a model call, whose `Reply` carries the response."""

    drain_s = None  # It must end, and its tokens are paid for.

    def __init__(
        self,
        ctx: Context,
        request: httpx2.Request,
        credentials: Credentials,
        asked: WireRequest,
        *,
        stream: bool,
    ) -> None:
        super().__init__(ctx, request, credentials, stream=stream and asked.is_streamed)
        self.is_repeatable, self._asked = True, asked
        self._parser = ReplyParser(asked.format.new_reader())

    def _call(self, fetch: Callable[..., Any]) -> EffectCall:
        return model_call(self._ctx, fetch, self._asked.request)

    def _pass_on(self, chunk: bytes) -> bool:
        """A stream's last event is held back, so that the SDK sees no end that is not durable."""
        if not (self.live and self.live.is_success):
            return True
        for delta in self._parser.feed(chunk):
            if delta.reasoning:
                self._ctx.progress({"reasoning": delta.reasoning})
            if delta.text:
                self._ctx.progress(delta.text)
        if self._parser.is_over:
            return False
        start = max(len(self._body) - len(chunk) - len(_EVENT_ENDS[-1]), 0)
        self._relay_up_to(_end_of_events(self._body, start))
        return True

    def _cookies_set(self) -> list[str]:
        return []  # A model's API has no session: these are its load balancer's.

    def _relayable(self, content: bytes) -> int:
        return _end_of_events(content.rstrip())

    def result(self) -> Reply:
        assert self.live is not None
        if not self.live.is_success:
            self._reject(f"was answered with status {self.live.status_code}.")
        reply = self._settled(self._parser.finish())
        if self._parser.error:
            self._reject(f"gave no whole reply: {self._parser.error}")
        response = self._as_logged(self._credentials.hide_in_content)
        if response.content != self._body:  # The reply quotes a credential.
            reply = self._read(response)
        return replace(reply, raw={k: v for k, v in asdict(response).items() if v})

    def succeed(self, result: Reply) -> None:
        logged = LoggedResponse()
        if "status" in (result.raw or {}):
            logged = msgspec.convert(result.raw, LoggedResponse)
        if self.live is None and not (logged.content and _agree(self._read(logged), result)):
            write, reply = self._asked.format.write, self._settled(result)
            media_type, text = written(write, reply, is_streamed=self._asked.is_streamed)
            logged = LoggedResponse(200, {"content-type": media_type}, text)
        super().succeed(logged)

    def _read(self, response: LoggedResponse) -> Reply:
        parser = ReplyParser(self._asked.format.new_reader())
        parser.feed(response.content)
        return self._settled(parser.finish())

    def _settled(self, reply: Reply | None) -> Reply:
        reply, request = reply or Reply(Message("assistant"), "other"), self._asked.request
        named = replace(reply, model=reply.model or request.model, server=self._asked.server)
        return settle(named, request.messages)


def exchange_for(ctx: Context, request: httpx2.Request, *, stream: bool) -> Exchange:
    """`request` has been read."""
    credentials = Credentials(request)
    if asked := read_model_request(request, credentials):
        return ModelExchange(ctx, request, credentials, asked, stream=stream)
    return Exchange(ctx, request, credentials, stream=stream)


def _end_of_events(body: bytes | bytearray, start: int = 0) -> int:
    """Where the last whole event of a stream ends, or 0 if none ends after `start`."""
    found = ((body.rfind(end, start), len(end)) for end in _EVENT_ENDS)
    return max((at + size for at, size in found if at >= 0), default=0)


def _agree(one: Reply, other: Reply) -> bool:
    first, second = one.message, other.message
    return (first.content, first.tool_calls) == (second.content, second.tool_calls)


def _for_unpacked(response: httpx2.Response) -> httpx2.Headers:
    """Its headers, without those that describe how the body travelled."""
    headers = response.headers.copy()
    headers.pop("transfer-encoding", None)
    encodings = headers.get_list("content-encoding", split_commas=True)
    if not _UNPACKED.isdisjoint(each.strip().lower() for each in encodings):
        del headers["content-encoding"]
        headers.pop("content-length", None)
    return headers


class _RecordedResponse(httpx2.Response):
    """A response whose status error can be logged, and leads the engine to the effect behind it."""

    logged_url = ""
    failure: RequestFailed | None = None

    def raise_for_status(self) -> httpx2.Response:
        if self.is_success:
            return self
        message = f"Status '{self.status_code} {self.reason_phrase}' for url '{self.logged_url}'"
        raise httpx2.HTTPStatusError(message, request=self.request, response=self) from self.failure
