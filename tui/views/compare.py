"""Two places side by side: what each did from their first difference, and their states."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import Self

from msgspec import UNSET
from textual.content import Content

from eventgraph import InvalidArgument, Log
from eventgraph.debug import Move, diff_threads
from eventgraph.debug.browsing.families import origin_of, position_of
from eventgraph.debug.browsing.lookup import thread_info
from eventgraph.debug.browsing.moments import Scope
from eventgraph.debug.browsing.recording import Recording
from eventgraph.debug.browsing.stored import Wire, glimpse
from eventgraph.debug.history.wording import path_text
from eventgraph.debug.phrases import names
from eventgraph.debug.text import value_data
from eventgraph.tui.sheet import Sheet
from eventgraph.tui.spot import Place
from eventgraph.tui.text import FAINT, NAME, STRONG, WAITING, line, wrapped
from eventgraph.tui.views.diff import changed_channels

_LINES_PER_VALUE = 4
_LISTED_MAX = 30


@dataclass(frozen=True)
class Comparison:
    places: tuple[Place, Place]
    states: tuple[Scope, Scope]
    moves: list[tuple[Move | None, Move | None]]
    truncated: bool

    @classmethod
    def read(cls, log: Log, mark: Place | None, right: Place) -> Self:
        """With no mark, a fork is compared with the end of its parent."""
        left = mark or _end_of_parent(log, right.thread)
        first, second = (Recording(log, at.thread).moment(at.position).top for at in (left, right))
        found = diff_threads(log, left.thread, right.thread)
        moves = [(_by(left, ours), _by(right, theirs)) for ours, theirs in found.moves]
        truncated = found.truncated and any(moves[-1])
        return cls((left, right), (first, second), list(filter(any, moves)), truncated)


def _end_of_parent(log: Log, thread: str) -> Place:
    if (parent := origin_of(thread_info(log, thread))) is None:
        raise InvalidArgument(
            "This thread is no fork. Press m to mark a position in any thread, then c at another."
        )
    info = thread_info(log, parent)
    return Place(parent, position_of(info.checkpoint_id), info.step)


def _by(place: Place, move: Move | None) -> Move | None:
    return move if move and move.position <= place.position else None


def show_comparison(sheet: Sheet, comparison: Comparison) -> None:
    column = (sheet.width - 3) // 2
    titles = [[line((at.thread, STRONG), (f"  step {at.step}", FAINT))] for at in comparison.places]
    _columns(sheet, *titles)
    if comparison.moves:
        sheet.heading(("From their first difference", WAITING))
    for pair in comparison.moves:
        _columns(sheet, *(_move(move, other, column) for move, other in (pair, pair[::-1])))
    if comparison.truncated:
        sheet.note("… and so on")
    sheet.heading(("State", WAITING))
    changed = list(changed_channels(*comparison.states))
    for name, _, _, found in changed:
        for each in found[:_LISTED_MAX]:
            label = name + path_text(each.path)
            _columns(sheet, *(_value(label, side, column) for side in (each.before, each.after)))
        if len(found) > _LISTED_MAX:
            sheet.note(f"… {len(found) - _LISTED_MAX:,} more differences in {name}")
    if not changed:
        sheet.note("Their states are the same.")


def _columns(sheet: Sheet, left: list[Content], right: list[Content]) -> None:
    column = (sheet.width - 3) // 2
    for ours, theirs in zip_longest(left, right, fillvalue=Content()):
        sheet.add(ours.truncate(column, ellipsis=True, pad=True), (" │ ", FAINT), theirs)


def _move(move: Move | None, other: Move | None, width: int) -> list[Content]:
    """What the other side wrote as well is faint."""
    if move is None:
        return []
    title = f"step {move.step}" if move.source == "step" else move.source
    lines = [line((title, STRONG), "  ", names(move.nodes))]
    shared = [(write.channel, write.value) for write in other.writes] if other else []
    for write in move.writes[:_LISTED_MAX]:
        texts = _value(write.channel, value_data(write.value), width)
        is_shared = (write.channel, write.value) in shared
        lines += [texts[0].stylize(FAINT)] if is_shared else texts
    return lines


def _value(label: str, value: Wire, width: int) -> list[Content]:
    if value is UNSET:
        return []
    text = f"{label} {glimpse(value, (width - 2) * _LINES_PER_VALUE)}"
    first, *rest = (line("  ", each) for each in wrapped(text, width - 2, _LINES_PER_VALUE + 1)[0])
    return [first.stylize(NAME, 2, 2 + len(line(label))), *rest]
