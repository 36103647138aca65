"""Commands that write a thread's recorded files into a folder."""

from pathlib import Path

import click

from eventgraph import debug
from eventgraph.cli import output, params
from eventgraph.cli.hints import command_line
from eventgraph.cli.opening import open_to_read, open_to_write
from eventgraph.debug.text import counted, safe_line


@click.command("checkout")
@params.thread
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@params.at
@params.db
@params.as_json
def checkout_command(
    thread: str, folder: Path, at: int | str | None, db: str, as_json: bool
) -> None:
    """Write a thread's files, now or at an earlier step, into a new or empty folder."""
    with open_to_read(db) as log:
        place = log.state(thread, at=at).checkpoint_id
        written = debug.checkout(log, thread, folder, at=place)
        count = len(log.files(thread, at=place))
    facts = {"thread": thread, "checkpoint_id": place, "folder": str(written), "files": count}
    output.report(facts, f"Wrote {counted(count, 'file')} to {written}.", as_json=as_json)


@click.command("rewind")
@params.thread
@click.option(
    "--at",
    type=params.parse_step,
    required=True,
    metavar="STEP",
    help="The step number or checkpoint id to go back to.",
)
@params.workspace
@params.db
@params.as_json
def rewind_command(
    thread: str, at: int | str, workspace: Path | None, db: str, as_json: bool
) -> None:
    """Take a thread's state and its folder back together.

    What the folder holds is recorded first, so a rewind can be undone by another. Ignored and
    secret files are left alone.
    """
    with open_to_write(db) as log:
        done = debug.rewind(log, thread, at, workspace=workspace)
    if as_json:
        facts = {"undo": done.undo, "changed": done.changed, "kept": done.kept}
        output.json_line({"thread": thread, "folder": str(done.folder), **facts})
        return
    output.line(f"Rewound {thread}, and {counted(len(done.changed), 'file')} in {done.folder}.")
    output.table([f"  {path}"] for path in done.changed)
    for path in done.kept:
        output.remark(f"Left alone, as ignored or unreadable: {safe_line(path)}")
    output.remark(f"To undo this:\n  {command_line('rewind', thread, db=db, at=done.undo)}")
