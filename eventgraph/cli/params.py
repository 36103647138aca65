"""The arguments and options that several commands share: how each is read, and completed.

Each is a decorator, so a command's parameters read as its usage line does:

    @click.command("show")
    @params.thread
    @params.at
    @params.db
    @params.as_json
    def show_command(thread, at, db, as_json): ...
"""

import re
import sys
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, BinaryIO

import click
from click.core import ParameterSource
from click.shell_completion import CompletionItem

from eventgraph import EventgraphError, InvalidArgument, InvalidValue, LimitExceeded, Log, Status
from eventgraph.cli import output
from eventgraph.core.codec.shapes import is_text
from eventgraph.core.jsontext import parse_json
from eventgraph.debug.text import preview
from eventgraph.log.locations import is_url
from eventgraph.log.metadata import parse_terms
from eventgraph.log.views import now_us, to_time

DB_VARIABLE = "EVENTGRAPH_DB"
DB_DEFAULT = "eventgraph.db"
DB_WAS_LEFT_OUT = "eventgraph.db_was_left_out"
"""The key in a command's `meta` that says whether the log is the default one."""
JSON = "JSON|@FILE|-"
"""The `metavar` of an option that `read_json` reads."""

INPUT_BYTES_MAX = 2**28
"""Of standard input, of one line of it, and of an @FILE: twice the default size of a value."""

_PIECE_BYTES = 2**20
_STDIN_READER = "eventgraph.stdin_reader"
_AGE_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_THREADS_OFFERED_MAX = 200
_NEEDS_NO_QUOTES = re.compile(r"\w[\w@%+./-]*")


# Reading what was typed


def read_json(argument: str, name: str) -> Any:
    """The value of JSON text, of `@file`, or of `-` for standard input.

    `name`, such as "--answer", stands for the argument in errors.
    """
    if argument == "-":
        return parse_json(read_stdin(name), "Standard input")
    if argument.startswith("@"):
        return parse_json(_read_file(argument[1:], name), f"The file {argument[1:]!r}")
    if argument.lower().endswith(".json"):
        raise InvalidArgument(f"{name} takes JSON. To read it from a file, write @{argument}.")
    if not is_text(argument):
        raise InvalidValue(f"{name} is not UTF-8 text. Put it in a UTF-8 file, and write @FILE.")
    return parse_json(argument, name)


def read_values(argument: str | None, name: str) -> dict[str, Any]:
    """Like `read_json`, for an optional object of channel values."""
    values = {} if argument is None else read_json(argument, name)
    if not isinstance(values, dict):
        raise InvalidValue(
            f'{name} is a JSON object such as {{"channel": "value"}}, not {preview(values, 40)}.'
        )
    return values


def read_stdin(name: str) -> bytes:
    """All of standard input. Only one `name` of a command may have it."""
    first = click.get_current_context().meta.setdefault(_STDIN_READER, name)
    if first != name:
        raise InvalidArgument(f"{first} and {name} cannot both read standard input. Use @FILE.")
    return _read_all(sys.stdin.buffer, "Standard input") if sys.stdin else b""


def read_line() -> str:
    """The next line of standard input that is no terminal. Raises `EOFError` at its end."""
    line = sys.stdin.readline(INPUT_BYTES_MAX + 1) if sys.stdin else ""
    if not line:
        raise EOFError
    if len(line) > INPUT_BYTES_MAX:
        raise _too_long("A line of standard input")
    return line.removesuffix("\n")


def _read_all(file: BinaryIO, what: str) -> bytes:
    pieces, size = [], 0
    while piece := file.read(_PIECE_BYTES):
        if (size := size + len(piece)) > INPUT_BYTES_MAX:
            raise _too_long(what)
        pieces.append(piece)
    return b"".join(pieces)


def _too_long(what: str) -> LimitExceeded:
    return LimitExceeded(
        f"{what} is over the limit of {INPUT_BYTES_MAX:,} bytes. Check what is being sent. Keep "
        "large data in a file, and pass its path.",
        limit=INPUT_BYTES_MAX,
    )


def _read_file(path: str, name: str) -> bytes:
    from eventgraph.debug.files import expanded  # Slow to import.

    try:
        with expanded(path).open("rb") as file:  # No shell expands a ~ that follows the @.
            return _read_all(file, f"The file {path!r}")
    except OSError as error:
        raise InvalidArgument(f"{name} cannot read {path!r}: {error.strerror}.") from None


