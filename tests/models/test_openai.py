import pytest

from eventgraph.core.events import Usage
from eventgraph.models import (
    BrokenReply,
    ErrorResponse,
    Message,
    OpenAIProvider,
    Request,
    Settings,
    Thought,
    ToolCall,
    ToolSpec,
)
from tests.models.servers import Says, stream, whole
from tests.models.wire import chunk

HI = Message("user", "Hi")


@pytest.fixture
def provider_type():
    return OpenAIProvider


def fragment(name=None, arguments=None, **fields):
    return {**fields, "function": {"name": name, "arguments": arguments}}


def calling(*fragments, finish="tool_calls"):
    return stream([*(chunk(tool_calls=[f]) for f in fragments), chunk(finish), "[DONE]"])


def test_request_has_the_documented_form(write):
    messages = [
        Message("system", "Be brief."),
        Message("user", "Hi", name="ada"),
        Message("assistant", "", [ToolCall("f", {"é": 1}, "c1")], thoughts=[Thought("Hm.")]),
        Message("tool", "No.", tool_call_id="c1", name="f", is_error=True),
    ]
    settings = Settings(temperature=0, max_tokens=9, stop=["."], tool_choice="f", extra={"seed": 1})
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"é": 1}'}}
    tool = {"name": "f", "description": "Do.", "parameters": {"type": "object", "properties": {}}}
    assert write(Request(messages, [ToolSpec(**tool)], settings, "other")) == {
        "model": "other",
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Hi", "name": "ada"},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "content": "Error: No.", "tool_call_id": "c1"},
        ],
        "temperature": 0,
        "max_tokens": 9,
        "stop": ["."],
        "tools": [{"type": "function", "function": tool}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "seed": 1,
    }


def test_stream_asks_for_usage_unless_extra_removes_the_field(server, connect):
    server.otherwise = Says("Hi")
    for extra in {}, {"stream_options": None}:
        connect(settings=Settings(extra=extra)).complete(Request([HI]), lambda delta: None)
    first, second = (request.json for request in server.requests)
    assert first["stream_options"] == {"include_usage": True}
    assert "stream_options" not in second


def test_schema_is_sent_only_when_opted_in(write):
    request = Request([HI], schema={"type": "object"})
    assert "response_format" not in write(request)
    assert write(request, structured_output=True)["response_format"] == {
        "type": "json_schema",
        "json_schema": {"name": "reply", "schema": {"type": "object"}},
    }


TWO_CALLS = {
    "interleaved by index": [
        fragment("f", "", index=0, id="a"),
        fragment("f", '{"n"', index=1, id="b"),
        fragment(None, '{"n": 1}', index=0),
        fragment(None, ": 2}", index=1),
    ],
    "interleaved by id": [
        fragment("f", '{"n"', id="a"),
        fragment("f", '{"n"', id="b"),
        fragment(None, ": 1}", id="a"),
        fragment(None, ": 2}", id="b"),
    ],
    "all index 0": [
        fragment("f", '{"n"', index=0, id="a"),
        fragment(None, ": 1}", index=0),
        fragment("f", "", index=0, id="b"),
        fragment(None, '{"n": 2}', index=0),
    ],
    "no index and no id": [
        fragment("f", '{"n"'),
        fragment("", ": 1}"),
        fragment("f", ""),
        fragment(None, '{"n": 2}'),
    ],
    "one id for both": [
        fragment("f", '{"n": 1}', index=0, id="a"),
        fragment("f", '{"n": 2}', index=0, id="a"),
    ],
    "name on every fragment": [
        fragment("f", '{"n"', index=0, id="a"),
        fragment("f", ": 1}", index=0, id="a"),
        fragment("f", "", index=0, id="a"),
        fragment("f", '{"n": 2}', index=1, id="b"),
    ],
    "new id on every fragment": [
        fragment("f", '{"n"', index=0, id="a"),
        fragment(None, ": 1}", index=0, id="b"),
        fragment("f", '{"n": 2}', index=1, id="c"),
    ],
    "arguments as objects": [fragment("f", {"n": 1}), fragment("f", {"n": 2}), {"index": 5}],
}


@pytest.mark.parametrize("fragments", TWO_CALLS.values(), ids=TWO_CALLS)
def test_calls_are_told_apart_however_they_are_streamed(read, fragments):
    reply = read(calling(*fragments, finish="stop"))
    calls = reply.message.tool_calls
    assert [(call.name, call.arguments) for call in calls] == [("f", {"n": 1}), ("f", {"n": 2})]
    assert len({call.id for call in calls} - {""}) == 2
    assert reply.stop_reason == "tool_calls"
    assert read(calling(*fragments, finish="stop")) == reply


def test_broken_arguments_spoil_one_call_and_are_not_sent_back(read, write):
    message = {"tool_calls": [fragment("f", "{n: 1"), fragment("f", {"n": 2})]}
    reply = read(whole({"choices": [{"message": message}]}))
    broken, sound = reply.message.tool_calls
    assert "{n: 1" in broken.error
    assert (sound.arguments, sound.error) == ({"n": 2}, None)
    (sent,) = write(Request([reply.message]))["messages"]
    assert sent["tool_calls"][0]["function"]["arguments"] == "{}"


