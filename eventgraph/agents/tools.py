"""`tool`: a Python function, described for a model and called with a model's arguments.

The name, the type hints and the docstring become a `ToolSpec`. A model's arguments are converted
to the declared types, and whatever is wrong with them is worded for the model to mend. Running a
call durably is the work of `tool_calls`.

Arguments are described in the docstring (Google, NumPy or Sphinx style), or as `Annotated[str,
"text"]`. The rest of the docstring is the tool's description. A pydantic model checks its own
fields, and ignores `msgspec.Meta`. Of a union of classes, the member that drops the fewest keys is
built. A list or an object that is sent as JSON text is decoded, unless the parameter also takes
text. A generator's result is the list of what it yields, up to 1,000,000 items.
"""

import re
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from inspect import (
    Parameter,
    Signature,
    getdoc,
    isasyncgenfunction,
    isawaitable,
    iscoroutinefunction,
    unwrap,
)
from textwrap import dedent, indent
from threading import TIMEOUT_MAX
from typing import (
    Annotated,
    Any,
    Generic,
    NamedTuple,
    ParamSpec,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from eventgraph.agents.converting import Converter, converter_to, with_text_decoded
from eventgraph.agents.hints import is_field_info, may_run_code, split
from eventgraph.agents.schemas import description_in, is_json_scalar, object_schema
from eventgraph.agents.unabridged import check_item_count
from eventgraph.core.errors import EventgraphError, InvalidArgument, suggest
from eventgraph.core.showing import bounded
from eventgraph.engine.context import Context
from eventgraph.graph.schema import can_take, hint_of, signature_of
from eventgraph.models.messages import ToolSpec

P = ParamSpec("P")
R = TypeVar("R")

Approval = bool | Callable[[dict[str, Any]], object]

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # What both vendors accept.


class ToolError(EventgraphError):
    """Raise it in a tool to give the model just this message as an error result, never in doubt."""


class Escalation(EventgraphError):
    """A tool's error that fails the run, in place of going to the model."""

    retryable = True


@bounded
@dataclass(frozen=True, eq=False)
class Tool(Generic[P, R]):
    """What `tool` gives. Calling it calls the function, and logs nothing."""

    spec: ToolSpec
    function: Callable[P, R]
    approval: Approval
    repeatable: bool
    timeout: float | None
    """In seconds."""
    ordered: bool
    _parameters: "_Parameters" = field(repr=False)
    is_local: bool = field(default=False, repr=False)
    """It touches only the thread's own folder, so it really runs in a what-if and a replay."""

    @property
    def name(self) -> str:
        return self.spec.name

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)


class _ToolOptions(TypedDict, total=False):
    approval: Approval
    repeatable: bool
    timeout: float | None
    ordered: bool
    name: str | None
    description: str | None
    schema: dict[str, Any] | None


@overload
def tool(function: Callable[P, R], **options: Unpack[_ToolOptions]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[_ToolOptions]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, **options: Unpack[_ToolOptions]) -> Any:
    """Make a tool of a function or generator, sync or async. Also a decorator.

    `name`, `description` and `schema` come from the function's name, docstring and type hints,
    unless given. A parameter of type `Context`, or an unannotated `ctx`, gets the task's context
    and is hidden from the model. With `approval`, a call waits for a person's answer: every call,
    or each for whose dict of arguments that function is true. `timeout` bounds a call, in seconds.
    A call that a crash caught in flight, that timed out or that lost its connection is in doubt,
    unless the tool is `repeatable`. A reply that calls an `ordered` tool has its calls run one by
    one, as tools that change files need.
    """
    if function is None:
        return partial(tool, **options)
    if isinstance(function, Tool):
        redefined = _define(function.function, **_options_of(function) | options)
        return replace(redefined, is_local=function.is_local)
    return _define(function, **options)


def _define(
    function: Callable[P, R],
    *,
    approval: Approval = False,
    repeatable: bool = False,
    timeout: float | None = None,
    ordered: bool = False,
    name: str | None = None,
    description: str | None = None,
    schema: dict[str, Any] | None = None,
) -> Tool[P, R]:
    if not callable(function):
        raise InvalidArgument(f"A tool is a function, not {function!r:.80}.")
    _check_approval(approval)
    if timeout is not None:
        check_timeout("timeout", timeout)
    code = _underlying(function)
    documented = type(function) if code.__name__ == "__call__" else code
    name = name or documented.__name__
    if not _NAME.fullmatch(name):
        raise InvalidArgument(
            f"{name!r} cannot name a tool. Pass name=, of up to 64 letters, digits, '_' and '-'."
        )
    summary, descriptions = _read_docstring(getdoc(documented) or "")
    try:
        parameters = _Parameters(function)
        schema = schema or parameters.schema(descriptions)
    except (NameError, TypeError, ValueError) as error:
        raise InvalidArgument(f"The parameters of tool {name!r} have no schema: {error}") from error
    spec = ToolSpec(name, description or summary, schema)
    return Tool(spec, function, approval, repeatable, timeout, ordered, parameters)


