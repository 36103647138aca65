"""How a fork treats its effects: what its caller chose, and what its sources did after the fork.

A fork's first event holds the choices. What the sources did is never copied: it is read from their
own events when the fork reaches an effect. So forking stays one small write, and a source that
goes on later is seen too. `LoggedEffects` does that reading, for two questions:

- `PerformedEffects`: has a source already done this, so that the fork must ask before it does?
- `RecordedResults`: what result did a source get for this very call?

The engine's fork policy decides from the choices and these answers.
"""

import re
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Literal, NamedTuple, TypeAlias
from uuid import UUID, uuid5

import msgspec

from eventgraph.core import events as ev
from eventgraph.core.codec.shapes import is_text
from eventgraph.core.codec.untyped import OFFERED
from eventgraph.core.codec.wire import REDACTED, Mismatch, Wire, stands_for
from eventgraph.core.errors import CorruptLog, InvalidArgument, UnknownThread
from eventgraph.core.limits import Limits, check_value
from eventgraph.core.state import Effect, LoggedChild, Task, Thread, effect_slot
from eventgraph.log.reader import MALFORMED, TaskPath, ThreadReader
from eventgraph.log.threads import Readers

EffectChoices: TypeAlias = Mapping[str, Literal["live", "held", "recorded"] | Mapping[str, Any]]
"""By an effect's key: "live", "held", "recorded", or `{"result": value}` for a stub."""

ANY_UNREPEATABLE = "*"
"""The key of a choice for every unrepeatable effect that has none of its own."""

PERFORMED = "eventgraph.performed"
"""The namespace of the `Extension` that follows the fork point in an imported fork's source.

An export holds no events of the source past that point. It holds `[[key, count], ...]` instead.
"""

_TOKENS = UUID("6f1d7c52-0c1b-4b7e-9a55-2f0e6b1d8a43")
_ENCLOSING = re.compile(r"#\d+/")
_TRY = re.compile(r"~try\d+")


def own_key(key: str) -> str:
    """The key as its caller wrote it, without the effects that enclose it."""
    return _ENCLOSING.split(key)[-1]


def key_of_try(key: str, number: int) -> str:
    """The key under which a step logs its second or a later try."""
    return f"{key}~try{number}"


def first_try(key: str) -> str:
    """A key or a slot as it was in the first try, also of the effects that enclose it."""
    return _TRY.sub("", key) if "~" in key else key


def stub_of(key: str, result: Any, task: int | None = None, occurrence: int = 0) -> ev.Stub:
    try:
        check_value(result, Limits())
        return ev.Stub(key, OFFERED.encode(result), task, occurrence)
    except Mismatch as mismatch:
        raise mismatch.error(f"The result for effect {key!r}") from None


def policy_of(
    threads: Readers, source: str, choices: EffectChoices | None, *, experiment: bool
) -> ev.EffectPolicy:
    """The stored form of a caller's choices for a fork of `source`. Raises unless each is good."""
    if not isinstance(choices, Mapping | None) or not all(map(is_text, choices or ())):
        example = "{'pay': 'live'}"
        raise InvalidArgument(f"`effects` is a dict such as {example}, not {choices!r:.80}.")
    if type(experiment) is not bool:
        raise InvalidArgument(f"`experiment` is True or False, not {experiment!r:.80}.")
    policy = ev.EffectPolicy(experiment)
    keys = {"live": policy.live, "held": policy.held, "recorded": policy.recorded}
    for key, choice in (choices or {}).items():
        if isinstance(choice, Mapping) and choice.keys() == {"result"}:
            policy.stubs.append(stub_of(key, choice["result"]))
        elif isinstance(choice, str) and choice in keys:
            keys[choice].append(key)
        else:
            raise InvalidArgument(
                f'The choice for effect {key!r} is "live", "held", "recorded" or '
                f'{{"result": value}}, not {choice!r:.80}.'
            )
    _check_keys(threads, source, set(choices or ()) - {ANY_UNREPEATABLE})
    return policy


def _check_keys(threads: Readers, source: str, keys: set[str]) -> None:
    """A fork may reach effects that its source never did, so only a clear typo is refused."""
    if not keys:
        return
    effects = LoggedEffects(threads, threads.reader(source).row.id, 0)
    effects.catch_up()
    known = {own_key(call.key) for call in effects.calls}
    for key in sorted(keys - known):
        for meant in sorted(known):
            if key.lower() in (meant.lower(), meant.partition(":")[2].lower()):
                message = f"Thread {source!r} has no effect {key!r}. Did you mean {meant!r}?"
                raise InvalidArgument(message, thread=source)