@pytest.mark.parametrize("arguments", ['{"n', "", "{}"])
def test_only_the_call_at_the_token_limit_is_cut_off(read, arguments):
    reply = read(calling(fragment("f", "{}"), fragment("g", arguments), finish="length"))
    first, last = reply.message.tool_calls
    assert (reply.stop_reason, first.error) == ("length", None)
    assert "token limit" in last.error


def test_signature_on_a_call_is_sent_back(read, write):
    extra = {"google": {"thought_signature": "s"}}
    reply = read(calling(fragment("f", "{}", id="a"), {"extra_content": extra}))
    (sent,) = write(Request([reply.message]))["messages"]
    assert sent["tool_calls"][0]["extra_content"] == extra


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_goes_back_under_the_name_it_came_by(read, write, field):
    reply = read(stream([chunk(**{field: "H"}), chunk(**{field: "m"}), chunk("stop", content="A")]))
    assert reply.message.reasoning == "Hm"
    (sent,) = write(Request([reply.message]))["messages"]
    assert sent == {"role": "assistant", "content": "A", field: "Hm"}


def test_reasoning_under_both_names_counts_once(read):
    reply = read(stream([chunk("stop", reasoning="Hm", reasoning_content="Hm")]))
    assert reply.message.reasoning == "Hm"


def test_think_tags_split_across_chunks_are_reasoning(read):
    pieces = ["<thi", "nk>H", "m</th", "ink>\n", "\nYes"]
    message = read(stream([*(chunk(content=piece) for piece in pieces), chunk("stop")])).message
    assert (message.reasoning, message.content) == ("Hm", "Yes")


def test_usage_is_read_from_a_last_chunk_and_is_otherwise_unknown(read):
    usage = {
        "prompt_tokens": 9,
        "completion_tokens": 7,
        "prompt_tokens_details": {"cached_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": 3},
    }
    assert read(stream([chunk("stop"), {"usage": usage}, "[DONE]"])).usage == Usage(9, 7, 0, 3)
    assert read(stream([chunk("stop"), "[DONE]"])).usage == Usage(None, None, None, None)


@pytest.mark.parametrize(
    ("last", "stop_reason"),
    [
        (chunk("content_filter"), "refusal"),
        (chunk("stop", refusal="No."), "refusal"),
        (chunk("tool_calls"), "end"),
        (chunk("novel"), "other"),
        (chunk(content=[{"type": "text", "text": "Hi"}]), "end"),
    ],
)
def test_stop_reasons(read, last, stop_reason):
    assert read(stream([last, "[DONE]"])).stop_reason == stop_reason


@pytest.mark.parametrize(
    "events",
    [["[DONE]"], [chunk("abort", content="Ha"), "[DONE]"], [chunk("MALFORMED_FUNCTION_CALL")]],
)
def test_done_does_not_make_a_reply_of_nothing_or_of_a_failure(read, events):
    with pytest.raises(BrokenReply):
        read(stream(events))


def test_error_in_mid_stream_is_raised_though_done_follows(read, server):
    with pytest.raises(ErrorResponse, match="out of memory") as caught:
        read(stream([chunk(content="Ha"), {"error": "out of memory"}, "[DONE]"]))
    assert caught.value.retryable
    assert caught.value.maybe_accepted
    assert len(server.requests) == 1


def test_a_call_with_no_arguments_yet_is_not_complete_without_a_stop_reason(read):
    with pytest.raises(BrokenReply):
        read(stream([chunk(tool_calls=[fragment("purge", "", index=0, id="c")]), "[DONE]"]))


def test_calls_to_one_tool_under_one_id_and_index_are_told_apart(read):
    def call(n):
        return fragment("f", "", index=0, id="call_0"), fragment(None, f'{{"a": {n}}}', index=0)

    made = read(calling(*call(1), *call(2))).message.tool_calls
    assert [(each.name, each.arguments) for each in made] == [("f", {"a": 1}), ("f", {"a": 2})]


def test_empty_arguments_may_only_hold_the_place(read):
    reply = read(calling(fragment("f", {}, index=0), fragment(None, '{"a": 1}', index=0)))
    assert [call.arguments for call in reply.message.tool_calls] == [{"a": 1}]


def test_empty_usage_does_not_erase_the_counts(read):
    counts = {"usage": {"prompt_tokens": 3.0, "completion_tokens": 4}}
    assert read(stream([chunk("stop", content="x"), counts, {"usage": {}}])).usage.total_tokens == 7


def test_an_error_during_a_tool_call_is_not_retried(read, server):
    with pytest.raises(ErrorResponse):
        read(stream([chunk(tool_calls=[fragment("f", "{")]), {"error": {"message": "boom"}}]))
    assert len(server.requests) == 1
