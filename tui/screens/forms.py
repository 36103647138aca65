"""The forms that write to the log: they answer a question, send mail, and fork a thread.

As the user types, a form says what it would append. If the write is refused, the form stays open
with the reason and with what was typed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice, starmap
from textwrap import indent
from typing import ClassVar, Self, TypeVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.widgets import Checkbox, Input, Label, Static, TextArea

from eventgraph import EventgraphError, InvalidArgument, InvalidValue, Log, ThreadInfo, ThreadState
from eventgraph.core.codec.wire import Wire, identical
from eventgraph.core.events import EffectStarted
from eventgraph.core.jsontext import parse_json
from eventgraph.core.state import is_held
from eventgraph.debug.browsing.clues import Proposal
from eventgraph.debug.browsing.recording import OpenQuestion, Recording
from eventgraph.debug.browsing.threads import thread_infos
from eventgraph.debug.browsing.trace import tool_call_in
from eventgraph.debug.browsing.values import as_json, glimpse
from eventgraph.debug.text import preview, safe_line
from eventgraph.log.forks import ANY_UNREPEATABLE, own_key
from eventgraph.tui.cursor import ThreadPlace
from eventgraph.tui.loader import BackgroundLoader
from eventgraph.tui.rows import RowSheet
from eventgraph.tui.screens.dialogs import Dialog
from eventgraph.tui.text import BAD, FAINT, line
from eventgraph.tui.views.state import asker, show_deadline, show_question
from eventgraph.tui.widgets.bars import Footer, Hint
from eventgraph.tui.widgets.rowlist import Page, TextPage
from eventgraph.tui.writing import LogWriter

T = TypeVar("T")


class Form(Dialog[T]):
    """A dialog that makes one write, and is dismissed with what the write returned."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "cancel", priority=True),
        Binding("ctrl+s", "submit", priority=True),
    ]

    def __init__(self, title: str) -> None:
        super().__init__()
        self._title, self._footer = title, Footer()
        self._outlook = Static(id="outlook")
        self._submission: BackgroundLoader[T] = BackgroundLoader(self, self._written, self._refuse)

    def fields(self) -> ComposeResult:
        raise NotImplementedError

    def plan(self) -> tuple[str, Callable[[], T]]:
        """What would be appended, in words, and the call that does it. Raises if there is none."""
        raise NotImplementedError

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as dialog:
            dialog.border_title = line(self._title)
            yield from self.fields()
            yield self._outlook
            yield self._footer

    def offer(self, *hints: Hint) -> None:
        self._footer.show(hints, always=[Hint("Esc", "cancel", "cancel")])

    def preview(self) -> None:
        try:
            self._outlook.update(line((self.plan()[0], FAINT)))
        except EventgraphError as error:
            self._refuse(error)

    def action_submit(self) -> None:
        try:
            _, write = self.plan()
        except EventgraphError as error:
            self._refuse(error)
        else:
            if self.is_active and not self._submission.is_busy:
                self._submission.request(write)

    def action_cancel(self) -> None:
        if not self._submission.is_busy:  # A write that has begun cannot be called back.
            self.dismiss()

    def _written(self, result: T) -> None:
        self.dismiss(result)

    def _refuse(self, error: EventgraphError) -> None:
        notes = getattr(error, "__notes__", ())
        self._outlook.update(line((" ".join([str(error), *notes]), BAD)))


class MailForm(Form[str]):
    """It is dismissed with what to tell the user."""

    def __init__(self, writer: LogWriter, thread: str, topic: str) -> None:
        super().__init__(f"Send mail to {thread}")
        self._writer, self._thread = writer, thread
        self._message = Input(compact=True)
        self._topic = Input(safe_line(topic), compact=True)
        self._topics = {self._topic.value: topic}  # What is shown has escapes.

    def fields(self) -> ComposeResult:
        yield from (Label("Message, as JSON"), self._message, Label("Topic, if any"), self._topic)

    def on_mount(self) -> None:
        self.set_focus(self._message)
        self.offer(Hint("Enter", "send", "submit"), Hint("Tab", "next field"))

    def on_input_changed(self) -> None:
        if self._message.value:
            self.preview()

    def on_input_submitted(self) -> None:
        self.action_submit()

    def plan(self) -> tuple[str, Callable[[], str]]:
        value, topic = parse_json(self._message.value, "The message"), self._topic.value

        def send() -> str:
            self._writer.send(self._thread, value, self._topics.get(topic, topic))
            return f"Sent to {self._thread}."

        return f"Appends the message {preview(value)}" + f" on {topic}" * bool(topic) + ".", send


# Answering a question


_BLANKS: dict[str, Wire] = {
    "str": "",
    "int": 0,
    "float": 0.0,
    "bool": False,
    "list": [],
    "dict": {},
}
_LABELS_BY_FIELD = {
    "reject": "Reject, with a reason",
    "arguments": "Edit the arguments",
    "result": "It happened: give its result",
}


