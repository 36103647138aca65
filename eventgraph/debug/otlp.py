"""Recorded runs as OpenTelemetry traces, named as its GenAI conventions ask.

Each running call is a trace. It holds a span for each task, which holds those of the task's effects
and of its subgraph's tasks. A workflow's steps are nested as they called each other. No value,
prompt or reply is sent, and of an error only its type and its frames.

OpenTelemetry itself is the `otlp` extra, and is imported only to send.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from hashlib import sha256
from itertools import islice
from typing import TYPE_CHECKING, TypeAlias
from urllib.parse import urlsplit

from eventgraph.core import events as ev
from eventgraph.core.errors import EventgraphError, InvalidArgument, UnknownThread
from eventgraph.core.state import effect_slot
from eventgraph.core.status import Status
from eventgraph.debug.files import Meter, OnProgress, select_threads
from eventgraph.extras import missing_extra
from eventgraph.log.access import read_thread
from eventgraph.log.forks import own_key
from eventgraph.log.log import Log
from eventgraph.log.reader import FoldedEvent
from eventgraph.log.views import ThreadInfo, to_microseconds
from eventgraph.log.workflows import enclosing_slots, step_names
from eventgraph.models.durable import ModelCall, model_calls

if TYPE_CHECKING:
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import ReadableSpan

_Attributes: TypeAlias = dict[str, str | int | tuple[str, ...] | None]
_Key: TypeAlias = tuple[object, ...]
"""Names an open span: a task's path or, for an effect, that path with its slot."""

_CALL: _Key = ()
_CRASH = ev.Fault("crashed", "The process ended without a word.")
_FRAME = re.compile(r'^[ |]+File "[^"\n]+", line \d+, in [\w<>]+$', re.MULTILINE)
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
    with _sender(_endpoint(url)) as send:
        chosen = select_threads(log, threads)
        meter, sent = Meter(len(chosen), progress), 0
        spans = _spans_of_all(log, meter.over(chosen), were_named=threads is not None)
        while batch := list(islice(spans, _SPANS_PER_REQUEST)):
            if not send(batch):
                raise EventgraphError(
                    f"The collector took {sent:,} spans, and then no more. Check its address, and "
                    "that it speaks OTLP over HTTP. Sending again repeats the same span ids."
                )
            sent += len(batch)
    return sent


def _spans_of_all(
    log: Log, threads: Iterable[ThreadInfo], *, were_named: bool
) -> Iterator["_Span"]:
    """A thread that is deleted meanwhile is passed over, unless the caller named it."""
    for info in threads:
        try:
            yield from _spans_of(log, info)
        except UnknownThread:
            if were_named:
                raise


def _endpoint(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise InvalidArgument("A collector's address is a URL such as http://collector:4318.")
    return url if parts.path.strip("/") else parts._replace(path="/v1/traces").geturl()


# A thread as spans


@dataclass
class _Span:
    id: int
    """128 bits that derive from the thread and the position, so a repeated export repeats them."""
    name: str
    parent: "_Span | None"
    start: datetime
    end: datetime
    attributes: _Attributes
    error: ev.Fault | None = None
    retries: list[tuple[datetime, ev.Fault]] = field(default_factory=list)

    @property
    def calls_a_model(self) -> bool:
        return "gen_ai.request.model" in self.attributes

    @property
    def trace_id(self) -> int:
        return self.parent.trace_id if self.parent else self.id


def _spans_of(log: Log, info: ThreadInfo) -> Iterator[_Span]:
    """Each span as it ends. What a fork inherits is its ancestor's, and is left out."""
    reader = read_thread(log, info.thread)
    tracer = _Tracer(info, model_calls(log, info.thread, after=reader.row.base))
    for entry in reader.walk(reader.row.base):
        yield from tracer.take(entry)
    if info.status is Status.CRASHED:
        yield from tracer.close_all(_CRASH)


class _Tracer:
    """Opens and closes spans as it is given a thread's events."""

    def __init__(self, info: ThreadInfo, calls: Iterator[ModelCall]) -> None:
        self._info, self._calls, self._next_call = info, calls, next(calls, None)
        self._open: dict[_Key, _Span] = {}
        self._now = info.created

    def take(self, entry: FoldedEvent) -> Iterator[_Span]:
        event, path = entry.event, entry.path
        if isinstance(event, ev.Claimed | ev.Abandoned):
            yield from self.close_all(_CRASH)  # Whatever is still open was never released.
        self._now = entry.time
        match event:
            case ev.Claimed():
                self._begin_call(entry, event)
            case ev.Released() if call := self._open.get(_CALL):
                call.attributes["eventgraph.status"], call.error = event.status.value, event.error
                yield from self.close_all(None)
            case ev.TaskStarted() if path not in self._open:
                attributes: _Attributes = {"eventgraph.send": event.send}
                self._begin(path, path[:-1], entry, event.node, attributes)
            case ev.TaskRetried() if task := self._open.get(path):
                task.retries.append((entry.time, event.error))
            case ev.TaskCompleted() | ev.TaskFailed():
                yield from self._close(path, getattr(event, "error", None))
            case ev.EffectStarted():
                # An earlier attempt that timed out has left its span open.
                yield from self._close(_effect_key(entry, event), None)
                self._begin_effect(entry, event)
            case ev.EffectCompleted() | ev.EffectFailed():
                yield from self._close(_effect_key(entry, event), getattr(event, "error", None))

    def close_all(self, error: ev.Fault | None) -> Iterator[_Span]:
        for key in reversed(list(self._open)):
            yield from self._close(key, error)

    def _begin_call(self, entry: FoldedEvent, event: ev.Claimed) -> None:
        attributes: _Attributes = {
            "gen_ai.operation.name": "invoke_workflow",
            "gen_ai.workflow.name": self._info.graph,
            "eventgraph.call": event.call,
        }
        self._begin(_CALL, _CALL, entry, f"invoke_workflow {self._info.graph}", attributes)

    def _begin_effect(self, entry: FoldedEvent, event: ev.EffectStarted) -> None:
        task = entry.thread.frames[event.scope].task(event.node, event.send)
        assert task is not None
        kind = task.effects[effect_slot(event.key, event.occurrence)].kind
        if kind == "model" and (call := self._next_call):
            name, attributes = _describe_model_call(call)
            self._next_call = next(self._calls, None)
        elif kind == "tool":
            tool = own_key(event.key).removeprefix("tool:")
            name = f"execute_tool {tool}"
            attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool}
        elif entry.thread.is_workflow:
            name, attributes = f"step {step_names(event.key)[-1]}", {}
        else:
            name, attributes = f"effect {event.key}", {}
        callers = enclosing_slots(event.key) if entry.thread.is_workflow else ()
        open_callers = (key for slot in callers if (key := (*entry.path, slot)) in self._open)
        parent = next(open_callers, entry.path)
        self._begin(_effect_key(entry, event), parent, entry, name, attributes)

    def _begin(
        self, key: _Key, parent: _Key, entry: FoldedEvent, name: str, attributes: _Attributes
    ) -> None:
        thread, time = self._info.thread, entry.time
        digest = sha256(f"{thread}@{entry.position} {time.isoformat()}".encode()).digest()
        attributes |= {
            "gen_ai.conversation.id": thread,
            "eventgraph.position": entry.position,
            "eventgraph.step": entry.step,
        }
        above = self._open.get(parent) or self._open.get(_CALL)
        self._open[key] = _Span(int.from_bytes(digest[:16]), name, above, time, time, attributes)

    def _close(self, key: _Key, error: ev.Fault | None) -> Iterator[_Span]:
        if span := self._open.pop(key, None):
            span.end, span.error = self._now, span.error or error
            yield span


