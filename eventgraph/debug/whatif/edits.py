"""Each kind of edit: where it forks, and what it gives to `resume`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from eventgraph.core import events as ev
from eventgraph.core.errors import InvalidArgument, suggest
from eventgraph.core.rules import Condition, Reroute, route_input, route_step
from eventgraph.core.state import Thread
from eventgraph.core.topology import END, Topology
from eventgraph.graph.channels import Replace
from eventgraph.log.effects import EffectRecord
from eventgraph.log.forks import own_key, stub_of
from eventgraph.log.log import Log
from eventgraph.log.positions import checkpoint_id
from eventgraph.log.replay import replay, walk
from eventgraph.models.channel import as_message
from eventgraph.models.durable import stored_request
from eventgraph.models.messages import Message
from eventgraph.models.reply import Reply, settle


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
        return replay(threads.lineage(self.thread), threads.topologies, place).thread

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
        commit = replay(threads.lineage(past.thread), threads.topologies, frame.step).thread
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
