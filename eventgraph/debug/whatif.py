"""What-if: forking a thread with one change, and running the fork as an experiment.

Each kind of change (values, an answer, an effect's result, a model's reply) has a function that
finds its place in the source and gives a `_ForkPlan`: where to fork, what to stub, and what to pass
to `resume`. `branch_off` stores that fork, and `what_if` also runs it.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypedDict, Unpack

from msgspec.structs import replace

from eventgraph.core import events as ev
from eventgraph.core.codec.wire import Wire
from eventgraph.core.errors import InvalidArgument, suggest
from eventgraph.core.rules import Condition, Reroute, route_input, route_step
from eventgraph.core.showing import bounded
from eventgraph.core.state import effect_slot
from eventgraph.core.status import BROKEN, FINISHED
from eventgraph.core.topology import END, Topology
from eventgraph.engine.effects import EffectCall
from eventgraph.engine.options import Interceptor, RunOptions
from eventgraph.engine.results import RunResult
from eventgraph.engine.slots import is_nested
from eventgraph.engine.sync import Engine
from eventgraph.engine.updates import ReroutingUpdate
from eventgraph.graph.builder import Replace
from eventgraph.log.access import journals_of, read_thread
from eventgraph.log.files import files_before
from eventgraph.log.forks import EffectChoices, digest_of, own_key, policy_of, stub_of
from eventgraph.log.log import Log
from eventgraph.log.reader import EffectRecord, ThreadReader
from eventgraph.log.views import checkpoint_id
from eventgraph.log.workflows import step_names
from eventgraph.models.messages import Message, Reply, as_message, settle


class WhatIfChange(TypedDict, total=False):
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
    """Only a result or reply of the effect with this key, or of a workflow's step of this name."""
    effects: EffectChoices | None
    """By an effect's key: "live", "held", "recorded" or `{"result": value}`."""
    to: str | None
    """The fork's name."""


@bounded
@dataclass(frozen=True)
class Branch:
    """A fork that has yet to run: `engine.resume(branch.thread, **branch.arguments)`."""

    thread: str
    arguments: dict[str, Any]


