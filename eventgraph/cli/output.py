"""All that a command gives back: data on stdout, remarks on stderr, and its exit status.

Stored text may hold a terminal's control characters, so every function here makes them harmless.
With `--json`, stdout is kept for JSON alone, whatever a node prints.
"""

import errno
import io
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple, TextIO

import click
from rich.cells import cell_len, set_cell_size

from eventgraph import InvalidArgument, Status
from eventgraph.core.status import PAUSED
from eventgraph.debug.text import safe_line, safe_text

_JSON_STREAM = "eventgraph.json_stream"
_GAP = "  "
_LAST_COLUMN_CELLS_MIN = 20


class ExitStatus(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    PAUSED = 3

    @classmethod
    def of_run(cls, status: Status) -> "ExitStatus":
        if status is Status.COMPLETED:
            return cls.OK
        return cls.PAUSED if status in PAUSED else cls.FAILED


class Coloured(NamedTuple):
    """Text with a colour, as `click.style` names them."""

    text: str
    colour: str | None = None


class ReaderLeft(click.exceptions.Exit):
    """Stdout is a closed pipe. The command ends quietly."""


def set_up(ctx: click.Context) -> None:
    """Honour NO_COLOR, and escape what the locale cannot encode."""
    if os.environ.get("NO_COLOR"):
        ctx.color = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def reserve_stdout(ctx: click.Context) -> None:
    """Keep stdout for `json_line`. Whatever else prints, child processes too, goes to stderr.

    It is never undone, since a node's thread or an exit handler may print after the command.
    """
    stdout = sys.stdout.fileno()
    ctx.meta[_JSON_STREAM] = ctx.find_root().with_resource(os.fdopen(os.dup(stdout), "w"))
    os.dup2(sys.stderr.fileno(), stdout)


def json_line(data: Any) -> None:
    """One line of ASCII JSON. The command must have been given `--json`."""
    json_lines([data])


def json_lines(records: Iterable[Any]) -> None:
    """Like `json_line` for each, in one write."""
    if text := "\n".join(map(json.dumps, records)):
        _write(text, click.get_current_context().meta[_JSON_STREAM])


def raw_json_lines(lines: Iterable[bytes]) -> None:
    """Lines of JSON in UTF-8, for a file or a pipe."""
    if sys.platform == "win32":  # PowerShell's `>` would garble all but ASCII.
        lines = (f"{json.dumps(json.loads(line))}\n".encode() for line in lines)
    with _writing_to(sys.stdout):
        sys.stdout.buffer.writelines(lines)
        sys.stdout.flush()


def line(*cells: str | Coloured) -> None:
    """One line of data for people."""
    _write(_GAP.join(_styled(_safe(cell)) for cell in cells).rstrip(), sys.stdout)


def block(text: str) -> None:
    """Lines of data for people, such as a traceback."""
    _write(safe_text(text), sys.stdout)


def table(rows: Iterable[Sequence[str | Coloured]], *, header: Sequence[str] = ()) -> None:
    """Aligned columns. Only the last is ever cut, to fit a terminal, so that ids can be copied."""
    titles = [[Coloured(title.upper(), "cyan") for title in header]] if header else []
    if not (lines := [*titles, *rows]):
        return
    *columns, last = zip(*lines, strict=True)
    widths, padded = zip(*map(_padded, columns), strict=True) if columns else ((), ())
    room = _room_after(sum(widths) + len(_GAP) * len(widths))
    ends = {cell: _styled(_cut(_safe(cell), room)) for cell in set(last)}
    cells = zip(*padded, map(ends.__getitem__, last), strict=True)
    _write("\n".join(_GAP.join(row).rstrip() for row in cells), sys.stdout)


def report(data: dict[str, Any], sentence: str, *, as_json: bool) -> None:
    """Say what a command did, as JSON or as a sentence."""
    if as_json:
        json_line(data)
    else:
        line(sentence)


def remark(text: str) -> None:
    click.echo(safe_text(text), err=True)


def error(message: str) -> None:
    click.echo(f"{click.style('Error:', fg='red', bold=True)} {safe_text(message)}", err=True)


def confirm(question: str) -> None:
    """Returns only if a person agrees."""
    if not (sys.stdin and sys.stdin.isatty()):
        raise InvalidArgument(f"{question} There is no terminal to ask on, so pass --yes.")
    click.confirm(safe_line(question), abort=True, err=True)


@contextmanager
def progress_bar(title: str, *, shown: bool = True) -> Iterator[Callable[[int, int], None] | None]:
    """Gives the `progress` of a library call. Nothing is drawn unless stderr is a terminal."""
    if not (shown and sys.stderr.isatty()):
        yield None
        return
    from rich.console import Console  # Slow to import.
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, visible=False)
        yield lambda done, total: bar.update(task, completed=done, total=total, visible=True)


def _padded(column: Sequence[str | Coloured]) -> tuple[int, Iterable[str]]:
    """The column's width and its texts. Most cells repeat, so each is formatted once."""
    safe = {cell: _safe(cell) for cell in set(column)}
    width = max(cell_len(cell.text) for cell in safe.values())
    texts = {
        cell: _styled(Coloured(set_cell_size(text, width), colour))
        for cell, (text, colour) in safe.items()
    }
    return width, map(texts.__getitem__, column)


def _cut(cell: Coloured, room: int | None) -> Coloured:
    if room and cell_len(cell.text) > room:
        return Coloured(set_cell_size(cell.text, room - 1) + "…", cell.colour)
    return cell


def _room_after(cells: int) -> int | None:
    """The width that is left for the last column. Only a terminal limits it."""
    if not sys.stdout.isatty():
        return None
    return max(shutil.get_terminal_size().columns - cells, _LAST_COLUMN_CELLS_MIN)


def _safe(cell: str | Coloured) -> Coloured:
    text, colour = (cell, None) if isinstance(cell, str) else cell
    return Coloured(safe_line(text), colour)


def _styled(cell: Coloured) -> str:
    return click.style(cell.text, fg=cell.colour) if cell.colour else cell.text


def _write(text: str, stream: TextIO) -> None:
    with _writing_to(stream):
        click.echo(text, stream)


@contextmanager
def _writing_to(stream: TextIO) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # What is still buffered would raise again when the stream is closed.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        is_closed_on_windows = sys.platform == "win32" and error.errno == errno.EINVAL
        if isinstance(error, BrokenPipeError) or is_closed_on_windows:
            raise ReaderLeft from None
        message = f"The output cannot be written: {error.strerror}. Send it somewhere else."
        raise click.ClickException(message) from None
