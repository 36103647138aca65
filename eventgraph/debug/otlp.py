"""Recorded runs as OpenTelemetry traces, named as its GenAI conventions ask.

Each running call is a trace. It holds a span for each task, which holds those of the task's effects
and of its subgraph's tasks. A workflow's steps are nested as they called each other. No value,
prompt or reply is sent, and of an error only its type and its frames.

OpenTelemetry itself is the `otlp` extra, and is imported only to send.

A URL without a path gets `/v1/traces`. Sending again repeats the same ids, and a fork sends only
its own calls. A request holds up to 500 spans and about 3 MiB. The spans and their attributes:

- `invoke_workflow GRAPH`: each run, resume or recovery: the root of a trace.
  `gen_ai.workflow.name`, `eventgraph.call`, `eventgraph.status`.
- `NODE`: a task. A subgraph's tasks are inside their host's. `eventgraph.send`; each retry is an
  `exception` event.
- `chat MODEL`: a model call. `gen_ai.provider.name` (or else the server's host),
  `gen_ai.request.model`, `gen_ai.response.*`, `gen_ai.usage.*`.
- `execute_tool NAME`: a tool call, with an error status if the tool failed. `gen_ai.tool.name`,
  `gen_ai.tool.call.id`.
- `effect KEY`: any other effect.

All have `gen_ai.conversation.id` (the thread), `eventgraph.step` and `eventgraph.position`.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from hashlib import sha256
from typing import TYPE_CHECKING, NamedTuple, TypeAlias
from urllib.parse import urlsplit

from eventgraph.core import events as ev
from eventgraph.core.errors import EventgraphError, InvalidArgument, UnknownThread
from eventgraph.core.state import effect_slot
from eventgraph.core.status import Status
from eventgraph.debug.files import Meter, OnProgress, select_threads
from eventgraph.debug.paths import part_at
from eventgraph.debug.text import preview
from eventgraph.extras import missing_extra
from eventgraph.log.access import read_thread
from eventgraph.log.forks import own_key
from eventgraph.log.log import Log
from eventgraph.log.reader import FoldedEvent
from eventgraph.log.views import ThreadInfo, to_microseconds
from eventgraph.log.workflows import enclosing_slots, step_names
from eventgraph.models.durable import ModelCall, model_calls
from eventgraph.models.messages import ToolCall

if TYPE_CHECKING:
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import ReadableSpan
    from requests import Response, Session

_Attributes: TypeAlias = dict[str, str | int | tuple[str, ...] | None]
_Key: TypeAlias = tuple[object, ...]
"""Names an open span: a task's path or, for an effect, that path with its slot."""

