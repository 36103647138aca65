"""The vendors' own packages agree with both sides of our simulated servers."""

import json

import anthropic
import openai
import pytest
from pydantic import TypeAdapter

from eventgraph.models import Message, Request, Settings, ToolCall
from tests.models import official, wire
from tests.models.servers import ModelServer, Says

SAID = Says("One two", [ToolCall("f", {"n": 1}, "a")])
HI = [{"role": "user", "content": "Hi"}]


def test_a_server_fails_the_test_that_sent_it_an_invalid_request(provider_type):
    request = Request([Message("user", "Hi")], settings=Settings(extra={"modle": "m"}))
    with pytest.raises(AssertionError, match=r"body\.modle"), ModelServer(Says("Hi")) as server:
        provider_type(base_url=server.url, model="m").complete(request)


@pytest.mark.parametrize("api", ["completions", "responses", "messages"])
@pytest.mark.parametrize(
    "message",
    [
        {"role": "usr", "content": "Hi"},
        {"role": "user"},
        {"role": "user", "content": 1},
        {"role": "user", "content": "Hi", "colour": "red"},
        {"role": "user", "content": [{"type": "picture"}]},
    ],
)
def test_the_check_looks_inside_messages(api, message):
    def body(messages):
        if api == "responses":
            return {"model": "m", "input": messages}
        return {"model": "m", "max_tokens": 1, "messages": messages}

    official.check_request(api, body(HI))
    with pytest.raises(AssertionError, match=r"\[1\]"):
        official.check_request(api, body([*HI, message]))


def test_openai_reads_our_chat_stream():
    with (
        ModelServer(SAID) as server,
        openai.OpenAI(base_url=server.url, api_key="k") as client,
        client.chat.completions.stream(model="m", messages=HI) as stream,
    ):
        reply = stream.get_final_completion()
    message = reply.choices[0].message
    assert (message.content, reply.usage.total_tokens) == ("One two", 15)
    assert json.loads(message.tool_calls[0].function.arguments) == {"n": 1}


def test_openai_reads_our_responses_stream():
    with (
        ModelServer(SAID) as server,
        openai.OpenAI(base_url=server.url, api_key="k") as client,
        client.responses.stream(model="m", input=HI) as stream,
    ):
        texts = [event.snapshot for event in stream if event.type == "response.output_text.delta"]
        reply = stream.get_final_response()
    assert (texts, reply.output_text) == (["One", "One two"], "One two")
    assert json.loads(reply.output[1].arguments) == {"n": 1}


def test_anthropic_reads_our_stream():
    with (
        ModelServer(SAID) as server,
        anthropic.Anthropic(base_url=server.url.removesuffix("/v1"), api_key="k") as client,
        client.messages.stream(model="m", max_tokens=9, messages=HI) as stream,
    ):
        reply = stream.get_final_message()
    assert (reply.content[0].text, reply.content[1].input) == ("One two", {"n": 1})
    assert (reply.stop_reason, reply.usage.output_tokens) == ("tool_use", 5)


@pytest.mark.parametrize(
    ("write", "kind"),
    [
        (wire.openai_reply, openai.types.chat.ChatCompletion),
        (wire.openai_events, list[openai.types.chat.ChatCompletionChunk]),
        (wire.responses_reply, openai.types.responses.Response),
        (wire.responses_events, list[openai.types.responses.ResponseStreamEvent]),
        (wire.anthropic_reply, anthropic.types.Message),
        (wire.anthropic_events, list[anthropic.types.RawMessageStreamEvent]),
    ],
)
def test_our_replies_have_the_vendors_types(write, kind):
    data = write(SAID.text, SAID.calls, SAID.tokens)
    if isinstance(data, list):
        data = [event for event in data if event not in ("[DONE]", {"type": "ping"})]
    assert TypeAdapter(kind).validate_python(data)