def _check_approval(approval: Approval) -> None:
    if isinstance(approval, bool):
        return
    if not callable(approval) or _is_async(approval) or not can_take(approval, 1):
        raise InvalidArgument(
            "`approval` is True, False or a sync function of one dict, the call's arguments, "
            f"not {approval!r:.80}."
        )


def check_timeout(name: str, timeout: float) -> None:
    is_number = isinstance(timeout, int | float) and not isinstance(timeout, bool)
    if not (is_number and 0 < timeout <= TIMEOUT_MAX):
        raise InvalidArgument(f"`{name}` is a number of seconds above 0, not {timeout!r:.80}.")


def _options_of(tool: Tool[..., Any]) -> _ToolOptions:
    return _ToolOptions(
        approval=tool.approval,
        repeatable=tool.repeatable,
        timeout=tool.timeout,
        ordered=tool.ordered,
        name=tool.name,
        description=tool.spec.description,
        schema=tool.spec.parameters,
    )


def bind_call(
    tool: Tool[..., Any], arguments: Mapping[str, Any], ctx: Context
) -> Callable[[], Any]:
    """The tool's function with a model's arguments. Raises `ToolError` if they do not fit."""
    return tool._parameters.bind(_decoded(tool, arguments), ctx)


def needs_approval(tool: Tool[..., Any], arguments: Mapping[str, Any]) -> bool:
    """Whether a person must approve a call whose arguments `bind_call` has accepted.

    The tool's rule sees what the tool would get, converted and with its defaults, so that a model
    cannot pass it by sending "500" for 500 or by leaving an argument out.
    """
    if isinstance(tool.approval, bool):
        return tool.approval
    return bool(tool.approval(tool._parameters.with_defaults(_decoded(tool, arguments))))


def has_own_checks(tool: Tool[..., Any]) -> bool:
    """Whether code of the user's may see a call before it runs: a rule, a class or a validator."""
    return callable(tool.approval) or tool._parameters.may_run_code


def _decoded(tool: Tool[..., Any], arguments: Mapping[str, Any]) -> Any:
    return with_text_decoded(dict(arguments), tool.spec.parameters)


def is_async(tool: Tool[..., Any]) -> bool:
    return tool._parameters.is_async


def by_name(functions: Iterable[Callable[..., Any]]) -> dict[str, Tool[..., Any]]:
    """Tools and plain functions, as tools. Raises `InvalidArgument` if two share a name."""
    if not isinstance(functions, Iterable):
        raise InvalidArgument(f"`tools` is a list of functions, not {functions!r:.80}.")
    tools: dict[str, Tool[..., Any]] = {}
    for each in map(tool, functions):
        if tools.setdefault(each.name, each) is not each:
            raise InvalidArgument(f"Two tools are named {each.name!r}. Give one tool(f, name=...).")
    return tools


def signatures(tools: Iterable[Tool[..., Any]]) -> list[tuple[object, ...]]:
    """What each tool is, by which two agents with no name are told apart."""
    return [(t.name, t.function, t.approval, t.repeatable) for t in tools]


# A function's parameters: their schema for a model, and a model's arguments bound to them.


_CONTEXT_HINTS = (Context, Context | None)


