"""Forking with one edit, and going on live."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack

from eventgraph.core.errors import InvalidArgument
from eventgraph.core.status import BROKEN, FINISHED
from eventgraph.debug.whatif import edits
from eventgraph.debug.whatif.bystanders import end_bystanders
from eventgraph.debug.whatif.replies import reuse_replies
from eventgraph.engine.drivers.sync import Engine
from eventgraph.engine.options import RunOptions
from eventgraph.engine.results import RunResult
from eventgraph.log.log import Log
from eventgraph.log.positions import checkpoint_id
from eventgraph.log.replay import replay


class Change(TypedDict, total=False):
    """At most one of `values`, `answer`, `result` and `reply`, and where it applies."""

    at: int | str
    """A step number or checkpoint id. Default: 0, the first input."""
    values: Mapping[str, Any]
    """Set at `at`, without their reducers."""
    answer: Any
    """In place of the first answer after `at`."""
    result: Any
    """In place of the result of the first tool call or other effect after `at`."""
    reply: Any
    """Text, a message or a `Reply`, in place of the first model reply after `at`."""
    node: str | None
    """Only an answer, result or reply in this node."""
    key: str | None
    """Only a result or reply of the effect with this key."""
    to: str | None
    """The fork's name."""


@dataclass(frozen=True)
class Branch:
    """A fork that has yet to run: `engine.resume(branch.thread, **branch.arguments)`."""

    thread: str
    arguments: dict[str, Any]


_EDITS = {
    "values": edits.edit_values,
    "answer": edits.edit_answer,
    "result": edits.edit_result,
    "reply": edits.edit_reply,
}


def what_if(
    engine: Engine, thread: str, *, options: RunOptions | None = None, **change: Unpack[Change]
) -> RunResult:
    """Fork `thread` with one change, and run the fork live. `options` are those of `resume`.

    A model request that the source also made gets its recorded reply, and costs no tokens. Every
    other effect after the fork runs for real, as in any fork.
    """
    with branch_off(engine.log, thread, **change) as branch:
        arguments: dict[str, Any] = {**(options or {}), **branch.arguments}
        arguments["interceptors"] += (options or {}).get("interceptors", ())
        return engine.resume(branch.thread, **arguments)


@contextmanager
def branch_off(log: Log, thread: str, **change: Unpack[Change]) -> Iterator[Branch]:
    """The fork of `what_if`, for any way of resuming it. It is deleted if the block never does."""
    edit = _edit(log, thread, change)
    place = checkpoint_id(thread, edit.position)
    if (status := log.state(thread, at=place).status) in FINISHED | BROKEN:
        message = f"Thread {thread!r} is {status} there, so no step follows. Give an earlier one."
        raise InvalidArgument(message, thread=thread)
    reuse = reuse_replies(log, thread, after=edit.position + bool(edit.replaces))
    fork = log.fork(thread, at=place, to=change.get("to")).thread
    end_bystanders(log, thread, fork, edit.replaces)
    length = log._threads.lineage(fork).length()
    try:
        yield Branch(fork, {**edit.arguments, "interceptors": [*edit.interceptors, reuse]})
    finally:
        if log._threads.lineage(fork).length() == length:
            log.delete(fork)


def _edit(log: Log, thread: str, change: Change) -> edits.Edit:
    for name in change.keys() - Change.__optional_keys__:
        raise TypeError(f"Unexpected keyword argument {name!r}.")
    given = {name: value for name, value in change.items() if name in _EDITS}
    if len(given) > 1:
        raise InvalidArgument(f"Change one thing at a time, not {' and '.join(given)}.")
    threads = log._threads
    start = replay(threads.lineage(thread), threads.topologies, change.get("at", 0)).thread
    past = edits.Past(log, thread, start.position, change.get("node"), change.get("key"))
    for name, value in given.items():
        return _EDITS[name](past, value)
    return edits.Edit(past.position)
