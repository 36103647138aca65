"""A server that was set up badly gives an error, and never nonsense that looks like an answer."""

import pytest

from eventgraph import NodeFailed, Usage
from eventgraph.agents import create_react_graph
from eventgraph.models import (
    Media,
    Message,
    OpenAIProvider,
    Request,
    ServerMisconfigured,
    ToolCall,
    ToolSpec,
    model_calls,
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
    [
        (LONG, 6000),
        (" " * 99_999 + "x", 300),
        ("-" * 99_999, 1500),
        ("हिन्दी सरकारी विद्यालय " * 1000, 3000),
        ("don't " * 2000, 2000),
    ],
    ids=["words", "blanks", "a rule", "Hindi", "contractions"],
)
def test_a_prompt_with_few_tokens_for_its_size_is_whole(server, connect, text, counted):
    server.otherwise = Says("Fine.", tokens=(counted, 1))
    assert connect().complete(Request([Message("user", text)])).stop_reason == "end"


@pytest.mark.parametrize(
    "long",
    [
        Message("user", "Read this.", media=[Media("text/plain", LONG.encode())]),
        Message("assistant", "", [ToolCall("look", {"text": LONG}, "a")]),
        Message("user", "1 2 3 " * 2500),
    ],
    ids=["a document", "a call", "numbers"],
)
def test_a_cut_is_found_wherever_the_bulk_is(server, connect, long):
    server.otherwise = Says("Fine.", tokens=(4096, 1))
    with pytest.raises(ServerMisconfigured, match="OLLAMA_CONTEXT_LENGTH"):
        connect().complete(Request([long, Message("user", "Well?")]))


def counted_as(usage, **fields):
    events = [chunk("stop", content="Fine."), {"usage": {"completion_tokens": 1, **usage}}]
    return stream([{**event, **fields} for event in events])


def test_a_low_count_is_a_cut_from_ollama_and_a_placeholder_from_others(server, caplog):
    provider = OpenAIProvider(base_url=server.url, model="m")
    request = Request([Message("user", LONG), Message("user", "Well?")])
    server.script.append(counted_as({"prompt_tokens": 12}))
    assert provider.complete(request).message.content == "Fine."
    assert "OLLAMA_CONTEXT_LENGTH" in caplog.text
    server.script.append(counted_as({"prompt_tokens": 12}, system_fingerprint="fp_ollama"))
    with pytest.raises(ServerMisconfigured, match="OLLAMA_CONTEXT_LENGTH"):
        provider.complete(request)


def test_a_count_that_leaves_out_the_cache_is_no_cut(server):
    usage = {"prompt_tokens": 300, "prompt_tokens_details": {"cached_tokens": 8000}}
    server.otherwise = counted_as(usage)
    provider = OpenAIProvider(base_url=server.url, model="m")
    assert provider.complete(Request([Message("user", LONG)])).usage.input_tokens == 8300


def test_a_cut_prompt_fails_the_run_until_the_server_is_put_right(server, connect, any_engine):
    server.script.append(Says("Let me see.", [ToolCall("look", {}, "a")], tokens=(2048, 1)))
    engine = any_engine(create_react_graph(connect(), [look]))
    with pytest.raises(NodeFailed, match="OLLAMA_CONTEXT_LENGTH"):
        engine.run({"messages": LONG}, thread="t")
    server.script.append(Says("Now I see.", tokens=(9000, 1)))
    result = engine.recover("t")
    assert [message.content for message in result.values["messages"]] == [LONG, "Now I see."]
    assert result.usage.total_tokens == 2049 + 9001
    assert server.requests[0].body == server.requests[1].body


@pytest.mark.parametrize(
    "text",
    [
        'Sure. <tool_call>{"name": "look", "arguments": {}}</tool_call>',
        "<function=look></function>",
        "[TOOL_CALLS]look[ARGS]{}",
        '{"name": "look", "parameters": {}}',
        '```json\n{"name": "look", "arguments": {}}\n```',
        '<tool_call>\n{"name": "no_such_tool", "arguments": {}}\n</tool_call>\nI will wait.',
        "I will check <tool_call>look\n<arg_key>page</arg_key></tool_call>",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.look:0",
        'commentary to=functions.look json{"page": 1}',
        "[look(page=1)]",
    ],
)
def test_a_call_in_the_text_fails_an_agent_and_stays_in_the_log(server, connect, open_engine, text):
    server.otherwise = Says(text)
    engine = open_engine(create_react_graph(connect(), [look]))
    with pytest.raises(NodeFailed, match="--tool-call-parser"):
        engine.run({"messages": "Hi"}, thread="t")
    (call,) = model_calls(engine.log, "t")
    assert (call.reply, call.partial.content, len(server.requests)) == (None, text, 1)


@pytest.mark.parametrize(
    "text",
    [
        'Qwen writes `<tool_call>{"name": "look"}`.',
        "A <tool_call> tag opens a call.",
        '{"name": "look"}',
        "It ends with </think>, or `</think>`.",
        "```\n</think>\n```",
        "<tool_call> is a tag. You can look it up.",
        'Qwen writes <tool_call>{"name": "look"}</tool_call> to call me.',
        '{"report": "It said: <function=look></function>"}',
        "The tag (</think>) ends it, as in `Hm.</think>42`.",
        "The last tag is </think>\n\nThat is all.",
        '{"raw": "Hm.</think>42"}',
        '<notes><thought id="1">Buy milk.</thought></notes>',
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


def streamed(provider):
    deltas = []
    provider.complete(LOOKING, deltas.append)
    return "".join(each.reasoning for each in deltas), "".join(each.text for each in deltas)


def test_thinking_in_tags_streams_as_reasoning(server, connect):
    server.otherwise = Says("<think>Let me see.</think> It is 42.")
    assert streamed(connect()) == ("Let me see.", "It is 42.")


def test_thinking_with_only_its_end_marked_streams_as_reasoning_once_seen(server, connect):
    provider = connect()
    server.script += [*[Says("Let me see.</think> It is 42.")] * 2, Says("No idea."), Says("None.")]
    streamed(provider)
    assert streamed(provider) == ("Let me see.", "It is 42.")
    assert streamed(provider)[1] == "No idea."
    assert streamed(provider) == ("", "None.")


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
