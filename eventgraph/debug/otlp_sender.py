"""Our spans, handed to OpenTelemetry's exporter. The only module that needs the `otlp` extra."""

import re
from collections.abc import Iterable
from datetime import datetime

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

from eventgraph.core.events import Fault
from eventgraph.debug.otlp import Span
from eventgraph.log.views import to_microseconds

_SCOPE = InstrumentationScope("eventgraph")
_FRAME = re.compile(r'^[ |]+File "[^"\n]+", line \d+, in [\w<>]+$', re.MULTILINE)


class Sender:
    """Exports directly: the SDK's batching drops spans when a collector is slow."""

    def __init__(self, endpoint: str) -> None:
        self._exporter = OTLPSpanExporter(endpoint=endpoint)
        self._resource = Resource.create()
        if str(self._resource.attributes["service.name"]).startswith("unknown_service"):
            self._resource = Resource.create({"service.name": "eventgraph"})

    def send(self, spans: Iterable[Span]) -> bool:
        result = self._exporter.export([self._readable(span) for span in spans])
        return result is SpanExportResult.SUCCESS

    def close(self) -> None:
        self._exporter.shutdown()  # type: ignore[no-untyped-call]

    def _readable(self, span: Span) -> ReadableSpan:
        error = span.error
        attributes = span.attributes | {"error.type": error.type if error else None}
        faults = [*span.retries, *([(span.end, error)] if error else [])]
        return ReadableSpan(
            span.name,
            context=_context(span),
            parent=_context(span.parent) if span.parent else None,
            resource=self._resource,
            attributes={key: value for key, value in attributes.items() if value is not None},
            events=[_exception(*fault) for fault in faults],
            kind=SpanKind.CLIENT if span.calls_a_model else SpanKind.INTERNAL,
            status=Status(StatusCode.ERROR, error.type) if error else Status(),
            start_time=_nanoseconds(span.start),
            end_time=_nanoseconds(span.end),
            instrumentation_scope=_SCOPE,
        )


def _context(span: Span) -> SpanContext:
    return SpanContext(span.trace_id, span.id >> 64, False, TraceFlags(TraceFlags.SAMPLED))


def _exception(time: datetime, fault: Fault) -> Event:
    """Messages, notes and lines of source are left out, since they quote values."""
    frames = "\n".join(_FRAME.findall(fault.traceback))
    attributes = {"exception.type": fault.type, "exception.stacktrace": frames}
    return Event("exception", attributes, _nanoseconds(time))


def _nanoseconds(time: datetime) -> int:
    return to_microseconds(time) * 1000
