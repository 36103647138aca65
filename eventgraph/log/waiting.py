"""Threads that wait: answering their questions, and waiting until they need no worker.

None of this needs the graph. An answer is checked against the type that its question stored, and
is appended to a paused thread like any other event. Only its runner appends to a running thread,
so an answer to one is left in the store's mailbox as an offer. The runner appends it, and whoever
answered waits until that shows in the thread.
"""

import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from math import inf
from typing import Any, NamedTuple, Protocol, TypeAlias

import msgspec

from eventgraph.core.codec.records import FieldsShape
from eventgraph.core.codec.shapes import Shape, UnionShape
from eventgraph.core.codec.untyped import OFFERED, from_type_spec, is_as_recorded
from eventgraph.core.codec.wire import Mismatch, Reading, to_json
from eventgraph.core.errors import (
    InvalidAnswer,
    InvalidResume,
    LimitExceeded,
    ThreadBusy,
    WaitTimeout,
)
from eventgraph.core.events import Answered
from eventgraph.core.limits import Limits, check_value
from eventgraph.core.state import Thread, Waiting, due_us
from eventgraph.core.status import Status
from eventgraph.log.clock import skip_towards
from eventgraph.log.journal import Journal
from eventgraph.log.offers import POLL_S
from eventgraph.log.recent import may_go_on
from eventgraph.log.store import Summary
from eventgraph.log.threads import Threads
from eventgraph.log.views import (
    Interrupt,
    ThreadState,
    asks_while_running,
    check_thread_id,
    now_us,
    parse_checkpoint_id,
    plain_state_of,
    to_seconds,
    to_time,
)

RUNNER_WAIT_S = 10.0
"""How long an offer waits for a runner that does not take it."""

_QUESTION_ADDRESS = re.compile(r"(.+):(q[0-9]+)", re.DOTALL)


class Seen(Protocol):
    """A `RunResult`, `ThreadState` or `ThreadInfo`: a thread as somebody saw it."""

    @property
    def thread(self) -> str: ...
    @property
    def interrupts(self) -> list[Interrupt]: ...
    @property
    def checkpoint_id(self) -> str: ...


Paused: TypeAlias = str | Interrupt | Seen
"""A thread's name, or what names its question too: "THREAD:q12", an `Interrupt`, or a result."""


class Target(NamedTuple):
    """The thread and the question that an answer is meant for."""

    thread: str
    question: str | None = None
    """The id of the question that an answer is for, if the caller named one."""
    seen: int | None = None
    """The position up to which the caller saw the thread, if that is known."""

    @property
    def is_bare(self) -> bool:
        return self.question is None and self.seen is None


class Answers:
    """Gives answers to the threads of a log, whether or not a runner has them."""

    def __init__(self, threads: Threads) -> None:
        self._threads, self._store = threads, threads.store

    def target_of(self, paused: Paused) -> Target:
        """The thread, and the question if any, that a caller's argument names."""
        if isinstance(paused, Interrupt):
            return Target(paused.thread, paused.id)
        if isinstance(paused, str):
            check_thread_id(paused)
            address = _QUESTION_ADDRESS.fullmatch(paused)
            if address is None or self._store.find(paused):
                return Target(paused)
            return Target(address[1], address[2])
        if place := parse_checkpoint_id(getattr(paused, "checkpoint_id", None)):
            questions = (each.id for each in paused.interrupts if each.kind != "breakpoint")
            return Target(paused.thread, next(questions, None), place[1])
        return Target(paused)  # type: ignore[arg-type]  # Opening it refuses what is no name.

    def store(self, name: str, answers: Mapping[str, Any], *, bare: bool = False) -> ThreadState:
        """Store `{question id: answer}`, all or none. Returns the state once they are in it."""
        deadline = time.monotonic() + RUNNER_WAIT_S
        while time.monotonic() < deadline:
            with suppress(ThreadBusy):
                journal = self._threads.open(name)
                _append_answers(journal, answers, bare)
                state = plain_state_of(name, journal.thread, journal.status)
                if may_go_on(journal):
                    self._threads.keep(journal)
                return state
            if taken := self._offer(name, answers, bare, deadline):
                return plain_state_of(name, *taken)
        raise ThreadBusy(
            f"The process that runs thread {name!r} has not taken the answer in "
            f"{RUNNER_WAIT_S:g} s. It may be stopped or overloaded. Look at the thread, then "
            "answer again.",
            thread=name,
        )

    def waiter(self, name: str, timeout: float | timedelta | None) -> "ThreadWaiter":
        return ThreadWaiter(self._threads, name, timeout)

    def _offer(
        self, name: str, answers: Mapping[str, Any], bare: bool, deadline: float
    ) -> tuple[Thread, Status] | None:
        """None if the runner left, or the question closed, before these answers were taken."""
        thread_id, (thread, status) = self._threads.reader(name).row.id, self._current(name)
        if status is not Status.RUNNING:
            return None
        events, since = check_answers(name, thread, answers, Limits(), bare=bare), thread.position
        offered, token = dict(zip(answers, events, strict=True)), os.urandom(8).hex()
        self._store.offer(thread_id, token, to_json(offered))
        self._threads.watcher.hurry()
        try:
            while status is Status.RUNNING and time.monotonic() < deadline:
                if not offered or not offered.keys() <= {each.id for each in thread.waiting()}:
                    break
                time.sleep(POLL_S)
                thread, status = self._current(name)
        finally:
            self._store.withdraw(thread_id, token)
        later = (entry.event for entry in self._threads.reader(name).entries(since))
        stored = {to_json(event) for event in later if isinstance(event, Answered)}
        return self._current(name) if stored.issuperset(map(to_json, events)) else None

    def _current(self, name: str) -> tuple[Thread, Status]:
        folded, status = self._threads.reader(name).fold_with_status()
        return folded.thread, status


