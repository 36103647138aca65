"""`@workflow`: a function as a graph of one node, whose channels are its parameters and result."""

import threading
from collections.abc import Awaitable, Callable, Iterator
from functools import cache, cached_property, update_wrapper
from inspect import Parameter, iscoroutine, unwrap
from pathlib import Path
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, cast, overload

from msgspec import UNSET

from eventgraph.core.codec.declared import shape_of
from eventgraph.core.codec.wire import Mismatch
from eventgraph.core.errors import InvalidGraph
from eventgraph.core.limits import Limits
from eventgraph.core.topology import START
from eventgraph.engine.context import Context, host_of
from eventgraph.engine.current import current_context
from eventgraph.graph.builder import Channel, Graph, Retry, WorkflowSchema, overwrite, set_origin
from eventgraph.workflows.signatures import Declaration
from eventgraph.workflows.steps import check_function, is_async

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")

RESULT = "result"


class Workflow(Graph, Generic[P, R]):
    """A graph that is also its function. A call of it is part of the task that makes it, if any."""

    def __init__(
        self,
        function: Callable[P, R],
        *,
        name: str | None = None,
        retry: Retry | None = None,
        timeout: float | None = None,
        limits: Limits | None = None,
    ) -> None:
        check_function("workflow", function)
        own_name = getattr(function, "__name__", type(function).__name__)
        self._declaration, self._given_name = Declaration(function), name
        self._channels = _WorkflowChannels(self._declaration)
        super().__init__(self._channels, name=own_name if name is None else name, limits=limits)
        update_wrapper(self, function, updated=())
        if name is None:  # Many a module has a `main`, so its file and code identify it.
            code = getattr(unwrap(function), "__code__", None)
            set_origin(self, own_name, Path(code.co_filename).name if code else "", function)
        node = self._arun if is_async(function) else self._run
        self.add_node(self.name, node, retry=retry, timeout=timeout)
        self.add_edge(START, self.name)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        function, node = self._declaration.function, self._nodes[0]
        if threading.current_thread() is threading.main_thread() and not current_context():
            _warn_of_plain_call(self.name)
        if not ((node.retry or node.timeout) and current_context()):
            return cast(R, function(*args, **kwargs))
        # Only a task of its own can be retried or cut off.
        given = self._declaration.by_name(args, kwargs)
        input = {name: given[name] for name in self._channels.parameters if name in given}
        return cast(
            R, self._arun_as_child(input) if is_async(function) else self._run_as_child(input)
        )

    def _run_as_child(self, input: dict[str, Any]) -> Any:
        from eventgraph.workflows.graphs import run_graph  # asyncio is slow to import.

        return run_graph(self, input)[RESULT]

    async def _arun_as_child(self, input: dict[str, Any]) -> Any:
        from eventgraph.workflows.graphs import arun_graph  # asyncio is slow to import.

        return (await arun_graph(self, input))[RESULT]

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__(
        self: "Workflow[Concatenate[Any, Q], R]", instance: object, owner: type, /
    ) -> "Workflow[Q, R]": ...
    def __get__(self, instance: object, owner: type, /) -> Any:
        """A method's workflow runs on its object."""
        if instance is None or "self" not in self._declaration.signature.parameters:
            return self
        node, method = self._nodes[0], MethodType(self._declaration.function, instance)
        return Workflow(
            method,
            name=self._given_name,
            retry=node.retry,
            timeout=node.timeout,
            limits=self.limits,
        )

    def __repr__(self) -> str:
        return f"<Workflow {self.name!r}>"

    def _run(self, _state: object, ctx: Context) -> Any:
        result = self._call_in(ctx)  # A plain decorator around an async function hands it on.
        return _written(result) if iscoroutine(result) else {RESULT: result}

    async def _arun(self, _state: object, ctx: Context) -> dict[str, Any]:
        return await _written(self._call_in(ctx))

    def _call_in(self, ctx: Context) -> Any:
        """A node's state is frozen, but a function may change what it is passed: it gets copies."""
        host = host_of(ctx)
        values = host.reader.copies(host.committed)
        args, kwargs = [], {}
        for name, parameter in self._declaration.signature.parameters.items():
            value = values[name] if name in self._channels.parameters else ctx
            if value is None and self._channels.keeps_own_default(name):
                value = parameter.default
            if parameter.kind is Parameter.KEYWORD_ONLY:
                kwargs[name] = value
            else:
                args.append(value)
        return self._declaration.function(*args, **kwargs)


