"""`eventgraph redact`."""

import json
import sys

import click

from eventgraph import InvalidArgument
from eventgraph.cli import options, output
from eventgraph.cli.exits import Exit
from eventgraph.cli.logs import open_to_read, open_to_write
from eventgraph.cli.upkeep import (
    confirm,
    count,
    dry_run,
    failing_unless_erased,
    progress_bar,
    report,
    yes,
)
from eventgraph.debug import Redaction, redact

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
@options.db
@options.as_json
@click.pass_context
def command(ctx: click.Context, dry_run: bool, yes: bool, db: str, as_json: bool) -> None:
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
