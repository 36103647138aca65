"""What reaches a thread from outside while it has work: mail, further inputs and a cancellation.

Each is an event of that thread, so whatever is acknowledged is as durable as the rest. A thread has
one writer. While nobody runs it, the poster appends. Otherwise it goes through the runner:

    poster                                  runner's process
    leaves an offer, addressed to the       its `OfferWatcher` takes the offer, and the run
    thread's current owner                  records it and commits
    reads on until it sees its token

If that owner leaves or dies first, the poster begins again. No later owner takes the old offer, and
each try first looks for the token in all that has been stored since, so nothing is stored twice.

If the runner does not respond, a message goes to `held_mail`, and its sender waits no longer.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import Any, TypeAlias

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from eventgraph.core import events as ev
from eventgraph.core.codec.shapes import is_text
from eventgraph.core.codec.untyped import OFFERED
from eventgraph.core.codec.wire import Mismatch, to_json
from eventgraph.core.errors import (
    EventgraphError,
    InvalidArgument,
    LimitExceeded,
    ThreadBusy,
    suggest,
)
from eventgraph.core.limits import Limits, check_value
from eventgraph.core.state import Thread, stored_key
from eventgraph.core.status import Status
from eventgraph.log.held_mail import HeldMail, HeldMessage, not_stored
from eventgraph.log.journal import Journal
from eventgraph.log.metadata import metadata_events
from eventgraph.log.reader import ThreadReader
from eventgraph.log.runs import runs_of
from eventgraph.log.threads import Threads
from eventgraph.log.views import now_us

UNREAD_MAX = 100_000
"""How many messages a thread holds unread."""
QUEUED_MAX = 10_000
"""How many inputs a thread holds for later turns."""
NAME_CHARS_MAX = 1000
"""The length of a topic or a key."""

HOLD_AFTER_S = 1.0
"""How long a message waits for a runner to take it."""
LOOK_AT_HELD = b"held"
"""An offer that only tells the runner of held mail."""
_LOOK_TOKEN = "held"
_RUNNER_WAIT_S = 30.0
RELEASE_WAIT_S = 2.0
"""How long `cancel` waits for a run to end, once its runner has stored the request."""
_PAUSE_S_MIN, _PAUSE_S_MAX = 0.001, 0.02

Post: TypeAlias = ev.Mailed | ev.Enqueued | ev.CancelRequested | ev.MetadataSet


class _Offer(Struct, array_like=True):
    owner: str
    post: Post


class Mail:
    """Posts to the threads of a log, whether or not a runner has them."""

    def __init__(self, threads: Threads) -> None:
        self._threads, self._store = threads, threads.store
        self.held = HeldMail(threads)

    def send(self, name: str, value: Any, topic: str | None, key: str | None) -> bool:
        try:
            check_value(value, Limits())
            wire = OFFERED.encode(value)
        except Mismatch as mismatch:
            raise mismatch.error("The message", thread=name) from None
        return self.post(name, ev.Mailed(wire, checked_topic(topic), checked_key(key))) is not None

    def forward(self, name: str) -> None:
        """Copy a thread's held mail into it, unless it is running. A failure leaves it held."""
        with suppress(EventgraphError):
            reader = self._threads.reader(name)
            if not self.held.has_any(reader.row.id, name):
                return
            journal = self._threads.follow(reader)
            if journal.status is not Status.RUNNING:
                self._store.withdraw(journal.id, _LOOK_TOKEN)
                held = self.held.read(journal.id, name)
                for message in not_stored(reader, held):
                    if is_news(journal.thread, message):
                        accept(journal, message)
                journal.flush()
                self.held.remove(journal.id, name, held)
            self._threads.keep(journal)

    def forward_all(self) -> None:
        for name in self.held.threads():
            self.forward(name)

    def cancel(self, name: str, run: str | None) -> None:
        reader = self._threads.reader(name).outline()
        known = [each.id for each in runs_of(reader, self._store)] if run else []
        if run is not None and run not in known:
            message = f"Thread {name!r} has no run {run!r}. {suggest(run, known[-100:])}"
            raise InvalidArgument(message, thread=name)
        number = int(run[1:]) if run else 0
        if self.post(name, ev.CancelRequested(number)):
            thread, deadline = reader.fold().thread, time.monotonic() + RELEASE_WAIT_S
            while thread.is_cancelling and time.monotonic() < deadline:
                time.sleep(_PAUSE_S_MAX)
                reader.fold_on(thread)

    def post(
        self, name: str, post: Post, check: Callable[[Thread], None] = lambda _: None
    ) -> int | None:
        """Store it once, and give its position. None if it is a repeat, or has nothing to cancel.

        A message that is held has the position 0. `check` may refuse the thread as it stands.
        """
        post, deadline = replace(post, token=os.urandom(8).hex()), time.monotonic() + _RUNNER_WAIT_S
        offered: tuple[int, int] | None = None
        is_late = False
        while time.monotonic() < deadline or is_late:
            reader = self._threads.reader(name)
            reader.check_not_delegated()
            # Read first, since a message moves from there into the thread.
            held = self.held.read(reader.row.id, name) if isinstance(post, ev.Mailed) else []
            journal = self._threads.follow(reader)
            thread = journal.thread
            if offered and offered[0] == journal.id and (at := _find(reader, offered[1], post)):
                return at
            check(thread)
            if not is_news(thread, post) or any(_has_same_key(each.mail, post) for each in held):
                self._threads.keep(journal)
                return None
            _check_room(name, thread, post)
            is_running = journal.status is Status.RUNNING
            if isinstance(post, ev.Mailed) and (held or (is_late and is_running)):
                return self._hold(journal, HeldMessage(post, thread.position))
            is_late = False
            if is_running:
                offered = journal.id, thread.position
                hold_at = time.monotonic() + HOLD_AFTER_S if isinstance(post, ev.Mailed) else inf
                at = self._offer(reader, thread, post, min(deadline, hold_at))
                self._threads.keep(journal)
                if at:
                    return at
                is_late = time.monotonic() >= hold_at
                continue
            at = thread.position + 1
            accept(journal, post)
            if thread.is_cancelling:
                journal.record(ev.Released(Status.CANCELLED))
            with suppress(ThreadBusy):
                journal.flush()
                self._threads.keep(journal)
                return at
        raise ThreadBusy(
            f"The process that runs thread {name!r} has not taken this in {_RUNNER_WAIT_S:g} s. It "
            "may be stopped or overloaded, and may yet store it. Try again: with a `key`, that "
            "cannot store it twice.",
            thread=name,
        )

    def _hold(self, journal: Journal, message: HeldMessage) -> int | None:
        id, name = journal.id, journal.name
        self._threads.keep(journal)
        if not self.held.add(id, name, message):
            return None
        with suppress(EventgraphError):  # It is stored, whatever follows.
            self._store.offer(id, _LOOK_TOKEN, LOOK_AT_HELD)
        self.forward(name)  # Its runner may have left meanwhile.
        return 0

    def _offer(
        self, reader: ThreadReader, thread: Thread, post: Post, deadline: float
    ) -> int | None:
        """Its position, once stored. None if the thread must be looked at again."""
        owner, seen, began = thread.owner or "", thread.position, time.monotonic()
        self._store.offer(reader.row.id, post.token, to_json(_Offer(owner, post)))
        self._threads.watcher.hurry()
        at = None
        try:
            while (now := time.monotonic()) < deadline and self._store.is_alive(owner):
                time.sleep(min(max((now - began) / 4, _PAUSE_S_MIN), _PAUSE_S_MAX))
                for entry in reader.outline().entries(seen):
                    seen, event = entry.position, entry.event
                    if isinstance(event, type(post)) and event.token == post.token:
                        return (at := seen)
                    if isinstance(event, ev.Released) or _has_same_key(event, post):
                        return None
            return None
        finally:
            if at is None:
                self._store.withdraw(reader.row.id, post.token)


