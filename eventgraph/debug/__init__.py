"""Looking into recorded runs, and looking after their file.

Begin with `triage("runs.db")`, which finds the threads that went wrong, and with
`why("runs.db", thread)`, which explains one.

Each name is imported on first use, so that a command pays only for the tool that it runs.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from eventgraph.debug.blaming import ChannelWrite, Item, blame, blame_items, writes_after
    from eventgraph.debug.causes.investigating import Cause, Investigation, find_cause
    from eventgraph.debug.causes.regression import write_test
    from eventgraph.debug.causes.rerunning import rerun_task
    from eventgraph.debug.comparison import (
        ChannelDiff,
        Diff,
        Difference,
        Move,
        RequestDiff,
        ThreadDiff,
        diff_steps,
        diff_threads,
        write_differences,
    )
    from eventgraph.debug.diagnosis.assessing import why
    from eventgraph.debug.diagnosis.findings import Finding
    from eventgraph.debug.diagnosis.grouping import Contrast, FindingGroup, triage
    from eventgraph.debug.drawing import (
        Drawing,
        DrawnEdge,
        DrawnNode,
        draw,
        draw_graph,
        to_dot,
        to_mermaid,
    )
    from eventgraph.debug.evaluation.evaluating import (
        Evaluation,
        Metric,
        RunSummary,
        Trial,
        evaluate,
    )
    from eventgraph.debug.exports import export_lines, export_thread, import_thread, open_export
    from eventgraph.debug.file_diffs import FileDiff
    from eventgraph.debug.mcp_server import serve_mcp
    from eventgraph.debug.otlp import export_otlp
    from eventgraph.debug.readiness import Stranded, check
    from eventgraph.debug.redaction import REDACTED, Redaction, redact
    from eventgraph.debug.replaying.replayer import replay
    from eventgraph.debug.replaying.reports import Divergence, Failure, ReplayReport
    from eventgraph.debug.restoring import Restoration, restore
    from eventgraph.debug.revisions import FileWrite, blame_file
    from eventgraph.debug.searching import Hit, search
    from eventgraph.debug.statistics import NodeStats, stats
    from eventgraph.debug.tables import export_sqlite
    from eventgraph.debug.upkeep import (
        Problem,
        Pruning,
        Verification,
        backup,
        prune,
        rebuild,
        take_up,
        verify,
    )
    from eventgraph.debug.whatif import Branch, branch_off, reuse_replies, what_if
    from eventgraph.log.workflows import WorkflowStep
    from eventgraph.workspace.restoring import Rewind, checkout, rewind

_MODULES = {
    "blaming": ("ChannelWrite", "Item", "blame", "blame_items", "writes_after"),
    "causes.investigating": ("Cause", "Investigation", "find_cause"),
    "causes.regression": ("write_test",),
    "causes.rerunning": ("rerun_task",),
    "evaluation.evaluating": ("Evaluation", "Metric", "RunSummary", "Trial", "evaluate"),
    "mcp_server": ("serve_mcp",),
    "comparison": (
        "ChannelDiff",
        "Diff",
        "Difference",
        "Move",
        "RequestDiff",
        "ThreadDiff",
        "diff_steps",
        "diff_threads",
        "write_differences",
    ),
    "diagnosis.assessing": ("why",),
    "diagnosis.findings": ("Finding",),
    "diagnosis.grouping": ("Contrast", "FindingGroup", "triage"),
    "drawing": ("Drawing", "DrawnEdge", "DrawnNode", "draw", "draw_graph", "to_dot", "to_mermaid"),
    "exports": ("export_lines", "export_thread", "import_thread", "open_export"),
    "otlp": ("export_otlp",),
    "readiness": ("Stranded", "check"),
    "redaction": ("REDACTED", "Redaction", "redact"),
    "replaying.replayer": ("replay",),
    "replaying.reports": ("Divergence", "Failure", "ReplayReport"),
    "restoring": ("Restoration", "restore"),
    "file_diffs": ("FileDiff",),
    "revisions": ("FileWrite", "blame_file"),
    "searching": ("Hit", "search"),
    "statistics": ("NodeStats", "stats"),
    "tables": ("export_sqlite",),
    "upkeep": (
        "Problem",
        "Pruning",
        "Verification",
        "backup",
        "prune",
        "rebuild",
        "take_up",
        "verify",
    ),
    "whatif": ("Branch", "branch_off", "reuse_replies", "what_if"),
    ".log.workflows": ("WorkflowStep",),
    ".workspace.restoring": ("Rewind", "checkout", "rewind"),
}

__all__ = [
    "REDACTED",
    "Branch",
    "Cause",
    "ChannelDiff",
    "ChannelWrite",
    "Contrast",
    "Diff",
    "Difference",
    "Divergence",
    "Drawing",
    "DrawnEdge",
    "DrawnNode",
    "Evaluation",
    "Failure",
    "FileDiff",
    "FileWrite",
    "Finding",
    "FindingGroup",
    "Hit",
    "Investigation",
    "Item",
    "Metric",
    "Move",
    "NodeStats",
    "Problem",
    "Pruning",
    "Redaction",
    "ReplayReport",
    "RequestDiff",
    "Restoration",
    "Rewind",
    "RunSummary",
    "Stranded",
    "ThreadDiff",
    "Trial",
    "Verification",
    "WorkflowStep",
    "backup",
    "blame",
    "blame_file",
    "blame_items",
    "branch_off",
    "check",
    "checkout",
    "diff_steps",
    "diff_threads",
    "draw",
    "draw_graph",
    "evaluate",
    "export_lines",
    "export_otlp",
    "export_sqlite",
    "export_thread",
    "find_cause",
    "import_thread",
    "open_export",
    "prune",
    "rebuild",
    "redact",
    "replay",
    "rerun_task",
    "restore",
    "reuse_replies",
    "rewind",
    "search",
    "serve_mcp",
    "stats",
    "take_up",
    "to_dot",
    "to_mermaid",
    "triage",
    "verify",
    "what_if",
    "why",
    "write_differences",
    "write_test",
    "writes_after",
]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f".{module}", __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
