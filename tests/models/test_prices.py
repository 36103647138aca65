"""The price of one call."""

from datetime import UTC, datetime
from decimal import Decimal

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot

from eventgraph import Usage
from eventgraph.core.events import Spending
from eventgraph.models.prices import cost_of

NOW = datetime(2026, 12, 1, 12, tzinfo=UTC)
SERVERS = {
    "anthropic": "https://api.anthropic.com",
    "openai": "https://api.openai.com/v1",
    "google": "https://generativelanguage.googleapis.com/v1beta/openai",
    "deepseek": "https://api.deepseek.com",
    "perplexity": "https://api.perplexity.ai",
}


def cost(model, server="", usage=Usage(1000, 100)):  # noqa: B008
    return cost_of(Spending(usage, model, server, longest=usage.input_tokens or 0), NOW)


@pytest.mark.parametrize("length", [5000, 200_000, 200_001, 300_000])
@pytest.mark.parametrize("vendor", SERVERS)
def test_it_is_what_the_library_says_for_every_model(vendor, length):
    ours = Usage(length, 700, cached_tokens=3000, reasoning_tokens=200, cache_write_tokens=500)
    theirs = genai_prices.Usage(
        input_tokens=length,
        output_tokens=700,
        cache_read_tokens=3000,
        output_reasoning_tokens=200,
        cache_write_tokens=500,
    )
    models = get_snapshot().find_provider(None, vendor, None).models
    names = [each.id for each in models if each.is_match(each.id)]
    assert names
    for name in names:
        due = genai_prices.calc_price(theirs, name, provider_id=vendor, genai_request_timestamp=NOW)
        assert cost(name, SERVERS[vendor], ours) == (due.total_price or None), name


def test_a_gateway_has_the_makers_price():
    usage = Usage(1000, 100, None, None)
    assert cost("gpt-4o", "http://127.0.0.1:4000/v1", usage) == Decimal("0.0035")


@pytest.mark.parametrize(
    "call",
    [
        ("mystery", SERVERS["openai"]),
        ("", ""),
        ("deepseek-r1", "http://127.0.0.1:8000/v1"),
        ("gpt-oss-20b", "http://127.0.0.1:8000/v1"),
        ("gpt-4o", "http://127.0.0.1:11434/v1"),
        ("gpt-4o", SERVERS["openai"], Usage(1000, None)),
        ("gpt-4o", SERVERS["openai"], Usage(10, 10, cached_tokens=20)),
    ],
)
def test_what_is_not_known_has_no_cost(call):
    assert cost(*call) is None
