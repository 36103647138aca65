"""Answering one question."""

from collections.abc import Callable
from functools import partial

from textual.app import ComposeResult
from textual.widgets import TextArea

from eventgraph import ThreadState
from eventgraph.core.jsontext import parse_json
from eventgraph.debug.browsing.moments import OpenQuestion
from eventgraph.debug.browsing.stored import as_json
from eventgraph.debug.text import preview
from eventgraph.tui.answers import Suggestion, suggestions
from eventgraph.tui.desk import Desk
from eventgraph.tui.screens.form import Form
from eventgraph.tui.sheet import Sheet
from eventgraph.tui.text import BAD, FAINT
from eventgraph.tui.views.state import asker, show_deadline, show_question
from eventgraph.tui.widgets.footer import Hint
from eventgraph.tui.widgets.page import Document, Page


class AnswerForm(Form[ThreadState]):
    AUTO_FOCUS = "#choices"

    def __init__(self, desk: Desk, thread: str, question: OpenQuestion, *, runs: bool) -> None:
        super().__init__(f"{thread} > {asker(question)}")
        self._desk, self._thread, self._question, self._runs = desk, thread, question, runs
        self._suggestions = suggestions(question)
        self._drafts = ["" if s.is_text else as_json(s.value) for s in self._suggestions]
        self._loaded = 0
        self._choices = Page(id="choices")
        self._editor = TextArea(self._drafts[0], compact=True)

    def fields(self) -> ComposeResult:
        yield Document(id="question")
        yield self._choices
        yield self._editor

    def on_mount(self) -> None:
        self.query_one(Document).fill(self._show_question)
        self._choices.fill(self._show_choices)
        self._choices.styles.height = min(len(self._suggestions), 5)
        self._load_draft()

    def plan(self) -> tuple[str, Callable[[], ThreadState]]:
        text, id = self._editor.text, self._question.id
        answer = text if self._suggestion.is_text else parse_json(text, "The answer")
        outlook = f"Appends the answer {preview(answer, 40)} to {id}."
        write = partial(self._desk.answer, self._thread, id, answer)
        return outlook + " Then the thread runs on." * self._runs, write

    def on_row_list_selected(self) -> None:
        self._load_draft()

    def on_row_list_chosen(self) -> None:
        if self.focused is self._choices and self._suggestion.is_whole:
            self.action_submit()
        elif self.focused is self._choices:
            self._editor.focus()

    def on_descendant_focus(self) -> None:
        self._offer_keys()

    def on_text_area_changed(self) -> None:
        self._drafts[self._loaded] = self._editor.text
        self.preview()

    @property
    def _suggestion(self) -> Suggestion:
        return self._suggestions[self._loaded]

    def _offer_keys(self) -> None:
        send = Hint("Ctrl+S", "send", "submit")
        if self.focused is self._editor:
            self.offer(send, Hint("Shift+Tab", "other answers"))
        elif self._suggestion.is_whole:
            self.offer(Hint("Enter", "send", "submit"), Hint("j/k", "choose"))
        else:
            self.offer(Hint("Enter", "edit"), send, Hint("j/k", "choose"))

    def _load_draft(self) -> None:
        self._loaded = self._choices.index
        self._editor.load_text(draft := self._drafts[self._loaded])
        self._editor.disabled = self._suggestion.is_whole
        self.set_class(self._suggestion.is_whole, "-brief")
        self._offer_keys()
        if '""' in draft:  # Put the caret in the first blank.
            before = draft[: draft.index('""') + 1].split("\n")
            self._editor.move_cursor((len(before) - 1, len(before[-1])))
        self.preview()

    def _show_question(self, sheet: Sheet) -> None:
        if self._question.refusal:
            sheet.note(f"The last answer was refused: {self._question.refusal}", BAD)
        show_deadline(sheet, "Times out at", self._question.deadline)
        show_question(sheet, self._question.value, ())

    def _show_choices(self, sheet: Sheet) -> None:
        for each in self._suggestions:
            sheet.add(each.label, ("…" * (not each.is_whole), FAINT))
