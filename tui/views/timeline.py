"""The steps around the cursor, with the cursor's own unfolded into its events if wanted."""

from itertools import islice

from eventgraph.debug.steps import StepRecord, scope_of
from eventgraph.tui.rows import Travel
from eventgraph.tui.sheet import Sheet
from eventgraph.tui.spot import Spot
from eventgraph.tui.text import (
    BAD,
    FAINT,
    FUTURE,
    KEY,
    WAITING,
    Part,
    counted,
    duration,
    line,
    names,
    standing,
)
from eventgraph.tui.views.event import describe

_CELLS_FOR_FIGURES = 12
_EVENTS_NEARBY_MAX = 20_000  # So that a thread of very wide steps opens at once, too.
_CALLER_DID = {"input": "input", "updated": "edit", "forked": "fork", "abandoned": "abandoned"}


def show_timeline(sheet: Sheet, spot: Spot, *, unfolded: bool, reach: int) -> None:
    """Up to `reach` rows on each side of the cursor."""
    recording, here = spot.recording, spot.step
    reach_steps = min(reach, max(_EVENTS_NEARBY_MAX // (here.last - here.first + 1), 2))
    last = recording.last_step
    for number in range(
        max(here.number - reach_steps, 0), min(here.number + reach_steps, last) + 1
    ):
        is_here = number == here.number
        _step(sheet, spot, recording.step(number), len(str(last)), is_here and not unfolded)
        if is_here and unfolded:
            _events(sheet, spot, reach)


def _step(sheet: Sheet, spot: Spot, step: StepRecord, digits: int, is_current: bool) -> None:
    did = [word for kind, word in _CALLER_DID.items() if kind in step.kinds]
    nodes = names(task.path[0][0] for task in step.tasks if len(task.path) == 1)
    number = f"{step.number:>{digits}}" if step.committed or nodes else " " * digits
    title = line(
        _sign(step),
        (f" {number} ", FAINT),
        (" ".join(did) + " " * bool(did), f"italic {FAINT}"),
        nodes or ("" if did else "end", FAINT),
        (" ⊞" * (len(step.hosts) > 1), FAINT),
    )
    note = line(*_notes(spot, step, roomy=sheet.width - title.cell_length >= _CELLS_FOR_FIGURES))
    if step.first > spot.position:
        title, note = title.stylize(FUTURE), note.stylize(FUTURE)
    travel = Travel(step.last)
    sheet.add(title, right=note, key=("step", step.number), intent=travel, current=is_current)


def _sign(step: StepRecord) -> Part:
    if step.count("failed"):
        return "✗", BAD
    if step.count("asked") or "breakpoint" in step.kinds:
        return "?", WAITING
    if step.count("retried"):
        return "r", WAITING
    return ("f", KEY) if "forked" in step.kinds else " "


def _notes(spot: Spot, step: StepRecord, *, roomy: bool) -> list[Part]:
    if not step.committed:
        return [standing(spot.recording.info)]
    notes: list[Part] = []
    if retries := step.count("retried"):
        notes.append((counted(retries, "retry", "retries"), WAITING))
    elif roomy and step.tokens:
        notes.append((f"{step.tokens:,} tok", FAINT))
    if roomy and step.tasks:
        notes.append((f" {duration(step.seconds):>5}", FAINT))
    return notes


def _events(sheet: Sheet, spot: Spot, reach: int) -> None:
    step = spot.step
    first, last = max(step.first, spot.position - reach), min(step.last, spot.position + reach)
    for entry in islice(spot.recording.scan(after=first - 1), last - first + 1):
        depth = len(step.hosts.get(scope_of(entry.event), ()))
        number = f"#{entry.position}".rjust(len(str(step.last)) + 1)
        text = line((f"  {number} {'│ ' * depth}", FAINT), describe(entry.event))
        sheet.add(
            text.stylize(FUTURE) if entry.position > spot.position else text,
            key=("event", entry.position),
            intent=Travel(entry.position),
            current=entry.position == spot.position,
        )
