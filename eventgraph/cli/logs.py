"""Opening a log, so that a command which is refused creates none."""

import os
from typing import Any

import click

from eventgraph import Engine, Graph, InvalidArgument, Log
from eventgraph.engine.values.writing import caller_writes
from eventgraph.graph.program import compile_graph
from eventgraph.log.answers import Target, target_of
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


def question_named(log: Log, thread: str, interrupt: str | None) -> Target:
    """The thread and the question that a THREAD argument and --interrupt name."""
    target = target_of(log._threads, thread)
    if interrupt is not None and target.question not in (None, interrupt):
        raise click.UsageError(f"{thread!r} and --interrupt name different questions. Give one.")
    return target if interrupt is None else Target(target.thread, interrupt)
