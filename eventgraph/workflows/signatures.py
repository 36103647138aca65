"""What a user's function declares: the types in its hints, and which arguments can be logged."""

import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection
from functools import cached_property, partial
from inspect import BoundArguments, Parameter, unwrap
from operator import is_
from types import FrameType, SimpleNamespace
from typing import Any, get_type_hints

from eventgraph.core.codec.declared import shape_of
from eventgraph.core.codec.shapes import Shape
from eventgraph.core.codec.untyped import SHOWN, plain
from eventgraph.core.codec.wire import Mismatch, TooDeep, TooLarge, Wire, to_json
from eventgraph.core.limits import Limits, check_value
from eventgraph.graph.schema import signature_of
from eventgraph.workflows.changes import UNSTORED, apply_change, change_of, is_exact

HIDDEN = "[credential]"

_SECRET_FIELD = re.compile(
    r"(.*[_-]|(?-i:.*[a-z](?=[A-Z])))?"  # As in `new_password` and `newPassword`.
    r"(password|client[_-]?secret|(api|private|secret|secret[_-]?access)[_-]?key|authorization"
    r"|(access|refresh|auth|authorization)[_-]?token)|(?-i:Cookie)",
    re.IGNORECASE,
)
_SECRET_ENDINGS = (
    b'password":',
    b'secret":',
    b'key":',
    b'authorization":',
    b'token":',
    b'cookie":',
)
"""One is in any JSON that has such a field, and they are far quicker to look for."""
_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_FRAMEWORKS = frozenset({"agents", "langchain", "langgraph", "mcp", "pydantic_ai"})
_RUN_CONTEXTS = frozenset({"Context", "RunContext", "RunContextWrapper", "Runtime", "ToolRuntime"})
"""What those frameworks pass to a tool. Some could be stored, but hold secrets, ids and times."""
_LANGCHAIN_CONFIG = "RunnableConfig"
"""The same, but it is a plain dict, so only its hint shows it."""


class Declaration:
    """A function's signature and hints. They are read late, as they may name later classes."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self._inner = function, unwrap(function)
        self.signature = signature_of(function)
        self._locals = _enclosing_locals(self._inner, str(self.signature))
        self._plain_forms: set[tuple[object, ...]] = set()
        """The ways to call it that have passed `Signature.bind`, which is slow."""

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments. Raises `TypeError` as the function would."""
        form = len(args), *kwargs
        if form not in self._plain_forms:
            named = self.signature.bind(*args, **kwargs).arguments
            if any(self.signature.parameters[name].kind in _VARIADIC for name in named):
                return named
            self._plain_forms.add(form)
        return dict(zip(self.signature.parameters, args, strict=False), **kwargs)

    def hint(self, annotation: Any) -> Any:
        """Any, where there is none or it names what only a type checker imports."""
        if annotation is Parameter.empty:
            return Any
        holder = SimpleNamespace(__annotations__={"hint": annotation})
        namespace = getattr(self._inner, "__globals__", {})
        try:
            return get_type_hints(holder, namespace, self._locals, include_extras=True)["hint"]
        except NameError:
            return Any

    @cached_property
    def returns(self) -> Any:
        return self.hint(self.signature.return_annotation)

    @cached_property
    def result_shape(self) -> Shape:
        return shape_of(self.returns)

    def shape(self, parameter: str) -> Shape:
        return shape_of(self.hint(self.signature.parameters[parameter].annotation))

    @cached_property
    def secrets(self) -> frozenset[str]:
        """The parameters that are named as credentials."""
        return frozenset(filter(_SECRET_FIELD.fullmatch, self.signature.parameters))

    @cached_property
    def never_logged(self) -> frozenset[str]:
        """The parameters that hold a method's object, or a framework's settings."""
        parameters = self.signature.parameters
        own = [name for name in list(parameters)[:1] if name in ("self", "cls")]
        settings = [n for n, p in parameters.items() if _LANGCHAIN_CONFIG in str(p.annotation)]
        return frozenset(own + settings)


def _enclosing_locals(function: Callable[..., Any], hints: str) -> dict[str, Any]:
    """The local names that `hints` mention, if the function is being defined inside another."""
    code = getattr(function, "__code__", None)
    frame: FrameType | None = sys._getframe()
    while frame and not any(constant is code for constant in frame.f_code.co_consts):
        frame = frame.f_back
    if frame is None or code is None or frame.f_locals is frame.f_globals:
        return {}
    return {name: value for name, value in frame.f_locals.items() if name in hints}


