"""Commands that set and list a log's schedules and its shared limits."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import click
import msgspec

from eventgraph import Log, Schedule, SharedLimit
from eventgraph.cli import output, params
from eventgraph.cli.opening import check_is_shared, import_graph, open_to_read, open_to_write
from eventgraph.debug.text import value_data
from eventgraph.debug.timetables import LIMIT_COLUMNS, SCHEDULE_COLUMNS, limit_row, schedule_row
from eventgraph.engine.values import caller_writes
from eventgraph.graph.program import compile_graph


@click.command("schedule")
@click.argument("name")
@click.argument("graph", required=False, shell_complete=params.complete_files)
@click.option("--every", type=float, metavar="SECONDS", help="The time between two ticks.")
@click.option("--cron", metavar="EXPRESSION", help="Such as '0 7 * * MON-FRI'.")
@click.option("--timezone", metavar="ZONE", help="That of --cron. Default: UTC.")
@params.input
@click.option("--thread", metavar="ID", help="Each tick is a turn of it. Default: a new thread.")
@click.option("--until", type=click.DateTime(), metavar="TIME", help="The end, in local time.")
@click.option(
    "--catch-up",
    type=click.Choice(["one", "all", "none"]),
    default="one",
    help="How many missed ticks run. Default: one.",
)
@params.priority
@click.option("--pause", is_flag=True, help="Fire no ticks until --resume.")
@click.option("--resume", is_flag=True, help="Fire again, also in a backup.")
@click.option("--remove", is_flag=True, help="Remove it. Its threads stay.")
@params.db
@params.as_json
def schedule_command(
    name: str,
    graph: str | None,
    input: str | None,
    pause: bool,
    resume: bool,
    remove: bool,
    db: str,
    as_json: bool,
    **options: Any,
) -> None:
    """Have workers run a graph by the clock, or pause, resume or remove that.

    GRAPH is file.py:name or module:name. It replaces a schedule of that name.
    """
    if sum([graph is not None, pause, resume, remove]) != 1:
        raise click.UsageError("Give one of GRAPH, --pause, --resume and --remove.")
    check_is_shared(db)
    if graph is not None:
        imported, values = import_graph(graph), params.read_values(input, "--input")
        caller_writes(compile_graph(imported), values, ignore_unknown=False)
        for location in ":memory:", db:  # So that a refusal creates no log.
            with Log(location) as log:
                schedule = log.schedule(name, imported.name, input=values, **options)
    else:
        _refuse_unused("input", *options)
        with open_to_write(db) as log:
            if remove:
                log.remove_schedule(name)
                return output.report({"removed": name}, f"Removed {name!r}.", as_json=as_json)
            schedule = log.pause_schedule(name) if pause else log.resume_schedule(name)
    return _print_schedules([schedule], as_json=as_json)


@click.command("schedules")
@params.db
@params.as_json
def schedules_command(db: str, as_json: bool) -> None:
    """List the schedules, with their next ticks."""
    with open_to_read(db) as log:
        _print_schedules(log.schedules(), as_json=as_json)


def _print_schedules(schedules: Sequence[Schedule], *, as_json: bool) -> None:
    if as_json:
        output.json_lines(
            msgspec.to_builtins(
                replace(s, input=value_data(s.input), metadata=value_data(s.metadata))
            )
            for s in schedules
        )
    elif schedules:
        output.table(map(schedule_row, schedules), header=SCHEDULE_COLUMNS)
    else:
        output.remark("There are no schedules.")


@click.command("limit")
@click.argument("name")
@click.option("--concurrency", type=int, metavar="N", help="At most N at once.")
@click.option("--calls-per-minute", type=int, metavar="N", help="At most N begin in a minute.")
@click.option("--tokens-per-minute", type=int, metavar="N", help="They spend at most N a minute.")
@click.option("--model", "models", multiple=True, metavar="NAME", help="Cover this model.")
@click.option("--tool", "tools", multiple=True, metavar="NAME", help="Cover this tool.")
@click.option("--step", "steps", multiple=True, metavar="NAME", help="Cover this step or effect.")
@click.option("--node", "nodes", multiple=True, metavar="NAME", help="Cover this node.")
@click.option("--remove", is_flag=True, help="Remove it. Whatever waits for it goes ahead.")
@params.db
@params.as_json
def limit_command(name: str, remove: bool, db: str, as_json: bool, **options: Any) -> None:
    """Set or remove a limit that all threads and workers share.

    Each NAME may be a pattern such as '*', and be given several times.
    """
    check_is_shared(db)
    if remove:
        _refuse_unused(*options)
        with open_to_write(db) as log:
            log.remove_limit(name)
        return output.report({"removed": name}, f"Removed {name!r}.", as_json=as_json)
    for location in ":memory:", db:  # So that a refusal creates no log.
        with Log(location) as log:
            log.limit(name, **options)
            limits = [limit for limit in log.limits() if limit.name == name]
    return _print_limits(limits, as_json=as_json)


@click.command("limits")
@params.db
@params.as_json
def limits_command(db: str, as_json: bool) -> None:
    """List the shared limits, with how much of each is in use."""
    with open_to_read(db) as log:
        _print_limits(log.limits(), as_json=as_json)


def _print_limits(limits: Sequence[SharedLimit], *, as_json: bool) -> None:
    if as_json:
        output.json_lines(map(asdict, limits))
    elif limits:
        output.table(map(limit_row, limits), header=LIMIT_COLUMNS)
    else:
        output.remark("There are no limits.")


def _refuse_unused(*options: str) -> None:
    ctx = click.get_current_context()
    for option in ctx.command.params:
        source = ctx.get_parameter_source(option.name or "")
        if option.name in options and source is click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{option.opts[0]} only applies when setting it.")
