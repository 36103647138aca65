from typing import TypedDict

import pytest

from eventgraph import START, Engine, Graph, NodeFailed
from eventgraph.core.events import Usage
from eventgraph.debug import replay, what_if
from eventgraph.models import (
    AnthropicProvider,
    BrokenReply,
    ErrorResponse,
    Message,
    Messages,
    Request,
    Settings,
    Thought,
    ToolCall,
    ToolSpec,
    call_model,
)
from tests.models.servers import Says, error, stream, whole
from tests.models.wire import anthropic_events, block_events

HI = Message("user", "Hi")
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}


@pytest.fixture
def provider_type():
    return AnthropicProvider


class Chat(TypedDict):
    messages: Messages


def text(text):
    return {"type": "text", "text": text}


def use(id, **arguments):
    return {"type": "tool_use", "id": id, "name": "f", "input": arguments}


def test_request_has_the_documented_form(write, server):
    calls = [ToolCall("f", {"n": 1}, "a"), ToolCall("f", {}, "b")]
    messages = [
        Message("system", "Be brief."),
        HI,
        Message("assistant", " ", partial=True),
        Message("user", "Well?"),
        Message("system", "Be kind."),
        Message("assistant", "", calls, thoughts=[Thought("Unsigned.", "reasoning")]),
        Message("tool", "1", tool_call_id="a"),
        Message("user", "Hurry."),
        Message("tool", "No.", tool_call_id="b", is_error=True),
    ]
    tools = [ToolSpec("f", "Do.", {"type": "object"})]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": "1"},
        {"type": "tool_result", "tool_use_id": "b", "content": "No.", "is_error": True},
    ]
    assert write(Request(messages, tools, Settings(stop=["."], tool_choice="required"))) == {
        "model": "m",
        "system": "Be brief.\n\nBe kind.",
        "messages": [
            {"role": "user", "content": [text("Hi"), text("Well?")]},
            {"role": "assistant", "content": [use("a", n=1), use("b")]},
            {"role": "user", "content": [*results, text("Hurry.")]},
        ],
        "max_tokens": 32_000,
        "stop_sequences": ["."],
        "tools": [{"name": "f", "description": "Do.", "input_schema": {"type": "object"}}],
        "tool_choice": {"type": "any"},
    }
    assert server.requests[0].headers["anthropic-version"] == "2023-06-01"


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/"])
def test_base_url_may_hold_the_version(write, server, ending):
    write(Request([HI]), base_url=server.url.removesuffix("/v1") + ending)
    assert server.requests[0].path == "/v1/messages"


def test_schema_shares_output_config_with_extra(write):
    settings = Settings(extra={"output_config": {"effort": "low"}})
    sent = write(Request([HI], settings=settings, schema={}), structured_output=True)
    format = {"type": "json_schema", "schema": {}}
    assert sent["output_config"] == {"format": format, "effort": "low"}


@pytest.mark.parametrize("streamed", [False, True])
def test_thinking_is_sent_back_unchanged_and_in_place(read, write, streamed):
    first = {"type": "thinking", "thinking": "Hm.", "signature": "s1"}
    others = [
        {"type": "redacted_thinking", "data": "opaque"},
        text("Looking."),
        use("a", n=1),
        {"type": "thinking", "thinking": "", "signature": "s2"},
        use("b"),
    ]
    in_pieces = (
        {"type": "thinking", "thinking": ""},
        {"type": "thinking_delta", "thinking": "H"},
        {"type": "thinking_delta", "thinking": "m."},
        {"type": "signature_delta", "signature": "s1"},
    )
    if streamed:
        reply = read(stream(block_events([in_pieces, *zip(others)], "tool_use")))
    else:
        reply = read(whole({"content": [first, *others], "stop_reason": "tool_use"}))
    assert reply.message.reasoning == "Hm."
    assert write(Request([HI, reply.message]))["messages"][1]["content"] == [first, *others]


