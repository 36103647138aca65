"""An agent killed with SIGKILL, against a server that counts requests."""

from contextlib import contextmanager
from pathlib import Path

import pytest

from eventgraph import Engine, NodeCompleted
from eventgraph.agents import create_react_graph, tool
from eventgraph.models import AnthropicProvider, OpenAIProvider, ScriptedProvider, ToolCall
from tests.agents.scripts import GO, calls, contents, results
from tests.models.servers import ModelServer, Says
from tests.processes import die, run_until_killed

NAMES = ["first", "raises", "last"]
TOLD = ["first", "Error: OSError: half done", "last"]
FORMATS = {"openai": OpenAIProvider, "anthropic": AnthropicProvider}


def build(folder, url, format, point=None, repeatable=False):
    def mark(name: str):
        with (folder / "marks").open("a") as marks:
            print(name, file=marks)
        if name == "raises":
            raise OSError("half done")
        if point == f"inside {name}":
            die()
        return name

    provider = FORMATS[format](base_url=url, model="m", api_key="")
    return create_react_graph(provider, [tool(mark, repeatable=repeatable)])


def die_at(point, folder, url, format):
    @contextmanager
    def intercept(call):
        label = call.key if call.key == "model" else call.arguments["args"][0]["name"]
        if point == f"before {label}":
            die()
        yield

    graph = build(Path(folder), url, format, point)
    with Engine(graph, Path(folder) / "runs.db", max_concurrency=1) as engine:
        for event in engine.stream({"messages": "Go."}, thread="t", interceptors=[intercept]):
            if point == "after reply" and isinstance(event, NodeCompleted):
                die()


@pytest.fixture
def server():
    reply = Says(calls=[ToolCall("mark", {"name": name}, name) for name in NAMES])
    with ModelServer(reply, Says("Done.")) as server:
        yield server


@pytest.fixture
def killed(server, tmp_path, db):
    """Runs the agent until it dies at `point`, and gives an engine on what it left."""

    def run(point, format="openai", **options):
        run_until_killed(die_at, point, tmp_path, server.url, format)
        return Engine(build(tmp_path, server.url, format, **options), db)

    return run


@pytest.fixture
def marks(tmp_path):
    return lambda: (tmp_path / "marks").read_text().split()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("point", ["after reply", "before last"])
@pytest.mark.sampled
def test_recovery_repeats_no_request_and_no_tool(killed, server, marks, point, format):
    with killed(point, format) as engine:
        assert engine.state("t").status == "crashed"
        result = engine.recover("t")
    assert contents(results(result.values["messages"])) == TOLD
    assert (sorted(marks()), len(server.requests)) == (sorted(NAMES), 2)
    assert (result.output["final_response"], result.usage.total_tokens) == ("Done.", 30)


@pytest.mark.parametrize(
    ("answer", "again", "told"),
    [("retry", ["last"], "last"), ({"result": {"id": 7}}, [], '{"id": 7}')],
)
def test_tool_caught_in_flight_is_in_doubt(killed, server, marks, answer, again, told):
    with killed("inside last") as engine:
        (doubt,) = engine.recover("t").interrupts
        assert (doubt.kind, doubt.value["effect"], marks()) == ("effect", "tool:mark", NAMES)
        result = engine.resume("t", answer)
    assert results(result.values["messages"])[-1].content == told
    assert (marks(), len(server.requests)) == (NAMES + again, 2)


def test_repeatable_tool_caught_in_flight_runs_again(killed, server, marks):
    with killed("inside last", repeatable=True) as engine:
        assert engine.recover("t").status == "completed"
    assert (marks(), len(server.requests)) == ([*NAMES, "last"], 2)


def test_run_cut_at_any_position_repeats_nothing_that_was_stored(open_engine):
    paid = []

    def answer(request):
        paid.append("model")
        return "Done." if results(request.messages) else calls(("fail", {}))

    @tool(repeatable=True)
    def fail():
        paid.append("tool:fail")
        raise OSError("half done")

    engine = open_engine(create_react_graph(ScriptedProvider([answer] * 100), [fail]))
    whole = engine.run(GO, thread="t")
    owed, prefix = paid.copy(), whole.checkpoint_id.rstrip("0123456789")
    for entry in engine.log.events("t"):
        if entry.event.type == "effect_completed":
            owed.pop(0)
        if entry.step and (fork := engine.fork("t", at=f"{prefix}{entry.position}")).next_nodes:
            paid.clear()
            assert (engine.recover(fork.thread).values, paid) == (whole.values, owed)
    assert not owed
