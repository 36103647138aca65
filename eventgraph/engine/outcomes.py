"""How an attempt, a task or a graph's run can end: `Done`, `Errored` or `Halted`.

Outcomes are values that fibers return. Only inside a node is a halt an exception, `Halt`.
"""

from typing import TypeAlias

from msgspec import Struct

from eventgraph.core.errors import EventgraphError, NodeFailed
from eventgraph.core.events import Dispatch, Ending, Fault, Write
from eventgraph.core.status import Status

_FAULT_CHARS_MAX = 100_000


class Done(Struct, frozen=True, gc=False):
    """A task's result, checked and encoded."""

    writes: list[Write] = []
    goto: list[str] | None = None
    sends: list[Dispatch] = []
    ending: Ending | None = None


class Errored(Struct, frozen=True):
    """The user's code raised, or the engine refused what it did."""

    cause: Exception
    """What was raised, which is what a `Retry` judges."""
    error: EventgraphError
    """What the caller gets."""
    is_widespread: bool = False
    """Nearly all Sends of a step failed so, which no `on_error` around that step may pass over."""


class Halted(Struct, frozen=True):
    """A pause or a stop, or the end of a graph, with the status that the thread then has."""

    status: Status


Outcome: TypeAlias = Done | Errored | Halted

ASKED = Halted(Status.INTERRUPTED)
ASLEEP = Halted(Status.SLEEPING)
STOPPED = Halted(Status.CANCELLED)


class Halt(BaseException):
    """Unwinds a node that must wait or stop. Not an `Exception`, so that nodes let it pass."""


def refused(error: EventgraphError) -> Errored:
    """The engine did not accept what a task did."""
    return Errored(error, error)


def raised(cause: Exception, node: str, subject: str | None = None) -> Errored:
    """The user's code raised: the node's own or, with `subject`, code that served it."""
    subject = subject or f"Node {node!r}"
    error = NodeFailed(f"{subject} raised {type(cause).__name__}: {_message(cause)}", node=node)
    error.__cause__ = cause
    return Errored(cause, error)


def cause_of(error: EventgraphError) -> Exception:
    """What the user's code raised, if that is what `error` reports. Otherwise `error`."""
    cause = error.__cause__ if isinstance(error, NodeFailed) else None
    return cause if isinstance(cause, Exception) else error


def fault_of(error: BaseException) -> Fault:
    """The error as the log stores it, with a traceback that begins at the user's code."""
    from traceback import format_exception  # Only failures pay for this import.

    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__name__", "").startswith("eventgraph.engine."):
        trace = trace.tb_next
    text = "".join(format_exception(type(error), error, trace)) if trace else ""
    return Fault(type(error).__name__, storable(_message(error)), storable(_shortened(text)))


def _message(error: BaseException) -> str:
    try:
        return _shortened(str(error))
    except Exception:
        return "(its message cannot be shown)"


def _shortened(text: str) -> str:
    """An exception may quote a whole document. Its two ends say what went wrong."""
    if (extra := len(text) - _FAULT_CHARS_MAX) <= 0:
        return text
    half = _FAULT_CHARS_MAX // 2
    return f"{text[:half]}\n({extra:,} characters are left out)\n{text[-half:]}"


def storable(text: str) -> str:
    """The text with its lone surrogates escaped, which UTF-8 cannot hold."""
    return text.encode(errors="backslashreplace").decode()
