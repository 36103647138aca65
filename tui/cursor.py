"""The ways in which the cursor moves. Each gives the new position from the old."""

import re
from collections.abc import Callable, Iterator
from itertools import chain, takewhile
from typing import TypeAlias

from eventgraph import Entry, Log
from eventgraph.core import events as ev
from eventgraph.core.status import BROKEN
from eventgraph.debug import blame, writes_after
from eventgraph.debug.browsing.lookup import thread_info, thread_infos
from eventgraph.debug.browsing.recording import Recording
from eventgraph.debug.searching.contents import text_of
from eventgraph.log.positions import checkpoint_id

Motion: TypeAlias = Callable[[Recording, int], int]
"""Quick, whatever the length of the thread."""

Seek: TypeAlias = Callable[[Recording, int], Iterator[int | None]]
"""May read the whole thread. It yields None as it goes, so that it can be given up."""


def to_position(position: int) -> Motion:
    return lambda recording, _: min(max(position, 1), recording.head)


def to_head(recording: Recording, _position: int) -> int:
    return recording.head


def to_step(number: int) -> Motion:
    return lambda recording, _: recording.step(min(max(number, 0), recording.last_step)).last


def by_events(count: int) -> Motion:
    return lambda recording, position: to_position(position + count)(recording, position)


def by_steps(count: int) -> Motion:
    """To the end of another step. From inside one, its own end is the first stop forwards."""

    def move(recording: Recording, position: int) -> int:
        step = recording.step_at(position)
        number = step.number + count - (count > 0 and position < step.last)
        return to_step(number)(recording, position) if number >= 0 or position >= step.last else 1

    return move


def parse_target(log: Log, typed: str) -> tuple[str | None, Motion | None]:
    """The thread and the place that "4", "#32", "order-17" or "order-17@32" names.

    Raises `UnknownThread`. A thread whose id looks like a number is reached as "17@".
    """
    if match := re.fullmatch(r"(#?)([0-9]{1,18})", typed):
        return None, (to_position if match[1] else to_step)(int(match[2]))
    match = re.fullmatch(r"(.+)@([0-9]{0,18})", typed, re.DOTALL)
    if match and not any(thread_infos(log, [typed])):
        return thread_info(log, match[1]).thread, to_position(int(match[2])) if match[2] else None
    return thread_info(log, typed).thread, None


def next_trouble(recording: Recording, position: int) -> Iterator[int | None]:
    """A failure, a retry, a question or a breakpoint."""
    return _matching(_onwards(recording, position), _is_trouble)


def next_hit(text: str, *, backwards: bool = False) -> Seek:
    """An event that holds `text`, in any case, in its values or its names."""
    wanted, around = text.casefold(), _backwards if backwards else _onwards

    def holds(event: ev.Event) -> bool:
        names = getattr(event, "node", None) or "", getattr(event, "channel", "")
        return any(wanted in each.casefold() for each in (*names, text_of(event)))

    return lambda recording, position: _matching(around(recording, position), holds)


def previous_write(channel: str) -> Seek:
    def seek(recording: Recording, position: int) -> Iterator[int | None]:
        if position > 1:
            at = checkpoint_id(recording.thread, position - 1)
            for write in blame(recording.log, recording.thread, channel, at=at, limit=1):
                yield write.position

    return seek


def next_write(channel: str) -> Seek:
    def seek(recording: Recording, position: int) -> Iterator[int | None]:
        for write in writes_after(recording.log, recording.thread, channel, position):
            yield write.position

    return seek


def _is_trouble(event: ev.Event) -> bool:
    if isinstance(event, ev.Released):
        return event.status in BROKEN
    return isinstance(event, ev.TaskFailed | ev.TaskRetried | ev.Asked | ev.BreakpointHit)


def _matching(entries: Iterator[Entry], test: Callable[[ev.Event], bool]) -> Iterator[int | None]:
    return (entry.position if test(entry.event) else None for entry in entries)


def _onwards(recording: Recording, position: int) -> Iterator[Entry]:
    """To the head, then round from the start."""
    again = takewhile(lambda entry: entry.position <= position, recording.scan(after=0))
    return chain(recording.scan(after=position), again)


def _backwards(recording: Recording, position: int) -> Iterator[Entry]:
    from_head = recording.scan_back(before=recording.head + 1)
    again = takewhile(lambda entry: entry.position >= position, from_head)
    return chain(recording.scan_back(before=position), again)
