"""What is logged of a request, and so what must be the same for its recorded response to hold.

Left out is all that changes while the request means the same: credentials, the port, headers that
trace or count, and a multipart body's boundary. A query or a header can hold a credential under
any name, so a value that might be one is logged as a digest, which still shows a change.

The first request of a concurrent branch logs a 24-bit checksum of its port and keys, so that
requests which differ only by account get their own responses. Passwords are left out of it.
"""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl

import httpx2
import msgspec

from eventgraph.integrations.http.credentials import (
    Credentials,
    digest_of,
    holds_a_credential,
    names_a_credential,
    path_of,
)
from eventgraph.workflows.signatures import HIDDEN, names_a_secret_field, without_secret_fields

SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "QUERY"})

_READABLE_BYTES_MAX = 2**20
"""A longer body is logged as a digest. It is only ever compared, never sent from the log."""

_VOLATILE_HEADER = re.compile(
    r"^(host|connection|content-length|(accept|transfer)-encoding|referer|cache-control)$"
    r"|trace|span|baggage|b3|(request|run|call|message)-?id|correlation|invocation|idempoten"
    r"|nonce|\bdate|time|retry|attempt|agent|stainless|sdk|client"
)
_READABLE_HEADER = re.compile(r"^(accept|content-type|if-|range$|prefer$)|(beta|version)$")
_FEATURE_HEADER = re.compile(r"(anthropic|openai)-(beta|version)")
_PLAIN_VALUE = re.compile(r"|true|false|-?[\d.]{1,8}|\d{4}-\d\d-\d\d(-preview)?", re.IGNORECASE)
_BOUNDARY = re.compile(r';\s*boundary="?([^";]+)"?', re.IGNORECASE)
_MARKED_FIELDS = (
    re.compile(  # A part of a multipart body.
        rb'(?i:\ncontent-disposition: *form-data; *name=)"?(?P<name>[^";\r\n]+)[^\r\n]*\r\n'
        rb"(?:[^\r\n]+\r\n){0,8}\r\n(?P<value>(?s:.*?))(?=\r\n--boundary|\Z)"
    ),
    re.compile(  # An element of XML that holds only text.
        rb"<(?:[\w.-]+:)?(?P<name>[\w.-]+)(?:\s[^<>]*)?>(?P<value>[^<]+)(?=</)"
    ),
)


def logged_request(request: httpx2.Request, credentials: Credentials) -> dict[str, Any]:
    """The arguments of its effect."""
    headers = {
        name: _BOUNDARY.sub("", value) if _READABLE_HEADER.search(name) else _masked(value)
        for name, value in sorted(request.headers.items())
        if not (names_a_credential(name) or _VOLATILE_HEADER.search(name) or value == "*/*")
    }
    logged = {"url": logged_url(request.url, credentials), "headers": headers}
    if request.content:
        return {**logged, "body": _logged_body(request, credentials)}
    return logged


def logged_url(url: httpx2.URL, credentials: Credentials) -> str:
    return f"{url.scheme}://{url.host}{logged_target(url, credentials)}"


def logged_target(url: httpx2.URL, credentials: Credentials) -> str:
    """The path and the query."""
    path = credentials.hide_in_link(path_of(url))
    query = "&".join(map(_logged_parameter, filter(None, url.query.decode().split("&"))))
    return f"{path}?{query}" if query else path


def feature_headers(request: httpx2.Request) -> dict[str, str]:
    """The only headers of a model request that change its answer."""
    return {k: v for k, v in sorted(request.headers.items()) if _FEATURE_HEADER.fullmatch(k)}


def _logged_parameter(parameter: str) -> str:
    name, equals, value = parameter.partition("=")
    if not equals:
        return _masked(name)
    return f"{name}={HIDDEN if holds_a_credential(name, value) else _masked(value)}"


def _masked(value: str) -> str:
    return value if _PLAIN_VALUE.fullmatch(value) else digest_of(value.encode())


def _logged_body(request: httpx2.Request, credentials: Credentials) -> Any:
    content = credentials.hide_in_content(request.content)
    media_type = request.headers.get("content-type", "")
    if boundary := _BOUNDARY.search(media_type):
        content = content.replace(b"--" + boundary[1].encode(), b"--boundary")
    if "json" not in media_type.lower():
        for field in _MARKED_FIELDS:
            content = field.sub(_without_secret, content)
    if len(content) <= _READABLE_BYTES_MAX:
        with suppress(ValueError, RecursionError):
            return _readable(content, media_type.lower())
    return f"{len(content):,} bytes, {digest_of(content)}"


def _without_secret(field: re.Match[bytes]) -> bytes:
    if not names_a_secret_field(field["name"].decode("latin-1")):
        return field[0]
    return field[0].removesuffix(field["value"]) + HIDDEN.encode()


def _readable(content: bytes, media_type: str) -> Any:
    """Raises `ValueError` unless the content is what its type says, or else text."""
    for kind, read in ("json", msgspec.json.decode), ("x-www-form-urlencoded", _form_fields):
        if kind in media_type:
            return without_secret_fields(read(content))
    for read in msgspec.json.decode, _form_fields:  # A body given as `content` has no type.
        with suppress(ValueError):
            if (hidden := without_secret_fields(fields := read(content))) != fields:
                return hidden
    return content.decode()


def _form_fields(content: bytes) -> list[dict[str, str]]:
    fields = parse_qsl(content.decode(), True, strict_parsing=True, errors="strict")
    return [{name: value} for name, value in fields]
