"""Asking from inside a task, and handing over the answer."""

from collections.abc import Iterable
from datetime import timedelta
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any

from eventgraph.core import events as ev
from eventgraph.core.codec.shapes import Shape
from eventgraph.core.codec.untyped import SHOWN, type_spec
from eventgraph.core.codec.wire import Mismatch, Reading, Wire, equivalent
from eventgraph.core.errors import EventgraphError
from eventgraph.core.events import Asked, Reworded
from eventgraph.core.limits import check_value
from eventgraph.core.state import Task
from eventgraph.engine.borrowing import Borrowing
from eventgraph.engine.outcomes import ASKED, ASLEEP, Halt, storable
from eventgraph.engine.scheduler import Fiber, Nap
from eventgraph.log.views import deadline_after, now_us, to_seconds

if TYPE_CHECKING:
    from eventgraph.engine.tasks import Attempt, TaskRunner


# Asking from inside a task, and handing over the answer.


def ask(
    attempt: "Attempt",
    task: Task,
    slot: str,
    question: Wire,
    shape: Shape,
    timeout: float | timedelta | None = None,
    default: Any = None,
) -> Any:
    """The answer in `slot`, if it is an answer to this question. Otherwise asks, and halts."""
    journal, address = attempt.run.journal, attempt.task.address
    asked, why, deadline = task.questions.get(slot), None, None
    if asked and asked.timed_out and timeout in (0, timedelta(0)):
        return default  # Nobody sees it, and one that changes would be asked without end.
    if asked and asked.answered and (asked.unbound or equivalent(asked.value, question)):
        # The answer passed the type's sketch. If the class's own checks refuse it, ask again.
        try:
            answer = default if asked.timed_out else shape.decode(asked.answer, Reading(lax=True))
        except Mismatch as mismatch:
            why, deadline = storable(str(mismatch.error("The answer"))), asked.deadline_us
        else:
            if asked.unbound:
                journal.record(Reworded(*address, slot=slot, question=question))
            return answer
    timeout_us = None if timeout is None else round(to_seconds("timeout", timeout) * 1e6)
    if deadline is None and timeout is not None:
        deadline = deadline_after("timeout", timeout)
    journal.record(
        Asked(
            *address,
            slot=slot,
            question=question,
            expects=type_spec(shape),
            refusal=why,
            deadline_us=deadline,
            timeout_us=timeout_us,
        )
    )
    attempt.halted = ASKED
    raise Halt


def shown(attempt: "Attempt", value: Any, what: str, shape: Shape = SHOWN) -> Wire:
    """Encode a value, by default as one that is only ever shown and compared."""
    stored = shape.own_items if isinstance(shape, Borrowing) else None
    try:
        check_value(value, attempt.task.program.limits, stored)
        return shape.encode(value)
    except Mismatch as mismatch:
        raise refusal(attempt, mismatch, f"The {what}") from None


def refusal(attempt: "Attempt", mismatch: Mismatch, subject: str) -> EventgraphError:
    node = attempt.task.node
    attempt.refusal = mismatch.error(f"{subject} in node {node!r}", node=node)
    return attempt.refusal


# Durable time: logging a sleep, and seeing a task through its deadlines.


_NAP_S_MAX = 30.0
"""The wall clock is read this often, since it runs on while the machine is suspended."""
_DELAY_S_IGNORED = 0.05
_SECOND_US = 1_000_000


def sleep(attempt: "Attempt", task: Task, slot: str, seconds: float | timedelta) -> None:
    """Return if the sleep in `slot` is over. Otherwise see that it is logged, and halt."""
    if slot not in task.questions:
        deadline = deadline_after("seconds", seconds)
        attempt.run.journal.record(ev.Slept(*attempt.task.address, slot=slot, deadline_us=deadline))
    if not task.questions[slot].answered:
        attempt.halted = ASLEEP
        raise Halt


def wake(runner: "TaskRunner", task: Task) -> None:
    """Log the end of the task's waits whose deadlines have passed."""
    now = now_us()
    for slot, deadline in task.deadlines().items():
        if deadline <= now:
            runner.run.journal.record(ev.Woke(*runner.address, slot=slot))


def postpone(runner: "TaskRunner", task: Task, slots: Iterable[str], least_us: int = 0) -> None:
    """Give these questions their whole time-outs again, from now."""
    for slot in slots:
        question = task.questions[slot]
        if question.timeout_us and not question.answered:
            deadline = now_us() + max(question.timeout_us, least_us)
            if deadline > (question.deadline_us or 0):
                runner.run.journal.record(
                    ev.Postponed(*runner.address, slot=slot, deadline_us=deadline)
                )


def wait_out(runner: "TaskRunner") -> Fiber[bool]:
    """Wait for an answer or a deadline, for as long as the run does. Says whether one came.

    A caller of `run` learns of a question only when the call returns. So until then the question
    does not time out, and the time that other tasks took is given back to it.
    """
    run, task, began = runner.run, runner.folded, monotonic()
    is_timed_visit = runner.visit.deadline < inf
    if not (task.deadlines() or (task.asks and not is_timed_visit)):
        return False
    run.is_held_up |= task.asks
    unseen = [slot for slot, asked in task.questions.items() if run.is_unseen(asked)]
    while not (task.has_new_answer and not task.parked):
        deadlines = task.deadlines()
        postpone(runner, task, [s for s in unseen if deadlines.get(s, inf) <= now_us()], _SECOND_US)
        left_s = (min(task.deadlines().values(), default=inf) - now_us()) / 1e6
        if left_s <= 0:
            break
        if (yield Nap(monotonic() + min(left_s, _NAP_S_MAX), for_answer=task.asks)):
            if monotonic() - began > _DELAY_S_IGNORED:
                postpone(runner, task, unseen)
            return False
    if is_timed_visit or run.is_stopping:
        return False  # Entered anew, a subgraph has its whole time-out, as under a worker.
    wake(runner, task)
    return True
