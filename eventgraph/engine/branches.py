"""Effects in a node's concurrent branches: which recorded call each one is, and when it returns.

A branch is an asyncio task or an OS thread that a node starts. Recorded effects take no time, so a
node that runs again would reach them in another order. `Occurrences` gives each call its own
record whatever the order, and `Turns` gives the results back in the order in which they ended.

A result waits up to two seconds for an earlier one whose call the node has not made yet. Values
from `ctx.now()`, `ctx.uuid()` and `ctx.random()` go by the order of their calls, which holds as
long as the branches wait only for effects.
"""

import sys
import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from itertools import pairwise
from typing import Any, NamedTuple
from zlib import crc32

from eventgraph.core.codec.wire import REDACTED, Wire, stands_for
from eventgraph.core.state import Task, effect_slot, is_about_effect, is_held

NEVER = 2**62
"""The end of a call that was cut off, as a race's loser is. It returns after all that did end."""

PATIENCE_S = 2.0
"""How long a result waits for a call that ended before it, and that the node has yet to make."""
_POLL_S = 0.05
"""How often a result that waits looks whether its attempt has halted."""
_SETTLING_TURNS, _SETTLING_S = 12, 0.005
"""How long a node gets to act on one result before the next: on a loop, and on OS threads."""

_previous: ContextVar[tuple[object, str]] = ContextVar("previous", default=(None, ""))
"""The slot of the effect that this branch made last, with a mark of the attempt that made it."""


def running_loop() -> Any:
    asyncio = sys.modules.get("asyncio")  # It is slow to import.
    return asyncio and asyncio._get_running_loop()


def current_branch() -> int:
    loop = running_loop()
    return id(sys.modules["asyncio"].current_task(loop)) if loop else threading.get_ident()


def first_on(subject: object) -> str:
    """The `after` of a branch's first call. `subject` is what it acts on, but does not log.

    It only helps to choose among calls with equal arguments, so it may change between attempts.
    """
    return f"@{crc32(ascii(subject).encode()) >> 8:06x}" if subject else ""


def _previous_slot(after: str | None) -> str | None:
    return "" if after and after.startswith("@") else after


class _Recorded(NamedTuple):
    arguments: Wire
    after: str | None


class Occurrences:
    """Numbers one attempt's calls of each key, so that each gets the number it had before."""

    def __init__(self, task: Task, trunk: int) -> None:
        """`trunk` is the `current_branch` of the node's own function."""
        self._trunk, self._mark = trunk, object()
        self._taken: dict[str, set[int]] = {}
        self._lowest_new: dict[str, int] = {}
        self._earlier = set(task.effects)
        self._untaken: dict[str, dict[int, _Recorded]] = defaultdict(OrderedDict)
        """The calls of earlier attempts that this one has yet to make, by key and occurrence.

        They are taken from the front, after which a plain dict is slow to find its first item.
        """
        self._redacted: list[str] = []
        if task.effects or task.questions:
            self._read_earlier_calls(task)

    def _read_earlier_calls(self, task: Task) -> None:
        calls = {s: (e.key, _Recorded(e.arguments, e.after)) for s, e in task.effects.items()}
        for slot, asked in task.questions.items():
            if is_about_effect(slot) and not asked.child and is_held(asked.value):
                held = asked.value["effect"], _Recorded(asked.value["arguments"], None)
                calls.setdefault(slot, held)
        for number, slot in sorted((int(slot.partition(":")[0]), slot) for slot in calls):
            self._untaken[calls[slot][0]][number] = calls[slot][1]
        self._redacted = [key for key in self._untaken if REDACTED in key]

    def after(self) -> str | None:
        """What tells the caller's branch from others: its previous effect. None outside one."""
        if current_branch() == self._trunk:
            return None
        mark, slot = _previous.get()
        return slot if mark is self._mark else ""

    def note_made(self, slot: str) -> None:
        _previous.set((self._mark, slot))

    def is_first(self, key: str) -> bool:
        return key not in self._taken

    def stored_key(self, key: str) -> str:
        """A key that held a secret must still be found."""
        if self._redacted and not self._untaken.get(key):
            return next((k for k in self._redacted if self._untaken[k] and stands_for(k, key)), key)
        return key

    def take(self, key: str, after: str | None, is_same: Callable[[int, Wire], bool]) -> int:
        """The occurrence of a call. `is_same` compares it with a recorded one's arguments."""
        number = self.own_record(key, after, is_same) if self._untaken.get(key) else None
        if number is None:
            number = self.expected(key, after)
        self.use_up(key, number)
        return number

    def use_up(self, key: str, number: int) -> None:
        self._taken.setdefault(key, set()).add(number)
        self._untaken.get(key, {}).pop(number, None)

    def own_record(
        self, key: str, after: str | None, is_same: Callable[[int, Wire], bool]
    ) -> int | None:
        """The recorded call with the same arguments, and if there are several, the same branch.

        The calls that a node makes one after another, outside any branch, go by their order alone.
        """
        untaken = self._untaken[key].items()
        for number, its in untaken:
            if its.after == after and (after is None or is_same(number, its.arguments)):
                return number
        if _previous_slot(after) == "":  # What it acts on may have changed.
            for number, its in untaken:
                if _previous_slot(its.after) == "" and is_same(number, its.arguments):
                    return number
        return next((n for n, its in untaken if is_same(n, its.arguments)), None)

    def expected(self, key: str, after: str | None) -> int:
        """The occurrence of a call that matches no record: one that has changed, or a new one."""
        if untaken := self._untaken.get(key, {}):
            after = _previous_slot(after)
            for number, its in untaken.items():
                if _previous_slot(its.after) == after:
                    return number
            # A branch that has come this far as recorded leaves other branches' records alone.
            is_on_record = after == "" or after in self._earlier
            for number, its in untaken.items():
                if its.after is None or not is_on_record:
                    return number
        taken, number = self._taken.get(key, ()), self._lowest_new.get(key, 0)
        while number in taken or number in untaken:
            number += 1
        self._lowest_new[key] = number
        return number

    def next_slot(self, key: str) -> str:
        return effect_slot(key, self.expected(key, self.after()))


