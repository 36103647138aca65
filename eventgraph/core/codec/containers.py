"""The containers of `collections`: `Counter`, `OrderedDict`, `defaultdict` and `deque`.

Each is stored as the dict or list that it holds, and its declared type says what to rebuild. They
cannot be frozen, so each reader gets one of its own.

A `deque` keeps its `maxlen`. A `defaultdict` needs a factory that is the declared class of its
values, a built-in class, or a constant such as `lambda: 1`. Under `merge`, a `Counter`'s new value
for a key replaces the old. To add counts, use `operator.add`.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Sequence
from copy import copy, deepcopy
from decimal import Decimal
from functools import partial
from types import CodeType, FunctionType
from typing import Any, Self

from eventgraph.core.codec.shapes import ANY, DictShape, ListShape, ScalarShape, Shape, is_dict
from eventgraph.core.codec.wire import NAMED, Mismatch, Reading, Wire, WrongType, deeper, tag_of

CONTAINER_CLASSES = (Counter, OrderedDict, defaultdict, deque)

_PLAIN_CLASSES = (bool, int, float, str, bytes, Decimal, list, tuple, dict, set, frozenset)
_FACTORIES: dict[str, type] = {cls.__name__: cls for cls in (*_PLAIN_CLASSES, *CONTAINER_CLASSES)}
"""The only factories that a stored name can stand for."""


def container_shape(cls: type, arguments: Sequence[Shape], item_class: type | None) -> Shape:
    """The shape of `cls[*arguments]`. `item_class` is the class of its values, if there is one."""
    first, second, *_ = *arguments, ANY, ANY
    if cls is deque:
        return DequeShape(first)
    if cls is Counter:
        return DictSubclassShape(cls, first, ScalarShape(float), f"Counter[{first.name}]")
    name = f"{cls.__name__}[{first.name}, {second.name}]"
    if cls is defaultdict:
        return DefaultDictShape(first, second, name, item_class)
    return DictSubclassShape(cls, first, second, name)


def own_shape(container: Any, item: Shape) -> Shape:
    """A shape for a container whose declared type is met later."""
    factory = getattr(container, "default_factory", None)
    is_users = isinstance(factory, type) and not _is_built_in(factory)
    return container_shape(type(container), [item, item], factory if is_users else object)


def _opened(cls: type, wire: Wire, reading: Reading) -> tuple[Wire, Reading]:
    """A container's data, and how to read what it holds."""
    reading.shareable = False
    if tag_of(wire) == NAMED and wire["v"][0] == cls.__name__:
        wire = wire["v"][1]
    return wire, Reading(lax=reading.lax)


class DequeShape(Shape):
    """Stored as a list or, if it has a limit, as `{"maxlen", "items"}`."""

    def __init__(self, item: Shape) -> None:
        self.item, self.contents = item, ListShape(item)
        self.name = self.contents.name = f"deque[{item.name}]"

    def encode(self, value: Any, depth: int = 0) -> Wire:
        if type(value) is not deque:
            raise WrongType(self.name, value)
        if value.maxlen is None:
            return self.contents.encode(list(value), depth)
        return {"maxlen": value.maxlen, "items": self.contents.encode(list(value), deeper(depth))}

    def decode(self, wire: Wire, reading: Reading) -> Any:
        wire, inside = _opened(deque, wire, reading)
        match wire:
            case {"maxlen": int(most), "items": list(items), **rest} if not rest:
                if len(items) > most:
                    raise Mismatch(f"it has {len(items)} items, and a maxlen of {most}")
                return deque(self.contents.decode(items, inside), most)
        return deque(self.contents.decode(wire, inside))


class DictSubclassShape(Shape):
    """Stored as a dict."""

    def __init__(self, cls: type, key: Shape, value: Shape, name: str) -> None:
        self.cls, self.contents = cls, DictShape(key, value)
        self.name = self.contents.name = name
        self._is_merged = False

    def for_merging(self) -> Self | None:
        """The shape under the reducer `merge`, which takes a plain dict too, if it can serve."""
        merged = copy(self)
        merged._is_merged = True
        return merged

    def encode(self, value: Any, depth: int = 0) -> Wire:
        if type(value) is not self.cls and not (self._is_merged and is_dict(value)):
            raise WrongType(self.name, value)
        return self.contents.encode(dict(value), depth)

    def decode(self, wire: Wire, reading: Reading) -> Any:
        return self.cls(self.contents.decode(*_opened(self.cls, wire, reading)))


class DefaultDictShape(DictSubclassShape):
    """Stored as a dict if its factory is the declared class of its values.

    Any other is stored as `[dict, factory]`, where the factory is null, the name of a built-in
    class, or a list of the one value that it always gives.
    """

    def __init__(self, key: Shape, value: Shape, name: str, factory: type | None) -> None:
        super().__init__(defaultdict, key, value, name)
        self._factory: Any = factory
        if isinstance(value, DefaultDictShape):  # The inner one needs its own factory.
            self._factory = partial(defaultdict, value._factory)

    def empty(self) -> defaultdict[Any, Any]:
        return defaultdict(self._factory)

    def for_merging(self) -> Self | None:
        return super().for_merging() if self._factory else None

    def encode(self, value: Any, depth: int = 0) -> Wire:
        if type(value) is not defaultdict or value.default_factory is self._factory:
            return super().encode(value, depth)
        factory = self._encode_factory(value.default_factory, deeper(deeper(depth)))
        if factory == [{}] and isinstance(self.contents.value, DefaultDictShape):
            return super().encode(value, depth)
        if self._is_merged:
            raise Mismatch("`merge` keeps no default_factory but the declared class of the values")
        return [super().encode(value, depth + 1), factory]

    def _encode_factory(self, factory: Any, depth: int) -> Wire:
        if factory is None:
            return None
        if _is_built_in(factory):
            return factory.__name__
        if not _is_constant(factory):
            raise Mismatch(
                "its default_factory cannot be stored, since a log holds no code. Use the declared "
                "class of its values, a built-in class, or a constant such as `lambda: 1`"
            )
        try:
            return [self.contents.value.encode(factory(), depth)]
        except Mismatch as mismatch:
            raise mismatch.within(".default_factory()") from None

    def decode(self, wire: Wire, reading: Reading) -> Any:
        wire, inside = _opened(defaultdict, wire, reading)
        factory = self._factory
        match wire:
            case [dict(entries), None]:
                wire, factory = entries, None
            case [dict(entries), str(name)] if name in _FACTORIES:
                wire, factory = entries, _FACTORIES[name]
            case [dict(entries), [given]]:
                wire, factory = (
                    entries,
                    partial(deepcopy, self.contents.value.decode(given, inside)),
                )
        return defaultdict(factory, self.contents.decode(wire, inside))


def _is_constant(factory: Any) -> bool:
    """Whether it only builds a value from literals, so that one call shows what all would give."""
    if type(factory) is partial:
        parts = [factory.func, *factory.args, *factory.keywords.values()]
        return factory.func is deepcopy or all(map(_is_constant, filter(callable, parts)))
    if type(factory) is FunctionType:
        scope = _FACTORIES | factory.__globals__
        closed = not (factory.__closure__ or factory.__defaults__ or factory.__kwdefaults__)
        return closed and all(_is_built_in(scope.get(name)) for name in _names(factory.__code__))
    return _is_built_in(factory)


def _is_built_in(factory: Any) -> bool:
    return any(factory is cls for cls in _FACTORIES.values())


def _names(code: CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]
