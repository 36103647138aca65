"""For the tests of programs that are built on eventgraph. It needs no test framework."""

from eventgraph.graph.builder import with_node
from eventgraph.log.clock import Clock
from eventgraph.testing.alone import NodeContext, Unanswered, checking_tool_asserts, node_context
from eventgraph.testing.crashes import CrashReport, CrashTestFailed, crash_test

__all__ = [
    "Clock",
    "CrashReport",
    "CrashTestFailed",
    "NodeContext",
    "Unanswered",
    "checking_tool_asserts",
    "crash_test",
    "node_context",
    "with_node",
]
