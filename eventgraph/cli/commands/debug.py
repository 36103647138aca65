"""Commands that explain recorded runs: replay, vary, compare, measure and check them."""

from __future__ import annotations

import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from functools import partial
from inspect import iscoroutinefunction
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec
from msgspec import UNSET, structs

from eventgraph import CorruptLog, Engine, Log, UnknownThread, debug
from eventgraph.cli import output, params
from eventgraph.cli.files import file_diff_data, print_file_diffs, print_file_writes
from eventgraph.cli.hints import command_line
from eventgraph.cli.opening import import_graph, open_to_read, open_to_write
from eventgraph.cli.output import ExitStatus
from eventgraph.cli.params import read_json, read_values
from eventgraph.cli.printing import whole_lines
from eventgraph.cli.running import WatchedRun
from eventgraph.cli.views import (
    VALUE_CHARS_MAX,
    bill_data,
    brief,
    say_how_to_get_prices,
    status_cell,
    step_cells,
)
from eventgraph.core.codec.shapes import is_text
from eventgraph.core.events import task_name
from eventgraph.debug.costs import Bill, dollars
from eventgraph.debug.revisions import FileChanges
from eventgraph.debug.text import duration, names, preview, value_data
from eventgraph.debug.workflows import call_text, outcome_text, step_data
from eventgraph.engine.outcomes import fault_of
from eventgraph.log.access import read_thread
from eventgraph.log.locations import is_url

if TYPE_CHECKING:
    from eventgraph.strict import Finding


def _parse_steps(text: str) -> dict[str, int]:
    match = re.fullmatch(r"(\d+)|(\d*)\.\.(\d*)", text)
    if not match:
        raise ValueError(f"{text!r} is not a step or a range such as 3, 3..7, 3.. or ..7.")
    bounds = {"first": match[1] or match[2], "last": match[1] or match[3]}
    return {name: int(bound) for name, bound in bounds.items() if bound}


@click.command("replay")
@params.graph
@click.argument(
    "target",
    metavar="[THREAD|FILE]",
    required=False,
    shell_complete=params.complete_threads_or_files,
)
@click.option("--all", "every", is_flag=True, help="Every thread of a graph with this one's name.")
@click.option("--step", "steps", type=_parse_steps, metavar="N|A..B", help="Only these steps.")
@click.option("--node", metavar="NAME", help="Only this node, or this subgraph.")
@click.option(
    "--pdb", is_flag=True, help="Debug the failure or, with --step or --node, each task that runs."
)
@params.db
@params.as_json
def replay_command(
    graph: str,
    target: str | None,
    every: bool,
    steps: dict[str, int] | None,
    node: str | None,
    pdb: bool,
    db: str,
    as_json: bool,
) -> None:
    """Run today's code against a recorded thread or an export, and show the first difference.

    Model replies, tool results, effects and answers come from the log, which is not written.
    Code outside effects runs, but may not use the network, start a program or change a file.
    The exit status is 0 if it matches, and 1 if not.
    """
    if every == (target is not None):
        raise click.UsageError("Give a THREAD, an export FILE or --all, and only one of them.")
    steps_through = pdb and (steps is not None or node is not None)
    narrowing: dict[str, Any] = {**(steps or {}), "node": node}
    wrap = _stop_inside if steps_through else None
    loaded, status = import_graph(graph), ExitStatus.OK
    is_export = target is not None and _is_export(target, db)
    with debug.open_export(str(target)) if is_export else open_to_read(db) as log:
        threads: Sequence[str | None] = [None if is_export else target]
        if every:
            threads = _threads_of(log, loaded.name, narrowing.get("first", 0))
        for thread in threads:
            try:
                with whole_lines():
                    report = debug.replay(loaded, log, thread, wrap=wrap, **narrowing)
            except UnknownThread:
                if every:
                    continue  # It was deleted meanwhile.
                raise
            _print_replay(report, as_json)
            if pdb and not steps_through and report.error:
                _post_mortem(report.error)
            status = status if report.ok else ExitStatus.FAILED
    click.get_current_context().exit(status)


def _is_export(target: str, db: str) -> bool:
    """A thread wins over a file of the same name."""
    if not (os.path.isfile(target) or target.endswith(".jsonl")):  # noqa: PTH113 - never raises
        return False
    if not is_text(target) or not (is_url(db) or Path(db).exists()):
        return True
    with open_to_read(db) as log:
        return all(info.thread != target for info in log.threads(name_contains=target))


