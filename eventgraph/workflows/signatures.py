"""What a user's function declares: the types in its hints, and which arguments can be logged."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property
from inspect import BoundArguments, Parameter, unwrap
from operator import is_
from types import FrameType, SimpleNamespace
from typing import Any, get_type_hints

from eventgraph.core.codec.declared import shape_of
from eventgraph.core.codec.shapes import Shape
from eventgraph.core.codec.untyped import SHOWN
from eventgraph.core.codec.wire import Mismatch, TooDeep, TooLarge
from eventgraph.core.limits import Limits, check_value
from eventgraph.graph.schema import signature_of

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
    """

    def __init__(
        self,
        declaration: Declaration,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        omit: Collection[str],
        limits: Limits,
    ) -> None:
        self._signature, self._call = declaration.signature, (args, kwargs)
        self._given = declaration.by_name(args, kwargs)
        self._limits = limits
        self.by_name: dict[str, Any] = {}
        for name, value in self._given.items():
            is_omitted = name in omit or name in declaration.never_logged
            self.by_name[name] = _placeholder(value) if is_omitted else self._logged(value)

    def for_call(self, logged: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The real arguments. `logged` is `by_name`, with any idempotency key put right."""
        if all(map(is_, logged.values(), self.by_name.values())):
            return self._call
        given = self._given
        changed = {
            name: value for name, value in logged.items() if given[name] is self.by_name[name]
        }
        bound = BoundArguments(self._signature, OrderedDict(given | changed))
        return bound.args, bound.kwargs

    def _logged(self, value: Any, outer: tuple[int, ...] = ()) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return value
        if _is_run_context(kind) or id(value) in outer:
            return _placeholder(value)
        if kind in (list, tuple) and any(_is_run_context(type(item)) for item in value):
            return self._by_item(value, outer)
        if self._is_data(value):
            return value
        return self._by_item(value, outer) if kind in (list, tuple, dict) else _placeholder(value)

    def _by_item(self, value: Any, outer: tuple[int, ...]) -> Any:
        outer = (*outer, id(value))
        if type(value) is dict:
            return {self._logged(k, outer): self._logged(v, outer) for k, v in value.items()}
        return [self._logged(item, outer) for item in value]

    def _is_data(self, value: Any) -> bool:
        """Data that is past a limit counts, so that the effect refuses it. Not a cyclic object."""
        try:
            check_value(value, self._limits)
        except Mismatch as mismatch:
            return isinstance(mismatch, TooLarge) or (
                isinstance(mismatch, TooDeep) and type(value) in (list, tuple, dict)
            )
        with suppress(Mismatch):
            SHOWN.encode(value)
            return True
        return False


def _placeholder(value: object) -> str:
    return f"<{value.__name__ if isinstance(value, type) else type(value).__name__}>"


def _is_run_context(kind: type) -> bool:
    return any(
        each.__name__ in _RUN_CONTEXTS and each.__module__.partition(".")[0] in _FRAMEWORKS
        for each in kind.__mro__
    )
