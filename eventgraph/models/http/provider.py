"""A provider that speaks HTTP, and leaves the wire format to its subclass.

The subclass gives its vendor's address, the headers and the body of a request, and the class that
reads a reply. Configuration, the handling of keys and retries are the same for every format.
"""

import copy
import dataclasses
import json
import os
import re
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self
from zlib import crc32

from msgspec.structs import replace

from eventgraph.core.errors import InvalidArgument
from eventgraph.models.http.exchange import Endpoint, HttpCall, RetryLimits, is_https_to
from eventgraph.models.http.reading import ReplyReader
from eventgraph.models.messages import OnDelta, Reply, Request, Settings, with_defaults
from eventgraph.models.provider import Provider


class HttpProvider(Provider):
    """A model behind an HTTP API. Providers share idle connections, so none needs closing."""

    _env_prefix: ClassVar[str]
    _vendor_url: ClassVar[str]
    _vendor_hosts: ClassVar[tuple[str, ...]]
    """The only hosts that get the key from the environment."""
    _path: ClassVar[str]
    _default_settings: ClassVar[Settings] = Settings()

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
        prefix = self._env_prefix
        model = model or os.environ.get(f"{prefix}_MODEL")
        base_url = base_url or os.environ.get(f"{prefix}_BASE_URL")
        url = base_url or self._vendor_url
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
        self._settings = with_defaults(settings or Settings(), self._default_settings)
        self._structured_output = structured_output
        self._limits = RetryLimits(timeout, retries, backoff, max_reply_bytes)
        all_headers = {**self._headers(api_key), **(headers or {})}
        self._endpoint = Endpoint(url, self._path, all_headers, key_advice)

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
        twin._limits = dataclasses.replace(self._limits, retries=0)
        return twin

    @abstractmethod
    def _new_reader(self) -> ReplyReader:
        """Return a reader for one reply in the format."""

    @abstractmethod
    def _headers(self, api_key: str) -> dict[str, str]:
        """Return the headers of the format, for a key that may be empty."""

    @abstractmethod
    def _body(self, request: Request, *, stream: bool) -> dict[str, Any]:
        """Return a prepared request in the format. Fields that are None will be left out."""

    def _key_for(self, url: str, given: str | None) -> tuple[str, str]:
        """The key to send, which may be empty, and what to advise if the server demands one."""
        variable = f"{self._env_prefix}_API_KEY"
        if given is not None:
            return given.strip(), ""
        if is_https_to(url, self._vendor_hosts):
            return os.environ.get(variable, "").strip(), ""
        return "", (
            f"{variable} is sent only to {self._vendor_url}. Give this server's key as api_key=, "
            "or to `eventgraph chat` with --api-key-env."
        )


def build_call(
    provider: HttpProvider, request: Request, on_delta: OnDelta | None = None
) -> HttpCall:
    """The call that `provider` would make for `request`. Nothing is sent."""
    request = provider.prepare(request)
    body = provider._body(request, stream=on_delta is not None)
    content = _encode(_overlay(body, request.settings.extra or {}))
    return HttpCall(
        request, content, provider._endpoint, provider._limits, provider._new_reader, on_delta
    )


def _overlay(body: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    """Lay `extra` over `body`, merging the objects that both have, and drop the None fields."""
    merged = {**body, **extra}
    for name, value in extra.items():
        if isinstance(value, dict) and isinstance(body.get(name), dict):
            merged[name] = {**body[name], **value}
    return {name: value for name, value in merged.items() if value is not None}


def _encode(body: dict[str, Any]) -> bytes:
    try:
        text = json.dumps(body, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"The request cannot be sent as JSON: {error}") from None
    # Servers refuse lone surrogates, so one odd file name would end a conversation for good.
    return text.encode(errors="replace")


# Names that both vendors accept for a tool.


_NAME_CHARS_MAX = 64


def acceptable_name(name: str, chars_max: int = _NAME_CHARS_MAX) -> str:
    """`name` in letters, digits, `_` and `-`. One that is too long ends in a checksum of it."""
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", name) or "_"
    return plain if len(plain) <= chars_max else distinct_name(name, chars_max)


def distinct_name(name: str, chars_max: int = _NAME_CHARS_MAX) -> str:
    """An acceptable name that tells `name` from those that read alike once made acceptable."""
    checksum = f"_{crc32(ascii(name).encode()):08x}"
    return acceptable_name(name[: chars_max - len(checksum)], chars_max) + checksum
