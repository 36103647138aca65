"""Looking into recorded runs, and looking after their file.

Each name is imported on first use, so that a command pays only for the tool that it runs.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from eventgraph.debug.attribution import Item, blame, blame_items, writes_after
    from eventgraph.debug.comparison import (
        ChannelDiff,
        Diff,
        Move,
        ThreadDiff,
        diff_states,
        diff_steps,
        diff_threads,
    )
    from eventgraph.debug.drawings import Drawing, DrawnEdge, DrawnNode, draw, draw_graph
    from eventgraph.debug.statistics import NodeStats, stats
    from eventgraph.debug.transitions import ChannelWrite
    from eventgraph.debug.values import Difference, differences

_MODULES = {
    "attribution": ("Item", "blame", "blame_items", "writes_after"),
    "comparison": (
        "ChannelDiff",
        "Diff",
        "Move",
        "ThreadDiff",
        "diff_states",
        "diff_steps",
        "diff_threads",
    ),
    "drawings": ("Drawing", "DrawnEdge", "DrawnNode", "draw", "draw_graph"),
    "statistics": ("NodeStats", "stats"),
    "transitions": ("ChannelWrite",),
    "values": ("Difference", "differences"),
}

__all__ = [
    "ChannelDiff",
    "ChannelWrite",
    "Diff",
    "Difference",
    "Drawing",
    "DrawnEdge",
    "DrawnNode",
    "Item",
    "Move",
    "NodeStats",
    "ThreadDiff",
    "blame",
    "blame_items",
    "diff_states",
    "diff_steps",
    "diff_threads",
    "differences",
    "draw",
    "draw_graph",
    "stats",
    "writes_after",
]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
