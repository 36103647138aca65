"""Limits that hold across all processes of a log.

One ledger has the limits, and another the queue of `core/admission.py`. In each process one OS
thread, the keeper, speaks for all of that process's calls. In a pass it reads what others have
appended, and appends one entry: who has left, who joins, and who is admitted. Of two keepers that
append at once, one loses and tries again, so every admission is decided on the whole queue.

A ticket bears its keeper's claim, and any other keeper removes it once that claim is dead. Every
few hundred entries the ledger begins anew from the queue as it stands.
"""

import atexit
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass
from time import monotonic
from weakref import WeakSet

import msgspec

from eventgraph.core.admission import (
    LimitRule,
    Queue,
    QueueChange,
    QueueTicket,
    Target,
    in_last_minute,
)
from eventgraph.core.codec.shapes import is_text
from eventgraph.core.errors import CorruptLog, InvalidArgument, StorageError, suggest
from eventgraph.core.events import Usage
from eventgraph.core.limits import check_count, check_name, listed
from eventgraph.core.showing import bounded
from eventgraph.log.clock import now_us, skip_towards
from eventgraph.log.ledgers import Ledgers, LedgerTail
from eventgraph.log.threads import Threads

_RULES_LEDGER, _QUEUE_LEDGER = "limits", "limits/queue"
_RULES, _QUEUE, _CHANGE = "limit.rules", "limit.queue", "limit.change"
ENTRIES_KEPT = 256
_COUNT_MAX = 10**15
_RULES_FRESH_S = 1.0
"""A run that is under way learns so soon of another process's change to the limits."""
_POLL_S = 0.01
_PROBE_S = 0.25
"""Neither a death nor the passing of time appends anything, so waiters look this often."""
_LINGER_S = 1.0
_SETTLING_S_MAX = 5.0


@bounded
@dataclass(frozen=True)
class SharedLimit:
    """A limit and its use. `Log.limit` explains the fields that it takes."""

    name: str
    concurrency: int | None
    calls_per_minute: int | None
    tokens_per_minute: int | None
    models: list[str]
    tools: list[str]
    steps: list[str]
    nodes: list[str]
    running: list[str]
    """The thread of each call that is under way."""
    waiting: list[str]
    """The thread of each call that waits, in order."""
    calls: int
    """`calls` and `tokens` count the last minute."""
    tokens: int


class LimitPlace:
    """A call's request to go ahead. `on_news` is called on the keeper's OS thread."""

    is_admitted = is_deadlocked = has_left = False
    error: BaseException | None = None
    """Why the log could not be asked."""

    def __init__(self, ticket: QueueTicket, on_news: Callable[[], object]) -> None:
        self.id, self.ticket, self.on_news = os.urandom(8).hex(), ticket, on_news
        self.blockers: list[str] = []
        """The limits that it had to wait for."""
        self.spent: dict[str, int] | None = None if ticket.tokens else {}
        """Its tokens under each limit. None keeps what it was expected to spend."""


inside: ContextVar[tuple[LimitPlace, ...] | None] = ContextVar("places", default=None)
"""The places of the calls around the current code, innermost first. None outside any task."""


def charge(places: tuple[LimitPlace, ...], usage: Usage) -> None:
    """Count tokens once in each limit, on the innermost place that is under it."""
    if usage.input_tokens is None and usage.output_tokens is None:
        return
    tokens, charged = (usage.input_tokens or 0) + (usage.output_tokens or 0), set[str]()
    for place in places:
        spent = dict(place.spent or {})
        for name in set(place.ticket.limits) - charged:
            spent[name] = spent.get(name, 0) + tokens
        place.spent = spent
        charged.update(place.ticket.limits)


