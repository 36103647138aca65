"""`eventgraph export`."""

import json
import sys

import click

from eventgraph import Log
from eventgraph.cli import completion, options, output
from eventgraph.cli.logs import open_to_read
from eventgraph.cli.upkeep import count, overwrite, progress_bar, report
from eventgraph.debug import export_lines, export_thread


@click.command("export")
@click.argument("threads", metavar="[THREAD]...", nargs=-1, shell_complete=completion.threads)
@click.option(
    "-o",
    "--output",
    "file",
    metavar="FILE",
    shell_complete=completion.files,
    help="Write the JSON Lines to this file.",
)
@click.option(
    "--sqlite",
    metavar="FILE",
    shell_complete=completion.files,
    help="Write flat, searchable tables to a new database.",
)
@click.option("--otlp", metavar="URL", help="Send traces to this OpenTelemetry collector.")
@overwrite
@options.db
@options.as_json
def command(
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
    with progress_bar("Exporting", shown=not sys.stdout.isatty()) as progress:
        lines = export_lines(log, thread, progress=progress)
        if as_json:
            for line in lines:
                output.json_line(json.loads(line))
        elif sys.stdout.isatty():
            for line in lines:
                output.line(line.decode().rstrip())
        else:
            output.raw_json_lines(lines)


def _to_file(log: Log, thread: str, file: str, overwrite: bool, as_json: bool) -> None:
    with progress_bar("Exporting") as progress:
        export_thread(log, thread, file, overwrite=overwrite, progress=progress)
    report({"thread": thread, "file": file}, f"Exported {thread!r} to {file}.", as_json=as_json)


def _to_sqlite(
    log: Log, threads: tuple[str, ...], file: str, overwrite: bool, as_json: bool
) -> None:
    from eventgraph.debug import export_sqlite  # Slow to import.

    with progress_bar("Exporting") as progress:
        done = export_sqlite(log, file, threads or None, overwrite=overwrite, progress=progress)
    sentence = f"Exported {count(len(done), 'thread')} to {file}."
    report({"threads": len(done), "file": file}, sentence, as_json=as_json)


def _to_otlp(log: Log, threads: tuple[str, ...], url: str, as_json: bool) -> None:
    from eventgraph.debug import export_otlp  # Slow to import.

    with progress_bar("Sending") as progress:
        spans = export_otlp(log, url, threads or None, progress=progress)
    report({"spans": spans}, f"Sent {count(spans, 'span')}.", as_json=as_json)
