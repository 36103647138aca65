"""`eventgraph blame`."""

import click

from eventgraph import debug
from eventgraph.cli import completion, options, output
from eventgraph.cli.findings import write_data, writer
from eventgraph.cli.logs import open_to_read
from eventgraph.debug.text import preview, value_data

_WRITES_SHOWN = 1000
_VALUE_CHARS_MAX = 200
_ORIGIN_FIELDS = ("version", "step", "position", "source", "node", "send")


@click.command("blame")
@click.argument("thread", shell_complete=completion.threads)
@click.argument("channel")
@click.option("--items", is_flag=True, help="Show who added each item that the list holds.")
@click.option(
    "--limit",
    type=click.IntRange(0, 2**31),
    metavar="N",
    help=f"List the last N writes, or all for 0. Default: {_WRITES_SHOWN}, or all with --json.",
)
@options.at
@options.db
@options.as_json
def command(
    thread: str,
    channel: str,
    items: bool,
    limit: int | None,
    at: int | str | None,
    db: str,
    as_json: bool,
) -> None:
    """List who wrote a channel, with the step and version of each write."""
    if limit is None:
        limit = 0 if as_json else _WRITES_SHOWN
    with open_to_read(db) as log:
        if items:
            _print_items(debug.blame_items(log, thread, channel, at=at), as_json)
            return
        writes = debug.blame(log, thread, channel, at=at, limit=limit + 1 if limit else None)
    _print_writes(writes[-limit:], as_json)
    if 0 < limit < len(writes):
        output.remark(f"These are the last {limit:,} writes. For all, pass --limit 0.")


def _print_writes(writes: list[debug.ChannelWrite], as_json: bool) -> None:
    if as_json:
        output.json_lines(map(write_data, writes))
    elif writes:
        rows = ((*_origin(w), "Replace " * w.replace + _shown(w.value)) for w in writes)
        output.table(rows, header=("step", "node", "version", "wrote"))
    else:
        output.remark("Nothing has written that channel.")


def _print_items(items: list[debug.Item], as_json: bool) -> None:
    if as_json:
        for item in items:
            origin = {name: getattr(item.write, name, None) for name in _ORIGIN_FIELDS}
            output.json_line({"index": item.index, "value": value_data(item.value), **origin})
    else:
        rows = ((str(item.index), *_origin(item.write), _shown(item.value)) for item in items)
        output.table(rows, header=("item", "step", "node", "version", "value"))


def _origin(write: debug.ChannelWrite | None) -> tuple[str, str, str]:
    return (str(write.step), writer(write), str(write.version)) if write else ("", "(initial)", "0")


def _shown(value: object) -> str:
    return preview(value, _VALUE_CHARS_MAX)
