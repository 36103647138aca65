import asyncio

import pytest

from eventgraph.models import (
    AnthropicProvider,
    Message,
    OpenAIProvider,
    OpenAIResponsesProvider,
    Request,
)
from tests.models.servers import ModelServer, Says

HELLO = Request([Message("user", "Hello")])


@pytest.fixture(autouse=True)
def no_ambient_configuration(monkeypatch):
    for vendor in "OPENAI", "ANTHROPIC":
        for name in "API_KEY", "BASE_URL", "MODEL":
            monkeypatch.delenv(f"{vendor}_{name}", raising=False)


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture(
    params=[OpenAIProvider, OpenAIResponsesProvider, AnthropicProvider],
    ids=["openai", "responses", "anthropic"],
)
def provider_type(request):
    """Each format in turn. A module about one of them overrides this."""
    return request.param


@pytest.fixture
def connect(provider_type, server):
    """Build a provider for `server` that retries without waiting."""
    defaults = {"base_url": server.url, "model": "m", "backoff": 0}
    return lambda **options: provider_type(**defaults | options)


@pytest.fixture(params=["sync", "async"])
def complete(request):
    """Call a provider through each of its two drivers."""
    if request.param == "sync":
        return lambda provider, asked=HELLO, on_delta=None: provider.complete(asked, on_delta)
    return lambda provider, asked=HELLO, on_delta=None: asyncio.run(
        provider.acomplete(asked, on_delta)
    )


@pytest.fixture
def read(server, connect):
    """Have a streamed call answered by `response`, and check that its deltas add up."""

    def read(response):
        server.script.append(response)
        deltas = []
        reply = connect().complete(HELLO, deltas.append)
        assert "".join(delta.text for delta in deltas) == reply.message.content
        assert "".join(delta.reasoning for delta in deltas) == reply.message.reasoning
        return reply

    return read


@pytest.fixture
def write(server, connect):
    """Return the JSON that the server receives for a request."""

    def write(request, **options):
        server.script.append(Says("Fine."))
        connect(**options).complete(request)
        return server.requests[-1].json

    return write
