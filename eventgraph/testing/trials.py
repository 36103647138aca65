"""One run of a crash test: from a new log to the thread's end, through at most one crash.

Events are stored in commits, all or none. So a crash leaves a whole number of commits, and does
the most harm just before the next: all that led up to that commit has happened, and the log knows
nothing of it. That is where a trial's store dies. A new engine then recovers the thread.

A trial also plays the people around a run. It answers questions, lets time pass, and settles an
effect in doubt with the truth, which it has seen.
"""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from eventgraph.core.codec.untyped import plain
from eventgraph.core.errors import EventgraphError, InvalidArgument, StorageError
from eventgraph.core.state import RETRY
from eventgraph.core.status import Status
from eventgraph.engine.context import fixed_draws, host_of
from eventgraph.engine.effects import EffectCall
from eventgraph.engine.options import RunOptions
from eventgraph.engine.slots import token_for
from eventgraph.engine.sync import Engine
from eventgraph.graph.builder import Graph
from eventgraph.log.access import journals_of, readers_of
from eventgraph.log.clock import Clock
from eventgraph.log.log import Log
from eventgraph.log.store import Append, AppendStore
from eventgraph.log.views import Interrupt
from eventgraph.testing.acts import tallies
from eventgraph.testing.alone import Mailed, by_topic

Answers = Sequence[Any] | Callable[[Interrupt], Any]


@dataclass
class TrialPlan:
    """What the trials of one test share: its arguments, and what the first of them was given."""

    build: Callable[[], Graph]
    input: Mapping[str, Any] | None
    thread: str
    answers: Answers
    messages: Mailed
    watch: Callable[[], object] | None
    setup: Callable[[Engine], object] | None
    options: RunOptions
    draws: dict[object, str] = field(default_factory=dict)
    replies: dict[object, Any] = field(default_factory=dict)
    """Each model call's result or error, by its place in the run."""
    is_recorded: bool = False
    """Whether the first trial has ended."""


class _Killed(BaseException):
    """No `Exception`, so that the user's code lets it pass."""


class _Dead(StorageError):
    """A journal raises its own copy of a store's error, which here is the kill."""

    def __copy__(self) -> _Killed:
        return _Killed()


class _DyingStore:
    """Passes on as many commits as it has left, and then none ever again."""

    def __init__(self, store: AppendStore, commits_left: int | None) -> None:
        self._store, self._left = store, commits_left
        self.commits = 0
        self.is_dead = False

    def append(self, appends: Sequence[Append]) -> Any:
        taken = appends if self._left is None else appends[: self._left - self.commits]
        outcomes = self._store.append(taken) if taken else []
        self.commits += len(taken)
        self.is_dead |= len(taken) < len(appends)
        return [*outcomes, *(_Dead("The process has died.") for _ in appends[len(taken) :])]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)