def test_input_tokens_include_the_cache(read):
    usage = {
        "input_tokens": 1,
        "cache_read_input_tokens": 20,
        "cache_creation_input_tokens": 300,
        "output_tokens": 9,
        "output_tokens_details": {"thinking_tokens": 4},
    }
    assert read(whole({"content": [], "usage": usage})).usage == Usage(321, 9, 20, 4, 300)
    assert read(whole({"content": []})).usage == Usage(None, None, None, None)


@pytest.mark.parametrize(
    ("given", "stop_reason"),
    [
        ("stop_sequence", "end"),
        ("max_tokens", "length"),
        ("model_context_window_exceeded", "length"),
        ("refusal", "refusal"),
        ("pause_turn", "other"),
    ],
)
def test_stop_reasons(read, given, stop_reason):
    assert read(stream(block_events([], given))).stop_reason == stop_reason


def test_cut_off_call_is_not_runnable_though_its_input_parses(read):
    reply = read(whole({"content": [use("a")], "stop_reason": "max_tokens"}))
    assert "token limit" in reply.message.tool_calls[0].error


def test_unknown_events_and_blocks_are_passed_over(read):
    events = block_events([[{"type": "novel", "content": [1]}], [text("Hi")]])
    assert read(stream([{"type": "novel"}, *events])).message == Message("assistant", "Hi")


def test_delta_to_a_block_that_never_started_is_an_error(read):
    with pytest.raises(BrokenReply, match="never started"):
        read(stream([{"type": "content_block_delta", "index": 3, "delta": text("Hi")}]))


def test_overload_in_a_stream_is_retried_only_before_the_first_word(read, server):
    events = anthropic_events("One two", [], (1, 1))
    server.script.append(stream([events[0], OVERLOADED]))
    assert read(Says("Fine.")).message.content == "Fine."

    with pytest.raises(ErrorResponse, match="Overloaded") as caught:
        read(stream([*events[:4], OVERLOADED]))
    assert (caught.value.status, caught.value.code) == (529, "overloaded_error")
    assert len(server.requests) == 3


def test_call_ids_from_other_servers_are_made_acceptable(write):
    turn = [
        Message("assistant", "", [ToolCall("f", {}, "functions.f:0")]),
        Message("tool", "ok", tool_call_id="functions.f:0"),
    ]
    _, *turns = write(Request([HI, *turn, *turn]))["messages"]
    blocks = [each["content"][0] for each in turns]
    ids = [block.get("id") or block["tool_use_id"] for block in blocks]
    assert ids == ["functions_f_0"] * 2 + ["functions_f_0_1"] * 2


@pytest.mark.parametrize(
    "reason", ["refusal", "max_tokens", "schema_enforcement_failed", "stop_sequence", "novel"]
)
def test_no_call_runs_unless_the_model_stopped_for_it(read, reason):
    reply = read(whole({"content": [use("a"), use("b")], "stop_reason": reason}))
    assert [bool(call.error) for call in reply.message.tool_calls] == [True, True]


def test_a_reply_to_discard_is_no_answer(read):
    reply = read(whole({"content": [text("{")], "stop_reason": "schema_enforcement_failed"}))
    assert reply.message.partial


SEARCH = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "x"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}


def test_a_paused_turn_is_sent_back_to_go_on(server, connect, complete, write):
    search = {**SEARCH, "input": {}}, {"type": "input_json_delta", "partial_json": '{"query": "x"}'}
    server.script.append(stream(block_events([[text("Searching.")], search], "pause_turn")))
    server.script.append(stream(block_events([[FOUND], [text("Done.")]])))
    settings = Settings(extra={"tools": [{"type": "web_search_20250305", "name": "web_search"}]})
    reply = complete(connect(), Request([HI], [ToolSpec("f", "", {})], settings))
    assert (reply.message.content, reply.message.partial) == ("Done.", False)
    assert reply.usage.total_tokens == 30
    resumed = server.requests[1].json
    assert resumed["messages"][1]["content"] == [text("Searching."), SEARCH]
    assert [tool["name"] for tool in resumed["tools"]] == ["f", "web_search"]
    turn = write(Request([HI, reply.message, HI]))["messages"][1]["content"]
    assert turn == [text("Searching."), SEARCH, FOUND, text("Done.")]


