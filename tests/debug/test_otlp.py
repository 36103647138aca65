"""Runs as OpenTelemetry traces."""

import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

import eventgraph as eg
from eventgraph import Engine, Retry
from eventgraph.agents import create_react_graph, tool
from eventgraph.debug.exports import export_thread, open_export
from eventgraph.debug.otlp import export_otlp
from eventgraph.log.views import to_microseconds
from eventgraph.models import ScriptedProvider, ToolCall
from tests.debug import newsroom
from tests.debug.upkeep_support import agent_log, asking, counter, run
from tests.engines import chain

EXPORTER = "opentelemetry.exporter.otlp.proto.http.trace_exporter"


@pytest.fixture
def log(db):
    with agent_log(db) as opened:
        yield opened


class Collector(HTTPServer):
    status, answer, largest = 200, b"", 0

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.paths, self.spans, self.raw = set(), [], b""

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def ancestry(self, span):
        by_id = {each.span_id: each for each in self.spans}
        above = self.ancestry(by_id[span.parent_span_id]) if span.parent_span_id else []
        return [*above, span.name]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.paths.add(self.path)
        self.server.raw += body
        self.server.largest = max(self.server.largest, len(body))
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.server.spans += [span for scope in resource.scope_spans for span in scope.spans]
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(self.server.answer)))
        self.end_headers()
        self.wfile.write(self.server.answer)

    def log_message(self, *_args):
        pass


@pytest.fixture
def collector(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Collector() as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def attributes(span):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in span.attributes}


def test_an_agent_is_a_trace_with_its_recorded_times_and_no_content(log, collector):
    assert export_otlp(log, collector.url) == len(collector.spans)
    assert collector.paths == {"/v1/traces"}
    assert len({span.trace_id for span in collector.spans}) == 1
    (root,), events = collector.named("invoke_workflow react"), log.events("agent")
    times = [to_microseconds(entry.time) * 1000 for entry in (events[0], events[-1])]
    assert [root.start_time_unix_nano, root.end_time_unix_nano] == times
    chat, (tool,) = collector.named("chat scripted")[0], collector.named("execute_tool add")
    assert collector.ancestry(chat) == [root.name, "model", chat.name]
    assert attributes(tool)["gen_ai.tool.name"] == "add"
    assert attributes(chat).items() >= {
        ("gen_ai.operation.name", "chat"),
        ("gen_ai.conversation.id", "agent"),
        ("gen_ai.usage.input_tokens", 10),
        ("gen_ai.usage.output_tokens", 5),
    }
    assert b"private" not in collector.raw


def test_only_a_tool_call_is_exported_as_one(log, collector):
    @tool
    def pay(ctx: eg.Context) -> str:
        """Pay the bill."""
        return ctx.effect("charge", lambda: "paid")

    provider = ScriptedProvider([ToolCall("pay", {}), "Done."])
    run(create_react_graph(provider, [pay]), log, "nested", {"messages": "Pay."})
    run(chain(a=lambda state, ctx: ctx.effect("tool:mine", lambda: None)), log, "lookalike")
    export_otlp(log, collector.url, ["nested", "lookalike"])
    names = [span.name for span in collector.spans]
    assert [name for name in names if name.startswith("execute_tool")] == ["execute_tool pay"]
    assert {"effect tool:pay#0/charge", "effect tool:mine"} <= set(names)


def test_no_span_is_dropped_and_ids_repeat(log, collector):
    run(counter(600), log, "long")
    assert export_otlp(log, f"{collector.url}/custom", "long") == 601
    export_otlp(log, f"{collector.url}/custom", "long")
    assert (len(collector.spans), len({span.span_id for span in collector.spans})) == (1202, 601)
    assert collector.paths == {"/custom"}


def test_a_failure_shows_with_its_retries(log, collector):
    retry = Retry(tries=2, pause=0)
    with pytest.raises(eg.NodeFailed):
        run(chain(divide=(lambda state: 1 / 0, {"retry": retry})), log, "fails")
    export_otlp(log, collector.url, "fails")
    task, call = collector.spans
    assert attributes(task)["error.type"] == attributes(call)["error.type"] == "ZeroDivisionError"
    assert task.status.message == "ZeroDivisionError"
    assert [event.name for event in task.events] == ["exception"] * 2


