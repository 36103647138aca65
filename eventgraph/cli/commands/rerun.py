"""Commands that run code against a recorded thread: as it was, or with one thing changed."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from inspect import iscoroutinefunction
from pathlib import Path
from typing import Any

import click
from msgspec import structs

from eventgraph import Engine, Log, UnknownThread, debug
from eventgraph.cli import output, params
from eventgraph.cli.opening import import_graph, open_to_read, open_to_write
from eventgraph.cli.output import ExitStatus
from eventgraph.cli.params import read_json, read_values
from eventgraph.cli.printing import whole_lines
from eventgraph.cli.running import WatchedRun
from eventgraph.cli.views import (
    brief,
    difference_data,
    print_marked,
    sides_data,
)
from eventgraph.core.codec.shapes import is_text
from eventgraph.engine.outcomes import fault_of
from eventgraph.log.locations import is_url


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
        print_marked(str(report).split("\n"))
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
        **sides_data(recorded=found.recorded, replayed=found.replayed),
        "differences": list(map(difference_data, found.differences)),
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
