"""Two capabilities at a time, where each knows nothing of the other."""

from itertools import repeat

import pytest

import eventgraph
from eventgraph import Engine, Log, Worker, debug, memory, receive, workflow
from eventgraph.agents import TypedAgent, create_react_graph, tool, workspace_tools
from eventgraph.models import ScriptedProvider, ToolCall
from tests.engines import chain
from tests.together.lives import assert_replays

ADA = {"eventgraph.user": "ada"}


@workflow(name="greet")
def greet(greeting: str, mark: str = "!") -> str:
    return f"{greeting} {receive('names')}{mark}"


def test_a_schedules_turns_take_their_mail_in_order(location, clock):
    with Engine(greet, location, durability="normal") as engine:
        engine.log.schedule("s", "greet", every=60, input={"greeting": "Hi"}, thread="t")
        for _ in range(2):
            clock.move(60)
            Worker(engine).run(drain=True)
        for name in "Ada", "Bob":
            engine.log.send("t", name, "names")
        Worker(engine).run(drain=True)
        ends = [engine.state("t", at=run.checkpoint_id) for run in engine.log.runs("t")]
        assert [end.values["result"] for end in ends] == ["Hi Ada!", "Hi Bob!"]
        assert_replays(greet, engine.log, "t")


def test_eval_lives_each_turn_of_a_workflow_with_its_mail():
    with Engine(greet, ":memory:") as engine:
        engine.run({"greeting": "Hi", "mark": "?"}, thread="t")
        engine.submit({"greeting": "Bye"}, thread="t", if_busy="enqueue")
        for name in "Ada", "Bob":
            engine.log.send("t", name, "names")
        Worker(engine).run(drain=True)
        [trial] = debug.evaluate(greet, engine.log, "t").trials
    assert (trial.new.status, trial.new.values["result"]) == ("completed", "Bye Bob!")


def test_eval_has_the_files_that_a_person_or_a_rewind_left(db, tmp_path):
    def reply(request):
        if (last := request.messages[-1]).role == "tool":
            return last.content
        if last.content == "list":
            return ToolCall("list_files", {}, id="c")
        return ToolCall("write_file", {"path": last.content, "content": ""}, id="c")

    (folder := tmp_path / "project").mkdir()
    agent = create_react_graph(ScriptedProvider(repeat(reply)), workspace_tools())
    with Engine(agent, db, durability="normal") as engine:
        first = engine.run({"messages": "kept"}, thread="t", workspace=folder)
        engine.run({"messages": "undone"}, thread="t")
        debug.rewind(engine.log, "t", first.checkpoint_id)
        (folder / "mine").touch()
        engine.run({"messages": "list"}, thread="t")
        [trial] = debug.evaluate(agent, engine.log, "t").trials
    assert trial.new.answer.split() == ["kept", "mine"]


@tool(repeatable=True)
def note() -> str:
    """Take a note."""
    memory.put(("notes",), eventgraph.current_context().thread, "Private.")
    return "Noted."


def noting(request):
    return "Done." if request.messages[-1].role == "tool" else ToolCall("note", {}, id="c")


@pytest.mark.parametrize("named", [{}, {"thread": "scribe-1"}], ids=["child", "named"])
def test_an_agent_that_runs_for_a_user_has_only_that_users_memory(named):
    scribe = TypedAgent("scribe", "Takes notes.", tools=[note])
    with Log(":memory:") as log, scribe.bind(ScriptedProvider(repeat(noting)), log) as bound:
        graph = chain(ask=lambda _, ctx: {"x": bound.run("Go.", context=ctx, **named).child.thread})
        with Engine(graph, log) as engine:
            child = engine.run(thread="t", metadata=ADA).values["x"]
        with Engine(bound.graph, log) as engine:
            engine.resume(engine.fork(child, at=0, to="fork").thread)
        assert log.memory.namespaces() == [("~ada", "notes")]
        assert {item.key for item in log.memory.search(("~ada",))} == {child, "fork"}
