"""`eventgraph chat`: a conversation with an agent, at a terminal or through a pipe.

A `ChatSession` keeps no conversation of its own. Before each line that it reads, it looks at the
thread in the log: a finished one takes a message, a paused one an answer, and a broken one is
continued or abandoned. So a chat that was killed goes on as if it had only been left.
"""

import json
import os
import re
import select
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import click
from msgspec.structs import asdict

from eventgraph import (
    Engine,
    EventgraphError,
    Interrupt,
    InvalidArgument,
    InvalidValue,
    Log,
    NodeCompleted,
    NodeProgress,
    NodeRetry,
    Status,
    StreamEvent,
    SubagentEvent,
    SubgraphEvent,
    ThreadState,
    UnknownThread,
    debug,
)
from eventgraph.cli import output, params
from eventgraph.cli.files import listed, say_what_stayed
from eventgraph.cli.hints import command_line
from eventgraph.cli.output import ExitStatus
from eventgraph.cli.views import about_effect, print_state
from eventgraph.core.codec.untyped import plain
from eventgraph.core.events import TOP, Claimed, Rewound, TurnStarted
from eventgraph.core.jsontext import parse_json
from eventgraph.core.state import is_held
from eventgraph.core.status import FINISHED, PAUSED
from eventgraph.debug.text import counted, preview, safe_text, value_data
from eventgraph.log.access import read_thread
from eventgraph.log.views import LATEST, checkpoint_id
from eventgraph.models import (
    Message,
    ToolCall,
    model_calls,
)
from eventgraph.models.messages import as_message

_RECALLED_MESSAGES = 4
_OUTPUT_LINES, _OUTPUT_LINE_CHARS = 10, 200
_COMMANDS = "/undo", "/abandon", "/help", "/quit", "/exit"
_HELP = """\
/undo     With a workspace, take back the last turn and its files. Your own edits stay.
/abandon  Give up a turn that waits for an answer.
/quit     Leave. The same command carries on from here.
Ctrl-C    Stop a reply."""
_LIKE_A_COMMAND = re.compile(r"/[a-z?]+( \d+)?", re.IGNORECASE)

_KEYBOARD_POLL_S = 0.02
_LINE_BYTES_MAX = 2**16


