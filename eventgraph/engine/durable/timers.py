"""Durable time: logging a sleep, and seeing a task through its deadlines."""

from datetime import timedelta
from math import inf
from time import monotonic
from typing import TYPE_CHECKING

from eventgraph.core import events as ev
from eventgraph.core.state import Task
from eventgraph.engine.stepping.outcomes import ASLEEP, Halt
from eventgraph.engine.stepping.scheduler import Fiber, Nap
from eventgraph.log.clock import deadline_after, now_us

if TYPE_CHECKING:
    from eventgraph.engine.stepping.attempt import Attempt
    from eventgraph.engine.stepping.task import TaskRunner

_NAP_S_MAX = 30.0
"""The wall clock is read this often, since it runs on while the machine is suspended."""


def sleep(attempt: "Attempt", task: Task, slot: str, seconds: float | timedelta) -> None:
    """Return if the sleep in `slot` is over. Otherwise see that it is logged, and halt."""
    if slot not in task.questions:
        deadline = deadline_after("seconds", seconds)
        attempt.run.journal.record(ev.Slept(*attempt.task.address, slot=slot, deadline_us=deadline))
    if not task.questions[slot].answered:
        attempt.halted = ASLEEP
        raise Halt


def wake(runner: "TaskRunner", task: Task) -> None:
    """Log the end of the task's waits whose deadlines have passed."""
    now = now_us()
    for slot, deadline in task.deadlines().items():
        if deadline <= now:
            runner.run.journal.record(ev.Woke(*runner.address, slot=slot))


def wait_out(runner: "TaskRunner") -> Fiber[bool]:
    """Wait for the task's first deadline, for as long as the run does. Says whether it woke."""
    run, task = runner.run, runner.folded
    if not (deadlines := task.deadlines()):
        return False
    run.is_held_up |= task.asks
    while (left_s := (min(deadlines.values()) - now_us()) / 1e6) > 0:
        if (yield Nap(monotonic() + min(left_s, _NAP_S_MAX))):
            return False
    if runner.visit.deadline < inf or run.is_stopping:
        return False  # Entered anew, a subgraph has its whole time-out, as under a worker.
    wake(runner, task)
    return True