def _threads_of(log: Log, graph: str, step: int) -> list[str]:
    """The graph's threads that have got as far as `step`, oldest first."""
    if infos := log.threads(graph=graph):
        return [info.thread for info in reversed(infos) if info.step + 1 >= step]
    raise click.UsageError(f"No thread follows a graph named {graph!r}.")


def _print_replay(report: debug.ReplayReport, as_json: bool) -> None:
    traceback = fault_of(report.error).traceback if report.error else None
    if not as_json:
        _print_marked(str(report).split("\n"))
        if traceback:
            output.block(brief(traceback))
        return
    divergence, failure = report.divergence, report.failure
    output.json_line(
        {
            "thread": report.thread,
            "ok": report.ok,
            "divergence": divergence and _divergence_data(divergence),
            "failure": failure and {**_place_data(failure), **structs.asdict(failure.fault)},
            "traceback": traceback,
            "tasks": report.tasks,
            "skipped": report.skipped,
        }
    )


def _divergence_data(found: debug.Divergence) -> dict[str, Any]:
    return {
        **_place_data(found),
        "kind": found.kind,
        "summary": found.summary,
        **_sides_data(recorded=found.recorded, replayed=found.replayed),
        "differences": list(map(_difference_data, found.differences)),
    }


def _place_data(place: debug.Divergence | debug.Failure) -> dict[str, Any]:
    data = {"step": place.step, "node": place.node, "path": place.path, "send": place.send}
    data |= {"call": place.call} if place.call else {}
    return data | {"child": place.child} if place.child else data


def _post_mortem(error: Exception) -> None:
    import pdb  # Slow to import.

    pdb.post_mortem(error.__traceback__)


