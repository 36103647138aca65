"""One request as a route has it: who calls, what they name, and their checked arguments.

A user's threads and schedules are stored under a prefix that is made from the user, and their
memory under a namespace of its own. No id that they can send names anything outside those, so
there is no ownership check for a route to forget, and two users may both have a thread "1".
Whoever has the server's token has no prefix, and sees the whole log.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from threading import Lock
from typing import Annotated, Any, Literal, Protocol, TypeVar
from uuid import UUID
from weakref import WeakValueDictionary

import msgspec
from msgspec import Meta, Struct

from eventgraph.core.errors import suggest
from eventgraph.engine.sync import Engine
from eventgraph.graph.program import Program
from eventgraph.log.access import readers_of
from eventgraph.log.log import Log
from eventgraph.log.metadata import USER
from eventgraph.log.reader import ThreadReader

Json = dict[str, Any]
Limit = Annotated[int, Meta(ge=0, le=1000)]
Offset = Annotated[int, Meta(ge=0, le=10**9)]
Order = Literal["asc", "desc"]
S = TypeVar("S", bound=Struct)

_RESERVED = "eventgraph."
_THREAD_ID = re.compile(r"(?!\.\.?$)[^/\x00-\x1f]{1,200}")
_POSITION_BITS = 48


class Refusal(Exception):
    """Ends a request with this status, and tells the caller why."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def unsupported(what: str, instead: str = "") -> Refusal:
    return Refusal(422, f"{what} is not supported. {instead}".rstrip())


class NoArguments(Struct):
    pass


def parse(given: Any, kind: type[S], within: str = "") -> S:
    """Arguments as `kind` declares them. Null is as good as absent, and any other is refused."""
    if not isinstance(given, dict):
        raise Refusal(422, f"{within.rstrip('.') or 'The body'} must be a JSON object.")
    known = kind.__struct_fields__
    for name, value in given.items():
        if name not in known and value not in (None, [], {}):
            raise unsupported(f"`{within}{name:.100}`", f"Here there are: {', '.join(known)}.")
    try:
        stated = {name: value for name, value in given.items() if value is not None}
        return msgspec.convert(stated, kind, strict=False)
    except msgspec.ValidationError as error:
        raise Refusal(422, f"{error}".replace("`$.", f"`{within}")) from None


def selected(shown: Json, fields: Iterable[str]) -> Json:
    """What `select` asks for. An empty one asks for all."""
    for name in set(fields) - shown.keys():
        raise unsupported(f"`select` of {name!r:.100}", suggest(name, shown))
    return {name: shown[name] for name in fields} or shown


class SearchPaging(Protocol):
    """The arguments by which a search's results are sorted, paged and narrowed."""

    limit: int
    offset: int
    sort_by: Any
    sort_order: Order
    select: list[str]


def page_of(found: Iterable[Json], given: SearchPaging) -> list[Json]:
    is_descending = given.sort_order == "desc"
    ordered = sorted(found, key=lambda each: each[given.sort_by] or "", reverse=is_descending)
    return [selected(each, given.select) for each in ordered[given.offset :][: given.limit]]


def has_all(found: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    return all(key in found and found[key] == value for key, value in wanted.items())


def shown_metadata(stored: Mapping[str, Any]) -> Json:
    return {key: value for key, value in stored.items() if not key.startswith(_RESERVED)}


def given_metadata(given: Json) -> Json:
    for key in given.keys() - shown_metadata(given).keys():
        raise Refusal(422, f"The metadata {key!r:.100} is the server's own. Choose another key.")
    return given


class PositionIds:
    """Ids for a thread's runs or checkpoints: UUIDs, as clients expect, that end in a position."""

    def __init__(self, kind: Literal["run", "checkpoint"], thread: str) -> None:
        digest = sha256(f"{kind} {thread}".encode()).digest()
        self._kind = kind
        self._stem = UUID(bytes=digest[:16], version=4).int >> _POSITION_BITS << _POSITION_BITS

    def of(self, position: int) -> str:
        return str(UUID(int=self._stem + position))

    def position(self, id: str) -> int:
        if re.fullmatch(f"{self.of(0)[:24]}[0-9a-f]{{12}}", id) and (found := int(id[24:], 16)):
            return found
        raise self.unknown(id)

    def unknown(self, id: str) -> Refusal:
        return Refusal(404, f"The thread has no {self._kind} {id!r:.100}.")


@dataclass(frozen=True)
class Served:
    """What all requests share."""

    log: Log
    engines: Mapping[str, Engine]
    programs: Mapping[str, Program]
    unassigned: Engine
    """Makes the threads that have no graph yet."""
    started: str
    sets_context: bool
    """Whether it has a `context_for`. Nodes trust that context, so no client may add to it."""
    _locks: "WeakValueDictionary[str, Lock]" = field(default_factory=WeakValueDictionary)
    _locking: Lock = field(default_factory=Lock)

    def lock_of(self, thread: str) -> Lock:
        with self._locking:
            return self._locks.setdefault(thread, Lock())


@dataclass(frozen=True)
class ApiCall:
    served: Served
    user: str | None
    path: Mapping[str, str]
    headers: Mapping[str, str]
    body: Any = None

    @property
    def log(self) -> Log:
        return self.served.log

    @property
    def prefix(self) -> str:
        return "" if self.user is None else f"~{sha256(self.user.encode()).hexdigest()[:32]}:"

    @property
    def mark(self) -> Json:
        """The metadata of whatever this caller makes."""
        return {} if self.user is None else {USER: self.user}

    def name_of(self, thread_id: str) -> str:
        """The log's name for the caller's thread."""
        if not _THREAD_ID.fullmatch(thread_id):
            message = "A `thread_id` is a name of 1 to 200 printable characters, without '/'."
            raise Refusal(422, message)
        return self.prefix + thread_id

    def id_of(self, name: str) -> str:
        return name.removeprefix(self.prefix)

    def thread(self, thread_id: str | None = None) -> ThreadReader:
        """A reader of the thread with this id or, by default, of the one in the request's path."""
        thread_id = self.path["thread_id"] if thread_id is None else thread_id
        if reader := readers_of(self.log).find(self.name_of(thread_id)):
            return reader
        raise Refusal(404, f"There is no thread {thread_id!r}.")

    def engine(self, assistant_id: str) -> Engine:
        if engine := self.served.engines.get(assistant_id):
            return engine
        hint = suggest(assistant_id[:100], self.served.engines)
        raise Refusal(404, f"There is no assistant {assistant_id!r:.100}. {hint}")
