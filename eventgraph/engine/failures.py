"""Effects that raised: how the error is stored and raised again, and whether the node caught it.

A failure that a node caught chose the node's branch, so it is part of the record, as a result is.
Nothing that the log names is imported and no `__init__` runs: a name picks among the classes that
are in memory already.

- What is raised: the same class, with its message, its arguments and those attributes that are
  plain data, enum members or OS errors. A `response` has only its `status_code`. Anything else is
  missing, as are `__cause__` and pydantic's list of errors: read them inside the effect's function.
- The node takes another branch all the same: unless it has concurrent effects, a new unrepeatable
  effect raises `EffectChanged` while one that it had completed is passed over.
- The class: it is found among those in memory, and nothing is imported. If it is missing, or needs
  what was not stored to print its message, a subclass of it or of its bases stands in.
- What ends an attempt: the error itself, one raised `from` it, or a group that holds it. So does
  any error raised while handling it, unless the node first went on to another effect or a question.
- A node that catches, and later gives up: the failures stay recorded. Use `fresh` to try those
  effects again.
- A crash or a pause before the node has dealt with it: it is raised again, and runs again if it
  then ends the attempt.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from eventgraph.core.codec.shapes import ANY, is_text
from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import Mismatch, Wire
from eventgraph.core.errors import MemoryConflict, StorageError
from eventgraph.core.events import Fault
from eventgraph.core.limits import Limits, check_value
from eventgraph.core.state import Task
from eventgraph.engine.outcomes import fault_of, storable
from eventgraph.log.store import is_outage

_CAUSES_MAX = 32
_NOTE = "Raised again from the log"
_MEMBER, _OS_ERROR, _RESPONSE = "eventgraph.member", "eventgraph.os_error", "eventgraph.response"
"""Each is the one key of a dict that stands for an attribute which is not plain data."""

T = TypeVar("T")


class IndirectFailure(Exception):
    """An effect's failure that a library takes, and may retry, such as an HTTP error status.

    The node gets a value or another error in its place, so no chain of causes need lead to it.
    """


def whole_fault(error: BaseException, limits: Limits) -> Fault:
    """`fault_of`, with all that `rebuilt_error` needs."""
    is_group = isinstance(error, BaseExceptionGroup)
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    args = []
    for arg in error.args[: 1 if is_group else None]:
        try:
            args.append(_stored(arg, limits))
        except Mismatch:
            args.append(fault_of(Exception(arg)).message)
    attributes = {}
    for name, value in _attributes(error):
        with suppress(Mismatch):
            attributes[storable(name)] = _stored(value, limits)
    kinds = (kind for kind in type(error).__mro__ if issubclass(kind, Exception))
    return replace(
        fault_of(error),
        classes=[_full_name(kind) for kind in kinds if _StandIn not in kind.__bases__],
        args=args,
        attributes=attributes,
        members=[msgspec.to_builtins(whole_fault(each, limits)) for each in members],
    )


def _attributes(error: BaseException) -> Iterator[tuple[str, Any]]:
    """With those in slots, such as an `OSError`'s `errno`."""
    for kind in type(error).__mro__:
        for name, slot in vars(kind).items():
            if isinstance(slot, MemberDescriptorType) and not name.startswith("__"):
                with suppress(AttributeError):
                    value = slot.__get__(error)
                    if value is not None or kind.__module__ != "builtins":
                        yield name, value
    yield from ((name, value) for name, value in vars(error).items() if is_text(name))


def _stored(value: Any, limits: Limits) -> Wire:
    """Raises `Mismatch` for a value of which nothing can be kept."""
    if isinstance(value, Enum):
        own = value.value if type(value.value) in (str, int) else None
        value = {_MEMBER: [_full_name(type(value)), value.name, own]}
    elif isinstance(value, OSError):  # Such as the `reason` of a `URLError`.
        value = {_OS_ERROR: [_full_name(type(value)), value.errno, value.strerror or str(value)]}
    elif type(status := getattr(value, "__dict__", {}).get("status_code")) is int:
        value = {_RESPONSE: status}  # Its headers and body may hold secrets.
    elif isinstance(value, int) and not isinstance(value, bool):
        value = int(value)
    elif isinstance(value, str):
        value = str.__str__(value)
    check_value(value, limits)
    return ANY.encode(value)


def _restored(wire: Wire) -> Any:
    """The inverse of `_stored`."""
    value = plain(wire)
    match list(value.items()) if type(value) is dict else None:
        case [(mark, [name, member, own])] if mark == _MEMBER:
            kinds = (kind for kind in _subclasses(Enum) if _full_name(kind) == name)
            return next((k[member] for k in kinds if member in k.__members__), own)
        case [(mark, [name, number, text])] if mark == _OS_ERROR:
            kind = next((k for k in _subclasses(OSError) if _full_name(k) == name), OSError)
            error = OSError.__new__(kind)
            error.args = (text,) if number is None else (number, text)
            error.errno, error.strerror = number, None if number is None else text
            return error
        case [(mark, status)] if mark == _RESPONSE:
            return SimpleNamespace(status_code=status)
    return value


class _StandIn:
    """Marks a class that stands for one which is not in memory, or cannot be made by itself."""


def rebuilt_error(fault: Fault) -> Exception:
    """The error again, so that the node's `except` clauses treat it as they did."""
    error = next(filter(None, (_instance(kind, fault) for kind in _classes_for(fault))))
    # `add_note` would run the class's `__getattr__`, which may need its `__init__`.
    notes = vars(error).get("__notes__", [])
    vars(error)["__notes__"] = [*notes, f"{_NOTE}, which has:\n{fault.traceback}".rstrip()]
    return error


