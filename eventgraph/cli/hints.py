"""The next command to type."""

import os
import shlex
from collections.abc import Iterable
from contextlib import suppress

from eventgraph import Interrupt, InvalidArgument, Status, ThreadInfo, ThreadState
from eventgraph.cli import options, output
from eventgraph.core.state import is_held
from eventgraph.core.status import BROKEN, PAUSED
from eventgraph.debug.phrases import has_passed
from eventgraph.debug.text import safe_line
from eventgraph.log.locations import shown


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
        return shown(db) == shown(os.environ.get(options.DB_VARIABLE) or options.DB_DEFAULT)
    return False


def _takes_an_answer(waiting: Interrupt) -> bool:
    return waiting.kind != "breakpoint" and not has_passed(waiting.deadline)


def _quote(word: str) -> str:
    if safe_line(word) == word:
        return shlex.quote(word)
    plain = set(range(0x20, 0x7F)) - set(b"\\'")
    escaped = (chr(byte) if byte in plain else f"\\{byte:03o}" for byte in os.fsencode(word))
    return f"$'{''.join(escaped)}'"