def test_an_error_goes_without_the_values_that_it_quotes(log, collector):
    def parse(text):
        try:
            return float(text)
        except ValueError as cause:
            error = ExceptionGroup(text, [KeyError(text, "private literal")])
            error.add_note(f"For\n  {text}")
            raise error from cause

    node = (lambda state, ctx: ctx.effect("parse", parse, state["x"]), {"retry": Retry(2, pause=0)})
    with Engine(chain(a=node), log) as engine, pytest.raises(eg.NodeFailed):
        engine.run({"x": "private value"}, thread="fails")
    export_otlp(log, collector.url, "fails")
    assert b"private" not in collector.raw
    sent = attributes(collector.named("a")[0].events[-1])
    assert sent["exception.type"] == "ExceptionGroup"
    assert sent["exception.stacktrace"].count(", in parse") == 2


def test_a_fork_sends_only_its_own_calls_and_subgraphs_nest(log, collector):
    with Engine(chain(host=asking()), log) as engine:
        engine.run(thread="t")
        engine.resume(engine.fork("t", to="fork").thread, "yes")
    export_otlp(log, collector.url, "fork")
    assert collector.ancestry(collector.spans[0]) == ["invoke_workflow graph", "host", "ask"]
    assert len(collector.spans) == 3


def test_a_crashed_call_ends_in_an_error(log, collector, tmp_path):
    run(chain(a=lambda state: export_thread(log, "t", tmp_path / "t.jsonl")), log, "t")
    with open_export(tmp_path / "t.jsonl") as crashed:
        export_otlp(crashed, collector.url)
    assert [attributes(span)["error.type"] for span in collector.spans] == ["crashed"] * 2


def test_a_refusal_is_an_error(log, collector):
    collector.status = 400
    with pytest.raises(eg.EventgraphError, match="took 0 spans"):
        export_otlp(log, collector.url)


@pytest.mark.parametrize("url", ["", "collector:4318", "grpc://collector", "http://", "http://a:b"])
def test_an_address_is_required(log, url, monkeypatch):
    monkeypatch.setitem(sys.modules, EXPORTER, None)  # Nothing can be sent.
    with pytest.raises(eg.InvalidArgument, match="URL"):
        export_otlp(log, url)


def test_a_missing_extra_is_installed_from_where_eventgraph_came(log, collector, monkeypatch):
    monkeypatch.setitem(sys.modules, EXPORTER, None)
    with pytest.raises(eg.EventgraphError, match=r"pip install '(eventgraph\[otlp\] @ |\.\[otlp)"):
        export_otlp(log, collector.url)


def test_a_workflows_steps_are_nested_spans(db, collector):
    with Engine(newsroom.article, db) as engine:
        newsroom.write_article(engine)
        export_otlp(engine.log, collector.url)
    searches = collector.named("step search")
    assert [attributes(span)["eventgraph.step"] for span in searches] == [2, 3]
    assert collector.ancestry(searches[0])[1:] == ["article", "step research", "step search"]


def test_a_failed_tool_and_its_model_call_follow_the_conventions(collector):
    def broken() -> str:
        raise OSError("the secret disk")

    provider = ScriptedProvider([ToolCall("broken", id="c7"), "Sorry."], usage=eg.Usage(9, 8, 2, 5))
    provider.server = "https://api.mistral.ai/v1"
    with Engine(create_react_graph(provider, [broken]), ":memory:") as engine:
        engine.run({"messages": "Go"})
        export_otlp(engine.log, collector.url)
    (span,) = collector.named("execute_tool broken")
    assert span.status.code == span.status.STATUS_CODE_ERROR
    assert {"error.type": "OSError", "gen_ai.tool.call.id": "c7"}.items() <= attributes(
        span
    ).items()
    chat = attributes(collector.named("chat scripted")[0])
    assert chat["gen_ai.provider.name"] == "mistral_ai"
    assert chat["gen_ai.usage.reasoning.output_tokens"] == 5
    assert b"secret disk" not in collector.raw


REJECTION = ExportTraceServiceResponse(
    partial_success={"rejected_spans": 2, "error_message": "old"}
)


@pytest.mark.parametrize(
    ("status", "answer", "message"),
    [
        (200, REJECTION.SerializeToString(), 'It rejected 2, saying "old"'),
        (200, b"<p>Sign in", "took 0 spans.*not a collector's"),
        (302, b"", "took 0 spans.*redirects"),
    ],
)
def test_spans_that_were_not_taken_are_an_error(log, collector, status, answer, message):
    collector.status, collector.answer = status, answer
    with pytest.raises(eg.EventgraphError, match=message):
        export_otlp(log, collector.url)


def test_requests_are_bounded_in_bytes(collector):
    def call(state, ctx):
        for number in range(60):
            ctx.effect("k" * 100_000, int, number)

    with Engine(chain(call=call), ":memory:") as engine:
        engine.run()
        assert export_otlp(engine.log, collector.url) == len(collector.spans) == 62
    assert collector.largest < 4 * 2**20 < len(collector.raw)
