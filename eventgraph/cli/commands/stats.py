"""`eventgraph stats`."""

from collections.abc import Sequence

import click
from msgspec.structs import asdict

from eventgraph import debug
from eventgraph.cli import completion, options, output
from eventgraph.cli.logs import open_to_read

_HEADER = ("graph", "node", "done", "retries", "failed", "time", "slowest", "in", "out")


@click.command("stats")
@click.argument("threads", metavar="[THREAD]...", nargs=-1, shell_complete=completion.threads)
@options.db
@options.as_json
def command(threads: tuple[str, ...], db: str, as_json: bool) -> None:
    """Show time, retries and tokens by node, for some threads or for all."""
    with open_to_read(db) as log:
        nodes = debug.stats(log, threads or None)
    if as_json:
        for node in nodes:
            usage = {**asdict(node.usage), "total_tokens": node.usage.total_tokens}
            output.json_line({"node": node.path[-1], **asdict(node), "usage": usage})
    else:
        output.table(map(_row, nodes), header=_HEADER)


def _row(node: debug.NodeStats) -> Sequence[str]:
    counts = map(_count, (node.completed, node.retries, node.failures))
    times = map(_duration, (node.seconds, node.max_seconds))
    tokens = map(_count, (node.usage.input_tokens, node.usage.output_tokens))
    return node.graph, " > ".join(node.path), *counts, *times, *tokens


def _count(count: int | None) -> str:
    return "?" if count is None else f"{count:,}"


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:,.1f} s"
