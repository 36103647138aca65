"""A chat goes on with any server, whichever one it began with."""

import re

import pytest

from eventgraph import NodeFailed, NodeProgress
from eventgraph.agents import create_react_graph
from eventgraph.models import (
    ErrorResponse,
    Message,
    OpenAIProvider,
    Request,
    Settings,
    Thought,
    ToolCall,
    ToolSpec,
    model_calls,
)
from tests.models import wire
from tests.models.servers import ModelServer, Says, error, stream, whole

HI = Message("user", "Hi")
ID = "functions.f:" + "0" * 40
CHAT = [
    Message("system", "Be brief."),
    Message("assistant", "Welcome."),
    HI,
    Message("assistant", "", partial=True),
    HI,
    Message("assistant", "", [ToolCall("f", {}, ID)], thoughts=[Thought("Hm.", "reasoning")]),
    Message("tool", "3", tool_call_id=ID),
    Message("system", "Be kind."),
    Message("user", "Hi", name="Ada"),
]
REQUEST = Request(CHAT, [ToolSpec("f", "", {})], Settings(max_tokens=9))


def roles(body):
    spoken = (m for m in body["messages"] if m["role"] != "tool" and "tool_calls" not in m)
    return "".join(message["role"][0] for message in spoken)


def calling(body):
    return next(message for message in body["messages"] if "tool_calls" in message)


def ids_match(pattern):
    def takes(body):
        (result,) = (message for message in body["messages"] if message["role"] == "tool")
        id = calling(body)["tool_calls"][0]["id"]
        return result["tool_call_id"] == id and re.fullmatch(pattern, id)

    return takes


RULES = {
    "Unsupported parameter: 'max_tokens'": lambda body: body.get("max_completion_tokens") == 9,
    "Tool call id must have a length of 9": ids_match("[a-zA-Z0-9]{9}"),
    "Invalid 'messages[4].tool_calls[0].id': string too long": ids_match(".{1,40}"),
    "System message must be at the beginning": lambda body: "s" not in roles(body)[1:],
    "System role not supported": lambda body: "s" not in roles(body) and "kind" in str(body),
    "Roles must alternate": lambda body: re.fullmatch("s(ua)*u", roles(body)),
    "Property 'reasoning' is unsupported": lambda body: "reasoning" not in calling(body),
    "reasoning_content is missing": lambda body: calling(body).get("reasoning_content"),
    "Call is missing a thought_signature": lambda body: "thought_signature" in str(calling(body)),
    "extra_forbidden: ['messages', 7, 'user', 'name']": lambda body: "Ada" not in str(body),
    "Unknown field stream_options": lambda body: "stream_options" not in body,
}


@pytest.mark.parametrize("refusal", RULES)
def test_a_refusal_is_mended_and_remembered(server, complete, refusal):
    server.otherwise = lambda asked: (
        Says("Ok") if RULES[refusal](asked.json) else error(400, refusal)
    )
    provider = OpenAIProvider(base_url=server.url, model="m", retries=0)
    assert complete(provider, REQUEST, [].append).message.content == "Ok"
    assert len(server.requests) > 1
    server.requests.clear()
    complete(provider, REQUEST, [].append)
    assert len(server.requests) == 1


def test_a_refusal_that_nothing_mends_is_raised_and_teaches_nothing(server, connect):
    server.otherwise = error(400, " ".join(RULES))
    provider = connect()
    for _ in range(2):
        with pytest.raises(ErrorResponse) as caught:
            provider.complete(REQUEST)
    assert 1 < caught.value.attempts < 15
    assert server.requests[0].body == server.requests[caught.value.attempts].body


def test_blank_messages_are_not_sent(write):
    body = write(Request([HI, Message("assistant", " "), Message("user", "")]))
    assert "assistant" not in str(body)
    assert "(empty)" in str(body)


def test_a_model_known_to_drop_late_system_messages_gets_one(server):
    server.otherwise = Says("Ok")
    OpenAIProvider(base_url=server.url, model="gpt-oss:20b").complete(REQUEST)
    assert server.requests[0].json["messages"][0]["content"] == "Be brief.\n\nBe kind."