def _classes_for(fault: Fault) -> Iterator[type[Exception]]:
    """The class itself, then stand-ins for it, from the closest to a bare `Exception`."""
    loaded = list(dict.fromkeys(_subclasses(Exception)))
    lineage = [[kind for kind in loaded if _full_name(kind) == name] for name in fault.classes]
    if not lineage:  # Format 1 has only the name, and the traceback.
        named = [kind for kind in loaded if kind.__name__ == fault.type]
        lineage = [[k for k in named if f"\n{_full_name(k)}" in fault.traceback] or named]
    elif len(lineage[0]) == 1:
        yield lineage[0][0]
    # Namesakes, such as those of a reloaded module, may each be the one that is caught.
    everything = [kind for kinds in lineage for kind in kinds]
    choices = [everything, lineage[0], *([k] for k in reversed(lineage[0])), *lineage[1:]]
    for bases in [*choices, list[type[Exception]]([Exception])]:
        with suppress(Exception):  # A final class, or classes that cannot be combined.
            if bases:
                yield type(fault.type, (_StandIn, *bases), {"__str__": lambda _: fault.message})


def _instance(kind: type[Exception], fault: Fault) -> Exception | None:
    """None if the class gives no instance, or one that has lost its message."""
    args, error = [_restored(arg) for arg in fault.args] if fault.classes else [fault.message], None
    with suppress(Exception):
        if issubclass(kind, BaseExceptionGroup):
            members = [rebuilt_error(msgspec.convert(each, Fault)) for each in fault.members]
            args = [args[0], members or [Exception(fault.message)]]
        if _full_name(kind).startswith("pydantic_core.") and hasattr(kind, "from_exception_data"):
            return kind.from_exception_data(fault.message, [])  # type: ignore[no-any-return]
        native: Any = next(each for each in kind.__mro__ if each.__module__ == "builtins")
        made = native.__new__(kind, *(args if issubclass(kind, BaseExceptionGroup) else ()))
        made.args = tuple(args)
        for name, value in fault.attributes.items():
            if isinstance(slot := getattr(kind, name, None), MemberDescriptorType):
                with suppress(AttributeError, TypeError):
                    slot.__set__(made, _restored(value))
            else:
                vars(made)[name] = _restored(value)
        if _StandIn in kind.__bases__ or fault_of(made).message == fault.message:
            error = made
    return error


def _subclasses(base: type[T]) -> Iterator[type[T]]:
    if _StandIn not in base.__bases__:
        yield base
        for kind in type.__subclasses__(base):
            yield from _subclasses(kind)


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


def uncaught_failures(task: Task, raised: Mapping[str, Exception], cause: Exception) -> list[str]:
    """The slots of the effects whose failures ended an attempt, and which therefore run again.

    `raised` has the errors that the attempt's effects gave it, and `cause` is what it ended with.
    An error that is only the context of another was caught, if the task went on to other work.
    Nor has a node dealt with the failures that came beside the one which ended it.
    """
    direct, indirect = _chain(cause, contexts=False), _chain(cause, contexts=True)
    handled = {slot: error for slot, error in raised.items() if id(error) in indirect}
    direct |= {id(error) for slot, error in handled.items() if _ended_its_branch(task, slot)}
    last = {slot for slot in raised if not task.went_on_after(task.effects[slot])}
    ending = {s for s, error in raised.items() if id(error) in (indirect if s in last else direct)}
    ending |= {slot for slot in last if isinstance(raised[slot], IndirectFailure)}
    if not ending:
        return []
    retried = (slot for slot in ending | last if isinstance(raised[slot], IndirectFailure))
    ending = ending.union(last, *(_earlier_tries(task, slot) for slot in retried))
    conflicts = (e for slot in ending if isinstance(e := raised.get(slot), MemoryConflict))
    return sorted(ending | {each.stale_read for each in conflicts if each.stale_read})


def _earlier_tries(task: Task, slot: str) -> Iterator[str]:
    """The failures of the same call that led up to this one. Other branches may come between."""
    final = task.effects[slot]
    earlier = (item for item in task.effects.items() if item[1].last_began < final.last_began)
    for other, effect in sorted(earlier, key=lambda item: -item[1].last_began):
        if effect.failure and (effect.key, effect.arguments) == (final.key, final.arguments):
            yield other
        elif final.after is None:
            return


def _ended_its_branch(task: Task, slot: str) -> bool:
    """Whether all the effects that began after this failure were those of other branches."""
    failed = task.effects[slot]
    later = (each for each in task.effects.values() if each.last_began > failed.failed_at)
    asked = any(question.position > failed.failed_at for question in task.questions.values())
    is_followed = asked or any(each.after in (None, slot) for each in later)
    return failed.after is not None and not is_followed


def outage_behind(error: BaseException | None) -> StorageError | None:
    """The outage of a log that caused `error`. The layers between a child and its task wrap it."""
    for _ in range(_CAUSES_MAX):
        if is_outage(error):
            return error
        error = error and error.__cause__
    return None


def _chain(error: BaseException, *, contexts: bool) -> set[int]:
    """The ids of the error and of those that led to it."""
    seen: set[int] = set()
    pending: list[BaseException | None] = [error]
    while pending:
        if (each := pending.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
            pending += [each.__cause__, each.__context__ if contexts else None, *members]
    return seen
