"""What the commands that look after a log share."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from eventgraph import InvalidArgument
from eventgraph.cli import output
from eventgraph.cli.exits import Exit
from eventgraph.debug.progress import OnProgress
from eventgraph.debug.text import safe_line
from eventgraph.log.housekeeping import NotErased
from eventgraph.log.locations import is_url

if TYPE_CHECKING:
    from eventgraph.debug import Problem

yes = click.option("--yes", is_flag=True, help="Do not ask first.")
dry_run = click.option("--dry-run", is_flag=True, help="Only say what would change.")
overwrite = click.option("--overwrite", is_flag=True, help="Replace the file if it exists.")


def confirm(question: str) -> None:
    """Returns only if a person agrees."""
    if not sys.stdin.isatty():
        raise InvalidArgument(f"{question} There is no terminal to ask on, so pass --yes.")
    click.confirm(safe_line(question), abort=True, err=True)


@contextmanager
def progress_bar(title: str, *, shown: bool = True) -> Iterator[OnProgress | None]:
    """Gives the `progress` of a library call. Nothing is drawn unless stderr is a terminal."""
    if not (shown and sys.stderr.isatty()):
        yield None
        return
    from rich.console import Console  # Slow to import.
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, visible=False)
        yield lambda done, total: bar.update(task, completed=done, total=total, visible=True)


def report(data: dict[str, Any], sentence: str, *, as_json: bool) -> None:
    if as_json:
        output.json_line(data)
    else:
        output.line(sentence)


def report_problems(
    problems: Sequence["Problem"], data: dict[str, Any], if_none: str, *, as_json: bool
) -> None:
    """Exits 1 if there are any."""
    if as_json:
        output.json_line({"ok": not problems, **data, "problems": list(map(asdict, problems))})
    else:
        for sentence in [problem.message for problem in problems] or [if_none]:
            output.line(sentence)
    if problems:
        click.get_current_context().exit(Exit.FAILED)


@contextmanager
def failing_unless_erased() -> Iterator[None]:
    """Bytes that stay in the file are no mistake of the caller's, so the command exits 1."""
    try:
        yield
    except NotErased as error:
        output.error(str(error))
        click.get_current_context().exit(Exit.FAILED)


def say_what_a_server_keeps(db: str) -> None:
    if is_url(db):
        output.remark("The server's files, WAL, replicas and backups may still hold the bytes.")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
