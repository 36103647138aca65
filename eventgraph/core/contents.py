"""What events hold: the one walk over their fields, which follows their annotations.

Import, verify, search, redaction and the store of large values all reach an event's values through
this module, so they know a new event type, or a new field, as soon as `core.events` declares it. A
folded `Thread` is walked in the same way, for its snapshot.

    >>> event = ev.TaskCompleted("plan", sends=[ev.Dispatch("read", [ev.Write("path", "a.txt")])])
    >>> [content.stored for content in contents(event)]
    ['a.txt']
    >>> map_contents(event, lambda content: content.stored.upper()).sends[0].input
    [Write(channel='path', value='A.TXT', replace=False)]

The walk stops at a value. `codec.untyped.Traversal` goes on inside one.
"""

from collections.abc import Callable, Iterator
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    TypeAlias,
    TypeVar,
    Union,
    get_args,
    get_origin,
)

from msgspec import UNSET, Struct
from msgspec.structs import fields, replace

from eventgraph.core import events as ev
from eventgraph.core.channels import Cell
from eventgraph.core.codec.untyped import check_stored, from_type_spec
from eventgraph.core.codec.wire import Wire
from eventgraph.core.errors import CorruptLog
from eventgraph.core.events import Role
from eventgraph.core.topology import Topology

E = TypeVar("E", bound=Struct)

USER_DATA = frozenset({Role.VALUE, Role.OPERAND, Role.ARGUMENTS})
"""The roles of the fields that hold a user's values, whole or as changes."""

_CHECKED = USER_DATA | {Role.TYPE_SPEC}


class Content(NamedTuple):
    """What one field holds or, if the field is a list or a dict, one of its items."""

    role: Role
    stored: Wire
    holder: Struct
    """The event, or the part of it, that has the field."""

    @property
    def op(self) -> str:
        """The change of which `stored` is the operand. A whole value is an "overwrite"."""
        op = None if self.role is Role.VALUE else getattr(self.holder, "op", None)
        return op or "overwrite"


_Edit: TypeAlias = Callable[[Content], Wire]
_Walk: TypeAlias = Callable[[Any, Any, _Edit], Any]
"""Takes a part of an event, the struct that holds it, and the edit. Returns the new part."""


def map_contents(event: E, edit: _Edit, roles: frozenset[Role] = USER_DATA) -> E:
    """The event with `edit`'s result in place of each content that has one of `roles`.

    The contents come in the order of the fields, however deeply those are nested.
    """
    walk = _compile(type(event), roles)
    return walk(event, None, edit) if walk else event


def contents(event: ev.Event, roles: frozenset[Role] = USER_DATA) -> list[Content]:
    """Each content of the event that has one of `roles`."""
    found: list[Content] = []

    def note(content: Content) -> Wire:
        found.append(content)
        return content.stored

    if walk := _compile(type(event), roles):
        walk(event, None, note)
    return found


def check_values(event: ev.Event) -> None:
    """Raise `CorruptLog` if the event holds a malformed value.

    The fold never looks inside a value, so otherwise one would fail only when it is read.
    """
    for content in contents(event, _CHECKED):
        if content.role is Role.TYPE_SPEC:
            from_type_spec(content.stored)
        elif content.role is Role.VALUE:
            check_stored(content.stored)
        else:
            for piece in new_pieces(content.op, content.stored):
                check_stored(piece, is_operand=True, may_borrow=content.role is Role.ARGUMENTS)


def new_pieces(op: str, operand: Wire) -> Iterator[Wire]:
    """The data that a change brings, keys included, without its indexes and inner `op`s."""
    match op, operand:
        case "overwrite" | "append" | "concat", _:
            yield operand
        case "splice", [_, _, list(items), _]:
            yield items
        case "edit", [dict(edits), list()]:
            for key, (inner_op, inner_operand) in edits.items():
                yield key
                yield from new_pieces(inner_op, inner_operand)
        case _:
            raise CorruptLog(f"A stored change is malformed: {op!r} does not fit its operand.")


@cache
def _compile(hint: Any, roles: frozenset[Role]) -> _Walk | None:
    """The walk over whatever has this annotation, or None if that holds nothing of `roles`."""
    origin, arguments = get_origin(hint), get_args(hint)
    if hint is str or (origin is Annotated and isinstance(arguments[1], Role)):
        role = Role.TEXT if hint is str else arguments[1]
        return _leaf_walk(role) if role in roles else None
    if origin is list:
        return _list_walk(_compile(arguments[0], roles))
    if origin is dict:
        return _dict_walk(_compile(arguments[0], roles), _compile(arguments[1], roles))
    if origin in (Union, UnionType) and arguments[1:] == (NoneType,):
        return _optional_walk(_compile(arguments[0], roles))
    if origin in (Union, UnionType):
        return _union_walk({member: _compile(member, roles) for member in arguments})
    if hint is Cell:
        return _cell_walk if Role.VALUE in roles else None
    if origin is Literal or hint in (int, float, bool, None, NoneType, Topology):
        return None
    if isinstance(hint, type) and issubclass(hint, Enum):
        return None
    if isinstance(hint, type) and issubclass(hint, Struct):
        walks = {field.name: _compile(field.type, roles) for field in fields(hint)}
        return _struct_walk({name: walk for name, walk in walks.items() if walk})
    raise TypeError(f"An event cannot have a field of type {hint}. Annotate a value as `Value`.")


def _leaf_walk(role: Role) -> _Walk:
    return lambda part, holder, edit: part if part is UNSET else edit(Content(role, part, holder))


def _optional_walk(walk: _Walk | None) -> _Walk | None:
    if walk is None:
        return None
    return lambda part, holder, edit: None if part is None else walk(part, holder, edit)


def _union_walk(walks: dict[type, _Walk | None]) -> _Walk:
    def walk_member(part: Any, holder: Any, edit: _Edit) -> Any:
        walk = walks[type(part)]
        return walk(part, holder, edit) if walk else part

    return walk_member


def _cell_walk(cell: Cell, holder: Any, edit: _Edit) -> Cell:
    return Cell(cell.version, edit(Content(Role.VALUE, cell.value, holder)))


def _list_walk(walk: _Walk | None) -> _Walk | None:
    if walk is None:
        return None
    return lambda items, holder, edit: items and [walk(item, holder, edit) for item in items]


def _dict_walk(keys: _Walk | None, items: _Walk | None) -> _Walk | None:
    if keys is None and items is None:
        return None
    return lambda mapping, holder, edit: {
        keys(key, holder, edit) if keys else key: items(item, holder, edit) if items else item
        for key, item in mapping.items()
    }


def _struct_walk(walks: dict[str, _Walk]) -> _Walk | None:
    def walk_fields(struct: Struct, _holder: Any, edit: _Edit) -> Struct:
        changed = {}
        for name, walk in walks.items():
            old = getattr(struct, name)
            if (new := walk(old, struct, edit)) is not old:
                changed[name] = new
        return replace(struct, **changed) if changed else struct

    return walk_fields if walks else None
