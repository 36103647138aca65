"""Commands that look after a log: check it, copy it, and erase parts of it."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from datetime import datetime
from typing import Any

import click

from eventgraph import InvalidArgument, debug
from eventgraph.cli import output, params
from eventgraph.cli.opening import open_to_read, open_to_write
from eventgraph.cli.output import ExitStatus
from eventgraph.cli.views import status_cell
from eventgraph.core.status import FINISHED
from eventgraph.debug.files import select_threads
from eventgraph.debug.text import ago, counted, safe_line
from eventgraph.log.locations import is_url
from eventgraph.log.store import NotErased


@click.command("verify")
@params.db
@params.as_json
def verify_command(db: str, as_json: bool) -> None:
    """Check every hash, and every cache against a fresh fold.

    Exits 1 if anything is wrong, and names the first bad event of each damaged thread.
    """
    with open_to_read(db) as log, output.progress_bar("Verifying") as progress:
        found = debug.verify(log, progress=progress)
    sentence = (
        f"The log is sound: {counted(found.threads, 'thread')}, {counted(found.events, 'event')}."
    )
    _report_problems(found.problems, asdict(found), sentence, as_json=as_json)


@click.command("rebuild")
@params.db
@params.as_json
def rebuild_command(db: str, as_json: bool) -> None:
    """Make the snapshots, the thread list and the search index anew.

    No event changes. Exits 1 if a thread is too damaged to fold.
    """
    with open_to_write(db) as log, output.progress_bar("Rebuilding") as progress:
        problems = debug.rebuild(log, progress=progress)
    _report_problems(problems, {}, "The caches are rebuilt.", as_json=as_json)


def _report_problems(
    problems: Sequence[debug.Problem], data: dict[str, Any], if_none: str, *, as_json: bool
) -> None:
    """Print the problems and exit 1, or print `if_none`."""
    if as_json:
        output.json_line({"ok": not problems, **data, "problems": list(map(asdict, problems))})
    else:
        for sentence in [problem.message for problem in problems] or [if_none]:
            output.line(sentence)
    if problems:
        click.get_current_context().exit(ExitStatus.FAILED)


@click.command("backup")
@click.argument("file", shell_complete=params.complete_files)
@params.overwrite
@params.db
@params.as_json
def backup_command(file: str, overwrite: bool, db: str, as_json: bool) -> None:
    """Copy the log to FILE, while runs go on.

    The copy is a log itself, in one file. Workers leave its threads until `eventgraph takeup`.
    """
    with open_to_read(db) as log:
        debug.backup(log, file, overwrite=overwrite)
    output.report({"file": file}, f"Copied the log to {file}.", as_json=as_json)


@click.command("restore")
@click.argument("file", shell_complete=params.complete_files)
@params.yes
@params.db
@params.as_json
def restore_command(file: str, yes: bool, db: str, as_json: bool) -> None:
    """Put the backup FILE in place of the log, which is kept beside it.

    The backup is verified first. It is refused while any program has the log open, and for a log
    on PostgreSQL, which is restored with the server's own tools.
    """
    if not (yes or is_url(db) or is_url(file)):
        output.confirm(f"Replace the log {db!r} with the backup {file!r}?")
    with output.progress_bar("Verifying") as progress:
        done = debug.restore(file, db, progress=progress)
    data = {"file": file, "threads": done.threads, "kept": done.kept and str(done.kept)}
    sentence = f"Restored {counted(done.threads, 'thread')} from {file}."
    if done.kept:
        sentence += f" What it replaced is kept as {done.kept}."
    output.report(data, sentence, as_json=as_json)
    if not as_json:
        output.remark("Workers leave its unfinished threads until `eventgraph takeup --all`.")


@click.command("delete")
@params.thread
@params.yes
@params.db
@params.as_json
def delete_command(thread: str, yes: bool, db: str, as_json: bool) -> None:
    """Erase a thread that is not running, with its subagents' threads. Its forks stay whole."""
    with open_to_write(db) as log, _failing_unless_erased():
        if not yes:
            for info in select_threads(log, thread):
                output.confirm(f"Delete {thread!r}, which is {info.status} at step {info.step}?")
        log.delete(thread)
    output.report({"deleted": thread}, f"Deleted {thread!r}.", as_json=as_json)
    _say_what_a_server_keeps(db)