def _stop_inside(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a node, so that the debugger stops as it is entered."""
    from bdb import BdbQuit

    def traced(*args: Any) -> Any:
        sys.settrace(_tracer())
        try:
            return function(*args)
        except BdbQuit:
            raise SystemExit(ExitStatus.FAILED) from None
        finally:
            sys.settrace(None)

    async def traced_async(*args: Any) -> Any:
        sys.settrace(_tracer())
        try:
            return await function(*args)
        except BdbQuit:
            raise SystemExit(ExitStatus.FAILED) from None
        finally:
            sys.settrace(None)

    return traced_async if iscoroutinefunction(function) else traced


def _tracer() -> Callable[..., Any]:
    """`Pdb.runcall` does the same, but cannot await, and takes `quit` for a return of None."""
    import pdb

    debugger = pdb.Pdb()
    debugger.reset()
    return debugger.trace_dispatch


@click.command("whatif")
@params.graph
@params.thread
@click.option(
    "--at",
    type=params.parse_step,
    default="0",
    metavar="STEP",
    help="The step or checkpoint after which things change. Default: 0, the first input.",
)
@click.option("--values", metavar=params.JSON, help="Channel values to set there.")
@click.option("--answer", metavar=params.JSON, help="In place of the next answer.")
@click.option(
    "--result", metavar=params.JSON, help="In place of the next tool's or effect's result."
)
@click.option(
    "--reply", metavar=params.JSON, help="Text or a message, in place of the next model reply."
)
@click.option("--node", metavar="NAME", help="The next answer, result or reply in this node.")
@click.option("--key", metavar="KEY", help="The next result or reply of this effect.")
@params.to
@params.effects
@params.workspace
@params.context
@params.max_steps
@params.renames
@params.db
@params.as_json
def whatif_command(
    graph: str,
    thread: str,
    values: str | None,
    answer: str | None,
    result: str | None,
    reply: str | None,
    workspace: Path | None,
    context: Any,
    max_steps: int | None,
    renames: dict[str, str],
    db: str,
    as_json: bool,
    **change: Any,
) -> None:
    """Fork a thread with one thing changed, and run the fork as an experiment.

    A call that THREAD also made gets its recorded result. Any other runs if it is repeatable, as a
    model call is. If not, the fork pauses and asks. --effect chooses otherwise.
    """
    texts = {"answer": answer, "result": result, "reply": reply}
    change |= {name: read_json(t, f"--{name}") for name, t in texts.items() if t is not None}
    if values is not None:
        change["values"] = read_values(values, "--values")
    with (
        open_to_write(db) as log,
        Engine(import_graph(graph), log) as engine,
        debug.branch_off(log, thread, **change) as branch,
    ):
        stream = partial(engine.stream_resume, branch.thread, **branch.arguments)
        options = as_json, max_steps, renames, context, workspace
        WatchedRun(engine, graph, branch.thread, *options).finish(stream)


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
        _print_marked(difference_lines(each.differences, each.channel))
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
        _print_marked(difference_lines(each.differences[:_DIFFERENCES_SHOWN]))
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
        _print_marked(difference_lines(found))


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
    return {**structs.asdict(diff), "differences": list(map(_difference_data, diff.differences))}


def _diff_data(diff: debug.Diff) -> dict[str, Any]:
    data = {**structs.asdict(diff), "channels": list(map(_with_differences, diff.channels))}
    del data["calls"], data["files"]
    if diff.files:
        data["files"] = list(map(file_diff_data, diff.files))
    return data | {"calls": list(map(step_data, diff.calls))} if diff.calls else data


_WRITES_SHOWN = 1000
_DIFFERENCES_SHOWN = 10
_BRIEF_TEXT_CHARS = 40
_ORIGIN_FIELDS = ("version", "step", "position", "source", "node", "send")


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


@click.command("check")
@params.graph
@click.option("--name", help="The graph's name in the log, if it has been renamed.")
@params.renames
@params.db
@params.as_json
def check_command(
    graph: str, name: str | None, renames: dict[str, str], db: str, as_json: bool
) -> None:
    """List the threads that GRAPH could not continue, why, and what to do.

    No node runs. The exit status is 1 if there are any.
    """
    loaded = import_graph(graph)
    name = loaded.name if name is None else name
    with open_to_read(db) as log:
        found = debug.check(loaded, log, renames=renames, name=name)
        is_known = bool(log.threads(graph=name, limit=1))
    for each in found:
        if as_json:
            output.json_line(asdict(each))
        else:
            output.line(each.thread, status_cell(each.status), "; ".join(each.reasons))
    for remedy in () if as_json else dict.fromkeys(each.remedy for each in found):
        threads = [each.thread for each in found if each.remedy == remedy]
        more = f" and {len(threads) - 3} more" if len(threads) > 3 else ""
        output.remark(f"For {', '.join(threads[:3])}{more}: {remedy}")
    if found:
        click.get_current_context().exit(ExitStatus.FAILED)
    if is_known:
        output.remark(f"It can continue every thread of {name!r}.")
    else:
        output.remark(f"No thread follows a graph named {name!r}. After a rename, pass --name.")


_STATS_HEADER = ("graph", "node", "done", "retries", "failed", "time", "slowest", "in", "out")


@click.command("stats")
@params.threads
@params.db
@params.as_json
def stats_command(threads: tuple[str, ...], db: str, as_json: bool) -> None:
    """Show time, retries, tokens and cost by node, for some threads or for all."""
    with open_to_read(db) as log:
        nodes = debug.stats(log, threads or None)
    if as_json:
        for node in nodes:
            spent = bill_data(Bill(node.usage, node.cost))
            output.json_line({"node": node.path[-1], **structs.asdict(node), **spent})
    else:
        cost = ["cost"] if any(node.cost is not None for node in nodes) else []
        waited = ["waited"] if any(node.waited_seconds for node in nodes) else []
        rows = (
            [
                *_stats_row(node),
                *[duration(node.waited_seconds, precise=True)] * len(waited),
                *[dollars(node.cost)] * len(cost),
            ]
            for node in nodes
        )
        output.table(rows, header=(*_STATS_HEADER, *waited, *cost))
        if any(node.usage.total_tokens for node in nodes):
            say_how_to_get_prices()


def _stats_row(node: debug.NodeStats) -> Sequence[str]:
    counts = map(_number, (node.completed, node.retries + node.model_retries, node.failures))
    times = (duration(each, precise=True) for each in (node.seconds, node.max_seconds))
    tokens = map(_number, (node.usage.input_tokens, node.usage.output_tokens))
    return node.graph, " > ".join(node.path), *counts, *times, *tokens


def _number(count: int | None) -> str:
    return "?" if count is None else f"{count:,}"


@click.command("draw")
@click.argument("thread", required=False, shell_complete=params.complete_threads)
@click.option(
    "--graph",
    metavar="GRAPH",
    shell_complete=params.complete_files,
    help="Draw this graph as declared, not a thread's.",
)
@click.option(
    "--format",
    "language",
    type=click.Choice(["mermaid", "dot"]),
    default="mermaid",
    help="Default: mermaid.",
)
@params.at
@params.db
@params.as_json
def draw_command(
    thread: str | None,
    graph: str | None,
    language: str,
    at: int | str | None,
    db: str,
    as_json: bool,
) -> None:
    """Draw a thread's graph, with the path that it took."""
    if thread is not None and graph is None:
        with open_to_read(db) as log:
            drawing = debug.draw(log, thread, at=at)
    elif graph is not None and (thread, at) == (None, None):
        drawing = debug.draw_graph(import_graph(graph))
    else:
        raise click.UsageError("Give either THREAD, with or without --at, or --graph.")
    if as_json:
        output.json_line(msgspec.to_builtins(drawing))
    else:
        output.block((debug.to_dot if language == "dot" else debug.to_mermaid)(drawing).rstrip())


_FINDING_FIELDS = ("thread", "position", "step", "node", "verdict", "problem", "receipt")
_AUDIT_HEADER = ("call", "step", "node", "verdict", "epoch", "outcome", "model")
_VERDICT_COLOURS = {"verified": "green", "redacted": "yellow"}


@click.command("audit")
@params.thread
@click.option("--requests", is_flag=True, help="With --json, add each rebuilt request.")
@params.db
@params.as_json
@click.pass_context
def audit_command(ctx: click.Context, thread: str, requests: bool, db: str, as_json: bool) -> None:
    """Rebuild each model request from records and epochs, and check it against its receipt.

    Subagents' calls are included. Exits 1 unless every call is verified or redacted, and names
    what is wrong.
    """
    from eventgraph.strict import audit  # It brings asyncio, which `--help` has no need of.

    if requests and not as_json:
        raise click.UsageError("--requests needs --json.")
    lines, ok = [], True
    with open_to_read(db) as log:
        try:
            for finding in audit(log, thread):
                ok &= finding.ok
                lines.append(_finding_data(finding, requests))
        except CorruptLog as error:
            output.error(str(error))
            ok = False
    if as_json:
        output.json_lines(lines)
    elif lines:
        _print_audit(lines)
    elif ok:
        output.line("No model calls.")
    ctx.exit(ExitStatus.OK if ok else ExitStatus.FAILED)


def _finding_data(finding: Finding, with_request: bool) -> dict[str, Any]:
    fields = [*_FINDING_FIELDS, "request"] if with_request else _FINDING_FIELDS
    data: dict[str, Any] = msgspec.to_builtins({name: getattr(finding, name) for name in fields})
    return data


def _print_audit(lines: list[dict[str, Any]]) -> None:
    output.table(map(_audit_row, lines), header=_AUDIT_HEADER)
    for problem in dict.fromkeys(line["problem"] for line in lines if line["problem"]):
        output.line(problem)
    counts = Counter(line["verdict"] for line in lines)
    output.line(", ".join(f"{n:,} {verdict}" for verdict, n in counts.items()))


def _audit_row(line: dict[str, Any]) -> list[str | output.Coloured]:
    receipt, verdict = line["receipt"] or {}, line["verdict"]
    return [
        f"{line['thread']}@{line['position']}",
        str(line["step"]),
        line["node"],
        output.Coloured(verdict, _VERDICT_COLOURS.get(verdict, "red")),
        receipt.get("epoch", "")[:12],
        receipt.get("outcome", ""),
        receipt.get("model", ""),
    ]


# Writes and differences, as several of these commands show them


_SIGN_COLOURS = {"+": "green", "-": "red", "~": "yellow"}


def _print_marked(lines: Iterable[str]) -> None:
    """Print lines, in colour where they begin with the sign of a difference."""
    for text in lines:
        output.line(output.Coloured(text, _SIGN_COLOURS.get(text.lstrip()[:1])))


def _writer(write: debug.ChannelWrite) -> str:
    return f"({write.source})" if write.node is None else task_name(write.node, write.send)


def _write_data(write: debug.ChannelWrite) -> dict[str, Any]:
    data = structs.asdict(write)
    del data["before"], data["value"], data["path"]
    data |= _sides_data(value=write.value)
    if write.path:
        data |= {"path": list(write.path), **_sides_data(before=write.before)}
    if (found := debug.write_differences(write)) is not None:
        data["differences"] = list(map(_difference_data, found))
    return data


def _difference_data(difference: debug.Difference) -> dict[str, Any]:
    sides = _sides_data(before=difference.before, after=difference.after)
    return {"kind": difference.kind, "path": value_data(list(difference.path)), **sides}


def _sides_data(**sides: Any) -> dict[str, Any]:
    """A side that has nothing is left out, since null is a value."""
    return {name: value_data(value) for name, value in sides.items() if value is not UNSET}
