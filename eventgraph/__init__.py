"""Durable agent workflows on an append-only SQLite log."""

from importlib import import_module
from typing import TYPE_CHECKING

from eventgraph.core.errors import (
    CorruptLog,
    EffectChanged,
    EventgraphError,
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
from eventgraph.core.limits import Limits
from eventgraph.core.status import Status
from eventgraph.core.topology import END, START
from eventgraph.core.usage import Usage
from eventgraph.engine.control import RunControl, UsageAccumulator
from eventgraph.engine.drivers.sync import Engine
from eventgraph.engine.durable.context import Context
from eventgraph.engine.results import RunResult
from eventgraph.engine.stream import (
    Completed,
    Interrupted,
    NodeCompleted,
    NodeProgress,
    NodeRetry,
    NodeStarted,
    StepCompleted,
    StreamEvent,
    SubgraphEvent,
)
from eventgraph.graph.builder import Graph
from eventgraph.graph.channels import Channel, ChannelKey, Replace, add, append, merge, overwrite
from eventgraph.graph.commands import Command, Send
from eventgraph.graph.retry import Retry
from eventgraph.log.log import Log
from eventgraph.log.views import Entry, Interrupt, Step, ThreadInfo, ThreadState

if TYPE_CHECKING:
    from eventgraph.engine.drivers.aio import AsyncEngine
    from eventgraph.engine.unattended.worker import Worker
    from eventgraph.graph.files import load_graph
else:
    # asyncio, logging and json are slow to import.
    _LATE = {
        "AsyncEngine": "engine.drivers.aio",
        "Worker": "engine.unattended.worker",
        "load_graph": "graph.files",
    }

    def __getattr__(name: str) -> object:
        if name not in _LATE:
            raise AttributeError(f"module 'eventgraph' has no attribute {name!r}")
        return getattr(import_module(f"eventgraph.{_LATE[name]}"), name)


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
    "Send",
    "Status",
    "Step",
    "StepCompleted",
    "StorageError",
    "StreamEvent",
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
    "load_graph",
    "merge",
    "overwrite",
]
