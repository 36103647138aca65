"""One trial: a recorded thread lived again from its first input, with live models.

The trial is an experiment, forked from a copy of the thread in memory. So the fork's policy gives
each call its recorded result, and no folder or log of the user's is within reach. On top of that:

    models     are live, even for a request that the thread has a reply to
    subagents  run, as do the repeatable steps around a model call, under the same rules
    file tools run, in a temporary folder that is built from the log
    memory     is read, and the trial's writes stay its own
    the rest   never runs: a call that has no recorded result ends the trial, and is reported

Code outside effects is offline, as in a replay.
A `Script` plays the people: it has each turn's input, each question's answer, and what they changed
or took back between turns.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from eventgraph.agents.memory import TOOL_KEYS
from eventgraph.core import events as ev
from eventgraph.core.codec.untyped import plain
from eventgraph.core.errors import NodeFailed
from eventgraph.core.state import QUESTION, is_held
from eventgraph.core.status import FINISHED, Status
from eventgraph.debug.replaying.offline import OfflineGuard
from eventgraph.debug.replaying.reports import ReplayPlace
from eventgraph.engine.context import host_of
from eventgraph.engine.effects import EffectCall
from eventgraph.engine.options import RunOptions
from eventgraph.engine.own_writes import uses_memory
from eventgraph.engine.sync import Engine
from eventgraph.engine.values import written_value
from eventgraph.graph.program import compile_graph
from eventgraph.log.access import journals_of, location_of, read_thread
from eventgraph.log.forks import digest_of, first_try, own_key
from eventgraph.log.own_folders import own_folders_of
from eventgraph.log.reader import EffectRecord, ThreadReader
from eventgraph.log.views import Interrupt
from eventgraph.log.workflows import enclosing_slots

RESUMES_MAX = 10_000
"""A run that pauses more often than this in one turn is taken never to end."""


class CallMade(NamedTuple):
    """A call of a tool, a step or another effect, with its arguments as plain data."""

    key: str
    arguments: Any

    @classmethod
    def of(cls, key: str, stored: Any) -> "CallMade":
        call = plain(stored)
        args, kwargs = list(call["args"]), call["kwargs"]
        is_tool = own_key(key).startswith("tool:") and len(args) == 1 and not kwargs
        return cls(
            own_key(key), args[0] if is_tool else call if args and kwargs else args or kwargs
        )


def effects_with_children(reader: ThreadReader) -> Iterator[EffectRecord]:
    yield from reader.effects()
    for _, child in reader.children():
        yield from effects_with_children(child)


# What the recorded thread was given


@dataclass
class _Turn:
    input: list[ev.Write]
    answers: list[tuple[Interrupt, Any]] = field(default_factory=list)
    updates: list[list[ev.Write]] = field(default_factory=list)
    """What a caller wrote after its run had ended."""
    files: list[ev.FilesChanged] = field(default_factory=list)
    """What a person or a rewind then changed in the workspace."""
    was_abandoned: bool = False
    was_steered: bool = False


class Script:
    """What came into a recorded thread from outside, and which of its effects lead to a model."""

    def __init__(self, reader: ThreadReader) -> None:
        self.thread = reader.name
        self.steps = reader.outline().fold().thread.shown_step
        self.turns: list[_Turn] = []
        self.model_keys: set[str] = set()
        self.delegating: set[str] = set()
        """The own keys of the effects that ran a subagent."""
        self.enclosing: set[str] = set()
        """And of those whose functions called a model."""
        self.enclosing_results: defaultdict[bytes, list[ev.EffectCompleted]] = defaultdict(list)
        self._read_turns(reader)
        self._read_effects(reader)

    def _read_turns(self, reader: ThreadReader) -> None:
        staged, has_ended = list[ev.Write](), False
        for each in reader.walk():
            match event := each.event:
                case ev.ChannelWritten(node=None, scope=ev.TOP):
                    staged.append(ev.Write(event.channel, event.value, event.replace))
                case ev.TurnStarted(scope=ev.TOP):
                    self.turns.append(_Turn(staged))
                    staged, has_ended = [], False
                case ev.Released():
                    has_ended = event.status in FINISHED
                case ev.Abandoned():
                    staged, has_ended, self.turns[-1].was_abandoned = [], True, True
                case ev.Updated() if self.turns:
                    self.turns[-1].updates += [staged] if has_ended else []
                    self.turns[-1].was_steered |= not has_ended
                    staged = []
                case ev.FilesChanged(by="person" | "rewind") if self.turns:
                    self.turns[-1].files += [event] if has_ended else []
                    self.turns[-1].was_steered |= not has_ended
                case ev.Answered():
                    task = each.thread.frames[event.scope].task(event.node, event.send)
                    assert task is not None
                    # An answer about an effect, such as "retry", must never be given again.
                    if event.slot.startswith(QUESTION):
                        path = [node for node, _ in each.path]
                        asked = Interrupt(
                            "", path[0], plain(task.questions[event.slot].value), path
                        )
                        self.turns[-1].answers.append((asked, plain(event.answer)))

    def _read_effects(self, reader: ThreadReader) -> None:
        effects = list(reader.effects())
        for key in (effect.key for effect in effects if effect.kind == "model"):
            self.model_keys.add(own_key(key))
            self.enclosing.update(_keys_of(enclosing_slots(key)))
        for logged, child in reader.children():
            slot = logged.start.slot
            self.delegating.update(_keys_of([slot, *enclosing_slots(slot.partition(":")[2])]))
            self._read_effects(child)
        around = self.enclosing | self.delegating
        for effect in effects:
            if _name(effect.key) in around and isinstance(effect.end, ev.EffectCompleted):
                digest = digest_of(_name(effect.key), effect.stored_arguments)
                self.enclosing_results[digest].append(effect.end)


def _name(key: str) -> str:
    return own_key(first_try(key))


def _keys_of(slots: Any) -> Iterator[str]:
    return (_name(slot.partition(":")[2]) for slot in slots)


# Living it again


class TrialRunner:
    """Runs one trial, as the thread `name` of the engine's log, which holds the script's thread."""

    def __init__(self, engine: Engine, script: Script, name: str, context: Any) -> None:
        self._engine, self._script, self._name = engine, script, name
        self._options: RunOptions = {"context": context, "park": True, "interceptors": [self._gate]}
        self._results = {key: deque(ends) for key, ends in script.enclosing_results.items()}
        self.missing: list[CallMade] = []
        """The calls that had no recorded result."""
        self.notes: list[str] = []
        self._guard = OfflineGuard(own_folders_of(location_of(engine.log), name))

    @property
    def is_held(self) -> bool:
        """Whether it ended at something that a trial may not do."""
        return bool(self.missing or self._guard.refused)

    def run(self) -> None:
        with self._guard.at(ReplayPlace(0, (self._engine.graph.name,), None)):
            self._play_turns()
        if refused := self._guard.refused:
            self.notes.append(f"The trial was stopped: {refused.summary}")

    def _play_turns(self) -> None:
        engine, name, script = self._engine, self._name, self._script
        program = compile_graph(engine.graph)
        live = dict.fromkeys(script.model_keys, "live")
        engine.log.fork(script.thread, at=0, to=name, experiment=True, effects=live)  # type: ignore[arg-type]

        def values(writes: list[ev.Write]) -> dict[str, Any]:
            known = (write for write in writes if write.channel in program.channels)
            return {write.channel: written_value(program, write) for write in known}

        for number, turn in enumerate(script.turns):
            if turn.was_steered:
                self.notes.append("An update that was made during the recorded run was left out.")
            # The engine itself resets what a workflow's input leaves out.
            given = [w for w in turn.input if not (w.replace and program.topology.is_workflow)]
            if not self._play(turn, values(given) if number else None):
                return
            for update in turn.updates:
                if all(write.replace for write in update):
                    self._put_back(update)
                else:
                    engine.update_state(name, values(update))
            if turn.files:
                self._change_files(turn.files)

    def _put_back(self, writes: list[ev.Write]) -> None:
        """As stored, since a rewind may empty a channel, which no caller's write can."""
        journal = journals_of(self._engine.log).open(self._name)
        for write in writes:
            if write.channel in journal.thread.top.topology.channels:
                journal.record(ev.ChannelWritten(write.channel, write.value, replace=True))
        journal.record(ev.Updated())
        journal.flush()

    def _change_files(self, changes: list[ev.FilesChanged]) -> None:
        """They are logged as a rewind, whose files the next turn writes before it begins."""
        journal = journals_of(self._engine.log).open(self._name)
        for event in ev.Rewound(journal.thread.position), *changes:
            journal.record(event)
        journal.flush()

    def _play(self, turn: _Turn, input: dict[str, Any] | None) -> bool:
        """Run one turn. Says whether another can follow."""
        engine, name, unused = self._engine, self._name, list(turn.answers)
        try:
            if input is not None:
                engine.run(input, thread=name, **self._options)
            elif engine.log.state(name).status not in FINISHED:
                engine.resume(name, **self._options)
            for _ in range(RESUMES_MAX):
                if not self._go_on(unused):
                    break
        except NodeFailed:
            pass  # The thread has the error.
        if self._guard.refused:
            return False
        if engine.log.state(name).status in FINISHED:
            return True
        if turn.was_abandoned and not self.missing:
            engine.abandon(name)
            return True
        return False

    def _go_on(self, unused: list[tuple[Interrupt, Any]]) -> bool:
        """Get past the pause that the trial is in, if it can."""
        state = self._engine.log.state(self._name)
        if state.status is Status.STEP_LIMIT and state.step < self._script.steps:
            self._engine.resume(self._name, **self._options)  # The recording was allowed more.
            return True
        if self.is_held or state.status not in (Status.INTERRUPTED, Status.SLEEPING):
            return False
        answers: dict[str, Any] = {}
        for waiting in state.interrupts:
            answers |= self._answer(waiting, unused)
        is_at_breakpoint = all(waiting.kind == "breakpoint" for waiting in state.interrupts)
        if self.missing or not (answers or self._let_time_pass() or is_at_breakpoint):
            asked = (w for w in state.interrupts if w.kind == "question" and not _is_approval(w))
            self.notes += (f"A question of {w.node!r} has no recorded answer." for w in asked)
            return False
        self._engine.resume(self._name, answers=answers or None, **self._options)
        return True

    def _answer(self, waiting: Interrupt, unused: list[tuple[Interrupt, Any]]) -> dict[str, Any]:
        if waiting.kind == "effect" or is_held(waiting.value):
            return self._result_for_held(waiting)
        if waiting.kind != "question" or waiting.refusal:
            return {}
        same = [each for each in unused if _gist(each[0]) == _gist(waiting)]
        if not same and _is_approval(waiting):
            if not waiting.deadline:
                asked = waiting.value
                self.missing.append(CallMade(f"tool:{asked['tool']}", asked["arguments"]))
            return {}
        if not same:
            same = [e for e in unused if e[0].path == waiting.path and not _is_approval(e[0])]
            note = f"A question of {waiting.node!r} has changed, and got the recorded answer."
            self.notes += [note] if same else []
        if not same:
            return {}
        unused.remove(same[0])
        return {waiting.id: same[0][1]}

    def _result_for_held(self, waiting: Interrupt) -> dict[str, Any]:
        """The policy holds an unrepeatable call that has a model call inside, even if recorded."""
        key, thread = (
            waiting.value["effect"],
            read_thread(self._engine.log, self._name).fold().thread,
        )
        question = next(each.question for each in thread.waiting() if each.id == waiting.id)
        assert question is not None
        if ended := self._recorded_around_a_model(key, question.value["arguments"]):
            return {waiting.id: {"result": plain(ended.result)}}
        self.missing.append(CallMade.of(key, question.value["arguments"]))
        return {}

    def _recorded_around_a_model(self, key: str, arguments: Any) -> ev.EffectCompleted | None:
        if not (ends := self._results.get(digest_of(_name(key), arguments))):
            return None
        self.notes.append(
            f"{_name(key)!r} got its recorded result, so the model call inside it was not tried. "
            "Only a repeatable step is entered."
        )
        return ends.popleft()

    def _let_time_pass(self) -> bool:
        """End each sleep, and each question that has a time-out. Says whether there was any."""
        journal = journals_of(self._engine.log).open(self._name)
        timed = [w for w in journal.thread.waits() if w.question and w.question.deadline_us]
        for waiting in timed:
            journal.record(
                ev.Woke(waiting.path[-1], waiting.send, waiting.scope, slot=waiting.slot)
            )
        journal.flush()
        return bool(timed)

    @contextmanager
    def _gate(self, call: EffectCall) -> Iterator[None]:
        """An experiment would run any repeatable call. A trial runs only what leads to a model."""
        if call.will_run and not self._may_run(call):
            if ended := self._recorded_around_a_model(call.key, call.arguments):
                call.reuse_result(ended)
            else:
                self.missing.append(CallMade.of(call.key, call.arguments))
                call.pause(Status.BUDGET_EXHAUSTED)  # Unlike a question, it stops parents too.
        with OfflineGuard.lifted() if _is_live(call) else nullcontext():
            yield

    def _may_run(self, call: EffectCall) -> bool:
        name, script = _name(call.key), self._script
        if _is_live(call):
            return True
        is_step_around_model = call.kind == "plain" and name in script.enclosing
        leads_to_model = call.kind == "agent" or name in script.delegating or is_step_around_model
        return call.repeatable and leads_to_model


def _is_live(call: EffectCall) -> bool:
    """Whether it is a model call, a use of memory, or a file tool in the trial's own folder."""
    if uses_memory(call.name, call.arguments) or (call.is_local and call.name in TOOL_KEYS):
        return True
    return call.kind == "model" or bool(call.is_local and host_of(call.context).workspace)


def _is_approval(asked: Interrupt) -> bool:
    return isinstance(asked.value, dict) and {"tool", "arguments", "call_id"} <= asked.value.keys()


def _gist(asked: Interrupt) -> object:
    """What makes two questions the same. A tool call has a new id in each run."""
    if _is_approval(asked):
        return asked.value["tool"], asked.value["arguments"]
    return asked.path, asked.value