def question_for(target: Target, thread: Thread, answer: Any) -> str | None:
    """The id of the question that a single answer goes to. None if there is none to go to."""
    if not target.is_bare:
        return target.question
    first = next((waiting for waiting in thread.waiting() if waiting.question), None)
    if first and _could_be_a_repeat(thread, first, answer):
        raise InvalidResume(
            f"Thread {target.thread!r} has just had this same answer, and now asks for another "
            f"approval, {first.id!r}. In case it was sent twice, it is not taken. To give it, name "
            f"the question: pass the result that shows it, or {f'{target.thread}:{first.id}'!r}, "
            "in place of the thread. Nothing was stored.",
            thread=target.thread,
            interrupt_id=first.id,
        )
    return first.id if first else None


def _could_be_a_repeat(thread: Thread, waiting: Waiting, answer: Any) -> bool:
    """Whether an approval is getting the same answer as the last one, neither having been named.

    An approval is a question about an effect, or a yes or no, or a choice among fixed words.
    A question with no type is taken for one if it gets a yes or no, with one exception below.
    One that has refused the last answer is no other approval: it asks for that answer again.
    """
    if waiting.question and waiting.question.refusal:
        return False
    match waiting.question and waiting.question.expects:
        case None:
            is_approval = isinstance(answer, bool) and not _is_next_in_a_form(thread, waiting)
        case "bool" | ["one_of", _]:
            is_approval = True
        case ["union", list(members)] if "bool" in members:
            is_approval = True
        case _:
            is_approval = waiting.kind == "effect"
    if not (is_approval and thread.last_answer and thread.last_answer.bare):
        return False
    try:
        return is_as_recorded(thread.last_answer.answer, OFFERED.encode(answer))
    except Mismatch:
        return False


def _is_next_in_a_form(thread: Thread, waiting: Waiting) -> bool:
    """Whether it was open beside the last question, whose task only took its answer and ended.

    That answer approved no action, so questions like it may be answered one after another.
    """
    last = thread.last_answer
    if last is None or waiting.position > thread.answered_at:
        return False
    frame = thread.frames.get(last.scope)
    task = frame.task(last.node, last.send) if frame else None
    return bool(task and task.result and not (task.effects or task.children))


def offered_answers(thread: Thread, offer: bytes) -> list[Answered]:
    """For the runner: the events of an offer, or none unless all its questions are still open."""
    try:
        answers = msgspec.json.decode(offer, type=dict[str, Answered])
    except msgspec.DecodeError:
        return []
    pending = {w.id: (w.path[-1], w.send, w.scope, w.slot) for w in thread.waiting() if w.question}
    are_open = all(pending.get(id) == (*each.address, each.slot) for id, each in answers.items())
    return list(answers.values()) if are_open else []


def check_answers(
    name: str,
    thread: Thread,
    answers: Mapping[str, Any],
    limits: Limits,
    *,
    unbound: bool = False,
    bare: bool = False,
) -> list[Answered]:
    """The events that store these answers. Raises unless every one is good."""
    if not isinstance(answers, Mapping):
        message = f"`answers` is a dict of {{question id: answer}}, not {type(answers).__name__}."
        raise InvalidResume(message, thread=name)
    pending = {waiting.id: waiting for waiting in thread.waiting()}
    events = []
    for question_id, answer in answers.items():
        waiting = pending.get(question_id)
        if waiting is None or waiting.question is None:
            open_ids = ", ".join(id for id, other in pending.items() if other.question) or "none"
            why = "is a breakpoint, which takes no answer," if waiting else "is not pending"
            raise InvalidResume(
                f"{question_id!r} {why} in thread {name!r}. Open questions: {open_ids}. "
                "Nothing was stored.",
                thread=name,
                interrupt_id=question_id,
            )
        # While a thread runs, its runner says when a question has timed out.
        deadline = None if thread.status is Status.RUNNING else waiting.question.deadline_us
        if deadline is not None and deadline <= now_us():
            raise InvalidResume(
                f"{question_id!r} in thread {name!r} timed out at "
                f"{to_time(deadline):%Y-%m-%d %H:%M:%S} UTC, so it takes no answer. A worker, or "
                "`resume` without one, goes on with its default. Nothing was stored.",
                thread=name,
                interrupt_id=question_id,
            )
        node = waiting.path[-1]
        expected = from_type_spec(waiting.question.expects)
        try:
            check_value(answer, limits)
            wire = OFFERED.encode(answer)
            expected.decode(wire, Reading(lax=True))
        except Mismatch as mismatch:
            error = mismatch.error(f"The answer to {question_id!r}, asked by node {node!r},")
            if isinstance(error, LimitExceeded):
                raise error from None
            raise InvalidAnswer(
                f"{error} {_spelled_out(expected)}Nothing was stored.",
                thread=name,
                node=node,
                interrupt_id=question_id,
                path=error.path,
            ) from None
        task = node, waiting.send, waiting.scope
        events.append(Answered(*task, slot=waiting.slot, answer=wire, unbound=unbound, bare=bare))
    return events


