"""Opening a log, so that a command which is refused creates none."""

import os
import re
import sys
import traceback
from datetime import UTC, datetime, timedelta
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import click
from click.shell_completion import CompletionItem

import eventgraph
from eventgraph import Engine, EventgraphError, Graph, InvalidArgument, InvalidValue, Log, Status
from eventgraph.cli import output
from eventgraph.core.codec.shapes import is_text
from eventgraph.core.errors import suggest
from eventgraph.core.jsontext import parse_json
from eventgraph.debug.files import expanded
from eventgraph.debug.text import preview
from eventgraph.engine.writing import caller_writes
from eventgraph.graph.program import compile_graph
from eventgraph.log.locations import is_url
from eventgraph.log.views import check_thread_id
from eventgraph.log.waiting import Target, target_of

# What a shell offers for an argument. It imports no graph, and reaches no server.


_THREADS_MAX = 200
_NEEDS_NO_QUOTES = re.compile(r"\w[\w@%+./-]*")


def files(_ctx: click.Context, _parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, type="file")]


def statuses(_ctx: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
    return [status.value for status in Status if status.startswith(typed)]


def threads(ctx: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
    """The latest ones. Bash inserts an offer as it is, so ids that need quotes are left out."""
    if is_url(db := ctx.params["db"]):
        return []
    try:
        with Log(db, readonly=True) as log:
            found = log.threads(name_contains=typed or None, limit=_THREADS_MAX)
    except EventgraphError:
        return []
    names = (info.thread for info in found)
    return [name for name in names if name.startswith(typed) and _NEEDS_NO_QUOTES.fullmatch(name)]


def threads_or_files(
    ctx: click.Context, parameter: click.Parameter, typed: str
) -> list[str] | list[CompletionItem]:
    return threads(ctx, parameter, typed) or files(ctx, parameter, typed)


def rejoined(words: list[str]) -> list[str]:
    """Bash hands `flow.py:graph` over as three words, and `--db=FILE` too."""
    joined: list[str] = []
    for word in words:
        if len(joined) > 1 and joined[-1] in (":", "="):
            joined[-2:] = ["".join([*joined[-2:], word])]
        else:
            joined.append(word)
    return joined


# JSON arguments: the text itself, `@file`, or `-` for standard input.


def read_json(argument: str, name: str) -> Any:
    """The value of a JSON argument. `name`, such as "--answer", stands for it in errors."""
    if argument == "-":
        return parse_json(sys.stdin.buffer.read() if sys.stdin else b"", "Standard input")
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


def _read_file(path: str, name: str) -> bytes:
    try:
        return expanded(path).read_bytes()  # No shell expands a ~ that follows the @.
    except OSError as error:
        raise InvalidArgument(f"{name} cannot read {path!r}: {error.strerror}.") from None


# Options that several commands share.


DB_VARIABLE = "EVENTGRAPH_DB"
DB_DEFAULT = "eventgraph.db"

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def age(text: str) -> datetime:
    """An option's `type`: the moment that lies `text`, such as "90m", in the past."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", text.strip())
    if not match:
        raise ValueError(f"{text!r} is not an age such as 30s, 10m, 2h, 7d or 4w.")
    try:
        return datetime.now(UTC) - timedelta(**{_UNITS[match[2]]: float(match[1])})
    except OverflowError:
        raise ValueError(f"{text!r} is too long ago.") from None


def place(text: str) -> int | str:
    return int(text) if re.fullmatch(r"-?\d+", text) else text


def _rename(text: str) -> tuple[str, str]:
    old, _, new = text.partition("=")
    if not (old and new):
        raise ValueError(f"{text!r} is not of the form OLD=NEW.")
    return old, new


def _effect_choice(text: str) -> tuple[str, Any]:
    """Keys and JSON may both hold "=", so the text is split where a choice begins."""
    if match := re.fullmatch(r"(.+?)=(live|held|recorded|\{.*|@.+)", text, re.DOTALL):
        key, choice = match.groups()
        return key, choice if choice.isalpha() else read_json(choice, "--effect")
    raise ValueError(
        f"""{text!r} is not KEY=live, KEY=held, KEY=recorded or KEY='{{"result": ...}}'."""
    )


def _reserve_stdout(ctx: click.Context, _option: click.Parameter, as_json: bool) -> bool:
    if as_json and not ctx.resilient_parsing:  # Completions go to stdout too.
        output.reserve_stdout(ctx)
    return as_json


db = click.option(
    "--db",
    metavar="FILE|URL",
    envvar=DB_VARIABLE,
    default=DB_DEFAULT,
    shell_complete=files,
    help=f"The log. Default: ${DB_VARIABLE}, else {DB_DEFAULT}.",
)
as_json = click.option(
    "--json", "as_json", is_flag=True, callback=_reserve_stdout, help="Print JSON, and only JSON."
)
at = click.option(
    "--at", type=place, metavar="STEP", help="A step number or checkpoint id. Default: the end."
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
    type=_rename,
    metavar="OLD=NEW",
    multiple=True,
    callback=lambda _ctx, _option, pairs: dict(pairs),
    help="A node, channel or reducer renamed since the thread last ran. Repeatable.",
)
effects = click.option(
    "--effect",
    "effects",
    type=_effect_choice,
    metavar="KEY=CHOICE",
    multiple=True,
    callback=lambda _ctx, _option, pairs: dict(pairs),
    help='live, held, recorded, or {"result": JSON} for a stub. The KEY * is every other '
    "unrepeatable effect. Repeatable.",
)


# Importing the graph that a GRAPH argument names.


_OUR_FOLDER = Path(eventgraph.__file__).parent


def import_graph(spec: str) -> Graph:
    """The graph at `file.py:name` or `module:name`. Raises `InvalidArgument` for any fault."""
    source, _, name = spec.rpartition(":")
    if not (source and name):
        raise InvalidArgument(
            f"GRAPH is file.py:name or module:name, such as flow.py:graph, not {spec!r}."
        )
    module = _load(source)
    if isinstance(found := getattr(module, name, None), Graph):
        return found
    graphs = [key for key, value in vars(module).items() if isinstance(value, Graph)]
    hint = suggest(name, graphs) if graphs else "It has no Graph at its top level."
    if hasattr(module, name):
        raise InvalidArgument(f"{spec} is of type {type(found).__name__}, not Graph. {hint}")
    raise InvalidArgument(f"{source} has no {name!r}. {hint}")


def _load(source: str) -> ModuleType:
    path = Path(source)
    is_file = path.suffix == ".py" or path.name != source
    sys.path.insert(0, str(Path.cwd()))
    if is_file and not path.is_file():
        near = [str(file) for file in path.parent.glob("*.py")]
        hint = suggest(source, near) if near else "Check the path."
        raise InvalidArgument(f"There is no file {source!r}. {hint}")
    try:
        return _run_file(path.resolve()) if is_file else import_module(source)
    except (Exception, SystemExit) as error:
        raise InvalidArgument(f"{source} cannot be imported.\n{_briefly(error)}") from error


def _run_file(path: Path) -> ModuleType:
    """Run it as Python runs a script, beside its siblings, but as a module of its package."""
    root, packages = path.parent, list[str]()
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, packages = root.parent, [root.name, *packages]
    sys.path[:0] = [str(root), str(path.parent)]
    name = ".".join([*packages, path.stem])
    while name in sys.modules:  # A file called json.py must not replace json.
        name += "_"
    module = sys.modules[name] = ModuleType(name)  # Type hints are resolved through sys.modules.
    module.__file__, module.__package__ = str(path), ".".join(packages)
    # Cached bytecode would hide a mend of the same length that was made within a second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _briefly(error: BaseException) -> str:
    """The error, under the first and the last line of the user's code that led to it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_theirs(frame)]
    ends = traceback.format_list(frames[:1] + frames[1:][-1:])
    return "".join([*ends, *traceback.format_exception_only(error)]).rstrip()


def _is_theirs(frame: traceback.FrameSummary) -> bool:
    path = Path(frame.filename)
    return path.is_file() and path.parent.name != "importlib" and _OUR_FOLDER not in path.parents


# Opening a log, so that a command which is refused creates none.


def open_to_read(db: str) -> Log:
    return Log(db, readonly=True)


def open_to_write(db: str) -> Log:
    open_to_read(db).close()  # Raises for a missing file, which a writer would create.
    return Log(db)


def open_to_run(graph: Graph, db: str, input: Any, thread: str | None) -> Engine:
    if not os.path.lexists(db):
        if thread is not None:
            check_thread_id(thread)
        caller_writes(compile_graph(graph), input, ignore_unknown=False)
    return Engine(graph, db)


def check_is_shared(db: str) -> None:
    if db == ":memory:":
        raise InvalidArgument("No other process can see a log in memory. Name a file or a URL.")


def question_named(log: Log, thread: str, interrupt: str | None) -> Target:
    """The thread and the question that a THREAD argument and --interrupt name."""
    target = target_of(log._threads, thread)
    if interrupt is not None and target.question not in (None, interrupt):
        raise click.UsageError(f"{thread!r} and --interrupt name different questions. Give one.")
    return target if interrupt is None else Target(target.thread, interrupt)
