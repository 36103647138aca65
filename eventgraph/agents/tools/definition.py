"""`tool`: a function, described for a model."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from inspect import getdoc
from typing import Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, overload

from eventgraph.agents.tools.docstrings import parse_docstring
from eventgraph.agents.tools.parameters import Parameters, underlying
from eventgraph.core.errors import InvalidArgument
from eventgraph.models.request import ToolSpec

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


def signatures(tools: Iterable[Callable[..., Any]]) -> list[tuple[str, Callable[..., Any]]]:
    """The name and function of each tool, by which two agents with no name are told apart."""
    return [(name, each.function) for name, each in by_name(tools).items()]
