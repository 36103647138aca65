"""One call on an agent's thread, from its checks to its outcome, for both kinds of engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from eventgraph.agents.schemas import to_text
from eventgraph.agents.subagents.agent import TypedAgent, objection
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
from eventgraph.core.codec.declared import shape_of
from eventgraph.core.codec.untyped import admit
from eventgraph.core.codec.wire import Mismatch, Reading
from eventgraph.core.errors import (
    EventgraphError,
    InvalidResume,
    NothingToRecover,
    RunCancelled,
    StorageError,
    UnknownThread,
    ValidationError,
)
from eventgraph.core.status import BROKEN, Status
from eventgraph.engine.aio import AsyncEngine
from eventgraph.engine.children import ChildRun
from eventgraph.engine.options import RunOptions, check_count
from eventgraph.engine.results import RunResult
from eventgraph.engine.sync import Engine
from eventgraph.graph.builder import Graph
from eventgraph.log.journal import Journal
from eventgraph.log.log import Log
from eventgraph.log.views import Child
from eventgraph.models.provider import on_worker

# One call on an agent's thread, from its checks to its outcome, for both kinds of engine.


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


# The ways to go on with a standalone child.


class _Continuation(AgentCall):
    def __init__(self, runnable: Runnable, log: Log, options: RunOptions, child: Child) -> None:
        super().__init__(runnable, log, options)
        if not isinstance(child, Child):
            raise ValidationError(f"Give the `child` of an outcome, not {child!r:.80}.")
        if child.agent != self.agent.id:
            raise self.not_ours(child.thread, child.agent)
        if child.depth or child.tool_call_id:
            message = f"Thread {child.thread!r} is a delegated child, so its parent continues it."
            raise ValidationError(message, thread=child.thread)
        self.child = child

    def open(self) -> Journal:
        return self.check_is_ours(self.log._threads.open(self.child.thread))


class Resumption(_Continuation):
    def __init__(
        self,
        runnable: Runnable,
        log: Log,
        options: RunOptions,
        child: Child,
        answers: Mapping[str, Any],
    ) -> None:
        super().__init__(runnable, log, options, child)
        self._answers = answers

    def open(self) -> Journal:
        journal = super().open()
        if journal.status not in (Status.INTERRUPTED, Status.SAFE_POINT, Status.SLEEPING):
            message = f"Thread {journal.name!r} is {journal.status}, not suspended."
            raise InvalidResume(f"{message} Nothing was stored.", thread=journal.name)
        return journal

    def make(self, engine: Any, options: RunOptions) -> Any:
        return engine.resume(self.child.thread, answers=self._answers, **options)


class Recovery(_Continuation):
    def open(self) -> Journal:
        journal = super().open()
        if journal.status not in BROKEN:
            raise NothingToRecover(
                f"Thread {journal.name!r} is {journal.status}, so it has no broken-off work.",
                thread=journal.name,
                status=journal.status,
            )
        return journal

    def make(self, engine: Any, options: RunOptions) -> Any:
        return engine.recover(self.child.thread, **options)


# The ways to run an agent on an input: anew, by a thread's name, or as a task's child.


class NamedRun(AgentCall):
    """Starts the thread, continues it, or gives its stored outcome."""

    def __init__(
        self, runnable: Runnable, log: Log, options: RunOptions, input: Any, thread: str
    ) -> None:
        super().__init__(runnable, log, options)
        self._input = self._checked(input)
        self.child = Child(thread, self.agent.id)

    def open(self) -> Journal | Blocked:
        journal = self.check_is_ours(self.log._threads.open(self.child.thread, create=True))
        return (self._objection() if journal.is_new else None) or journal

    def make(self, engine: Any, options: RunOptions) -> Any:
        input = {"messages": to_text(self._input)}
        return engine.ensure(input, thread=self.child.thread, **options)

    def _checked(self, input: Any) -> Any:
        """The input as its declared type, of which it may be the JSON spelling."""
        shape = shape_of(self.agent.input)
        try:
            return shape.decode(admit(shape, input), Reading())
        except Mismatch as mismatch:
            raise mismatch.error(f"The input of agent {self.agent.id!r}") from None

    def _objection(self) -> Blocked | None:
        return objection(self.agent.input_guardrails, self._input, "input")


class NewRun(NamedRun):
    """Without an outcome the thread is deleted, unless it is the record of a tool having acted."""

    @contextmanager
    def around(self, options: RunOptions) -> Iterator[RunOptions]:
        try:
            yield options
        except BaseException as error:
            thread = self.child.thread
            if _has_acted(self.log, thread):
                error.add_note(f"The agent may have acted, so thread {thread!r} is kept.")
                raise
            with suppress(EventgraphError):  # It may never have been stored.
                self.log.delete(thread)
            if isinstance(error, RunCancelled):
                raise RunCancelled(f"The run of agent {self.agent.id!r} was cancelled.") from None
            if isinstance(error, EventgraphError):
                error.thread = None
            raise


def _has_acted(log: Log, thread: str) -> bool:
    """Whether an effect that is not repeatable began, in the thread or in one of its children."""
    try:
        return any(not effect.start.repeatable for effect in log.effects(thread)) or any(
            _has_acted(log, child.thread) for child in log.children(thread)
        )
    except EventgraphError as error:
        return not isinstance(error, UnknownThread)  # A thread that cannot be read may have.


class LinkedRun(NamedRun):
    """A named thread that a task runs. Its questions and its usage reach the task's thread."""

    def __init__(
        self,
        runnable: Runnable,
        log: Log,
        options: RunOptions,
        input: Any,
        thread: str,
        link: ChildRun,
    ) -> None:
        super().__init__(runnable, log, options, input, thread)
        self._link = link

    def open(self) -> Journal | Blocked:
        if self._link.is_new and isinstance(opened := super().open(), Blocked):
            return opened
        return self.check_is_ours(self._link.borrow(self.agent.id, self.log, self.child.thread))

    @contextmanager
    def around(self, options: RunOptions) -> Iterator[RunOptions]:
        with self._link.holding(options) as capped:
            try:
                yield capped
            except RunCancelled:
                self.ended(Status.CANCELLED)
                raise

    def may_be_outcome(self, error: BaseException) -> bool:
        """The log's trouble is not the child's. The parent fails, and can be recovered."""
        if isinstance(error, StorageError):
            return False
        return error.__cause__ is None or self.may_be_outcome(error.__cause__)

    def ended(self, status: Status) -> None:
        self._link.stopped(status)


class DelegatedRun(LinkedRun):
    """A thread of the task's own, in the same log."""

    def __init__(
        self,
        runnable: Runnable,
        options: RunOptions,
        input: Any,
        link: ChildRun,
        call_id: str | None,
    ) -> None:
        super().__init__(runnable, link.log, options, input, "", link)
        self._call_id = call_id

    def open(self) -> Journal | Blocked:
        if self._link.is_new and (blocked := self._objection()):
            return blocked
        journal = self._link.delegate(self.agent.id, self._call_id)
        self.child = Child(journal.name, self.agent.id, self._link.depth, self._call_id)
        return journal
