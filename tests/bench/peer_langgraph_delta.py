"""LangGraph with the list held in a DeltaChannel, at its default snapshot frequency."""

from collections.abc import Sequence
from itertools import chain
from typing import Annotated, Any

import peer_langgraph
from common import Turns
from langgraph.channels import DeltaChannel


def extend(current: list[Any], writes: Sequence[list[Any]]) -> list[Any]:
    return [*current, *chain.from_iterable(writes)]


class DeltaItems(peer_langgraph.Counter):
    items: Annotated[list[Any], DeltaChannel(extend)]


class Adapter(peer_langgraph.Adapter):
    schema = DeltaItems
    # These use no list channel of ours.
    skips = frozenset({"loop", "short", "concurrent", "import", "fork_chain"})

    def react(self, turns: int, how: Turns) -> None:
        return None