def test_a_turn_that_stays_paused_is_no_answer(server, connect):
    server.otherwise = whole({"content": [SEARCH], "stop_reason": "pause_turn"})
    assert connect().complete(Request([HI])).message.partial
    assert len(server.requests) == 11


@pytest.mark.parametrize("knows_beta", [True, False])
def test_thinking_from_another_prefix_does_not_end_the_chat(server, connect, knows_beta):
    def answer(request):
        is_lenient = b"drop_block" in request.body
        if is_lenient and not knows_beta:
            return error(400, "thinking.block_binding: Extra inputs are not permitted")
        if b"stale" in request.body and not is_lenient:
            return error(400, "Invalid `signature` in `thinking` block")
        return Says("Fine.")

    server.otherwise = answer
    earlier = Message("assistant", "A", thoughts=[Thought("", "thinking", "stale")])
    provider = connect(headers={"anthropic-beta": "mine"})
    assert provider.complete(Request([HI, earlier, HI])).message.content == "Fine."
    last = server.requests[-1]
    betas = "mine,thinking-binding-controls-2026-08-01" if knows_beta else "mine"
    assert (b"stale" in last.body, last.headers["anthropic-beta"]) == (knows_beta, betas)


def test_only_the_default_limit_gives_way_to_a_models_maximum(server, connect):
    too_high = error(400, "max_tokens: over 8192, which is the maximum")
    server.otherwise = lambda asked: too_high if asked.json["max_tokens"] > 8192 else Says("Fine.")
    assert connect().complete(Request([HI])).message.content == "Fine."
    with pytest.raises(ErrorResponse):
        connect(settings=Settings(max_tokens=9000)).complete(Request([HI]))


def test_cache_is_asked_for_only_on_request(write):
    assert "cache_control" not in write(Request([HI]))
    assert write(Request([HI]), cache=True)["cache_control"] == {"type": "ephemeral"}


def test_a_schema_that_cannot_be_closed_is_asked_for_in_words(write):
    schema = {"type": "object", "additionalProperties": {"type": "integer"}}
    sent = write(Request([HI], schema=schema), structured_output=True)
    assert "output_config" not in sent
    assert "additionalProperties" in sent["system"]


def test_a_call_logged_with_the_former_default_limit_is_not_paid_again(server, connect, location):
    def graph_of(provider, fails):
        def ask(state, ctx):
            reply = call_model(ctx, provider, state["messages"])
            assert not fails
            return {"messages": reply.message}

        graph = Graph(Chat)
        graph.add_node("ask", ask)
        graph.add_edge(START, "ask")
        return graph

    server.script.append(Says("Once."))
    former = connect(settings=Settings(max_tokens=4096))
    with Engine(graph_of(former, True), location) as engine, pytest.raises(NodeFailed):
        engine.run({"messages": "Hi"}, thread="t")
    with Engine(graph_of(connect(), False), location) as engine:
        assert engine.recover("t").values["messages"][-1].content == "Once."
        assert replay(graph_of(connect(), False), engine.log, "t").ok
    assert len(server.requests) == 1


def test_a_what_if_reuses_a_reply_logged_with_the_former_default_limit(server, connect, location):
    class Noted(Chat):
        note: str

    def graph_of(provider):
        def ask(state, ctx):
            return {"messages": call_model(ctx, provider, state["messages"]).message}

        graph = Graph(Noted)
        graph.add_node("ask", ask)
        graph.add_edge(START, "ask")
        return graph

    server.script += [Says("Once."), Says("Twice.")]
    with Engine(graph_of(connect(settings=Settings(max_tokens=4096))), location) as engine:
        engine.run({"messages": "Hi"}, thread="t")
    with Engine(graph_of(connect()), location) as engine:
        result = what_if(engine, "t", at=0, values={"note": "Changed."})
    assert (result.values["messages"][-1].content, len(server.requests)) == ("Once.", 1)
