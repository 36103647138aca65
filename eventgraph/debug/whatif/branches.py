"""Forking with one edit, and running the fork as an experiment."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack

from eventgraph.core.errors import InvalidArgument
from eventgraph.core.status import BROKEN, FINISHED
from eventgraph.debug.whatif import edits
from eventgraph.debug.whatif.bystanders import end_bystanders
from eventgraph.engine.drivers.sync import Engine
from eventgraph.engine.options import RunOptions
from eventgraph.engine.results import RunResult
from eventgraph.log.forks import EffectChoices, policy_of
from eventgraph.log.log import Log
from eventgraph.log.positions import checkpoint_id
from eventgraph.log.replay import replay


class Change(TypedDict, total=False):
    """At most one of `values`, `answer`, `result` and `reply`, and where it applies."""

    at: int | str
    """A step number or checkpoint id. Default: 0, the first input."""
    values: Mapping[str, Any]
    """Set at `at`, without their reducers. The conditions after that step see them."""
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
    effects: EffectChoices | None
    """By an effect's key: "live", "held", "recorded" or `{"result": value}`."""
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
    """Fork `thread` with one change, and run the fork as an experiment.

    A call that the source also made gets its recorded result, and costs no tokens. Any other runs
    if it is repeatable, as a model call is. If not, it is held: the fork pauses, and asks.
    `effects` chooses otherwise, as for `Log.fork`. `options` are those of `resume`.
    """
    with branch_off(engine.log, thread, **change) as branch:
        arguments: dict[str, Any] = {**(options or {}), **branch.arguments}
        return engine.resume(branch.thread, **arguments)


@contextmanager
def branch_off(log: Log, thread: str, **change: Unpack[Change]) -> Iterator[Branch]:
    """The fork of `what_if`, for any way of resuming it. It is deleted if the block never does."""
    edit = _edit(log, thread, change)
    place = checkpoint_id(thread, edit.position)
    if (status := log.state(thread, at=place).status) in FINISHED | BROKEN:
        message = f"Thread {thread!r} is {status} there, so no step follows. Give an earlier one."
        raise InvalidArgument(message, thread=thread)
    policy = policy_of(log._threads, thread, change.get("effects"), experiment=True)
    if edit.stub:
        policy.stubs.append(edit.stub)
    fork = log._threads.fork(thread, place, change.get("to"), policy).name
    end_bystanders(log, thread, fork, edit.replaces)
    length = log._threads.lineage(fork).length()
    try:
        yield Branch(fork, edit.arguments)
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