def checked_topic(topic: str | None) -> str:
    return "" if topic is None or topic == "" else _checked_name("topic", topic)


def checked_key(key: str | None) -> str | None:
    return None if key is None else _checked_name("key", key)


def _checked_name(what: str, name: str) -> str:
    if not (is_text(name) and 0 < len(name) <= NAME_CHARS_MAX):
        raise InvalidArgument(
            f"A `{what}` is text of 1 to {NAME_CHARS_MAX:,} characters, not {name!r:.80}."
        )
    return str.__str__(name)


def _find(reader: ThreadReader, after: int, post: Post) -> int | None:
    for entry in reader.outline().entries(after):
        if isinstance(entry.event, type(post)) and entry.event.token == post.token:
            return entry.position
    return None


def _has_same_key(event: ev.Event, post: Post) -> bool:
    key = post.key if isinstance(post, ev.Mailed | ev.Enqueued) else None
    return key is not None and type(event) is type(post) and getattr(event, "key", None) == key


def is_news(thread: Thread, post: Post) -> bool:
    if isinstance(post, ev.CancelRequested):
        return post.run in thread.queue or thread.can_cancel(post.run)
    if isinstance(post, ev.MetadataSet):
        return bool(metadata_events(thread.metadata, post.values))
    return post.key is None or stored_key(post) not in thread.keys


def _check_room(name: str, thread: Thread, post: Post) -> None:
    if isinstance(post, ev.Mailed) and sum(map(len, thread.mail.values())) >= UNREAD_MAX:
        held = f"{UNREAD_MAX:,} unread messages"
    elif isinstance(post, ev.Enqueued) and len(thread.queue) >= QUEUED_MAX:
        held = f"{QUEUED_MAX:,} queued inputs"
    else:
        return
    raise LimitExceeded(
        f"Thread {name!r} has {held}, which is the most. See that a worker runs it, and that it "
        "takes them. Nothing was stored.",
        thread=name,
    )


# For whoever holds the thread's journal.


def offered_post(thread: Thread, offer: bytes) -> Post | None:
    """For the runner: what the offer asks to have stored, if it is this runner's to store."""
    try:
        decoded = msgspec.json.decode(offer, type=_Offer)
    except msgspec.DecodeError:
        return None
    post = decoded.post  # The poster of a late cancellation waits to see it all the same.
    is_wanted = isinstance(post, ev.CancelRequested | ev.MetadataSet) or is_news(thread, post)
    return post if decoded.owner == thread.owner and is_wanted else None


def accept(journal: Journal, post: Post) -> None:
    journal.record(post)
    if isinstance(post, ev.Mailed):
        deliver(journal, now_us())


def deliver(journal: Journal, open_at_us: int = 0) -> None:
    """Give unread mail to the tasks that wait for it at that time, the longest waiting first."""
    thread = journal.thread
    waits = sorted(thread.waits(), key=lambda each: each.position) if thread.mail else ()
    for waiting in waits:
        asked = waiting.question
        if asked is None or asked.topic is None or asked.topic not in thread.mail:
            continue
        if asked.deadline_us is None or asked.deadline_us > open_at_us:
            task, first = (waiting.path[-1], waiting.send, waiting.scope), thread.first(asked.topic)
            journal.record(ev.Received(*task, slot=waiting.slot, topic=asked.topic, message=first))
