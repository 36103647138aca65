"""Runs one attempt with the engine's own `Attempt` and `Context`, on this OS thread."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from eventgraph.agents.subagents.bound import agent_graphs
from eventgraph.core.channels import Channels
from eventgraph.core.events import TOP, Event, TaskKey
from eventgraph.core.state import Frame, Thread
from eventgraph.debug.replaying.offline import Guard, new_loop
from eventgraph.debug.replaying.prompter import Prompter
from eventgraph.debug.replaying.takes import Take
from eventgraph.engine.calls import Start
from eventgraph.engine.drivers.bridge import Bridge
from eventgraph.engine.drivers.pool import ThreadPool
from eventgraph.engine.options import Options
from eventgraph.engine.stepping.attempt import Attempt
from eventgraph.engine.stepping.outcomes import STOPPED, Outcome
from eventgraph.engine.stepping.run import Run
from eventgraph.engine.stepping.task import TaskRunner
from eventgraph.engine.stepping.visit import Visit
from eventgraph.engine.values.reading import Reader
from eventgraph.graph.builder import Graph
from eventgraph.graph.program import Function
from eventgraph.log.commits import Ticket
from eventgraph.log.journal import Journal
from eventgraph.log.log import Log
from eventgraph.log.replay import Replayed
from eventgraph.log.threads import Threads

T = TypeVar("T")
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


class Stage:
    """The driver of a replay's attempts. Its async nodes share one loop, as an engine's do."""

    def __init__(self, log: Log, context: Any, wrap: Wrap | None) -> None:
        self.log, self._threads, self._context, self._wrap = log, log._threads, context, wrap
        self._loop = asyncio.Runner(loop_factory=new_loop)
        self.guard = Guard()
        self.agents: dict[str, Graph] = {}
        """The graphs of the agents that the latest attempt ran, by their effects' slots."""
        self.bridge = Bridge(ThreadPool(), self._threads.queue)

    def perform(
        self,
        reader: Reader,
        step: int,
        key: TaskKey,
        received: Channels,
        take: Take,
        prompter: Prompter,
    ) -> Outcome:
        """`step` is how many steps the task's graph had committed."""
        (node, send), end = key, take.end
        function = reader.program.nodes[node].body
        assert end is not None
        assert isinstance(function, Function)
        if self._wrap:
            function = replace(function, call=self._wrap(function.call))
        task = prompter.blank_task
        frame = Frame(reader.program.topology, received, step, tasks={node: task})
        frame.send_tasks = {} if send is None else {send: task}
        thread = Thread(frames={TOP: frame}, seed=end.seed)
        journal = _Unwritten(end.thread, thread, self._threads, prompter.hear)
        options = Options(1, 1, context=self._context, interceptors=[prompter.intercept])
        run = _Rehearsal(self._threads, Start(journal, reader, options, "run", []), self)
        runner = TaskRunner(Visit(run, reader, TOP, lambda _event: None), node, send, received)
        runner.folded = task
        attempt = Attempt(runner, function, take.number)
        self.agents = {}
        token = agent_graphs.set(self.agents)
        try:
            if function.is_async:
                self.spawn(attempt, None)
            else:
                copy_context().run(attempt.call)
        finally:
            attempt.is_over = True
            agent_graphs.reset(token)
        return run.outcome()

    def spawn(self, attempt: Attempt, awaitable: Awaitable[Any] | None) -> None:
        run = partial(self._loop.run, attempt.acall(awaitable), context=copy_context())
        attempt.run.report(attempt, _off_loop(run))

    def wake(self) -> None:
        """Nothing waits."""

    def close(self) -> None:
        _off_loop(self._loop.close)


def _off_loop(function: Callable[[], T]) -> T:
    """Call it here, unless this OS thread is already running a loop, as a notebook's is."""
    if asyncio._get_running_loop() is None:
        return function()
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


class _Unwritten(Journal):
    """Shows its events to a listener, and neither folds nor stores them."""

    def __init__(
        self, name: str, thread: Thread, threads: Threads, hear: Callable[[Event], None]
    ) -> None:
        super().__init__(name, 0, Replayed(thread), threads.queue, threads.topologies)
        self._hear = hear

    def record(self, event: Event) -> None:
        self._hear(event)

    def seal(self, *, progress: bool = False) -> Ticket | None:
        return None


class _Rehearsal(Run):
    """A run that never claims its thread or takes a step. It only receives one outcome."""

    def __init__(self, threads: Threads, start: Start, stage: Stage) -> None:
        super().__init__(threads, start, stage, streaming=False)
        self._reported: Outcome = STOPPED

    def report(self, attempt: Attempt, outcome: Outcome) -> None:
        self._reported = outcome

    def progressed(self) -> None:
        """There is nothing to store."""

    def outcome(self) -> Outcome:
        if self._abort:
            raise self._abort
        return self._reported
