"""Which threads are a worker's to continue, and from when."""

from eventgraph.core.state import Thread
from eventgraph.core.status import Status

AT_ONCE = 0


def due_us(thread: Thread) -> int | None:
    """None if it has finished, or waits for a person. A running thread is due if it crashes."""
    if thread.shelved:
        return None
    match thread.status:
        case Status.SUBMITTED | Status.RUNNING:
            return AT_ONCE
        case Status.SAFE_POINT if thread.by_worker:
            return AT_ONCE
        case Status.INTERRUPTED if thread.released is None:  # It has an answer.
            return AT_ONCE
        case Status.INTERRUPTED | Status.SLEEPING:
            return thread.deadline_us
    return None


def is_due(thread: Thread, now_us: int) -> bool:
    due = due_us(thread)
    return due is not None and due <= now_us