class SharedLimits:
    """The limits of a log, and this process's places in them."""

    def __init__(self, threads: Threads) -> None:
        self._threads, self._ledgers = threads, Ledgers(threads)
        self._known: tuple[int | None, dict[str, LimitRule]] = None, {}
        self._fresh_until = 0.0
        self._keeper: _Keeper | None = None
        self._lock = threading.Lock()

    def read_rules(self) -> Mapping[str, LimitRule]:
        """As they are now. Unless they have changed, that costs one look at an index."""
        known = self._known
        if (version := self._ledgers.version(_RULES_LEDGER)) != known[0]:
            self._known = known = version, _rules_in(self._ledgers)
        self._fresh_until = monotonic() + _RULES_FRESH_S
        return known[1]

    def rules(self) -> Mapping[str, LimitRule]:
        """As they were at most `_RULES_FRESH_S` ago."""
        if monotonic() >= self._fresh_until:
            self._fresh_until = monotonic() + _RULES_FRESH_S
            with suppress(StorageError):  # The run's next commit meets it too.
                self.read_rules()
        return self._known[1]

    def covering(self, target: Target, names: Callable[[], list[str]]) -> list[str]:
        """The limits that cover any of these names."""
        if not (rules := self.rules()):
            return []
        given = names()
        return [name for name, rule in rules.items() if rule.covers(target, given)]

    def put(self, name: str, rule: LimitRule | None) -> None:
        """Set a limit, or with None remove it."""
        check_name("limit", name)
        with self._ledgers.edit() as ledgers:
            try:
                rules = _rules_in(ledgers)
            except CorruptLog:
                rules = {name: LimitRule()}  # Setting them again is the way out.
            if rule is None and name not in rules:
                raise InvalidArgument(f"The log has no limit {name!r}. {suggest(name, rules)}")
            if rules.get(name) != rule:
                kept = {n: r for n, r in sorted((rules | {name: rule}).items()) if r is not None}
                ledgers.begin_anew(_RULES_LEDGER, _RULES, msgspec.to_builtins(kept))
        self.read_rules()

    def all(self) -> list[SharedLimit]:
        self.settle()
        if not (rules := self.read_rules()):
            return []
        queue, store, second = _QueueLedger(self._ledgers).read(), self._threads.store, _second()
        dead = _dead_owners(self._threads, queue)
        tickets = [ticket for ticket in queue.tickets.values() if ticket.owner not in dead]
        rows = {id: store.row(id) for id in {ticket.thread for ticket in tickets}}

        def threads(name: str, *, admitted: bool) -> list[str]:
            found = (t for t in tickets if name in t.limits and bool(t.admission) == admitted)
            return [row.name for ticket in found if (row := rows[ticket.thread])]

        return [
            SharedLimit(
                name,
                **msgspec.structs.asdict(deepcopy(rule)),
                running=threads(name, admitted=True),
                waiting=threads(name, admitted=False),
                calls=in_last_minute(queue.calls, name, second),
                tokens=in_last_minute(queue.tokens, name, second),
            )
            for name, rule in rules.items()
        ]

    def join(self, place: LimitPlace) -> None:
        """Queue for the place, without blocking. Whatever comes of it, the caller must `leave`."""
        with self._lock:
            if self._keeper is None:
                self._keeper = _Keeper(self._threads, self._ledgers, self.read_rules)
        self._keeper.join(place)

    def leave(self, place: LimitPlace) -> None:
        """Give up the place, without blocking. A second call does nothing."""
        if self._keeper and not place.has_left:
            place.has_left = True
            self._keeper.wake()

    def settle(self) -> None:
        """Wait until the log knows of the calls that have ended."""
        if self._keeper:
            self._keeper.settle()

    def close(self) -> None:
        if self._keeper:
            self._keeper.close()


