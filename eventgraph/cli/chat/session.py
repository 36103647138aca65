"""The loop of a chat. All that it knows of the conversation, it reads from the log."""

import sys
from collections import deque
from collections.abc import Generator
from contextlib import closing, suppress
from importlib import import_module

from eventgraph import (
    Engine,
    EventgraphError,
    Interrupt,
    InvalidArgument,
    InvalidValue,
    Status,
    StreamEvent,
    ThreadState,
    UnknownThread,
)
from eventgraph.cli import output
from eventgraph.cli.chat.questions import question_for
from eventgraph.cli.chat.transcript import Transcript
from eventgraph.cli.exits import Exit
from eventgraph.cli.views import print_state
from eventgraph.core.status import FINISHED, PAUSED
from eventgraph.models import model_calls


class Session:
    def __init__(self, engine: Engine, thread: str, as_json: bool) -> None:
        self._engine, self._thread, self._as_json = engine, thread, as_json
        self._transcript = Transcript()

    def run(self) -> Exit:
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
        return Exit.of_run(state.status) if state else Exit.OK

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
