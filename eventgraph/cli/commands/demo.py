"""`eventgraph demo`."""

import encodings
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from eventgraph.cli import completion, options, output
from eventgraph.cli.commands.tui import browse, has_terminal
from eventgraph.cli.exits import Exit
from eventgraph.cli.hints import command_line
from eventgraph.log.positions import new_thread_id


@click.command("demo")
@click.argument(
    "folder",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default=Path(encodings.__file__).parent,
)
@click.option(
    "--db",
    metavar="FILE",
    shell_complete=completion.files,
    help="Keep the log in this file. Default: a temporary one.",
)
@click.option(
    "--report",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Keep the report in this file. Default: a temporary one.",
)
@options.as_json
@click.pass_context
def command(
    ctx: click.Context, folder: Path, db: str | None, report: Path | None, as_json: bool
) -> None:
    """Kill a real run halfway, then recover, answer and fork it.

    The run audits FOLDER, by default a part of Python's standard library, which it only reads.
    In a terminal, the demo ends by opening its log in `eventgraph tui`.
    """
    from eventgraph.examples.demo import play

    scratch = Path(ctx.with_resource(TemporaryDirectory(prefix="eventgraph-demo-")))
    thread = f"demo-{new_thread_id()[:6]}"
    log = db or str(scratch / "demo.db")
    for scene in play(folder, log, report or scratch / "report.txt", thread):
        if as_json:
            output.json_line({"scene": scene.name, "ok": scene.ok, **scene.facts})
        else:
            output.line(output.Cell(f"{scene.name:<7}", "green" if scene.ok else "red"), str(scene))
        if not scene.ok:
            ctx.exit(Exit.FAILED)
    if has_terminal() and not as_json:
        output.remark("Press Enter to browse this log. There, ? is help and q quits.")
        sys.stdin.readline()
        browse(log, thread, graph="eventgraph.examples.audit:graph")
    if db:
        output.remark(f"To see for yourself:\n  {command_line('events', thread, db=db)}")
    else:
        output.remark("The log was temporary. To keep one and look into it, add --db demo.db.")
