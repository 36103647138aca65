"""`tool`: a function, described for a model."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from inspect import Parameter, Signature, getdoc, iscoroutinefunction, signature, unwrap
from itertools import takewhile
from math import isfinite
from textwrap import dedent
from types import SimpleNamespace
from typing import (
    Annotated,
    Any,
    Generic,
    NamedTuple,
    ParamSpec,
    TypedDict,
    TypeVar,
    Unpack,
    get_args,
    get_origin,
    get_type_hints,
    overload,
)

from eventgraph.agents.schemas import from_json, object_schema, to_text
from eventgraph.core.errors import EventgraphError, InvalidArgument, suggest
from eventgraph.engine.context import Context
from eventgraph.engine.outcomes import fault_of
from eventgraph.models.messages import Message, ToolCall, ToolSpec

# What a tool call comes to: an outcome for the log, and from that a message for the model.


class ToolError(EventgraphError):
    """Raise it in a tool to give the model just this message as an error result, never in doubt."""


class Escalation(EventgraphError):
    """An async tool's error that fails the run, in place of going to the model."""

    retryable = True


def cut_short(refusal: ToolError) -> ToolError:
    """The refusal of a call that had begun, which must not read as if nothing was done."""
    return ToolError(f"{refusal} An earlier attempt had begun, and may have taken effect.")


def failure(error: Exception | SystemExit) -> dict[str, str]:
    """The outcome of a tool that raised. That of one that returned is its text."""
    fault = fault_of(error)
    if isinstance(error, ToolError):
        return {"error": fault.message}
    return {"error": str(fault), "traceback": fault.traceback}


def result(call: ToolCall, outcome: Any, note: str = "") -> Message:
    """The message for an outcome, which is any value where a person settled a call in doubt."""
    match outcome:
        case {"error": str(text), **rest} if text and rest.keys() <= {"traceback"}:
            return error_result(call, text + note)
    return Message("tool", to_text(outcome) + note, tool_call_id=call.id, name=call.name)


def error_result(call: ToolCall, text: str) -> Message:
    # Chat Completions has no error flag, so the text says it too.
    return Message("tool", f"Error: {text}", tool_call_id=call.id, name=call.name, is_error=True)


# Reading a docstring in Google's, NumPy's or Sphinx's style.


# Each matches a whole section, and captures the entries in it.
_GOOGLE = re.compile(r"^ *(?:Args|Arguments|Parameters): *\n((?:.+\n?|\n(?= +\S))+)", re.MULTILINE)
_NUMPY = re.compile(r"^Parameters\n-+\n((?:(?!.*\n-+$).*\n?)+)", re.MULTILINE)
_SPHINX = re.compile(r"^((?::(?:param|type) .*\n?(?: +.*\n?)*)+)", re.MULTILINE)

# Each matches one entry, and captures the parameter's name and its description.
_STYLES = (
    (_GOOGLE, re.compile(r"(\w+) *(?:\(.*?\))? *:(.*)", re.DOTALL)),
    (_NUMPY, re.compile(r"(\w+)[^\n]*\n(.*)", re.DOTALL)),
    (_SPHINX, re.compile(r":param (?:[^:]* )?(\w+):(.*)", re.DOTALL)),
)


class Docstring(NamedTuple):
    description: str
    """All of the text but the section on the parameters."""
    parameters: dict[str, str]


def parse_docstring(text: str) -> Docstring:
    for section_pattern, entry_pattern in _STYLES:
        if section := section_pattern.search(text):
            lines = _block(section[1])
            entries = filter(None, map(entry_pattern.match, _entries("".join(lines))))
            rest = text[section.start(1) + sum(map(len, lines)) :]
            description = f"{text[: section.start()].strip()}\n\n{rest.strip()}".strip()
            return Docstring(description, {e[1]: " ".join(e[2].split()) for e in entries})
    return Docstring(text.strip(), {})


def _block(text: str) -> list[str]:
    """The lines up to the first that is indented less than the first."""
    margin = text[: len(text) - len(text.lstrip(" "))]
    lines = text.splitlines(keepends=True)
    return list(takewhile(lambda line: line.startswith(margin) or (margin and line == "\n"), lines))


