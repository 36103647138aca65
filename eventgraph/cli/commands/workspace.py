"""Commands that write a thread's recorded files into a folder."""

from pathlib import Path

import click

from eventgraph import debug
from eventgraph.cli import output, params
from eventgraph.cli.files import listed, say_what_stayed
from eventgraph.cli.hints import command_line
from eventgraph.cli.opening import open_to_read, open_to_write
from eventgraph.debug.text import counted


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
    help="The step number or checkpoint id to go back to. What that step did stays.",
)
@click.option(
    "--keep-edits",
    is_flag=True,
    help="Keep what you have edited by hand since, even in a file that goes back.",
)
@params.workspace
@params.db
@params.as_json
def rewind_command(
    thread: str, at: int | str, keep_edits: bool, workspace: Path | None, db: str, as_json: bool
) -> None:
    """Take a thread's state and its folder back together.

    `eventgraph blame THREAD FILE` finds the call that broke a file, and the checkpoint before it.
    Your own later edits go back too, unless you pass --keep-edits. What the folder holds is
    recorded first, so a rewind can be undone by another. Ignored and secret files are left alone.
    """
    with open_to_write(db) as log:
        place = log.state(thread, at=at).checkpoint_id
        done = debug.rewind(log, thread, at, keep_edits=keep_edits, workspace=workspace)
    if as_json:
        facts = {"undo": done.undo, "changed": done.changed, "kept": done.kept}
        edits = {"hand_edits": done.hand_edits, "conflicts": done.conflicts}
        output.json_line({"thread": thread, "folder": str(done.folder), **facts, **edits})
        return
    output.line(f"Rewound {thread}, and {counted(len(done.changed), 'file')} in {done.folder}.")
    output.table([f"  {path}"] for path in done.changed)
    say_what_stayed(done, keep_edits=keep_edits)
    if not keep_edits and (taken := sorted(set(done.hand_edits) & set(done.changed))):
        again = command_line("rewind --keep-edits", thread, db=db, at=place)
        output.remark(f"Your own edits of {listed(taken)} went back too. To keep them:\n  {again}")
    output.remark(f"To undo this:\n  {command_line('rewind', thread, db=db, at=done.undo)}")
