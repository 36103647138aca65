"""Commands that move threads into and out of a log."""

import json
import sys
from dataclasses import asdict
from pathlib import Path

import click

from eventgraph import Log, debug
from eventgraph.cli import output, params
from eventgraph.cli.hints import say_why_copies_wait
from eventgraph.cli.opening import import_object, open_to_read, open_to_write
from eventgraph.debug.exports import LINE_CHARS_MAX
from eventgraph.debug.text import counted, record_data

_SQLITE_HEADER = b"SQLite format 3\0"


@click.command("export")
@params.threads
@click.option(
    "-o",
    "--output",
    "file",
    metavar="FILE",
    shell_complete=params.complete_files,
    help="Write the JSON Lines to this file.",
)
@click.option(
    "--sqlite",
    metavar="FILE",
    shell_complete=params.complete_files,
    help="Write flat, searchable tables to a new database.",
)
@click.option("--otlp", metavar="URL", help="Send traces to this OpenTelemetry collector.")
@params.overwrite
@params.db
@params.as_json
def export_command(
    threads: tuple[str, ...],
    file: str | None,
    sqlite: str | None,
    otlp: str | None,
    overwrite: bool,
    db: str,
    as_json: bool,
) -> None:
    """Print a thread as JSON Lines, for `import` and `replay`.

    --sqlite and --otlp take any number of threads, and all of them if none is named.
    """
    if sum(target is not None for target in (file, sqlite, otlp)) > 1:
        raise click.UsageError("Give only one of --output, --sqlite and --otlp.")
    if sqlite is None and otlp is None and len(threads) != 1:
        raise click.UsageError("Name one THREAD, or pass --sqlite or --otlp.")
    with open_to_read(db) as log:
        if sqlite is not None:
            _to_sqlite(log, threads, sqlite, overwrite, as_json)
        elif otlp is not None:
            _to_otlp(log, threads, otlp, as_json)
        elif file is not None and file != "-":
            _to_file(log, threads[0], file, overwrite, as_json)
        else:
            _to_stdout(log, threads[0], as_json)


def _to_stdout(log: Log, thread: str, as_json: bool) -> None:
    with output.progress_bar("Exporting", shown=not sys.stdout.isatty()) as progress:
        lines = debug.export_lines(log, thread, progress=progress)
        if as_json:
            for line in lines:
                output.json_line(json.loads(line))
        elif sys.stdout.isatty():
            for line in lines:
                output.line(line.decode().rstrip())
        else:
            output.raw_json_lines(lines)


def _to_file(log: Log, thread: str, file: str, overwrite: bool, as_json: bool) -> None:
    with output.progress_bar("Exporting") as progress:
        debug.export_thread(log, thread, file, overwrite=overwrite, progress=progress)
    output.report(
        {"thread": thread, "file": file}, f"Exported {thread!r} to {file}.", as_json=as_json
    )


def _to_sqlite(
    log: Log, threads: tuple[str, ...], file: str, overwrite: bool, as_json: bool
) -> None:
    with output.progress_bar("Exporting") as progress:
        done = debug.export_sqlite(
            log, file, threads or None, overwrite=overwrite, progress=progress
        )
    sentence = f"Exported {counted(len(done), 'thread')} to {file}."
    output.report({"threads": len(done), "file": file}, sentence, as_json=as_json)


def _to_otlp(log: Log, threads: tuple[str, ...], url: str, as_json: bool) -> None:
    with output.progress_bar("Sending") as progress:
        spans = debug.export_otlp(log, url, threads or None, progress=progress)
    output.report({"spans": spans}, f"Sent {counted(spans, 'span')}.", as_json=as_json)


@click.command("import")
@click.argument("file", type=click.Path(exists=True, dir_okay=False))
@click.option("--to", metavar="ID", help="The new thread. Default: the exported one's name.")
@click.option(
    "--max-line-chars",
    type=click.IntRange(1),
    default=LINE_CHARS_MAX,
    metavar="N",
    help=f"Refuse a longer line. Default: {LINE_CHARS_MAX:,}.",
)
@click.option(
    "--app",
    metavar="FILE:NAME",
    help="A compiled LangGraph app, to show its delta channels.",
)
@params.db
@params.as_json
def import_command(
    file: str, to: str | None, max_line_chars: int, app: str | None, db: str, as_json: bool
) -> None:
    """Add an exported thread to the log, or all threads of a LangGraph SqliteSaver file.

    Each comes whole or not at all. The log is created if it is missing. A name that is taken is
    refused.
    """
    if _is_database(Path(file)):
        if to is not None:
            raise click.UsageError("LangGraph's threads keep their names, so leave --to out.")
        _import_checkpoints(file, app, db, as_json)
        return
    if app is not None:
        raise click.UsageError("--app is only for a file of LangGraph's SqliteSaver.")
    with Log(db) as log, output.progress_bar("Importing") as progress:
        info = debug.import_thread(
            log, file, to=to, max_line_chars=max_line_chars, progress=progress
        )
    sentence = f"Imported {info.thread!r}: {info.status}, at step {info.step}."
    output.report(record_data(info), sentence, as_json=as_json)
    if not as_json:
        say_why_copies_wait([info], db=db)


def _is_database(path: Path) -> bool:
    """A pipe is not looked into, since it can be read only once."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER


def _import_checkpoints(file: str, app: str | None, db: str, as_json: bool) -> None:
    from eventgraph.integrations.langgraph.importing import check_file, import_checkpoints

    check_file(file)
    graph = None if app is None else import_object(app)
    with Log(db) as log, output.progress_bar("Importing") as progress:
        done = import_checkpoints(log, file, graph=graph, progress=progress)
    sentence = (
        f"Imported {counted(len(done.imported), 'thread')}, and checked "
        f"{counted(done.checkpoints, 'checkpoint')} against {file}."
    )
    if done.present:
        sentence += f" The log had {len(done.present):,} already."
    output.report(asdict(done), sentence, as_json=as_json)
    for thread, reason in () if as_json else done.refused.items():
        output.remark(f"Left out {thread!r}: {reason}")
    if done.refused:
        sys.exit(1)


@click.command("takeup")
@params.threads
@click.option("--all", "every", is_flag=True, help="Every copy, as after restoring a backup.")
@params.db
@params.as_json
def takeup_command(threads: tuple[str, ...], every: bool, db: str, as_json: bool) -> None:
    """Let workers continue threads of an import or a backup.

    Workers leave such copies, since the originals may do the same work.
    """
    if bool(threads) == every:
        raise click.UsageError("Name the threads, or pass --all, but not both.")
    with open_to_write(db) as log:
        names = [info.thread for info in debug.take_up(log, threads or None)]
    output.report(
        {"threads": names}, f"Took up {counted(len(names), 'unfinished thread')}.", as_json=as_json
    )
