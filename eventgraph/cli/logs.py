"""Opening a log, so that a command which is refused creates none."""

import os
from typing import Any

from eventgraph import Engine, Graph, InvalidArgument, Log
from eventgraph.engine.values.writing import caller_writes
from eventgraph.graph.program import compile_graph
from eventgraph.log.positions import check_thread_id


def open_to_read(db: str) -> Log:
    return Log(db, readonly=True)


def open_to_write(db: str) -> Log:
    open_to_read(db).close()  # Raises for a missing file, which a writer would create.
    return Log(db)


def open_to_run(graph: Graph, db: str, input: Any, thread: str | None) -> Engine:
    if not os.path.lexists(db):
        if thread is not None:
            check_thread_id(thread)
        caller_writes(compile_graph(graph), input, ignore_unknown=False)
    return Engine(graph, db)


def check_is_shared(db: str) -> None:
    if db == ":memory:":
        raise InvalidArgument("No other process can see a log in memory. Name a file or a URL.")