class TaskPaths:
    """Finds the path of a task, which unlike its scope is the same in a fork and its source.

    It names each host as the state now has it, so it follows renames, as a reader's paths do not.
    """

    def __init__(self, prefix: TaskPath) -> None:
        self._hosts = {ev.TOP: prefix}

    def of(self, thread: Thread, address: ev.Address) -> TaskPath:
        node, send, scope = address
        if scope not in self._hosts:
            self._hosts = {ev.TOP: self._hosts[ev.TOP]}
            for outer in sorted(thread.frames):  # A subgraph's scope is above its host's.
                for key, task in thread.frames[outer].in_order():
                    if task.inner is not None:
                        self._hosts[task.inner] = (*self._hosts[outer], key)
        return (*self._hosts[scope], (node, send))


def idempotency_token(seed: str, task_position: int, slot: str) -> str:
    return str(uuid5(_TOKENS, f"{seed} {task_position} {first_try(slot)}"))


def digest_of(key: str, arguments: Wire, token: str = "") -> bytes:
    """What makes two calls of an effect the same. Its idempotency `token` is new in each fork."""
    text = msgspec.json.encode([key, arguments], order="sorted")
    return sha256(text.replace(token.encode(), b"\0") if token else text).digest()


def draw_digest(slot: str, path: TaskPath) -> bytes:
    """What makes two times, UUIDs or random numbers the same. No two tasks of a step share one."""
    return sha256(msgspec.json.encode([path, slot])).digest()


class BranchTrail(NamedTuple):
    """The effects that a concurrent branch made before a call, which tell it from equal calls."""

    effects: Mapping[str, Effect]
    after: str | None

    def matches(self, other: "BranchTrail") -> bool:
        """Slots are not compared, since a fork's branches may take them in another order."""
        own_slot, its_slot = self.after, other.after
        if own_slot not in self.effects:  # It is the branch's first call.
            return own_slot == its_slot
        for _ in self.effects:
            own, its = self.effects.get(own_slot or ""), other.effects.get(its_slot or "")
            if own is None or its is None:
                return own is its
            if (own.key, own.arguments) != (its.key, its.arguments):
                return False
            own_slot, its_slot = own.after, its.after
        return True


@dataclass(eq=False)
class LoggedCall:
    """One start of an effect, and what came of it. A drawn value counts as a repeatable one."""

    origin: tuple[int, int]
    """The id of the thread that stores it, and its position. Forks that inherit it share both."""
    key: str
    occurrence: int
    path: TaskPath
    digest: bytes
    repeatable: bool
    supplied: bool
    failed: bool = False
    completed: ev.EffectCompleted | None = None
    """The end of the call, kept only by a `LoggedEffects` made `with_results`."""
    delegates: bool = False
    """Whether the effect's function ran a subagent."""
    enclosed: list["LoggedCall"] = field(default_factory=list)
    """The calls that its function made, those of subagents included."""
    folded: Effect | None = None
    """The call as the fold has it, once it has ended. Kept only `with_results`, as `peers` is."""
    peers: list["LoggedCall"] = field(default_factory=list)
    """The ended calls of its task, at its depth."""
    span: tuple[int, int] = (0, 0)
    """The positions of its start and its end."""
    branch: BranchTrail | None = None
    token: str = ""
    """Its idempotency key, by which its file changes are found."""

    @property
    def failure(self) -> ev.Fault | None:
        """What it raised, if its node caught that."""
        return self.folded.failure if self.folded else None

    @property
    def is_concurrent(self) -> bool:
        """Whether the call that ended before it, or the next, was in flight beside it."""
        before = bisect_left(self.peers, self.span[1], key=lambda peer: peer.span[1])
        after = self.peers[before + 1 : before + 2]
        return (before > 0 and self.peers[before - 1].span[1] > self.span[0]) or any(
            peer.span[0] < self.span[1] for peer in after
        )