def _entries(block: str) -> list[str]:
    """Each line at the margin, with the indented lines that continue it."""
    return re.split(r"\n(?=\S)", dedent(block))


# A function's parameters: their schema for a model, and a model's arguments bound to them.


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
        for name, described in schema["properties"].items():
            if description := _annotated_description(self._hints[name]) or descriptions.get(name):
                described["description"] = description
            if _is_json_scalar(default := self._named[name].default):
                described["default"] = default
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


# `tool`: a function, described for a model.


P = ParamSpec("P")
R = TypeVar("R")

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # What both vendors accept.


@dataclass(frozen=True, eq=False)
class Tool(Generic[P, R]):
    """What `tool` gives. Calling it calls the function, and logs nothing."""

    spec: ToolSpec
    function: Callable[P, R]
    approval: bool
    repeatable: bool
    _parameters: Parameters = field(repr=False)

    @property
    def name(self) -> str:
        return self.spec.name

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)


class _Options(TypedDict, total=False):
    approval: bool
    repeatable: bool
    name: str | None
    description: str | None
    schema: dict[str, Any] | None


@overload
def tool(function: Callable[P, R], **options: Unpack[_Options]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[_Options]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, **options: Unpack[_Options]) -> Any:
    """Make a tool of a sync or async function. Also a decorator, with or without options.

    `name`, `description` and `schema` come from the function's name, docstring and type hints,
    unless given. A parameter of type `Context`, or an unannotated `ctx`, gets the task's context
    and is hidden from the model. With `approval`, each call waits for a person's answer. A call
    that a crash caught in flight, that timed out or that lost its connection is in doubt, unless
    the tool is `repeatable`.
    """
    if function is None:
        return partial(tool, **options)
    if isinstance(function, Tool):
        return _define(function.function, **_options_of(function) | options)
    return _define(function, **options)


def _define(
    function: Callable[P, R],
    *,
    approval: bool = False,
    repeatable: bool = False,
    name: str | None = None,
    description: str | None = None,
    schema: dict[str, Any] | None = None,
) -> Tool[P, R]:
    if not callable(function):
        raise InvalidArgument(f"A tool is a function, not {function!r:.80}.")
    code = underlying(function)
    documented = type(function) if code.__name__ == "__call__" else code
    name = name or documented.__name__
    if not _NAME.fullmatch(name):
        raise InvalidArgument(
            f"{name!r} cannot name a tool. Pass name=, of up to 64 letters, digits, '_' and '-'."
        )
    docstring = parse_docstring(getdoc(documented) or "")
    try:
        parameters = Parameters(function)
        schema = schema or parameters.schema(docstring.parameters)
    except (NameError, TypeError, ValueError) as error:
        raise InvalidArgument(f"The parameters of tool {name!r} have no schema: {error}") from error
    spec = ToolSpec(name, description or docstring.description, schema)
    return Tool(spec, function, approval, repeatable, parameters)


def _options_of(tool: Tool[..., Any]) -> _Options:
    return _Options(
        approval=tool.approval,
        repeatable=tool.repeatable,
        name=tool.name,
        description=tool.spec.description,
        schema=tool.spec.parameters,
    )


def by_name(functions: Iterable[Callable[..., Any]]) -> dict[str, Tool[..., Any]]:
    """Tools and plain functions, as tools. Raises `InvalidArgument` if two share a name."""
    if not isinstance(functions, Iterable):
        raise InvalidArgument(f"`tools` is a list of functions, not {functions!r:.80}.")
    tools: dict[str, Tool[..., Any]] = {}
    for each in map(tool, functions):
        if tools.setdefault(each.name, each) is not each:
            raise InvalidArgument(f"Two tools are named {each.name!r}. Give one tool(f, name=...).")
    return tools


def signatures(tools: Iterable[Callable[..., Any]]) -> list[tuple[object, ...]]:
    """What each tool is, by which two agents with no name are told apart."""
    return [(t.name, t.function, t.approval, t.repeatable) for t in by_name(tools).values()]