def parse_age(text: str) -> datetime:
    """The moment that lies `text`, such as "90m", in the past."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", text.strip())
    if not match:
        raise ValueError(f"{text!r} is not an age such as 30s, 10m, 2h, 7d or 4w.")
    try:
        return to_time(now_us()) - timedelta(**{_AGE_UNITS[match[2]]: float(match[1])})
    except OverflowError:
        raise ValueError(f"{text!r} is too long ago.") from None


def parse_step(text: str) -> int | str:
    """A step number, or else a checkpoint id."""
    return int(text) if re.fullmatch(r"-?\d+", text) else text


def _parse_rename(text: str) -> tuple[str, str]:
    old, _, new = text.partition("=")
    if not (old and new):
        raise ValueError(f"{text!r} is not of the form OLD=NEW.")
    return old, new


def _parse_effect_choice(text: str) -> tuple[str, Any]:
    """Keys and JSON may both hold "=", so the text is split where a choice begins."""
    if match := re.fullmatch(r"(.+?)=(live|held|recorded|\{.*|@.+)", text, re.DOTALL):
        key, choice = match.groups()
        return key, choice if choice.isalpha() else read_json(choice, "--effect")
    raise ValueError(
        f"""{text!r} is not KEY=live, KEY=held, KEY=recorded or KEY='{{"result": ...}}'."""
    )


def _read_context(ctx: click.Context, option: click.Parameter, text: str | None) -> Any:
    return None if text is None or ctx.resilient_parsing else read_json(text, option.opts[0])


def _reserve_stdout(ctx: click.Context, _option: click.Parameter, as_json: bool) -> bool:
    if as_json and not ctx.resilient_parsing:  # Completions go to stdout too.
        output.reserve_stdout(ctx)
    return as_json


# Shell completion, which imports no graph and reaches no server


def complete_files(
    _ctx: click.Context, _parameter: click.Parameter, typed: str
) -> list[CompletionItem]:
    return [CompletionItem(typed, type="file")]


def complete_statuses(_ctx: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
    return [status.value for status in Status if status.startswith(typed)]


def complete_threads(ctx: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
    """The latest threads, less those whose ids need quotes, which Bash would not add."""
    if is_url(db := ctx.params["db"]):
        return []
    try:
        with Log(db, readonly=True) as log:
            found = log.threads(name_contains=typed or None, limit=_THREADS_OFFERED_MAX)
    except EventgraphError:
        return []
    names = (info.thread for info in found)
    return [name for name in names if name.startswith(typed) and _NEEDS_NO_QUOTES.fullmatch(name)]


def complete_threads_or_files(
    ctx: click.Context, parameter: click.Parameter, typed: str
) -> list[str] | list[CompletionItem]:
    return complete_threads(ctx, parameter, typed) or complete_files(ctx, parameter, typed)


# The decorators

graph = click.argument("graph", shell_complete=complete_files)
thread = click.argument("thread", shell_complete=complete_threads)
threads = click.argument(
    "threads", metavar="[THREAD]...", nargs=-1, shell_complete=complete_threads
)


def _note_db(ctx: click.Context, _param: click.Parameter, value: str) -> str:
    ctx.meta[DB_WAS_LEFT_OUT] = ctx.get_parameter_source("db") is ParameterSource.DEFAULT
    return value


db = click.option(
    "--db",
    metavar="FILE|URL",
    envvar=DB_VARIABLE,
    default=DB_DEFAULT,
    callback=_note_db,
    shell_complete=complete_files,
    help=f"The log. Default: ${DB_VARIABLE}, else {DB_DEFAULT}.",
)
as_json = click.option(
    "--json", "as_json", is_flag=True, callback=_reserve_stdout, help="Print JSON, and only JSON."
)
at = click.option(
    "--at",
    type=parse_step,
    metavar="STEP",
    help="A step number or checkpoint id. Default: the end.",
)
limit = click.option("--limit", type=click.IntRange(1, 2**31), metavar="N", help="List at most N.")
interrupt = click.option(
    "--interrupt", metavar="ID", help="The question to answer, as in THREAD:ID."
)
max_steps = click.option(
    "--max-steps", type=click.IntRange(0), metavar="N", help="Pause after N more steps."
)
renames = click.option(
    "--rename",
    "renames",
    type=_parse_rename,
    metavar="OLD=NEW",
    multiple=True,
    callback=lambda _ctx, _option, pairs: dict(pairs),
    help="A node, channel or reducer renamed since the thread last ran. Repeatable.",
)
effects = click.option(
    "--effect",
    "effects",
    type=_parse_effect_choice,
    metavar="KEY=CHOICE",
    multiple=True,
    callback=lambda _ctx, _option, pairs: dict(pairs),
    help='live, held, recorded, or {"result": JSON} for a stub. The KEY * is every other '
    "unrepeatable effect. Repeatable.",
)
context = click.option(
    "--context",
    metavar=JSON,
    callback=_read_context,
    help="What nodes get as ctx.context. It is never stored, so give it again to continue the run.",
)
workspace = click.option(
    "--workspace",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="FOLDER",
    help="The folder that the thread works in, whose changes are recorded. It is remembered.",
)
input = click.option(
    "--input", metavar=JSON, help="An object of a workflow's arguments, or of channel values."
)
priority = click.option(
    "--priority", type=int, default=0, metavar="N", help="Workers take higher ones first."
)
to = click.option("--to", metavar="ID", help="The new thread. Default: a random id.")
yes = click.option("--yes", is_flag=True, help="Do not ask first.")
dry_run = click.option("--dry-run", is_flag=True, help="Only say what would change.")
overwrite = click.option("--overwrite", is_flag=True, help="Replace the file if it exists.")


meta = click.option(
    "--meta",
    "metadata",
    multiple=True,
    metavar="KEY=VALUE",
    callback=lambda _context, _parameter, typed: parse_terms(typed),
    help="Of the thread's metadata. Repeat it for more keys.",
)
