"""What model calls cost in US dollars, by the price list that `genai-prices` carries.

The list is read offline, and its updater is never started. Prices are applied when a log is read,
so a newer list corrects old threads too. None always means that the cost is not known.

A call is priced at its server's rates for its date and length. Unreported cache counts are taken as
none. A server that is not in the list counts as a gateway, and gets the maker's rates, if the model
is a hosted GPT, o-series, Claude, Gemini or Grok and the port is not Ollama's.
"""

import re
from collections.abc import Iterable
from datetime import datetime
from decimal import Decimal
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

from eventgraph.core.events import Spending
from eventgraph.models.vendors import OLLAMA, says

if TYPE_CHECKING:  # The list is optional, and slow to import.
    from genai_prices.types import ModelInfo, ModelPrice

_MODELS_CACHED_MAX = 1024
_HOSTED_ONLY = re.compile(r"(gpt-(?!oss)|chatgpt-|o\d|claude-|gemini-|grok-)[\w.@-]*", re.I)
"""Models that nobody runs at home, so that an unlisted server can only be a gateway to them."""


@cache
def has_prices() -> bool:
    return find_spec("genai_prices") is not None


def cost_of(line: Spending, time: datetime) -> Decimal | None:
    """The cost of one call made at `time`, or of several for which `has_one_price` holds."""
    usage, listed = line.usage, _listed(line.model, line.server)
    if listed is None or usage.input_tokens is None or usage.output_tokens is None:
        return None
    read, written = usage.cached_tokens or 0, usage.cache_write_tokens or 0
    thought = usage.reasoning_tokens or 0
    fresh, said = usage.input_tokens - read - written, usage.output_tokens - thought
    counts = line.calls, fresh, read, written, said, thought
    if min(counts) < 0:  # The server's counts contradict each other.
        return None
    rates = listed.rates(time, line.longest)
    cost = sum(count * rate for count, rate in zip(counts, rates, strict=True) if count)
    return Decimal(cost) if any(rates) else None


def has_one_price(line: Spending, first: datetime | None, last: datetime) -> bool:
    """Whether all its calls had the same rates, if they were made between these times."""
    listed = _listed(line.model, line.server)
    if listed is None:
        return True
    return listed.is_steady(first, last) and (line.calls == 1 or not listed.tier(line.longest))


def total(costs: Iterable[Decimal | None]) -> Decimal | None:
    """Their sum. One that is unknown makes the sum unknown, and so does having none."""
    known = []
    for cost in costs:
        if cost is None:
            return None
        known.append(cost)
    return sum(known, Decimal(0)) if known else None


class _Rates(NamedTuple):
    """Dollars for one call, and for one token of each kind."""

    call: Decimal
    input: Decimal
    cache_read: Decimal
    cache_write: Decimal
    output: Decimal
    reasoning: Decimal


class _ListedModel:
    """A model's entry in the list. Its rates are worked out once, since a log has many calls."""

    def __init__(self, info: "ModelInfo") -> None:
        from genai_prices.types import StartDateConstraint, TieredPrices

        self._info = info
        periods = info.prices if isinstance(info.prices, list) else []
        tables = [vars(period.prices) for period in periods] or [vars(info.prices)]
        tiered = (p for table in tables for p in table.values() if isinstance(p, TieredPrices))
        self._tier_starts = sorted({tier.start for price in tiered for tier in price.tiers})
        self._is_dated = len(periods) > 1
        self._goes_by_hour = not all(
            isinstance(period.constraint, StartDateConstraint | None) for period in periods
        )
        self._rates: dict[tuple[int, int], _Rates] = {}

    def tier(self, input_tokens: int) -> int:
        """The shortest prompt that is priced as one of this length is."""
        return max((start + 1 for start in self._tier_starts if input_tokens > start), default=0)

    def is_steady(self, first: datetime | None, last: datetime) -> bool:
        if not self._is_dated:
            return True
        if first is None or self._goes_by_hour:
            return False
        return self._info.get_prices(first) is self._info.get_prices(last)

    def rates(self, time: datetime, input_tokens: int) -> _Rates:
        prices, tier = self._info.get_prices(time), self.tier(input_tokens)
        if (key := (id(prices), tier)) not in self._rates:
            self._rates[key] = _rates_of(prices, tier)
        return self._rates[key]


def _rates_of(prices: "ModelPrice", tier: int) -> _Rates:
    """Each rate is what the library adds for one more token, so its rules are not repeated here."""
    from genai_prices import Usage

    def price(input_tokens: int = tier, **counts: int) -> Decimal:
        return prices.calc_price(Usage(input_tokens=input_tokens, **counts))["total_price"]

    base = price()
    input = price(tier + 1) - base
    return _Rates(
        call=base - tier * input,
        input=input,
        cache_read=price(tier + 1, cache_read_tokens=1) - base,
        cache_write=price(tier + 1, cache_write_tokens=1) - base,
        output=price(output_tokens=1) - base,
        reasoning=price(output_tokens=1, output_reasoning_tokens=1) - base,
    )


@lru_cache(_MODELS_CACHED_MAX)
def _listed(model: str, server: str) -> _ListedModel | None:
    """The model as its server sells it or, through a gateway, as its maker does."""
    # Ollama's users give local models the names of hosted ones, for programs that know no others.
    if not (model and has_prices()) or says(OLLAMA, server):
        return None
    from genai_prices.data_snapshot import get_snapshot

    snapshot = get_snapshot()
    try:
        seller = snapshot.find_provider(None, None, server)
    except LookupError:
        if not _HOSTED_ONLY.fullmatch(model):
            return None
        seller = None
    try:
        return _ListedModel(snapshot.find_provider_model(model, seller, None, None)[1])
    except LookupError:
        return None
