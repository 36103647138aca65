"""One call on an agent's thread, from its checks to its `Outcome`, on either kind of engine.

`AgentCall` holds the sequence: open the thread, call the engine, and turn the result or the
failure into an outcome. Its subclasses are the kinds of call:

    NamedRun          `run(input, thread=...)`: starts that thread, or continues it
      NewRun          `run(input)`: a new thread, which a failure deletes
      RunFromTask     `run(input, thread=..., context=ctx)`: it reports to the task's thread
        DelegatedRun  a task tool, or `run(input, context=ctx)`: a child of the task's thread
    Resumption        `resume(child, answers)`
    Recovery          `recover(child)`
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Literal

from eventgraph.agents.content import as_parts, content_of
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
from eventgraph.core.codec.untyped import as_type
from eventgraph.core.errors import (
    EventgraphError,
    InvalidArgument,
    InvalidResume,
    NothingToRecover,
    RunCancelled,
    StorageError,
    UnknownThread,
    ValidationError,
)
from eventgraph.core.limits import check_count
from eventgraph.core.status import BROKEN, Status
from eventgraph.engine.aio import AsyncEngine
from eventgraph.engine.children import ChildRun
from eventgraph.engine.options import RunOptions
from eventgraph.engine.pool import on_worker
from eventgraph.engine.results import RunResult
from eventgraph.engine.sync import Engine, ensure_child
from eventgraph.graph.builder import Graph
from eventgraph.log.access import journals_of, readers_of
from eventgraph.log.journal import Journal
from eventgraph.log.log import Log
from eventgraph.log.views import Child
from eventgraph.models.messages import Message


@dataclass(frozen=True, kw_only=True)
class BuiltAgent:
    """An agent's graph, with what a caller needs of the `TypedAgent` that it was built from."""

    id: str
    description: str
    graph: Graph
    input: Any
    input_guardrails: Sequence[Callable[[Any], object]]
    max_steps: int
    token_budget: int | None


def run_guardrails(
    guardrails: Iterable[Callable[[Any], object]], value: Any, stage: Literal["input", "output"]
) -> Blocked | None:
    """The objection of the first guardrail that has one."""
    for guardrail in guardrails:
        verdict = guardrail(value)
        if isinstance(verdict, str):
            return Blocked(verdict, stage)
        if verdict is not None:  # Whether True means "safe" or "tripped" is anybody's guess.
            raise InvalidArgument(f"A guardrail gives a reason to block, or None; got {verdict!r}.")
    return None


class AgentCall(ABC):
    """A subclass says which thread it opens, and which of the engine's calls it makes."""

    child: Child
    """Set by `open`."""

    def __init__(self, agent: BuiltAgent, log: Log, options: RunOptions) -> None:
        self.agent, self.log = agent, log
        self._options = options
        self._outcome: Outcome[Any]

    @abstractmethod
    def open(self) -> Journal | Blocked:
        """Read the thread, and check that this call may continue it. This blocks on the log."""

    @abstractmethod
    def call_engine(self, engine: Any, options: RunOptions) -> Any:
        """Make the call on a sync or async engine, and return its result or its awaitable."""

    def around(self, options: RunOptions) -> AbstractContextManager[RunOptions]:
        """Entered around the engine's call. A failure that is an outcome does not reach it."""
        return nullcontext(options)

    def may_be_outcome(self, error: BaseException) -> bool:
        """Whether this error may be returned as `Refused`, in place of being raised."""
        return True

    def ended(self, status: Status) -> None:  # noqa: B027
        """Called once the run has come to an outcome."""

    def perform(self) -> Outcome[Any]:
        opened = self.open()
        if isinstance(opened, Blocked):
            return NotStarted(opened)
        with self._running(opened) as options, Engine(self.agent.graph, self.log) as engine:
            self._finish(self.call_engine(engine, options))
        return self._outcome

    async def aperform(self) -> Outcome[Any]:
        opened = await on_worker(self.open)
        if isinstance(opened, Blocked):
            return NotStarted(opened)
        with self._running(opened) as options:
            async with AsyncEngine(self.agent.graph, self.log) as engine:
                self._finish(await self.call_engine(engine, options))
        return self._outcome

    def check_owner(self, journal: Journal) -> Journal:
        if not journal.is_new and (name := journal.thread.top.topology.name) != self.agent.id:
            raise self.wrong_owner(journal.name, name)
        return journal

    def wrong_owner(self, thread: str, owner: str) -> ValidationError:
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
                if not (self.may_be_outcome(error) and self._failure_as_outcome(began)):
                    raise

    def _failure_as_outcome(self, began: int) -> bool:
        """Take the error as an outcome, if this call left the thread failed."""
        reader = readers_of(self.log).find(self.child.thread)
        if reader is None:
            return False
        thread = reader.fold().thread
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


# Continuing a standalone child.


