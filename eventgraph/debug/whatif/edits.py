"""Each kind of edit: where it forks, and what it gives to `resume`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from eventgraph.core import events as ev
from eventgraph.core.codec.outside import OFFERED
from eventgraph.core.codec.wire import Mismatch
from eventgraph.core.errors import InvalidArgument
from eventgraph.engine.durable.effects import EffectCall
from eventgraph.engine.options import Interceptor
from eventgraph.graph.channels import Replace
from eventgraph.log.effects import EffectRecord
from eventgraph.log.log import Log
from eventgraph.log.replay import walk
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

    def lacks(self, what: str) -> InvalidArgument:
        key = f" {self.key!r}" if self.key else ""
        node = f" in node {self.node!r}" if self.node else ""
        message = f"Thread {self.thread!r} has no {what}{key}{node} after that place."
        return InvalidArgument(f"{message} Start from an earlier step.", thread=self.thread)


@dataclass(frozen=True)
class Edit:
    position: int
    """The last event that the fork keeps."""
    arguments: dict[str, Any] = field(default_factory=dict)
    interceptors: list[Interceptor] = field(default_factory=list)
    replaces: ev.EffectStarted | None = None


def edit_values(past: Past, values: Mapping[str, Any]) -> Edit:
    update = {name: v if isinstance(v, Replace) else Replace(v) for name, v in values.items()}
    return Edit(past.position, {"update": update})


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
    return _replacing(effect, result)


def edit_reply(past: Past, reply: Any) -> Edit:
    effect = next((e for e in _effects(past) if stored_request(e.stored_arguments)), None)
    if effect is None:
        raise past.lacks("model call")
    if not isinstance(reply, Reply):
        reply = Reply(Message("assistant", reply) if isinstance(reply, str) else as_message(reply))
    return _replacing(effect, settle(reply, ()))


def _effects(past: Past) -> Iterator[EffectRecord]:
    effects = past.log.effects(past.thread, after=past.position)
    return (e for e in effects if past.node in (None, e.node) and past.key in (None, e.key))


def _replacing(effect: EffectRecord, result: Any) -> Edit:
    try:
        stored = OFFERED.encode(result)
    except Mismatch as mismatch:
        raise mismatch.error(f"The result for effect {effect.key!r}") from None
    start, unused = effect.start, [stored]
    wanted = start.address, start.key, start.occurrence

    @contextmanager
    def substitute(call: EffectCall) -> Iterator[None]:
        if unused and (call.task, call.key, call.occurrence) == wanted:
            call.reuse(unused.pop(), lax=True)
        yield

    return Edit(effect.position - 1, interceptors=[substitute], replaces=start)
