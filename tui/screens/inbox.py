"""The open questions of all threads, or of those with some metadata, oldest first."""

import shlex
from collections.abc import Callable
from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from eventgraph import EventgraphError, Interrupt, Log, ThreadInfo
from eventgraph.core.codec.wire import Wire
from eventgraph.core.state import is_held
from eventgraph.debug.browsing.clues import Proposal, proposal_of
from eventgraph.debug.browsing.recording import Recording
from eventgraph.debug.browsing.threads import asking_threads
from eventgraph.debug.browsing.trace import tool_call_in
from eventgraph.debug.browsing.values import glimpse
from eventgraph.debug.text import age, has_passed, preview, time_left, value_data
from eventgraph.log.metadata import parse_terms
from eventgraph.tui import keys
from eventgraph.tui.filters import words_of
from eventgraph.tui.loader import BackgroundLoader
from eventgraph.tui.rows import Key, RowSheet
from eventgraph.tui.screens.dialogs import Dialog, Prompt, RowScreen
from eventgraph.tui.text import BAD, FAINT, NAME, STRONG, WAITING, Part, column, line
from eventgraph.tui.views.state import show_deadline, show_question
from eventgraph.tui.widgets.bars import Footer, Hint
from eventgraph.tui.widgets.rowlist import Page, TextPage

_QUESTIONS_MAX = 300  # More come in as these are answered.
_KINDS = {"question": "", "effect": "in doubt: ", "breakpoint": "breakpoint"}


class Inbox(RowScreen[str], Dialog[str]):
    """It is dismissed with a thread's id if the user chooses to open one."""

    BINDINGS: ClassVar[list[BindingType]] = [
        ("escape,q,i", "dismiss"),
        ("a", "answer"),
        Binding("slash", "filter", priority=True),
        *keys.bindings(keys.COPYING),
    ]

    def __init__(
        self, log: Log, answer: Callable[[str, str], object] | None, metadata: dict[str, str]
    ) -> None:
        super().__init__()
        self._log, self._answer, self._metadata = log, answer, metadata
        self._questions: list[tuple[ThreadInfo, Interrupt]] = []
        self._list, self._question = Page(id="inbox"), TextPage(id="question")
        self._loader = BackgroundLoader(self, self._arrived, self._failed)
        self._proposal: tuple[Key | None, Proposal] = None, None
        self._proposer = BackgroundLoader(self, self._proposed, lambda _error: None)

    def compose(self) -> ComposeResult:
        self._list.border_title, self._question.border_title = "Inbox", "Question"
        yield self._list
        yield self._question
        yield Footer(
            *[Hint("a", "answer", "answer")] * (self._answer is not None),
            Hint("Enter", "open the thread"),
            Hint("/", "filter", "filter"),
            Hint("y", "copy", "copy"),
            Hint("Esc", "back", "dismiss"),
        )

    def on_mount(self) -> None:
        self.reload()

    def reload(self) -> None:
        self._loader.request(partial(asking_threads, self._log, self._metadata, _QUESTIONS_MAX + 1))

    async def action_filter(self) -> None:
        hint = "Metadata that the thread must have: KEY=VALUE, any number of them"
        await self.app.push_screen(Prompt("Filter the inbox", hint, self._filter, text=self._terms))

    @property
    def _terms(self) -> str:
        return shlex.join(f"{key}={value}" for key, value in self._metadata.items())

    def _filter(self, typed: str) -> None:
        self._metadata = parse_terms(word.removeprefix("meta:") for word in words_of(typed))
        self._loader.drop()
        self.reload()

    def action_answer(self) -> None:
        if self._answer and self._questions:
            info, waiting = self._questions[self._list.index]
            self._answer(info.thread, waiting.id)

    def on_row_list_selected(self) -> None:
        self._select()

    def on_row_list_chosen(self) -> None:
        if self._questions:
            self.dismiss(self._questions[self._list.index][0].thread)

    def _arrived(self, threads: list[ThreadInfo]) -> None:
        found = [(info, waiting) for info in threads for waiting in info.interrupts]
        self._questions = found[:_QUESTIONS_MAX]
        count = f"the oldest {_QUESTIONS_MAX}" if len(found) > _QUESTIONS_MAX else len(found)
        self._list.border_title = line(f"Inbox ({count}) {self._terms}".rstrip())
        self._list.fill(self._show_list)
        self._select()

    def _select(self) -> None:
        self._question.fill(self._show_question)
        if self._questions and (row := self._list.row) and tool_call_in(row.value):
            thread = self._questions[self._list.index][0].thread
            self._proposer.request(lambda: (row.key, self._proposal_in(thread, row.value)))

    def _proposal_in(self, thread: str, question: Wire) -> Proposal:
        recording = Recording(self._log, thread, outline=True)
        return proposal_of(recording, recording.head, question)

    def _proposed(self, proposal: tuple[Key | None, Proposal]) -> None:
        self._proposal = proposal
        self._question.fill(self._show_question)

    def _failed(self, error: EventgraphError) -> None:
        self._questions = []
        self._list.say(str(error), BAD)

    def _show_list(self, sheet: RowSheet) -> None:
        if not self._questions:
            sheet.note("No open questions. Esc goes back.")
        threads = column([info.thread for info, _ in self._questions], sheet.width // 4)
        nodes = column([" > ".join(each.path) for _, each in self._questions], sheet.width // 5)
        for (info, waiting), thread, node in zip(self._questions, threads, nodes, strict=True):
            sheet.add(
                thread.stylize(STRONG),
                " ",
                node.stylize(NAME),
                " ",
                ("held: " if _is_held(waiting) else _KINDS[waiting.kind], WAITING),
                _brief(waiting, sheet.width),
                right=_when(info, waiting),
                key=(info.thread, waiting.id),
                value=value_data(waiting.value),
            )

    def _show_question(self, sheet: RowSheet) -> None:
        if self._questions and (row := self._list.row):
            proposal = self._proposal[1] if self._proposal[0] == row.key else None
            show_question(sheet, row.value, row.key or (), proposal)
            show_deadline(sheet, "Times out at", self._questions[self._list.index][1].deadline)


def _when(info: ThreadInfo, waiting: Interrupt) -> Part:
    if waiting.deadline is None:
        return age(info.updated), FAINT
    if has_passed(waiting.deadline):
        return "timed out", FAINT
    return f"times out {time_left(waiting.deadline)}", WAITING


def _is_held(waiting: Interrupt) -> bool:
    return waiting.kind == "effect" and is_held(waiting.value)


def _brief(waiting: Interrupt, width: int) -> str:
    if call := tool_call_in(value_data(waiting.value)):
        name, arguments = call
        return f"→ {name} {glimpse(arguments, width)}"
    return "" if waiting.kind == "breakpoint" else preview(waiting.value, width)