class LoggedArguments:
    """One call's arguments by name, as they are logged and compared.

    What cannot be stored, such as a client, is logged as the name of its class: "<Client>".
    Text under the name of a credential, at any depth, is logged as `HIDDEN`.
    """

    def __init__(
        self,
        declaration: Declaration,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        omit: Collection[str],
        limits: Limits,
    ) -> None:
        self._declaration, self._call = declaration, (args, kwargs)
        self._given = declaration.by_name(args, kwargs)
        self._limits = limits
        self._objects: list[object] = []
        """The objects that are logged only as their class."""
        self._shown: dict[int, Wire] = {}
        """The containers and records that are logged whole, as they were at the call, by `id`."""
        self.by_name: dict[str, Any] = {}
        for name, value in self._given.items():
            if name in omit:
                self.by_name[name] = _placeholder(value)
            elif name in declaration.never_logged:
                self.by_name[name] = self._left_out(value)
            elif name in declaration.secrets and isinstance(value, str):
                self.by_name[name] = HIDDEN
            else:
                self.by_name[name] = self._logged(value)

    def subject(self) -> list[object]:
        """The plain attributes of the objects that are left out, such as an account's number."""
        return [attributes for each in self._objects if (attributes := _plain_attributes(each))]

    def changes(self, on_lost: Callable[[str, str], None]) -> dict[str, Wire]:
        """What the call has changed in them. `on_lost` is told what cannot be repeated, and why."""
        changes = {}
        for name, value in self._given.items() if self._shown else ():
            if (before := self._shown.get(id(value))) is None:
                continue
            try:
                change = change_of(
                    value, before, partial(self._declaration.shape, name), self._limits
                )
                if change and _has_secrets(change):
                    raise Mismatch("it holds a credential")
            except RuntimeError as error:  # Another OS thread is resizing it, and may log that.
                on_lost(name, str(error))
            except Mismatch as mismatch:
                changes[name] = UNSTORED
                on_lost(name, str(mismatch))
            else:
                if change:
                    changes[name] = change
                if change and not is_exact(change):
                    on_lost(name, "its hint does not name the classes of its items")
        return changes

    def repeat(self, changes: dict[str, Wire]) -> None:
        """Make the `changes` of a recorded call. Raises `Mismatch` if a type no longer fits."""
        for name in changes.keys() & self._given.keys():
            apply_change(self._given[name], changes[name], self._declaration.shape(name))

    def for_call(self, logged: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The real arguments. `logged` is `by_name`, with any idempotency key put right."""
        if all(map(is_, logged.values(), self.by_name.values())):
            return self._call
        given = self._given
        changed = {
            name: value for name, value in logged.items() if given[name] is self.by_name[name]
        }
        bound = BoundArguments(self._declaration.signature, OrderedDict(given | changed))
        return bound.args, bound.kwargs

    def _logged(self, value: Any, outer: tuple[int, ...] = ()) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return value
        if _is_run_context(kind) or id(value) in outer:
            return _placeholder(value)
        if kind in (list, tuple) and any(_is_run_context(type(item)) for item in value):
            return self._by_item(value, outer)
        try:
            check_value(value, self._limits)
            shown = SHOWN.encode(value)
        except Mismatch as mismatch:
            is_container = kind in (list, tuple, dict)
            if isinstance(mismatch, TooLarge) or (isinstance(mismatch, TooDeep) and is_container):
                return value  # It is data past a limit, which the effect refuses.
            return self._by_item(value, outer) if is_container else self._left_out(value)
        self._shown[id(value)] = shown
        return plain(without_secret_fields(shown)) if _has_secrets(shown) else value

    def _by_item(self, value: Any, outer: tuple[int, ...]) -> Any:
        outer = (*outer, id(value))
        if type(value) is dict:
            return {
                self._logged(k, outer): HIDDEN if _is_secret(k, v) else self._logged(v, outer)
                for k, v in value.items()
            }
        return [self._logged(item, outer) for item in value]

    def _left_out(self, value: object) -> str:
        self._objects.append(value)
        return _placeholder(value)


def without_secret_fields(data: Any) -> Any:
    """JSON data without its passwords. A plain `key` or `token` is ordinary content."""
    if isinstance(data, list):
        return [without_secret_fields(item) for item in data]
    if not isinstance(data, dict):
        return data
    return {k: HIDDEN if _is_secret(k, v) else without_secret_fields(v) for k, v in data.items()}


def names_a_secret_field(name: str) -> bool:
    return bool(_SECRET_FIELD.fullmatch(name))


def _is_secret(name: object, value: object) -> bool:
    return isinstance(value, str) and isinstance(name, str) and names_a_secret_field(name)


def _has_secrets(data: Wire) -> bool:
    text = to_json(data).lower()
    return any(ending in text for ending in _SECRET_ENDINGS) and without_secret_fields(data) != data


def _plain_attributes(value: object) -> list[tuple[str, object]]:
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    attributes = {name: getattr(value, name, None) for name in slots} | getattr(
        value, "__dict__", {}
    )
    return [
        (name, each)
        for name, each in attributes.items()
        if type(each) in _SCALARS and not _is_secret(name, each)
    ]


def _placeholder(value: object) -> str:
    return f"<{value.__name__ if isinstance(value, type) else type(value).__name__}>"


def _is_run_context(kind: type) -> bool:
    return any(
        each.__name__ in _RUN_CONTEXTS and each.__module__.partition(".")[0] in _FRAMEWORKS
        for each in kind.__mro__
    )
