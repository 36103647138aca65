"""The ways to run an agent on an input: anew, by a thread's name, or as a task's child."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from eventgraph.agents.subagents.calls import AgentCall, Runnable
from eventgraph.agents.subagents.guardrails import objection
from eventgraph.agents.subagents.outcomes import Blocked
from eventgraph.agents.tools.jsontypes import to_text
from eventgraph.core.codec.declared import shape_of
from eventgraph.core.codec.outside import admit
from eventgraph.core.codec.wire import Mismatch, Reading
from eventgraph.core.errors import EventgraphError, RunCancelled, StorageError, UnknownThread
from eventgraph.core.status import Status
from eventgraph.engine.durable.link import Link
from eventgraph.engine.options import RunOptions
from eventgraph.log.journal import Journal
from eventgraph.log.log import Log
from eventgraph.log.views import Child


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
        self, runnable: Runnable, log: Log, options: RunOptions, input: Any, thread: str, link: Link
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
        self, runnable: Runnable, options: RunOptions, input: Any, link: Link, call_id: str | None
    ) -> None:
        super().__init__(runnable, link.log, options, input, "", link)
        self._call_id = call_id

    def open(self) -> Journal | Blocked:
        if self._link.is_new and (blocked := self._objection()):
            return blocked
        journal = self._link.delegate(self.agent.id, self._call_id)
        self.child = Child(journal.name, self.agent.id, self._link.depth, self._call_id)
        return journal