@click.command("prune")
@click.option(
    "--older-than",
    "before",
    type=params.parse_age,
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
@params.dry_run
@params.yes
@params.db
@params.as_json
def prune_command(
    before: datetime, statuses: tuple[str, ...], dry_run: bool, yes: bool, db: str, as_json: bool
) -> None:
    """Delete old threads, and shrink the file. Their forks stay whole."""
    with (open_to_read if dry_run else open_to_write)(db) as log, _failing_unless_erased():
        if not (yes or dry_run):
            doomed = debug.prune(log, before=before, statuses=statuses, dry_run=True).threads
            if doomed:
                output.confirm(f"Delete {counted(len(doomed), 'thread')}? --dry-run lists them.")
        done = debug.prune(log, before=before, statuses=statuses, dry_run=dry_run)
    if dry_run and not as_json:
        output.table((t.thread, status_cell(t.status), ago(t.updated)) for t in done.threads)
    data = {
        "threads": [info.thread for info in done.threads],
        "bytes_before": done.bytes_before,
        "bytes_after": done.bytes_after,
        "dry_run": dry_run,
    }
    output.report(data, _pruning_sentence(done, dry_run), as_json=as_json)
    if done.threads and not dry_run:
        _say_what_a_server_keeps(db)


def _pruning_sentence(done: debug.Pruning, dry_run: bool) -> str:
    threads = counted(len(done.threads), "thread")
    if dry_run:
        return f"Would delete {threads}."
    before, after = done.bytes_before / 1e6, done.bytes_after / 1e6
    return f"Deleted {threads}. The log had {before:,.1f} MB, and has {after:,.1f} MB."


_SECRET_BYTES_MAX = 2**16
_LEFT_ON_SERVER = (
    "No event holds the secret any more, but the server's WAL, replicas and backups may. Only the "
    "server's owner can erase those, so treat the secret as exposed."
)


# Click would repeat a stray argument in its error, and that argument is likely the secret.
@click.command(
    "redact", context_settings={"allow_extra_args": True, "ignore_unknown_options": True}
)
@params.dry_run
@params.yes
@params.db
@params.as_json
@click.pass_context
def redact_command(ctx: click.Context, dry_run: bool, yes: bool, db: str, as_json: bool) -> None:
    """Remove a secret from every thread, and from the file's bytes.

    The secret is read from a prompt, or from one line on standard input. Exits 1 if no event
    holds it, if a workspace's file still does, or if old bytes may remain: a reader held them
    back, or the log is on a server.
    """
    if ctx.args:
        raise click.UsageError(
            "redact takes only the options in --help. Give the secret at the prompt or on standard "
            "input, since others can see a command line, and your shell's history keeps it."
        )
    with (open_to_read if dry_run else open_to_write)(db) as log:
        secret = _read_secret()
        if not (yes or dry_run):
            with output.progress_bar("Searching") as progress:
                found = debug.redact(log, secret, dry_run=True, progress=progress)
            output.confirm(
                f"Rewrite {_extent(found)}, and erase the old bytes? It cannot be undone."
            )
        with _failing_unless_erased(), output.progress_bar("Searching") as progress:
            done = debug.redact(log, secret, dry_run=dry_run, progress=progress)
    data = {"positions": done.positions, "erased": done.erased, "dry_run": dry_run}
    data |= {"files": done.files} if done.files else {}
    if done.positions or as_json:
        verb = "Would redact" if dry_run else "Redacted"
        output.report(data, f"{verb} {_extent(done)}.", as_json=as_json)
    if not done.positions:
        erased = " The bytes of earlier redactions and deletions are erased." * done.erased
        output.error(
            f"No event holds that text. If you expected one to, check its spelling.{erased}"
        )
        ctx.exit(ExitStatus.FAILED)
    if done.files:
        output.error("Remove the secret from these files too, or the next run records it again:")
        for file in done.files:
            output.remark(f"  {safe_line(file)}")
    if not (dry_run or done.erased):
        output.error(_LEFT_ON_SERVER)
    if not dry_run and (done.files or not done.erased):
        ctx.exit(ExitStatus.FAILED)


def _read_secret() -> str:
    if sys.stdin.isatty():
        return str(click.prompt("Secret", hide_input=True, err=True)).strip()
    data = sys.stdin.buffer.read(_SECRET_BYTES_MAX + 1)
    if len(data) > _SECRET_BYTES_MAX:
        raise InvalidArgument(
            f"Standard input has more than {_SECRET_BYTES_MAX:,} bytes, and must have one line: "
            "the secret. Redact a longer one in parts. Nothing was changed."
        )
    try:  # A guessed code page could give other text than the secret, which would then be missed.
        lines = data.decode(json.detect_encoding(data)).strip().splitlines()
    except UnicodeError:
        raise InvalidArgument(
            "Standard input is not UTF-8 or UTF-16 text. Save it as UTF-8, or type the secret at "
            "the prompt. Nothing was changed."
        ) from None
    if len(lines) != 1:
        raise InvalidArgument(
            f"Standard input has {len(lines)} lines, and must have one: the secret. "
            "Redact a longer one line by line. Nothing was changed."
        )
    return lines[0]


def _extent(redaction: debug.Redaction) -> str:
    events = sum(map(len, redaction.positions.values()))
    return f"{counted(events, 'event')} in {counted(len(redaction.positions), 'thread')}"


@contextmanager
def _failing_unless_erased() -> Iterator[None]:
    """Bytes that stay in the file are no mistake of the caller's, so the command exits 1."""
    try:
        yield
    except NotErased as error:
        output.error(str(error))
        click.get_current_context().exit(ExitStatus.FAILED)


def _say_what_a_server_keeps(db: str) -> None:
    if is_url(db):
        output.remark("The server's files, WAL, replicas and backups may still hold the bytes.")
