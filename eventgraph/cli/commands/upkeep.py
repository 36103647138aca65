"""`eventgraph redact`."""

import json
import sys
from dataclasses import asdict
from datetime import datetime

import click

from eventgraph import InvalidArgument
from eventgraph.cli import arguments, output
from eventgraph.cli.arguments import files, open_to_read, open_to_write, threads
from eventgraph.cli.output import Exit
from eventgraph.cli.views import (
    ago,
    confirm,
    count,
    dry_run,
    failing_unless_erased,
    overwrite,
    progress_bar,
    report,
    report_problems,
    say_what_a_server_keeps,
    status_cell,
    yes,
)
from eventgraph.core.status import FINISHED
from eventgraph.debug import Pruning, Redaction, backup, prune, rebuild, redact, verify
from eventgraph.debug.files import select_threads


@click.command("verify")
@arguments.db
@arguments.as_json
def verify_command(db: str, as_json: bool) -> None:
    """Check every hash, and every cache against a fresh fold.

    Exits 1 if anything is wrong, and names the first bad event of each damaged thread.
    """
    with open_to_read(db) as log, progress_bar("Verifying") as progress:
        found = verify(log, progress=progress)
    sentence = (
        f"The log is sound: {count(found.threads, 'thread')}, {count(found.events, 'event')}."
    )
    report_problems(found.problems, asdict(found), sentence, as_json=as_json)


@click.command("rebuild")
@arguments.db
@arguments.as_json
def rebuild_command(db: str, as_json: bool) -> None:
    """Make the snapshots, the thread list and the search index anew.

    No event changes. Exits 1 if a thread is too damaged to fold.
    """
    with open_to_write(db) as log, progress_bar("Rebuilding") as progress:
        problems = rebuild(log, progress=progress)
    report_problems(problems, {}, "The caches are rebuilt.", as_json=as_json)


@click.command("backup")
@click.argument("file", shell_complete=files)
@overwrite
@arguments.db
@arguments.as_json
def backup_command(file: str, overwrite: bool, db: str, as_json: bool) -> None:
    """Copy the log to FILE, while runs go on.

    The copy is a log itself, in one file. Workers leave its threads until `eventgraph takeup`.
    """
    with open_to_read(db) as log:
        backup(log, file, overwrite=overwrite)
    report({"file": file}, f"Copied the log to {file}.", as_json=as_json)


@click.command("delete")
@click.argument("thread", shell_complete=threads)
@yes
@arguments.db
@arguments.as_json
def delete_command(thread: str, yes: bool, db: str, as_json: bool) -> None:
    """Erase a thread that is not running, with its subagents' threads. Its forks stay whole."""
    with open_to_write(db) as log, failing_unless_erased():
        if not yes:
            for info in select_threads(log, thread):
                confirm(f"Delete {thread!r}, which is {info.status} at step {info.step}?")
        log.delete(thread)
    report({"deleted": thread}, f"Deleted {thread!r}.", as_json=as_json)
    say_what_a_server_keeps(db)


@click.command("prune")
@click.option(
    "--older-than",
    "before",
    type=arguments.age,
    metavar="AGE",
    required=True,
    help="Not updated for that long, such as 30d.",
)
@click.option(
    "--status",
    "statuses",
    metavar="STATUS",
    multiple=True,
    default=sorted(map(str, FINISHED)),
    help=f"Repeatable. Default: {', '.join(sorted(FINISHED))}.",
)
@dry_run
@yes
@arguments.db
@arguments.as_json
def prune_command(
    before: datetime, statuses: tuple[str, ...], dry_run: bool, yes: bool, db: str, as_json: bool
) -> None:
    """Delete old threads, and shrink the file. Their forks stay whole."""
    with (open_to_read if dry_run else open_to_write)(db) as log, failing_unless_erased():
        if not (yes or dry_run):
            doomed = prune(log, before=before, statuses=statuses, dry_run=True).threads
            if doomed:
                confirm(f"Delete {count(len(doomed), 'thread')}? --dry-run lists them.")
        done = prune(log, before=before, statuses=statuses, dry_run=dry_run)
    if dry_run and not as_json:
        output.table((t.thread, status_cell(t.status), ago(t.updated)) for t in done.threads)
    data = {
        "threads": [info.thread for info in done.threads],
        "bytes_before": done.bytes_before,
        "bytes_after": done.bytes_after,
        "dry_run": dry_run,
    }
    report(data, _sentence(done, dry_run), as_json=as_json)
    if done.threads and not dry_run:
        say_what_a_server_keeps(db)


def _sentence(done: Pruning, dry_run: bool) -> str:
    threads = count(len(done.threads), "thread")
    if dry_run:
        return f"Would delete {threads}."
    before, after = done.bytes_before / 1e6, done.bytes_after / 1e6
    return f"Deleted {threads}. The log had {before:,.1f} MB, and has {after:,.1f} MB."


_LEFT_ON_SERVER = (
    "No event holds the secret any more, but the server's WAL, replicas and backups may. Only the "
    "server's owner can erase those, so treat the secret as exposed."
)


# Click would repeat a stray argument in its error, and that argument is likely the secret.
@click.command(
    "redact", context_settings={"allow_extra_args": True, "ignore_unknown_options": True}
)
@dry_run
@yes
@arguments.db
@arguments.as_json
@click.pass_context
def redact_command(ctx: click.Context, dry_run: bool, yes: bool, db: str, as_json: bool) -> None:
    """Remove a secret from every thread, and from the file's bytes.

    The secret is read from a prompt, or from one line on standard input. Exits 1 if old bytes
    may remain: a reader held them back, or the log is on a server.
    """
    if ctx.args:
        raise click.UsageError(
            "redact takes only the options in --help. Give the secret at the prompt or on standard "
            "input, since others can see a command line, and your shell's history keeps it."
        )
    with (open_to_read if dry_run else open_to_write)(db) as log:
        secret = _read_secret()
        if not (yes or dry_run):
            with progress_bar("Searching") as progress:
                found = redact(log, secret, dry_run=True, progress=progress)
            confirm(f"Rewrite {_extent(found)}, and erase the old bytes? It cannot be undone.")
        with failing_unless_erased(), progress_bar("Searching") as progress:
            done = redact(log, secret, dry_run=dry_run, progress=progress)
    data = {"positions": done.positions, "erased": done.erased, "dry_run": dry_run}
    report(data, f"{'Would redact' if dry_run else 'Redacted'} {_extent(done)}.", as_json=as_json)
    if not (dry_run or done.erased):
        output.error(_LEFT_ON_SERVER)
        ctx.exit(Exit.FAILED)


def _read_secret() -> str:
    if sys.stdin.isatty():
        return str(click.prompt("Secret", hide_input=True, err=True)).strip()
    data = sys.stdin.buffer.read()
    try:
        lines = data.decode(json.detect_encoding(data)).strip().splitlines()
    except UnicodeDecodeError:
        raise InvalidArgument("Standard input is not UTF-8 or UTF-16 text.") from None
    if len(lines) != 1:
        raise InvalidArgument(
            f"Standard input has {len(lines)} lines, and must have one: the secret. "
            "Redact a longer one line by line. Nothing was changed."
        )
    return lines[0]


def _extent(redaction: Redaction) -> str:
    events = sum(map(len, redaction.positions.values()))
    return f"{count(events, 'event')} in {count(len(redaction.positions), 'thread')}"
