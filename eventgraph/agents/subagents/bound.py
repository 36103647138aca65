"""`BoundAgent`: an agent with its provider and its log."""

import os
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, Generic, Self, Unpack

from eventgraph.agents.subagents.agent import Delegation, In, Out, TypedAgent
from eventgraph.agents.subagents.calls import (
    AgentCall,
    DelegatedRun,
    LinkedRun,
    NamedRun,
    NewRun,
    Recovery,
    Resumption,
)
from eventgraph.agents.subagents.graphs import runnable
from eventgraph.agents.subagents.outcomes import NotStarted, Outcome, Refused, Reported
from eventgraph.core.state import effect_slot
from eventgraph.engine.children import ChildRun
from eventgraph.engine.context import Context
from eventgraph.engine.effects import forget
from eventgraph.engine.options import RunOptions
from eventgraph.graph.builder import Graph
from eventgraph.log.log import Log
from eventgraph.log.views import Child, new_thread_id
from eventgraph.models.provider import Provider

agent_graphs: ContextVar[dict[str, Graph] | None] = ContextVar("agent_graphs", default=None)
"""Where a replay collects the graph of each agent that a node runs, by its effect's slot."""


class BoundAgent(Generic[In, Out]):
    """Safe to share between OS threads and event loops. Every call takes the engine's options."""

    def __init__(
        self, agent: TypedAgent[In, Out], provider: Provider, log: Log | str | os.PathLike[str]
    ) -> None:
        self._runnable = runnable(agent, provider, agent.delegation or Delegation())
        self.agent, self.provider, self.graph = agent, provider, self._runnable.graph
        self.log = log if isinstance(log, Log) else Log(log)
        self._owns_log = self.log is not log

    def run(
        self, input: In, *, thread: str | None = None, **options: Unpack[RunOptions]
    ) -> Outcome[Out]:
        """Run on a new thread or, with `thread`, start it, continue it or give its stored outcome.

        A failure that left work to recover is an outcome. Any other raises, and deletes a thread
        that the caller did not name, unless an effect that is not repeatable had begun in it.

        In a node, pass `context=ctx`. The agent's questions then pause the node's thread, its
        usage counts there, and without `thread` it is a delegated child of that thread.
        """
        if not isinstance(ctx := options.get("context"), Context):
            return self._call(input, thread, options).perform()

        def perform(_logged_input: object) -> list[Outcome[Out]]:
            return [self._linked_call(input, thread, options, ChildRun(ctx)).perform()]

        key, how = self._effect(ctx)
        return ctx.effect(key, perform, input, **how)[0]

    async def arun(
        self, input: In, *, thread: str | None = None, **options: Unpack[RunOptions]
    ) -> Outcome[Out]:
        """`run`, awaited."""
        if not isinstance(ctx := options.get("context"), Context):
            return await self._call(input, thread, options).aperform()

        async def perform(_logged_input: object) -> list[Outcome[Out]]:
            return [await self._linked_call(input, thread, options, ChildRun(ctx)).aperform()]

        key, how = self._effect(ctx)
        return (await ctx.aeffect(key, perform, input, **how))[0]

    def resume(
        self, child: Child, answers: Mapping[str, Any], **options: Unpack[RunOptions]
    ) -> Outcome[Out]:
        """Answer any of a suspended child's questions, by id. The rest stay parked.

        Raises `InvalidResume` if an id is not pending or the child is not suspended, and
        `ValidationError` if it is delegated or another agent's.
        """
        return Resumption(self._runnable, self.log, options, child, answers).perform()

    async def aresume(
        self, child: Child, answers: Mapping[str, Any], **options: Unpack[RunOptions]
    ) -> Outcome[Out]:
        """`resume`, awaited."""
        return await Resumption(self._runnable, self.log, options, child, answers).aperform()

    def recover(self, child: Child, **options: Unpack[RunOptions]) -> Outcome[Out]:
        """Continue a failed, cancelled or crashed child. No finished work runs again.

        Raises `NothingToRecover` for any other, and `ValidationError` as `resume` does.
        """
        return Recovery(self._runnable, self.log, options, child).perform()

    async def arecover(self, child: Child, **options: Unpack[RunOptions]) -> Outcome[Out]:
        """`recover`, awaited."""
        return await Recovery(self._runnable, self.log, options, child).aperform()

    def close(self) -> None:
        """Close the log, if it was given as a path."""
        if self._owns_log:
            self.log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<BoundAgent {self.agent.id!r} on {self.log.path!r}>"

    def _call(self, input: In, thread: str | None, options: RunOptions) -> AgentCall:
        if thread is None:
            return NewRun(self._runnable, self.log, options, input, new_thread_id())
        return NamedRun(self._runnable, self.log, options, input, thread)

    def _linked_call(
        self, input: In, thread: str | None, options: RunOptions, link: ChildRun
    ) -> AgentCall:
        if thread is None or link.in_experiment:  # An experiment changes no thread but its own.
            return DelegatedRun(self._runnable, options, input, link, None)
        return LinkedRun(self._runnable, self.log, options, input, thread, link)

    def _effect(self, ctx: Context) -> tuple[str, dict[str, Any]]:
        """The effect that logs the outcome for replay. A live run always asks the child's thread.

        The outcome goes in a list, or its `usage` would be counted a second time.
        """
        key, outcome = f"agent:{self.agent.id}", Reported[self.agent.output] | Refused | NotStarted  # type: ignore[name-defined]
        forget(ctx, key)
        if (graphs := agent_graphs.get()) is not None:
            graphs[effect_slot(key, ctx._occurrences[key])] = self.graph
        return key, {"repeatable": True, "returns": list[outcome]}  # type: ignore[valid-type]
