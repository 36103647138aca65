"""Slots: the names under which a task's effects, questions, sleeps and drawn values are logged.

A task that runs again finds its records by reaching the same names:

    0:pay           the first call of the effect "pay"
    0:pay~try2      the second try of that call
    1:pay#0/send    the second call of "send" by that call's function
    ?0  ~0  now:0   the first question, sleep and reading of the clock
"""

from collections.abc import Callable, Collection
from typing import Any, Protocol

from eventgraph.core.codec.wire import Wire
from eventgraph.core.events import FilesChanged, Usage
from eventgraph.core.state import QUESTION, SLEEP, Question, Task, Thread, effect_slot
from eventgraph.engine.branches import NEVER, Occurrences, Turns, current_branch
from eventgraph.engine.host import Flight, TaskHost, flight_of, is_same
from eventgraph.log.forks import first_try, idempotency_token, own_key


class RunningEffect(Protocol):
    """What an effect's function may need of its `EffectCall`, which is built on this module."""

    name: str
    key: str
    occurrence: int
    slot: str
    on_key: Callable[[], None] | None

    def add_usage(self, usage: Usage) -> None: ...
    def as_author(self) -> FilesChanged: ...


class Slots:
    """Names one attempt's effects, questions and sleeps, by the order in which it reaches them.

    What an effect's function asks or does is numbered apart, under a prefix like "pay#0/". An
    attempt that recalls the effect skips its function, and must give the rest the same names.
    """

    def __init__(self, host: TaskHost, trunk: int) -> None:
        self._host = host
        self._waits: dict[str, int] = {}
        self._occurrences: Occurrences | None = None
        self._asked: set[str] = set()
        self._passed_over: set[str] = set()
        self.on_reach: Callable[[str], None] | None = None
        """Is told of each slot that the attempt takes, by the code that takes it."""
        self.carried: dict[str, Question] = {}
        """By slot, the waits and drawn values that the same code got in an earlier task.

        `on_reach` may add one, which is then given without being logged again.
        """
        self._trunk = trunk
        self._turns: dict[object, Turns] = {}
        self._spans: dict[str, dict[str, tuple[int, int]]] = {}
        """When the recorded effects began and ended, by their prefix and slot."""
        self.has_branches = False
        self.given_keys: set[str] = set()
        """The idempotency keys that the attempt has asked for."""
        self.reached: set[str] = set()
        """The slots of the effects that the attempt has called."""
        self.met_failure = False
        """Whether one of those had a recorded failure, and no new effect has followed yet."""
        self.flights: dict[str, Flight] = {}
        """Of the effects that the attempt has begun and that have no logged end, by slot."""
        self.memory_reads: dict[str, dict[int, Any]] = {}
        """What the attempt has seen of each item of memory, by branch."""
        self._key_owners: dict[str, str] = {}
        self._has_warned = False

    @property
    def occurrences(self) -> Occurrences:
        """Use it within `recording`."""
        if self._occurrences is None:
            self._occurrences = Occurrences(self._host.folded, self._trunk)
            for slot, effect in self._host.folded.effects.items():
                self.has_branches |= effect.after is not None
                span = (effect.began, effect.ended) if effect.ended else (0, NEVER)
                if effect.ended or effect.in_flight:
                    prefix = effect.key.removesuffix(own_key(effect.key))
                    self._spans.setdefault(prefix, {})[slot] = span
        return self._occurrences

    def reach(self, slot: str) -> None:
        """The attempt calls the effect in this slot."""
        self.reached.add(slot)
        if self.on_reach:
            self.on_reach(slot)

    def pass_over(self, slot: str) -> None:
        """Within `recording`: the attempt skips the code that took the slot, so no other may."""
        if effect := self._host.folded.effects.get(slot):
            self.occurrences.use_up(effect.key, int(slot.partition(":")[0]))
            self.reached.add(slot)
            self.turns().leave(slot)
        else:
            self._passed_over.add(slot)
            self._asked.add(slot)

    def turns(self) -> Turns:
        """The order of the effects that earlier attempts made at the caller's depth."""
        prefix = self.prefix()
        return self.turns_of(prefix, lambda: self._spans.get(prefix, {}))

    def turns_of(self, group: object, spans: Callable[[], dict[Any, tuple[int, int]]]) -> Turns:
        if group not in self._turns:
            host = self._host
            self._turns[group] = Turns(spans(), lambda: bool(host.halted) or host.is_cancelled)
        return self._turns[group]

    def enclosing(self) -> RunningEffect | None:
        """The effect of this attempt whose function is the caller, if there is one."""
        flight = flight_of(self._host)
        return flight.call if flight else None

    def prefix(self) -> str:
        outer = self.enclosing()
        return f"{outer.key}#{outer.occurrence}/" if outer else ""

    def key_for(self, name: str, full_name: str) -> str:
        """The key of a function's effects: its `name`, unless the task calls a namesake first."""
        prefix = self.prefix()
        is_on_record = effect_slot(prefix + full_name, 0) in self._host.folded.effects
        if is_on_record or self._key_owners.setdefault(prefix + name, full_name) != full_name:
            return full_name
        return name

    def take_wait(self, sign: str, series: str = "") -> str:
        """The slot of the next question, sleep or drawn value, which begins with `sign`."""
        slot = self._next_of(sign + self.prefix() + series)
        if self.on_reach:
            self.on_reach(slot)
        return slot

    def _next_of(self, prefix: str) -> str:
        while True:
            self._waits[prefix] = (number := self._waits.get(prefix, 0)) + 1
            if (slot := f"{prefix}{number}") not in self._passed_over:
                return slot

    def take_question(self, question: Wire, value: Any) -> str:
        """The slot of a question. In a branch, that is where it was asked before, if it was."""
        prefix, questions = QUESTION + self.prefix(), self._host.folded.questions
        slot = None
        if questions and current_branch() != self._trunk:
            ours = (s for s in questions if s.removeprefix(prefix).isdigit())
            same = (s for s in ours if is_same(questions[s].value, question, value))
            slot = next((s for s in same if s not in self._asked), None)
        while slot is None or slot in self._asked:
            slot = self._next_of(prefix)
        self._asked.add(slot)
        if self.on_reach:
            self.on_reach(slot)
        return slot

    def idempotency_key(self, key: str) -> str:
        host, outer = self._host, self.enclosing()
        with host.recording(new_work=False):
            if outer and outer.name == key:
                slot = outer.slot
                if outer.on_key:
                    outer.on_key()
            else:
                slot = self.occurrences.next_slot(self.prefix() + key)
            self.given_keys.add(token := token_for(host.thread, host.folded, slot))
            return token

    def warn_of_unreached(self) -> None:
        """For an attempt that has succeeded, and may have passed over what an earlier one did."""
        effects = self._host.folded.effects
        for slot in sorted(effects.keys() - self.reached):
            effect = effects[slot]
            if effect.completed and effect.key == own_key(effect.key):
                self.warn_of_unused(effect.key, "the node no longer makes that call")

    def warn_of_unused(self, key: str, reason: str) -> None:
        """A clock in a prompt makes a task pay again for every later call, and nothing fails."""
        import logging  # It is slow to import.

        host = self._host
        if self._has_warned or (host.policy and host.policy.is_experiment):
            return
        self._has_warned = True
        logging.getLogger("eventgraph").warning(
            "Node %r ran again, and the recorded result of %r goes unused: %s. Unless its code or "
            "state was changed, it depends on a clock or on chance: take those from "
            "eventgraph.now(), uuid() and random(). `eventgraph replay` shows the difference.",
            host.address[0],
            key,
            reason,
        )


def is_nested(slot: str, effects: Collection[str]) -> bool:
    """Whether an effect's or a question's slot lies inside one of these effects' slots."""
    name = slot[1:] if slot.startswith((QUESTION, SLEEP)) else slot.partition(":")[2]
    outers = (outer.partition(":") for outer in effects)
    return any(name.startswith(f"{key}#{occurrence}/") for occurrence, _, key in outers)


def token_for(thread: Thread, task: Task, slot: str) -> str:
    """The idempotency key of the effect in this slot."""
    seed = (task.effects.get(first_try(slot)) or thread).seed
    return idempotency_token(seed, task.position, slot)
