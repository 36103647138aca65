"""Replies recorded from llama.cpp, played back in pieces that respect no boundary."""

from pathlib import Path

import pytest

from eventgraph.models import AnthropicProvider, ErrorResponse, OpenAIProvider
from tests.models.servers import Response

CAPTURES = Path(__file__).parents[2] / "fixtures" / "captures"


@pytest.fixture(params=[OpenAIProvider, AnthropicProvider])
def provider_type(request):
    return request.param


@pytest.fixture
def capture(provider_type):
    def capture(name, status=200):
        vendor = provider_type.__name__.removesuffix("Provider").lower()
        body = (CAPTURES / f"{vendor}-{name}").read_bytes()
        return Response([body[at : at + 37] for at in range(0, len(body), 37)], status)

    return capture


@pytest.mark.parametrize("name", ["text.json", "stream-text.sse"])
def test_text(read, capture, name):
    reply = read(capture(name))
    assert reply.message.content == "The capital of France is Paris."
    assert (reply.stop_reason, reply.model) == ("end", "SmolLM2-360M-Instruct")
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (27, 8)
    assert reply.usage.cached_tokens > 0
    assert reply.usage.reasoning_tokens is None


@pytest.mark.parametrize("name", ["tool-call.json", "stream-tool-call.sse"])
def test_tool_call(read, capture, name):
    reply = read(capture(name))
    (call,) = reply.message.tool_calls
    assert (call.name, call.arguments, len(call.id)) == ("get_weather", {"city": "Paris"}, 32)
    assert (reply.stop_reason, reply.usage.total_tokens) == ("tool_calls", 175)


def test_context_overflow(read, capture):
    with pytest.raises(ErrorResponse, match="exceeds the available context size") as caught:
        read(capture("error-400-context.json", 400))
    assert (caught.value.status, caught.value.code) == (400, "exceed_context_size_error")
