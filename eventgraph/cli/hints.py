"""Hints on stderr that say which command to type next, in a form that can be pasted."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import click

from eventgraph import Interrupt, InvalidArgument, Status, ThreadInfo, ThreadState
from eventgraph.cli import output
from eventgraph.cli.params import DB_DEFAULT, DB_VARIABLE, DB_WAS_LEFT_OUT
from eventgraph.core.quoting import command_for, shell_word
from eventgraph.core.state import is_held
from eventgraph.core.status import BROKEN, PAUSED
from eventgraph.debug.text import takes_an_answer
from eventgraph.log.locations import shown


def command_line(name: str, *arguments: str, db: str, **flags: str) -> str:
    """`command_for`, with a `--db` unless the log is the default one. It holds no password."""
    if not _is_default(db):
        flags = {"db": shown(db), **flags}
    return command_for(name, *arguments, **flags)


def say_how_to_go_on(
    state: ThreadState, *, db: str, graph: str = "GRAPH", needs_context: bool = False
) -> None:
    """Remark on the command that continues the thread, if one does."""
    context = {"context": "CONTEXT"} if needs_context else {}  # Its value may be a secret.

    def say(advice: str, name: str, target: str = state.thread, **flags: str) -> None:
        output.remark(
            f"{advice}:\n  {command_line(name, graph, target, db=db, **flags, **context)}"
        )

    if first := next(filter(takes_an_answer, state.interrupts), None):
        advice, answer = _advice_and_answer(first)
        question = f"{state.thread}:{first.id}"
        if state.status is Status.RUNNING:
            output.remark(f"{advice}:\n  {command_line('answer', question, answer, db=db)}")
        else:
            say(advice, "resume", question, answer=answer)
    elif state.status is Status.FAILED:
        has_failed_sends = state.progress and state.progress.failed
        other_way = " (or, to go on without those Sends, add --skip failed)"
        say(f"Mend the cause{other_way if has_failed_sends else ''}, then", "recover")
    elif state.status in BROKEN:
        say("To go on", "recover")
    elif state.awaits:
        topic = {"topic": state.awaits[0]} if state.awaits[0] else {}
        line = command_line("send", state.thread, "JSON", db=db, **topic)
        output.remark(f"To send it mail, with your message in place of JSON:\n  {line}")
    elif state.status in (Status.SUBMITTED, Status.SLEEPING):
        say("To go on here, without a worker", "resume")
    elif state.status in PAUSED:
        say("To go on", "resume")


def say_how_to_name_a_log(ctx: click.Context) -> None:
    """If the command named none, and the default one is not there."""
    if ctx.meta.get(DB_WAS_LEFT_OUT) and not os.path.lexists(DB_DEFAULT):
        near = min((path.name for path in Path().glob("*.db")), default="FILE")
        output.remark(f"To use another log, add --db {shell_word(near)}, or set ${DB_VARIABLE}.")


def say_why_copies_wait(threads: Iterable[ThreadInfo], *, db: str) -> None:
    if first := next((info for info in threads if info.copied), None):
        say_why_a_copy_waits(first.thread, db=db)


def say_why_a_copy_waits(thread: str, *, db: str) -> None:
    output.remark(
        "Workers leave a copy, since its original may do the same work. Continuing or "
        "answering it takes it up, and so does:\n"
        f"  {command_line('takeup', thread, db=db)}"
    )


def _advice_and_answer(question: Interrupt) -> tuple[str, str]:
    if question.kind != "effect":
        return "To answer, with your answer in place of JSON", "JSON"
    if is_held(question.value):
        advice = """To give the held effect a result (to run it for real, answer '"retry"')"""
        return advice, '{"result": JSON}'
    return """To run the effect again (if it did happen, answer '{"result": ...}')""", '"retry"'


def _is_default(db: str) -> bool:
    with suppress(InvalidArgument):
        return shown(db) == shown(os.environ.get(DB_VARIABLE) or DB_DEFAULT)
    return False
