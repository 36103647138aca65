"""How threads look to people."""

import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from msgspec import UNSET, structs

import eventgraph
from eventgraph import Interrupt, InvalidArgument, Log, Status, ThreadInfo, ThreadState
from eventgraph.cli import arguments, output
from eventgraph.cli.output import Cell, Exit
from eventgraph.core.codec.untyped import plain
from eventgraph.core.events import Claimed, Dispatch, TaskFailed
from eventgraph.core.state import is_held
from eventgraph.core.status import BROKEN, PAUSED
from eventgraph.debug import ChannelWrite, Difference
from eventgraph.debug.files import OnProgress
from eventgraph.debug.text import (
    SECONDS,
    clock,
    has_passed,
    names,
    preview,
    record_data,
    safe_line,
    value_data,
)
from eventgraph.log.locations import is_url, shown
from eventgraph.log.store import NotErased

if TYPE_CHECKING:
    from eventgraph.debug import Problem


# How threads look to people.


_VALUE_CHARS_MAX = 200
_QUESTION_CHARS_MAX = 4000
_COLOURS = {Exit.OK: "green", Exit.FAILED: "red", Exit.PAUSED: "yellow"}


def print_state(state: ThreadState, *, as_json: bool) -> None:
    if as_json:
        output.json_line(record_data(state))
        return
    output.line(state.thread, status_cell(state.status), *_facts(state))
    output.table((f"  {name}", _sized(value)) for name, value in state.values.items())
    for waiting in state.interrupts:
        title = Cell(f"{waiting.kind.capitalize()} {waiting.id}", "yellow")
        output.line(title, asker(waiting), question(waiting, _QUESTION_CHARS_MAX))


@cache
def status_cell(status: Status) -> Cell:
    is_neutral = status in (Status.RUNNING, Status.SUBMITTED, Status.ABANDONED)
    return Cell(status.value, None if is_neutral else _COLOURS[Exit.of_run(status)])


def copy_mark(info: ThreadInfo) -> str:
    return f"copy from {info.copied}" if info.copied else ""


def asker(waiting: Interrupt) -> str:
    return " > ".join(waiting.path)


def question(waiting: Interrupt, chars_max: int = _VALUE_CHARS_MAX) -> str:
    return "" if waiting.kind == "breakpoint" else preview(waiting.value, chars_max)


def ago(time: datetime) -> str:
    """Such as "3m ago", or "in 2h" for a time to come."""
    seconds = (datetime.now(UTC) - time).total_seconds()
    for unit, size in SECONDS.items():
        if seconds >= size:
            return f"{seconds // size:.0f}{unit} ago"
        if -seconds >= size:
            return f"in {-seconds / size:.0f}{unit}"
    return "now"


def deadline(time: datetime | None) -> str:
    return f"{clock(time)} ({ago(time)})" if time else ""


def _facts(state: ThreadState) -> Iterable[str]:
    yield f"step {state.step}"
    if state.next_nodes:
        yield f"next: {names(state.next_nodes)}"
    if state.deadline:
        yield f"until {deadline(state.deadline)}"
    if state.usage.total_tokens:
        yield f"{state.usage.total_tokens:,} tokens"


def _sized(value: Any) -> str:
    """A preview, led by the value's size if it was cut. A list then shows its newest item."""
    text = preview(value, _VALUE_CHARS_MAX)
    if text.endswith("…") and isinstance(value, list) and len(value) > 1:
        return f"({len(value):,} items) […, {preview(value[-1], _VALUE_CHARS_MAX)}]"
    if text.endswith("…") and isinstance(value, str | list | dict):
        return f"({len(value):,} {'characters' if isinstance(value, str) else 'items'}) {text}"
    return text


# How the debugging commands show writes and differences, to people and as JSON.


_SIGN_COLOURS = {"+": "green", "-": "red", "~": "yellow"}


def print_marked(lines: Iterable[str]) -> None:
    """Print lines, in colour where they begin with the sign of a difference."""
    for text in lines:
        output.line(Cell(text, _SIGN_COLOURS.get(text.lstrip()[:1])))


def writer(write: ChannelWrite) -> str:
    if write.node is None:
        return f"({write.source})"
    return write.node if write.send is None else f"{write.node}[{write.send}]"


def write_data(write: ChannelWrite) -> dict[str, Any]:
    return {**structs.asdict(write), "value": value_data(write.value)}


def difference_data(difference: Difference) -> dict[str, Any]:
    sides = sides_data(before=difference.before, after=difference.after)
    return {"kind": difference.kind, "path": value_data(list(difference.path)), **sides}


def sides_data(**sides: Any) -> dict[str, Any]:
    """A side that has nothing is left out, since null is a value."""
    return {name: value_data(value) for name, value in sides.items() if value is not UNSET}


# How a failure looks to people: where it was raised, and in which Sends.


_SENDS_MAX = 10
_INPUT_CHARS_MAX = 200
_OUR_FOLDER = re.escape(f"{Path(eventgraph.__file__).parent}{os.sep}")
_OUR_FRAME = rf'  File "{_OUR_FOLDER}(?!examples).*\n(?:    .*\n)*'
_CONTEXTLIB_FRAME = r'  File ".*contextlib\.py", .*\n(?:    .*\n)*'
_OUR_FRAMES = re.compile(rf"^{_OUR_FRAME}(?:{_OUR_FRAME}|{_CONTEXTLIB_FRAME})*", re.MULTILINE)


