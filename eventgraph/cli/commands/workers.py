"""Commands that leave a run to a worker, wait for it, and are the worker."""

import logging
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NoReturn, get_args

import click

from eventgraph import Engine, Log, WaitTimeout
from eventgraph.cli import output, params
from eventgraph.cli.hints import command_line, say_how_to_go_on
from eventgraph.cli.opening import (
    check_is_shared,
    import_graph,
    open_executor,
    open_to_read,
    open_to_run,
)
from eventgraph.cli.output import ExitStatus
from eventgraph.cli.params import read_values
from eventgraph.cli.progress import watching
from eventgraph.cli.running import on_signal
from eventgraph.cli.views import print_fault, print_state
from eventgraph.debug.text import clock, safe_line
from eventgraph.engine.calls import IfBusy
from eventgraph.engine.options import DEFAULT_CONCURRENCY, DEFAULT_MAX_CRASHES


@click.command("submit")
@params.graph
@params.input
@click.option("--thread", metavar="ID", help="Default: a new, random id.")
@click.option("--wait", is_flag=True, help="Wait for a worker's result, and exit as `run` does.")
@params.priority
@params.meta
@click.option(
    "--if-busy",
    type=click.Choice(get_args(IfBusy)),
    default="refuse",
    help="For an unfinished thread: make it a later turn, or hand it to the running one.",
)
@click.option("--key", metavar="TEXT", help="Drop it if the thread has had an input with this key.")
@params.workspace
@params.renames
@params.db
@params.as_json
def submit_command(
    graph: str,
    input: str | None,
    thread: str | None,
    wait: bool,
    priority: int,
    metadata: dict[str, str],
    if_busy: IfBusy,
    key: str | None,
    workspace: Path | None,
    renames: dict[str, str],
    db: str,
    as_json: bool,
) -> None:
    """Log a run for a worker. No node runs.

    GRAPH is file.py:name or module:name.
    """
    check_is_shared(db)
    values = read_values(input, "--input")
    with open_to_run(import_graph(graph), db, values, thread) as engine:
        state = engine.submit(
            values,
            thread=thread,
            renames=renames,
            workspace=workspace,
            metadata=metadata,
            priority=priority,
            if_busy=if_busy,
            key=key,
        )
        if wait:
            output.remark(f"Waiting for a worker to run thread {state.thread!r}.")
            _wait_and_report(engine.log, state.thread, None, graph=graph, as_json=as_json)
        shown = engine.log.state(state.thread, at=state.checkpoint_id)
        print_state(engine.log, replace(shown, run=state.run), as_json=as_json)
        worker = command_line("worker", graph, db=engine.log.path)
        output.remark(f"To run it, unless a worker is running already:\n  {worker}")


@click.command("wait")
@params.thread
@click.option("--timeout", type=float, metavar="SECONDS", help="Then exit 3. Default: no limit.")
@params.db
@params.as_json
def wait_command(thread: str, timeout: float | None, db: str, as_json: bool) -> None:
    """Wait until a thread ends, or waits for a person.

    The exit status is that of its run.
    """
    with open_to_read(db) as log:
        _wait_and_report(log, thread, timeout, as_json=as_json)


def _wait_and_report(
    log: Log, thread: str, timeout: float | None, *, graph: str = "GRAPH", as_json: bool
) -> NoReturn:
    try:
        with watching(log, thread):
            state = log.wait(thread, timeout=timeout)
        status = ExitStatus.of_run(state.status)
    except WaitTimeout as error:
        output.remark(str(error))
        state, status = log.state(thread), ExitStatus.PAUSED
    with suppress(output.ReaderLeft):  # The exit status is still the run's.
        print_state(log, state, as_json=as_json)
        if not as_json:
            print_fault(state)
    say_how_to_go_on(state, db=log.path, graph=graph)
    click.get_current_context().exit(status)


@click.command("worker")
@click.argument(
    "graphs", metavar="GRAPH...", nargs=-1, required=True, shell_complete=params.complete_files
)
@click.option(
    "--concurrency",
    type=int,
    default=DEFAULT_CONCURRENCY,
    metavar="N",
    help=f"Run at most N threads at once. Default: {DEFAULT_CONCURRENCY}.",
)
@click.option(
    "--max-crashes",
    type=int,
    default=DEFAULT_MAX_CRASHES,
    metavar="N",
    help=f"Give a thread up after N crashes in a row. Default: {DEFAULT_MAX_CRASHES}.",
)
@click.option(
    "--executor",
    metavar="NAME",
    help="Runs remote nodes: `processes`, `processes:N`, or an executor at file.py:name.",
)
@click.option("--drain", is_flag=True, help="Exit once nothing is due.")
@params.context
@params.renames
@params.db
@params.as_json
def worker_command(
    graphs: tuple[str, ...],
    concurrency: int,
    max_crashes: int,
    executor: str | None,
    drain: bool,
    context: Any,
    renames: dict[str, str],
    db: str,
    as_json: bool,
) -> None:
    """Run submitted threads, and continue crashed, answered and woken ones.

    GRAPH is file.py:name or module:name. SIGTERM or Ctrl-C stops it at safe points, and a second
    one at once.
    """
    from eventgraph.engine.worker import Worker, logger  # asyncio is slow to import.

    imported = [import_graph(graph) for graph in dict.fromkeys(graphs)]
    check_is_shared(db)
    with ExitStack() as stack:
        pool = stack.enter_context(open_executor(executor, graphs)) if executor else None

        def worker_on(log: Log) -> Worker:
            engines = [stack.enter_context(Engine(graph, log, executor=pool)) for graph in imported]
            return Worker(
                *engines,
                concurrency=concurrency,
                max_crashes=max_crashes,
                renames=renames,
                context=context,
            )

        worker_on(stack.enter_context(Log(":memory:")))  # So that a refusal creates no log.
        worker = worker_on(log := stack.enter_context(Log(db)))
        logger.addHandler(_WorkerPrinter(as_json=as_json))
        logger.setLevel(logging.INFO)
        logger.propagate = False
        with on_signal(worker.stop):
            names = ", ".join(repr(graph.name) for graph in imported)
            output.remark(f"Working on {names} in {log.path}.")
            worker.run(drain=drain)


class _WorkerPrinter(logging.Handler):
    """Prints how each run ended on stdout, and the worker's warnings on stderr."""

    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def emit(self, record: logging.LogRecord) -> None:
        time, text = datetime.fromtimestamp(record.created, UTC), record.getMessage()
        with suppress(output.ReaderLeft, OSError):  # A closed pipe must not stop the worker.
            if self._as_json:
                facts = {n: getattr(record, f"eventgraph_{n}", None) for n in ("thread", "status")}
                output.json_line({"time": time.isoformat(), **facts, "message": text})
            if record.levelno >= logging.WARNING:
                output.remark(f"{clock(time)}  {safe_line(text)}")
            elif not self._as_json:
                output.line(clock(time), text)
