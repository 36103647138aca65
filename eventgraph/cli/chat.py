"""The loop of a chat. All that it knows of the conversation, it reads from the log."""

import json
import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from importlib import import_module
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import click

from eventgraph import (
    Engine,
    EventgraphError,
    Graph,
    Interrupt,
    InvalidArgument,
    InvalidValue,
    NodeCompleted,
    NodeProgress,
    NodeRetry,
    Status,
    StreamEvent,
    SubgraphEvent,
    ThreadState,
    UnknownThread,
)
from eventgraph.agents import ToolError, create_react_graph, tool
from eventgraph.cli import output
from eventgraph.cli.output import ExitStatus
from eventgraph.cli.views import print_state
from eventgraph.core.jsontext import parse_json
from eventgraph.core.status import FINISHED, PAUSED
from eventgraph.debug.text import decode_text, preview, safe_text, value_data
from eventgraph.models import (
    AnthropicProvider,
    Message,
    OpenAIProvider,
    Provider,
    ToolCall,
    model_calls,
)
from eventgraph.models.messages import as_message

# Read-only tools over one folder. Their docstrings are written for a model.


_RESULT_CHARS_MAX = 8000
_LINE_CHARS_MAX = 1000
_FILE_BYTES_MAX = 10_000_000


class Folder:
    """Shows nothing outside `root`, by any link, and nothing hidden, such as `.env`.

    Nor does it open `log` or its side files: closing them would drop this process's SQLite locks.
    """

    def __init__(self, root: Path, log: Path) -> None:
        self._root, self._log = root.resolve(), log.expanduser().resolve()

    def list_files(self, path: str = ".") -> str:
        """List the files and folders in a folder."""
        folder = self._find(path)
        if not folder.is_dir():
            raise ToolError(f"{path!r} is not a folder.")
        entries = filter(self._is_shown, sorted(folder.iterdir()))
        return _bounded(entry.name + "/" * entry.is_dir() for entry in entries)

    def read_file(self, path: str, first_line: int = 1) -> str:
        """Read a text file, with line numbers. For more of a long one, pass a later first_line."""
        lines = islice(_lines(self._find(path)), max(first_line - 1, 0), None)
        return _bounded(f"{number}: {line}" for number, line in lines)

    def search_files(self, text: str, path: str = ".") -> str:
        """Find the lines that contain some text, in any case, in the files under a folder."""
        return _bounded(self._matches(text.casefold(), self._find(path)))

    def _matches(self, text: str, start: Path) -> Iterator[str]:
        for file in self._files(start):
            with suppress(ToolError):
                for number, line in _lines(file):
                    if text in line.casefold():
                        yield f"{file.relative_to(self._root)}:{number}: {line}"

    def _files(self, start: Path) -> Iterator[Path]:
        if start.is_file():
            yield start
        for parent, folders, files in os.walk(start):
            folders[:] = sorted(name for name in folders if self._is_shown(Path(parent, name)))
            yield from filter(self._is_shown, (Path(parent, name) for name in sorted(files)))

    def _find(self, path: str) -> Path:
        if not self._is_shown(found := self._root / path):
            raise ToolError(f"The folder has no {path!r} that may be read.")
        return found.resolve()

    def _is_shown(self, path: Path) -> bool:
        if not (path.exists() and (real := path.resolve()).is_relative_to(self._root)):
            return False
        is_log = real == self._log or str(real).startswith(f"{self._log}-")
        is_hidden = any(part.startswith(".") for part in real.relative_to(self._root).parts)
        return not (is_log or is_hidden)


def _lines(file: Path) -> Iterator[tuple[int, str]]:
    if not file.is_file() or file.stat().st_size > _FILE_BYTES_MAX:
        raise ToolError(f"{file.name!r} is not a file of up to {_FILE_BYTES_MAX:,} bytes.")
    try:
        data = file.read_bytes()
    except OSError as error:
        raise ToolError(f"{file.name!r} cannot be read: {error.strerror}.") from None
    text = decode_text(data)
    if text is None or "\0" in text:
        raise ToolError(f"{file.name!r} is not text.")
    return enumerate((line.removesuffix("\n") for line in StringIO(text, newline=None)), 1)


def _bounded(lines: Iterable[str]) -> str:
    text = ""
    for line in lines:
        if len(text) > _RESULT_CHARS_MAX:
            return f"{text}(There is more.)"
        text += f"{line[:_LINE_CHARS_MAX]}{'…' * (len(line) > _LINE_CHARS_MAX)}\n"
    return text or "(Nothing.)"


# The agent that chat uses when it is given none.


