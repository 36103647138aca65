"""Which parts of an HTTP message are credentials, and taking them out of text that quotes them.

A quoted credential is found if it has 6 characters in an error, or 12 in any other response.

A webhook's or a bot's key is a segment of its path, and looks like any id. So a long segment that
is not made of words is logged as a digest, which still shows a change.
"""

import re
from collections.abc import Iterator
from hashlib import sha256
from urllib.parse import quote, quote_plus, unquote

import httpx2

from eventgraph.workflows.signatures import HIDDEN

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_WORD = re.compile(
    r"o?auth|authorization|authentication|(api|access|app|secret|subscription)?key|appid|jwt"
    r"|\w*(token|secret|password)|pass|passwd|pwd|cookie|sig|signature|credentials?|hmac"
    r"|session|\w*sess(ion)?id"
)
_PAGING_WORDS = frozenset({"page", "next", "continuation", "cursor", "sync", "sort", "start"})
_USER_INFO = re.compile(r"(?<=://)[^/?#@\s]+@")
_PARAMETER = re.compile(r"(?<=[?&#])([\w.-]+)=([^&#\s>\"']*)")
_SESSION_IN_PATH = re.compile(r"(?<=;jsessionid=)[^/;?#\s>\"']+", re.IGNORECASE)
_GRANTS = frozenset({"code", "ticket"})
"""Parameters that hold a one-time login if their value is long, and else ordinary content."""
_GRANT_CHARS_MIN = 20
_LOOKS_RANDOM = re.compile(r"(?=.*\d)\S{12,}")

_PATH_SEPARATOR = re.compile(r"[\W_]+")
_PATH_WORD = re.compile(r".{0,3}|\d{1,8}|[^\dA-Z]{0,16}([A-Z][^\dA-Z]{2,15})*")

_CHARS_IN_ERRORS_MIN, _CHARS_IN_CONTENT_MIN = 6, 12
"""A shorter value, such as the key "ollama" or a cookie "true", is in texts by coincidence."""


def names_a_credential(name: str) -> bool:
    """Whether a header or a query parameter does: `X-Api-Key`, but not `pageToken` or `author`."""
    words = [word.lower() for word in _WORD.findall(name)]
    return any(map(_SECRET_WORD.fullmatch, words)) and _PAGING_WORDS.isdisjoint(words)


def holds_a_credential(name: str, value: str) -> bool:
    """Whether a query parameter does, also inside a URL that is its value."""
    text = unquote(value)
    if text == HIDDEN or names_a_credential(name):
        return True
    if name.lower() in _GRANTS:
        return len(text) >= _GRANT_CHARS_MIN
    return any(names_a_credential(inner) for inner, _ in _PARAMETER.findall(text))


def account_of(request: httpx2.Request) -> list[object]:
    """What tells apart requests that are logged alike, but for passwords, which are guessable."""
    named = [*request.headers.multi_items(), *request.url.params.multi_items()]
    keys = [
        value for name, value in named if names_a_credential(name) and "pass" not in name.lower()
    ]
    keys = [key for key in keys if not key.lower().startswith("basic ")]
    return [each for each in (request.url.port, request.url.username, *keys) if each]


def without_url_credentials(text: str) -> str:
    """Text whose URLs have lost their user info and the parameters that name credentials."""

    def hidden(parameter: re.Match[str]) -> str:
        name, value = parameter.groups()
        return f"{name}={HIDDEN}" if holds_a_credential(name, value) else parameter[0]

    return _PARAMETER.sub(hidden, _SESSION_IN_PATH.sub(HIDDEN, _USER_INFO.sub("", text)))


def digest_of(content: bytes) -> str:
    return f"sha256:{sha256(content).hexdigest()[:16]}"


def _may_be_a_key(segment: str) -> bool:
    words = _PATH_SEPARATOR.split(text := unquote(segment))
    return len(text) >= _CHARS_IN_CONTENT_MIN and not all(map(_PATH_WORD.fullmatch, words))


class Credentials:
    """The credentials that one exchange has carried, in either direction."""

    def __init__(self, request: httpx2.Request) -> None:
        self._known: set[str] = set()
        self._suspected: set[str] = set()
        self.learn(request.headers, request.url)
        segments = filter(_may_be_a_key, self._hidden_in_url(path_of(request.url)).split("/"))
        longest_first = sorted(segments, key=len, reverse=True)
        self._digests = {each: digest_of(each.encode()) for each in longest_first}
        self._suspected.update(self._digests, map(unquote, self._digests))

    def learn(self, headers: httpx2.Headers, url: httpx2.URL) -> None:
        self._known.add(url.password or url.username)
        as_sent = [each.partition("=")[::2] for each in url.query.decode().split("&")]
        referred = _PARAMETER.findall(headers.get("referer", ""))
        query = [*url.params.multi_items(), *as_sent, *referred]
        for name, value in [*headers.multi_items(), *query]:
            if names_a_credential(name):
                self._known.update(_secrets_in(name, value))
        self._suspected.update(value for _, value in query if _LOOKS_RANDOM.fullmatch(value))

    def hide_in_content(self, content: bytes) -> bytes:
        return _hidden(content, self._known, _CHARS_IN_CONTENT_MIN)

    def hide_in_error(self, content: bytes) -> bytes:
        """Servers quote what they refuse, and SDKs copy that into their exceptions."""
        return _hidden(content, self._known | self._suspected, _CHARS_IN_ERRORS_MIN)

    def hide_in_text(self, text: str) -> str:
        """For a header's value, or the message of an exception."""
        content = without_url_credentials(text).encode(errors="replace")
        return self.hide_in_error(content).decode()

    def hide_in_link(self, text: str) -> str:
        """For a URL that the caller may follow, which must keep its cursor."""
        text = self._hidden_in_url(text)
        for segment, digest in self._digests.items():
            text = text.replace(segment, digest)
        return text

    def with_whole_path(self, link: str) -> str:
        """A logged link, with the segments that the request's own path supplies again."""
        for segment, digest in self._digests.items():
            link = link.replace(digest, segment)
        return link

    def _hidden_in_url(self, text: str) -> str:
        content = without_url_credentials(text).encode(errors="replace")
        return self.hide_in_content(content).decode()


def path_of(url: httpx2.URL) -> str:
    """As it is sent."""
    return url.raw_path.partition(b"?")[0].decode()


def _secrets_in(name: str, value: str) -> Iterator[str]:
    if name.lower() in ("cookie", "set-cookie"):
        cookies = value.split(";")[: 1 if name.lower() == "set-cookie" else None]
        yield from (cookie.partition("=")[2].strip(' "') for cookie in cookies)
    else:
        yield value.strip().rpartition(" ")[2]  # Without a scheme, such as "Bearer".


def _hidden(content: bytes, secrets: set[str], chars_min: int) -> bytes:
    long_enough = (secret for secret in secrets if len(secret) >= chars_min)
    spellings = {
        spelling
        for secret in long_enough
        for spelling in (secret, quote(secret), quote_plus(secret), secret.replace("/", r"\/"))
    }
    for spelling in sorted(spellings, key=lambda each: (-len(each), each)):
        content = content.replace(spelling.encode(), HIDDEN.encode())
    return content
