"""`eventgraph diff`."""

from typing import Any

import click
from msgspec.structs import asdict

from eventgraph import debug
from eventgraph.cli import completion, options, output
from eventgraph.cli.findings import difference_data, print_marked, write_data
from eventgraph.cli.logs import open_to_read
from eventgraph.debug.history.wording import difference_lines
from eventgraph.debug.phrases import names


@click.command("diff")
@click.argument("thread", shell_complete=completion.threads)
@click.argument("other", required=False, shell_complete=completion.threads)
@click.option(
    "--from", "before", type=options.place, metavar="STEP", help="Default: the step before --to."
)
@click.option("--to", "after", type=options.place, metavar="STEP", help="Default: the end.")
@options.db
@options.as_json
def command(
    thread: str,
    other: str | None,
    before: int | str | None,
    after: int | str | None,
    db: str,
    as_json: bool,
) -> None:
    """Compare two steps of THREAD, or THREAD and OTHER from where they part."""
    if other is not None and (before, after) != (None, None):
        raise click.UsageError("--from and --to are steps of one thread. Leave out OTHER.")
    with open_to_read(db) as log:
        if other is None:
            _show_steps(debug.diff_steps(log, thread, before, after), as_json)
        else:
            _show_threads(debug.diff_threads(log, thread, other), as_json)


def _show_steps(diff: debug.Diff, as_json: bool) -> None:
    if as_json:
        output.json_line(_diff_data(diff))
        return
    output.line(f"step {diff.steps[0]} ({diff.before}) -> step {diff.steps[1]} ({diff.after})")
    for each in diff.channels:
        print_marked(difference_lines(each.differences, each.channel))
    if diff.unchanged:
        output.line(f"= {', '.join(diff.unchanged)}")


def _show_threads(diff: debug.ThreadDiff, as_json: bool) -> None:
    if as_json:
        moves = [[move and _move_data(move) for move in pair] for pair in diff.moves]
        output.json_line({**asdict(diff), "moves": moves, "ends": _diff_data(diff.ends)})
        return
    if diff.moves:
        output.table([diff.threads, *(tuple(map(_move_text, pair)) for pair in diff.moves)])
    else:
        output.line("Both made the same steps.")
    output.line("…" * diff.truncated)
    _show_steps(diff.ends, as_json)


def _move_text(move: debug.Move | None) -> str:
    if move is None:
        return ""
    wrote = names(write.channel for write in move.writes) or "nothing"
    return f"{move.step} {names(move.nodes) or f'({move.source})'}: wrote {wrote}"


def _move_data(move: debug.Move) -> dict[str, Any]:
    return {**asdict(move), "writes": list(map(write_data, move.writes))}


def _diff_data(diff: debug.Diff) -> dict[str, Any]:
    channels = [
        {**asdict(each), "differences": list(map(difference_data, each.differences))}
        for each in diff.channels
    ]
    return {**asdict(diff), "channels": channels}