class CrashTrial:
    """After `perform`, its attributes say what the run did and how it ended."""

    def __init__(self, plan: TrialPlan, crash_after: int | None = None) -> None:
        """`crash_after` is a number of commits."""
        self._plan, self._crash_after = plan, crash_after
        self.commits = self.events = 0
        self.crash = ""
        """Where it crashed, in words. Empty if it did not."""
        self.error: EventgraphError | None = None
        self.ending: dict[str, Any] = {}
        self.effects = Counter[tuple[str, str]]()
        """How often each unrepeatable effect's function returned, by node and key."""
        self.found: dict[str, float] = {}
        """By how much each tally that the graph leads to has changed."""
        self.watched: dict[str, float] = {}
        """The same for what `watch` gives."""
        self.rerun: list[EffectCall] = []
        """The effects that the crash caught before their end was stored, and that ran again."""
        self._answered: dict[str, Any] = {}
        self._begun: dict[str, EffectCall] = {}
        self._begun_before_crash: dict[str, EffectCall] = {}
        self._model_calls: dict[object, list[str]] = {}

    def perform(self) -> "CrashTrial":
        plan, graph = self._plan, self._plan.build()
        self._options: RunOptions = {
            "max_concurrency": 1,
            "park": bool(plan.messages),
            **plan.options,
        }
        self._options["interceptors"] = [*plan.options.get("interceptors", ()), self._intercept]
        with ExitStack() as stack:
            self._clock = stack.enter_context(Clock())
            stack.enter_context(fixed_draws(plan.draws))
            if workspace := plan.options.get("workspace"):
                copy = Path(stack.enter_context(TemporaryDirectory()), "workspace")
                self._options["workspace"] = shutil.copytree(workspace, copy, symlinks=True)
            log = stack.enter_context(Log(":memory:"))
            if plan.setup:
                with Engine(graph, log) as engine:
                    plan.setup(engine)
            before, self._start = self._tallies(graph), self._position(log)
            if self._live(graph, log, self._crash_after):
                self.crash, self._begun_before_crash = self._where(log), dict(self._begun)
                self._live(graph, log, None)
        self.found, self.watched = map(_change, before, self._tallies(graph))
        return self

    def _tallies(self, graph: Graph) -> tuple[dict[str, float], dict[str, float]]:
        watch, context = self._plan.watch, self._plan.options.get("context")
        watched = tallies({"watch()": watch()}) if watch else {}
        if watch and not watched:
            raise InvalidArgument("`watch` must return a number, a list or a dict of those.")
        return tallies({"graph": graph, "context": context}), watched

    def _position(self, log: Log) -> int:
        reader = readers_of(log).find(self._plan.thread)
        return reader.fold().thread.position if reader else 0

    def _where(self, log: Log) -> str:
        if self._position(log) == self._start:
            return "before anything was stored"
        *_, last = log.events(self._plan.thread)
        key = getattr(last.event, "key", None)
        event = f"{last.event.type} {key!r}" if key else last.event.type
        nodes = ", ".join(map(repr, log.state(self._plan.thread).next_nodes))
        return f"after event {last.position} ({event})" + (f", in {nodes}" if nodes else "")

    # One process's life.

    def _live(self, graph: Graph, log: Log, commits: int | None) -> bool:
        """Take the thread to its end on a new engine. Says whether the store died first."""
        queue = journals_of(log).queue
        store = _DyingStore(sound := queue.store, commits)
        self._has_looked_for_mail = False
        queue.store = cast(AppendStore, store)
        try:
            with suppress(_Killed), Engine(graph, log) as engine:
                while self._go_on(engine):
                    pass
        except EventgraphError as error:
            self.error = None if store.is_dead else error
        queue.store = sound
        if not (store.is_dead or self.error):
            state = log.state(self._plan.thread)
            self.ending = {"status": state.status, "values": state.values}
            self.ending["failures"] = [f"{task.name} {task.status}" for task in state.failures]
            self.ending["questions answered"] = len(self._answered)
            self.commits, self.events = store.commits, self._position(log) - self._start
        return store.is_dead

    def _go_on(self, engine: Engine) -> bool:
        """Make the call that the thread needs next, if it needs one."""
        plan, options = self._plan, self._options
        if self._position(engine.log) == self._start:
            engine.run(plan.input, thread=plan.thread, **options)
            return True
        state = engine.log.state(plan.thread)
        asked = [each for each in state.interrupts if each.kind != "breakpoint"]
        if state.status is Status.CRASHED:
            engine.recover(plan.thread, **options)
        elif state.status not in (Status.INTERRUPTED, Status.SLEEPING):
            return False
        elif self._send_mail(engine.log) and not asked:
            engine.resume(plan.thread, **options)
        elif answers := dict(self._answers(asked)):
            engine.resume(plan.thread, answers=answers, **options)
        elif asked and not state.deadline:
            raise InvalidArgument(
                f"Node {asked[0].node!r} asks {asked[0].value!r:.200}, and `answers` has none left."
            )
        elif state.status is Status.SLEEPING and not state.deadline and self._has_looked_for_mail:
            raise InvalidArgument("The thread waits for mail, and `messages` has none left.")
        else:
            self._has_looked_for_mail = state.status is Status.SLEEPING and not state.deadline
            if state.deadline and (asked or state.status is Status.SLEEPING):
                self._clock.move_to(max(state.deadline, self._clock.now()))
            engine.resume(plan.thread, **options)
        return True

    def _send_mail(self, log: Log) -> bool:
        """Says whether any was new. Keys drop what was stored before a crash."""
        plan = self._plan
        sent = [
            log.send(plan.thread, value, topic, key=f"{topic} {number}")
            for topic, values in by_topic(plan.messages).items()
            for number, value in enumerate(values)
        ]
        return any(sent)

    def _answers(self, asked: list[Interrupt]) -> Iterator[tuple[str, Any]]:
        """An answer that a crash has lost is given again."""
        given = self._plan.answers
        for each in asked:
            if each.kind == "effect" and (call := self._cut_off_call(each.value)):
                yield each.id, {"result": call.result} if call.has_result else RETRY
                continue
            if each.id not in self._answered:
                if callable(given):
                    self._answered[each.id] = given(each)
                elif len(self._answered) < len(given):
                    self._answered[each.id] = given[len(self._answered)]
                else:
                    continue
            yield each.id, self._answered[each.id]

    def _cut_off_call(self, question: Mapping[str, Any]) -> EffectCall | None:
        """The effect that the crash has left in doubt. One that timed out has a `reason`."""
        calls = () if "reason" in question else reversed(self._begun_before_crash.values())
        asked_of = question["effect"], question["arguments"]
        return next((call for call in calls if (call.key, plain(call.arguments)) == asked_of), None)

    # Around each effect.

    @contextmanager
    def _intercept(self, call: EffectCall) -> Iterator[None]:
        host = host_of(call.context)
        token = token_for(host.thread, host.folded, call.slot)
        if call.kind == "model":
            place = host.thread.step, call.context.step, *call.task[:2], call.slot
            with self._replying(call, place, token):
                yield
        elif call.kind == "agent" or not call.will_run:
            yield
        else:
            if token in self._begun_before_crash:
                self.rerun.append(call)
            self._begun[token] = call
            try:
                yield
            finally:
                if call.has_result and not call.repeatable:
                    self.effects[call.task[0], call.name] += 1

    @contextmanager
    def _replying(self, call: EffectCall, place: object, token: str) -> Iterator[None]:
        """A model is asked in the first trial alone, since it would not say the same again."""
        tokens = self._model_calls.setdefault(place, [])  # Subagents have places in common.
        if token not in tokens:
            tokens.append(token)
        replies, place = self._plan.replies, (place, tokens.index(token))
        if self._plan.is_recorded and place in replies:
            if isinstance(replies[place], Exception):
                raise replies[place]
            call.supply(deepcopy(replies[place]))
            yield
            return
        try:
            yield
        except Exception as error:
            replies[place] = error
            raise
        replies[place] = deepcopy(call.result)


def _change(before: dict[str, float], after: dict[str, float]) -> dict[str, float]:
    return {name: value - before.get(name, 0) for name, value in after.items()}
