"""A server that was set up badly gives an error, and never nonsense that looks like an answer."""

import pytest

from eventgraph import NodeFailed, Usage
from eventgraph.agents import create_react_graph
from eventgraph.models import (
    Message,
    OpenAIProvider,
    Request,
    ServerMisconfigured,
    ToolCall,
    ToolSpec,
)
from tests.models.servers import Says, stream
from tests.models.wire import chunk

LONG = "Some plain words. " * 2000
LOOKING = Request([Message("user", "Hi")], [ToolSpec("look", "", {})])


def look() -> str:
    raise AssertionError("It must not run.")


@pytest.mark.parametrize("text", [LONG, "很长的问题" * 5000], ids=["words", "Chinese"])
def test_a_cut_prompt_names_the_setting(server, connect, text):
    server.otherwise = Says("Fine.", tokens=(4096, 1))
    with pytest.raises(ServerMisconfigured, match="OLLAMA_CONTEXT_LENGTH"):
        connect().complete(Request([Message("user", text)]))


@pytest.mark.parametrize(
    ("text", "counted"),
    [(LONG, 6000), (" " * 99_999 + "x", 300), ("-" * 99_999, 1500)],
    ids=range(3),
)
def test_a_prompt_with_few_tokens_for_its_size_is_whole(server, connect, text, counted):
    server.otherwise = Says("Fine.", tokens=(counted, 1))
    assert connect().complete(Request([Message("user", text)])).stop_reason == "end"


def test_an_agent_takes_nothing_from_a_cut_prompt(server, connect, open_engine, caplog):
    server.script += [
        Says("Fine.", tokens=(2048, 1)),
        Says(calls=[ToolCall("look", {}, "a")], tokens=(2048, 1)),
    ]
    engine = open_engine(create_react_graph(connect(), [look]))
    result = engine.run({"messages": LONG}, thread="t")
    assert (result.output["final_response"], result.usage.total_tokens) == (None, 2049)
    assert "OLLAMA_CONTEXT_LENGTH" in caplog.text
    assert "OLLAMA_CONTEXT_LENGTH" in str(engine.log.events("t"))
    with pytest.raises(NodeFailed, match="OLLAMA_CONTEXT_LENGTH"):
        engine.run({"messages": "Well?"}, thread="t")
    server.script.append(Says("Now I see.", tokens=(9000, 1)))
    assert engine.recover("t").output["final_response"] == "Now I see."


@pytest.mark.parametrize(
    "text",
    [
        'Sure. <tool_call>{"name": "look", "arguments": {}}</tool_call>',
        "<function=look></function>",
        "[TOOL_CALLS]look[ARGS]{}",
        '{"name": "look", "parameters": {}}',
    ],
)
def test_a_call_in_the_text_fails_an_agent_at_the_second_try(server, connect, open_engine, text):
    server.otherwise = Says(text)
    with pytest.raises(NodeFailed, match="--tool-call-parser"):
        open_engine(create_react_graph(connect(), [look])).run({"messages": "Hi"})
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    "text",
    [
        'Qwen writes `<tool_call>{"name": "look"}`.',
        "A <tool_call> tag opens a call.",
        '{"name": "look"}',
        "It ends with </think>, or `</think>`.",
        "```\n</think>\n```",
    ],
)
def test_an_answer_may_be_about_markup(server, connect, text):
    server.otherwise = Says(text)
    assert connect().complete(LOOKING).message == Message("assistant", text)


@pytest.mark.parametrize(
    "text", ["Hm.</think>\n\n42", "<think>Hm.</think>42", "[THINK]Hm.[/THINK]42"]
)
def test_thinking_is_no_part_of_the_answer(server, connect, text):
    server.otherwise = Says(text)
    message = connect().complete(LOOKING, [].append).message
    assert (message.reasoning, message.content) == ("Hm.", "42")


def test_an_answer_to_a_schema_that_came_as_reasoning(server):
    server.otherwise = stream([chunk("stop", reasoning_content='{"a": 1}')])
    provider = OpenAIProvider(base_url=server.url, model="m", structured_output=True)
    request = Request(LOOKING.messages, schema={"type": "object"})
    assert provider.complete(request).message == Message("assistant", '{"a": 1}')


def test_hidden_reasoning_is_counted(server):
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 115}
    server.otherwise = stream([chunk("stop", content="A"), {"usage": usage}])
    reply = OpenAIProvider(base_url=server.url, model="m").complete(LOOKING)
    assert reply.usage == Usage(10, 105, None, 100)
