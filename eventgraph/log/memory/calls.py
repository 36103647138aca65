"""What can be asked of memory, whether by a task or from outside, and the checks on it.

Each method checks its arguments, and hands `_perform` a `MemoryRequest` of plain data. A task logs
that as an effect, and a `Log` answers it at once.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple, TypeAlias

from msgspec import UNSET, UnsetType

from eventgraph.core.codec.shapes import ANY, is_text
from eventgraph.core.codec.wire import Mismatch, Wire
from eventgraph.core.errors import InvalidArgument, LimitExceeded, MemoryConflict, suggest
from eventgraph.core.limits import Limits, check_count, check_kind, check_value
from eventgraph.core.showing import bounded

VALUE_LIMITS = Limits(value_size=2**20, value_depth=64)
NAME_CHARS_MAX = 1024
"""Of a key, and of each label of a namespace."""
LABELS_MAX = 16
QUESTION_CHARS_MAX = 100_000

Namespace: TypeAlias = tuple[str, ...] | list[str]
Expected: TypeAlias = int | UnsetType | None

_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "$eq": operator.eq,
    "$ne": operator.ne,
    "$gt": operator.gt,
    "$gte": operator.ge,
    "$lt": operator.lt,
    "$lte": operator.le,
}


@bounded
@dataclass(frozen=True)
class MemoryItem:
    namespace: tuple[str, ...]
    key: str
    value: Any
    version: int
    """It differs after each write. That of a missing item is 0."""
    thread: str | None
    """The thread that last wrote it, or None for a write from outside."""
    created: datetime
    updated: datetime
    score: float | None = None
    """In a search for a text, how well it matches. Only one search's scores can be compared."""


class MemoryRequest(NamedTuple):
    verb: Literal["get", "put", "delete", "search", "namespaces"]
    arguments: dict[str, Any]
    version: Expected = UNSET

    @property
    def is_write(self) -> bool:
        return self.verb in ("put", "delete")


class MemoryCalls(ABC):
    """Values that outlive a thread. A namespace is a tuple of strings, as ("users", "ada")."""

    @abstractmethod
    def _perform(self, request: MemoryRequest) -> Any:
        """A write gives its version, and a read a list: of namespaces, or of each item's fields."""

    def get(self, namespace: Namespace, key: str, default: Any = None) -> Any:
        """The value, or `default` if there is none."""
        found = self.item(namespace, key)
        return default if found is None else found.value

    def item(self, namespace: Namespace, key: str) -> MemoryItem | None:
        """The value with its version, author and times."""
        return next(iter(items_of(self._perform(get_request(namespace, key)))), None)

    def put(self, namespace: Namespace, key: str, value: Any, *, version: Expected = UNSET) -> None:
        """Store the value. Raises `MemoryConflict` if the item is no longer at `version`.

        In a run that defaults to the version which the run has read. None overwrites any.
        """
        self._perform(write_request(namespace, key, value, version))

    def delete(self, namespace: Namespace, key: str, *, version: Expected = UNSET) -> None:
        """Remove the item, if there is one. `version` is as for `put`."""
        self._perform(write_request(namespace, key, UNSET, version))

    def update(
        self, namespace: Namespace, key: str, change: Callable[[Any], Any], default: Any = None
    ) -> Any:
        """Store and return `change(value)`, which is called again after each concurrent write."""
        while True:
            found = self.item(namespace, key)
            value = change(found.value if found else deepcopy(default))
            try:
                self.put(namespace, key, value, version=found.version if found else 0)
            except MemoryConflict:
                continue
            return value

    def search(
        self,
        namespace: Namespace,
        text: str | None = None,
        *,
        filter: Mapping[str, Any] | None = None,
        limit: int = 10,
        offset: int = 0,
    ) -> list[MemoryItem]:
        """The items in the namespace and below it that match `text` best, or else the newest.

        `filter` has the values that fields must have, or bounds such as `{"age": {"$gte": 18}}`.
        """
        return items_of(self._perform(search_request(namespace, text, filter, limit, offset)))

    def namespaces(
        self, prefix: Namespace = (), *, depth: int | None = None, limit: int = 100, offset: int = 0
    ) -> list[tuple[str, ...]]:
        """The namespaces that begin with `prefix` and have items, in order, cut at `depth`."""
        if depth is not None:
            check_count("depth", depth, least=1)
        arguments = {"namespace": labels_of(prefix), "depth": depth, **_page(limit, offset)}
        return [tuple(each) for each in self._perform(MemoryRequest("namespaces", arguments))]