FUNCTION = {"id": "a", "function": {"name": "f", "arguments": "{}"}}
THINKING_PART = {"type": "thinking", "thinking": [{"type": "text", "text": "SECRET"}]}
SEALED = {"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "SECRET"}
SIGNED = {"type": "thinking", "thinking": "", "signature": "SECRET"}
REASONED = {
    "completions": [
        stream([wire.chunk("stop", **piece)])
        for piece in [
            {"content": "A", "reasoning_content": "SECRET"},
            {
                "content": "A",
                "reasoning_details": [{"type": "reasoning.encrypted", "data": "SECRET"}],
            },
            {"content": [THINKING_PART, {"type": "text", "text": "A"}]},
            {"tool_calls": [{**FUNCTION, "extra_content": {"signature": "SECRET"}}]},
        ]
    ],
    "responses": [whole(wire.response([SEALED, wire.said("A")]))],
    "messages": [whole({"content": [SIGNED, {"type": "text", "text": "A"}]})],
}


def test_reasoning_goes_back_only_to_its_maker(server, connect, read, write):
    write(Request([HI]))
    for response in REASONED[server.requests[0].api]:
        request = Request([HI, read(response).message])
        assert "SECRET" in str(write(request))
        with ModelServer(Says("Ok")) as other:
            connect(base_url=other.url).complete(request)
        assert "SECRET" not in other.requests[0].body.decode()


class TestChatCompletions:
    @pytest.fixture
    def provider_type(self):
        return OpenAIProvider

    def test_streamed_reasoning_details_are_joined(self, read, write):
        def piece(**fields):
            return wire.chunk(reasoning_details=[{"type": "reasoning.text", "index": 0, **fields}])

        pieces = [piece(text="H"), piece(text="m"), piece(signature="s")]
        message = read(stream([*pieces, wire.chunk("stop", content="A")])).message
        detail = {"type": "reasoning.text", "index": 0, "text": "Hm", "signature": "s"}
        assert message.reasoning == "Hm"
        assert write(Request([message]))["messages"] == [
            {"role": "assistant", "content": "A", "reasoning_details": [detail]}
        ]

    def test_a_gateways_error_names_its_cause(self, read):
        with pytest.raises(ErrorResponse, match="upstream: THE CAUSE"):
            read(whole({"error": {"message": "upstream", "metadata": {"raw": "THE CAUSE"}}}, 400))

    def test_a_malformed_call_gives_the_model_more_tries(self, server, connect, open_engine):
        def stock() -> int:
            return 3

        said = {"message": "Failed", "code": "tool_use_failed", "failed_generation": "<stock{"}
        server.otherwise = whole({"error": said}, 400)
        server.script += [server.otherwise, Says("Three.")]
        engine = open_engine(create_react_graph(connect(), [stock]))
        assert engine.run({"messages": "Hi"}, token_budget=99).output["final_response"] == "Three."
        assert "<stock{" in server.requests[1].json["messages"][-1]["content"]
        with pytest.raises(NodeFailed, match="400: Failed"):
            engine.run({"messages": "Hi"}, thread="stubborn")
        assert len([*model_calls(engine.log, "stubborn")]) == 4

    @pytest.mark.parametrize(
        "report",
        [
            error(500, "XML syntax error on line 7: element <parameter> closed by </function>"),
            stream([{"error": {"code": 500, "message": "Failed to parse input at pos 6: <f"}}]),
            stream([wire.chunk("function_call_filter: MALFORMED_FUNCTION_CALL"), "[DONE]"]),
        ],
        ids=["Ollama", "llama.cpp", "Gemini"],
    )
    def test_each_servers_report_of_a_malformed_call_goes_to_the_model(
        self, server, connect, report
    ):
        server.otherwise = report
        (call,) = connect().complete(REQUEST).message.tool_calls
        assert "Make it again" in call.error
        assert len(server.requests) == 1

    @pytest.mark.parametrize("reason", ["PROHIBITED_CONTENT", "content_filter: RECITATION"])
    def test_a_reply_that_gemini_filtered_is_a_refusal(self, read, reason):
        assert read(stream([wire.chunk(reason, content="Ha")])).stop_reason == "refusal"


@pytest.mark.parametrize("code", ["invalid_image", "image_too_large", "bio_policy"])
def test_a_request_that_fails_within_its_stream_is_not_sent_again(server, connect, code):
    failed = {"type": "response.failed", "response": {"error": {"code": code, "message": "No."}}}
    server.otherwise = stream([failed])
    with pytest.raises(ErrorResponse) as caught:
        connect().complete(Request([HI]))
    assert (caught.value.status, len(server.requests)) == (400, 1)


def test_a_refused_temperature_is_not_dropped_unasked(server, connect):
    server.otherwise = error(400, "`temperature` is deprecated for this model.")
    with pytest.raises(ErrorResponse, match="Leave temperature and top_p out"):
        connect(settings=Settings(temperature=0)).complete(Request([HI]))
    assert len(server.requests) == 1


CHOOSY = ToolSpec(
    "f",
    "",
    {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "additionalProperties": False,
        "properties": {"mode": {"oneOf": [{"const": "fast"}]}, "any": True, "never": False},
    },
)
AS_OLLAMA_READS = {"mode": {"anyOf": [{"enum": ["fast"]}]}, "any": {}}


def test_a_tools_choices_are_in_the_keywords_that_ollama_keeps(write):
    assert str(AS_OLLAMA_READS) in str(write(Request([HI], [CHOOSY])))


def test_keywords_that_gemini_refuses_move_into_the_description(server):
    refusal = "Unknown name \"$schema\" at 'tools[0].function_declarations[0].parameters'"
    server.script += [error(400, refusal), Says("Ok")]
    OpenAIProvider(base_url=server.url, model="m").complete(Request([HI], [CHOOSY]))
    assert server.requests[1].json["tools"][0]["function"]["parameters"] == {
        "type": "object",
        "properties": AS_OLLAMA_READS,
        "description": 'Must also satisfy: {"additionalProperties": false}',
    }


def test_whoever_streams_a_run_is_told_of_a_retry(server, connect, open_engine):
    server.script += [error(503), Says("Ok")]
    events = open_engine(create_react_graph(connect())).stream({"messages": "Hi"})
    told, text = (event.value for event in events if isinstance(event, NodeProgress))
    assert (told["retry"]["status"], text) == (503, "Ok")
