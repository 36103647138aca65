import copy

import msgspec
import pytest

from eventgraph.core.errors import InvalidArgument
from eventgraph.core.events import Usage
from eventgraph.models import (
    Message,
    Reply,
    Request,
    Settings,
    Thought,
    ToolCall,
    ToolSpec,
    to_message,
)
from eventgraph.models.messages import with_defaults

FULL = Message(
    "assistant",
    "Looking.",
    [ToolCall("find", {"q": ["a", 1]}, "c1")],
    partial=True,
    thoughts=[Thought("Hm.", "thinking", "sig")],
)


def test_stored_form_leaves_out_defaults():
    stored = msgspec.json.encode(Message("user", "Hi", tool_calls=[]))
    assert stored == b'{"role":"user","content":"Hi"}'


@pytest.mark.parametrize(
    "value",
    [
        FULL,
        Message("tool", "No.", tool_call_id="c1", is_error=True),
        Request([FULL], [ToolSpec("find", "Find.", {})], Settings(stop=["."]), "m", {}),
        Reply(FULL),
        Reply(FULL, "length", "m", Usage(0, 0, None, 0)),
    ],
)
def test_values_are_rebuilt_equal_from_their_type(value):
    assert msgspec.json.decode(msgspec.json.encode(value), type=type(value)) == value


def test_stored_form_is_accepted_as_a_dict():
    assert to_message(msgspec.to_builtins(FULL)) == FULL
    assert to_message(FULL) is FULL


def test_openai_dict_is_read_and_left_unchanged():
    function = {"name": "find", "arguments": '{"q": 1}'}
    given = {
        "role": "assistant",
        "content": None,
        "refusal": None,
        "annotations": [],
        "reasoning_content": "Hm.",
        "tool_calls": [{"id": "c1", "type": "function", "function": function}],
    }
    before = copy.deepcopy(given)
    message = to_message(given)
    assert message.tool_calls == (ToolCall("find", {"q": 1}, "c1"),)
    assert (message.content, message.reasoning) == ("", "Hm.")
    assert given == before


def test_text_parts_are_joined_and_developer_means_system():
    parts = [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]
    assert to_message({"role": "developer", "content": parts}) == Message("system", "Be brief.")


@pytest.mark.parametrize(
    ("value", "says"),
    [
        ("Hi", "dict with 'role' and 'content'"),
        ({"content": "Hi"}, "dict with 'role' and 'content'"),
        ({"role": "usr", "content": "Hi"}, "Did you mean 'user'"),
        ({"role": None, "content": "Hi"}, "role"),
        ({"role": "user", "contents": "Hi"}, "Did you mean 'content'"),
        ({"role": "user", "content": 3}, "content"),
        ({"role": "user", "content": [{"type": "image_url"}]}, "an image_url with its url"),
        ({"role": "tool", "content": "3"}, "needs a tool_call_id"),
        ({"role": "user", "tool_calls": [{"name": "f"}]}, "cannot have tool_calls"),
        ({"role": "assistant", "tool_calls": [{"name": "f", "argv": {}}]}, "no 'argv'"),
        ({"role": "assistant", "tool_calls": [{"id": "c1"}]}, "name"),
    ],
)
def test_bad_message_says_what_is_wrong(value, says):
    with pytest.raises(InvalidArgument, match=says):
        to_message(value)


@pytest.mark.parametrize("arguments", ['{"a": 1', "[1]", '{"a": NaN}', "[" * 5000, 3])
def test_arguments_that_are_no_object_give_an_error_for_the_model(arguments):
    call = ToolCall.parse("f", arguments)
    assert call.arguments == {}
    assert str(arguments)[:20] in call.error
    assert len(call.error) < 700


@pytest.mark.parametrize("arguments", ["", " ", "null", None, "{}"])
def test_missing_arguments_mean_none(arguments):
    assert ToolCall.parse("f", arguments) == ToolCall("f")


def test_request_takes_dicts_but_not_a_bare_string():
    assert Request([{"role": "user", "content": "Hi"}]).messages == (Message("user", "Hi"),)
    with pytest.raises(InvalidArgument, match="list of messages"):
        Request("Hi")


def test_settings_lie_over_defaults():
    defaults = Settings(temperature=1, max_tokens=9, extra={"a": 1, "b": 1})
    merged = with_defaults(Settings(temperature=0, stop="END", extra={"b": 2}), defaults)
    assert merged == Settings(temperature=0, max_tokens=9, stop=("END",), extra={"a": 1, "b": 2})