class ChatSession:
    """One person's chat with the engine's graph, on one thread."""

    def __init__(
        self,
        engine: Engine,
        thread: str,
        as_json: bool,
        workspace: Path | None,
        *,
        is_built_in: bool,
    ) -> None:
        self._is_built_in = is_built_in
        self._engine, self._thread, self._as_json = engine, thread, as_json
        self._workspace, self._undone_at = workspace, ""
        self._options: dict[str, Any] = {"children": True, "workspace": workspace}
        self._transcript = _Transcript()
        self._held: deque[str] = deque()
        """The commands that were typed while the agent worked."""

    def run(self) -> ExitStatus:
        """Talk until the person leaves. The exit status is that of the last run."""
        if sys.stdin.isatty():
            with suppress(ImportError):
                import_module("readline")  # Gives `input` line editing and history.
        output.remark(
            f"Thread {self._thread!r} of {self._engine.log.path}. /quit leaves it. See /help."
        )
        if self._workspace:
            output.remark(f"It works in {self._workspace.resolve()}. /undo takes a turn back.")
        if state := self._state():
            self._check_graph()
            self._transcript.recall(state.values)
            if state.status not in FINISHED and not _open_question(state):
                self._go_on(state)
        with suppress(EOFError, KeyboardInterrupt):
            while True:
                try:
                    self._exchange(self._state())
                except _UndoAsked:
                    self._undo()
        state = self._state()
        if state is None or state.checkpoint_id == self._undone_at:
            return ExitStatus.OK
        return ExitStatus.of_run(state.status)

    def _check_graph(self) -> None:
        began_with, ours = self._engine.log.topology(self._thread).name, self._engine.graph.name
        if began_with != ours:
            raise InvalidArgument(
                f"Thread {self._thread!r} is a chat with {began_with!r}, and this agent is "
                f"{ours!r}. Name that graph, or start another chat with --thread."
            )

    def _exchange(self, state: ThreadState | None) -> None:
        if state is None or state.status in FINISHED:
            self._say(self._read_message())
        elif state.status is Status.SUBMITTED:  # A line was typed just as the turn ended.
            self._go_on(state)
        elif waiting := _open_question(state):
            self._ask(state, waiting)
        else:
            output.remark(f"Unfinished ({state.status}). Enter goes on; a new message abandons it.")
            if line := self._read_message():
                self._abandon(state)
                self._say(line)
            else:
                self._go_on(state)

    def _read_message(self) -> str:
        line = _read_line(self._held)
        while self._refuses(line):
            line = _read_line(self._held)
        return line

    def _refuses(self, line: str) -> bool:
        """Say so if the line is a mistyped command. A user's graph may have commands of its own."""
        if self._is_built_in and line not in _COMMANDS and _LIKE_A_COMMAND.fullmatch(line):
            output.error(f"There is no command {line}, so nothing was sent. See /help.")
            return True
        return False

    def _say(self, text: str) -> None:
        if text and text != "/abandon":
            self._follow(self._engine.stream(_said(text), thread=self._thread, **self._options))

    def _steer(self, text: str) -> None:
        if text in _COMMANDS:
            self._held.append(text)
        elif text and not self._refuses(text):
            try:
                self._engine.submit(_said(text), thread=self._thread, if_busy="steer")
            except EventgraphError as error:
                output.error(str(error))

    def _ask(self, state: ThreadState, waiting: Interrupt) -> None:
        question = _put_into_words(waiting)
        output.remark(question.text)
        line = _read_line(self._held)
        if line == "/abandon":
            self._abandon(state)
        elif line:
            try:
                answers = {waiting.id: question.read(line)}
                self._transcript.note_answer(waiting.value, answers[waiting.id])
                self._follow(
                    self._engine.stream_resume(self._thread, answers=answers, **self._options)
                )
            except InvalidValue as error:
                output.error(str(error))

    def _go_on(self, state: ThreadState) -> None:
        engine = self._engine
        for _, task in read_thread(engine.log, self._thread).fold().thread.tasks():
            for asked in task.questions.values():  # It may have been answered elsewhere.
                self._transcript.note_answer(plain(asked.value), plain(asked.answer))
        stream = engine.stream_resume if state.status in PAUSED else engine.stream_recover
        self._follow(stream(self._thread, **self._options))

    def _abandon(self, state: ThreadState) -> None:
        """Give the run up. What the person saw of its reply stays in the conversation."""
        for run in state.queued:  # What was typed to steer it goes with it.
            self._engine.log.cancel(self._thread, run=run)
        self._engine.abandon(self._thread)
        for call in deque(model_calls(self._engine.log, self._thread), maxlen=1):
            if call.partial and call.step > state.step:
                kept = {"role": "assistant", "content": call.partial.content, "partial": True}
                self._engine.update_state(self._thread, {"messages": [kept]})

    def _undo(self) -> None:
        """Take the conversation and the folder back to before the last message."""
        log, thread = self._engine.log, self._thread
        if not (self._state() and (start := _before_last_turn(log, thread))):
            output.remark("There is nothing to undo.")
            return
        try:
            done = debug.rewind(log, thread, start, keep_edits=True, workspace=self._workspace)
        except EventgraphError as error:
            output.error(str(error))
            return
        output.remark(f"The last turn is undone. Files put back: {listed(done.changed)}.")
        say_what_stayed(done, keep_edits=True)
        redo = command_line("rewind --keep-edits", thread, db=log.path, at=done.undo)
        output.remark(f"To have it back:\n  {redo}")
        self._undone_at = (state := log.state(thread)).checkpoint_id
        if self._as_json:
            print_state(self._engine.log, state, as_json=True)

    def _follow(self, events: Generator[StreamEvent, None, None]) -> None:
        """Show a running call. Ctrl-C cancels it. Only a refusal to begin it is raised."""
        began = False
        try:
            with closing(events), suppress(KeyboardInterrupt), ExitStack() as stack:
                for event in events:
                    if not began:
                        stack.enter_context(_taking_typed_lines(self._steer))
                    began = True
                    self._transcript.show(event)
        except EventgraphError as error:
            if not began:
                raise
            self._transcript.end_line()
            output.error(str(error))
        self._transcript.end_line()
        if state := self._state():
            if state.status is Status.COMPLETED:
                self._transcript.conclude(state.values)
            if self._as_json:
                print_state(self._engine.log, state, as_json=True)

    def _state(self) -> ThreadState | None:
        try:
            return self._engine.log.state(self._thread)
        except UnknownThread:
            return None


def _said(text: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}]}


def _open_question(state: ThreadState) -> Interrupt | None:
    return next((waiting for waiting in state.interrupts if waiting.kind != "breakpoint"), None)


