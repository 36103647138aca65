"""Who may go ahead under the shared limits: a queue of tickets, and the rules that admit them.

A call that comes under some limits joins the queue with one ticket for all of them, is admitted to
all at once, and leaves when it ends. `Queue.apply` folds such changes, and `Queue.admit` decides:

- Tickets go in the order in which they joined. One that waits holds up only its own limits.
- A ticket inside another goes first, since its work is under way. If the outer one has a place in
  the same limit, it lends that place to one inner ticket at a time.
- If holders wait for each other's places, the last to wait is refused.
- Calls and tokens are counted by the second. A call's tokens are known only at its end, so until
  then it counts for what it is likely to spend.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

Target: TypeAlias = Literal["models", "tools", "steps", "nodes"]

WAITING, ADMITTED = "limit.waiting", "limit.admitted"
"""The namespaces of the events with which a thread shows that one of its tasks had to wait."""

MINUTE_S = 62
"""How many whole seconds count. The spare ones cover the way from an admission to the server."""

_TYPICAL_DECAY = 0.9


class LimitRule(Struct, frozen=True, omit_defaults=True):
    """One limit: how much it allows, and patterns for the names of what it covers."""

    concurrency: int | None = None
    calls_per_minute: int | None = None
    tokens_per_minute: int | None = None
    models: list[str] = []
    tools: list[str] = []
    steps: list[str] = []
    nodes: list[str] = []

    def covers(self, target: Target, names: list[str]) -> bool:
        patterns: list[str] = getattr(self, target)
        return any(name == p or fnmatchcase(name, p) for p in patterns for name in names)


class Admission(Struct, frozen=True, omit_defaults=True):
    second: int
    lenders: dict[str, str] = {}
    """By limit, the ticket whose place it uses."""
    tokens: dict[str, int] = {}
    """By limit, what it counts for until it leaves."""


class QueueTicket(Struct, frozen=True, omit_defaults=True):
    owner: str
    """A claim. The ticket lapses with it."""
    thread: int
    limits: list[str]
    within: list[str] = []
    """The tickets of the calls that it is inside, innermost first."""
    tokens: int = 0
    """What it expects to spend."""
    admission: Admission | None = None


class QueueChange(Struct, omit_defaults=True):
    """Its parts apply in this order. Each is by the ticket's id."""

    second: int
    left: dict[str, dict[str, int] | None] = {}
    """The tokens that each spent under each limit, or None if that is not known."""
    joined: dict[str, QueueTicket] = {}
    admitted: dict[str, Admission] = {}


class Verdicts(NamedTuple):
    """What becomes of the waiting tickets."""

    admitted: dict[str, Admission]
    blocked: dict[str, list[str]]
    """Each of the others, with the limits in its way."""
    deadlocked: str | None
    """One of those, which has to leave before any that wait with it can go."""


class Queue(Struct, omit_defaults=True):
    """The tickets of all limits of a log, and what the last minute has used."""

    tickets: dict[str, QueueTicket] = {}
    calls: dict[str, dict[str, int]] = {}
    """By limit, and then by second. So is `tokens`."""
    tokens: dict[str, dict[str, int]] = {}
    typical: dict[str, int] = {}
    """By limit, the tokens of its larger recent calls. It is missing until a call has ended."""

    def copy(self) -> "Queue":
        calls, tokens = (
            {n: dict(c) for n, c in each.items()} for each in (self.calls, self.tokens)
        )
        return Queue(dict(self.tickets), calls, tokens, dict(self.typical))

    def apply(self, change: QueueChange) -> None:
        for counts in self.calls, self.tokens:
            for name, by_second in list(counts.items()):
                counts[name] = {s: n for s, n in by_second.items() if _counts(s, change.second)}
                if not counts[name]:
                    del counts[name]
        for id, spent in change.left.items():
            if (ticket := self.tickets.pop(id, None)) and ticket.admission and spent is not None:
                self._settle(ticket.admission, spent, change.second)
        self.tickets |= change.joined
        for id, admission in change.admitted.items():
            self._enter(id, admission)

    def admit(self, rules: Mapping[str, LimitRule], second: int) -> "Verdicts":
        """Admit whoever may go."""
        return _Round(self, rules, second).run()

    def idle_until(self) -> int | None:
        """If every ticket waits, or is around one that does: the second when a count next falls."""
        waiting = {id: t for id, t in self.tickets.items() if t.admission is None}
        held_up = {*waiting, *(outer for ticket in waiting.values() for outer in ticket.within)}
        if not (waiting and held_up.issuperset(self.tickets)):
            return None
        seconds = (int(s) for each in (*self.calls.values(), *self.tokens.values()) for s in each)
        return min((second + MINUTE_S for second in seconds), default=None)

    def _enter(self, id: str, admission: Admission) -> None:
        ticket = self.tickets[id] = replace(self.tickets[id], admission=admission)
        for name in ticket.limits:
            _add(self.calls, name, admission.second, 1)
        for name, tokens in admission.tokens.items():
            _add(self.tokens, name, admission.second, tokens)

    def _settle(self, admission: Admission, spent: dict[str, int], second: int) -> None:
        for name, tokens in admission.tokens.items():
            if str(admission.second) in self.tokens.get(name, ()):
                _add(self.tokens, name, admission.second, -tokens)
            typical = self.typical.setdefault(name, 0)
            if spent.get(name):
                self.typical[name] = max(spent[name], int(typical * _TYPICAL_DECAY))
        for name, tokens in spent.items():
            _add(self.tokens, name, second, tokens)


def in_last_minute(counts: dict[str, dict[str, int]], name: str, second: int) -> int:
    return sum(n for each, n in counts.get(name, {}).items() if _counts(each, second))


