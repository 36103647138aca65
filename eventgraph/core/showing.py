"""How the library's objects show themselves: a repr of bounded length, and hooks for notebooks.

    @bounded
    @dataclass
    class Page:
        text: str
        number: int

    repr(Page("hi", 1))         # Page(text='hi', number=1), as it would be anyway
    repr(Page("x" * 10**6, 1))  # Page(text='xxxx'… (1,000,000 long), number=1)

Only what fits is formatted, so a large value costs no more than a small one.
"""

from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass, make_dataclass
from importlib import import_module
from itertools import islice
from typing import Any, TypeVar

from msgspec import Struct, structs

REPR_CHARS_MAX = 2000

C = TypeVar("C", bound=type)
T = TypeVar("T")

_PART_CHARS_MIN = 40
_BRACKETS: dict[type, tuple[str, str]] = {list: ("[", "]"), tuple: ("(", ")"), set: ("{", "}")}


def bounded(cls: C) -> C:
    """Give a dataclass or a `Struct` its usual repr, cut at `REPR_CHARS_MAX`."""
    cls.__repr__ = bounded_repr  # type: ignore[method-assign, assignment]
    return cls


def bounded_repr(value: Any) -> str:
    return brief(value, REPR_CHARS_MAX)


def brief(value: Any, chars_max: int) -> str:
    """Like `repr`. Where that is too long, each of the outermost parts keeps a share."""
    whole = ""
    for piece in _pieces(value, chars_max):
        if len(whole := whole + piece) > chars_max:
            break
    else:
        return whole
    note = f"… ({len(value):,} long)" if isinstance(value, str | bytes) else "…"
    if (outline := _outline(value)) is None or chars_max < 3 * _PART_CHARS_MIN:
        return whole[: max(chars_max - len(note), 1)] + note
    opening, parts, closing = outline
    room = chars_max - len(opening + closing) - len(", …")
    chosen = list(islice(parts, room // _PART_CHARS_MIN))
    room -= sum(len(label) + len(", ") for label, _ in chosen)
    texts: dict[int, str] = {}
    for at in sorted(range(len(chosen)), key=lambda at: _length(chosen[at][1], chars_max)):
        texts[at] = brief(chosen[at][1], max(room // (len(chosen) - len(texts)), 1))
        room -= len(texts[at])  # What a short part leaves goes to the longer ones.
    shown = [label + texts[at] for at, (label, _) in enumerate(chosen)]
    shown += ["…" for _ in islice(parts, 1)]
    return (opening + ", ".join(shown))[: chars_max - len(closing)] + closing


def _length(value: Any, chars_max: int) -> int:
    length = 0
    for piece in _pieces(value, chars_max):
        if (length := length + len(piece)) > chars_max:
            break
    return length


def _pieces(value: Any, chars_max: int, depth: int = 0) -> Iterator[str]:
    if depth > 30:  # It may contain itself.
        yield "…"
    elif outline := _outline(value):
        yield outline[0]
        for index, (label, part) in enumerate(outline[1]):
            yield f", {label}" if index else label
            yield from _pieces(part, chars_max, depth + 1)
        yield outline[2]
    elif type(value) in (str, bytes):
        yield repr(value[:chars_max])
    elif type(value) is int and value.bit_length() > 2048:  # Python may refuse it in decimal.
        yield hex(value)
    else:
        yield repr(value)


def _outline(value: Any) -> tuple[str, Iterator[tuple[str, Any]], str] | None:
    """What opens its repr, its parts with their labels, and what closes it."""
    kind: Any = type(value)
    if isinstance(value, list) or (kind in _BRACKETS and value):
        opening, closing = _BRACKETS.get(kind, _BRACKETS[list])
        closing = ",)" if kind is tuple and len(value) == 1 else closing
        return opening, (("", item) for item in value), closing
    if isinstance(value, dict) and kind.__repr__ is dict.__repr__:
        return "{", ((f"{brief(key, 100)}: ", item) for key, item in value.items()), "}"
    if kind.__repr__ in (bounded_repr, Struct.__repr__):
        return f"{kind.__name__}(", ((f"{n}=", getattr(value, n)) for n in _names(value)), ")"
    return None


def _names(record: Any) -> Iterable[str]:
    if not isinstance(record, Struct):
        return (each.name for each in fields(record) if each.repr) if is_dataclass(record) else ()
    names = record.__struct_fields__
    if record.__struct_config__.repr_omit_defaults:
        defaults = {
            each.name: each.default_factory() if callable(each.default_factory) else each.default
            for each in structs.fields(record)
        }
        names = tuple(name for name in names if getattr(record, name) != defaults[name])
    return (name for name in names if name not in getattr(record, "__not_in_repr__", ()))


# Notebooks.


class Displayed:
    """Has a view in a notebook. `debug.notebook` makes it, and is loaded only when one asks."""

    __slots__ = ()

    def _repr_html_(self) -> str | None:
        html: str | None = import_module("eventgraph.debug.notebook").to_html(self)
        return html


class Rows(list[T], Displayed):
    """A list of records, which a notebook shows as a table."""

    __slots__ = ()
    __repr__ = bounded_repr


def as_row(cls: type[Struct], *columns: str) -> None:
    """Let pandas take a list of these, with these attributes as columns.

    It reads dataclasses by their declared fields, and knows nothing of a `Struct`.
    """
    body = {"__doc__": "A row."}  # To make one up, `dataclass` would compile Python's tokenizer.
    model = make_dataclass(cls.__name__, columns, namespace=body, repr=False, eq=False, init=False)
    for name in "__dataclass_fields__", "__dataclass_params__":
        setattr(cls, name, getattr(model, name))
