"""Checking and storing answers to a thread's open questions. It needs no graph."""

import time
from collections.abc import Mapping
from typing import Any

from eventgraph.core.codec.outside import OFFERED
from eventgraph.core.codec.records import FieldsShape
from eventgraph.core.codec.shapes import Shape, UnionShape
from eventgraph.core.codec.sketch import from_sketch
from eventgraph.core.codec.wire import Mismatch, Reading
from eventgraph.core.errors import InvalidAnswer, InvalidResume, LimitExceeded, ThreadBusy
from eventgraph.core.events import Answered
from eventgraph.core.limits import Limits, check_value
from eventgraph.core.state import Thread
from eventgraph.core.status import Status
from eventgraph.log.clock import now_us
from eventgraph.log.journal import Journal
from eventgraph.log.threads import Threads
from eventgraph.log.views import to_time

WORKER_WAIT_S = 10.0
_WORKER_POLL_S = 0.05


def store_answers(threads: Threads, name: str, answers: Mapping[str, Any]) -> Journal:
    """A worker takes a thread at its first answer, so a second may have to wait for its turn."""
    deadline = time.monotonic() + WORKER_WAIT_S
    while True:
        try:
            return _store(threads.open(name), answers)
        except ThreadBusy:
            replayed, status = threads.load(threads.lineage(name))
            if status is Status.RUNNING and not replayed.thread.by_worker:
                raise
        check_answers(name, replayed.thread, answers, Limits())
        if time.monotonic() >= deadline:
            raise ThreadBusy(
                f"A worker has been running other tasks of thread {name!r} for "
                f"{WORKER_WAIT_S:g} s. `wait` for it, then answer again. Nothing was stored.",
                thread=name,
            )
        time.sleep(_WORKER_POLL_S)


def check_answers(
    name: str, thread: Thread, answers: Mapping[str, Any], limits: Limits, *, unbound: bool = False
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
        if (deadline := waiting.question.deadline_us) is not None and deadline <= now_us():
            raise InvalidResume(
                f"{question_id!r} in thread {name!r} timed out at "
                f"{to_time(deadline):%Y-%m-%d %H:%M:%S} UTC, so it takes no answer. A worker, or "
                "`resume` without one, goes on with its default. Nothing was stored.",
                thread=name,
                interrupt_id=question_id,
            )
        node = waiting.path[-1]
        expected = from_sketch(waiting.question.expects)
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
        events.append(Answered(*task, slot=waiting.slot, answer=wire, unbound=unbound))
    return events


def _spelled_out(shape: Shape) -> str:
    """A sentence for each class that may be the answer, since who answers may not see the code."""
    if isinstance(shape, UnionShape):
        return "".join(map(_spelled_out, shape.members))
    if not isinstance(shape, FieldsShape):
        return ""
    fields = ", ".join(f'"{name}": {field.name}' for name, field in shape.fields.items())
    return f"{shape.name} is {{{fields}}}. "


def _store(journal: Journal, answers: Mapping[str, Any]) -> Journal:
    name = journal.name
    if journal.status is not Status.INTERRUPTED:
        message = f"Thread {name!r} is {journal.status}, so it has no question to answer."
        raise InvalidResume(message, thread=name)
    for event in check_answers(name, journal.thread, answers, Limits()):
        journal.record(event)
    journal.flush()
    return journal
