"""A provider that speaks HTTP, and leaves the wire format to its subclass.

The subclass gives its vendor, the headers and the body of a request, and the class that
reads a reply. Configuration, the handling of keys and retries are the same for every format.
"""

import copy
import dataclasses
import json
import os
from abc import abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Self, TypedDict

from msgspec.structs import replace

from eventgraph.core.errors import InvalidArgument
from eventgraph.models.fitting import with_own_reasoning, with_showable_media
from eventgraph.models.http.call import HttpCall, LearntDialects, RetryLimits, WrittenRequest
from eventgraph.models.http.exchange import Endpoint, is_https_to
from eventgraph.models.http.reading import ReplyReader
from eventgraph.models.media import Media
from eventgraph.models.messages import OnDelta, Reply, Request, Settings, with_defaults
from eventgraph.models.provider import Provider
from eventgraph.models.vendors import ApiDialect, Vendor


class HttpOptions(TypedDict, total=False):
    """The arguments of `HttpProvider`, for a subclass that adds one."""

    model: str | None
    base_url: str | None
    api_key: str | None
    settings: Settings | None
    structured_output: bool
    headers: Mapping[str, str] | None
    timeout: float
    retries: int
    backoff: float
    max_reply_bytes: int


class HttpProvider(Provider):
    """A model behind an HTTP API. Providers share idle connections, so none needs closing."""

    _vendor: ClassVar[Vendor]
    _path: ClassVar[str]

    def __init__(
        self,
        *,
        model: str | None = None,
        base_url: str | None = None,
        api_key: str | None = None,
        settings: Settings | None = None,
        structured_output: bool = False,
        headers: Mapping[str, str] | None = None,
        timeout: float = 600.0,
        retries: int = 2,
        backoff: float = 0.5,
        max_reply_bytes: int = 128 * 2**20,
    ) -> None:
        """Check the arguments, raising `InvalidArgument`. Nothing is sent yet.

        `model` and `base_url` default to their environment variables. So does `api_key`, but only
        for the vendor's own hosts: any other server gets the key that is passed, or none.

        `settings` apply wherever a request leaves a choice. A request's schema is
        sent only with `structured_output`, since not every server takes one. `timeout` bounds
        each silence of the server. A 408, 409, 429, 5xx or failed connection is tried up to
        `retries` more times, after the wait that the server asks for, or else `backoff`,
        doubling. A response of over `max_reply_bytes`, unpacked, raises `LimitExceeded`.
        """
        prefix = self._vendor.env_prefix
        model = model or os.environ.get(f"{prefix}_MODEL")
        base_url = base_url or os.environ.get(f"{prefix}_BASE_URL")
        url = base_url or self._vendor.url
        api_key, key_advice = self._key_for(url, api_key)
        if not model:
            raise InvalidArgument(f"Name a model: pass model=, or set {prefix}_MODEL.")
        if not (api_key or base_url):
            raise InvalidArgument(
                f"Pass api_key= or set {prefix}_API_KEY; "
                f"or, for a server of your own, pass base_url= or set {prefix}_BASE_URL."
            )
        if not (timeout > 0 and retries >= 0 and backoff >= 0):
            raise InvalidArgument("timeout must be above 0, and retries and backoff not below.")
        if not max_reply_bytes > 0:
            raise InvalidArgument("max_reply_bytes must be above 0.")
        self.model = model
        self._settings = settings or Settings()
        self._structured_output = structured_output
        self._limits = RetryLimits(timeout, retries, backoff, max_reply_bytes)
        all_headers = {**self._headers(api_key), **(headers or {})}
        self._endpoint = Endpoint(url, self._path, all_headers, key_advice)
        self.server = self._endpoint.base
        is_vendor = is_https_to(url, self._vendor.hosts)
        self._dialects = LearntDialects(self._vendor.dialect if is_vendor else ApiDialect())

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.model!r} at {self._endpoint}>"

    @property
    def identity(self) -> str:
        return f"{super().identity} at {self._endpoint}"

    def complete(self, request: Request, on_delta: OnDelta | None = None) -> Reply:
        from eventgraph.models.http.transport import send  # httpx is slow to import.

        return send(build_call(self, request, on_delta))

    async def acomplete(self, request: Request, on_delta: OnDelta | None = None) -> Reply:
        from eventgraph.models.http.transport import asend

        return await asend(build_call(self, request, on_delta))

    def prepare(self, request: Request) -> Request:
        return replace(
            super().prepare(request),
            settings=with_defaults(request.settings, self._settings),
            schema=request.schema if self._structured_output else None,
        )

    def without_retries(self) -> Self:
        twin = copy.copy(self)
        twin._limits = dataclasses.replace(self._limits, retries=0, pauses=0)
        return twin

    @abstractmethod
    def _new_reader(self) -> ReplyReader:
        """Return a reader for one reply in the format."""

    @abstractmethod
    def _can_show(self, media: Media) -> bool:
        """Say whether the format can carry this image or document."""

    @abstractmethod
    def _body(self, request: Request, dialect: ApiDialect, *, stream: bool) -> dict[str, Any]:
        """Return a prepared request in the format. Fields that are None will be left out."""

    def _headers(self, api_key: str) -> dict[str, str]:
        """The headers of the format, for a key that may be empty."""
        return {"authorization": f"Bearer {api_key}"} if api_key else {}

    def _added_headers(self, dialect: ApiDialect) -> dict[str, str]:
        """What a dialect adds to headers that hold a list."""
        return {}

    def _write(self, request: Request, dialect: ApiDialect, *, stream: bool) -> WrittenRequest:
        endpoint, address = self._endpoint, str(self._endpoint)
        messages = [with_own_reasoning(each, address, dialect) for each in request.messages]
        messages = with_showable_media(messages, self._can_show, dialect)
        body = self._body(replace(request, messages=tuple(messages)), dialect, stream=stream)
        headers = dict(endpoint.headers)
        for name, value in self._added_headers(dialect).items():
            headers[name] = f"{headers[name]},{value}" if name in headers else value
        content = _encode(_overlay(body, request.settings.extra or {}))
        return WrittenRequest(endpoint, headers, content, self._new_reader)

    def _key_for(self, url: str, given: str | None) -> tuple[str, str]:
        """The key to send, which may be empty, and what to advise if the server demands one."""
        variable = f"{self._vendor.env_prefix}_API_KEY"
        if given is not None:
            return given.strip(), ""
        if is_https_to(url, self._vendor.hosts):
            return os.environ.get(variable, "").strip(), ""
        return "", (
            f"{variable} is sent only to {self._vendor.url}. Give this server's key as api_key=, "
            "or to `eventgraph chat` with --api-key-env."
        )


def build_call(
    provider: HttpProvider, request: Request, on_delta: OnDelta | None = None
) -> HttpCall:
    """The call that `provider` would make for `request`. Nothing is sent."""
    write = partial(provider._write, stream=on_delta is not None)
    return HttpCall(
        provider.prepare(request), write, provider._dialects, provider._limits, on_delta
    )


def _overlay(body: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    """Lay `extra` over `body`, merging objects and adding to tools, and drop the None fields."""
    merged = {**body, **extra}
    for name, value in extra.items():
        if isinstance(value, dict) and isinstance(body.get(name), dict):
            merged[name] = {**body[name], **value}
        elif isinstance(value, list) and name in ("tools", "include") and body.get(name):
            merged[name] = [*body[name], *(item for item in value if item not in body[name])]
    return {name: value for name, value in merged.items() if value is not None}


def _encode(body: dict[str, Any]) -> bytes:
    try:
        text = json.dumps(body, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"The request cannot be sent as JSON: {error}") from None
    # Servers refuse lone surrogates, so one odd file name would end a conversation for good.
    return text.encode(errors="replace")