def items_of(rows: Sequence[Mapping[str, Any]]) -> list[MemoryItem]:
    return [MemoryItem(**{**row, "namespace": tuple(row["namespace"])}) for row in rows]


def get_request(namespace: Namespace, key: str) -> MemoryRequest:
    return MemoryRequest("get", {"namespace": labels_of(namespace), "key": _name("key", key)})


def write_request(namespace: Namespace, key: str, value: Any, version: Expected) -> MemoryRequest:
    """A deletion if `value` is unset."""
    if version is not None and version is not UNSET:
        check_count("version", version, least=0)
    place = get_request(namespace, key).arguments
    if value is UNSET:
        return MemoryRequest("delete", place, version)
    stored_value(value)
    return MemoryRequest("put", {**place, "value": value}, version)


def search_request(
    namespace: Namespace,
    text: str | None,
    filter: Mapping[str, Any] | None,
    limit: int,
    offset: int,
) -> MemoryRequest:
    check_kind("text", text, str | None, "a string or None")
    check_kind("filter", filter, Mapping | None, "a dict of fields and their values")
    if text and len(text) > QUESTION_CHARS_MAX:
        message = f"A search's text has at most {QUESTION_CHARS_MAX:,} characters. Shorten it."
        raise LimitExceeded(message, limit=QUESTION_CHARS_MAX)
    arguments = {"namespace": labels_of(namespace), "text": text, "filter": dict(filter or {})}
    return MemoryRequest("search", arguments | _page(limit, offset))


def stored_value(value: Any) -> Wire:
    try:
        check_value(value, VALUE_LIMITS)
        return ANY.encode(value)
    except Mismatch as mismatch:
        raise mismatch.error("The value for memory") from None


def labels_of(namespace: Namespace) -> list[str]:
    check_kind("namespace", namespace, tuple | list, 'a tuple of strings, such as ("notes",)')
    if len(namespace) > LABELS_MAX:
        message = f"A namespace has at most {LABELS_MAX} labels, not {len(namespace)}."
        raise LimitExceeded(message, limit=LABELS_MAX)
    return [_name("namespace's label", label) for label in namespace]


def _name(what: str, name: str) -> str:
    name = str.__str__(name) if isinstance(name, str) else name  # A StrEnum's member is its text.
    if not (is_text(name) and name):
        raise InvalidArgument(f"A {what} is a string that is not empty, not {name!r:.80}.")
    if len(name) > NAME_CHARS_MAX:
        message = f"A {what} has at most {NAME_CHARS_MAX:,} characters. Put the rest in the value."
        raise LimitExceeded(message, limit=NAME_CHARS_MAX)
    return name


def _page(limit: int, offset: int) -> dict[str, int]:
    check_count("limit", limit, least=0)
    check_count("offset", offset, least=0)
    return {"limit": min(limit, 2**40), "offset": min(offset, 2**40)}


# A search's `filter`: the values that an item's fields must have, or bounds on them.


def check_filter(wanted: Any) -> None:
    for name, inner in wanted.items() if isinstance(wanted, Mapping) else ():
        if isinstance(name, str) and name.startswith("$") and name not in _OPERATORS:
            raise InvalidArgument(f"A filter has no operator {name!r}. {suggest(name, _OPERATORS)}")
        check_filter(inner)


def passes(value: Any, wanted: Any) -> bool:
    """A missing field counts as None, and a value that cannot be compared fails a bound."""
    try:
        if not (isinstance(wanted, Mapping) and wanted):
            return bool(value == wanted)
        return all(
            _OPERATORS[name](value, inner)
            if name in _OPERATORS
            else isinstance(value, Mapping) and passes(value.get(name), inner)
            for name, inner in wanted.items()
        )
    except (TypeError, ArithmeticError):  # The second is a `Decimal` that is not a number.
        return False