class Turns:
    """Lets recorded effects return in the order in which they ended.

    `spans` has the positions at which each began and ended. A result waits for those that ended
    before it: for each that has been called and, a while, for each that ended during its flight.
    """

    def __init__(self, spans: Mapping[Any, tuple[int, int]], is_halted: Callable[[], bool]) -> None:
        self._line_up(spans)
        self._has_raced = any(b[0] < a[1] for a, b in pairwise(self._due.values()))
        """Whether any two calls were ever in flight together."""
        self._called: set[Hashable] = set()
        self._wakers: dict[Hashable, list[Callable[[], object]]] = {}
        self._is_halted, self._lock = is_halted, threading.Lock()
        self._last_left: Hashable | None = None
        self._is_patient = True

    def _line_up(self, spans: Mapping[Any, tuple[int, int]]) -> None:
        self._due = OrderedDict(sorted(spans.items(), key=lambda item: item[1][1]))
        self._order: list[Hashable] = list(self._due)
        self._places = {name: place for place, name in enumerate(self._order)}

    def join(self, name: Hashable) -> bool:
        """Note that the call is made, and say whether it has a turn."""
        self._called.add(name)
        return name in self._due

    def was_cut_off(self, name: Hashable) -> bool:
        return self._due.get(name, (0, 0))[1] == NEVER

    def run_anew(self, name: Hashable) -> None:
        """Its function runs, so it gives up the place that its earlier end had."""
        if not self.was_cut_off(name):
            self.leave(name)

    def join_last(self, name: Hashable) -> bool:
        """Put a call that has only now ended behind those still due. Says whether there are any."""
        with self._lock:
            if not self._due:
                return False
            began, ended = self._due.get(name, (NEVER, NEVER))
            if ended == NEVER:  # One that was given its recorded outcome keeps its turn.
                self._due.pop(name, None)
                self._due[name] = began, NEVER - 1
                self._line_up(self._due)
            return True

    def leave(self, name: Hashable) -> None:
        with self._lock:
            self._last_left = name
            self._due.pop(name, None)
            wakers = self._wakers.pop(name, ())
        for wake in wakers:
            with suppress(RuntimeError):  # Its loop has closed.
                wake()

    def _follows_on(self, name: Hashable, after: str | None) -> bool:
        """Whether it ended next after its own branch's last call, so that nothing raced."""
        with self._lock:
            is_next = (
                bool(after) and after == self._last_left and next(iter(self._due), None) == name
            )
            return is_next and self._due[name][1] < NEVER - 1

    def wait(self, name: Hashable, after: str | None = None) -> None:
        # To block a loop would stop the branches that it waits for.
        if running_loop() or self._follows_on(name, after):
            return
        woken, has_waited = threading.Event(), False
        for _ in self._waits(name, woken.set):
            has_waited = True
            woken.wait(_POLL_S)
            woken.clear()
        if self._last_left is not None and (self._has_raced or has_waited):
            time.sleep(_SETTLING_S)

    async def await_turn(self, name: Hashable, after: str | None = None) -> None:
        import asyncio  # It is slow to import.

        if self._follows_on(name, after):
            return
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        while True:
            for _ in self._waits(name, lambda: loop.call_soon_threadsafe(woken.set)):
                alarm = loop.call_later(_POLL_S, woken.set)
                await woken.wait()
                alarm.cancel()
                woken.clear()
            for _ in range(_SETTLING_TURNS):
                await asyncio.sleep(0)
            with self._lock:
                if self._is_halted() or self.ahead_of(name) is None:
                    return

    def ahead_of(self, name: Hashable) -> Hashable | None:
        """The last of the calls that must return before this one does."""
        if name not in self._due:
            return None
        began, first = self._due[name][0], self._places[next(iter(self._due))]
        for place in reversed(range(first, self._places[name])):
            ended = self._due.get(other := self._order[place], (0, NEVER))[1]
            if ended < NEVER and (other in self._called or (self._is_patient and ended > began)):
                return other
        return None

    def _waits(self, name: Hashable, wake: Callable[[], object]) -> Iterator[None]:
        """Yields for as long as the caller must wait, and has it woken when that may be over."""
        ahead, since = None, 0.0
        while not self._is_halted():
            with self._lock:
                if ahead not in self._due or not (self._is_patient or ahead in self._called):
                    ahead, since = self.ahead_of(name), time.monotonic()
                    if ahead is None:
                        return
                    self._wakers.setdefault(ahead, []).append(wake)
                elif ahead not in self._called and time.monotonic() - since > PATIENCE_S:
                    self._is_patient = False  # The node has gone another way.
                    continue
            yield
