"""Schedules: what to submit, and when. Workers fire them, in `engine/ticker.py`.

Each schedule is a ledger. Its first entry is the plan, and each later one says where the schedule
stands after a tick. A tick's entry is stored in one transaction with the thread that it submits,
so there is never one without the other. A given thread may have a runner, which a transaction would
keep waiting. So that gets its turn first, under a key which makes a repeat harmless.

Any change begins the ledger anew, as does every hundredth tick. So a ledger stays short, and a
worker learns of all changes by asking for the ledgers that are new.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import count
from typing import Any, Literal, Protocol, TypeAlias, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from eventgraph.core.codec.shapes import ANY, is_text
from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import REDACTED, Mismatch, Wire, to_json
from eventgraph.core.errors import CorruptLog, InvalidArgument, InvalidValue, suggest
from eventgraph.core.limits import Limits, check_kind, check_name, check_priority, check_value
from eventgraph.core.showing import bounded
from eventgraph.log.ledgers import Ledgers
from eventgraph.log.metadata import checked_metadata, metadata_events
from eventgraph.log.store import Copied, is_outage
from eventgraph.log.threads import Threads
from eventgraph.log.views import (
    check_thread_id,
    now_us,
    to_deadline,
    to_microseconds,
    to_seconds,
    to_time,
)

CatchUp: TypeAlias = Literal["one", "all", "none"]

EVERY_S_MIN = 0.01

_LEDGER = "schedule/"
_PLAN, _TICK = "schedule.plan", "schedule.tick"
TICKS_KEPT = 100
_ERROR_CHARS_MAX = 1000
_PLAN_LIMITS = Limits(value_size=2**20, value_depth=64)
"""Every tick reads the plan."""
_ON_TIME_US = 60_000_000
"""A tick that is later than this counts as missed."""


@bounded
@dataclass(frozen=True)
class Schedule:
    """A schedule as it stands. `Log.schedule` explains the fields that it takes."""

    name: str
    graph: str
    every: float | None
    cron: str | None
    timezone: str
    input: dict[str, Any]
    thread: str | None
    until: datetime | None
    catch_up: CatchUp
    priority: int
    metadata: dict[str, Any]
    created: datetime
    updated: datetime
    """When it was last changed, paused or resumed."""
    paused: bool
    copied: str | None
    """It is "backup" in a copy of the log, where it does not fire until it is resumed."""
    next_run: datetime | None
    """None while it is paused or a copy, and once it has ended."""
    runs: int
    """How many ticks have submitted a run."""
    last_thread: str | None
    error: str | None
    """Why the latest tick submitted nothing."""


class Timetable(Struct, frozen=True, omit_defaults=True):
    """What the user has asked for."""

    graph: str
    every_us: int | None = None
    cron: str | None = None
    timezone: str = "UTC"
    input: Wire = {}
    thread: str | None = None
    until_us: int | None = None
    catch_up: CatchUp = "one"
    priority: int = 0
    metadata: Wire = {}

    def tick_after(self, time_us: int, *, anchor_us: int) -> int | None:
        """The first tick past that time, whatever the end. An interval counts from the anchor."""
        if self.every_us:
            return anchor_us + ((time_us - anchor_us) // self.every_us + 1) * self.every_us
        from eventgraph.log.cron import next_time  # An interval needs no cron library.

        time = next_time(self.cron or "", self.timezone, to_time(time_us))
        return to_microseconds(time) if time else None

    @property
    def redactions(self) -> int:
        return to_json(self).count(REDACTED.encode())


class _Progress(Struct, frozen=True, omit_defaults=True):
    next_us: int | None
    runs: int = 0
    last_thread: str | None = None
    error: str | None = None


class _Stored(Struct, frozen=True, omit_defaults=True):
    plan: Timetable
    progress: _Progress
    created_us: int
    updated_us: int
    paused: bool = False
    redactions: int = 0
    """How often the plan held the mark of a redaction when it was given."""
    copied: Copied | None = None
    """This comes from the ledger's row, and is in no entry."""

    @property
    def due_us(self) -> int | None:
        next_us, until_us = self.progress.next_us, self.plan.until_us
        is_over = next_us is None or (until_us is not None and next_us > until_us)
        return None if is_over or self.paused or self.copied else next_us

    def shown(self, name: str) -> Schedule:
        plan, progress = self.plan, self.progress
        return Schedule(
            name=name,
            graph=plan.graph,
            every=plan.every_us and plan.every_us / 1e6,
            cron=plan.cron,
            timezone=plan.timezone,
            input=plain(plan.input),
            thread=plan.thread,
            until=to_deadline(plan.until_us),
            catch_up=plan.catch_up,
            priority=plan.priority,
            metadata=plain(plan.metadata),
            created=to_time(self.created_us),
            updated=to_time(self.updated_us),
            paused=self.paused,
            copied=self.copied,
            next_run=to_deadline(self.due_us),
            runs=progress.runs,
            last_thread=progress.last_thread,
            error=progress.error,
        )


