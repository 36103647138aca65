"""Durable agent workflows on an append-only SQLite log.

Each name is imported on first use. So a graph pays nothing for asyncio or workflows, and the pytest
plugin, which every test session loads, pays for nothing at all.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from eventgraph.core.errors import (
        CorruptLog,
        EffectChanged,
        EventgraphError,
        FolderBusy,
        FrozenState,
        GraphChanged,
        IncompleteRun,
        InDoubt,
        InputChanged,
        InvalidArgument,
        InvalidGraph,
        InvalidResume,
        InvalidValue,
        LimitExceeded,
        MemoryConflict,
        NestedSend,
        NodeFailed,
        NodeTimeout,
        NoRoute,
        NothingToRecover,
        PendingInterrupts,
        RunCancelled,
        StorageError,
        ThreadBusy,
        ThreadExists,
        UnknownChannel,
        UnknownCheckpoint,
        UnknownNode,
        UnknownThread,
        ValidationError,
        WaitTimeout,
    )
    from eventgraph.core.events import Usage
    from eventgraph.core.limits import Limits
    from eventgraph.core.status import Status
    from eventgraph.core.topology import END, START
    from eventgraph.engine.aio import AsyncEngine
    from eventgraph.engine.context import Context
    from eventgraph.engine.current import current_context
    from eventgraph.engine.options import RunControl
    from eventgraph.engine.results import (
        Completed,
        Interrupted,
        NodeCompleted,
        NodeProgress,
        NodeRetry,
        NodeStarted,
        RunResult,
        StepCompleted,
        StreamEvent,
        SubagentEvent,
        SubgraphEvent,
        UsageAccumulator,
    )
    from eventgraph.engine.sync import Engine
    from eventgraph.engine.worker import Worker
    from eventgraph.graph.builder import (
        Channel,
        ChannelKey,
        Command,
        Graph,
        Replace,
        Retry,
        Send,
        add,
        append,
        merge,
        overwrite,
    )
    from eventgraph.graph.files import load_graph
    from eventgraph.log.log import Log
    from eventgraph.log.memory.calls import MemoryItem
    from eventgraph.log.schedules import Schedule
    from eventgraph.log.shared_limits import SharedLimit
    from eventgraph.log.views import Entry, Interrupt, Step, ThreadInfo, ThreadState
    from eventgraph.workflows.definition import workflow
    from eventgraph.workflows.graphs import arun_graph, run_graph
    from eventgraph.workflows.running import (
        asleep,
        idempotency_key,
        interrupt,
        memory,
        now,
        progress,
        random,
        sleep,
        uuid,
    )
    from eventgraph.workflows.steps import step
else:

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                globals()[name] = found = getattr(import_module(f"eventgraph.{module}"), name)
                return found
        raise AttributeError(f"module 'eventgraph' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


_HOMES = {
    "core.errors": (
        "CorruptLog",
        "EffectChanged",
        "EventgraphError",
        "FolderBusy",
        "FrozenState",
        "GraphChanged",
        "IncompleteRun",
        "InDoubt",
        "InputChanged",
        "InvalidArgument",
        "InvalidGraph",
        "InvalidResume",
        "InvalidValue",
        "LimitExceeded",
        "MemoryConflict",
        "NestedSend",
        "NodeFailed",
        "NodeTimeout",
        "NoRoute",
        "NothingToRecover",
        "PendingInterrupts",
        "RunCancelled",
        "StorageError",
        "ThreadBusy",
        "ThreadExists",
        "UnknownChannel",
        "UnknownCheckpoint",
        "UnknownNode",
        "UnknownThread",
        "ValidationError",
        "WaitTimeout",
    ),
    "core.events": ("Usage",),
    "core.limits": ("Limits",),
    "core.status": ("Status",),
    "core.topology": ("END", "START"),
    "engine.aio": ("AsyncEngine",),
    "engine.context": ("Context",),
    "engine.current": ("current_context",),
    "engine.options": ("RunControl",),
    "engine.results": (
        "Completed",
        "Interrupted",
        "NodeCompleted",
        "NodeProgress",
        "NodeRetry",
        "NodeStarted",
        "RunResult",
        "StepCompleted",
        "StreamEvent",
        "SubagentEvent",
        "SubgraphEvent",
        "UsageAccumulator",
    ),
    "engine.sync": ("Engine",),
    "engine.worker": ("Worker",),
    "graph.builder": (
        "Channel",
        "ChannelKey",
        "Command",
        "Graph",
        "Replace",
        "Retry",
        "Send",
        "add",
        "append",
        "merge",
        "overwrite",
    ),
    "graph.files": ("load_graph",),
    "log.log": ("Log",),
    "log.memory.calls": ("MemoryItem",),
    "log.schedules": ("Schedule",),
    "log.shared_limits": ("SharedLimit",),
    "log.views": ("Entry", "Interrupt", "Step", "ThreadInfo", "ThreadState"),
    "workflows.definition": ("workflow",),
    "workflows.graphs": ("arun_graph", "run_graph"),
    "workflows.running": (
        "asleep",
        "idempotency_key",
        "interrupt",
        "memory",
        "now",
        "progress",
        "random",
        "sleep",
        "uuid",
    ),
    "workflows.steps": ("step",),
}

__all__ = [
    "END",
    "START",
    "AsyncEngine",
    "Channel",
    "ChannelKey",
    "Command",
    "Completed",
    "Context",
    "CorruptLog",
    "EffectChanged",
    "Engine",
    "Entry",
    "EventgraphError",
    "FolderBusy",
    "FrozenState",
    "Graph",
    "GraphChanged",
    "InDoubt",
    "IncompleteRun",
    "InputChanged",
    "Interrupt",
    "Interrupted",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidResume",
    "InvalidValue",
    "LimitExceeded",
    "Limits",
    "Log",
    "MemoryConflict",
    "MemoryItem",
    "NestedSend",
    "NoRoute",
    "NodeCompleted",
    "NodeFailed",
    "NodeProgress",
    "NodeRetry",
    "NodeStarted",
    "NodeTimeout",
    "NothingToRecover",
    "PendingInterrupts",
    "Replace",
    "Retry",
    "RunCancelled",
    "RunControl",
    "RunResult",
    "Schedule",
    "Send",
    "SharedLimit",
    "Status",
    "Step",
    "StepCompleted",
    "StorageError",
    "StreamEvent",
    "SubagentEvent",
    "SubgraphEvent",
    "ThreadBusy",
    "ThreadExists",
    "ThreadInfo",
    "ThreadState",
    "UnknownChannel",
    "UnknownCheckpoint",
    "UnknownNode",
    "UnknownThread",
    "Usage",
    "UsageAccumulator",
    "ValidationError",
    "WaitTimeout",
    "Worker",
    "add",
    "append",
    "arun_graph",
    "asleep",
    "current_context",
    "idempotency_key",
    "interrupt",
    "load_graph",
    "memory",
    "merge",
    "now",
    "overwrite",
    "progress",
    "random",
    "run_graph",
    "sleep",
    "step",
    "uuid",
    "workflow",
]