def print_fault(log: Log, state: ThreadState) -> None:
    if fault := state.error:
        cause = brief(fault.traceback) or str(fault)
        output.block("\n".join([cause, *failed_sends(log, state)]))


def brief(traceback: str) -> str:
    """With one line in place of each run of eventgraph's own frames."""
    return _OUR_FRAMES.sub("  ... in eventgraph (--json has these frames)\n", traceback).rstrip()


def failed_sends(log: Log, state: ThreadState) -> list[str]:
    """A line for each Send that failed in the last call, with its input and its error."""
    if state.error is None:
        return []
    lines = [
        f"{send.node}[{failed.send}] {_input(send)} failed with {failed.error.type}"
        for send, failed in _failed_sends(log, state)
    ]
    if len(lines) > _SENDS_MAX:
        lines[_SENDS_MAX:] = [f"{len(lines) - _SENDS_MAX:,} more failed."]
    return lines


def _input(send: Dispatch) -> str:
    return preview({write.channel: plain(write.value) for write in send.input}, _INPUT_CHARS_MAX)


def _failed_sends(log: Log, state: ThreadState) -> Iterator[tuple[Dispatch, TaskFailed]]:
    replayed, _ = log._threads.load(log._threads.lineage(state.thread), state.checkpoint_id)
    thread = replayed.thread
    unsaved = {
        (scope, index): (send, task.position)
        for scope, frame in sorted(thread.frames.items())
        for index, send in enumerate(frame.sends())
        if (task := frame.send_tasks.get(index)) and task.result is None
    }
    if not unsaved:
        return
    failures: dict[tuple[int, int | None], TaskFailed] = {}
    for entry in log.scan(state.thread, after=min(began for _, began in unsaved.values())):
        if entry.position > thread.position:
            break
        match entry.event:
            case Claimed():
                failures.clear()
            case TaskFailed(scope=scope, send=int(index)) as failed if (scope, index) in unsaved:
                if entry.position > unsaved[scope, index][1]:  # Else it is an earlier step's.
                    failures[scope, index] = failed
    yield from ((send, failures[key]) for key, (send, _) in unsaved.items() if key in failures)


# The next command to type.


def command_line(name: str, *arguments: str, db: str, **flags: str) -> str:
    """An `eventgraph` command that can be pasted into a shell. It holds no password."""
    if not _is_default(db):
        flags = {"db": shown(db), **flags}
    named = [word for flag, value in flags.items() for word in (f"--{flag}", value)]
    dashed = any(argument.startswith("-") for argument in arguments)
    words = [*named, "--", *arguments] if dashed else [*arguments, *named]
    return " ".join(["eventgraph", name, *map(_quote, words)])


def say_how_to_go_on(state: ThreadState, *, db: str, graph: str = "GRAPH") -> None:
    """Remark on the command that continues the thread, if one does."""

    def say(advice: str, name: str, target: str = state.thread, **flags: str) -> None:
        output.remark(f"{advice}:\n  {command_line(name, graph, target, db=db, **flags)}")

    questions = [waiting for waiting in state.interrupts if _takes_an_answer(waiting)]
    if questions:
        first = questions[0]
        advice, answer = "To answer, with your answer in place of JSON", "JSON"
        if first.kind == "effect" and is_held(first.value):
            advice = """To give the held effect a result (to run it for real, answer '"retry"')"""
            answer = '{"result": JSON}'
        elif first.kind == "effect":
            advice = """To run the effect again (if it did happen, answer '{"result": ...}')"""
            answer = '"retry"'
        question = f"{state.thread}:{first.id}"
        if state.status is Status.RUNNING:
            output.remark(f"{advice}:\n  {command_line('answer', question, answer, db=db)}")
        else:
            say(advice, "resume", question, answer=answer)
    elif state.status is Status.FAILED:
        say("Mend the cause, then", "recover")
    elif state.status in BROKEN:
        say("To go on", "recover")
    elif state.status in (Status.SUBMITTED, Status.SLEEPING):
        say("To go on here, without a worker", "resume")
    elif state.status in PAUSED:
        say("To go on", "resume")


def say_why_copies_wait(threads: Iterable[ThreadInfo], *, db: str) -> None:
    if first := next((info for info in threads if info.copied), None):
        output.remark(
            "Workers leave a copy, since its original may do the same work. Continuing or "
            "answering it takes it up, and so does:\n"
            f"  {command_line('takeup', first.thread, db=db)}"
        )


def _is_default(db: str) -> bool:
    with suppress(InvalidArgument):
        return shown(db) == shown(os.environ.get(arguments.DB_VARIABLE) or arguments.DB_DEFAULT)
    return False


def _takes_an_answer(waiting: Interrupt) -> bool:
    return waiting.kind != "breakpoint" and not has_passed(waiting.deadline)


def _quote(word: str) -> str:
    if safe_line(word) == word:
        return shlex.quote(word)
    plain = set(range(0x20, 0x7F)) - set(b"\\'")
    escaped = (chr(byte) if byte in plain else f"\\{byte:03o}" for byte in os.fsencode(word))
    return f"$'{''.join(escaped)}'"


# What the commands that look after a log share.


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