def _before_last_turn(log: Log, thread: str) -> str | None:
    """The checkpoint before the last message that no rewind has taken back."""
    standing, is_in_turn = LATEST, False
    for entry in reversed(list(read_thread(log, thread).outline().entries())):
        match entry.event if entry.position <= standing else None:
            case Rewound(to=position):
                standing = position
            case TurnStarted(scope=scope) if scope == TOP:
                is_in_turn = True
            case Claimed() if is_in_turn:
                return checkpoint_id(thread, entry.position - 1)
    return None


class _UndoAsked(Exception):
    """The person has typed /undo, which any prompt takes."""


def _read_line(held: deque[str]) -> str:
    """The next line. Raises `EOFError` when the person leaves."""
    while (line := held.popleft() if held else _typed_line()) == "/help":
        output.remark(_HELP)
    if line in ("/quit", "/exit"):
        raise EOFError
    if line == "/undo":
        raise _UndoAsked
    return line


def _typed_line() -> str:
    return (input("> ") if sys.stdin.isatty() else params.read_line()).strip()


class _Transcript:
    """Shows a conversation: the agent's text on stdout, and all else as remarks."""

    def __init__(self) -> None:
        self._is_mid_line = False
        self._last_text = ""
        self._shown_calls: set[tuple[object, ...]] = set()
        self._edits: dict[tuple[str, str], Any] = {}
        """The arguments that a person gave a call in place of the model's, by its tool and id."""
        self._unended: dict[str, str] = {}
        """The line that each subagent is writing, by its thread. Whole lines do not get mixed."""

    def note_answer(self, question: Any, answer: Any) -> None:
        match question, answer:
            case {"tool": str(tool), "call_id": str(id)}, {"arguments": arguments}:
                self._edits[tool, id] = arguments

    def recall(self, values: Mapping[str, Any]) -> None:
        """Show where an earlier session left off."""
        spoken = [m for m in _messages(values) if m.role in ("user", "assistant")]
        for message in [m for m in spoken if m.content or m.media][-_RECALLED_MESSAGES:]:
            output.remark("> " * (message.role == "user") + message.content + _media(message))

    def show(self, event: StreamEvent, steps: tuple[int, ...] = ()) -> None:
        """`steps` are those of the subgraphs that the event is inside."""
        match event:
            case SubgraphEvent():
                self.show(event.event, (*steps, event.step))
            case SubagentEvent():
                self._show_child(event)
            case NodeProgress(value=str(text), send=None):
                self._write(text)
            case NodeCompleted(send=None):
                self.end_line()
            case _:
                self._remark(self._news(event, steps))

    def _show_child(self, child: SubagentEvent) -> None:
        """A subagent's text, calls and retries, on lines that begin with its path."""
        label, text = " > ".join(child.path) + ": ", self._unended.pop(child.thread, "")
        match child.event:
            case NodeProgress(value=str(piece), send=None):
                text, _, self._unended[child.thread] = (text + piece).rpartition("\n")
            case event:
                text = f"{text}\n{self._news(event, (child.thread,))}"
        for line in text.splitlines():
            self._remark(line and label + line)

    def _news(self, event: StreamEvent, within: tuple[object, ...]) -> str:
        """A remark on a retry or on a tool call that has ended. Empty for any other event."""
        match event:
            case NodeProgress(value={"retry": {"error": error, "wait": float(wait) | int(wait)}}):
                return f"[The model failed, and is tried again in {wait:.1f} s: {error}]"
            case NodeRetry():
                return f"[{event.node} failed, and is tried again: {event.cause}]"
            case NodeCompleted(send=int(send)):
                return self._call(event.state, (*within, event.step, send))
        return ""

    def _remark(self, text: str) -> None:
        if text:
            self.end_line()
            output.remark(text)

    def conclude(self, values: Mapping[str, Any]) -> None:
        """Show the answer, if it came from the log or from a model that does not stream."""
        for last in _messages(values)[-1:]:
            if last.role == "assistant" and last.content != self._last_text:
                self._write(last.content)
                self.end_line()
            if last.partial:
                output.remark("[The reply was cut off by the token limit or a filter.]")
        self._last_text = ""

    def end_line(self) -> None:
        if self._is_mid_line:
            click.echo()
        self._is_mid_line = False

    def _write(self, text: str) -> None:
        self._last_text = self._last_text + text if self._is_mid_line else text
        self._is_mid_line = True
        click.echo(safe_text(text), nl=False)

    def _call(self, state: Mapping[str, Any], task: tuple[object, ...]) -> str:
        # A resume streams the step's finished tasks again, and each is shown only once.
        if isinstance(call := state.get("tool_call"), ToolCall) and task not in self._shown_calls:
            self._shown_calls.add(task)
            lasts = (value[-1] for value in state.values() if isinstance(value, list) and value)
            results = (m for m in lasts if isinstance(m, Message) and m.role == "tool")
            notes = (_outcome(call, message) for message in results)
            arguments = self._edits.pop((call.name, call.id), call.arguments)
            return f"[{call.name} {preview(arguments)}]{''.join(notes)}"
        return ""