def _counts(then: str, second: int) -> bool:
    return abs(second - int(then)) < MINUTE_S  # A clock that was set back must not block for long.


def _add(counts: dict[str, dict[str, int]], name: str, second: int, number: int) -> None:
    by_second = counts.setdefault(name, {})
    by_second[str(second)] = by_second.get(str(second), 0) + number


class _Round:
    """One pass over the waiting tickets."""

    def __init__(self, queue: Queue, rules: Mapping[str, LimitRule], second: int) -> None:
        self._queue, self._rules, self._second = queue, rules, second
        self.admitted: dict[str, Admission] = {}
        self.blocked: dict[str, list[str]] = {}
        self._holders: defaultdict[str, set[str]] = defaultdict(set)
        self._places = Counter[str]()
        """How many are taken, or kept for a waiter, in each limit."""
        self._lent: set[tuple[str, str]] = set()
        self._calls = Counter({n: in_last_minute(queue.calls, n, second) for n in rules})
        self._tokens = Counter({n: in_last_minute(queue.tokens, n, second) for n in rules})
        self._short_of_tokens: set[str] = set()
        """There, a large call waits, which small ones must not keep overtaking."""
        self._has_waiter: set[str] = set()
        for id, ticket in queue.tickets.items():
            if ticket.admission:
                self._note_holder(id, ticket, ticket.admission)

    def run(self) -> Verdicts:
        tickets = self._queue.tickets
        waiting = [id for id, ticket in tickets.items() if ticket.admission is None]
        inner = {id: None for id in waiting if any(each in tickets for each in tickets[id].within)}
        without_place = {id: full for id in inner if (full := self._try(id))}
        deadlocked = self._deadlocked(without_place)
        for id in waiting:
            if id not in inner:
                self._try(id)
                self._keep_places(id)
        return Verdicts(self.admitted, self.blocked, deadlocked)

    def _try(self, id: str) -> list[str]:
        """Admit the ticket if it fits. Gives the limits in which it lacks a place."""
        ticket = self._queue.tickets[id]
        rules = {name: self._rules[name] for name in ticket.limits if name in self._rules}
        lenders = {name: lender for name in rules if (lender := self._lender(ticket, name))}
        full = [
            name
            for name, rule in rules.items()
            if rule.concurrency and name not in lenders and self._places[name] >= rule.concurrency
        ]
        tokens = {
            name: min(max(ticket.tokens, self._queue.typical.get(name, 0)), rule.tokens_per_minute)
            for name, rule in rules.items()
            if rule.tokens_per_minute
        }
        spent = [name for name, rule in rules.items() if self._is_spent(ticket, name, rule, tokens)]
        if blockers := sorted({*spent, *full}):
            self.blocked[id] = blockers
            return full
        self.admitted[id] = admission = Admission(self._second, lenders, tokens)
        self._queue.apply(QueueChange(self._second, admitted={id: admission}))
        self._note_holder(id, ticket, admission)
        self._calls.update(ticket.limits)
        self._tokens.update(tokens)
        return []

    def _is_spent(
        self, ticket: QueueTicket, name: str, rule: LimitRule, needs: dict[str, int]
    ) -> bool:
        """Whether the limit has too few calls or tokens left in this minute."""
        if rule.calls_per_minute and self._calls[name] >= rule.calls_per_minute:
            return True
        if not rule.tokens_per_minute:
            return False
        outer = [id for id in ticket.within if id in self._holders[name]]
        left = rule.tokens_per_minute - self._tokens[name]
        left += sum(self._counts_for(id, name) or 0 for id in outer)
        # Until one call has shown what calls spend, they go one at a time.
        others = self._holders[name].difference(outer) if name not in self._queue.typical else ()
        is_untried = not outer and any(self._counts_for(id, name) is not None for id in others)
        if is_untried or left < max(needs[name], 1):
            self._short_of_tokens.add(name)
        return name in self._short_of_tokens

    def _counts_for(self, holder: str, name: str) -> int | None:
        """The tokens that a holder counts for. None if it was admitted over a minute ago."""
        admission = self._queue.tickets[holder].admission
        is_recent = admission and _counts(str(admission.second), self._second)
        return admission.tokens.get(name, 0) if admission and is_recent else None

    def _lender(self, ticket: QueueTicket, name: str) -> str | None:
        nearest = next((id for id in ticket.within if id in self._holders[name]), None)
        return None if (name, nearest) in self._lent else nearest

    def _note_holder(self, id: str, ticket: QueueTicket, admission: Admission) -> None:
        for name in ticket.limits:
            self._holders[name].add(id)
            if (lender := admission.lenders.get(name, "")) in self._queue.tickets:
                self._lent.add((name, lender))
            else:
                self._places[name] += 1

    def _keep_places(self, id: str) -> None:
        """The first to wait for a limit keeps a place in its others, or it might never have all."""
        blockers = self.blocked.get(id, [])
        if not self._has_waiter.issuperset(blockers):
            self._places.update(set(self._queue.tickets[id].limits).difference(blockers))
            self._has_waiter.update(blockers)

    def _deadlocked(self, lacking: dict[str, list[str]]) -> str | None:
        """The last waiter to lack a place which only holders around such waiters have.

        One that merely waits behind them is passed over, since its leaving would free nobody.
        """
        tickets = self._queue.tickets
        while True:
            stuck = {holder for id in lacking for holder in tickets[id].within}
            full = {
                id: [name for name in names if self._holders[name] <= stuck]
                for id, names in lacking.items()
            }
            wanted = {h for names in full.values() for name in names for h in self._holders[name]}
            still = {
                id: names
                for id, names in full.items()
                if names and not wanted.isdisjoint(tickets[id].within)
            }
            if len(still) == len(lacking):
                return next(reversed(still), None)
            lacking = still