class Submitter(Protocol):
    """Submits the runs of one graph."""

    def submit_tick(self, threads: Threads, schedule: Schedule, thread: str) -> None:
        """Start a new thread, inside the transaction that `threads` belong to."""

    def enqueue_tick(self, schedule: Schedule, key: str) -> None:
        """Give the schedule's own thread a turn, unless it has had one with this key."""


class Schedules:
    """The schedules of a log."""

    def __init__(self, ledgers: Ledgers) -> None:
        self._ledgers = ledgers

    def all(self) -> list[Schedule]:
        found = map(self.find, sorted(self._names()))
        return [schedule for schedule in found if schedule]

    def find(self, name: str) -> Schedule | None:
        stored = self._read(name)
        return stored.shown(name) if stored else None

    def changed(self, since: int) -> tuple[int, list[str]]:
        """The next value of `since`, which is 0 at first, and the names set or changed since."""
        since, names = self._ledgers.begun(since)
        return since, [name.removeprefix(_LEDGER) for name in names if name.startswith(_LEDGER)]

    def put(self, name: str, plan: Timetable) -> Schedule:
        """A schedule keeps its next tick unless its times change, and stays paused if it was."""
        check_name("schedule", name)
        now = now_us()
        first = plan.tick_after(now, anchor_us=now)
        if first is None:
            raise InvalidArgument(f"The cron expression {plan.cron!r} names no time that exists.")
        with self._editing() as edit:
            old = edit._read(name)
            if old and to_json(old.plan) == to_json(plan):
                return old.shown(name)
            new = old or _Stored(plan, _Progress(first), now, now)
            timings = {(p.every_us, p.cron, p.timezone) for p in (plan, new.plan)}
            has_ended = new.plan.until_us is not None and new.due_us is None
            if len(timings) > 1 or has_ended:
                new = replace(new, progress=replace(new.progress, next_us=first))
            new = replace(new, plan=plan, updated_us=now, redactions=plan.redactions)
            return edit._write(name, new)

    def pause(self, name: str) -> Schedule:
        with self._editing() as edit:
            old = edit._get(name)
            return edit._write(name, replace(old, paused=True, updated_us=now_us()))

    def resume(self, name: str) -> Schedule:
        """It goes on with its next tick from now. Those in between are not caught up."""
        with self._editing() as edit:
            old, now = edit._get(name), now_us()
            if not (old.paused or old.copied):
                return old.shown(name)
            if (next_us := old.progress.next_us) is not None and next_us <= now:
                next_us = old.plan.tick_after(now, anchor_us=next_us)
            progress = replace(old.progress, next_us=next_us)
            new = replace(old, progress=progress, paused=False, copied=None, updated_us=now)
            return edit._write(name, new)

    def take_up(self) -> list[str]:
        """Let the schedules of a copy fire, unless they are paused. Gives their names."""
        with self._editing() as edit:
            found = {name: edit._read(name) for name in sorted(edit._names())}
            copies = {name: stored for name, stored in found.items() if stored and stored.copied}
            for name, stored in copies.items():
                edit._write(name, replace(stored, copied=None))
        return list(copies)

    def remove(self, name: str) -> None:
        """It reads nothing, so a damaged schedule can be removed."""
        check_name("schedule", name)
        with self._editing() as edit:
            if not edit._ledgers.drop(_LEDGER + name):
                raise edit._unknown(name)

    def fire(self, name: str, submitters: Mapping[str, Submitter]) -> Schedule | None:
        """Submit a due tick, by its graph. Gives the schedule then, or None if none was due.

        If the run is refused, the tick has passed all the same, and `error` says why.
        """
        seen, now = self._read(name), now_us()
        if seen is None or (tick := seen.due_us) is None or tick > now:
            return None
        plan, progress, error = seen.plan, seen.progress, None
        if (submitter := submitters.get(plan.graph)) is None:
            return None
        is_missed = plan.catch_up == "none" and now - tick > _ON_TIME_US
        if plan.thread and not is_missed:
            key = f"tick:{seen.created_us}:{tick}"
            error = _refusal(lambda: submitter.enqueue_tick(_runnable(name, seen), key))
        with self._editing() as edit:
            stored = edit._read(name)
            if stored is None or (stored.updated_us, stored.due_us) != (seen.updated_us, tick):
                return None
            if is_missed:
                on_time = plan.tick_after(now - _ON_TIME_US, anchor_us=tick)
                edit._advance(name, stored, replace(progress, next_us=on_time))
                return None
            threads = edit._ledgers.threads
            thread = plan.thread or _thread_for(threads, name, plan, tick)
            if not plan.thread:
                error = _refusal(
                    lambda: submitter.submit_tick(threads, _runnable(name, stored), thread)
                )
            next_us = plan.tick_after(tick if plan.catch_up == "all" else now, anchor_us=tick)
            if error:
                return edit._advance(name, stored, replace(progress, next_us=next_us, error=error))
            return edit._advance(name, stored, _Progress(next_us, progress.runs + 1, thread))

    @contextmanager
    def _editing(self) -> Iterator["Schedules"]:
        with self._ledgers.edit() as ledgers:
            yield Schedules(ledgers)

    def _names(self) -> set[str]:
        return set(self.changed(0)[1])

    def _get(self, name: str) -> _Stored:
        check_name("schedule", name)
        if stored := self._read(name):
            return stored
        raise self._unknown(name)

    def _unknown(self, name: str) -> InvalidArgument:
        hint = suggest(name, sorted(self._names()))
        return InvalidArgument(f"The log has no schedule {name!r}. {hint}".rstrip())

    def _read(self, name: str) -> _Stored | None:
        if (ends := self._ledgers.ends(_LEDGER + name)) is None:
            return None
        try:
            stored = msgspec.convert(ends.first.data, _Stored)
            if ends.last.namespace == _TICK:
                stored = replace(stored, progress=msgspec.convert(ends.last.data, _Progress))
        except msgspec.ValidationError as error:
            message = f"Schedule {name!r} cannot be read: {error}. Remove it, and set it again."
            raise CorruptLog(message) from error
        return replace(stored, copied=ends.copied)

    def _write(self, name: str, stored: _Stored) -> Schedule:
        entry = msgspec.to_builtins(replace(stored, copied=None))
        self._ledgers.begin_anew(_LEDGER + name, _PLAN, entry, copied=stored.copied)
        return stored.shown(name)

    def _advance(self, name: str, stored: _Stored, progress: _Progress) -> Schedule:
        stored = replace(stored, progress=progress)
        if (length := self._ledgers.length(_LEDGER + name)) >= TICKS_KEPT:
            return self._write(name, stored)
        self._ledgers.append(_LEDGER + name, length, _TICK, msgspec.to_builtins(progress))
        return stored.shown(name)