def _outcome(call: ToolCall, result: Message) -> str:
    """A tool's error or its media. Of a shell command, the end of its output and its status."""
    if call.name != "shell":
        return f" {preview(result.content)}" if result.is_error else _media(result)
    lines = result.content.splitlines()
    shown = [line[:_OUTPUT_LINE_CHARS] for line in lines[-_OUTPUT_LINES:]]
    if hidden := len(lines) - len(shown):
        shown.insert(0, f"({counted(hidden, 'earlier line')})")
    return "".join(f"\n  | {line}" for line in shown)


def _media(message: Message) -> str:
    return "".join(f" {preview(asdict(media))}" for media in message.media)


def _messages(values: Mapping[str, Any]) -> list[Message]:
    return [as_message(message) for message in values.get("messages") or ()]


# Putting an agent's open question to the person


class _ChatQuestion(NamedTuple):
    text: str
    read: Callable[[str], Any]
    """Turns a typed line into the answer. Raises `InvalidValue` if the line is no answer."""


def _put_into_words(waiting: Interrupt) -> _ChatQuestion:
    if about := about_effect(waiting, _whole):
        choices = (
            "r to run it for real, or d [RESULT] to go on as if it was done"
            if is_held(waiting.value)
            else "r to run it again, or d [RESULT] if it was done"
        )
        return _ChatQuestion(f"{about}\n{choices}", _parse_settlement)
    match waiting.value:
        case {"tool": name, "arguments": arguments, "call_id": _}:
            reason = f" ({waiting.value['reason']})" if "reason" in waiting.value else ""
            return _ChatQuestion(
                f"Approve {name} {_whole(arguments)}?{reason}\n"
                "y to run it, a to always run this tool in this chat, n [REASON] to reject it, "
                "or e JSON to run it with other arguments",
                _parse_approval,
            )
        case str(text):
            return _ChatQuestion(text, _json_or_text)
    return _ChatQuestion(_whole(waiting.value), _json_or_text)


def _parse_approval(line: str) -> Any:
    match _words(line):
        case "y" | "yes", "":
            return True
        case "a" | "always", "":
            return "always"
        case "n" | "no", reason:
            return {"reject": reason} if reason else False
        case "e" | "edit", arguments:
            return {"arguments": parse_json(arguments, "The edit")}
    raise InvalidValue("Answer y, a, n or e.")


def _parse_settlement(line: str) -> Any:
    match _words(line):
        case "r" | "retry", "":
            return "retry"
        case "d" | "done", result:
            return {"result": _json_or_text(result or "Done.")}
    raise InvalidValue("Answer r or d.")


def _json_or_text(line: str) -> Any:
    try:
        return parse_json(line, "The answer")
    except InvalidValue:
        return line


def _words(line: str) -> tuple[str, str]:
    first, _, rest = line.partition(" ")
    return first.lower().rstrip(","), rest.strip()


def _whole(value: Any) -> str:
    """The value as JSON, never cut short, since nobody can approve what they were not shown."""
    return json.dumps(value_data(value), ensure_ascii=False)


@contextmanager
def _taking_typed_lines(take: Callable[[str], None]) -> Iterator[None]:
    """During the block, `take` gets each line that is typed, on another OS thread. Ctrl-D is /quit.

    A pipe's lines are a script, each meant for the prompt that comes next, so they are left alone.
    """
    if sys.platform == "win32" or not sys.stdin.isatty():
        yield
        return
    ended, keyboard = threading.Event(), sys.stdin.fileno()

    def listen() -> None:
        while not ended.is_set():
            if select.select([keyboard], [], [], _KEYBOARD_POLL_S)[0]:
                if not (typed := os.read(keyboard, _LINE_BYTES_MAX)):
                    return take("/quit")
                take(typed.decode(sys.stdin.encoding, errors="replace").strip())
        return None

    (listener := threading.Thread(target=listen, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        listener.join()
