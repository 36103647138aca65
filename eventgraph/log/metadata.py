"""A thread's metadata: a little JSON data under keys, such as its owner, by which it is found.

It is set by `MetadataSet` events, folded into the thread, and copied into its summary. Each key
with its value is also a *label*: a digest, under which the table `labels` lists the thread by
time. That table is a cache which only narrows a search, and the summary decides.

    >>> matches({"owner": "ada", "rank": 7}, parse_terms(["rank=7"]))
    True
"""

from collections.abc import Iterable, Mapping
from hashlib import sha256
from typing import Any

import msgspec

from eventgraph.core.codec.shapes import is_text
from eventgraph.core.codec.untyped import SHOWN, plain
from eventgraph.core.codec.wire import Mismatch, Wire, to_json
from eventgraph.core.errors import InvalidArgument, LimitExceeded
from eventgraph.core.events import MetadataSet

KEYS_MAX = 32
KEY_CHARS_MAX = 100
VALUE_BYTES_MAX = 2000
"""Below the size of a large value, so that a summary holds it whole."""

USER = "eventgraph.user"
"""The key that gives a thread to one user: its `ctx.memory` then reaches only that user's items."""
STREAMS = "eventgraph.streams"
"""The key that has a hosted app stream its tokens, for which its models make other requests."""

Metadata = Mapping[str, Any]


def memory_root(user: object) -> list[str]:
    """The namespace that has all of a user's memory. Without a user it is the whole."""
    return [] if user is None else [f"~{user}"]


def checked_details(given: Metadata | None) -> Wire:
    """The stored form of what a caller says of a run."""
    return None if given is None else _checked_value("of a run", given)


def checked_metadata(given: Metadata) -> dict[str, Wire]:
    """The stored form of a caller's keys and values."""
    if not isinstance(given, Mapping):
        raise InvalidArgument(f"`metadata` is a dict such as {{'owner': 'ada'}}, not {given!r}.")
    return {_checked_key(key): _checked_value(key, value) for key, value in given.items()}


def _checked_key(key: str) -> str:
    if not (is_text(key) and 0 < len(key) <= KEY_CHARS_MAX) or "=" in key:
        raise InvalidArgument(
            f"A key of `metadata` is a text of 1 to {KEY_CHARS_MAX} characters without '=', "
            f"not {key!r:.120}."
        )
    return key


def _checked_value(key: str, value: Any) -> Wire:
    try:
        data = msgspec.json.decode(msgspec.json.encode(value))
        stored = SHOWN.encode(data)
        is_json = bool(data == value)
    except (TypeError, ValueError, RecursionError, OverflowError, Mismatch):
        is_json = False
    if not is_json:
        raise InvalidArgument(
            f"The metadata {key!r} is a {type(value).__name__} that JSON cannot hold as it is. "
            "Give a text, a number, a bool, or a list or dict of those."
        )
    if len(to_json(stored)) > VALUE_BYTES_MAX:
        raise LimitExceeded(
            f"The metadata {key!r} takes over {VALUE_BYTES_MAX:,} bytes as JSON. Keep it in the "
            "thread's state instead.",
            limit=VALUE_BYTES_MAX,
        )
    return stored


def metadata_events(old: Mapping[str, Wire] | None, new: Mapping[str, Wire]) -> list[MetadataSet]:
    """What sets these checked keys, and removes those that are None, if that changes anything."""
    old = old or {}
    changes = {key: value for key, value in new.items() if _differ(old.get(key), value)}
    if sum(value is not None for value in {**old, **changes}.values()) > KEYS_MAX:
        message = f"A thread's metadata has at most {KEYS_MAX} keys. Remove one with None."
        raise LimitExceeded(message, limit=KEYS_MAX)
    return [MetadataSet(changes)] if changes else []


def _differ(a: Wire, b: Wire) -> bool:
    return to_json(a) != to_json(b)


def plain_metadata(stored: Mapping[str, Wire] | None) -> dict[str, Any]:
    return {key: plain(value) for key, value in stored.items()} if stored else {}


# Filters. They compare texts, since that is all that a command line has.


def as_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else msgspec.json.encode(value, order="sorted").decode()


def terms_of(wanted: Metadata | None) -> dict[str, str]:
    """A caller's filter, as texts."""
    terms = plain_metadata(checked_metadata({} if wanted is None else wanted))
    for key, value in terms.items():
        if value is None:  # As when nobody is logged in, which must not list everybody's threads.
            raise InvalidArgument(f"The filter on the metadata {key!r} is None. Give a value.")
    return {key: as_text(value) for key, value in terms.items()}


def parse_terms(typed: Iterable[str]) -> dict[str, str]:
    """Reads terms such as "owner=ada"."""
    terms: dict[str, str] = {}
    for term in typed:
        key, sign, text = term.partition("=")
        if not (key and sign):
            raise InvalidArgument(f"Write metadata as KEY=VALUE, such as owner=ada, not {term!r}.")
        if terms.setdefault(key, text) != text:
            raise InvalidArgument(f"The metadata {key!r} has one value, and two are given.")
    return terms


def matches(metadata: Metadata, terms: Mapping[str, str]) -> bool:
    return all(key in metadata and as_text(metadata[key]) == text for key, text in terms.items())


def label(key: str, text: str) -> bytes:
    return sha256(f"{key}={text}".encode(errors="surrogatepass")).digest()[:16]
