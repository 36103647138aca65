"""`eventgraph replay`."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import asdict

from eventgraph import Log, debug
from eventgraph.cli import completion, options, output
from eventgraph.cli.exits import Exit
from eventgraph.cli.failures import brief
from eventgraph.cli.findings import difference_data, print_marked, sides_data
from eventgraph.cli.graphs import import_graph
from eventgraph.cli.logs import open_to_read
from eventgraph.core.codec.shapes import is_text
from eventgraph.engine.stepping.outcomes import fault_of
from eventgraph.log.locations import is_url

if TYPE_CHECKING:
    from eventgraph.debug import Divergence, Failure, ReplayReport


def _steps(text: str) -> dict[str, int]:
    match = re.fullmatch(r"(\d+)|(\d*)\.\.(\d*)", text)
    if not match:
        raise ValueError(f"{text!r} is not a step or a range such as 3, 3..7, 3.. or ..7.")
    bounds = {"first": match[1] or match[2], "last": match[1] or match[3]}
    return {name: int(bound) for name, bound in bounds.items() if bound}


@click.command("replay")
@click.argument("graph", shell_complete=completion.files)
@click.argument(
    "target", metavar="[THREAD|FILE]", required=False, shell_complete=completion.threads_or_files
)
@click.option("--all", "every", is_flag=True, help="Every thread of a graph with this one's name.")
@click.option("--step", "steps", type=_steps, metavar="N|A..B", help="Only these steps.")
@click.option("--node", metavar="NAME", help="Only this node, or this subgraph.")
@click.option(
    "--pdb", is_flag=True, help="Debug the failure or, with --step or --node, each task that runs."
)
@options.db
@options.as_json
def command(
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
    from eventgraph.cli import debugger  # pdb is slow to import.

    if every == (target is not None):
        raise click.UsageError("Give a THREAD, an export FILE or --all, and only one of them.")
    steps_through = pdb and (steps is not None or node is not None)
    narrowing: dict[str, Any] = {**(steps or {}), "node": node}
    wrap = debugger.stop_inside if steps_through else None
    loaded, status = import_graph(graph), Exit.OK
    is_export = target is not None and _is_export(target, db)
    with debug.open_export(str(target)) if is_export else open_to_read(db) as log:
        threads: Sequence[str | None] = [None if is_export else target]
        if every:
            threads = _threads_of(log, loaded.name, narrowing.get("first", 0))
        for thread in threads:
            report = debug.replay(loaded, log, thread, wrap=wrap, **narrowing)
            _print(report, as_json)
            if pdb and not steps_through and report.error:
                debugger.post_mortem(report.error)
            status = status if report.ok else Exit.FAILED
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
    """Those that have got as far as `step`, oldest first."""
    if infos := log.threads(graph=graph):
        return [info.thread for info in reversed(infos) if info.step + 1 >= step]
    raise click.UsageError(f"No thread follows a graph named {graph!r}.")


def _print(report: "ReplayReport", as_json: bool) -> None:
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
            "failure": failure and {**_place_data(failure), **asdict(failure.fault)},
            "traceback": traceback,
            "tasks": report.tasks,
            "skipped": report.skipped,
        }
    )


def _divergence_data(found: "Divergence") -> dict[str, Any]:
    return {
        **_place_data(found),
        "kind": found.kind,
        "summary": found.summary,
        **sides_data(recorded=found.recorded, replayed=found.replayed),
        "differences": list(map(difference_data, found.differences)),
    }


def _place_data(place: "Divergence | Failure") -> dict[str, Any]:
    data = {"step": place.step, "node": place.node, "path": place.path, "send": place.send}
    return data | {"child": place.child} if place.child else data