_CALL: _Key = ()
_CRASH = ev.Fault("crashed", "The process ended without a word.")
_FRAME = re.compile(r'^[ |]+File "[^"\n]+", line \d+, in [\w<>]+$', re.MULTILINE)
_SPANS_PER_REQUEST = 500
_REQUEST_BYTES_MAX = 3 * 2**20
"""A collector takes 20 MiB by default, and may pass a request on by gRPC, which takes 4."""
_EXCEPTIONS_PER_SPAN = 128
_FRAMES_CHARS_MAX = 16_000
_NO_COLLECTOR = "Check its address, and that it speaks OTLP over HTTP."
_CREDENTIAL_VARIABLES = (
    "OTEL_PYTHON_EXPORTER_OTLP_HTTP_CREDENTIAL_PROVIDER",
    "OTEL_PYTHON_EXPORTER_OTLP_HTTP_TRACES_CREDENTIAL_PROVIDER",
)
_PROVIDERS = {
    "openai.com": "openai",
    "anthropic.com": "anthropic",
    "openai.azure.com": "azure.ai.openai",
    "services.ai.azure.com": "azure.ai.inference",
    "generativelanguage.googleapis.com": "gcp.gemini",
    "aiplatform.googleapis.com": "gcp.vertex_ai",
    "cohere.ai": "cohere",
    "deepseek.com": "deepseek",
    "groq.com": "groq",
    "mistral.ai": "mistral_ai",
    "perplexity.ai": "perplexity",
    "x.ai": "x_ai",
}
"""The conventions' names for providers, by their domains."""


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
        for batch in _batches(spans):
            delivery = send(batch)
            sent += delivery.taken
            if delivery.taken < len(batch):
                raise EventgraphError(
                    f"The collector took {sent:,} spans, and then no more. {delivery.problem} "
                    "Sending again repeats the same span ids."
                )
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
        self._servers: dict[str, str] = {}
        """Where each model last answered from, since a call that failed does not say."""
        self._wanted: list[ToolCall] = []
        """The tool calls of the latest reply that have not begun."""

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
                key = _effect_key(entry, event)
                yield from self._close(key, _error_of(event, self._open.get(key)))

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
            if call.reply:
                self._servers[call.request.model] = call.reply.server
                self._wanted = list(call.reply.message.tool_calls)
            name, attributes = _describe_model_call(call, self._servers.get(call.request.model, ""))
            self._next_call = next(self._calls, None)
        elif kind == "tool":
            tool = own_key(event.key).removeprefix("tool:")
            name = f"execute_tool {tool}"
            attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool}
            attributes["gen_ai.tool.call.id"] = self._call_id(entry, event, tool)
        elif entry.thread.is_workflow:
            name, attributes = f"step {step_names(event.key)[-1]}", {}
        else:
            name, attributes = f"effect {event.key}", {}
        callers = enclosing_slots(event.key) if entry.thread.is_workflow else ()
        open_callers = (key for slot in callers if (key := (*entry.path, slot)) in self._open)
        parent = next(open_callers, entry.path)
        self._begin(_effect_key(entry, event), parent, entry, name, attributes)

    def _call_id(self, entry: FoldedEvent, event: ev.EffectStarted, tool: str) -> str | None:
        """Our agents send each call to a task. Another library's begin in the reply's order."""
        sends = entry.thread.frames[event.scope].sends() if event.send is not None else []
        for write in sends[event.send or 0].input if sends else ():
            if write.channel == "tool_call" and type(id := part_at(write.value, ("id",))) is str:
                return id
        for call in self._wanted:
            if call.name == tool:
                self._wanted.remove(call)
                return call.id or None
        return None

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


def _error_of(end: ev.EffectCompleted | ev.EffectFailed, span: _Span | None) -> ev.Fault | None:
    """A tool that raises completes its effect, with an error for the model to read."""
    if isinstance(end, ev.EffectFailed):
        return end.error
    if span and "gen_ai.tool.name" in span.attributes:
        match end.result:
            case {"error": str(text), "traceback": str(traceback)}:
                name = text.partition(":")[0]
                return ev.Fault(name if name.isidentifier() else "ToolError", "", traceback)
            case {"error": str(), **rest} if rest.keys() <= {"lost"}:
                return ev.Fault("ToolError", "")
    return None


def _provider_name(server: str) -> str:
    """A server that the conventions have no name for goes by its host."""
    host = urlsplit(server).hostname or "unknown"
    known = (name for domain, name in _PROVIDERS.items() if f".{host}".endswith(f".{domain}"))
    return next(known, host)


def _describe_model_call(call: ModelCall, server: str) -> tuple[str, _Attributes]:
    model = call.request.model
    attributes: _Attributes = {"gen_ai.operation.name": "chat", "gen_ai.request.model": model}
    attributes["gen_ai.provider.name"] = _provider_name(server)
    if reply := call.reply:
        attributes |= {
            "gen_ai.response.model": reply.model or None,
            "gen_ai.response.finish_reasons": (reply.stop_reason,),
            "gen_ai.usage.input_tokens": reply.usage.input_tokens,
            "gen_ai.usage.output_tokens": reply.usage.output_tokens,
            "gen_ai.usage.reasoning.output_tokens": reply.usage.reasoning_tokens,
            "gen_ai.usage.cache_read.input_tokens": reply.usage.cached_tokens,
            "gen_ai.usage.cache_creation.input_tokens": reply.usage.cache_write_tokens or None,
        }
    return f"chat {model}".strip(), attributes


def _effect_key(entry: FoldedEvent, event: ev.EffectEvent) -> _Key:
    return *entry.path, effect_slot(event.key, event.occurrence)


# Handing spans to OpenTelemetry


def _batches(spans: Iterable[_Span]) -> Iterator[list[_Span]]:
    batch, size = list[_Span](), 0
    for span in spans:
        own = len(repr((span.name, span.attributes, _exceptions(span))).encode())
        if batch and (len(batch) == _SPANS_PER_REQUEST or size + own > _REQUEST_BYTES_MAX):
            yield batch
            batch, size = [], 0
        batch.append(span)
        size += own
    if batch:
        yield batch