@dataclass(frozen=True)
class _Suggestion:
    """An answer that the question's type suggests, or a draft of one."""

    label: str
    value: Wire
    is_whole: bool = False
    """Whether the value can be sent as it is, with nothing to fill in."""
    is_text: bool = False
    """Whether the value is typed as bare text, and not as JSON."""


def _suggestions(question: OpenQuestion) -> list[_Suggestion]:
    found = list(_suggest(question.expects, question))
    if question.kind == "effect" and is_held(question.value):
        retry, result = found  # The choice that runs nothing comes first, under the cursor.
        return [replace(result, label="Give it a result"), replace(retry, label="Run it for real")]
    if tool_call_in(question.value) and len(found) > 1 and found[-1].value == "always":
        *others, edit, always = found  # The last row, one key away, must not be the widest leave.
        return [*others, replace(always, label="Approve, and every later call of this tool"), edit]
    return found


def _suggest(expects: Wire, question: OpenQuestion) -> Iterator[_Suggestion]:
    match expects:
        case None | "unchecked":
            yield from _suggest(["union", ["bool", "str"]], question)
            yield _Suggestion("Type JSON", None)
        case "bool":
            yield _Suggestion("Approve", True, is_whole=True)
            yield _Suggestion("Reject", False, is_whole=True)
        case "None":
            yield _Suggestion("No value", None, is_whole=True)
        case "str":
            yield _Suggestion("Type an answer", "", is_text=True)
        case ["one_of", choices]:
            for choice in choices:
                label = "Run it again" if question.kind == "effect" else glimpse(choice)
                yield _Suggestion(label, choice, is_whole=True)
        case ["union", members]:
            for member in members:
                yield from _suggest(member, question)
        case ["fields", name, fields, *_]:
            label = _LABELS_BY_FIELD.get(",".join(fields), f"Fill in a {name}")
            asked = question.value if isinstance(question.value, dict) else {}
            yield _Suggestion(label, {k: asked.get(k, _blank(v)) for k, v in fields.items()})
        case [kind, *_] | kind:
            yield _Suggestion(f"Type JSON ({kind})", _blank(expects))


def _blank(expects: Wire) -> Wire:
    match expects:
        case ["fields", _, fields, *_]:
            return {name: _blank(field) for name, field in fields.items()}
        case ["one_of", [first, *_]]:
            return first
        case [kind, *_] | kind:
            return _BLANKS.get(kind)
    return None


class AnswerForm(Form[ThreadState]):
    AUTO_FOCUS = "#choices"

    def __init__(
        self,
        writer: LogWriter,
        thread: str,
        question: OpenQuestion,
        proposal: Proposal,
        *,
        runs: bool,
    ) -> None:
        super().__init__(f"{thread} > {asker(question)}")
        self._writer, self._thread, self._question, self._runs = writer, thread, question, runs
        self._proposal = proposal
        self._suggestions = _suggestions(question)
        self._drafts = ["" if s.is_text else as_json(s.value) for s in self._suggestions]
        self._loaded = 0
        self._choices = Page(id="choices")
        self._editor = TextArea(self._drafts[0], compact=True)

    def fields(self) -> ComposeResult:
        yield TextPage(id="question")
        yield self._choices
        yield self._editor

    def on_mount(self) -> None:
        self.query_one(TextPage).fill(self._show_question)
        self._choices.fill(self._show_choices)
        self._choices.styles.height = min(len(self._suggestions), 5)
        self._load_draft()

    def plan(self) -> tuple[str, Callable[[], ThreadState]]:
        text, id = self._editor.text, self._question.id
        answer = text if self._suggestion.is_text else parse_json(text, "The answer")
        outlook = f"Appends the answer {preview(answer, 40)} to {id}."
        write = partial(self._writer.answer, self._thread, id, answer)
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
    def _suggestion(self) -> _Suggestion:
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

    def _show_question(self, sheet: RowSheet) -> None:
        if self._question.refusal:
            sheet.note(f"The last answer was refused: {self._question.refusal}", BAD)
        show_deadline(sheet, "Times out at", self._question.deadline)
        show_question(sheet, self._question.value, (), self._proposal)

    def _show_choices(self, sheet: RowSheet) -> None:
        for each in self._suggestions:
            sheet.add(each.label, ("…" * (not each.is_whole), FAINT))


# Forking a thread


_LINE_CHARS_MAX = 60
_SHORT_CHARS_MAX = 1000
_SELECTED_CHARS_MAX = 50_000
_EVENTS_SCANNED_MAX = 10_000
_KEYS_OFFERED_MAX = 8
_NO_CHOICE = "default"