class LoggedEffects:
    """The effects of a thread past a position, with those of its subagents."""

    def __init__(
        self,
        threads: Readers,
        thread: int,
        after: int,
        *,
        with_results: bool = False,
        prefix: TaskPath = (),
    ) -> None:
        self.calls: list[LoggedCall] = []
        self.before_last_turn = 0
        """How many of `calls` precede the latest input."""
        self.is_whole = True
        """False once part of it is found deleted or damaged, so that it may have done anything."""
        self.position = after
        """How far it has been read."""
        self._threads, self._thread = threads, thread
        self._with_results, self._prefix = with_results, prefix
        self._children: dict[int, LoggedEffects] = {}
        self._unended: dict[tuple[int, str], LoggedCall] = {}
        self._enclosed: dict[tuple[int, str], list[LoggedCall]] = defaultdict(list)
        self._peers: dict[tuple[int, str], list[LoggedCall]] = defaultdict(list)

    def catch_up(self) -> list[LoggedCall]:
        """Read what has been logged since the last call, and return the new calls."""
        known = len(self.calls)
        try:
            reader = self._threads.reader_of(self._thread)
            if not reader.is_living():
                self.is_whole = False
            elif reader.length() > self.position:
                self._read(reader)
        except (UnknownThread, CorruptLog):
            self.is_whole = False
        return self.calls[known:]

    def _read(self, reader: ThreadReader) -> None:
        paths, advanced = TaskPaths(self._prefix), dict[int, LoggedEffects]()
        thread = reader.thread_at(self.position)
        reached = {each.position: each.reached for each in thread.delegates()}
        followed = ev.TurnStarted, ev.EffectEvent, ev.ChildAdvanced, ev.Drew, ev.Received
        for folded in reader.walk(thread, only=followed):
            event, self.position = folded.event, folded.position
            if isinstance(event, ev.TurnStarted) and event.scope == ev.TOP:
                self._read_children(advanced, list(advanced))
                self.before_last_turn = len(self.calls)
            if not isinstance(event, ev.EffectEvent | ev.ChildAdvanced | ev.Drew | ev.Received):
                continue
            task = thread.frames[event.scope].task(event.node, event.send)
            assert task is not None
            path = paths.of(thread, event.address)
            if isinstance(event, ev.ChildAdvanced):
                logged = task.children[event.slot]
                after = reached.get(logged.position, logged.start.reached)
                if child := self._child(reader, logged, after, path):
                    advanced[logged.position] = child
                continue
            origin = reader.holder(thread.position).id, thread.position
            if isinstance(event, ev.Drew | ev.Received):
                if self._with_results:
                    self._follow_draw(task, event, origin, path)
                continue
            if not isinstance(event, ev.EffectStarted):
                self._read_children(advanced, [each.position for each in task.children.values()])
            self._follow(task, event, origin, path)
        self.position = thread.position
        self._read_children(advanced, list(advanced))

    def _follow(
        self, task: Task, event: ev.EffectEvent, origin: tuple[int, int], path: TaskPath
    ) -> None:
        slot = effect_slot(event.key, event.occurrence)
        call = self._unended.pop((task.position, slot), None)
        start = event if isinstance(event, ev.EffectStarted) else None
        if start or call is None:  # Without a start, it began before the part that is read.
            repeatable, supplied = (start.repeatable, start.supplied) if start else (False, False)
            is_compared = self._with_results or not repeatable
            effect, digest, token = task.effects[slot], b"", ""
            if is_compared:
                token = idempotency_token(effect.seed, task.position, slot)
                digest = digest_of(event.key, effect.arguments, token)
            call = LoggedCall(
                origin, event.key, event.occurrence, path, digest, repeatable, supplied, token=token
            )
            self._add(task, call)
        if self._with_results and not start:
            call.folded, call.span = task.effects[slot], (call.origin[1], origin[1])
            call.peers = self._peers[task.position, call.key.removesuffix(own_key(call.key))]
            call.peers.append(call)
            call.branch = BranchTrail(task.effects, call.folded.after)
        if start:
            self._unended[task.position, slot] = call
        elif not isinstance(event, ev.EffectCompleted):
            call.failed = True
        elif self._with_results:
            call.completed = event
        if self._with_results and (call.completed or call.failure):
            call.delegates = slot in task.children
            call.enclosed = self._enclosed.pop(
                (task.position, f"{call.key}#{call.occurrence}/"), []
            )
            if call.delegates and (child := self._children.get(task.children[slot].position)):
                call.enclosed += child.calls

    def _follow_draw(
        self, task: Task, event: ev.Drew | ev.Received, origin: tuple[int, int], path: TaskPath
    ) -> None:
        """What a task received is a list of its message, or an empty one."""
        wait = task.questions.get(event.slot)
        got = [wait.answer] if wait and wait.has_message else []
        result = event.text if isinstance(event, ev.Drew) else got
        digest = draw_digest(event.slot, path)
        call = LoggedCall(origin, event.slot, 0, path, digest, repeatable=True, supplied=False)
        call.completed = ev.EffectCompleted(*event.address, key=event.slot, result=result)
        self._add(task, call)

    def _add(self, task: Task, call: LoggedCall) -> None:
        self.calls.append(call)
        for outer in _ENCLOSING.finditer(call.key):
            self._enclosed[task.position, call.key[: outer.end()]].append(call)

    def _child(
        self, reader: ThreadReader, logged: LoggedChild, after: int, path: TaskPath
    ) -> "LoggedEffects | None":
        if logged.position not in self._children:
            child = reader.child_at(logged.position, logged.start.thread)
            if child is None:  # It was deleted, or is a named thread in another log.
                self.is_whole = False
                return None
            self._children[logged.position] = LoggedEffects(
                self._threads, child.row.id, after, with_results=self._with_results, prefix=path
            )
        return self._children[logged.position]

    def _read_children(self, advanced: dict[int, "LoggedEffects"], positions: list[int]) -> None:
        for position in positions:
            if child := advanced.pop(position, None):
                self.calls += child.catch_up()
                self.is_whole &= child.is_whole


