"""How a crash test learns of acts that are in no log, such as a payment outside an effect.

A real act goes through a socket, a file or a process, which `ActWatcher` sees with replay's hooks.
A test's fake act changes an object in memory, which `tallies` finds by following the graph's code
to what it holds: closures, globals, attributes and the call's `context`.
"""

import asyncio
import queue
import sqlite3
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from decimal import Decimal
from functools import partial
from inspect import isclass, ismodule
from itertools import islice
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any
from unittest.mock import NonCallableMock

from eventgraph.debug.replaying.offline import Line, OfflineGuard, is_users_file
from eventgraph.debug.replaying.reports import ReplayPlace
from eventgraph.engine.host import current_flight
from eventgraph.graph.fingerprints import names_in

_OBJECTS_MAX = 20_000
_ITEMS_MAX = 1000
"""Of one list or dict. Past these, only numbers count, and as one sum."""
_LIBRARY_DEPTH_MAX = 5
"""How far inside a library's object a function of the user's is looked for."""

_is_watched: ContextVar[bool] = ContextVar("is_watched", default=False)
"""False in an OS thread that has lost its task's context, and so may well serve an effect."""


class ActWatcher(OfflineGuard):
    """Lets everything happen, and notes what the user's code does outside any effect."""

    def __init__(self) -> None:
        super().__init__()
        self.acts: dict[Line | None, str] = {}
        """The first act of each line."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        token = _is_watched.set(True)
        try:
            with self.at(ReplayPlace(0, ("",), None)):
                yield
        finally:
            _is_watched.reset(token)

    def permits(self, act: str, line: Line | None, *, by_user: bool) -> bool:
        if by_user and _is_watched.get() and current_flight.get() is None:
            self.acts.setdefault(line, act)
        return True


def tallies(roots: Mapping[str, object]) -> dict[str, float]:
    """Each number, length, and count of calls or changes that `roots` lead to, by its name.

    Only the user's own count, and not those inside a library.
    """
    found: dict[str, float] = defaultdict(float)
    pending: deque[tuple[str, Any, bool]] = deque(
        (name, root, True) for name, root in roots.items()
    )
    seen: dict[int, object] = {}
    while pending and len(seen) < _OBJECTS_MAX:
        name, value, is_users = pending.popleft()
        if type(value) in (int, float, Decimal):
            if is_users:
                found[name] += float(min(value, 1e300))
        elif not issubclass(type(value), str | bytes) and id(value) not in seen:
            seen[id(value)] = value
            if issubclass(type(value), NonCallableMock):
                found[name] += len(value.mock_calls)
                continue
            if is_users and (size := _size(value)) is not None:
                found[name] += size
            with suppress(RuntimeError):  # Another OS thread has changed it meanwhile.
                pending += _parts(name, value, is_users)
    return dict(found)


def _size(value: Any) -> int | None:
    kind = type(value)
    if issubclass(kind, list | deque | dict | set):
        return len(value)
    if issubclass(kind, queue.Queue | queue.SimpleQueue | asyncio.Queue):
        return int(value.qsize())
    if issubclass(kind, sqlite3.Connection):
        with suppress(sqlite3.ProgrammingError):  # It is closed.
            return int(value.total_changes)
    return None


def _parts(name: str, value: Any, is_users: bool) -> Iterator[tuple[str, object, bool]]:
    """What `value` holds, each with its name and with whether it is the user's own data."""
    kind = type(value)
    if type(value) is FunctionType:
        yield from _held_by(value)
    elif type(value) is MethodType:
        yield from [(name, value.__func__, is_users), (name, value.__self__, is_users)]
    elif type(value) is partial:
        yield from ((name, each, is_users) for each in (value.func, *value.args))
        yield from ((key, each, is_users) for key, each in value.keywords.items())
    elif kind is type(len):  # Such as `payments.append`.
        yield name, getattr(value, "__self__", None), is_users
    elif issubclass(kind, dict):
        items = islice(dict.items(value), _ITEMS_MAX)
        yield from ((f"{name}[{key!r:.40}]", each, is_users) for key, each in items)
        yield from _sum_of_rest(name, dict.values(value), is_users)
    elif issubclass(kind, list | tuple):
        places = islice(enumerate(value), _ITEMS_MAX)
        yield from ((f"{name}[{index}]", each, is_users) for index, each in places)
        yield from _sum_of_rest(name, value, is_users)
    elif issubclass(kind, type):
        if _is_users_module(value.__module__):
            yield from ((f"{name}.{key}", each, True) for key, each in vars(value).items())
    elif (own := _is_users_module(kind.__module__) or kind is SimpleNamespace) or _is_ours(kind):
        for key, each in _attributes(value).items():
            yield f"{name}.{key}" if own else key.lstrip("_"), each, own
        yield kind.__name__, kind, own
    elif _is_librarys(kind):
        yield from ((name, each, False) for each in _callbacks_in(value))


