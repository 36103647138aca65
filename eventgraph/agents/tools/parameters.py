"""A function's parameters: their schema for a model, and a model's arguments bound to them."""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from functools import partial
from inspect import Parameter, Signature, iscoroutinefunction, signature, unwrap
from math import isfinite
from types import SimpleNamespace
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from eventgraph.agents.tools.jsontypes import from_json, object_schema
from eventgraph.agents.tools.results import ToolError
from eventgraph.core.errors import suggest
from eventgraph.engine.durable.context import Context


class Parameters:
    """Raises `NameError` for a hint that cannot be resolved."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        code = underlying(function)
        self.is_async = iscoroutinefunction(code) or iscoroutinefunction(unwrap(code))
        declared = signature(function).parameters.values()
        self._takes_any = any(p.kind is Parameter.VAR_KEYWORD for p in declared)
        # What a partial has bound, such as a client, is no more the model's than the context is.
        self._bound = function.keywords if isinstance(function, partial) else {}
        self._named = {
            p.name: _without_field(p)
            for p in declared
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in self._bound
        }
        fields = [p.name for p in declared if self._named.get(p.name, p) is not p]
        self._field_defaults = {name: self._named[name].default for name in fields}
        namespace = getattr(unwrap(code), "__globals__", {})
        hints = {name: _hint(p, namespace) for name, p in self._named.items()}
        self._contexts = [name for name, hint in hints.items() if hint in _CONTEXT_HINTS]
        self._hints = {name: hint for name, hint in hints.items() if name not in self._contexts}
        self._required = [n for n in self._hints if self._named[n].default is Parameter.empty]

    def schema(self, descriptions: Mapping[str, str]) -> dict[str, Any]:
        """Raises `TypeError` for a type that has no JSON form."""
        schema = object_schema(self._hints)
        for name, field in schema["properties"].items():
            if description := _annotated_description(self._hints[name]) or descriptions.get(name):
                field["description"] = description
            if _is_json_scalar(default := self._named[name].default):
                field["default"] = default
        return schema | {"required": self._required} if self._required else schema

    def bind(self, arguments: Mapping[str, Any], ctx: Context) -> Callable[[], Any]:
        """The call, ready to make. Raises a `ToolError` that lists all that is wrong."""
        values = deepcopy(dict(arguments))  # The function's own to change.
        problems = list(self._misnamed(arguments))
        for name in (name for name in self._hints if name in values):
            if values[name] is None and self._named[name].default is None:
                continue
            try:
                values[name] = from_json(values[name], self._hints[name])
            except Exception as error:  # A class's own checks may raise anything.
                problems.append(f"{name!r}: {str(error) or type(error).__name__}.")
        if problems:
            raise ToolError(" ".join(["Invalid arguments.", *problems]))
        values = deepcopy(self._field_defaults) | values | dict.fromkeys(self._contexts, ctx)
        positional = [
            values.pop(name, p.default)
            for name, p in self._named.items()
            if p.kind is Parameter.POSITIONAL_ONLY
        ]
        return partial(self._function, *positional, **values)

    def _misnamed(self, arguments: Mapping[str, Any]) -> Iterator[str]:
        for name in arguments:
            hidden = name in self._bound or name in self._contexts
            if name not in self._hints and (hidden or not self._takes_any):
                yield f"There is no parameter {name!r}. {suggest(name, self._hints)}"
        yield from (f"{name!r} is missing." for name in self._required if name not in arguments)


_CONTEXT_HINTS = (Context, Context | None)


def underlying(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function whose code runs when a partial or a callable object is called."""
    while isinstance(function, partial):
        function = function.func
    return function if hasattr(function, "__name__") else function.__call__  # type: ignore[operator]


def _without_field(parameter: Parameter) -> Parameter:
    """`q: str = Field("x")` has the default "x", and not pydantic's description of it."""
    field = parameter.default
    if type(field).__name__ != "FieldInfo":
        return parameter
    required = field.is_required()
    default = Parameter.empty if required else field.get_default(call_default_factory=True)
    return parameter.replace(default=default)


def _hint(parameter: Parameter, namespace: dict[str, Any]) -> Any:
    if parameter.annotation is Signature.empty:
        return Context if parameter.name == "ctx" else Any
    # One at a time, so that a return type imported only for type checkers does no harm.
    holder = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    return get_type_hints(holder, {"Context": Context} | namespace, include_extras=True)["hint"]


def _annotated_description(hint: Any) -> str | None:
    notes = get_args(hint)[1:] if get_origin(hint) is Annotated else ()
    texts = (getattr(note, "description", note) for note in notes)
    return next((text for text in texts if isinstance(text, str)), None)


def _is_json_scalar(value: Any) -> bool:
    return type(value) in (bool, int, str) or (type(value) is float and isfinite(value))
