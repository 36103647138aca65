"""Who gets in, and how much they may send. Every request passes here before it is routed."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from hmac import compare_digest
from inspect import isawaitable, iscoroutinefunction
from typing import Any

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from eventgraph.core.codec.shapes import is_text
from eventgraph.core.errors import InvalidArgument
from eventgraph.core.limits import listed
from eventgraph.serve.calls import Refusal

UserOf = Callable[[Request], Awaitable[str | None] | str | None]

LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
BODY_BYTES_MAX = 8 * 2**20
BODY_WAIT_S = 60
USER_CHARS_MAX = 256


class Guard:
    def __init__(
        self,
        token: str | None,
        user_of: UserOf | None,
        hosts: Collection[str],
        origins: Collection[str],
    ) -> None:
        if (token is None) == (user_of is None):
            raise InvalidArgument(
                "Give a server either a `token` or `user_of`, to say who may call."
            )
        if token is not None and not (is_text(token) and token.isascii() and token.strip()):
            raise InvalidArgument("A server's token is ASCII text that is not blank.")
        self._token, self._user_of = (token or "").strip().encode(), user_of
        self._hosts = {*LOOPBACK, *(host.lower() for host in listed("hosts", hosts))}
        self.origins = [origin.rstrip("/") for origin in listed("origins", origins)]
        for origin in self.origins:
            if "://" not in origin:
                raise InvalidArgument(f"An origin is like https://app.example, not {origin!r}.")

    def check_source(self, request: Request) -> None:
        """Keep out the pages of other sites, also under a name that they have pointed here."""
        host = request.headers.get("host", "").lower()
        name = host if host.endswith("]") else host.rpartition(":")[0] or host
        if not self._hosts & {name, host}:
            way_out = "Name it with --allow-host, or in `hosts`."
            raise Refusal(400, f"The host {host!r:.100} is not allowed. {way_out}")
        origin = request.headers.get("origin")
        if origin not in (None, *self.origins, f"http://{host}", f"https://{host}"):
            way_out = "Name it with --allow-origin, or in `origins`."
            raise Refusal(403, f"The origin {origin!r:.100} is not allowed. {way_out}")

    async def user(self, request: Request) -> str | None:
        """Who calls. None is the holder of the token."""
        if self._user_of is None:
            scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
            keys = request.headers.get("x-api-key", ""), bearer * (scheme.lower() == "bearer")
            if any(compare_digest(key.strip().encode(), self._token) for key in keys):
                return None
            raise Refusal(401, "Send the server's token as x-api-key, or as a bearer.")
        is_async = iscoroutinefunction(self._user_of)
        found: Any = self._user_of(request) if is_async else None
        found = found if is_async else await run_in_threadpool(self._user_of, request)
        user = await found if isawaitable(found) else found
        if user in (None, "", False):
            raise Refusal(401, "This needs a login.")
        if not (is_text(user) and len(user) <= USER_CHARS_MAX):
            raise TypeError(f"`user_of` gives None, or text of up to {USER_CHARS_MAX} characters.")
        return str.__str__(user)


async def read_body(request: Request) -> bytearray:
    too_large = Refusal(413, f"A request's body has at most {BODY_BYTES_MAX // 2**20} MiB.")
    stated, body = request.headers.get("content-length", ""), bytearray()
    if stated.isdecimal() and (len(stated) > 18 or int(stated) > BODY_BYTES_MAX):
        raise too_large
    try:
        async with asyncio.timeout(BODY_WAIT_S):
            async for chunk in request.stream():
                body += chunk
                if len(body) > BODY_BYTES_MAX:
                    raise too_large
    except TimeoutError:
        raise Refusal(408, f"The body did not arrive within {BODY_WAIT_S} s.") from None
    return body


def decoded(body: bytearray) -> Any:
    try:
        return msgspec.json.decode(body) if body else msgspec.UNSET
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Refusal(422, f"The body is not valid JSON: {error}") from None
