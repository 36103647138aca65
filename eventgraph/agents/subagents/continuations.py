"""The ways to go on with a standalone child."""

from collections.abc import Mapping
from typing import Any

from eventgraph.agents.subagents.calls import AgentCall, Runnable
from eventgraph.core.errors import InvalidResume, NothingToRecover, ValidationError
from eventgraph.core.status import BROKEN, Status
from eventgraph.engine.options import RunOptions
from eventgraph.log.journal import Journal
from eventgraph.log.log import Log
from eventgraph.log.views import Child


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
