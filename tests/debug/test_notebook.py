"""What a notebook shows: bounded views in which stored text stays text."""

import dataclasses
import re
from html.parser import HTMLParser
from importlib import import_module

import msgspec
import nbformat
import pandas
from IPython.core.formatters import HTMLFormatter
from nbclient import NotebookClient

from eventgraph import (
    END,
    Channel,
    Command,
    Engine,
    InvalidArgument,
    Send,
    append,
    debug,
    step,
    workflow,
)
from eventgraph.core.showing import REPR_CHARS_MAX, bounded_repr
from eventgraph.models import Message, Messages, ToolCall
from tests.engines import chain, graph_of
from tests.test_docs import ROOT, blocks

MARKUP = '<img src="x" onerror=go()> $a$'
LONG = "x" * 10**6
PACKAGES = "models", "agents", "strict", "debug", "testing"
OUR_TAGS = {"div", "p", "b", "br", "span", "code", "table", "tr", "th", "td"}
OUR_TAGS |= {"svg", "rect", "path", "text", "tspan"}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.text = ""
        self.feed(html)
        assert len(html) < 100_000

    def handle_starttag(self, tag, attributes):
        assert tag in OUR_TAGS
        assert not re.search(r"src|href|url\(|http", str(attributes))

    def handle_data(self, data):
        assert data == "$" or "$" not in data
        self.text += data


def seen(shown):
    return Page(HTMLFormatter()(shown)).text


def test_the_page_runs_in_a_real_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    samples = [code for _, code in blocks(ROOT / "docs" / "notebooks.md", "python")]
    awaited = (
        "from eventgraph import AsyncEngine\n"
        "async with AsyncEngine(graph, 'runs.db') as engine:\n"
        "    assert debug.replay(graph, engine.log, 't').ok\n"
        "    history = engine.log.history('t')\n"
        "history"
    )
    cells = [nbformat.v4.new_code_cell(code) for code in (*samples, awaited)]
    notebook = nbformat.v4.new_notebook(cells=cells)
    NotebookClient(notebook, timeout=200, startup_timeout=200).execute(cwd=str(tmp_path))
    shown = [out.data["text/html"] for cell in cells for out in cell.outputs if "data" in out]
    graph, chat, path, frame, history = shown
    assert "<svg" in graph
    assert "START" in Page(graph).text
    assert re.search("user.*Lisbon.*assistant.*weather.*tool.*21 degrees", Page(chat).text)
    assert "x2" in Page(path).text
    assert "<th>checkpoint_id</th>" in frame
    assert "checkpoint_id" in Page(history).text


def test_an_events_state_has_a_bounded_repr_and_prints_whole():
    with Engine(chain(a=lambda state: {"x": LONG}), ":memory:") as engine:
        *_, last = engine.stream()
    assert len(repr(last.state)) <= REPR_CHARS_MAX
    assert LONG in str(last.state)


def test_a_result_shows_what_was_skipped():
    def read(state):
        if state["x"] % 2 == 0:
            raise ValueError(MARKUP + "x" * 500)

    sends = [Send("read", {"x": n}) for n in range(60)]
    graph = chain(plan=lambda state: Command(sends=sends))
    graph.add_node("read", read, on_error="skip")
    with Engine(graph, ":memory:") as engine:
        result = engine.run()
    assert re.search(r"read\[0\].*was skipped.*25 more failures", seen(result))
    assert f"ValueError: {MARKUP}" in seen(result.failures)
    assert len(repr(result.failures)) <= REPR_CHARS_MAX


def test_stored_text_stays_text_and_large_things_stay_short():
    schema = {MARKUP: Channel(), "chat": Channel(Messages, reducer=append), "big": Channel()}
    said = [Message("user", LONG)] * 30
    said.append(Message("assistant", MARKUP, [ToolCall(MARKUP, {MARKUP: LONG}, "c")]))
    nodes = {
        MARKUP: lambda state: {MARKUP: MARKUP, "chat": said, "big": list(range(10**4))},
        "ask": lambda state, ctx: ctx.interrupt([MARKUP, LONG]),
    }
    with Engine(graph := chain(schema, **nodes), ":memory:") as engine:
        events = list(engine.stream(thread=MARKUP))
        log = engine.log
        result, state = engine.resume(MARKUP), log.state(MARKUP)
        views = [graph, debug.draw(log, MARKUP), result, state, said[-1], log.history(MARKUP)]
        views += [log.threads(), log.inbox(), log.events(MARKUP)]
        assert [view for view in views if MARKUP not in seen(view)] == []
        assert "11 earlier messages" in seen(state)
        things = [*views, *events, *views[-1], *result.interrupts, InvalidArgument(LONG)]
        assert max(len(repr(thing)) for thing in things) < REPR_CHARS_MAX + 50
        assert "next_nodes=['ask']" in repr(result)


def test_a_short_repr_is_the_usual_one():
    message = Message("assistant", "Hi", [ToolCall("f", {"a": [1, (2,), set()]})])
    assert repr(message) == msgspec.Struct.__repr__(message)


def test_every_public_record_has_a_bounded_repr():
    packages = map(import_module, ["eventgraph", *(f"eventgraph.{name}" for name in PACKAGES)])
    records = {
        kind
        for package in packages
        for kind in (getattr(package, name) for name in package.__all__)
        if isinstance(kind, type)
        and (dataclasses.is_dataclass(kind) or issubclass(kind, msgspec.Struct))
    }
    unbounded = {kind.__name__ for kind in records if kind.__repr__ is not bounded_repr}
    assert unbounded <= {"Budget", "Limits", "Media", "Retry", "Usage"}, "give it @bounded"


def test_any_graph_can_be_shown():
    looping = chain(a=len, b=len, inner=chain(deep=len))
    looping.add_conditional_edges("b", str, {"again": "b", "back": "a", "stop": END})
    assert all(word in seen(looping) for word in ("again", "back", "END", "inside inner", "deep"))
    assert "part of 500 nodes" in seen(chain(**{f"n{n}": len for n in range(500)}))
    assert "cannot be drawn yet" in seen(graph_of(a=len))
    assert "deep" in debug.to_mermaid(looping)


def test_pandas_takes_a_workflows_history():
    @step
    def double(n: int) -> int:
        return 2 * n

    @workflow
    def flow(n: int) -> int:
        return double(n)

    with Engine(flow, ":memory:") as engine:
        engine.run({"n": 2}, thread="t")
        frame = pandas.DataFrame(engine.log.history("t")).set_index("name")
        assert (frame.loc["double", "kwargs"], frame.loc["double", "result"]) == ({"n": 2}, 4)
        assert list(pandas.DataFrame(engine.log.threads())["thread"]) == ["t"]
        assert "double" in seen(debug.draw(engine.log, "t"))
