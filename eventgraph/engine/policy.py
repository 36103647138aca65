"""The one rule for effects outside a real run: in a replay, an experiment or a continued fork.

Each call of an effect gets one of four treatments:

    recorded   the same call in the source gives its logged result or caught failure, and
               no function runs
    stubbed    the caller gave its result
    live       its function runs
    held       the run pauses and asks, and takes the answers of an effect in doubt

Unless the caller chose one for the effect's key, the treatment follows from the kind of run:

                  the source made this very call   else, repeatable   else
    replay        recorded                         held               held
    experiment    recorded                         live               held
    fork          (no matter)                      live               held if a source performed
                                                                      that key, and else live

So a what-if of a thread that paid 5 gets the logged receipt if it pays 5, and asks before it pays
6. A plain fork is a real run, which asks only before it does again what its source did.

A fork has a workspace of its own. So a call that touches nothing else is live in it, and a recorded
one brings its file changes along. If one of those files differs in the fork, it has no recording.

The rarer cases:

- A fork of a fork: all of its sources count. A fork of an experiment is an experiment. It keeps
  each choice but `"live"`, and asks again for a `"retry"` that had not been acted on.
- Subagents: they run under the same policy, call by call. In an experiment, an agent's named thread
  is left alone, and the agent runs on a child of the experiment's own.
- A strict profile: its model calls are not repeatable, so they are held. `effects={"model":
  "live"}` sends them.
- An idempotency key: it is new in a fork, and is left out when calls are compared. So an experiment
  holds a call that has one and is not recorded, even a repeatable one. If the function asks for
  the key itself, it is held at that line.
- An effect that raised in the source: it was not performed. If its node caught the failure, an
  experiment gets that failure again; otherwise it has no recorded result.
- A fork's later turns: once it has made as many calls of a key as its sources did, a new turn runs
  that effect unasked.
- A deleted source: it has no results to give. A fork holds every unrepeatable effect, in each turn
  that begins before the last step that the source had reached when it was forked.
- An export: it says which effects the sources had performed by then, but holds none of their later
  results.
"""

import threading
from enum import Enum
from typing import Literal, NamedTuple, TypeAlias

from eventgraph.core import events as ev
from eventgraph.core.codec.wire import Wire, stands_for
from eventgraph.core.state import Thread
from eventgraph.engine.own_writes import OwnWrites
from eventgraph.log.files import FileEdits, edits_in_sources
from eventgraph.log.forks import (
    BranchTrail,
    LoggedCall,
    PerformedEffects,
    RecordedResults,
    TaskPaths,
    draw_digest,
    enclosed_names,
    names_of,
    with_enclosed,
)
from eventgraph.log.journal import Journal
from eventgraph.log.reader import TaskPath
from eventgraph.log.threads import Readers

RunKind: TypeAlias = Literal["replay", "experiment", "fork"]

_NO_RECORDING = "it has no recorded result for this call, and an experiment runs nothing unasked"
OTHER_FILES = "its recorded call changed a file that is different in this thread"
NEW_KEY = "it uses an idempotency key, which is new in an experiment and so stops no second act"
_CHOSEN = "that was chosen when the thread was forked"
_PERFORMED = "the thread that this one was forked from has already performed it"
_UNKNOWN = "the thread that this one was forked from cannot be read, and may have performed it"


class Treatment(Enum):
    RECORDED = "recorded"
    STUBBED = "stubbed"
    LIVE = "live"
    HELD = "held"


def default_treatment(
    kind: RunKind, *, has_result: bool, repeatable: bool, performed: bool = True
) -> Treatment:
    """The table at the top of this module."""
    if has_result and kind != "fork":
        return Treatment.RECORDED
    if kind != "replay" and (repeatable or (kind == "fork" and not performed)):
        return Treatment.LIVE
    return Treatment.HELD


class Decision(NamedTuple):
    treatment: Treatment
    result: Wire = None
    """The result of a call that is recorded or stubbed."""
    reason: str = ""
    """Why one is held."""
    source: LoggedCall | None = None
    """The source's call that it stands for, which may have failed."""
    edits: FileEdits | None = None
    """What a recorded call changed in the source's workspace."""


class PlannedCall(NamedTuple):
    """What a policy is told of a call that has no result in its own thread."""

    key: str
    occurrence: int
    digest: bytes
    repeatable: bool
    address: ev.Address
    task_position: int
    is_model_call: bool
    """Its reply depends on its request alone, whichever node sends that."""
    has_asked: bool
    """Its function has asked a question in this thread, so its result depends on the answer."""
    branch: BranchTrail
    former_digests: tuple[bytes, ...] = ()
    """What its digest was in earlier releases, whose results it takes too."""
    is_local: bool = False
    """It touches nothing but the thread's workspace."""