def rule_of(counts: Mapping[str, int | None], targets: Mapping[str, Iterable[str]]) -> LimitRule:
    """The arguments of `Log.limit`, checked."""
    for name, count in counts.items():
        if count is not None:
            check_count(name, count, least=1)
            if count > _COUNT_MAX:
                raise InvalidArgument(f"`{name}` is {_COUNT_MAX:,} at most. Or leave it out.")
    patterns = {name: list(listed(name, given)) for name, given in targets.items()}
    for name, given in patterns.items():
        if not all(is_text(pattern) and pattern for pattern in given):
            raise InvalidArgument(f"`{name}` takes names, or patterns like '*', not {given!r:.80}.")
    for choices in counts, patterns:
        if not any(choices.values()):
            raise InvalidArgument(f"A limit needs at least one of {', '.join(choices)}.")
    return msgspec.convert({**counts, **patterns}, LimitRule)


def _rules_in(ledgers: Ledgers) -> dict[str, LimitRule]:
    try:
        ends = ledgers.ends(_RULES_LEDGER)
        return msgspec.convert(ends.last.data, dict[str, LimitRule]) if ends else {}
    except (CorruptLog, msgspec.ValidationError) as error:
        raise CorruptLog("The log's shared limits are damaged. Set each of them again.") from error


def _second() -> int:
    return now_us() // 1_000_000


def _dead_owners(threads: Threads, queue: Queue) -> set[str]:
    owners = {ticket.owner for ticket in queue.tickets.values()}
    return {owner for owner in owners if not threads.claims.is_alive(owner)}


class _QueueLedger:
    """The queue, folded from its ledger."""

    def __init__(self, ledgers: Ledgers) -> None:
        self._tail, self._queue = LedgerTail(ledgers, _QUEUE_LEDGER), Queue()

    def read(self) -> Queue:
        """It gives the same object for as long as nothing is appended."""
        try:
            if entries := self._tail.read():
                self._queue = self._queue.copy()
            for entry in entries:
                if entry.namespace == _QUEUE:
                    self._queue = msgspec.convert(entry.data, Queue)
                else:
                    self._queue.apply(msgspec.convert(entry.data, QueueChange))
        except (CorruptLog, KeyError, ValueError):
            self._tail.skip_to_end()  # Waiters join again, and the next entry replaces it all.
            self._queue = Queue()
        return self._queue

    def append(self, change: QueueChange, outcome: Queue) -> bool:
        if 0 < self._tail.length < ENTRIES_KEPT:
            is_stored = self._tail.append(_CHANGE, msgspec.to_builtins(change))
        else:
            is_stored = self._tail.begin_anew(_QUEUE, msgspec.to_builtins(outcome))
        if is_stored:
            self._queue = outcome
        return is_stored


