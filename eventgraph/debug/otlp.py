"""Sending recorded runs to an OpenTelemetry collector."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from datetime import datetime
from hashlib import sha256
from itertools import islice
from typing import TypeAlias
from urllib.parse import urlsplit

from eventgraph.core import events as ev
from eventgraph.core.errors import EventgraphError, InvalidArgument
from eventgraph.core.status import Status
from eventgraph.debug.files import Meter, OnProgress, select_threads
from eventgraph.extras import missing_extra
from eventgraph.log.log import Log
from eventgraph.log.views import Entry, ThreadInfo
from eventgraph.models.durable import ModelCall, model_calls

# A thread as spans in time, named and described as OpenTelemetry's GenAI conventions ask.
#
# Each running call is a trace, which holds its tasks, which hold their effects and subgraphs'
# tasks. No value, prompt or reply is sent, and of an error only its type and its frames.


Attributes: TypeAlias = dict[str, str | int | tuple[str, ...] | None]
_Key: TypeAlias = tuple[object, ...]

_CALL: _Key = ()
_TOOL = "tool:"
_CRASH = ev.Fault("crashed", "The process ended without a word.")


@dataclass
class Span:
    id: int
    """128 bits that derive from the thread and the position, so a repeated export repeats them."""
    name: str
    parent: "Span | None"
    start: datetime
    end: datetime
    attributes: Attributes
    error: ev.Fault | None = None
    retries: list[tuple[datetime, ev.Fault]] = field(default_factory=list)

    @property
    def calls_a_model(self) -> bool:
        return "gen_ai.request.model" in self.attributes

    @property
    def trace_id(self) -> int:
        return self.parent.trace_id if self.parent else self.id


def spans_of(log: Log, info: ThreadInfo) -> Iterator[Span]:
    """Each span as it ends. What a fork inherits is its ancestor's, and is left out."""
    base = log._threads.lineage(info.thread).row.base
    tracer = _Tracer(info, model_calls(log, info.thread, after=base))
    for entry in log.scan(info.thread):
        tracer.note_scope(entry)
        if entry.position > base:
            yield from tracer.take(entry)
    if info.status is Status.CRASHED:
        yield from tracer.close_all(_CRASH)


class _Tracer:
    def __init__(self, info: ThreadInfo, calls: Iterator[ModelCall]) -> None:
        self._info, self._calls, self._next_call = info, calls, next(calls, None)
        self._open: dict[_Key, Span] = {}
        self._hosts: dict[int, _Key] = {ev.TOP: _CALL}
        self._now = info.created

    def note_scope(self, entry: Entry) -> None:
        if type(entry.event) is ev.SubgraphEntered:
            self._hosts[entry.position] = entry.event.address

    def take(self, entry: Entry) -> Iterator[Span]:
        event = entry.event
        if isinstance(event, ev.Claimed | ev.Abandoned):
            yield from self.close_all(_CRASH)  # Whatever is still open was never released.
        self._now = entry.time
        match event:
            case ev.Claimed():
                self._begin_call(entry, event)
            case ev.Released() if call := self._open.get(_CALL):
                call.attributes["eventgraph.status"], call.error = event.status.value, event.error
                yield from self.close_all(None)
            case ev.TaskStarted() if event.address not in self._open:
                attributes: Attributes = {"eventgraph.send": event.send}
                parent = self._hosts[event.scope]
                self._begin(event.address, parent, entry, event.node, attributes)
            case ev.TaskRetried() if task := self._open.get(event.address):
                task.retries.append((entry.time, event.error))
            case ev.TaskCompleted() | ev.TaskFailed():
                yield from self._close(event.address, getattr(event, "error", None))
            case ev.EffectStarted():
                yield from self._close(_effect_key(event), None)  # An attempt that timed out.
                self._begin_effect(entry, event)
            case ev.EffectCompleted() | ev.EffectFailed():
                yield from self._close(_effect_key(event), getattr(event, "error", None))

    def close_all(self, error: ev.Fault | None) -> Iterator[Span]:
        for key in reversed(list(self._open)):
            yield from self._close(key, error)

    def _begin_call(self, entry: Entry, event: ev.Claimed) -> None:
        attributes: Attributes = {
            "gen_ai.operation.name": "invoke_workflow",
            "gen_ai.workflow.name": self._info.graph,
            "eventgraph.call": event.call,
        }
        self._begin(_CALL, _CALL, entry, f"invoke_workflow {self._info.graph}", attributes)

    def _begin_effect(self, entry: Entry, event: ev.EffectStarted) -> None:
        call = self._next_call
        if call and call.position == entry.position:
            name, attributes = _describe_model_call(call)
            self._next_call = next(self._calls, None)
        elif event.key.startswith(_TOOL):
            tool = event.key.removeprefix(_TOOL)
            name = f"execute_tool {tool}"
            attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool}
        else:
            name, attributes = f"effect {event.key}", {}
        self._begin(_effect_key(event), event.address, entry, name, attributes)

    def _begin(
        self, key: _Key, parent: _Key, entry: Entry, name: str, attributes: Attributes
    ) -> None:
        thread, time = self._info.thread, entry.time
        digest = sha256(f"{thread}@{entry.position} {time.isoformat()}".encode()).digest()
        attributes |= {
            "gen_ai.conversation.id": thread,
            "eventgraph.position": entry.position,
            "eventgraph.step": entry.step,
        }
        above = self._open.get(parent) or self._open.get(_CALL)
        self._open[key] = Span(int.from_bytes(digest[:16]), name, above, time, time, attributes)

    def _close(self, key: _Key, error: ev.Fault | None) -> Iterator[Span]:
        if span := self._open.pop(key, None):
            span.end, span.error = self._now, span.error or error
            yield span


