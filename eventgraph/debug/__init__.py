"""Looking into recorded runs, and looking after their file.

Each name is imported on first use, so that a command pays only for the tool that it runs.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from eventgraph.debug.drawing.diagrams import to_dot, to_mermaid
    from eventgraph.debug.drawing.drawings import Drawing, DrawnEdge, DrawnNode, draw, draw_graph
    from eventgraph.debug.exchange.exports import (
        export_lines,
        export_thread,
        import_thread,
        open_export,
    )
    from eventgraph.debug.exchange.otlp import export_otlp
    from eventgraph.debug.exchange.tables import export_sqlite
    from eventgraph.debug.history.attribution import Item, blame, blame_items, writes_after
    from eventgraph.debug.history.comparison import (
        ChannelDiff,
        Diff,
        Move,
        ThreadDiff,
        diff_steps,
        diff_threads,
    )
    from eventgraph.debug.history.statistics import NodeStats, stats
    from eventgraph.debug.history.transitions import ChannelWrite
    from eventgraph.debug.history.values import Difference
    from eventgraph.debug.readiness import Stranded, check
    from eventgraph.debug.redaction import REDACTED, Redaction, redact
    from eventgraph.debug.replaying.replayer import replay
    from eventgraph.debug.replaying.reports import Divergence, Failure, ReplayReport
    from eventgraph.debug.searching.hits import Hit, search
    from eventgraph.debug.upkeep.maintenance import Pruning, backup, prune, rebuild, take_up
    from eventgraph.debug.upkeep.verification import Problem, Verification, verify
    from eventgraph.debug.whatif.branches import Branch, branch_off, what_if
    from eventgraph.debug.whatif.replies import reuse_replies

_MODULES = {
    "history.attribution": ("Item", "blame", "blame_items", "writes_after"),
    "history.comparison": (
        "ChannelDiff",
        "Diff",
        "Move",
        "ThreadDiff",
        "diff_steps",
        "diff_threads",
    ),
    "drawing.diagrams": ("to_dot", "to_mermaid"),
    "drawing.drawings": ("Drawing", "DrawnEdge", "DrawnNode", "draw", "draw_graph"),
    "exchange.exports": ("export_lines", "export_thread", "import_thread", "open_export"),
    "exchange.otlp": ("export_otlp",),
    "readiness": ("Stranded", "check"),
    "redaction": ("REDACTED", "Redaction", "redact"),
    "replaying.replayer": ("replay",),
    "replaying.reports": ("Divergence", "Failure", "ReplayReport"),
    "searching.hits": ("Hit", "search"),
    "history.statistics": ("NodeStats", "stats"),
    "exchange.tables": ("export_sqlite",),
    "history.transitions": ("ChannelWrite",),
    "upkeep.maintenance": ("Pruning", "backup", "prune", "rebuild", "take_up"),
    "history.values": ("Difference",),
    "upkeep.verification": ("Problem", "Verification", "verify"),
    "whatif.branches": ("Branch", "branch_off", "what_if"),
    "whatif.replies": ("reuse_replies",),
}

__all__ = [
    "REDACTED",
    "Branch",
    "ChannelDiff",
    "ChannelWrite",
    "Diff",
    "Difference",
    "Divergence",
    "Drawing",
    "DrawnEdge",
    "DrawnNode",
    "Failure",
    "Hit",
    "Item",
    "Move",
    "NodeStats",
    "Problem",
    "Pruning",
    "Redaction",
    "ReplayReport",
    "Stranded",
    "ThreadDiff",
    "Verification",
    "backup",
    "blame",
    "blame_items",
    "branch_off",
    "check",
    "diff_steps",
    "diff_threads",
    "draw",
    "draw_graph",
    "export_lines",
    "export_otlp",
    "export_sqlite",
    "export_thread",
    "import_thread",
    "open_export",
    "prune",
    "rebuild",
    "redact",
    "replay",
    "reuse_replies",
    "search",
    "stats",
    "take_up",
    "to_dot",
    "to_mermaid",
    "verify",
    "what_if",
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
