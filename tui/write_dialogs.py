"""The dialogs that lead to a write (answer, send, cancel, fork or run), and what follows each."""

from collections.abc import Callable
from functools import partial

from textual.app import App

from eventgraph import (
    EventgraphError,
    Graph,
    InvalidResume,
    Log,
    RunResult,
    Status,
    ThreadInfo,
    ThreadState,
)
from eventgraph.core.status import FINISHED, PAUSED
from eventgraph.debug.browsing.clues import proposal_of
from eventgraph.debug.browsing.recording import Recording
from eventgraph.debug.browsing.threads import thread_info
from eventgraph.debug.text import clock, has_passed
from eventgraph.tui.cursor import ThreadPlace
from eventgraph.tui.loader import BackgroundLoader
from eventgraph.tui.screens.dialogs import Confirm
from eventgraph.tui.writing import LogWriter, has_open_question, verb_for


class WriteDialogs:
    """Reads what a dialog needs off the UI's thread, and then opens the dialog.

    The forms are imported on first use, since Textual's text editor is slow to import.
    """

    def __init__(
        self, app: App[None], log: Log, writer: LogWriter, written: Callable[[str | None], None]
    ) -> None:
        """`written` is told of each write, with the thread to land on if there is one."""
        self._app, self._log, self._writer, self._written = app, log, writer, written
        self._opener: BackgroundLoader[Callable[[], object]] = BackgroundLoader(
            app, lambda show: show(), self._show_error
        )
        self.running: set[str] = set()

    @property
    def graph(self) -> Graph | None:
        return self._writer.graph

    def answer(self, thread: str, question: str | None = None) -> None:
        """Offer to answer `question`, or else the thread's first open one."""
        self._opener.request(partial(self._answer_form, thread, question))

    def fork(self, place: ThreadPlace, channel: str | None) -> None:
        self._opener.request(partial(self._fork_form, place, channel))

    def go_on(self, thread: str) -> None:
        self._opener.request(lambda: partial(self._offer_to_go_on, self._own_thread(thread)))

    def send(self, thread: str) -> None:
        self._opener.request(partial(self._mail_form, thread))

    def cancel(self, thread: str, run: str | None = None) -> None:
        """Offer to cancel a queued `run`, or else the one under way."""
        self._opener.request(lambda: partial(self._offer_to_cancel, self._own_thread(thread), run))

    def stop(self) -> None:
        self._writer.control.cancel()

    def _own_thread(self, thread: str) -> ThreadInfo:
        """Raises for a subagent's thread, which only its parent continues, or a framework's."""
        info = thread_info(self._log, thread)
        if runner := self._log.topology(thread).runner:
            raise InvalidResume(f"Only {runner} answers and continues {thread}.", thread=thread)
        if info.delegated_by:
            message = f"{thread} is answered and continued through {info.delegated_by}: press u."
            raise InvalidResume(message, thread=thread)
        return info

    def _answer_form(self, thread: str, id: str | None) -> Callable[[], object]:
        from eventgraph.tui.screens.forms import AnswerForm

        info, recording = self._own_thread(thread), Recording(self._log, thread)
        asked = recording.moment(recording.head).questions
        questions = [each for each in asked if not has_passed(each.deadline)]
        question = next((each for each in questions if id in (None, each.id)), None)
        if question is None or not info.interrupts:
            why = "The question has timed out" if asked != questions else "A breakpoint takes none"
            hint = f" {why}: press r on the thread." * bool(info.interrupts)
            raise InvalidResume(f"Nothing waits for an answer in {thread}.{hint}", thread=thread)
        runs = self._writer.can_run(info) and len(questions) == 1 and info.status in PAUSED
        proposal = proposal_of(recording, recording.head, question.value)
        form = partial(AnswerForm, self._writer, thread, question, proposal, runs=runs)
        return lambda: self._app.push_screen(form(), partial(self._answered, runs))

    def _fork_form(self, place: ThreadPlace, channel: str | None) -> Callable[[], object]:
        from eventgraph.tui.screens.forms import ForkForm, ForkPoint

        point = ForkPoint.read(self._log, place, channel)
        return lambda: self._app.push_screen(ForkForm(self._writer, point), self._forked)

    def _mail_form(self, thread: str) -> Callable[[], object]:
        from eventgraph.tui.screens.forms import MailForm

        recording = Recording(self._log, self._own_thread(thread).thread, outline=True)
        topic = next((each.topic for each in recording.moment(recording.head).sleeps), None)
        form = partial(MailForm, self._writer, thread, topic or "")
        return lambda: self._app.push_screen(form(), self._say_what_was_done)

    def _offer_to_cancel(self, info: ThreadInfo, run: str | None) -> None:
        if run is None and info.status in (*FINISHED, Status.FAILED, Status.CANCELLED):
            self._app.notify(f"{info.thread} is {info.status}, so there is nothing to cancel.")
            return

        def cancel() -> str:
            status = self._writer.cancel(info.thread, run).status
            return f"{run} is not in the queue any more." if run else f"{info.thread} is {status}."

        message = (
            f"Takes {run} out of the queue for good or, if it has begun, stops it."
            if run
            else "Stops its run, in whichever process has it. It can be recovered."
        )
        writing = BackgroundLoader[str](self._app, self._say_what_was_done, self._show_error)
        confirm = Confirm(f"Cancel {info.thread}", message, "cancel it")
        self._app.push_screen(confirm, lambda yes: writing.request(cancel) if yes else None)

    def _say_what_was_done(self, notice: str | None) -> None:
        if notice:
            self._written(None)
            self._app.notify(notice)

    def _answered(self, runs: bool, state: ThreadState | None) -> None:
        if state is None:
            return
        self._written(None)
        if runs:
            self._run(state.thread, state.status, is_confirmed=False)
        elif state.status is Status.RUNNING:
            self._app.notify(f"Answered. {state.thread} goes on.")
        elif not state.interrupts:
            command = self._writer.command("resume", state.thread)
            self._app.notify(
                f"To go on, unless a worker does:\n{command}", title="Answered", timeout=10
            )
        else:
            self._app.notify(f"Answered. {state.thread} has {len(state.interrupts):,} more open.")

    def _forked(self, state: ThreadState | None) -> None:
        if state is not None:
            self._written(state.thread)
            self._app.notify("Forked." + " Press r to run it." * bool(verb_for(state.status)))

    def _offer_to_go_on(self, info: ThreadInfo) -> None:
        if (verb := verb_for(info.status)) is None:
            self._app.notify(f"{info.thread} is {info.status}, so there is nothing to continue.")
            return
        title = f"{verb.capitalize()} {info.thread}"
        then: Callable[[], None]
        if self._writer.can_run(info):
            message = f"Runs the graph {info.graph} in this process, and appends what it does."
            confirm = Confirm(title, message + _caveat(info), verb)
            then = partial(self._run, info.thread, info.status, is_confirmed=True)
        else:
            command = self._writer.command(verb, info.thread)
            message = (
                f"This needs the code of the graph {info.graph}. Start the interface with --graph "
                "GRAPH, or run the command below. GRAPH is file.py:name or module:name."
            ) + _caveat(info)
            confirm = Confirm(title, message, "copy the command", command=command)
            then = partial(self._app.copy_to_clipboard, command)
        self._app.push_screen(confirm, lambda is_confirmed: then() if is_confirmed else None)

    def _run(self, thread: str, status: Status, *, is_confirmed: bool) -> None:
        def ended(outcome: RunResult | EventgraphError) -> None:
            self.running.discard(thread)
            self._written(None)
            if isinstance(outcome, EventgraphError):
                self._show_error(outcome)
            else:
                self._app.notify(f"{thread} is {outcome.status}.")

        self.running.add(thread)
        BackgroundLoader[RunResult](self._app, ended, ended).request(
            partial(self._writer.go_on, thread, status, is_confirmed=is_confirmed)
        )

    def _show_error(self, error: EventgraphError) -> None:
        self._app.notify(str(error), severity="error")


def _caveat(info: ThreadInfo) -> str:
    """A warning, if continuing the thread may not do what the user expects."""
    if has_open_question(info):
        return " Its question stays open: to answer it, go back and press a."
    if info.status is Status.SLEEPING and info.deadline and not has_passed(info.deadline):
        return f" It will still sleep until {clock(info.deadline)}."
    return ""
