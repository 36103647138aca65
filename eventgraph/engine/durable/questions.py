"""Asking from inside a task, and handing over the answer."""

from datetime import timedelta
from typing import TYPE_CHECKING, Any

from eventgraph.core.codec.outside import SHOWN
from eventgraph.core.codec.shapes import Shape
from eventgraph.core.codec.sketch import sketch
from eventgraph.core.codec.wire import Mismatch, Reading, Wire, equivalent
from eventgraph.core.errors import EventgraphError
from eventgraph.core.events import Asked, Reworded
from eventgraph.core.limits import check_value
from eventgraph.core.state import Task
from eventgraph.engine.durable.borrowing import Borrowing
from eventgraph.engine.stepping.outcomes import ASKED, Halt, storable
from eventgraph.log.clock import deadline_after, to_seconds

if TYPE_CHECKING:
    from eventgraph.engine.stepping.attempt import Attempt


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
            expects=sketch(shape),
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
