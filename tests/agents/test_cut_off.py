"""The start of a reply never passes for a whole report, plan or answer."""

import asyncio

import pytest

from eventgraph import NodeFailed
from eventgraph.agents import (
    OutputInvalid,
    TypedAgent,
    create_plan_execute_graph,
    create_react_graph,
)
from eventgraph.models import (
    AnthropicProvider,
    Message,
    OpenAIProvider,
    Reply,
    ScriptedProvider,
    ToolCall,
    compact_history,
)
from tests.agents.scripts import GO, results
from tests.models.servers import ModelServer, stream, whole

START = "Drop all of them but"


@pytest.fixture(params=["length", "refusal"])
def cut(request):
    return lambda text=START: Reply(Message("assistant", text), request.param)


def planning(*script):
    return create_plan_execute_graph(ScriptedProvider(script), [], "Plan.", "Work.", "Answer.")


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("output", "text"), [(str, START), (int, "12"), (list[int], "Not [1, 2], but [1, 2, 3")]
)
def test_report_is_refused_though_it_fits_its_type(cut, db, output, text, is_async):
    agent = TypedAgent("dba", "Advises.", output=output)
    with agent.bind(ScriptedProvider([cut(text)] * 2), db) as bound:
        outcome = asyncio.run(bound.arun("Go.")) if is_async else bound.run("Go.")
    assert isinstance(outcome.reason, OutputInvalid)
    assert (outcome.reason.text, "cut off" in str(outcome.reason)) == (text, True)


def test_shorter_answer_replaces_the_one_that_was_cut_off(cut, location):
    provider = ScriptedProvider([cut(), "Drop none."])
    with TypedAgent("dba", "Advises.").bind(provider, location) as bound:
        assert bound.run("Go.").report == "Drop none."
    assert "cut off" in provider.requests[1].messages[-1].content


def test_correction_that_calls_a_tool_is_no_empty_report(cut, db):
    with TypedAgent("dba", "Advises.").bind(ScriptedProvider([cut(), ToolCall("f")]), db) as bound:
        assert isinstance(bound.run("Go.").reason, OutputInvalid)


def test_parent_is_not_given_the_start_of_a_report(cut, open_engine):
    task = ToolCall("task", {"subagent_type": "dba", "description": "Advise."})
    provider = ScriptedProvider([task, cut(), cut(), "No advice."])
    engine = open_engine(create_react_graph(provider, subagents=[TypedAgent("dba", "Advises.")]))
    (told,) = results(engine.run(GO).values["messages"])
    assert (told.is_error, "cut off" in told.content, START in told.content) == (True, True, False)


def test_react_keeps_the_text_and_gives_no_final_response(cut, open_engine):
    result = open_engine(create_react_graph(ScriptedProvider([cut()]))).run(GO)
    assert result.output["final_response"] is None
    assert result.values["messages"][-1] == Message("assistant", START, partial=True)


def test_first_steps_of_a_plan_are_not_carried_out(cut, open_engine):
    engine = open_engine(planning(cut("1. Stop the server\n2. Start"), "[]", "Nothing to do."))
    with pytest.raises(NodeFailed, match="plan was cut off"):
        engine.run(GO, thread="t")
    assert engine.state("t").values["plan"] == []
    assert engine.recover("t", fresh=["model"]).output["final_response"] == "Nothing to do."


def test_step_says_that_it_is_unfinished_and_the_answer_can_be_asked_again(cut, open_engine):
    engine = open_engine(planning('["Look"]', cut(), cut(), "Whole."))
    with pytest.raises(NodeFailed, match="answer was cut off"):
        engine.run(GO, thread="t")
    result = engine.recover("t", fresh=["model"])
    assert result.output["final_response"] == "Whole."
    assert result.values["past_steps"][0]["result"].startswith("The step is unfinished")


def chat_reply(word):
    chunks = [({"content": START}, word), ({}, "stop")]
    return stream({"choices": [{"delta": d, "finish_reason": why}]} for d, why in chunks)


def messages_reply(word):
    return whole({"content": [{"type": "text", "text": START}], "stop_reason": word})


@pytest.mark.parametrize(
    ("kind", "reply", "word"),
    [
        *(
            (OpenAIProvider, chat_reply, word)
            for word in ("length", "model_length", "content_filter", "MAX_TOKENS", "SAFETY")
        ),
        *(
            (AnthropicProvider, messages_reply, word)
            for word in ("max_tokens", "model_context_window_exceeded", "refusal", "pause_turn")
        ),
    ],
)
def test_every_word_for_a_cut_is_understood(kind, reply, word, db):
    with ModelServer(otherwise=lambda _request: reply(word)) as server:
        provider = kind(base_url=server.url, model="m")
        with TypedAgent("dba", "Advises.").bind(provider, db) as bound:
            assert isinstance(bound.run("Go.").reason, OutputInvalid)
        assert not compact_history(["Hi."] * 3, provider, max_tokens=1, recent_keep=1).compacted
        assert len(server.requests) == 3