def _sum_of_rest(
    name: str, items: Iterable[Any], is_users: bool
) -> Iterator[tuple[str, float, bool]]:
    rest = islice(items, _ITEMS_MAX, None)
    if numbers := [float(min(n, 1e300)) for n in rest if type(n) in (int, float, Decimal)]:
        yield f"{name}[...]", sum(numbers), is_users


def _attributes(value: object) -> dict[str, Any]:
    """It goes round `__getattr__`, with which a proxy would set to work."""
    found: dict[str, Any] = {}
    for key in "__dict__", *getattr(type(value), "__slots__", ()):
        with suppress(AttributeError):
            found[key] = object.__getattribute__(value, key)
    return dict(found.get("__dict__", {})) | {k: v for k, v in found.items() if k[:2] != "__"}


def _callbacks_in(holder: object) -> Iterator[object]:
    """The user's code in a library's object, such as the handler of a client's mock transport."""
    level, seen = [holder], set[int]()
    for _ in range(_LIBRARY_DEPTH_MAX):
        inner: list[object] = []
        for each in islice(level, _ITEMS_MAX):
            kind = type(each)
            if type(each) is dict:
                inner += each.values()
            elif type(each) is list or type(each) is tuple:
                inner += each
            elif kind in (FunctionType, MethodType, partial) or issubclass(kind, NonCallableMock):
                yield each
            elif _is_librarys(kind):
                inner += _attributes(each).values()
        level = list({id(each): each for each in inner if id(each) not in seen}.values())
        seen.update(map(id, level))


def _held_by(function: FunctionType) -> Iterator[tuple[str, object, bool]]:
    code = function.__code__
    own = is_users_file(code.co_filename) and not _is_ours(function)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            yield name, cell.cell_contents, own
    if not own:
        return
    parameters = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(parameters, reversed(function.__defaults__ or ()), strict=False))
    yield from ((k, each, True) for k, each in (defaults | (function.__kwdefaults__ or {})).items())
    for name in (names := dict.fromkeys(names_in(code))):
        value = function.__globals__.get(name)
        if not ismodule(value):
            yield name, value, True
            continue
        for key in names:  # Of a library's module, only what a test has patched.
            each = vars(value).get(key)
            is_patch = issubclass(type(each), NonCallableMock) or type(each) is FunctionType
            if (is_patch or _is_users_module(value.__name__)) and not isclass(each):
                yield f"{name}.{key}", each, True


def _is_ours(thing: type | FunctionType) -> bool:
    """Whether it is of the packages that hold a user's code for a graph."""
    module = thing.__globals__.get("__name__") if type(thing) is FunctionType else thing.__module__
    return str(module).startswith(("eventgraph.graph", "eventgraph.workflows", "eventgraph.agents"))


def _is_librarys(kind: type) -> bool:
    """Not pytest's, whose objects lead to every other test."""
    package = str(kind.__module__).partition(".")[0]
    return package not in ("eventgraph", "_pytest") and package not in sys.stdlib_module_names


def _is_users_module(name: str) -> bool:
    if name.partition(".")[0] in ("eventgraph", *sys.stdlib_module_names):
        return False
    return is_users_file(getattr(sys.modules.get(name), "__file__", None) or "")
