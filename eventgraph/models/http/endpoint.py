"""Where requests go, with the secrets that it takes to get there."""

import re
from collections.abc import Collection, Mapping
from ipaddress import ip_address
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from eventgraph.core.errors import InvalidArgument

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
