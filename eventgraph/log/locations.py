"""Where a log is, a file or a PostgreSQL database, and how to say so without a password."""

import os
import re
from urllib.parse import unquote

from msgspec import Struct

from eventgraph.core.codec.shapes import is_text
from eventgraph.core.errors import InvalidArgument

_SECRET_KEYS = {
    "password",
    "sslpassword",
    "oauth_client_secret",
    "scram_client_key",
    "scram_server_key",
}
# Also what was meant as a URL, which an error about a file would print whole.
_NO_FILE = r"""(?xi)
    \w\w://                                # Any scheme.
    | (^|/) \W* postgres(ql)? (\+\w+)? :/  # As `Path` leaves it.
    | ^ [^@]* \w\w (?<!\b\d\d) (?<!\dT\d\d) : [^@/\\]+ @  # A user and a password, but not a time.
    | (^|\s) (password|dbname) \s* =       # libpq's other notation.
"""
_HOST = r"(?:\[[^\]@/?]*\]|[^\[\]:,@/?]*)(?::[0-9]*)?"
# Stricter than libpq, which takes the rest of a password with @ or / in it for a host, and says so.
_URL = rf"""(?x)
    (?P<scheme> (?i:postgres(?:ql)?) :// )
    (?: (?P<user> [^:@/?]* ) (?: : (?P<password> (?: [^@/?] | \?(?!\w+=) )* ) )? @ )?
    (?P<place> {_HOST} (?: ,{_HOST} )* (?: /[^@?]* )? )
    (?: \? (?P<query> (?: [\w%]+ = [^&]* (?: &|$ ) )* ) )?
"""


class Address(Struct, frozen=True):
    """A PostgreSQL database."""

    url: str
    """Without its secrets. It still works where the environment supplies them."""
    secrets: dict[str, str]

    def __repr__(self) -> str:
        return f"Address({self.url!r})"


def locate(log: object) -> str | Address:
    """A file's path or ":memory:" as it is, or the parts of a URL. No error repeats a URL."""
    text = os.fspath(log) if isinstance(log, str | os.PathLike) else None
    if not isinstance(text, str):
        given = "None" if log is None else f"of type {type(log).__name__}"
        raise InvalidArgument(f"A log is a file's path, ':memory:' or a URL. This one is {given}.")
    if is_url(text):
        return _address(text)
    if not text or "\0" in text:
        raise InvalidArgument(f"A log is a file's path, ':memory:' or a URL, not {text!r}.")
    return text


def is_url(log: str) -> bool:
    """Whether it is meant for a server, well formed or not."""
    return re.search(_NO_FILE, log) is not None


def shown(log: str) -> str:
    """The location without a password."""
    location = locate(log)
    return location if isinstance(location, str) else location.url


def malformed_url() -> InvalidArgument:
    return InvalidArgument(
        "The log's URL is not of the form postgresql://user:password@host:port/database?option="
        "value, with libpq's options. It is not shown, since it may hold a password. Give it as "
        "text, and write @ / ? & % in a password as %40 %2F %3F %26 %25."
    )


def _address(url: str) -> Address:
    parts = re.fullmatch(_URL, url.strip())
    if not (parts and is_text(url)) or re.search("\0|%00|%(?![0-9A-Fa-f]{2})", url):
        raise malformed_url()
    secrets = {"password": unquote(parts["password"])} if parts["password"] else {}
    options = []
    for option in filter(None, (parts["query"] or "").split("&")):
        key, _, value = map(unquote, option.partition("="))
        if key.lower() in _SECRET_KEYS:
            secrets[key.lower()] = value
        else:
            options.append(option.replace("@", "%40"))
    user = f"{parts['user']}@" if parts["user"] else ""
    query = f"?{'&'.join(options)}" if options else ""
    return Address(f"{parts['scheme'].lower()}{user}{parts['place']}{query}", secrets)
