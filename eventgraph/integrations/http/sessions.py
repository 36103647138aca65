"""Logins that a task has lost, because their responses came from the log, which has no cookies.

A later request would go out as nobody's, and may get a login page or an empty list with status 200.
So it is refused before it is sent. Many servers give a cookie to every visitor, so one counts as a
login only if an unsafe request got it and it is named like a session.
"""

import re
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import httpx2

from eventgraph.core.errors import InvalidArgument
from eventgraph.engine.context import Context
from eventgraph.integrations.http.credentials import names_a_credential
from eventgraph.integrations.http.requests import SAFE_METHODS

_SESSION = re.compile(r"sess|sid$|^id$|login|logged|user|remember|identity", re.IGNORECASE)

_recalled: WeakKeyDictionary[Context, dict[str, dict[str, str]]] = WeakKeyDictionary()
"""By attempt, host and cookie, the path of the request that logged in."""


def note_recalled(ctx: Context, request: httpx2.Request, cookies: Iterable[str]) -> None:
    """The log has answered `request`, whose response once set these cookies."""
    if request.method not in SAFE_METHODS:
        for name in cookies:
            if names_a_credential(name) or _SESSION.search(name):
                by_cookie = _recalled.setdefault(ctx, {}).setdefault(request.url.host, {})
                by_cookie[name] = request.url.path


def check_login(
    ctx: Context, request: httpx2.Request, client: httpx2.Client | httpx2.AsyncClient, auth: Any
) -> None:
    """Refuse a request that has lost its login, unless it has another or logs in again."""
    logins = _recalled.get(ctx, {}).get(request.url.host)
    if not logins or request.url.path in logins.values():
        return
    has_auth = client.auth or callable(auth) or isinstance(auth, httpx2.Auth | tuple)
    names = [name for name in (*request.headers, *request.url.params) if name != "cookie"]
    if has_auth or any(names_a_credential(name) and "srf" not in name for name in names):
        return
    sent = request.headers.get("cookie", "").split(";")
    held = {each.partition("=")[0].strip() for each in sent} | {c.name for c in client.cookies.jar}
    if missing := sorted(logins.keys() - held):
        raise InvalidArgument(
            f"A request to {request.url.host} was not sent, as it lacks the cookies {missing}. "
            "The login that set them was answered from the log, which holds no cookies. Log in "
            "from the client's `auth` flow, which is never recorded and so runs again, or put them "
            "in its `cookies`. Then recover the thread.",
            node=ctx.node,
        )
