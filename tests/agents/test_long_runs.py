"""Huge results, compaction beside other tasks, and a model that goes round in a circle."""

import re
from itertools import count, repeat

import pytest

from eventgraph import Channel, Replace
from eventgraph.agents import TypedAgent, create_plan_execute_graph, create_react_graph, tool
from eventgraph.debug import replay
from eventgraph.models import Message, Messages, ScriptedProvider, ToolCall, compact_history
from tests.agents.scripts import GO, contents, results
from tests.engines import parallel

HUGE = "".join(f"line {n}\n" for n in range(4000))
CUT = re.compile(r'\n\[Cut at .* id="(.*)" and offset=(\d+)\.\]')


@pytest.mark.parametrize("compact_at", [None, 4000])
def test_a_model_can_read_all_of_a_huge_result(open_engine, compact_at):
    pages = []

    def read_on(request):
        last = request.messages[-1]
        if not request.tools:
            return "A summary."
        if last.role == "user":
            return ToolCall("build")
        pages.append(CUT.split(last.content)[0])
        if cut := CUT.search(last.content):
            return ToolCall(request.tools[-1].name, {"id": cut[1], "offset": int(cut[2])})
        return "Read."

    provider = ScriptedProvider(repeat(read_on))
    graph = create_react_graph(provider, [tool(lambda: HUGE, name="build")], compact_at=compact_at)
    engine = open_engine(graph)
    messages = engine.run(GO, thread="t").values["messages"]
    assert "".join(pages) == HUGE
    assert max(len(m.content) for request in provider.requests for m in request.messages) <= 30_000
    assert (HUGE in contents(messages)) == (compact_at is None)
    assert replay(graph, engine.log, "t").ok


def test_a_result_is_cut_in_every_later_turn_and_after_an_edit_of_the_past(open_engine):
    provider = ScriptedProvider(repeat("Noted."))
    engine = open_engine(create_react_graph(provider, []))

    def history(result):
        asking = Message("assistant", tool_calls=[ToolCall("build", id="1")])
        return [Message("user", "Go."), asking, Message("tool", result, tool_call_id="1")]

    edit = Replace(history(HUGE) + [("user", "More.")] * 5)
    for said in history("Short."), "Go on.", edit, "Go on.":
        engine.run({"messages": said}, thread="t")
    is_cut = [bool(CUT.search(request.messages[2].content)) for request in provider.requests]
    assert is_cut == [False, False, True, True]
    assert [bool(request.tools) for request in provider.requests] == is_cut


def test_a_history_too_long_for_one_request_is_summarised_in_pieces():
    provider = ScriptedProvider(["First.", "Both."])
    done = compact_history([HUGE, "Hi."], provider, max_tokens=100, recent_keep=1)
    assert (done.summary, "First." in provider.requests[1].messages[1].content) == ("Both.", True)


def test_compaction_erases_nothing_of_a_parallel_task_and_is_paid_for_once(open_engine):
    chat = [f"Message {n}. " + "word " * 200 for n in range(4)] + ["Short."] * 6
    models = {name: ScriptedProvider(["A summary.", name, name]) for name in ("legal", "sales")}
    agents = {name: create_react_graph(model, compact_at=500) for name, model in models.items()}
    graph = parallel({"messages": Channel(Messages)}, **agents)
    engine = open_engine(graph)
    engine.run({"messages": chat}, thread="t")
    said = contents(engine.run(GO, thread="t").values["messages"])
    assert said == [*chat, "legal", "sales", "Go.", "legal", "sales"]
    assert contents(models["sales"].requests[-1].messages)[1:] == said[4:-2]
    assert replay(graph, engine.log, "t").ok


@pytest.mark.parametrize("compact_at", [None, 50])
def test_a_model_that_repeats_itself_is_told_and_then_stopped(open_engine, compact_at):
    made = []

    def look():
        made.append(1)
        return "Nothing."

    provider = ScriptedProvider(repeat(lambda r: ToolCall("look") if r.tools else "A summary."))
    graph = create_react_graph(provider, [look], compact_at=compact_at)
    engine = open_engine(graph)
    stopped = engine.run(GO, thread="t")
    assert "repeated the same call of look 8 times" in stopped.interrupt_value
    assert "repeated this call 8 times" in stopped.values["messages"][-1].content
    assert (engine.resume("t", "go on").interrupted, len(made)) == (True, 16)
    assert replay(graph, engine.log, "t").ok


def test_polling_for_a_result_that_changes_is_no_repetition(open_engine):
    provider, ticks = ScriptedProvider([*repeat(ToolCall("poll"), 9), "Ok."]), count()
    engine = open_engine(create_react_graph(provider, [tool(lambda: next(ticks), name="poll")]))
    assert contents(results(engine.run(GO).values["messages"])) == list("012345678")


def peek():
    return "Nothing."


def test_a_subagent_that_repeats_itself_is_stopped_and_its_parent_told_why(open_engine):
    child = ScriptedProvider(repeat(ToolCall("peek")))
    scout = TypedAgent("scout", "Looks.", tools=[peek], model=child)
    task = ToolCall("task", {"subagent_type": "scout", "description": "Look."})
    parent = ScriptedProvider([task, "Ok."])
    graph = create_react_graph(parent, subagents=[scout])
    engine = open_engine(graph)
    (result,) = results(engine.run(GO, thread="t").values["messages"])
    assert "repeated the same call of peek 8 times" in result.content
    assert (result.is_error, len(child.requests)) == (True, 9)
    assert replay(graph, engine.log, "t").ok


def test_a_plans_step_that_repeats_itself_ends_with_that_reason(open_engine):
    provider = ScriptedProvider(['["Look"]', *repeat(ToolCall("peek"), 8), "Ok."])
    prompts = {f"{node}_prompt": "Work." for node in ("planner", "executor", "responder")}
    graph = create_plan_execute_graph(provider, [peek], max_step_iterations=30, **prompts)
    (step,) = open_engine(graph).run(GO).values["past_steps"]
    assert "unfinished: it has repeated the same call of peek 8 times" in step["result"]
