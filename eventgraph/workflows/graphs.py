"""Running a graph from a workflow, or from any task, as a child thread inside one effect.

The child's questions and sleeps pause the task that runs it, and its own thread knows how far it
has got. So the effect is repeatable: each attempt of the task continues the same child.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from eventgraph.core.codec.records import FieldsShape
from eventgraph.core.errors import IncompleteRun, NodeFailed, RunCancelled
from eventgraph.core.status import Status
from eventgraph.engine.aio import AsyncEngine
from eventgraph.engine.children import ChildRun, prepare_child
from eventgraph.engine.context import Context, effect_call, host_of
from eventgraph.engine.current import current_context
from eventgraph.engine.effects import EffectCall
from eventgraph.engine.host import halt
from eventgraph.engine.options import RunOptions
from eventgraph.engine.outcomes import Halted
from eventgraph.engine.pool import on_worker
from eventgraph.engine.results import RunResult
from eventgraph.engine.sync import Engine, ensure_child
from eventgraph.graph.builder import Graph
from eventgraph.graph.program import compile_graph

Values = dict[str, Any]

_LIMITS = frozenset({Status.STEP_LIMIT, Status.BUDGET_EXHAUSTED})


def run_graph(graph: Graph, input: Mapping[str, Any] | None = None) -> Values:
    """Run `graph` to its end as a child of the running task, and give its channels' values.

    Its questions and limits pause the task. If it fails this raises `NodeFailed`, and `recover`
    continues it. Outside any run, it runs on a log in memory.
    """
    if ctx := current_context():
        call = _GraphCall(ctx, graph, input)
        return call.with_unwritten(call.effect(call.run).perform())
    with Engine(graph, ":memory:") as engine:
        return _final_values(graph, engine.run(input))


async def arun_graph(graph: Graph, input: Mapping[str, Any] | None = None) -> Values:
    """`run_graph` for async code."""
    if ctx := current_context():
        call = _GraphCall(ctx, graph, input)
        return call.with_unwritten(await call.effect(call.arun).aperform())
    async with AsyncEngine(graph, ":memory:") as engine:
        return _final_values(graph, await engine.run(input))


class _GraphCall:
    def __init__(self, ctx: Context, graph: Graph, input: Mapping[str, Any] | None) -> None:
        self._ctx, self._graph, self._input = ctx, graph, input or {}
        self._channels = compile_graph(graph).channels

    def effect(self, function: Any) -> EffectCall:
        key, shape = f"graph:{self._graph.name}", FieldsShape(self._graph.name, frozenset())
        shape.fields.update({name: plan.shape for name, plan in self._channels.items()})
        prepare_child(self._ctx, key, self._graph)
        return effect_call(self._ctx, "agent", key, function, {"input": self._input}, True, shape)

    def with_unwritten(self, values: Values) -> Values:
        """A channel is None until it is written, whatever its type. The effect leaves those out."""
        return dict.fromkeys(self._channels) | values

    def run(self, input: Values) -> Values:
        child = ChildRun(self._ctx)
        child.delegate(self._graph.name, None)
        with self._holding(child) as options, Engine(self._graph, child.log) as engine:
            return self._ended(child, ensure_child(engine, child, input, options))

    async def arun(self, input: Values) -> Values:
        child = ChildRun(self._ctx)
        await on_worker(child.delegate, self._graph.name, None)
        with self._holding(child) as options:
            async with AsyncEngine(self._graph, child.log) as engine:
                return self._ended(child, await ensure_child(engine, child, input, options))

    @contextmanager
    def _holding(self, child: ChildRun) -> Iterator[RunOptions]:
        with child.holding({}) as options:
            try:
                yield options
            except RunCancelled:
                child.stopped(Status.CANCELLED)
                raise
            except NodeFailed:
                child.stopped(Status.FAILED)
                raise

    def _ended(self, child: ChildRun, result: RunResult) -> Values:
        child.stopped(result.status)
        if result.status in _LIMITS:
            halt(host_of(self._ctx), Halted(result.status))
        values = _final_values(self._graph, result)
        return {n: v for n, v in values.items() if v is not None and n in self._channels}


def _final_values(graph: Graph, result: RunResult) -> Values:
    if result.status is not Status.COMPLETED:
        raise IncompleteRun(
            f"Graph {graph.name!r} ended as {result.status}, so it has no result. Where that is "
            "expected, catch this error or run the graph on an engine of its own.",
            status=result.status,
        )
    return dict(result.values)
