import pytest

from eventgraph import InvalidArgument, Usage
from eventgraph.agents import create_react_graph
from eventgraph.models import (
    BrokenReply,
    ErrorResponse,
    Message,
    OpenAIResponsesProvider,
    Request,
    Settings,
    ToolCall,
    ToolSpec,
)
from tests.models.servers import Says, stream, whole
from tests.models.wire import called, item_events, response, said

HI = Message("user", "Hi")
CALL = ToolCall("add", {"a": 1}, "c1")
SUMMARY = [{"type": "summary_text", "text": "Hm."}]
REASONING = {"type": "reasoning", "id": "rs", "summary": SUMMARY, "encrypted_content": "sealed"}
SENT_CALL = {"type": "function_call", "call_id": "c1", "name": "add", "arguments": '{"a": 1}'}


@pytest.fixture
def provider_type():
    return OpenAIResponsesProvider


def spoken(role, content, **fields):
    return {"type": "message", "role": role, "content": content, **fields}


def test_request_has_the_documented_form(write, server):
    failed = Message("tool", "No.", tool_call_id="c1", is_error=True)
    messages = [Message("system", "Be brief."), HI, Message("assistant", "", [CALL]), failed]
    tool = {"name": "add", "description": "Do.", "parameters": {"type": "object", "properties": {}}}
    settings = Settings(max_tokens=99, tool_choice="add")
    request = Request(messages, [ToolSpec(**tool)], settings, schema={"type": "object"})
    schema = {"name": "reply", "schema": {"type": "object"}, "strict": False}
    assert write(request, structured_output=True) == {
        "model": "m",
        "input": [
            spoken("system", "Be brief."),
            spoken("user", "Hi"),
            SENT_CALL,
            {"type": "function_call_output", "call_id": "c1", "output": "Error: No."},
        ],
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "max_output_tokens": 99,
        "tools": [{"type": "function", **tool, "strict": False}],
        "tool_choice": {"type": "function", "name": "add"},
        "text": {"format": {"type": "json_schema", **schema}},
    }
    assert server.requests[0].path == "/v1/responses"


def test_an_agent_hands_reasoning_and_phase_back_from_the_log(server, connect, open_engine):
    def add(a: int) -> int:
        return a + 1

    output = [REASONING, said("Adding.", phase="commentary"), called(CALL)]
    server.script += [stream(item_events(output)), Says("Two.")]
    result = open_engine(create_react_graph(connect(), [add])).run({"messages": "Hi"})
    assert (result.output["final_response"], result.usage.total_tokens) == ("Two.", 30)
    assert result.values["messages"][1].reasoning == "Hm."
    assert server.requests[1].json["input"][-4:-1] == [
        REASONING,
        spoken("assistant", "Adding.", phase="commentary"),
        SENT_CALL,
    ]


def test_commentary_is_no_part_of_a_final_answer(read, write):
    output = [said("Let me see.", phase="commentary"), said("42", phase="final_answer")]
    message = read(whole(response(output))).message
    assert message.content == "42"
    assert write(Request([message]))["input"] == [
        spoken("assistant", "Let me see.", phase="commentary"),
        spoken("assistant", "42", phase="final_answer"),
    ]


@pytest.mark.parametrize(
    "output", [[REASONING], [{**REASONING, "encrypted_content": None}, said("A")]]
)
def test_reasoning_that_the_server_would_refuse_is_not_sent(read, write, output):
    message = read(whole(response(output))).message
    assert {item["type"] for item in write(Request([HI, message, HI]))["input"]} == {"message"}


@pytest.mark.parametrize(
    ("reason", "stop_reason"),
    [("max_output_tokens", "length"), ("content_filter", "refusal"), ("steered", "other")],
)
def test_an_incomplete_reply_runs_no_call(read, reason, stop_reason):
    ending = {"status": "incomplete", "incomplete_details": {"reason": reason}}
    reply = read(stream(item_events([called(CALL)], **ending)))
    assert (reply.stop_reason, reply.message.partial) == (stop_reason, True)
    assert reply.message.tool_calls[0].error


def test_a_reply_that_used_its_whole_limit_is_cut_whatever_its_status(server, connect):
    server.otherwise = Says(calls=[CALL], tokens=(10, 24))
    reply = connect().complete(Request([HI], settings=Settings(max_tokens=24)))
    assert "token limit" in reply.message.tool_calls[0].error


def test_a_refusal_is_no_answer(read):
    reply = read(whole(response([said("", content=[{"type": "refusal", "refusal": "No."}])])))
    assert (reply.stop_reason, reply.message.content) == ("refusal", "No.")


def test_items_are_kept_if_the_last_event_has_none(read):
    events = item_events([said("Hi"), called(CALL)])
    events[-1]["response"]["output"] = []
    assert read(stream(events)).message == Message("assistant", "Hi", [CALL])


def test_a_failed_or_unfinished_response_is_an_error(read):
    error = {"code": "invalid_prompt", "message": "Bad prompt"}
    with pytest.raises(ErrorResponse, match="400: Bad prompt"):
        read(stream(item_events([], status="failed", error=error)))
    with pytest.raises(BrokenReply):
        read(whole(response([], status="queued")))


def test_usage(read):
    usage = {
        "input_tokens": 9,
        "output_tokens": 7,
        "input_tokens_details": {"cached_tokens": 2, "cache_write_tokens": 4},
        "output_tokens_details": {"reasoning_tokens": 3},
    }
    assert read(whole(response([], usage=usage))).usage == Usage(9, 7, 2, 3, 4)


def test_stop_is_refused_and_not_dropped(write):
    with pytest.raises(InvalidArgument, match="no `stop`"):
        write(Request([HI], settings=Settings(stop=".")))
