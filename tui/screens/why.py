"""A thread's findings with their evidence and, on request, what experiments prove."""

from functools import partial
from typing import Any, ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType

from eventgraph import EventgraphError, Graph, Log
from eventgraph.core.events import task_name
from eventgraph.debug import Finding, why
from eventgraph.debug.browsing.clues import TracedValue, leads_of
from eventgraph.debug.browsing.values import glimpse
from eventgraph.debug.text import brief_traceback
from eventgraph.tui import keys
from eventgraph.tui.loader import BackgroundLoader
from eventgraph.tui.rows import RowSheet
from eventgraph.tui.screens.dialogs import Dialog, RowScreen
from eventgraph.tui.text import BAD, FAINT, GOOD, NAME, WAITING, line
from eventgraph.tui.widgets.bars import Footer, Hint
from eventgraph.tui.widgets.rowlist import RowList, TextPage

_STYLES = {"cause": GOOD, "error": BAD}
_SAID_IN_SUMMARIES = frozenset({"type", "message", "fatal", "count", "position"})
_LINES_MAX = 12
_LEADS_MAX = 3
_OFFER = (
    "x runs the failed task again in memory, with earlier values, to prove which write made it "
    "fail. It writes nothing, but may call a model."
)
_NO_GRAPH = "To prove a cause by experiment, start the interface with --graph GRAPH."


class WhyScreen(RowScreen[Finding | TracedValue], Dialog[Finding | TracedValue]):
    """It is dismissed with a finding or a lead if the user chooses to go to one."""

    BINDINGS: ClassVar[list[BindingType]] = [
        ("escape,q,W", "dismiss"),
        ("x", "experiment"),
        ("less_than_sign", "follow_lead"),
        *keys.bindings(keys.COPYING),
    ]

    def __init__(self, log: Log, thread: str, graph: Graph | None) -> None:
        super().__init__()
        self._log, self._thread, self._graph = log, thread, graph
        self._findings: list[Finding] = []
        self._leads: list[TracedValue] = []
        self._remark = "Reading…", FAINT
        self._page, self._footer = TextPage(), Footer()
        self._page.border_title = line(f"Why: {thread}")
        self._loader = BackgroundLoader(self, self._arrived, self._failed)

    def compose(self) -> ComposeResult:
        yield from (self._page, self._footer)

    def on_mount(self) -> None:
        self._lay_out()
        self._loader.request(partial(self._read, None))

    def action_experiment(self) -> None:
        if self._graph is None:
            self.notify(_NO_GRAPH)
        elif not self._loader.is_busy or not self._findings:
            self._remark = "Running experiments…", WAITING
            self._lay_out()
            self._loader.request(partial(self._read, self._graph))

    def action_follow_lead(self) -> None:
        if lead := next((each for each in self._leads if each.write), None):
            self.dismiss(lead)

    def on_row_list_chosen(self, message: RowList.Chosen) -> None:
        match message.row.key:
            case ("lead", int(index)) if self._leads[index].write:
                self.dismiss(self._leads[index])
            case (int(index), *_):
                self.dismiss(self._findings[index])

    def _read(self, graph: Graph | None) -> tuple[list[Finding], list[TracedValue]]:
        findings = why(self._log, self._thread, graph=graph)
        return findings, leads_of(self._log, findings[0], _LEADS_MAX) if findings else []

    def _arrived(self, found: tuple[list[Finding], list[TracedValue]]) -> None:
        self._findings, self._leads = found
        self._remark = "" if self._findings else "No findings.", FAINT
        self._lay_out()
        self._page.select(0)

    def _failed(self, error: EventgraphError) -> None:
        self._remark = str(error), BAD
        self._lay_out()

    def _lay_out(self) -> None:
        self._page.fill(self._show)
        hints = [Hint("Enter", "go there"), Hint("j/k", "move"), Hint("y", "copy", "copy")]
        hints[1:1] = [Hint("x", "run experiments", "experiment")] * (self._graph is not None)
        if any(each.write for each in self._leads):
            hints.insert(1, Hint("<", "go to the write", "follow_lead"))
        self._footer.show(hints, always=[Hint("Esc", "back", "dismiss")])

    def _show(self, sheet: RowSheet) -> None:
        if self._remark[0]:
            sheet.note(*self._remark)
        for index, finding in enumerate(self._findings):
            style = _STYLES.get(finding.kind, WAITING)
            title = (finding.kind.replace("_", " "), style), f"  step {finding.step}"
            sheet.heading(*title, key=(index,), value=finding.evidence)
            sheet.paragraph(finding.summary, (index, "summary"), lines=_LINES_MAX, indent=2)
            for number, lead in enumerate(() if index else self._leads):
                _show_lead(sheet, lead, ("lead", number))
            for name, value in finding.evidence.items():
                _show_evidence(sheet, name, value, (index, name))
        first = self._findings[0].evidence if self._findings else {}
        if first.get("fatal") and "experiments" not in first:
            sheet.gap()
            sheet.note(_OFFER if self._graph else _NO_GRAPH)


def _show_lead(sheet: RowSheet, lead: TracedValue, key: tuple[str, int]) -> None:
    origin = "as it was from the start"
    if write := lead.write:
        writer = task_name(write.node, write.send) if write.node else "the caller"
        origin = f"last changed by {writer} at step {write.step}"
    value = f" = {glimpse(lead.value, sheet.width // 4)}, "
    sheet.add((lead.path, NAME), value, (origin, WAITING), indent=2, key=key, value=lead.value)


def _show_evidence(sheet: RowSheet, name: str, value: Any, key: tuple[int, str]) -> None:
    label = name.replace("_", " ")
    if name == "traceback":
        sheet.paragraph(brief_traceback(value), key, lines=_LINES_MAX, style=FAINT, indent=2)
    elif name == "untested":
        text = "\n".join(f"not tested: {reason}" for reason in value)
        sheet.paragraph(text, key, lines=_LINES_MAX, style=WAITING, indent=2)
    elif isinstance(value, str) and name not in _SAID_IN_SUMMARIES:
        sheet.paragraph(f"{label}: {value}", key, lines=_LINES_MAX, style=FAINT, indent=2)
    elif name not in _SAID_IN_SUMMARIES:
        label = "least input that fails" if name == "input" else label
        value = round(value, 3) if isinstance(value, float) else value
        sheet.value((f"{label}:", FAINT), value, key, style=FAINT)