class _Continuation(AgentCall):
    def __init__(self, agent: BuiltAgent, log: Log, options: RunOptions, child: Child) -> None:
        super().__init__(agent, log, options)
        if not isinstance(child, Child):
            raise ValidationError(f"Give the `child` of an outcome, not {child!r:.80}.")
        if child.agent != self.agent.id:
            raise self.wrong_owner(child.thread, child.agent)
        if child.depth or child.tool_call_id:
            message = f"Thread {child.thread!r} is a delegated child, so its parent continues it."
            raise ValidationError(message, thread=child.thread)
        self.child = child

    def open(self) -> Journal:
        return self.check_owner(journals_of(self.log).open(self.child.thread))


class Resumption(_Continuation):
    def __init__(
        self,
        agent: BuiltAgent,
        log: Log,
        options: RunOptions,
        child: Child,
        answers: Mapping[str, Any],
    ) -> None:
        super().__init__(agent, log, options, child)
        self._answers = answers

    def open(self) -> Journal:
        journal = super().open()
        if journal.status not in (Status.INTERRUPTED, Status.SAFE_POINT, Status.SLEEPING):
            message = f"Thread {journal.name!r} is {journal.status}, not suspended."
            raise InvalidResume(f"{message} Nothing was stored.", thread=journal.name)
        return journal

    def call_engine(self, engine: Any, options: RunOptions) -> Any:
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

    def call_engine(self, engine: Any, options: RunOptions) -> Any:
        return engine.recover(self.child.thread, **options)


# Running an agent on an input.


class NamedRun(AgentCall):
    """Starts the thread, continues it, or gives its stored outcome."""

    def __init__(
        self, agent: BuiltAgent, log: Log, options: RunOptions, input: Any, thread: str
    ) -> None:
        super().__init__(agent, log, options)
        # An agent that takes text also takes content parts. Its guardrails are given their text.
        parts = as_parts(input) if agent.input is str else None
        self._input = parts.text if parts else self._converted(input)
        self._content = parts or content_of(self._input)
        self.child = Child(thread, self.agent.id)

    def open(self) -> Journal | Blocked:
        journal = self.check_owner(journals_of(self.log).open(self.child.thread, create=True))
        return (self._objection() if journal.is_new else None) or journal

    def call_engine(self, engine: Any, options: RunOptions) -> Any:
        return engine.ensure(self._graph_input(), thread=self.child.thread, **options)

    def _graph_input(self) -> dict[str, Message]:
        return {"messages": Message("user", self._content.text, media=self._content.media)}

    def _converted(self, input: Any) -> Any:
        return as_type(self.agent.input, input, f"The input of agent {self.agent.id!r}")

    def _objection(self) -> Blocked | None:
        return run_guardrails(self.agent.input_guardrails, self._input, "input")


class NewRun(NamedRun):
    """A run on a new thread. If the run raises, the thread is deleted, unless a tool has acted."""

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


class RunFromTask(NamedRun):
    """A named thread that a task runs. Its questions and its usage reach the task's thread."""

    def __init__(
        self,
        agent: BuiltAgent,
        log: Log,
        options: RunOptions,
        input: Any,
        thread: str,
        child_run: ChildRun,
    ) -> None:
        super().__init__(agent, log, options, input, thread)
        self._child_run = child_run

    def open(self) -> Journal | Blocked:
        if self._child_run.is_new and isinstance(opened := super().open(), Blocked):
            return opened
        return self.check_owner(self._child_run.borrow(self.agent.id, self.log, self.child.thread))

    def call_engine(self, engine: Any, options: RunOptions) -> Any:
        return ensure_child(engine, self._child_run, self._graph_input(), options)

    @contextmanager
    def around(self, options: RunOptions) -> Iterator[RunOptions]:
        with self._child_run.holding(options) as capped:
            try:
                yield capped
            except RunCancelled:
                self.ended(Status.CANCELLED)
                raise

    def may_be_outcome(self, error: BaseException) -> bool:
        """A storage error is no failure of the child. It fails the parent, which can recover."""
        if isinstance(error, StorageError):
            return False
        return error.__cause__ is None or self.may_be_outcome(error.__cause__)

    def ended(self, status: Status) -> None:
        self._child_run.stopped(status)


class DelegatedRun(RunFromTask):
    """A run on a child thread that belongs to the calling task, in the same log."""

    def __init__(
        self,
        agent: BuiltAgent,
        options: RunOptions,
        input: Any,
        child_run: ChildRun,
        call_id: str | None,
    ) -> None:
        super().__init__(agent, child_run.log, options, input, "", child_run)
        self._call_id = call_id

    def open(self) -> Journal | Blocked:
        if self._child_run.is_new and (blocked := self._objection()):
            return blocked
        journal = self._child_run.delegate(self.agent.id, self._call_id)
        self.child = Child(journal.name, self.agent.id, self._child_run.depth, self._call_id)
        return journal