class PerformedEffects:
    """What a fork's sources have done since the fork point. One that raised is not counted.

    A call of the fork's own, in a turn before the current one, cancels one of theirs out. So the
    later turns of a fork that lives on are its own work.
    """

    def __init__(self, threads: Readers, fork: int) -> None:
        self._threads, self._fork = threads, fork
        self._sources: list[LoggedEffects] | None = None
        self._own: Counter[str | bytes] | None = None
        self._theirs: Counter[str | bytes] = Counter()
        self._imported: Counter[str | bytes] = Counter()
        self._redacted: list[str] = []
        self.is_whole = True
        """Whether every source could be read."""

    def catch_up(self) -> None:
        """Read the log. The sources may still be running."""
        threads = self._threads
        before = None if self._sources is None else [each.position for each in self._sources]
        if self._sources is None:
            self._sources = [LoggedEffects(threads, *source) for source in self._all_sources()]
        for source in self._sources:
            source.catch_up()
        self.is_whole = all(source.is_whole for source in self._sources)
        if before != [source.position for source in self._sources]:
            calls = {call.origin: call for source in self._sources for call in source.calls}
            done = (call for call in calls.values() if not call.supplied)
            self._theirs = _tally(done) + self._imported
            self._redacted = [key for key, _ in self._by_key() if REDACTED in key]
        if self._theirs and self._own is None:
            own = LoggedEffects(threads, self._fork, threads.reader_of(self._fork).row.base)
            self._own = _tally(own.catch_up()[: own.before_last_turn])

    def include(self, key: str, digest: bytes) -> bool:
        """Whether a source has performed an effect with this key, whatever its arguments."""
        name, own = own_key(key), self._own or Counter()
        names = [name, *(stored for stored in self._redacted if stands_for(stored, name))]
        if self._theirs[digest] > own[digest]:
            return True
        return any(self._theirs[each] > own[each] for each in names)

    def summary(self) -> list[tuple[str, int]] | None:
        """What an export carries along, unless a source cannot be read."""
        self.catch_up()
        return self._by_key() if self.is_whole else None

    def _by_key(self) -> list[tuple[str, int]]:
        return sorted((key, count) for key, count in self._theirs.items() if isinstance(key, str))

    def _all_sources(self) -> Iterator[tuple[int, int]]:
        """A fork of a subagent's thread also has the sources of the thread above that one."""
        for thread, position in self._threads.reader_of(self._fork).sources():
            reader = self._threads.reader_of(thread)
            if (imported := self._summary_in(reader, position)) is not None:
                self._imported = imported  # It covers the farther sources too.
                return
            yield thread, position
            for top in reader.callers()[-1:]:
                yield from self._threads.reader_of(top.id).sources()

    def _summary_in(self, source: ThreadReader, after: int) -> Counter[str | bytes] | None:
        if not source.is_living():
            with suppress(CorruptLog, *MALFORMED):
                for entry in source.entries(max(after, source.row.base)):
                    if (
                        isinstance(event := entry.event, ev.Extension)
                        and event.namespace == PERFORMED
                    ):
                        return Counter({str(key): int(count) for key, count in event.data})
        return None


