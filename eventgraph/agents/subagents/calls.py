"""One call on an agent's thread, from its checks to its outcome, for both kinds of engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from eventgraph.agents.subagents.agent import TypedAgent
from eventgraph.agents.subagents.outcomes import (
    Blocked,
    Failed,
    NotStarted,
    Outcome,
    Refused,
    Reported,
    StepLimitReached,
    Suspended,
    TokenLimitReached,
)
from eventgraph.core.errors import ValidationError
from eventgraph.core.status import Status
from eventgraph.engine.drivers.aio import AsyncEngine
from eventgraph.engine.drivers.sync import Engine
from eventgraph.engine.options import RunOptions, check_count
from eventgraph.engine.results import RunResult
from eventgraph.graph.builder import Graph
from eventgraph.log.journal import Journal
from eventgraph.log.log import Log
from eventgraph.log.views import Child
from eventgraph.models.blocking import on_worker


@dataclass(frozen=True)
class Runnable:
    agent: TypedAgent[Any, Any]
    graph: Graph


class AgentCall(ABC):
    """A subclass says which thread it opens, and which of the engine's calls it makes."""

    child: Child
    """Set by `open`."""

    def __init__(self, runnable: Runnable, log: Log, options: RunOptions) -> None:
        self.agent, self.graph, self.log = runnable.agent, runnable.graph, log
        self._options = options
        self._outcome: Outcome[Any]

    @abstractmethod
    def open(self) -> Journal | Blocked:
        """The thread as it stands, if this call may go on with it. It blocks."""

    @abstractmethod
    def make(self, engine: Any, options: RunOptions) -> Any:
        """Call either kind of engine."""

    def around(self, options: RunOptions) -> AbstractContextManager[RunOptions]:
        """Entered around the engine's call. A failure that is an outcome does not reach it."""
        return nullcontext(options)

    def may_be_outcome(self, error: BaseException) -> bool:
        return True

    def ended(self, status: Status) -> None:  # noqa: B027
        """The run has come to an outcome."""

    def perform(self) -> Outcome[Any]:
        opened = self.open()
        if isinstance(opened, Blocked):
            return NotStarted(opened)
        with self._running(opened) as options, Engine(self.graph, self.log) as engine:
            self._finish(self.make(engine, options))
        return self._outcome

    async def aperform(self) -> Outcome[Any]:
        opened = await on_worker(self.open)
        if isinstance(opened, Blocked):
            return NotStarted(opened)
        with self._running(opened) as options:
            async with AsyncEngine(self.graph, self.log) as engine:
                self._finish(await self.make(engine, options))
        return self._outcome

    def check_is_ours(self, journal: Journal) -> Journal:
        if not journal.is_new and (name := journal.thread.top.topology.name) != self.agent.id:
            raise self.not_ours(journal.name, name)
        return journal

    def not_ours(self, thread: str, owner: str) -> ValidationError:
        message = f"Thread {thread!r} belongs to {owner!r}, not to agent {self.agent.id!r}."
        return ValidationError(f"{message} Nothing was stored.", thread=thread)

    @contextmanager
    def _running(self, journal: Journal) -> Iterator[RunOptions]:
        limits: RunOptions = {
            "max_steps": self.agent.max_steps,
            "token_budget": self.agent.token_budget,
        }
        limits |= self._options
        check_count("max_steps", limits["max_steps"], least=0)
        # Both limits hold for the whole run, so a stopped one goes on only under a higher limit.
        limits["max_steps"] = max(limits["max_steps"] - journal.thread.step, 0)
        began = journal.thread.position
        with self.around(limits) as options:
            try:
                yield options
            except Exception as error:
                if not (self.may_be_outcome(error) and self._fail(began)):
                    raise

    def _fail(self, began: int) -> bool:
        """Take the error as an outcome, if this call left the thread failed."""
        threads = self.log._threads
        if threads.store.find(self.child.thread) is None:
            return False
        thread = threads.load(threads.lineage(self.child.thread))[0].thread
        fault = thread.released and thread.released.error
        if not fault or thread.position <= began:
            return False
        self._outcome = Refused(self.child, Failed(fault.message, fault.type), thread.usage)
        self.ended(Status.FAILED)
        return True

    def _finish(self, result: RunResult) -> None:
        self._outcome = self._outcome_of(result)
        self.ended(result.status)

    def _outcome_of(self, result: RunResult) -> Outcome[Any]:
        child, usage = self.child, result.usage
        match result.status:
            case Status.INTERRUPTED | Status.SAFE_POINT | Status.SLEEPING:
                return Suspended(child, result.interrupts, usage)
            case Status.STEP_LIMIT:
                return Refused(child, StepLimitReached(self.log.state(child.thread).step), usage)
            case Status.BUDGET_EXHAUSTED:
                return Refused(child, TokenLimitReached(usage.total_tokens), usage)
        if refusal := result.values["refusal"]:
            return Refused(child, refusal, usage)
        return Reported(result.values["report"], child, usage)
