"""What a hosted superstep has done, carried to where it runs again, so that it is not done twice.

After an interrupt, LangGraph runs a node again from its start, and that is another task of ours.
Each effect, wait and drawn value that it repeats there is as before (`CarriedEffects`). After a
failure or a crash, our task runs again, and LangGraph is told which of its own had finished
(`FinishedTasks`).
"""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256

import msgspec
from langgraph.config import get_config

from eventgraph.agents.notes import change_note, read_note
from eventgraph.core.codec.wire import Wire, to_json
from eventgraph.core.events import EffectCompleted, FilesChanged
from eventgraph.core.state import Question, is_about_effect
from eventgraph.engine.context import Context, host_of, slots_of
from eventgraph.engine.effects import EffectCall


class CarriedEffects:
    def __init__(self, ctx: Context, carried: list[Wire], waits: list[Wire]) -> None:
        """Intercepts the task from here on. It takes what `completed` and `waits` last gave."""
        self._slots, self._waits = slots_of(ctx), list(waits)
        self._thread, self._host, self._carried = ctx.thread, host_of(ctx), list(carried)
        self.callers: dict[str, str | None] = {}
        """The namespace of the LangGraph task that took each slot. It holds that task's id."""
        self._slots.on_reach = self._reach
        self._host.interceptors = [*self._host.interceptors, self._intercept]

    def _reach(self, slot: str) -> None:
        caller = self.callers[slot] = _langgraph_task()
        if found := next((w for w in self._waits if w[:2] == [_series(slot), caller]), None):
            self._waits.remove(found)
            self._slots.carried[slot] = _ended(*found[2:])

    @contextmanager
    def _intercept(self, call: EffectCall) -> Iterator[None]:
        if call.context.thread == self._thread:  # A subagent inherits the interceptors.
            caller = self.callers.get(call.slot)
            digest = _digest(call.key, call.arguments) if self._carried and call.will_run else None
            with self._host.recording(new_work=False):
                same = (e for e in self._carried if e[0] == digest and e[1] in (None, caller))
                if found := next(same, None):
                    self._carried.remove(found)
            if found:
                call.reuse_result(msgspec.convert(found[2], EffectCompleted))
        yield

    def completed(self) -> list[Wire]:
        """The task's results so far. One that this attempt has not reached has no known caller."""
        return [
            [_digest(each.key, each.arguments), self.callers.get(slot), each.completed]
            for slot, each in self._host.folded.effects.items()
            if each.completed
        ]

    def waits(self) -> list[Wire]:
        """The mail, answers, sleeps and drawn values that the app's nodes have had, in order."""
        task = self._host.folded
        had = {s: q for s, q in task.questions.items() if q.answered and not is_about_effect(s)}
        had |= {slot: _ended(None, False, text) for slot, text in task.draws.items()}
        had |= self._slots.carried
        return [
            [_series(slot), caller, wait.value, wait.timed_out, wait.answer]
            for slot, caller in self.callers.items()
            if caller and (wait := had.get(slot))
        ]


class FinishedTasks:
    """LangGraph's tasks that have finished within one of ours: parallel nodes, Sends and `@task`s.

    Each is a note, with its writes and the slots of its effects, waits and drawn values. A replay
    is shown no such note, so there they all run. The next task of ours uses the same notes again,
    from the first on.
    """

    def __init__(self, ctx: Context, effects: CarriedEffects) -> None:
        self._ctx, self._host, self._callers = ctx, host_of(ctx), effects.callers
        self._lock = threading.Lock()
        self._earlier: list[Wire] = []
        while text := read_note(ctx, _finished_key(len(self._earlier))):
            position, *finished = json.loads(text)
            if position != self._host.folded.position:
                break
            self._earlier.append(finished)
        self._count = len(self._earlier)

    def skip(self, own_slots: int) -> Iterator[tuple[str, Wire]]:
        """The id and writes of each, whose slots this attempt will then leave alone.

        A stored note that is not marked as whole has only the slots of effects. Its task runs again
        if it may have changed a file, or had a wait or a drawn value: the host has `own_slots`.
        """
        task, slots = self._host.folded, slots_of(self._ctx)
        waits = [slot for slot in task.questions if not is_about_effect(slot)]
        needs_whole = len(task.draws) + len(waits) > own_slots or self._host.workspace
        for id, writes, callers, *is_whole in self._earlier:
            if needs_whole and not is_whole:
                continue
            with self._host.recording(new_work=False):
                for slot in callers:
                    slots.pass_over(slot)
                self._callers.update(callers)
            yield id, writes

    def add(self, id: str, writes: Wire) -> None:
        """Store it durably, with what it has changed in the workspace."""
        if folder := self._host.workspace:
            folder.record(FilesChanged([], "task", *self._host.address))
        with self._lock:
            with self._host.recording(new_work=False):
                own = {slot: by for slot, by in self._callers.items() if by and id in by}
            text = to_json([self._host.folded.position, id, writes, own, "whole"]).decode()
            change_note(self._ctx, _finished_key(self._count), lambda _: text)
            self._count += 1
        self._host.flush()


def _finished_key(number: int) -> str:
    return f"langgraph finished {number}"


def _ended(question: Wire, timed_out: bool, answer: Wire) -> Question:
    return Question(0, question, None, answered=True, timed_out=timed_out, answer=answer)


def _series(slot: str) -> str:
    """Without its number, which depends on the other nodes that run in the task."""
    return slot.rstrip("0123456789")


def _digest(key: str, arguments: Wire) -> str:
    return sha256(to_json([key, arguments])).hexdigest()[:32]


def _langgraph_task() -> str | None:
    try:
        return str(get_config()["configurable"]["checkpoint_ns"])
    except (RuntimeError, KeyError):
        return None
