"""Serves one attempt its recorded effects and answers, and notes where it leaves the script."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import UNSET
from msgspec.structs import replace

from eventgraph.core import events as ev
from eventgraph.core.codec.outside import plain
from eventgraph.core.codec.wire import Wire
from eventgraph.core.state import Question, Task, effect_slot, is_about_effect, is_held
from eventgraph.core.status import Status
from eventgraph.debug.replaying.faults import rebuild
from eventgraph.debug.replaying.matching import Differs, failing, mismatch, twin
from eventgraph.debug.replaying.reports import Kind
from eventgraph.debug.replaying.takes import Take
from eventgraph.engine.durable.effects import EffectCall, is_nested
from eventgraph.engine.durable.policy import Treatment, default_treatment
from eventgraph.models.durable import stored_request


class Prompter:
    def __init__(self, task: Task, take: Take, *, concurrent: bool) -> None:
        """`concurrent` lets calls with one key come in another order than the recorded one."""
        self._task, self._take, self._concurrent = task, take, concurrent
        self._held = {
            slot: question.value
            for slot, question in task.questions.items()
            if is_about_effect(slot) and not question.child and is_held(question.value)
        }
        self._calls = {slot: (e.key, e.arguments) for slot, e in task.effects.items()} | {
            slot: (asked["effect"], asked["arguments"]) for slot, asked in self._held.items()
        }
        """The key and the arguments of each effect that began or was held."""
        self._keys = dict.fromkeys(key for key, _ in self._calls.values())
        self._reached: set[str] = set()
        self.blank_task = self._blank()
        self.differs: Differs | None = None
        """The first departure. It is not raised, since the node might catch it."""

    def _blank(self) -> Task:
        """The task for the engine to see.

        No effect has a result, so each comes to `intercept`. Every answer is unbound, so the
        engine gives it and tells `hear` which question it went to.
        """
        task, pending = self._task, self._take.asked
        effects = {s: replace(e, in_flight=False, completed=None) for s, e in task.effects.items()}
        questions = {
            slot: replace(question, unbound=True)
            for slot, question in task.questions.items()
            if not (pending and pending.slot == slot) and slot not in self._held
        }
        return Task(task.position, effects=effects, questions=questions)

    @contextmanager
    def intercept(self, call: EffectCall) -> Iterator[None]:
        """Every way through here supplies a result or raises, so no function is ever called."""
        slot = self._slot_of(call)
        if slot is None:
            call.pause(Status.CANCELLED)
        self._reached.add(slot)
        treatment = default_treatment(
            "replay", has_result=self._has_outcome(slot), repeatable=call.repeatable
        )
        if treatment is Treatment.HELD:
            call.pause(Status.INTERRUPTED)
        if completed := self._task.effects[slot].completed:
            call.reuse(completed.result)
        elif fault := self._take.faults.get(slot):
            raise rebuild(fault)
        else:  # The node went on without it, so it had stopped waiting.
            raise TimeoutError(f"Effect {call.key!r} never ended in the recording.")
        yield

    def hear(self, event: ev.Event) -> None:
        if isinstance(event, ev.Slept):
            self._hear_sleep(event.slot)
        elif isinstance(event, ev.Asked | ev.Reworded):
            self._hear_question(event)

    def _hear_sleep(self, slot: str) -> None:
        """Every sleep is over at once, but for the one that the log ends in."""
        pending = self._take.asked
        is_over = not (pending and pending.slot == slot)
        self.blank_task.questions[slot] = Question(0, None, None, answered=is_over)

    def _hear_question(self, event: ev.Asked | ev.Reworded) -> None:
        self._reached.add(event.slot)
        recorded, pending = self._task.questions.get(event.slot), self._take.asked
        if recorded is None:
            self._note(self._beyond("question", "it asks a new question.", event.question))
            return
        self._note(mismatch("question", "its question differs.", recorded.value, event.question))
        if isinstance(event, ev.Asked) and not (pending and pending.slot == event.slot):
            summary = "the recorded answer does not fit the type that it asks for."
            self._note(Differs("question", summary, plain(recorded.answer)))

    def check_nothing_is_left_out(self) -> None:
        effects, questions = self._task.effects, self._task.questions
        for slot in self._take.required:
            if slot in self._reached or is_nested(slot, effects):
                continue
            if slot in self._calls:
                kind, what, shown = _call(*self._calls[slot])
                raise Differs(kind, f"it no longer makes {what}.", plain(shown))
            if question := questions.get(slot):
                raise Differs("question", "it no longer asks this.", plain(question.value))
        if isinstance(self._take.asked, ev.Slept):
            raise Differs("question", "it no longer sleeps where the log ends.")

    def _slot_of(self, call: EffectCall) -> str | None:
        """The recorded effect that this call is. If there is none, that is noted."""
        calls, key = self._calls, twin(call.key, self._keys)
        slot = effect_slot(key, call.occurrence)
        kind, what, shown = _call(key, call.arguments)
        slots = [slot] if slot in calls else []
        if self._concurrent:
            slots += (other for other, (its_key, _) in calls.items() if its_key == key)
        first = None
        for candidate in (each for each in slots if each not in self._reached):
            *_, recorded = _call(key, calls[candidate][1])
            differs = mismatch(kind, f"{what} differs.", recorded, shown)
            if differs is None:
                return candidate
            first = first or differs
        self._note(first or self._beyond(kind, f"it newly makes {what}.", shown))
        return None

    def _has_outcome(self, slot: str) -> bool:
        """False if the effect is held or in doubt, or its function asked the open question."""
        if slot in self._held:
            return False
        asked, effect = self._take.asked, self._task.effects[slot]
        if effect.completed or not asked:
            return True
        return not (effect.in_flight or is_nested(asked.slot, [slot]))

    def _beyond(self, kind: Kind, summary: str, shown: Wire) -> Differs:
        """It does what the log lacks, perhaps by getting past the failure that the log ends on."""
        if self._take.fault and self._reached.issuperset(self._task.effects):
            return failing(self._take.fault, None)
        return Differs(kind, summary, UNSET, plain(shown))

    def _note(self, differs: Differs | None) -> None:
        self.differs = self.differs or differs


def _call(key: str, arguments: Wire) -> tuple[Kind, str, Wire]:
    """The kind of a divergence in this call, its name in a sentence, and what to compare."""
    if request := stored_request(arguments):
        return "model_request", f"the model request {key!r}", request
    return "effect", f"the call of effect {key!r}", arguments