def _runnable(name: str, stored: _Stored) -> Schedule:
    if stored.plan.redactions > stored.redactions:
        raise InvalidValue(f"It was redacted, so a run would be given {REDACTED}. Set it again.")
    return stored.shown(name)


def _refusal(submit: Callable[[], object]) -> str | None:
    """Why the run was refused. An outage is raised instead, so that the tick is tried again."""
    try:
        submit()
    except Exception as error:
        if is_outage(error):
            raise
        text = f"{type(error).__name__}: {error}"[:_ERROR_CHARS_MAX]
        return text.encode(errors="replace").decode()
    return None


def _thread_for(threads: Threads, name: str, plan: Timetable, tick_us: int) -> str:
    """A name that no thread has, such as "digest-20270101T070000Z"."""
    fraction = ".%f" if plan.every_us and plan.every_us % 1_000_000 else ""
    stem = f"{name}-{to_time(tick_us):%Y%m%dT%H%M%S{fraction}Z}"
    names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    return next(each for each in names if threads.store.find(each) is None)


# Checking what a caller gives.


def timetable_of(
    graph: str,
    every: float | timedelta | None,
    cron: str | None,
    timezone: str | tzinfo | None,
    input: Mapping[str, Any] | None,
    thread: str | None,
    until: datetime | None,
    catch_up: CatchUp,
    priority: int,
    metadata: Mapping[str, Any] | None,
) -> Timetable:
    """The arguments of `Log.schedule`, checked."""
    if not (is_text(graph) and graph):
        raise InvalidArgument(f"`graph_name` is text, such as `graph.name`, not {graph!r:.80}.")
    if (every is None) == (cron is None):
        raise InvalidArgument("A schedule takes either `every` (seconds) or `cron`.")
    if every is not None and timezone is not None:
        raise InvalidArgument("`timezone` goes with `cron`. `every` counts elapsed seconds.")
    if every is not None and to_seconds("every", every) < EVERY_S_MIN:
        raise InvalidArgument(f"`every` is at least {EVERY_S_MIN} seconds, not {every!r}.")
    check_kind("cron", cron, str | None, "text, such as '0 7 * * *'")
    zone = "UTC" if timezone in (None, UTC) else getattr(timezone, "key", timezone)
    check_kind("timezone", zone, str, "a name such as 'Europe/Paris', or a ZoneInfo")
    check_kind("until", until, datetime | None, "a datetime")
    if catch_up not in get_args(CatchUp):
        raise InvalidArgument(f"`catch_up` is 'one', 'all' or 'none', not {catch_up!r:.80}.")
    if thread is not None:
        check_thread_id(thread)
    check_priority(priority)
    metadata_events(None, checked_metadata({} if metadata is None else metadata))  # Its threads'.
    return Timetable(
        graph,
        None if every is None else round(to_seconds("every", every) * 1e6),
        cron,
        str(zone),
        _stored_dict("input", input),
        thread,
        to_microseconds(until) if until else None,
        catch_up,
        priority,
        _stored_dict("metadata", metadata),
    )


def _stored_dict(parameter: str, given: Mapping[str, Any] | None) -> Wire:
    check_kind(parameter, given, Mapping | None, "a dict")
    values = dict(given or {})
    try:
        check_value(values, _PLAN_LIMITS)
        return ANY.encode(values)
    except Mismatch as mismatch:
        subject = f"The schedule's `{parameter}`, in which a class is given as its JSON,"
        raise mismatch.error(subject) from None
