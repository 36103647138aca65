"""Forking with one edit, and running the fork as an experiment."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypedDict, Unpack

from msgspec.structs import replace

from eventgraph.core import events as ev
from eventgraph.core.codec.wire import Wire
from eventgraph.core.errors import InvalidArgument, suggest
from eventgraph.core.events import EffectCompleted
from eventgraph.core.rules import Condition, Reroute, route_input, route_step
from eventgraph.core.state import Thread, effect_slot
from eventgraph.core.status import BROKEN, FINISHED
from eventgraph.core.topology import END, Topology
from eventgraph.engine.effects import EffectCall, is_nested
from eventgraph.engine.options import Interceptor, RunOptions
from eventgraph.engine.results import RunResult
from eventgraph.engine.sync import Engine
from eventgraph.graph.builder import Replace
from eventgraph.log.forks import EffectChoices, digest_of, own_key, policy_of, stub_of
from eventgraph.log.log import Log
from eventgraph.log.reader import EffectRecord, fold_to, walk
from eventgraph.log.views import checkpoint_id
from eventgraph.models.durable import stored_request
from eventgraph.models.messages import Message, Reply, as_message, settle

# The effects that other tasks had under way at the place of a fork.


def end_bystanders(log: Log, source: str, fork: str, edited: ev.EffectStarted | None) -> None:
    """Give the effects that were under way at the fork their recorded ends.

    They did happen, once, so they are not left in doubt. One that encloses the edit is.
    """
    journal = log._threads.open(fork)
    base = log._threads.lineage(fork).row.base
    under_way = {
        (*address, slot)
        for address, task in journal.thread.tasks()
        for slot, effect in task.effects.items()
        if effect.in_flight and not (edited and _encloses(address, slot, edited))
    }
    for entry in log.scan(source, after=base):
        event = entry.event
        if not under_way or isinstance(event, ev.Claimed | ev.Released):
            break
        if isinstance(event, ev.EffectEvent):
            name = *event.address, effect_slot(event.key, event.occurrence)
            if name in under_way and isinstance(event, ev.EffectCompleted):
                journal.record(replace(event, usage=None))
            under_way.discard(name)
    journal.flush()


def _encloses(task: ev.Address, slot: str, inner: ev.EffectStarted) -> bool:
    same_task = task == inner.address
    return same_task and is_nested(effect_slot(inner.key, inner.occurrence), [slot])


# Answering a model request from another thread's recording.


def reuse_replies(log: Log, thread: str, *, after: int = 0) -> Interceptor:
    """An interceptor that serves the model replies that `thread` got past position `after`.

    Each goes once to a request that equals its own, so a node that asks again gets a new reply.
    """
    replies: dict[bytes, deque[Wire]] = {}
    for effect in log.effects(thread, after=after):
        if stored_request(effect.stored_arguments) and isinstance(effect.end, EffectCompleted):
            replies.setdefault(digest_of("", effect.stored_arguments), deque()).append(
                effect.end.result
            )

    @contextmanager
    def intercept(call: EffectCall) -> Iterator[None]:
        if stored_request(call.arguments) and not call.has_result:
            with suppress(LookupError):
                call.reuse(replies[digest_of("", call.arguments)].popleft())
        yield

    return intercept


# Each kind of edit: where it forks, and what it gives to `resume`.


@dataclass(frozen=True)
class Past:
    """Where the search for the thing to edit begins, and what narrows it."""

    log: Log
    thread: str
    position: int
    node: str | None
    key: str | None

    def thread_at(self, position: int) -> Thread:
        threads, place = self.log._threads, checkpoint_id(self.thread, position)
        return fold_to(threads.lineage(self.thread), threads.topologies, place).thread

    def lacks(self, what: str) -> InvalidArgument:
        key = f" {self.key!r}" if self.key else ""
        node = f" in node {self.node!r}" if self.node else ""
        message = f"Thread {self.thread!r} has no {what}{key}{node} after that place."
        keys = {effect.key for effect in self.log.effects(self.thread)} if self.key else set()
        if self.key and self.key not in keys:
            meant = [key for key in keys if self.key in (own_key(key), key.partition(":")[2])]
            advice = f"Did you mean {min(meant)!r}?" if meant else suggest(self.key, keys)
        else:
            advice = "Start from an earlier step, if it has one there."
        return InvalidArgument(f"{message} {advice}", thread=self.thread)


@dataclass(frozen=True)
class Edit:
    position: int
    """The last event that the fork keeps."""
    arguments: dict[str, Any] = field(default_factory=dict)
    stub: ev.Stub | None = None
    replaces: ev.EffectStarted | None = None


def edit_values(past: Past, values: Mapping[str, Any]) -> Edit:
    update = {name: v if isinstance(v, Replace) else Replace(v) for name, v in values.items()}
    return Edit(past.position, {"update": update, "_reroute": _rerouter(past)})


def _rerouter(past: Past) -> Reroute | None:
    """Asks the conditions after the last step or input again, unless the next step has begun."""
    frame = past.thread_at(past.position).top
    if frame.tasks:
        return None
    is_input, before = frame.step == frame.turn_step, frame
    if not is_input:
        threads = past.log._threads
        commit = fold_to(threads.lineage(past.thread), threads.topologies, frame.step).thread
        before = past.thread_at(commit.position - 1).top
    results = [task.result for _, task in before.in_order() if task.result]
    sources = {result.node for result in results if result.goto is None}
    if not (is_input or sources & before.topology.conditions.keys()):
        return None
    named = {*before.signals, *(name for r in results for name in (r.node, *(r.goto or ())))}

    def reroute(topology: Topology, condition: Condition) -> ev.Rerouting | None:
        if is_input:
            routing = route_input(topology, condition)
        elif missing := named - {END} - topology.nodes.keys():
            raise InvalidArgument(
                f"This graph has no node {min(missing)!r}, so it cannot route step {frame.step} "
                "again with the new values. Start from an earlier step.",
                thread=past.thread,
            )
        else:
            routing = route_step(replace(before, topology=topology), results, condition)
        new = ev.Rerouting(**routing)
        is_same = (new.next, new.signals, new.ending) == (frame.ready, frame.signals, frame.ending)
        return None if is_same or not new.routes else new

    return reroute


def edit_answer(past: Past, answer: Any) -> Edit:
    threads = past.log._threads
    for thread, event in walk(threads.lineage(past.thread), threads.topologies, past.position):
        if isinstance(event, ev.Answered) and past.node in (None, event.node):
            task = thread.frames[event.scope].task(event.node, event.send)
            assert task is not None
            question = f"q{task.questions[event.slot].position}"
            return Edit(thread.position - 1, {"answers": {question: answer}})
    raise past.lacks("answer")


def edit_result(past: Past, result: Any) -> Edit:
    effect = next((e for e in _effects(past) if not stored_request(e.stored_arguments)), None)
    if effect is None:
        raise past.lacks("tool call or effect")
    return _replacing(past, effect, result)


def edit_reply(past: Past, reply: Any) -> Edit:
    effect = next((e for e in _effects(past) if stored_request(e.stored_arguments)), None)
    if effect is None:
        raise past.lacks("model call")
    if not isinstance(reply, Reply):
        reply = Reply(Message("assistant", reply) if isinstance(reply, str) else as_message(reply))
    return _replacing(past, effect, settle(reply, ()))


def _effects(past: Past) -> Iterator[EffectRecord]:
    effects = past.log.effects(past.thread, after=past.position)
    return (e for e in effects if past.node in (None, e.node) and past.key in (None, e.key))


def _replacing(past: Past, effect: EffectRecord, result: Any) -> Edit:
    start, position = effect.start, effect.position - 1
    task = past.thread_at(position).frames[start.scope].task(start.node, start.send)
    assert task is not None
    stub = stub_of(start.key, result, task.position, start.occurrence)
    return Edit(position, stub=stub, replaces=start)


# Forking with one edit, and running the fork as an experiment.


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
    "values": edit_values,
    "answer": edit_answer,
    "result": edit_result,
    "reply": edit_reply,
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


def _edit(log: Log, thread: str, change: Change) -> Edit:
    for name in change.keys() - Change.__optional_keys__:
        raise TypeError(f"Unexpected keyword argument {name!r}.")
    given = {name: value for name, value in change.items() if name in _EDITS}
    if len(given) > 1:
        raise InvalidArgument(f"Change one thing at a time, not {' and '.join(given)}.")
    threads = log._threads
    start = fold_to(threads.lineage(thread), threads.topologies, change.get("at", 0)).thread
    past = Past(log, thread, start.position, change.get("node"), change.get("key"))
    for name, value in given.items():
        return _EDITS[name](past, value)
    return Edit(past.position)