def _tally(calls: Iterable[LoggedCall]) -> Counter[str | bytes]:
    """Count the calls that did not fail, both by key and by digest."""
    done = (call for call in calls if not call.failed)
    return Counter(name for call in done for name in (own_key(call.key), call.digest))


class RecordedResults:
    """The results that a fork's sources got after the fork point. Each goes to one call."""

    def __init__(self, calls: Iterable[LoggedCall] = ()) -> None:
        self._unused = dict.fromkeys(call for call in calls if call.completed or call.failure)
        self._queues: dict[object, deque[LoggedCall]] = defaultdict(deque)
        for call in self._unused:
            for match in _matches(call.digest, call.path, call.occurrence):
                self._queues[match].append(call)

    @classmethod
    def read(cls, threads: Readers, fork: int) -> "RecordedResults":
        """The results that the fork has not used yet, with those of nearer sources first."""
        results, start = cls(), None
        sources = threads.reader_of(fork).sources()
        for thread, position in reversed(sources):
            calls = LoggedEffects(threads, thread, position, with_results=True).catch_up()
            if start is not None and results._unused:
                is_same = start == position
                results._drop(calls if is_same else _calls_of(threads, thread, start))
            results, start = cls([*calls, *results._unused]), position
        if results._unused:
            results._drop(_calls_of(threads, fork, sources[0][1]))
        return results

    def take(
        self,
        digest: bytes,
        path: TaskPath,
        occurrence: int,
        branch: BranchTrail | None = None,
        *,
        from_any_node: bool,
    ) -> LoggedCall | None:
        """Use up the earliest of the unused results that match the call most closely."""
        if branch and branch.after and (own := self._of_branch(digest, path, occurrence, branch)):
            del self._unused[own]
            return own
        for match in _matches(digest, path, occurrence)[: 3 if from_any_node else 2]:
            queue = self._queues.get(match)
            while queue:
                if (call := queue.popleft()) in self._unused:
                    del self._unused[call]
                    return call
        return None

    def _of_branch(
        self, digest: bytes, path: TaskPath, occurrence: int, branch: BranchTrail
    ) -> LoggedCall | None:
        """The unused result that the same branch of the same task got, if there is one."""
        in_place, in_node, _ = _matches(digest, path, occurrence)
        for match in (in_place, in_node):
            for call in self._queues.get(match, ()):
                is_open = call in self._unused and call.path == path
                if is_open and call.branch and branch.matches(call.branch):
                    return call
        return None

    def spans_beside(self, call: LoggedCall) -> dict[LoggedCall, tuple[int, int]]:
        """When the call and its unused peers began and ended."""
        return {peer: peer.span for peer in call.peers if peer is call or peer in self._unused}

    def skip_enclosed(self, call: LoggedCall) -> None:
        """The call's function does not run, so the results that it got are for no other call."""
        for inner in _within(call):
            self._unused.pop(inner, None)

    def _drop(self, calls: Iterable[LoggedCall]) -> None:
        """Take out the counterpart of each call that a fork of these sources has completed."""
        for own in (call for call in calls if call.completed or call.failure):
            taken = self.take(
                own.digest, own.path, own.occurrence, own.branch, from_any_node=own.supplied
            )
            if taken and own.supplied:
                self.skip_enclosed(taken)


def enclosed_names(call: LoggedCall) -> set[str]:
    """Every name under which a caller can choose for an effect that this call's function made."""
    return {name for inner in _within(call) for name in names_of(inner.key, inner.repeatable)}


def names_of(key: str, repeatable: bool) -> list[str]:
    """The keys of the choices that apply to an effect, the closest first."""
    return [key, own_key(key), *([] if repeatable else [ANY_UNREPEATABLE])]


def with_enclosed(call: LoggedCall) -> list[LoggedCall]:
    return [call, *_within(call)]


def _within(call: LoggedCall) -> Iterator[LoggedCall]:
    for inner in call.enclosed:
        yield inner
        if inner.delegates:
            yield from inner.enclosed


def _calls_of(threads: Readers, thread: int, after: int) -> list[LoggedCall]:
    return LoggedEffects(threads, thread, after, with_results=True).catch_up()


def _matches(digest: bytes, path: TaskPath, occurrence: int) -> list[object]:
    """The keys that match a call, closest first: by its task, by its node, and by digest alone."""
    return [(digest, path, occurrence), (digest, tuple(node for node, _ in path)), digest]
