"""Each provider against a real model. Its wording varies, so only key words are asserted."""

import asyncio
import json

import pytest

from eventgraph.models import Message, OpenAIProvider, Request, Settings, ToolSpec

WEATHER = ToolSpec(
    "get_weather",
    "Get the current weather in a city.",
    {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
)
QUESTION = Message("user", "What is the weather in Paris?")


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
def test_model_calls_a_tool_and_answers_from_its_result(provider, streamed):
    deltas = []
    on_delta = deltas.append if streamed else None

    first = provider.complete(Request([QUESTION], [WEATHER]), on_delta)
    (call,) = first.message.tool_calls
    assert (call.name, call.arguments, call.error) == ("get_weather", {"city": "Paris"}, None)
    assert first.stop_reason == "tool_calls"

    deltas.clear()
    result = Message("tool", "Sunny, 21 C", tool_call_id=call.id)
    request = Request([QUESTION, first.message, result], [WEATHER])
    second = asyncio.run(provider.acomplete(request, on_delta))
    assert "sunny" in second.message.content.lower()
    assert second.stop_reason == "end"
    assert second.usage.input_tokens > first.usage.input_tokens > 0
    assert second.usage.output_tokens > 0
    if streamed:
        assert len(deltas) > 1
        assert "".join(delta.text for delta in deltas) == second.message.content


def test_call_cut_off_by_the_token_limit_is_not_runnable(provider):
    request = Request([QUESTION], [WEATHER], Settings(max_tokens=24))
    reply = provider.complete(request, lambda delta: None)
    assert reply.stop_reason == "length"
    (call,) = reply.message.tool_calls
    assert "token limit" in call.error


def test_server_holds_the_reply_to_a_schema(live_options):
    fields = {"name": {"type": "string"}, "age": {"type": "integer"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    question = Message("user", "Ada is 36 years old. Give her name and age as JSON.")
    provider = OpenAIProvider(**live_options, structured_output=True)
    reply = provider.complete(Request([question], schema=schema))
    assert json.loads(reply.message.content) == {"name": "Ada", "age": 36}