_HOW_TO_START_A_MODEL = """\
To use a model on this machine, install Ollama, then:
  ollama pull qwen3
  eventgraph chat --base-url http://localhost:11434/v1 --model qwen3
llama.cpp, vLLM and LM Studio work too, at their own URLs.
For OpenAI or Anthropic, set OPENAI_API_KEY or ANTHROPIC_API_KEY, and pass --model.
For another host, pass --base-url, and --api-key-env with the variable that holds its key."""

_INSTRUCTIONS = (
    "You answer questions about the files in a folder, which your tools can read but not change. "
    "Look before you answer, and name the files that you used."
)


def connect(
    vendor: str | None, model: str | None, base_url: str | None, key_variable: str | None
) -> Provider:
    """The provider that the options or the environment describe. Nothing is sent yet."""
    api_key = None if key_variable is None else os.environ.get(key_variable, "")
    if api_key == "":
        # The name is not quoted, since it may be the key itself, given by mistake.
        raise InvalidArgument(
            "--api-key-env takes the name of an environment variable that is set."
        )
    if vendor is None and not base_url and _is_set_up("ANTHROPIC") and not _is_set_up("OPENAI"):
        vendor = "anthropic"
    kind = AnthropicProvider if vendor == "anthropic" else OpenAIProvider
    try:
        return kind(model=model, base_url=base_url, api_key=api_key)
    except InvalidArgument as error:
        raise InvalidArgument(f"No model is set up. {error}\n\n{_HOW_TO_START_A_MODEL}") from None


def assistant_graph(provider: Provider, root: Path, log: Path) -> Graph:
    folder = Folder(root, log)
    reads: list[Callable[..., str]] = [folder.list_files, folder.read_file, folder.search_files]
    tools = [tool(read, repeatable=True) for read in reads]
    return create_react_graph(provider, tools, instructions=_INSTRUCTIONS, name="chat")


def _is_set_up(prefix: str) -> bool:
    return any(os.environ.get(f"{prefix}_{name}") for name in ("API_KEY", "BASE_URL"))


# Putting an agent's open question to the person at the terminal.


class Question(NamedTuple):
    text: str
    read: Callable[[str], Any]
    """Turns a typed line into the answer. Raises `InvalidValue` for one that is none."""


def question_for(waiting: Interrupt) -> Question:
    match waiting.value:
        case {"effect": key, "arguments": arguments, "held": True, "reason": why} if (
            waiting.kind == "effect"
        ):
            return Question(
                f"{key} {_whole(arguments['args'] or arguments['kwargs'])} is held: {why}.\n"
                "r to run it for real, or d [RESULT] to go on as if it was done",
                _settlement,
            )
        case {"effect": key, "arguments": arguments} if waiting.kind == "effect":
            reason = f" ({waiting.value['reason']})" if "reason" in waiting.value else ""
            return Question(
                f"{key} {_whole(arguments['args'] or arguments['kwargs'])} was interrupted"
                f"{reason}, and may or may not have happened.\n"
                "r to run it again, or d [RESULT] if it was done",
                _settlement,
            )
        case {"tool": name, "arguments": arguments, "call_id": _}:
            return Question(
                f"Approve {name} {_whole(arguments)}?\n"
                "y to run it, n [REASON] to reject it, or e JSON to run it with other arguments",
                _approval,
            )
        case str(text):
            return Question(text, _json_or_text)
    return Question(_whole(waiting.value), _json_or_text)


def _approval(line: str) -> Any:
    match _words(line):
        case "y" | "yes", "":
            return True
        case "n" | "no", reason:
            return {"reject": reason} if reason else False
        case "e" | "edit", arguments:
            return {"arguments": parse_json(arguments, "The edit")}
    raise InvalidValue("Answer y, n or e.")


def _settlement(line: str) -> Any:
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
    """Never cut short: nobody can approve what they were not shown."""
    return json.dumps(value_data(value), ensure_ascii=False)


# Showing a conversation: the agent's text on stdout, and all else as remarks.


_RECALLED_MESSAGES = 4


