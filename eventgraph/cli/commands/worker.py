"""`eventgraph worker`."""

import logging
from contextlib import ExitStack, suppress
from datetime import UTC, datetime

import click

from eventgraph import Engine, Log, Worker
from eventgraph.cli import completion, options, output
from eventgraph.cli.graphs import import_graph
from eventgraph.cli.logs import check_is_shared
from eventgraph.cli.signals import on_signal
from eventgraph.debug.phrases import clock
from eventgraph.debug.text import safe_line
from eventgraph.engine.unattended.worker import DEFAULT_CONCURRENCY, DEFAULT_MAX_CRASHES, logger


@click.command("worker")
@click.argument(
    "graphs", metavar="GRAPH...", nargs=-1, required=True, shell_complete=completion.files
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
@click.option("--drain", is_flag=True, help="Exit once nothing is due.")
@options.renames
@options.db
@options.as_json
def command(
    graphs: tuple[str, ...],
    concurrency: int,
    max_crashes: int,
    drain: bool,
    renames: dict[str, str],
    db: str,
    as_json: bool,
) -> None:
    """Run submitted threads, and continue crashed, answered and woken ones.

    GRAPH is file.py:name or module:name. SIGTERM or Ctrl-C stops it at safe points, and a second
    one at once.
    """
    imported = [import_graph(graph) for graph in dict.fromkeys(graphs)]
    check_is_shared(db)
    with ExitStack() as stack:

        def worker_on(log: Log) -> Worker:
            engines = [stack.enter_context(Engine(graph, log)) for graph in imported]
            return Worker(
                *engines, concurrency=concurrency, max_crashes=max_crashes, renames=renames
            )

        worker_on(stack.enter_context(Log(":memory:")))  # So that a refusal creates no log.
        worker = worker_on(log := stack.enter_context(Log(db)))
        logger.addHandler(_Printer(as_json=as_json))
        logger.setLevel(logging.INFO)
        logger.propagate = False
        with on_signal(worker.stop):
            names = ", ".join(repr(graph.name) for graph in imported)
            output.remark(f"Working on {names} in {log.path}.")
            worker.run(drain=drain)


class _Printer(logging.Handler):
    """How runs ended is data. Trouble is remarked on."""

    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def emit(self, record: logging.LogRecord) -> None:
        time, text = datetime.fromtimestamp(record.created, UTC), record.getMessage()
        with suppress(output.ReaderLeft, OSError):  # The work matters more than its reader.
            if self._as_json:
                facts = {n: getattr(record, f"eventgraph_{n}", None) for n in ("thread", "status")}
                output.json_line({"time": time.isoformat(), **facts, "message": text})
            if record.levelno >= logging.WARNING:
                output.remark(f"{clock(time)}  {safe_line(text)}")
            elif not self._as_json:
                output.line(clock(time), text)
