"""Commands that say what changed in a thread, and who changed it."""

from __future__ import annotations

from typing import Any

import click
from msgspec import UNSET, structs

from eventgraph import Log, debug
from eventgraph.cli import output, params
from eventgraph.cli.files import file_diff_data, print_file_diffs, print_file_writes
from eventgraph.cli.hints import command_line
from eventgraph.cli.opening import open_to_read
from eventgraph.cli.views import (
    VALUE_CHARS_MAX,
    difference_data,
    print_marked,
    sides_data,
    step_cells,
)
from eventgraph.core.events import task_name
from eventgraph.debug.revisions import FileChanges
from eventgraph.debug.steps import call_text, outcome_text, step_data
from eventgraph.debug.text import names, preview, value_data
from eventgraph.log.access import read_thread

_WRITES_SHOWN = 1000
_DIFFERENCES_SHOWN = 10
_BRIEF_TEXT_CHARS = 40
_ORIGIN_FIELDS = ("version", "step", "position", "source", "node", "send")


@click.command("diff")
@params.thread
@click.argument("other", required=False, shell_complete=params.complete_threads)
@click.option(
    "--from",
    "before",
    type=params.parse_step,
    metavar="STEP",
    help="Default: the step before --to.",
)
@click.option("--to", "after", type=params.parse_step, metavar="STEP", help="Default: the end.")
@params.db
@params.as_json
def diff_command(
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
            _print_diff(debug.diff_steps(log, thread, before, after), as_json)
        else:
            _print_thread_diff(debug.diff_threads(log, thread, other), as_json)


def _print_diff(diff: debug.Diff, as_json: bool) -> None:
    from eventgraph.debug.comparison import difference_lines  # Slow to import.

    if as_json:
        output.json_line(_diff_data(diff))
        return
    output.line(f"step {diff.steps[0]} ({diff.before}) -> step {diff.steps[1]} ({diff.after})")
    output.table((f"  {step.step}", *step_cells(step)) for step in diff.calls)
    for each in diff.channels:
        print_marked(difference_lines(each.differences, each.channel))
    if diff.unchanged:
        output.line(f"= {', '.join(diff.unchanged)}")
    print_file_diffs(diff.files)


def _print_thread_diff(diff: debug.ThreadDiff, as_json: bool) -> None:
    if as_json:
        moves = [[move and _move_data(move) for move in pair] for pair in diff.moves]
        requests = list(map(_with_differences, diff.requests))
        parts = {"moves": moves, "ends": _diff_data(diff.ends), "requests": requests}
        output.json_line(structs.asdict(diff) | parts)
        return
    if diff.moves:
        output.table([diff.threads, *(tuple(map(_move_text, pair)) for pair in diff.moves)])
        _print_parting(*diff.moves[0])
    else:
        output.line("Both made the same steps.")
    output.line("…" * diff.truncated)
    _print_requests(diff.requests)
    _print_diff(diff.ends, as_json)


def _print_requests(requests: list[debug.RequestDiff]) -> None:
    from eventgraph.debug.comparison import difference_lines  # Slow to import.

    for each in requests[:_DIFFERENCES_SHOWN]:
        sides = zip(each.threads, each.steps, strict=True)
        places = " and ".join(f"{name} step {step}" for name, step in sides if step is not None)
        if None in each.steps:
            output.line(f"Only {places} has this model request of {each.node}.")
            continue
        output.line(f"The model requests of {each.node} differ, at {places}:")
        print_marked(difference_lines(each.differences[:_DIFFERENCES_SHOWN]))
        if (more := len(each.differences) - _DIFFERENCES_SHOWN) > 0:
            output.line(f"… {more:,} more")
    if (more := len(requests) - _DIFFERENCES_SHOWN) > 0:
        output.line(f"… {more:,} more requests differ. --json has them.")


def _print_parting(left: debug.Move | None, right: debug.Move | None) -> None:
    """What differs in the step at which two workflows part, since its line may be cut before."""
    from eventgraph.debug.comparison import call_differences, difference_lines  # Slow to import.

    if left and right and left.call and right.call and left.nodes == right.nodes:
        found = call_differences(left.call, right.call)[:_DIFFERENCES_SHOWN]
        output.line(f"They part at step {left.step}, {left.call.name}:")
        print_marked(difference_lines(found))


def _move_text(move: debug.Move | None) -> str:
    if move is None:
        return ""
    if step := move.call:
        outcome = outcome_text(step, _BRIEF_TEXT_CHARS)
        return f"{move.step} {call_text(step, _BRIEF_TEXT_CHARS)}" + f": {outcome}" * bool(outcome)
    wrote = names(write.channel for write in move.writes) or "nothing"
    return f"{move.step} {names(move.nodes) or f'({move.source})'}: wrote {wrote}"


def _move_data(move: debug.Move) -> dict[str, Any]:
    data = {**structs.asdict(move), "writes": list(map(_write_data, move.writes))}
    del data["call"]
    return data | {"call": step_data(move.call)} if move.call else data


def _with_differences(diff: debug.ChannelDiff | debug.RequestDiff) -> dict[str, Any]:
    return {**structs.asdict(diff), "differences": list(map(difference_data, diff.differences))}


def _diff_data(diff: debug.Diff) -> dict[str, Any]:
    data = {**structs.asdict(diff), "channels": list(map(_with_differences, diff.channels))}
    del data["calls"], data["files"]
    if diff.files:
        data["files"] = list(map(file_diff_data, diff.files))
    return data | {"calls": list(map(step_data, diff.calls))} if diff.calls else data


@click.command("blame")
@params.thread
@click.argument("channel", metavar="CHANNEL[.PATH]|FILE")
@click.option("--items", is_flag=True, help="Show who added each item that the list holds.")
@click.option(
    "--limit",
    type=click.IntRange(0, 2**31),
    metavar="N",
    help=f"List the last N writes, or all for 0. Default: {_WRITES_SHOWN}, or all with --json.",
)
@params.at
@params.db
@params.as_json
def blame_command(
    thread: str,
    channel: str,
    items: bool,
    limit: int | None,
    at: int | str | None,
    db: str,
    as_json: bool,
) -> None:
    """List who wrote a channel, and what each write changed inside a list, dict or text.

    With a path, such as terms.tax.parts[0], list only the writes that changed what is there.
    For a file of the thread's workspace, list the calls that changed it, each with its diff. Write
    ./FILE if a channel has the same name.
    """
    if limit is None:
        limit = 0 if as_json else _WRITES_SHOWN
    with open_to_read(db) as log:
        if items:
            _print_items(debug.blame_items(log, thread, channel, at=at), as_json)
            return
        asked = limit + 1 if limit else None
        if _names_a_file(log, thread, channel, at):
            changes = debug.blame_file(log, thread, channel, at=at, limit=asked)
            print_file_writes(changes[-limit:], as_json)
            count = len(changes)
            if not as_json:
                _say_how_to_undo(changes, thread, db)
        else:
            writes = debug.blame(log, thread, channel, at=at, limit=asked)
            _print_writes(writes[-limit:], as_json)
            count = len(writes)
    if 0 < limit < count:
        output.remark(f"These are the last {limit:,} writes. For all, pass --limit 0.")


def _say_how_to_undo(changes: list[debug.FileWrite], thread: str, db: str) -> None:
    """Of the thread's own last change, unless a rewind has come after it."""
    last = next((each for each in reversed(changes) if each.by != "person"), None)
    if last and last.by != "rewind":
        line = command_line("rewind --keep-edits", thread, db=db, at=last.before)
        output.remark(f"To undo that call of step {last.step}, and all later calls:\n  {line}")


def _names_a_file(log: Log, thread: str, name: str, at: int | str | None) -> bool:
    """A name such as notes.txt may also be a path in a channel. A recorded file wins over that."""
    reader = read_thread(log, thread)
    folded = reader.outline().fold(at).thread
    if folded.workspace is None or name in (channels := folded.top.channels.cells):
        return False
    is_path = any(name.startswith((f"{each}.", f"{each}[")) for each in channels)
    return not is_path or bool(FileChanges(reader).of_file(name, folded.position))


def _print_writes(writes: list[debug.ChannelWrite], as_json: bool) -> None:
    if as_json:
        output.json_lines(map(_write_data, writes))
    elif writes:
        rows = (
            (*(("", "", "") if number else _origin(write)), line)
            for write in writes
            for number, line in enumerate(_wrote_lines(write))
        )
        output.table(rows, header=("step", "node", "version", "wrote"))
    else:
        output.remark("Nothing has written that channel.")


def _wrote_lines(write: debug.ChannelWrite) -> list[str]:
    """What changed inside the value, or else the value: a first one, or a short text."""
    from eventgraph.debug.comparison import difference_lines  # Slow to import.

    if write.value is UNSET:
        return [f"- {preview(write.before, VALUE_CHARS_MAX)}"]
    is_brief = isinstance(write.value, str) and len(write.value) <= _BRIEF_TEXT_CHARS
    found = debug.write_differences(write) if write.before and not is_brief else None
    if found is None:
        lines = [preview(write.value, VALUE_CHARS_MAX)]
    else:
        lines = list(difference_lines(found[:_DIFFERENCES_SHOWN])) or ["= no change"]
        if (more := len(found) - _DIFFERENCES_SHOWN) > 0:
            lines.append(f"… {more:,} more")
    return ["Replace " * write.replace + lines[0], *lines[1:]]


def _print_items(items: list[debug.Item], as_json: bool) -> None:
    if as_json:
        for item in items:
            origin = {name: getattr(item.write, name, None) for name in _ORIGIN_FIELDS}
            output.json_line({"index": item.index, "value": value_data(item.value), **origin})
    else:
        rows = (
            (str(item.index), *_origin(item.write), preview(item.value, VALUE_CHARS_MAX))
            for item in items
        )
        output.table(rows, header=("item", "step", "node", "version", "value"))


def _origin(write: debug.ChannelWrite | None) -> tuple[str, str, str]:
    return (
        (str(write.step), _writer(write), str(write.version)) if write else ("", "(initial)", "0")
    )


def _writer(write: debug.ChannelWrite) -> str:
    return f"({write.source})" if write.node is None else task_name(write.node, write.send)


def _write_data(write: debug.ChannelWrite) -> dict[str, Any]:
    data = structs.asdict(write)
    del data["before"], data["value"], data["path"]
    data |= sides_data(value=write.value)
    if write.path:
        data |= {"path": list(write.path), **sides_data(before=write.before)}
    if (found := debug.write_differences(write)) is not None:
        data["differences"] = list(map(difference_data, found))
    return data
