"""The steps around the cursor, with the cursor's own unfolded into its events if wanted."""

import re
from functools import lru_cache
from itertools import islice

from textual.content import Content

from eventgraph.debug.browsing.recording import Recording, StepRecord
from eventgraph.debug.text import counted, duration, names
from eventgraph.tui.cursor import CursorView, delegated_tokens
from eventgraph.tui.rows import Row, RowSheet, Travel
from eventgraph.tui.text import BAD, FAINT, FUTURE, KEY, WAITING, Part, line, spread, standing
from eventgraph.tui.views.call import call_line
from eventgraph.tui.views.event import describe

_EVENTS_NEARBY_MAX = 20_000  # So that a thread of very wide steps opens at once, too.
_DAMAGED = "DAMAGED", BAD
_AGENT_TOOLS = re.compile(r"tools, tool( x\d+)?")  # A dispatcher, and a Send for each call.
_CALLER_DID = {
    "input": "input",
    "updated": "edit",
    "forked": "fork",
    "abandoned": "abandoned",
    "rewound": "rewind",
}


def show_timeline(sheet: RowSheet, cursor: CursorView, *, unfolded: bool, reach: int) -> None:
    """Up to `reach` rows on each side of the cursor."""
    recording, here = cursor.recording, cursor.step
    reach_steps = min(reach, max(_EVENTS_NEARBY_MAX // (here.last - here.first + 1), 2))
    last = recording.last_step
    for number in range(
        max(here.number - reach_steps, 0), min(here.number + reach_steps, last) + 1
    ):
        is_here = number == here.number
        text, end = (_call_row if here.call else _step_row)(cursor, number, last, sheet.width)
        is_current = is_here and not unfolded
        sheet.rows.append(Row(text, ("step", number), Travel(end), current=is_current))
        if is_here and unfolded:
            _show_events(sheet, cursor, reach)


def _step_row(cursor: CursorView, number: int, last: int, width: int) -> tuple[Content, int]:
    """A step's line, and its last position."""
    step = cursor.recording.step(number)
    word = None if step.committed else _standing(cursor.recording)
    return _step_line(step, word, len(str(last)), width, step.first > cursor.position), step.last


def _call_row(cursor: CursorView, number: int, last: int, width: int) -> tuple[Content, int]:
    """The same for a workflow's step."""
    recording = cursor.recording
    call = recording.workflow_steps[number]
    word = _standing(recording) if number == last and call.kind != "return" else None
    text = call_line(call, len(str(last)), width, word)
    is_future = number > cursor.step.number
    return text.stylize(FUTURE) if is_future else text, recording.end_of_call(number)


def _standing(recording: Recording) -> Part:
    return _DAMAGED if recording.damage else standing(recording.info)


@lru_cache(maxsize=256)  # After a scrub, nearly every row is as it was.
def _step_line(
    step: StepRecord, word: Part | None, digits: int, width: int, is_future: bool
) -> Content:
    """An uncommitted step has a `word` for how its thread stands."""
    did = [each for kind, each in _CALLER_DID.items() if kind in step.kinds]
    nodes = names(task.path[0][0] for task in step.tasks if len(task.path) == 1)
    tools = dict.fromkeys(step.tools)
    if _AGENT_TOOLS.fullmatch(nodes):
        nodes = "tools"
    number = f"{step.number:>{digits}}" if step.committed or nodes else " " * digits
    title = line(
        _sign(step),
        (f" {number} ", FAINT),
        (", ".join(did) + " · " * bool(did and nodes), f"italic {FAINT}"),
        nodes or ("" if did else "end", FAINT),
        (" ⊞" * (len(step.hosts) > 1), FAINT),
        (f" → {', '.join(tools)}" if tools else "", FAINT),
    )
    text = spread(title, word or _figures(step, width - title.cell_length - 2), width)
    return text.stylize(FUTURE) if is_future else text


def _sign(step: StepRecord) -> Part:
    if step.count("failed"):
        return "✗", BAD
    if step.count("asked") or "breakpoint" in step.kinds:
        return "?", WAITING
    if step.count("retried"):
        return "r", WAITING
    if step.count("slept"):
        return "z", WAITING
    return ("f", KEY) if "forked" in step.kinds else " "


def _figures(step: StepRecord, room: int) -> Content:
    """Where there is no room for all, the duration goes first, then the tokens."""
    retries = step.count("retried")
    needed = line((counted(retries, "retry", "retries") if retries else "", WAITING))
    tokens = step.tokens + delegated_tokens(step)
    cost = line(needed, (f" {tokens:,} tok" if tokens else "", FAINT))
    full = line(cost, (f" {duration(step.seconds):>5}" if step.tasks else "", FAINT))
    return next((note for note in (full, cost) if note.cell_length <= room), needed)


def _show_events(sheet: RowSheet, cursor: CursorView, reach: int) -> None:
    step = cursor.step
    first, last = max(step.first, cursor.position - reach), min(step.last, cursor.position + reach)
    for entry in islice(cursor.recording.scan(after=first - 1), last - first + 1):
        depth = len(step.hosts.get(entry.event.scope, ()))
        number = f"#{entry.position}".rjust(len(str(step.last)) + 1)
        text = line((f"  {number} {'│ ' * depth}", FAINT), describe(entry.event))
        sheet.add(
            text.stylize(FUTURE) if entry.position > cursor.position else text,
            key=("event", entry.position),
            intent=Travel(entry.position),
            current=entry.position == cursor.position,
        )