def _spelled_out(shape: Shape) -> str:
    """A sentence for each class that may be the answer, since the person may not see the code."""
    if isinstance(shape, UnionShape):
        return "".join(map(_spelled_out, shape.members))
    if not isinstance(shape, FieldsShape):
        return ""
    fields = ", ".join(f'"{name}": {field.name}' for name, field in shape.fields.items())
    return f"{shape.name} is {{{fields}}}. "


def _append_answers(journal: Journal, answers: Mapping[str, Any], bare: bool) -> None:
    name, status = journal.name, journal.status
    is_due = status in (Status.CRASHED, Status.SUBMITTED)
    was_running = is_due and journal.thread.asks  # It showed its questions.
    if not (status is Status.INTERRUPTED or (was_running and not bare)):
        message = f"Thread {name!r} is {journal.status}, so it has no question to answer."
        raise InvalidResume(message, thread=name)
    for event in check_answers(name, journal.thread, answers, Limits(), bare=bare):
        journal.record(event)
    journal.flush()


# Waiting until a thread needs no more of a worker.


_PAUSE_S_MIN, _PAUSE_S_MAX = 0.002, 0.1
_HOLD_UP_US_MAX = 1_000_000


class ThreadWaiter:
    """Polls one thread. Call `look` until it gives the thread, with `next_pause` in between.

    A look reads one summary, which costs less than hearing of every commit to a busy log.
    """

    def __init__(self, threads: Threads, name: str, timeout: float | timedelta | None) -> None:
        self._threads, self._name = threads, name
        self._timeout = inf if timeout is None else to_seconds("timeout", timeout)
        self._began = time.monotonic()

    def block(self) -> Journal:
        while (journal := self.look()) is None:
            time.sleep(self.next_pause())
        return journal

    def look(self) -> Journal | None:
        """The thread, only to be read, if it has ended or waits for a person."""
        threads = self._threads
        reader = threads.reader(self._name)
        summary = threads.store.summary(reader.row.id)
        is_copy = reader.row.copied or any(row.copied for row in reader.callers())
        if summary and not is_copy and _needs_no_fold(summary):
            if summary.status == Status.SLEEPING:
                skip_towards(summary.due_us or 0)
            return None
        folded, status = reader.fold_with_status()
        is_urgent = status is Status.RUNNING and _is_running_out(folded.thread)
        if not (is_copy or is_urgent) and worker_continues(status, due_us(folded.thread)):
            return None
        journal = threads.journal(self._name, reader.row.id, folded)
        journal.status = status
        return journal

    def next_pause(self) -> float:
        """Raises `WaitTimeout` once the time is up."""
        waited = time.monotonic() - self._began
        if waited < self._timeout:
            return min(max(waited / 10, _PAUSE_S_MIN), _PAUSE_S_MAX, self._timeout - waited)
        folded, status = self._threads.reader(self._name).fold_with_status()
        advice = "Wait again" if status is Status.RUNNING else "See that a worker runs its graph"
        if (due := due_us(folded.thread) or 0) > now_us():
            advice = f"It wakes at {to_time(due):%Y-%m-%d %H:%M:%S} UTC"
        raise WaitTimeout(
            f"Thread {self._name!r} is still {status} after {self._timeout:g} s. {advice}.",
            thread=self._name,
            status=status,
        )


def worker_continues(status: str, due: int | None) -> bool:
    """Whether a worker will continue the thread. A question with time left awaits a person."""
    return due is not None and (status != Status.INTERRUPTED or due <= now_us())


def _needs_no_fold(summary: Summary) -> bool:
    """Whether the summary alone shows that the thread goes on without a person."""
    with suppress(msgspec.DecodeError):
        if asks_while_running(summary):
            return False
    return worker_continues(summary.status, summary.due_us)


def _is_running_out(thread: Thread) -> bool:
    """Whether a question's time is running out while the tasks beside it hold the pause up."""
    for waiting in thread.waiting():
        if (asked := waiting.question) and asked.deadline_us and asked.timeout_us:
            left_us = asked.deadline_us - now_us()
            if 0 < left_us < asked.timeout_us - min(asked.timeout_us // 5, _HOLD_UP_US_MAX):
                return True
    return False
