"""A program that takes a thread through its turns, and remembers nothing between two calls."""

from datetime import UTC, datetime

from eventgraph import NodeCompleted, StepCompleted, UnknownThread
from eventgraph.debug import prune
from tests.simulation.acts import answer_to, past_changed_effects
from tests.simulation.graphs import SWALLOWED, page_with
from tests.simulation.world import Note

THREAD, FORK, DOOMED = "t", "fork", "doomed"
_CALLS_MAX = 500
_COMPARED = "status", "values", "versions", "usage"


class Caller:
    def __init__(self, life, turns, *, prunes):
        self._life, self._rng, self._turns = life, life.rng, turns
        self._prunes = prunes

    def finish(self):
        """From whatever the log holds, to the end. Gives what must not depend on the way there."""
        for _ in range(_CALLS_MAX):
            engine = self._life.next_call()
            state = self._state(engine, THREAD)
            status, turn = (state.status, state.values["turn"]) if state else ("completed", 0)
            if status in ("interrupted", "step_limit", "sleeping"):
                with past_changed_effects():
                    self._resume(engine, state)
            elif status not in ("completed", "barrier_stalled"):
                with past_changed_effects():
                    self._recover(engine, turn)
            elif turn < self._turns:
                self._call(engine, "run", {"turn": turn + 1}, thread=THREAD)
            else:
                self._shown(state)
                self._shown(self._state(engine, FORK) or engine.fork(THREAD, at=1, to=FORK))
                if self._prunes:
                    self._prune_a_sharer(engine, state.values["page"])
                return {name: getattr(state, name) for name in _COMPARED} | {
                    "steps": [step.nodes for step in engine.log.history(THREAD)],
                    "failures": list(map(str, state.failures)),
                    "threads": len(engine.log.threads()),
                }
        raise AssertionError("the thread never ends")

    def _prune_a_sharer(self, engine, page):
        """It holds a value of the thread's, and one of its own."""
        if not self._state(engine, DOOMED):
            engine.submit({"page": [page, page_with(DOOMED)]}, thread=DOOMED)
        prune(engine.log, before=datetime(3000, 1, 1, tzinfo=UTC), statuses=["submitted"])
        self._life.figures["prunings"] += 1

    def _resume(self, engine, state):
        asked = [each for each in state.interrupts if each.kind != "breakpoint"]
        chosen = self._rng.sample(asked, self._rng.randint(1, len(asked))) if asked else []
        answers = {each.id: answer_to(each, self._life) for each in chosen}
        self._life.figures["effects in doubt"] += sum(each.kind == "effect" for each in chosen)
        if answers and self._rng.random() < 0.3:
            self._shown(engine.log.answer(THREAD, answers))
            answers = {}
        self._call(engine, "resume", THREAD, answers=answers)

    def _recover(self, engine, turn):
        if self._rng.random() < 0.3:
            self._shown(engine.ensure({"turn": turn}, thread=THREAD))
        else:
            self._call(engine, "recover", THREAD)

    def _call(self, engine, verb, *arguments, **options):
        options["max_steps"] = self._life.steps_for_a_call()
        if self._rng.random() < 0.5:
            self._shown(getattr(engine, verb)(*arguments, **options))
            return
        stream = getattr(engine, "stream" if verb == "run" else f"stream_{verb}")
        for event in stream(*arguments, **options):
            if isinstance(event, NodeCompleted):
                self._life.note(Note("finished", set(event.state["trail"])))
            elif isinstance(event, StepCompleted):
                self._life.note(Note("shown", (THREAD, event.step, dict(event.state))))
        self._shown(event.result)

    def _shown(self, state):
        assert SWALLOWED not in state.values["trail"], "a task swallowed an error, and completed"
        self._life.note(Note("shown", (state.thread, state.checkpoint_id, dict(state.values))))

    def _state(self, engine, thread):
        try:
            return engine.state(thread)
        except UnknownThread:
            return None
