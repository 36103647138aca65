"""What a thread is doing, and why a run returned."""

from enum import StrEnum


class Status(StrEnum):
    COMPLETED = "completed"
    BARRIER_STALLED = "barrier_stalled"
    FAILURE_EXIT = "failure_exit"
    ABANDONED = "abandoned"

    INTERRUPTED = "interrupted"
    STEP_LIMIT = "step_limit"
    SAFE_POINT = "safe_point"
    BUDGET_EXHAUSTED = "budget_exhausted"
    SLEEPING = "sleeping"
    SUBMITTED = "submitted"

    FAILED = "failed"
    CANCELLED = "cancelled"
    CRASHED = "crashed"

    RUNNING = "running"

    def __repr__(self) -> str:
        return repr(self.value)


FINISHED = frozenset(
    {Status.COMPLETED, Status.BARRIER_STALLED, Status.FAILURE_EXIT, Status.ABANDONED}
)
"""`run` starts a further turn on these."""

PAUSED = frozenset(
    {
        Status.INTERRUPTED,
        Status.STEP_LIMIT,
        Status.SAFE_POINT,
        Status.BUDGET_EXHAUSTED,
        Status.SLEEPING,
        Status.SUBMITTED,
    }
)
"""`resume` continues these."""

BROKEN = frozenset({Status.FAILED, Status.CANCELLED, Status.CRASHED})
"""`recover` continues these."""

SHORT_WORDS = {
    "done": Status.COMPLETED,
    "waiting": Status.INTERRUPTED,
    "limit": Status.STEP_LIMIT,
    "paused": Status.SAFE_POINT,
    "budget": Status.BUDGET_EXHAUSTED,
    "stalled": Status.BARRIER_STALLED,
    "exited": Status.FAILURE_EXIT,
}
"""Other words that a filter on the status takes. Nothing shows them."""