class _Parameters:
    """The parameters that a model may set. Raises `NameError` for a hint that is not defined."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        code = _underlying(function)
        self.is_async = _is_async(function)
        declared = signature_of(function).parameters.values()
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
        hints |= {p.name: Annotated[hints[p.name], p.default] for p in declared if p.name in fields}
        self._hints = {name: hint for name, hint in hints.items() if name not in self._contexts}
        self._required = [n for n in self._hints if self._named[n].default is Parameter.empty]
        self._converters: dict[str, Converter] = {}
        self.may_run_code = any(map(may_run_code, self._hints.values()))

    def schema(self, descriptions: Mapping[str, str]) -> dict[str, Any]:
        """Raises `TypeError` for a type that has no JSON form."""
        schema = object_schema(self._hints)
        for name, described in schema["properties"].items():
            _, notes = split(self._hints[name])
            if description := description_in(notes) or descriptions.get(name):
                own = described.get("description", "") if notes else ""  # It may state a bound.
                is_said = own.startswith(description)
                described["description"] = own if is_said else f"{description} {own}".rstrip()
            if is_json_scalar(default := self._named[name].default):
                described["default"] = default
        return schema | {"required": self._required} if self._required else schema

    def bind(self, arguments: Mapping[str, Any], ctx: Context) -> Callable[[], Any]:
        """The call, ready to make. Raises a `ToolError` that lists all that is wrong."""
        values = deepcopy(self._field_defaults) | self._converted(arguments)
        values |= dict.fromkeys(self._contexts, ctx)
        positional = [
            values.pop(name, p.default)
            for name, p in self._named.items()
            if p.kind is Parameter.POSITIONAL_ONLY
        ]
        call = partial(self._function, *positional, **values)
        return partial(_awaited, call) if self.is_async else call

    def with_defaults(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The value of each parameter that a model may set."""
        defaults = {name: self._named[name].default for name in self._hints}
        return defaults | self._converted(arguments)

    def _converted(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        values = deepcopy(dict(arguments))  # The function's own to change.
        problems = list(self._misnamed(arguments))
        for name in (name for name in self._hints if name in values):
            if values[name] is None and self._named[name].default is None:
                continue
            try:
                if name not in self._converters:
                    self._converters[name] = converter_to(self._hints[name])
                values[name] = self._converters[name](values[name])
            except Exception as error:  # A class's own checks may raise anything.
                problems.append(f"{name!r}: {str(error) or type(error).__name__}.")
        if problems:
            raise ToolError(" ".join(["Invalid arguments.", *problems]))
        return values

    def _misnamed(self, arguments: Mapping[str, Any]) -> Iterator[str]:
        for name in arguments:
            hidden = name in self._bound or name in self._contexts
            if name not in self._hints and (hidden or not self._takes_any):
                yield f"There is no parameter {name!r}. {suggest(name, self._hints)}"
        yield from (f"{name!r} is missing." for name in self._required if name not in arguments)


async def _awaited(call: Callable[[], Any]) -> Any:
    """What an async function returns, or the list of all that an async generator yields."""
    value = call()
    if isawaitable(value):
        value = await value
    if not isinstance(value, AsyncIterator):
        return value
    items = []
    async for item in value:
        items.append(item)
        check_item_count(len(items))
    return items


def _is_async(function: Callable[..., Any]) -> bool:
    code = _underlying(function)
    return any(iscoroutinefunction(f) or isasyncgenfunction(f) for f in (code, unwrap(code)))


def _underlying(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function whose code runs when a partial or a callable object is called."""
    while isinstance(function, partial):
        function = function.func
    return function if hasattr(function, "__name__") else function.__call__  # type: ignore[operator]


def _without_field(parameter: Parameter) -> Parameter:
    """`q: str = Field("x")` has the default "x", and not pydantic's description of it."""
    field = parameter.default
    if not is_field_info(field):
        return parameter
    required = field.is_required()
    default = Parameter.empty if required else field.get_default(call_default_factory=True)
    return parameter.replace(default=default)


def _hint(parameter: Parameter, namespace: dict[str, Any]) -> Any:
    if parameter.annotation is Signature.empty:
        return Context if parameter.name == "ctx" else Any
    return hint_of(parameter, {"Context": Context} | namespace)


# A function's docstring.


class _DocstringStyle(NamedTuple):
    section: re.Pattern[str]
    """Matches a section on parameters. Its group "entries" is the part below the title."""
    template: str
    """Makes one entry into a docstring of this style."""


def _section(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.MULTILINE)


_DOCSTRING_STYLES = {
    "GOOGLE": _DocstringStyle(
        _section(
            r"^ *(?:(?:Keyword )?Arg(?:ument)?s|Param(?:eter)?s): *\n+(?P<entries>"
            r"(?P<margin> +)\S.*(?:\n+(?P=margin).*)*|\w+.*: .*(?:\n(?: +\S|\w+.*: ).*)*)"
        ),
        "\nArgs:\n{}",
    ),
    "NUMPYDOC": _DocstringStyle(
        _section(
            r"^(?:Other )?Parameters\n-{3,} *"
            r"(?P<entries>(?:\n+[\w*]+(?:, *\w+)*(?: *:.*)?$(?!\n-{3})(?:\n+ +\S.*)*)+)"
        ),
        "\nParameters\n----------\n{}",
    ),
    "REST": _DocstringStyle(
        _section(
            r"^(?P<entries>:(?:param|parameter|arg|argument|key|keyword|type) .*(?:\n +\S.*)*)"
        ),
        "\n{}",
    ),
}


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The description of a tool, and that of each parameter. No text is dropped but types.

    The parser gets one entry at a time. Given more, it drops the sections that it does not know,
    and a whole section for one line that it cannot read. Such a line stays in the description.
    """
    parameters: dict[str, str] = {}

    def take_entries(style: str, section: re.Match[str]) -> str:
        unread, is_read = [], False
        for entry in re.split(r"\n(?=\S)", dedent(section["entries"]).strip()):
            found = _parameters_in(entry, style)
            parameters.update(found)
            if found or entry.startswith(":type "):
                is_read = True
            else:
                unread.append(entry)
        return "\0" + "\n".join(unread) + "\0" if is_read else section[0]

    for style, (section, _) in _DOCSTRING_STYLES.items():
        text = section.sub(partial(take_entries, style), text)
    return "\n\n".join(filter(None, map(str.strip, text.split("\0")))), parameters


def _parameters_in(entry: str, style: str) -> dict[str, str]:
    from docstring_parser import DocstringStyle, ParseError, parse  # Few programs need it.

    if style == "GOOGLE":
        entry = indent(entry, "    ")
    entry = re.sub(r"^:param [^:\n]* (?=\w+:)", ":param ", entry)  # It takes no type with spaces.
    try:
        parsed = parse(_DOCSTRING_STYLES[style].template.format(entry), DocstringStyle[style])
    except ParseError:
        return {}
    return {
        name: " ".join((parameter.description or "").split())
        for parameter in parsed.params
        for name in map(str.strip, parameter.arg_name.split(","))
        if name.lstrip("*").isidentifier()
    }
