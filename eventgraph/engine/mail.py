"""A run's side of `log.mail`: a task's `receive`, queued inputs, and what is offered meanwhile.

A wait for mail is a sleep with a topic, which a `Received` event ends. So it nests, forks and is
relayed by a subagent's parent as a sleep is. The task keeps each message in the slot of the call
that got it, and gets the same one there whenever it runs again.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from time import monotonic
from typing import Any
from zlib import crc32

from eventgraph.core import events as ev
from eventgraph.core.codec.declared import shape_of
from eventgraph.core.codec.wire import REDACTED, Mismatch, Reading, Wire
from eventgraph.core.state import SLEEP, Question, Task, Thread
from eventgraph.engine.host import TaskHost, halt, refusal_of
from eventgraph.engine.outcomes import ASLEEP
from eventgraph.engine.policy import ForkPolicy
from eventgraph.engine.slots import Slots
from eventgraph.log.access import journals_of, mail_of
from eventgraph.log.forks import first_try
from eventgraph.log.held_mail import HeldMessage, not_stored
from eventgraph.log.journal import Journal
from eventgraph.log.log import Log
from eventgraph.log.mail import (
    HOLD_AFTER_S,
    LOOK_AT_HELD,
    Post,
    accept,
    checked_topic,
    is_news,
    offered_post,
)
from eventgraph.log.views import deadline_after, to_seconds
from eventgraph.log.waiting import offered_answers

Record = Callable[[ev.Event], None]


def receive(
    host: TaskHost,
    slots: Slots,
    topic: str | None,
    timeout: float | timedelta | None,
    default: Any,
    returns: Any,
) -> Any:
    """`Context.receive`."""
    topic, shape, task = checked_topic(topic), shape_of(returns), host.folded
    seconds = None if timeout is None else to_seconds("timeout", timeout)
    if host.policy:
        host.policy.read_draws()
    with host.recording(new_work=True):
        slot = slots.take_wait(SLEEP, _series(task, topic))
        wait = slots.carried.get(slot) or task.questions.get(slot) or _in_earlier_try(task, slot)
        if wait is None:
            if not take_recorded(host.policy, host.thread, host.record, host.address, slot, topic):
                _take_or_wait(host, slot, topic, seconds)
            wait = task.questions[slot]
        if slot not in slots.carried:
            host.expect_mail(slot, topic)
        if not wait.answered:
            halt(host, ASLEEP)
    try:
        return default if wait.timed_out else shape.decode(wait.answer, Reading(lax=True))
    except Mismatch as mismatch:
        raise refusal_of(host, mismatch, f"The message on topic {topic!r}") from None


def _series(task: Task, topic: str) -> str:
    """What the slots of a topic's waits share. A redaction changes the topic, and not its slots."""
    for slot, wait in task.questions.items() if REDACTED in topic else ():
        if wait.topic == topic and (found := re.search(r"(mail\w{8}\.)\d+$", slot)):
            return found[1]
    return f"mail{crc32(topic.encode()):08x}."


def _take_or_wait(host: TaskHost, slot: str, topic: str, seconds: float | None) -> None:
    if topic not in host.thread.mail:
        host.collect_mail()
    first = host.thread.first(topic)
    if first or (seconds == 0 and not host.is_delegated):
        host.record(ev.Received(*host.address, slot=slot, topic=topic, message=first))
    else:
        deadline = None if seconds is None else deadline_after("timeout", seconds)
        host.record(ev.Slept(*host.address, slot=slot, deadline_us=deadline, topic=topic))


def _in_earlier_try(task: Task, slot: str) -> Question | None:
    """A step that is tried again gets the messages that it failed on."""
    if (first := first_try(slot)) == slot:
        return None
    got = (q for s, q in task.questions.items() if q.has_message and first_try(s) == first)
    return next(got, None)


def take_recorded(
    policy: ForkPolicy | None,
    thread: Thread,
    record: Record,
    task: ev.Address,
    slot: str,
    topic: str,
) -> bool:
    """In an experiment, end a wait as the source's ended, if that has."""
    if (got := policy.received(task, slot) if policy else None) is None:
        return False
    if got and topic in thread.mail:  # It was sent before the fork.
        record(ev.Received(*task, slot=slot, topic=topic, message=thread.first(topic)))
    else:
        hand_over(thread, record, task, slot, topic, got)
    return True


def hand_over(
    thread: Thread, record: Record, task: ev.Address, slot: str, topic: str, got: list[Wire]
) -> None:
    """End a wait with the message that another thread `got` for it, or with none."""
    for value in got:
        record(ev.Mailed(value, topic))
    record(ev.Received(*task, slot=slot, topic=topic, message=thread.position if got else None))


class OfferTaker:
    """Records what others leave for a running thread: answers, mail, inputs and a cancellation."""

    def __init__(self, journal: Journal, log: Log, notify: Callable[[], None]) -> None:
        """`notify` is called, with the journal held, once something has been recorded."""
        self._journal, self._journals, self._mail = journal, journals_of(log), mail_of(log)
        self._watcher = self._journals.watcher
        self._may_be_held_from = monotonic() + HOLD_AFTER_S
        self._tokens: set[str] = set()
        """Those of what it has recorded, since a message may be both offered and held."""
        self._notify: Callable[[], None] | None = notify
        self._watched: int | None = None
        self.is_watching = False

    def watch(self) -> None:
        if self._notify and not self.is_watching:
            self._watched = self._journal.id
            self.is_watching = self._watcher.watch(self._watched, self._take)

    def close(self) -> None:
        self._notify = None
        if self._watched is not None:
            self._watcher.forget(self._watched, self._take)

    def take_held(self) -> list[HeldMessage]:
        """Record the held mail that the thread lacks, and give all. Hold the journal for it."""
        journal = self._journal
        if held := self._mail.held.read(journal.id, journal.name):
            self._may_be_held_from = 0
            for message in not_stored(self._journals.reader_of(journal.id), held):
                if is_news(journal.thread, message):
                    self._accept(message)
            if self._notify:
                self._notify()
        return held

    def after_release(self) -> None:
        """A run that was stopped for a while may have ended before it heard of held mail."""
        if monotonic() >= self._may_be_held_from:
            self._mail.forward(self._journal.name)

    def _accept(self, post: Post) -> None:
        if post.token not in self._tokens:
            self._tokens.add(post.token)
            accept(self._journal, post)

    def _take(self, offers: list[bytes]) -> None:
        journal = self._journal
        with suppress(BaseException):  # It breaks the journal, and the run's next commit raises it.
            with journal.lock:
                if (notify := self._notify) is None or journal.broken:
                    return
                held = self.take_held() if LOOK_AT_HELD in offers else []
                for offer in offers:
                    if post := offered_post(journal.thread, offer):
                        self._accept(post)
                    for answer in offered_answers(journal.thread, offer):
                        journal.record(answer)
                notify()
            journal.flush()  # The driver may be held up, by a node or by a stream's consumer.
            if held:
                self._mail.held.remove(journal.id, journal.name, held)