def what_if(
    engine: Engine,
    thread: str,
    *,
    options: RunOptions | None = None,
    **change: Unpack[WhatIfChange],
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
def branch_off(log: Log, thread: str, **change: Unpack[WhatIfChange]) -> Iterator[Branch]:
    """The fork of `what_if`, for the block to resume. It is deleted if the block does not."""
    plan = _plan(log, thread, change)
    place = checkpoint_id(thread, plan.position)
    if (status := log.state(thread, at=place).status) in FINISHED | BROKEN:
        message = f"Thread {thread!r} is {status} there, so no step follows. Give an earlier one."
        raise InvalidArgument(message, thread=thread)
    policy = policy_of(journals_of(log), thread, change.get("effects"), experiment=True)
    if plan.stub:
        policy.stubs.append(plan.stub)
    fork = journals_of(log).fork(thread, place, change.get("to"), policy).name
    _end_in_flight_effects(log, thread, fork, plan.replaces)
    length = read_thread(log, fork).length()
    try:
        yield Branch(fork, plan.arguments)
    finally:
        if read_thread(log, fork).length() == length:
            log.delete(fork)


def reuse_replies(log: Log, thread: str, *, after: int = 0) -> Interceptor:
    """An interceptor that serves the model replies that `thread` got after position `after`.

    Each goes once to a request that equals its own, so a node that asks again gets a new reply.
    """
    replies: dict[bytes, deque[Wire]] = {}
    for effect in log.effects(thread, after=after):
        if effect.kind == "model" and isinstance(effect.end, ev.EffectCompleted):
            request = digest_of("", effect.stored_arguments)
            replies.setdefault(request, deque()).append(effect.end.result)

    @contextmanager
    def intercept(call: EffectCall) -> Iterator[None]:
        if call.kind == "model" and not call.has_result:
            for spelling in call.spellings():
                if queue := replies.get(digest_of("", spelling)):
                    call.reuse(queue.popleft())
                    break
        yield

    return intercept


def _end_in_flight_effects(
    log: Log, source: str, fork: str, edited: ev.EffectStarted | None
) -> None:
    """Give the effects that were under way at the fork their recorded ends.

    They did happen, so they are not left in doubt. One that encloses the `edited` effect is,
    since its recorded result came from the result that is being replaced.
    """
    journal = journals_of(log).open(fork)
    if journal.thread.is_workflow:  # Any fork of a workflow has them already.
        return
    base = read_thread(log, fork).row.base
    under_way = {
        (*address, slot)
        for address, task in journal.thread.tasks()
        for slot, effect in task.effects.items()
        if effect.in_flight and not (edited and _encloses(address, slot, edited))
    }
    ends: list[ev.EffectEvent] = []
    for entry in log.scan(source, after=base):
        event = entry.event
        if not under_way or isinstance(event, ev.Claimed | ev.Released):
            break
        if isinstance(event, ev.EffectEvent):
            name = *event.address, effect_slot(event.key, event.occurrence)
            if name in under_way and isinstance(event, ev.EffectCompleted):
                ends.append(replace(event, usage=None))
            elif name in under_way and isinstance(event, ev.EffectFailed) and event.error.classes:
                ends.append(event)
            under_way.discard(name)
    for event in (
        *files_before(ends, (entry.event for entry in log.scan(source, after=base))),
        *ends,
    ):
        journal.record(event)
    journal.flush()


def _encloses(task: ev.Address, slot: str, inner: ev.EffectStarted) -> bool:
    same_task = task == inner.address
    return same_task and is_nested(effect_slot(inner.key, inner.occurrence), [slot])


# The kinds of change


@dataclass(frozen=True)
class _Search:
    """Where the search for the thing to change begins, and what narrows it."""

    reader: ThreadReader
    position: int
    node: str | None
    key: str | None

    def lacks(self, what: str) -> InvalidArgument:
        key = f" {self.key!r}" if self.key else ""
        node = f" in node {self.node!r}" if self.node else ""
        message = f"Thread {self.reader.name!r} has no {what}{key}{node} after that place."
        keys = {effect.key for effect in self.reader.effects()} if self.key else set()
        if self.key and self.key not in keys:
            meant = [key for key in keys if self.key in (own_key(key), key.partition(":")[2])]
            advice = f"Did you mean {min(meant)!r}?" if meant else suggest(self.key, keys)
        else:
            advice = "Start from an earlier step, if it has one there."
        return InvalidArgument(f"{message} {advice}", thread=self.reader.name)


@dataclass(frozen=True)
class _ForkPlan:
    position: int
    """The last event that the fork keeps."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """The keyword arguments for the `resume` of the fork."""
    stub: ev.Stub | None = None
    replaces: ev.EffectStarted | None = None
    """The call whose result `stub` stands for."""


def _plan_values(search: _Search, values: Mapping[str, Any]) -> _ForkPlan:
    update = {name: v if isinstance(v, Replace) else Replace(v) for name, v in values.items()}
    return _ForkPlan(search.position, {"update": ReroutingUpdate(update, _rerouter(search))})


def _rerouter(search: _Search) -> Reroute | None:
    """Asks the conditions after the last step or input again, unless the next step has begun."""
    frame = search.reader.thread_at(search.position).top
    if frame.tasks or frame.topology.is_workflow:
        return None
    is_input, before = frame.step == frame.turn_step, frame
    if not is_input:
        commit = search.reader.fold(frame.step).thread
        before = search.reader.thread_at(commit.position - 1).top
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
                thread=search.reader.name,
            )
        else:
            routing = route_step(replace(before, topology=topology), results, condition)
        new = ev.Rerouting(**routing)
        is_same = (new.next, new.signals, new.ending) == (frame.ready, frame.signals, frame.ending)
        return None if is_same or not new.routes else new

    return reroute


def _plan_answer(search: _Search, answer: Any) -> _ForkPlan:
    for each in search.reader.walk(search.position):
        if isinstance(event := each.event, ev.Answered) and search.node in (None, event.node):
            task = each.thread.frames[event.scope].task(event.node, event.send)
            assert task is not None
            question = f"q{task.questions[event.slot].position}"
            return _ForkPlan(each.position - 1, {"answers": {question: answer}})
    raise search.lacks("answer")


def _plan_result(search: _Search, result: Any) -> _ForkPlan:
    effect = next((e for e in _effects(search) if e.kind != "model"), None)
    if effect is None:
        raise search.lacks("tool call or effect")
    return _replacing(search, effect, result)


def _plan_reply(search: _Search, reply: Any) -> _ForkPlan:
    effect = next((e for e in _effects(search) if e.kind == "model"), None)
    if effect is None:
        raise search.lacks("model call")
    if not isinstance(reply, Reply):
        reply = Reply(Message("assistant", reply) if isinstance(reply, str) else as_message(reply))
    return _replacing(search, effect, settle(reply, ()))


def _effects(search: _Search) -> Iterator[EffectRecord]:
    effects = search.reader.effects(search.position)
    by_name = search.reader.is_workflow()  # A step is named alike wherever it is called.
    for effect in effects:
        name = step_names(effect.key)[-1] if by_name else None
        if search.node in (None, effect.node, name) and search.key in (None, effect.key, name):
            yield effect


def _replacing(search: _Search, effect: EffectRecord, result: Any) -> _ForkPlan:
    start, position = effect.start, effect.position - 1
    task = search.reader.thread_at(position).frames[start.scope].task(start.node, start.send)
    assert task is not None
    stub = stub_of(start.key, result, task.position, start.occurrence)
    return _ForkPlan(position, stub=stub, replaces=start)


_PLANNERS = {
    "values": _plan_values,
    "answer": _plan_answer,
    "result": _plan_result,
    "reply": _plan_reply,
}


def _plan(log: Log, thread: str, change: WhatIfChange) -> _ForkPlan:
    for name in change.keys() - WhatIfChange.__optional_keys__:
        raise TypeError(f"Unexpected keyword argument {name!r}.")
    given = {name: value for name, value in change.items() if name in _PLANNERS}
    if len(given) > 1:
        raise InvalidArgument(f"Change one thing at a time, not {' and '.join(given)}.")
    reader = read_thread(log, thread)
    start = reader.fold(change.get("at", 0)).thread
    search = _Search(reader, start.position, change.get("node"), change.get("key"))
    for name, value in given.items():
        return _PLANNERS[name](search, value)
    return _ForkPlan(search.position)