class _Sources:
    """What one running call knows of a fork's sources. The fork's subagents share it."""

    def __init__(self, readers: Readers, fork: Journal) -> None:
        self.fork, self._readers = fork, readers
        self.performed = PerformedEffects(readers, fork.id)
        self.own_writes = OwnWrites(fork)
        self.results: RecordedResults | None = None
        self.edits: dict[str, FileEdits] = {}
        self.taking, self._reading = threading.Lock(), threading.Lock()

    def read(self, *, results: bool, performed: bool) -> None:
        with self._reading:
            if results and self.results is None:
                found = RecordedResults.read(self._readers, self.fork.id)
                if self.fork.thread.workspace:  # Read second, so that it covers every result.
                    self.edits = edits_in_sources(self._readers.reader_of, self.fork.id)
                self.results = found
            if performed:
                self.performed.catch_up()


class ForkPolicy:
    """Decides for the effects of one running call on a fork, or on a subagent below a fork.

    `read` does all the reading of the log, so that async code can do it off its loop. `decide`
    follows it.
    """

    def __init__(self, sources: _Sources, journal: Journal, prefix: TaskPath) -> None:
        self._sources, self._journal, self._paths = sources, journal, TaskPaths(prefix)

    @classmethod
    def of(cls, readers: Readers, journal: Journal) -> "ForkPolicy | None":
        """None for a thread that is no fork."""
        if journal.thread.policy is None:
            return None
        return cls(_Sources(readers, journal), journal, ())

    def below(self, task: ev.Address, child: Journal) -> "ForkPolicy":
        """The same policy, for a child thread that the task runs."""
        return ForkPolicy(self._sources, child, self._path(task))

    @property
    def is_experiment(self) -> bool:
        return self._stored.experiment

    @property
    def own_writes(self) -> OwnWrites:
        """What an experiment has written to memory."""
        return self._sources.own_writes

    def was_chosen_live(self, key: str) -> bool:
        """Whether the caller let this effect run, repeatable or not."""
        chosen = self._chosen(key, False)
        return chosen is not None and chosen.treatment is Treatment.LIVE

    def must_read(self, key: str, *, repeatable: bool) -> bool:
        return any(self._needs(key, repeatable))

    def read(self, key: str, *, repeatable: bool) -> None:
        results, performed = self._needs(key, repeatable)
        if results or performed:
            with self._journal.breaking_on_outage():
                self._sources.read(results=results, performed=performed)

    def decide(self, call: PlannedCall) -> Decision:
        chosen = self._chosen(call.key, call.repeatable)
        if chosen and chosen.treatment is not Treatment.RECORDED:
            return self._replacement(call) or chosen
        if call.is_local and not chosen:
            source = self._take(call) if self.is_experiment else None  # For its turn alone.
            return (self._replacement(call) or Decision(Treatment.LIVE))._replace(source=source)
        if not (chosen or self.is_experiment):
            reason = "" if call.repeatable else self._objection(call)
            treatment = default_treatment(
                "fork", has_result=False, repeatable=call.repeatable, performed=bool(reason)
            )
            return Decision(treatment, reason=reason)
        # It is taken even where it is replaced, so that the next such call gets the next result.
        source = self._take(call)
        treatment = default_treatment(
            "experiment", has_result=source is not None, repeatable=call.repeatable
        )
        result = source.completed.result if source and source.completed else None
        edits = self._sources.edits.get(source.token) if source else None
        decision = self._replacement(call) or Decision(
            treatment, result, _NO_RECORDING, None, edits
        )
        return decision._replace(source=source)

    def read_draws(self) -> None:
        """Read what `drawn` and `received` need."""
        if self.is_experiment and self._sources.results is None:
            with self._journal.breaking_on_outage():
                self._sources.read(results=True, performed=False)

    def drawn(self, task: ev.Address, slot: str) -> str | None:
        """In an experiment, the time, UUID or random number that the source got in this place."""
        text: str | None = self._take_draw(task, slot)
        return text

    def received(self, task: ev.Address, slot: str) -> list[Wire] | None:
        """Likewise, a list of the message that it got, which is empty if it timed out."""
        got: list[Wire] | None = self._take_draw(task, slot)
        return got

    def _take_draw(self, task: ev.Address, slot: str) -> Wire:
        if not self.is_experiment:
            return None
        results, path = self._sources.results, self._path(task)
        assert results is not None
        with self._sources.taking:
            logged = results.take(draw_digest(slot, path), path, 0, from_any_node=False)
        return logged.completed.result if logged and logged.completed else None

    def spans_beside(self, source: LoggedCall) -> dict[LoggedCall, tuple[int, int]]:
        assert self._sources.results is not None
        with self._sources.taking:
            return self._sources.results.spans_beside(source)

    def without_result(self, *, repeatable: bool, reason: str = _NO_RECORDING) -> Decision:
        """In place of a recorded result that no longer fits its declared type, or the files."""
        treatment = default_treatment("experiment", has_result=False, repeatable=repeatable)
        return Decision(treatment, reason=reason)

    @property
    def _fork(self) -> Thread:
        return self._sources.fork.thread

    @property
    def _stored(self) -> ev.EffectPolicy:
        assert self._fork.policy is not None
        return self._fork.policy

    def _path(self, task: ev.Address) -> TaskPath:
        with self._journal.lock:
            return self._paths.of(self._journal.thread, task)

    def _needs(self, key: str, repeatable: bool) -> tuple[bool, bool]:
        """Whether the decision needs results that are still unread, or what was performed."""
        chosen = self._chosen(key, repeatable)
        if chosen and chosen.treatment is not Treatment.RECORDED:
            return False, False
        if chosen or self.is_experiment:
            return self._sources.results is None, False
        return False, not repeatable

    def _chosen(self, key: str, repeatable: bool) -> Decision | None:
        """What the caller chose for this effect at the fork."""
        stored = self._stored
        for name in names_of(key, repeatable):
            for stub in stored.stubs:
                if stub.task is None and _is_among(name, [stub.key]):
                    return Decision(Treatment.STUBBED, stub.result)
            if _is_among(name, stored.held):
                return Decision(Treatment.HELD, reason=_CHOSEN)
            if _is_among(name, stored.recorded):
                return Decision(Treatment.RECORDED)
            if name in stored.live:  # A redacted key must not let other effects through.
                return Decision(Treatment.LIVE)
        return None

    def _replacements(self, call: PlannedCall) -> list[ev.Stub]:
        """The stubs that a what-if put in place of single calls of this task."""
        stubs = self._stored.stubs if self._journal is self._sources.fork else []
        return [stub for stub in stubs if stub.task == call.task_position]

    def _replacement(self, call: PlannedCall) -> Decision | None:
        for stub in self._replacements(call):
            if stub.occurrence == call.occurrence and _is_among(call.key, [stub.key]):
                return Decision(Treatment.STUBBED, stub.result)
        return None

    def _take(self, call: PlannedCall) -> LoggedCall | None:
        """The source's result of the same call, if it can stand for what the function would do."""
        results, path = self._sources.results, self._path(call.address)
        assert results is not None
        with self._sources.taking:
            logged = None
            for digest in call.digest, *call.former_digests:
                logged = logged or results.take(
                    digest, path, call.occurrence, call.branch, from_any_node=call.is_model_call
                )
            if logged is None or call.has_asked or self._hides_a_change(call, logged):
                return None
            if self.own_writes.outdate(with_enclosed(logged)):
                return None
            results.skip_enclosed(logged)
        if self.is_experiment and not call.is_local:
            self.own_writes.adopt(with_enclosed(logged))
        return logged

    def _hides_a_change(self, call: PlannedCall, logged: LoggedCall) -> bool:
        """Whether the function must run, for a choice or today's subagent to have its effect."""
        stored, within = self._stored, f"{call.key}#{call.occurrence}/"
        stubbed = (stub.key for stub in stored.stubs if stub.task is None)
        return (
            logged.delegates
            or any(stub.key.startswith(within) for stub in self._replacements(call))
            or not enclosed_names(logged).isdisjoint([*stored.live, *stored.held, *stubbed])
        )

    def _objection(self, call: PlannedCall) -> str:
        """Why a plain fork may not run the effect unasked, or nothing if it may."""
        performed = self._sources.performed
        if performed.include(call.key, call.digest):
            return _PERFORMED
        # A turn that begins past all that the source had done is the fork's own work.
        overlaps = self._fork.top.turn_step < self._fork.source_steps
        return _UNKNOWN if overlaps and not performed.is_whole else ""


def _is_among(key: str, stored: list[str]) -> bool:
    return any(key == each or stands_for(each, key) for each in stored)