def _describe_model_call(call: ModelCall) -> tuple[str, Attributes]:
    model = call.request.model
    attributes: Attributes = {"gen_ai.operation.name": "chat", "gen_ai.request.model": model}
    if reply := call.reply:
        attributes |= {
            "gen_ai.response.model": reply.model or None,
            "gen_ai.response.finish_reasons": (reply.stop_reason,),
            "gen_ai.usage.input_tokens": reply.usage.input_tokens,
            "gen_ai.usage.output_tokens": reply.usage.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": reply.usage.cached_tokens,
        }
    return f"chat {model}".strip(), attributes


def _effect_key(event: ev.EffectEvent) -> _Key:
    return *event.address, event.key, event.occurrence


# Sending recorded runs to an OpenTelemetry collector.


_SPANS_PER_REQUEST = 500


def export_otlp(
    log: Log,
    url: str,
    threads: str | Iterable[str] | None = None,
    *,
    progress: OnProgress | None = None,
) -> int:
    """Send those threads, or all, as traces with their recorded times. Returns how many spans.

    `url` is an OTLP/HTTP endpoint; without a path, "/v1/traces" is added. Headers and time-outs
    come from OpenTelemetry's environment variables. It needs the `otlp` extra.

    Names and error types are sent. Values, prompts, replies and error messages are not.
    """
    endpoint = _endpoint(url)
    try:
        from eventgraph.debug.otlp_sender import Sender
    except ImportError as error:
        raise missing_extra("otlp", "Sending traces") from error
    chosen = select_threads(log, threads)
    meter, sent = Meter(len(chosen), progress), 0
    spans = (span for info in meter.over(chosen) for span in spans_of(log, info))
    with closing(Sender(endpoint)) as sender:
        while batch := list(islice(spans, _SPANS_PER_REQUEST)):
            if not sender.send(batch):
                raise EventgraphError(
                    f"The collector took {sent:,} spans, and then no more. Check its address, and "
                    "that it speaks OTLP over HTTP. Sending again repeats the same span ids."
                )
            sent += len(batch)
    return sent


def _endpoint(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise InvalidArgument("A collector's address is a URL such as http://collector:4318.")
    return url if parts.path.strip("/") else parts._replace(path="/v1/traces").geturl()