class _Delivery(NamedTuple):
    taken: int
    problem: str = ""
    """Why the collector did not take all the spans of a request."""


@contextmanager
def _sender(endpoint: str) -> Iterator[Callable[[list[_Span]], _Delivery]]:
    """A function that sends spans, and says how many the collector took.

    It calls the exporter directly, since the SDK's batching drops spans when a collector is slow.
    The exporter takes a redirect or a rejection for success, so the response is read here.
    """
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
    except ImportError as error:
        raise missing_extra("otlp", "Sending traces") from error
    session, responses = _session(), list["Response"]()
    session.hooks["response"].append(lambda response, **_: responses.append(response))
    exporter, resource = OTLPSpanExporter(endpoint=endpoint, session=session), Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = Resource.create({"service.name": "eventgraph"})

    def send(spans: list[_Span]) -> _Delivery:
        responses.clear()
        exporter.export(_readable(spans, resource))
        return _delivery(responses[-1], len(spans)) if responses else _Delivery(0, _NO_COLLECTOR)

    try:
        yield send
    finally:
        exporter.shutdown()  # type: ignore[no-untyped-call]


def _session() -> "Session":
    """An exporter that is given a session no longer looks for the user's credential provider."""
    from importlib.metadata import entry_points

    from requests import Session

    if not (name := next(filter(None, map(os.environ.get, _CREDENTIAL_VARIABLES)), None)):
        return Session()
    for provider in entry_points(group="opentelemetry_otlp_credential_provider", name=name):
        session: Session = provider.load()()
        return session
    raise InvalidArgument(f"The OTLP credential provider {name!r} is not installed.")


def _delivery(response: "Response", sent: int) -> _Delivery:
    from google.protobuf.json_format import Parse, ParseError  # type: ignore[import-untyped]
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

    status, content_type = response.status_code, response.headers.get("content-type", "")
    if 300 <= status < 400:
        return _Delivery(0, "It redirects, as to a login page. Give its own address, and headers.")
    if status >= 400:
        return _Delivery(0, f"It answered with status {status}. {_NO_COLLECTOR}")
    answer = ExportTraceServiceResponse()
    try:
        if "html" in content_type:
            raise DecodeError
        if "json" in content_type and response.content:
            Parse(response.content, answer, ignore_unknown_fields=True)
        elif not content_type.startswith("text/"):
            answer.ParseFromString(response.content)
    except (DecodeError, ParseError, UnicodeError):
        return _Delivery(0, f"Its answer is not a collector's. {_NO_COLLECTOR}")
    rejected = min(max(answer.partial_success.rejected_spans, 0), sent)
    reason = preview(answer.partial_success.error_message, 200)
    return _Delivery(sent - rejected, f"It rejected {rejected:,}, saying {reason}.")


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
        return ReadableSpan(
            span.name,
            context=context(span),
            parent=context(span.parent) if span.parent else None,
            resource=resource,
            attributes={key: value for key, value in attributes.items() if value is not None},
            events=[Event("exception", facts, time) for time, facts in _exceptions(span)],
            kind=trace.SpanKind.CLIENT if span.calls_a_model else trace.SpanKind.INTERNAL,
            status=trace.Status(trace.StatusCode.ERROR, error.type) if error else trace.Status(),
            start_time=_nanoseconds(span.start),
            end_time=_nanoseconds(span.end),
            instrumentation_scope=scope,
        )

    return [convert(span) for span in spans]


def _exceptions(span: _Span) -> list[tuple[int, dict[str, str]]]:
    faults = [*span.retries, *([(span.end, span.error)] if span.error else [])]
    return [(_nanoseconds(time), _exception(f)) for time, f in faults[-_EXCEPTIONS_PER_SPAN:]]


def _exception(fault: ev.Fault) -> dict[str, str]:
    """Messages, notes and lines of source are left out, since they quote values."""
    frames = "\n".join(_FRAME.findall(fault.traceback))[-_FRAMES_CHARS_MAX:]
    return {"exception.type": fault.type, "exception.stacktrace": frames}


def _nanoseconds(time: datetime) -> int:
    return to_microseconds(time) * 1000