class _Keeper:
    """Brings the queue in line with this process's places. Its OS thread ends when it is idle."""

    def __init__(
        self, threads: Threads, ledgers: Ledgers, rules: Callable[[], Mapping[str, LimitRule]]
    ) -> None:
        self._threads, self._rules, self._ledger = threads, rules, _QueueLedger(ledgers)
        self._places: dict[str, LimitPlace] = {}
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._has_news = self._has_put_off = self._is_failing = self._is_closed = False
        self._owner = ""
        self._seen: Queue | None = None
        self._seen_at, self._next_probe = 0, 0.0
        _keepers.add(self)

    def join(self, place: LimitPlace) -> None:
        with self._changed:
            if self._is_closed:
                raise StorageError("The log is closed. Open it again.")
            if self._thread is None:
                thread = threading.Thread(target=self._keep, name="eventgraph-limits", daemon=True)
                thread.start()
                self._thread = thread
            self._places[place.id] = place
            self.wake()

    def wake(self) -> None:
        with self._changed:
            self._has_news = True
            self._changed.notify_all()

    def settle(self) -> None:
        with self._changed:
            left = {id for id, place in self._places.items() if place.has_left}
            self._changed.wait_for(
                lambda: self._is_failing or left.isdisjoint(self._places), _SETTLING_S_MAX
            )

    def close(self) -> None:
        self.settle()
        with self._changed:
            self._is_closed, thread = True, self._thread
            self._changed.notify_all()
        if thread:
            thread.join(_SETTLING_S_MAX)

    def _keep(self) -> None:
        while (places := self._next_pass()) is not None:
            try:
                while not self._pass(places):
                    self._seen = None
                self._is_failing = False
            except BaseException as error:
                self._is_failing, self._seen = True, None
                _refuse(places, error)
        _refuse(list(self._places.values()), StorageError("The log is closed. Open it again."))

    def _next_pass(self) -> list[LimitPlace] | None:
        """Wait until there may be something to do. None ends the OS thread."""
        with self._changed:
            self._changed.notify_all()
            while not (self._has_news or self._is_closed):
                is_polling = any(p.has_left or not p.is_admitted for p in self._places.values())
                pause = (_PROBE_S if self._is_failing else _POLL_S) if is_polling else _LINGER_S
                if not self._changed.wait(pause) and (is_polling or not self._places):
                    break
            if self._is_closed or not self._places:
                self._thread = None
                return None
            if self._has_news:
                self._has_news, self._seen = False, None
            return list(self._places.values())

    def _pass(self, places: list[LimitPlace]) -> bool:
        """False if another keeper appended first."""
        queue, is_probing = self._ledger.read(), monotonic() >= self._next_probe
        second = _second()
        if queue is self._seen and second == self._seen_at and not is_probing:
            return True
        change, gone = QueueChange(second), [place for place in places if place.has_left]
        if is_probing:
            dead = _dead_owners(self._threads, queue)
            change.left = {id: None for id, t in queue.tickets.items() if t.owner in dead}
        for place in gone:
            if place.id in queue.tickets:
                change.left[place.id] = place.spent if place.is_admitted else {}
        waiting = [place for place in places if not (place.is_admitted or place.has_left)]
        for place in waiting:
            if place.id not in queue.tickets or place.id in change.left:
                change.joined[place.id] = msgspec.structs.replace(place.ticket, owner=self._claim())
        outcome = queue.copy()
        outcome.apply(change)
        change.admitted, blocked, deadlocked = outcome.admit(self._rules(), change.second)
        if change.left and not (change.joined or change.admitted or blocked or self._has_put_off):
            self._has_put_off, self._seen = True, None  # The next call's entry may take it along.
            return True
        if change.left or change.joined or change.admitted:
            if not self._ledger.append(change, outcome):
                return False
            queue, self._has_put_off = outcome, False
        self._seen, self._seen_at = queue, second
        if is_probing:
            self._next_probe = monotonic() + _PROBE_S
        self._announce(gone, waiting, blocked, deadlocked)
        if blocked and (until := outcome.idle_until()):
            skip_towards(until * 1_000_000)
        return True

    def _announce(
        self,
        gone: list[LimitPlace],
        waiting: list[LimitPlace],
        blocked: Mapping[str, list[str]],
        deadlocked: str | None,
    ) -> None:
        with self._changed:
            for place in gone:
                del self._places[place.id]
        for place in waiting:
            if place.id not in blocked:
                place.is_admitted = True
                place.on_news()
            elif place.id == deadlocked or not place.blockers:
                place.blockers = blocked[place.id]
                place.is_deadlocked = place.id == deadlocked
                place.on_news()

    def _claim(self) -> str:
        """A claim ends with its connection to a server, and is then made anew."""
        claims = self._threads.claims
        if not (self._owner and claims.is_alive(self._owner)):
            self._owner = claims.claim()
        return self._owner


def _refuse(places: list[LimitPlace], error: BaseException) -> None:
    for place in places:
        if not (place.is_admitted or place.has_left or place.error):
            place.error = error
            place.on_news()


_keepers: WeakSet[_Keeper] = WeakSet()


@atexit.register
def _settle_all() -> None:
    """A program that never closes its log must still report the tokens of its last call."""
    for keeper in list(_keepers):
        keeper.settle()