@cache
def _warn_of_plain_call(name: str) -> None:
    """Once for each name. A script that calls its workflow looks durable until it crashes."""
    import logging  # It is slow to import.

    logging.getLogger("eventgraph").warning(
        "Workflow %r was called as a plain function, so nothing is recorded. For a durable run, "
        'use Engine(workflow, "eventgraph.db").ensure({"parameter": value}, thread="t1").',
        name,
    )


async def _written(result: Awaitable[Any]) -> dict[str, Any]:
    return {RESULT: await result}


class _WorkflowChannels(WorkflowSchema):
    """A workflow's schema. It is worked out when an engine reads it, and its hints all exist."""

    def __init__(self, declaration: Declaration) -> None:
        self._declaration = declaration

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """Those that are channels: all but one that asks for the `Context`."""
        declaration = self._declaration
        parameters = declaration.signature.parameters
        for parameter in parameters.values():
            if problem := _problem_with(parameter):
                function = getattr(declaration.function, "__qualname__", declaration.function)
                raise InvalidGraph(f"Workflow {function} takes `{parameter}`, but {problem}.")
        return {
            n: p for n, p in parameters.items() if declaration.hint(p.annotation) is not Context
        }

    @property
    def required(self) -> tuple[str, ...]:
        return tuple(name for name, p in self.parameters.items() if p.default is Parameter.empty)

    def keeps_own_default(self, name: str) -> bool:
        """Whether its default cannot be stored, as a client cannot, so that None stands for it."""
        return self.parameters[name].default is not Parameter.empty and self[name].initial is UNSET

    @cached_property
    def _channels(self) -> dict[str, Channel]:
        channels = {name: self._channel(p) for name, p in self.parameters.items()}
        return channels | {RESULT: Channel(self._declaration.returns, reducer=overwrite)}

    def _channel(self, parameter: Parameter) -> Channel:
        hint, default = self._declaration.hint(parameter.annotation), parameter.default
        is_stored = default is not Parameter.empty and _fits(hint, default)
        return Channel(hint, reducer=overwrite, initial=default if is_stored else UNSET)

    def __getitem__(self, name: str) -> Channel:
        return self._channels[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._channels)

    def __len__(self) -> int:
        return len(self._channels)


def _problem_with(parameter: Parameter) -> str | None:
    if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
        return "each input is a channel with a name. Take a list or a dict instead"
    if parameter.name == RESULT:
        return "that channel holds what it returns. Rename the parameter"
    if parameter.name == "self":
        return "has no object. Give the engine the method of an instance"
    return None


def _fits(hint: Any, value: object) -> bool:
    try:
        shape_of(hint).encode(value)
    except Mismatch:
        return False
    return True


class _WorkflowDecorator:
    def __init__(self, **options: Any) -> None:
        self._options = options

    def __call__(self, function: Callable[P, R], /) -> Workflow[P, R]:
        return Workflow(function, **self._options)


@overload
def workflow(function: Callable[P, R], /) -> Workflow[P, R]: ...
@overload
def workflow(
    *,
    name: str | None = None,
    retry: Retry | None = None,
    timeout: float | None = None,
    limits: Limits | None = None,
) -> _WorkflowDecorator: ...
def workflow(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    retry: Retry | None = None,
    timeout: float | None = None,
    limits: Limits | None = None,
) -> Any:
    """Make a sync or async function a graph, for any engine, worker or command.

    Its parameters are the input channels, and what it returns goes to the channel `result`. After
    a pause or a crash it runs again from its top, so put what must happen once in a `step`.
    `retry` and `timeout` are those of `Graph.add_node`, and `name` and `limits` those of `Graph`.

    Called outside a run, it is the plain function and records nothing. An engine makes it durable:

        with Engine(desk, "eventgraph.db") as engine:  # The log that the commands read.
            run = engine.ensure({"question": "Hi"}, thread="t1")  # Starts it, or carries on.
            print(run.interrupts or run.values["result"])
    """
    decorate = _WorkflowDecorator(name=name, retry=retry, timeout=timeout, limits=limits)
    return decorate if function is None else decorate(function)
