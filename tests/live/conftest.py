"""Fixtures for the tests that need a real model. `run` starts one."""

import os

import pytest

from eventgraph.models import AnthropicProvider, OpenAIProvider, OpenAIResponsesProvider
from tests.live.weather import SETTINGS


@pytest.fixture
def live_options():
    """The arguments that point any provider at the live server."""
    url = os.environ.get("EVENTGRAPH_LIVE_URL")
    if not url:
        pytest.skip("EVENTGRAPH_LIVE_URL names no model server")
    return {
        "base_url": url,
        "model": os.environ.get("EVENTGRAPH_LIVE_MODEL", "local"),
        "api_key": os.environ.get("EVENTGRAPH_LIVE_KEY", ""),
        "settings": SETTINGS,
        "timeout": 180,
    }


@pytest.fixture(
    params=[OpenAIProvider, OpenAIResponsesProvider, AnthropicProvider],
    ids=["openai", "responses", "anthropic"],
)
def provider(request, live_options):
    """The live model, in each wire format."""
    return request.param(**live_options)
