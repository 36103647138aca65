"""Every error that eventgraph raises, by whose problem it is.

The caller's:  InvalidArgument, UnknownThread, UnknownCheckpoint, ThreadExists, ThreadBusy,
               PendingInterrupts, IncompleteRun, InvalidResume, NothingToRecover, InputChanged,
               ValidationError, WaitTimeout, FolderBusy
The graph's:   InvalidGraph, GraphChanged, UnknownChannel, UnknownNode, NoRoute, NestedSend,
               InvalidValue (InvalidAnswer), LimitExceeded (ValueTooLarge)
A run's:       NodeFailed, RunCancelled; inside a node, NodeTimeout, FrozenState, EffectChanged;
               from an effect's function, InDoubt; from memory, MemoryConflict
The log's:     StorageError, CorruptLog
"""

from collections.abc import Iterable, Sequence
from typing import Any

from eventgraph.core.showing import REPR_CHARS_MAX, brief


class EventgraphError(Exception):
    """The root of all errors. Each carries its facts as attributes; an unknown fact is None."""

    thread: str | None = None
    node: str | None = None
    retryable = False
    """Whether a node's `Retry` may try again after this error."""

    def __init__(self, message: str, **facts: Any) -> None:
        super().__init__(message)
        self.__dict__.update(facts)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({brief(str(self), REPR_CHARS_MAX)})"


class InvalidArgument(EventgraphError, ValueError):
    """An argument is of the wrong kind or out of range."""


class ValidationError(InvalidArgument):
    """The thread is not the caller's to change: it is a delegated child, or another agent's."""


class UnknownThread(EventgraphError, LookupError):
    """The log has no such thread."""


class UnknownCheckpoint(EventgraphError, LookupError):
    """The thread has no such step or position."""

    at: int | str


class ThreadExists(EventgraphError):
    """The name wanted for a new thread is taken."""


class ThreadBusy(EventgraphError):
    """Another caller is running the thread, or changed it at the same moment."""


class FolderBusy(ThreadBusy):
    """Another run has the workspace, a folder inside it, or one around it."""


class PendingInterrupts(EventgraphError):
    """The thread waits at a question or a breakpoint, so only `resume` continues it."""

    interrupts: Sequence[Any] = ()


class IncompleteRun(EventgraphError):
    """The thread's last run has not finished, so it cannot take new input."""

    status: str


class InvalidResume(EventgraphError):
    """The thread is not paused, or an answer names no pending question."""

    interrupt_id: str | None = None


class NothingToRecover(EventgraphError):
    """The thread has no failed, cancelled or crashed run to continue."""

    status: str


class InputChanged(EventgraphError):
    """`ensure` was given another input than the thread's last run had."""


class WaitTimeout(EventgraphError, TimeoutError):
    """`wait` ran out of time. The thread goes on."""

    status: str


class InvalidGraph(EventgraphError):
    """The graph, as declared, cannot run."""


class GraphChanged(EventgraphError):
    """The graph differs from the recorded one in a way that the thread cannot follow."""

    differences: Sequence[str] = ()


class UnknownChannel(EventgraphError, LookupError):
    """A name is not a channel of the graph."""

    channel: str


class UnknownNode(EventgraphError, LookupError):
    """A Send or a goto names no node of the graph. `node` is the sender, `target` the name."""

    target: str


class NoRoute(EventgraphError):
    """A condition gave a label that leads nowhere."""

    label: object


class NestedSend(EventgraphError):
    """A task that a Send started returned Sends of its own."""


class InvalidValue(EventgraphError, ValueError):
    """A value cannot be stored exactly, or breaks its declared type."""

    channel: str | None = None
    path: str = ""
    """Where in the value the fault is, such as `[2].price`."""


class InvalidAnswer(InvalidValue, InvalidResume):
    """An answer is not of the type that its question asks for."""


class LimitExceeded(EventgraphError):
    """Something is larger than a stated limit allows."""

    limit: int


class ValueTooLarge(InvalidValue, LimitExceeded):
    """A value is too large or too deeply nested to store, or contains itself."""


class NodeFailed(EventgraphError):
    """A node, its route or a reducer raised. `node` is the innermost one; see `__cause__`."""

    failures: Sequence[Any] = ()
    """A `TaskInfo` for each task of the run that failed, with its Send's index and input."""


class RunCancelled(EventgraphError):
    """`RunControl.cancel` stopped the run. The thread is recoverable."""


class NodeTimeout(EventgraphError, TimeoutError):
    """An attempt outlasted its node's `timeout`."""

    retryable = True


class FrozenState(EventgraphError, TypeError):
    """Code tried to change state in place."""


class EffectChanged(EventgraphError):
    """A recorded effect was called again with other arguments."""

    key: str


class MemoryConflict(EventgraphError):
    """An item of memory has changed since it was read, so a write to it was refused."""

    retryable = True
    namespace: tuple[str, ...]
    key: str
    stale_read: str | None = None
    """The slot of the task's read, which runs again if this error ends the attempt."""


class InDoubt(EventgraphError):
    """An effect's function raises it if it cannot tell whether it acted, as after a time-out.

    The thread pauses, and asks. For a repeatable effect it is an error like any other.
    """

    retryable = True


class StorageError(EventgraphError):
    """The log cannot be opened, read or written."""


class CorruptLog(StorageError):
    """The file is damaged, is no eventgraph log, or has a newer format."""

    position: int | None = None


def suggest(name: object, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest of the `known` names, or else lists them."""
    from difflib import get_close_matches  # Only errors pay for this import.

    names = sorted(known)
    if near := get_close_matches(str(name), names, n=1):
        return f"Did you mean {near[0]!r}?"
    if len(ending := [each for each in names if each.endswith(f"-{name}")]) == 1:
        return f"Did you mean {ending[0]!r}?"
    shown = ", ".join(map(repr, names[:10])) + (" and others" if len(names) > 10 else "")
    return f"Choose from {shown}." if names else "There are none."