class Transcript:
    def __init__(self) -> None:
        self._is_mid_line = False
        self._last_text = ""
        self._shown_calls: set[tuple[int, ...]] = set()

    def recall(self, values: Mapping[str, Any]) -> None:
        """Show where an earlier session left off."""
        spoken = [m for m in _messages(values) if m.content and m.role in ("user", "assistant")]
        for message in spoken[-_RECALLED_MESSAGES:]:
            output.remark("> " * (message.role == "user") + message.content)

    def show(self, event: StreamEvent, steps: tuple[int, ...] = ()) -> None:
        """`steps` are those of the subgraphs that the event is inside."""
        match event:
            case SubgraphEvent():
                self.show(event.event, (*steps, event.step))
            case NodeProgress(value=str(text), send=None):
                self._write(text)
            case NodeRetry():
                self.end_line()
                output.remark(f"[{event.node} failed, and is tried again: {event.cause}]")
            case NodeCompleted(send=int(send)):
                self._show_call(event.state, (*steps, event.step, send))
            case NodeCompleted():
                self.end_line()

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

    def _show_call(self, state: Mapping[str, Any], task: tuple[int, ...]) -> None:
        # Each resume tells again of the step's finished tasks.
        if isinstance(call := state.get("tool_call"), ToolCall) and task not in self._shown_calls:
            self._shown_calls.add(task)
            lasts = (value[-1] for value in state.values() if isinstance(value, list) and value)
            errors = (m.content for m in lasts if isinstance(m, Message) and m.is_error)
            failure = "".join(f" {preview(text)}" for text in errors)
            output.remark(f"[{call.name} {preview(call.arguments)}]{failure}")


def _messages(values: Mapping[str, Any]) -> list[Message]:
    return [as_message(message) for message in values.get("messages") or ()]


# The loop of a chat. All that it knows of the conversation, it reads from the log.


class ChatSession:
    def __init__(self, engine: Engine, thread: str, as_json: bool) -> None:
        self._engine, self._thread, self._as_json = engine, thread, as_json
        self._transcript = Transcript()

    def run(self) -> ExitStatus:
        """Talk until the person leaves. The exit status is that of the last run."""
        if sys.stdin.isatty():
            with suppress(ImportError):
                import_module("readline")  # Gives `input` line editing and history.
        output.remark(f"Thread {self._thread!r} of {self._engine.log.path}. /quit leaves it.")
        if state := self._state():
            self._check_graph()
            self._transcript.recall(state.values)
            if state.status not in FINISHED and not _question(state):
                self._go_on(state)
        with suppress(EOFError, KeyboardInterrupt):
            while True:
                self._exchange(self._state())
        state = self._state()
        return ExitStatus.of_run(state.status) if state else ExitStatus.OK

    def _check_graph(self) -> None:
        began_with, ours = self._engine.log.topology(self._thread).name, self._engine.graph.name
        if began_with != ours:
            raise InvalidArgument(
                f"Thread {self._thread!r} is a chat with {began_with!r}, and this agent is "
                f"{ours!r}. Name that graph, or start another chat with --thread."
            )

    def _exchange(self, state: ThreadState | None) -> None:
        if state is None or state.status in FINISHED:
            self._say(_read())
        elif waiting := _question(state):
            self._ask(state, waiting)
        else:
            output.remark(f"Unfinished ({state.status}). Enter goes on; a new message abandons it.")
            if line := _read():
                self._abandon(state)
                self._say(line)
            else:
                self._go_on(state)

    def _say(self, text: str) -> None:
        if text and text != "/abandon":
            said = {"messages": [{"role": "user", "content": text}]}
            self._follow(self._engine.stream(said, thread=self._thread))

    def _ask(self, state: ThreadState, waiting: Interrupt) -> None:
        question = question_for(waiting)
        output.remark(question.text)
        line = _read()
        if line == "/abandon":
            self._abandon(state)
        elif line:
            try:
                answers = {waiting.id: question.read(line)}
                self._follow(self._engine.stream_resume(self._thread, answers=answers))
            except InvalidValue as error:
                output.error(str(error))

    def _go_on(self, state: ThreadState) -> None:
        engine = self._engine
        stream = engine.stream_resume if state.status in PAUSED else engine.stream_recover
        self._follow(stream(self._thread))

    def _abandon(self, state: ThreadState) -> None:
        """Text that the person saw stays in the conversation, so that they can refer to it."""
        self._engine.abandon(self._thread)
        for call in deque(model_calls(self._engine.log, self._thread), maxlen=1):
            if call.partial and call.step > state.step:
                kept = {"role": "assistant", "content": call.partial.content, "partial": True}
                self._engine.update_state(self._thread, {"messages": [kept]})

    def _follow(self, events: Generator[StreamEvent, None, None]) -> None:
        """Show a running call. Ctrl-C cancels it. Only a refusal to begin it is raised."""
        began = False
        try:
            with closing(events), suppress(KeyboardInterrupt):
                for event in events:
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
                print_state(state, as_json=True)

    def _state(self) -> ThreadState | None:
        try:
            return self._engine.log.state(self._thread)
        except UnknownThread:
            return None


def _question(state: ThreadState) -> Interrupt | None:
    return next((waiting for waiting in state.interrupts if waiting.kind != "breakpoint"), None)


def _read() -> str:
    """The next line. Raises `EOFError` when the person leaves."""
    line = input("> " if sys.stdin.isatty() else "").strip()
    if line in ("/quit", "/exit"):
        raise EOFError
    return line