@dataclass(frozen=True)
class ForkPoint:
    """What the fork form shows of the place at which it would fork."""

    source: ThreadInfo
    place: ThreadPlace
    values: dict[str, Wire]
    """The values offered for editing: the selected channel's first, then the short ones."""
    omitted: list[str]
    """The channels whose values are too long for that."""
    name: str
    """A name for the fork that no thread has."""
    effects: list[str]
    """The keys of the first effects after the place."""

    @classmethod
    def read(cls, log: Log, cursor: ThreadPlace, channel: str | None) -> Self:
        """The point is the input, step or update that made the state seen at the cursor."""
        recording = Recording(log, cursor.thread)
        if (position := recording.settled(cursor.position)) is None:
            raise InvalidArgument("Nothing has been committed yet here. Press l, then fork.")
        top = recording.moment(position).top
        values = {}
        for name, held in sorted(top.channels.items(), key=lambda item: item[0] != channel):
            limit = _SELECTED_CHARS_MAX if name == channel else _SHORT_CHARS_MAX
            if held.spec and len(glimpse(held.value, limit)) < limit:
                values[name] = held.value
        names = (safe_line(f"{cursor.thread}-fork{n if n > 1 else ''}") for n in count(1))
        free = next(name for name in names if not any(thread_infos(log, [name])))
        omitted = [name for name, held in top.channels.items() if held.spec and name not in values]
        later = (
            entry.event for entry in islice(recording.scan(after=position), _EVENTS_SCANNED_MAX)
        )
        keys = dict.fromkeys(own_key(e.key) for e in later if isinstance(e, EffectStarted))
        here = recording.step_at(cursor.position)
        step = here.number - (cursor.position < here.call.position) if here.call else top.step
        place = ThreadPlace(cursor.thread, position, step)
        return cls(recording.info, place, values, omitted, free, list(keys)[:_KEYS_OFFERED_MAX])


class ForkForm(Form[ThreadState]):
    def __init__(self, writer: LogWriter, point: ForkPoint) -> None:
        super().__init__(f"Fork {point.place.thread} after step {point.place.step}")
        self._writer, self._point = writer, point
        self._new_name = Input(point.name, compact=True)
        self._editor = TextArea(_editable(point.values), compact=True)
        choices = dict.fromkeys([*point.effects, ANY_UNREPEATABLE], _NO_CHOICE)
        self._effects = Input(as_json(choices, indent=None), compact=True, id="effects")
        self._experiment = Checkbox("Experiment: run no unrepeatable effect unasked", compact=True)

    def fields(self) -> ComposeResult:
        yield Label("New thread")
        yield self._new_name
        yield Label("State: what you change here is written to the fork")
        yield self._editor
        if self._point.omitted:
            yield Label(line(f"Too long to show, and kept: {', '.join(self._point.omitted)}"))
        yield Label('Effects: "live", "held", "recorded" or {"result": ...}')
        yield self._effects
        yield self._experiment

    def on_mount(self) -> None:
        self.offer(Hint("Ctrl+S", "fork", "submit"), Hint("Tab", "next"))
        self.preview()

    def plan(self) -> tuple[str, Callable[[], ThreadState]]:
        point, typed = self._point, parse_json(self._editor.text, "The state")
        if not isinstance(typed, dict):
            raise InvalidValue('The state is a JSON object, such as {"channel": "value"}.')
        edits = {
            name: value
            for name, value in typed.items()
            if name not in point.values or not identical(point.values[name], value)
        }
        at, to = point.place.checkpoint_id, self._new_name.value
        outlook = f"Appends a fork of {at}, " + (
            f"then replaces {', '.join(edits)}." if edits else "with no edits."
        )
        choices = parse_json(self._effects.value or "{}", "The choice of effects")
        if not isinstance(choices, dict):
            raise InvalidValue('The choice of effects is a JSON object, such as {"pay": "held"}.')
        effects = {key: choice for key, choice in choices.items() if choice != _NO_CHOICE}
        if experiment := self._experiment.value:
            outlook += " Calls that the source made get their recorded results."
        else:
            outlook += " It asks before it repeats an effect of the source."
        if live := [key for key, choice in effects.items() if choice == "live"]:
            outlook += f" These run unasked: {', '.join(live)}."
        fork = partial(self._writer.fork, experiment=experiment, effects=effects)
        return outlook, partial(fork, point.source, at, to, edits)

    def on_text_area_changed(self) -> None:
        self.preview()

    def on_input_changed(self) -> None:
        self.preview()

    def on_checkbox_changed(self) -> None:
        self.preview()

    def on_input_submitted(self) -> None:
        self.action_submit()


def _editable(values: dict[str, Wire]) -> str:
    """JSON in which a short value keeps to one line."""

    def entry(name: str, value: Wire) -> str:
        text = as_json(value, indent=None)
        return f"{as_json(name)}: {text if len(text) <= _LINE_CHARS_MAX else as_json(value)}"

    return "{\n" + indent(",\n".join(starmap(entry, values.items())), "  ") + "\n}"