def _describe_model_call(call: ModelCall) -> tuple[str, _Attributes]:
    model = call.request.model
    attributes: _Attributes = {"gen_ai.operation.name": "chat", "gen_ai.request.model": model}
    if reply := call.reply:
        attributes |= {
            "gen_ai.response.model": reply.model or None,
            "gen_ai.response.finish_reasons": (reply.stop_reason,),
            "gen_ai.usage.input_tokens": reply.usage.input_tokens,
            "gen_ai.usage.output_tokens": reply.usage.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": reply.usage.cached_tokens,
            "gen_ai.usage.cache_creation.input_tokens": reply.usage.cache_write_tokens or None,
        }
    return f"chat {model}".strip(), attributes


def _effect_key(entry: FoldedEvent, event: ev.EffectEvent) -> _Key:
    return *entry.path, effect_slot(event.key, event.occurrence)


# Handing spans to OpenTelemetry


@contextmanager
def _sender(endpoint: str) -> Iterator[Callable[[list[_Span]], bool]]:
    """A function that sends spans, and says whether the collector took them.

    It calls the exporter directly, since the SDK's batching drops spans when a collector is slow.
    """
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace.export import SpanExportResult
    except ImportError as error:
        raise missing_extra("otlp", "Sending traces") from error
    exporter, resource = OTLPSpanExporter(endpoint=endpoint), Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = Resource.create({"service.name": "eventgraph"})
    try:
        yield lambda spans: exporter.export(_readable(spans, resource)) is SpanExportResult.SUCCESS
    finally:
        exporter.shutdown()  # type: ignore[no-untyped-call]


def _readable(spans: list[_Span], resource: "Resource") -> "list[ReadableSpan]":
    from opentelemetry import trace
    from opentelemetry.sdk.trace import Event, ReadableSpan
    from opentelemetry.sdk.util.instrumentation import InstrumentationScope

    scope, sampled = InstrumentationScope("eventgraph"), trace.TraceFlags(trace.TraceFlags.SAMPLED)

    def context(span: _Span) -> trace.SpanContext:
        return trace.SpanContext(span.trace_id, span.id >> 64, False, sampled)

    def convert(span: _Span) -> ReadableSpan:
        error = span.error
        attributes = span.attributes | {"error.type": error.type if error else None}
        faults = [*span.retries, *([(span.end, error)] if error else [])]
        return ReadableSpan(
            span.name,
            context=context(span),
            parent=context(span.parent) if span.parent else None,
            resource=resource,
            attributes={key: value for key, value in attributes.items() if value is not None},
            events=[Event("exception", _exception(f), _nanoseconds(time)) for time, f in faults],
            kind=trace.SpanKind.CLIENT if span.calls_a_model else trace.SpanKind.INTERNAL,
            status=trace.Status(trace.StatusCode.ERROR, error.type) if error else trace.Status(),
            start_time=_nanoseconds(span.start),
            end_time=_nanoseconds(span.end),
            instrumentation_scope=scope,
        )

    return [convert(span) for span in spans]


def _exception(fault: ev.Fault) -> dict[str, str]:
    """Messages, notes and lines of source are left out, since they quote values."""
    frames = "\n".join(_FRAME.findall(fault.traceback))
    return {"exception.type": fault.type, "exception.stacktrace": frames}


def _nanoseconds(time: datetime) -> int:
    return to_microseconds(time) * 1000
