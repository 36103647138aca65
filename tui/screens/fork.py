"""Forking a thread, with edits to its state and choices for its effects."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count, islice, starmap
from textwrap import indent
from typing import Self

from textual.app import ComposeResult
from textual.widgets import Checkbox, Input, Label, TextArea

from eventgraph import InvalidArgument, InvalidValue, Log, ThreadInfo, ThreadState
from eventgraph.core.events import EffectStarted
from eventgraph.core.jsontext import parse_json
from eventgraph.debug.browsing.lookup import thread_infos
from eventgraph.debug.browsing.recording import Recording
from eventgraph.debug.browsing.stored import Wire, as_json, glimpse, identical
from eventgraph.debug.text import safe_line
from eventgraph.log.forks import ANY_UNREPEATABLE, own_key
from eventgraph.tui.desk import Desk
from eventgraph.tui.screens.form import Form
from eventgraph.tui.spot import Place
from eventgraph.tui.text import line
from eventgraph.tui.widgets.footer import Hint

_LINE_CHARS_MAX = 60
_SHORT_CHARS_MAX = 1000
_SELECTED_CHARS_MAX = 50_000
_EVENTS_SCANNED_MAX = 10_000
_KEYS_OFFERED_MAX = 8
_NO_CHOICE = "default"


@dataclass(frozen=True)
class ForkPoint:
    source: ThreadInfo
    place: Place
    values: dict[str, Wire]
    """Those that are offered for editing: the selected channel's first, then the short ones."""
    omitted: list[str]
    """The channels whose values are too long for that."""
    name: str
    """A name that is free."""
    effects: list[str]
    """The keys of the first effects after the place."""

    @classmethod
    def read(cls, log: Log, cursor: Place, channel: str | None) -> Self:
        """At the input, step or update that made the state which is seen at the cursor."""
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
        place = Place(cursor.thread, position, top.step)
        return cls(recording.info, place, values, omitted, free, list(keys)[:_KEYS_OFFERED_MAX])


class ForkForm(Form[ThreadState]):
    def __init__(self, desk: Desk, point: ForkPoint) -> None:
        super().__init__(f"Fork {point.place.thread} after step {point.place.step}")
        self._desk, self._point = desk, point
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
        fork = partial(self._desk.fork, experiment=experiment, effects=effects)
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
