"""`Log`: everything that can be done with threads without their graph."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from datetime import datetime, timedelta, tzinfo
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, Self

from eventgraph.core.errors import InvalidArgument, InvalidResume, suggest
from eventgraph.core.events import MetadataSet
from eventgraph.core.showing import Rows
from eventgraph.core.status import Status
from eventgraph.core.topology import Topology
from eventgraph.log.files import Files, files_at
from eventgraph.log.forks import EffectChoices, policy_of
from eventgraph.log.ledgers import Ledgers
from eventgraph.log.listing import ThreadList
from eventgraph.log.locations import Address, locate
from eventgraph.log.mail import Mail
from eventgraph.log.metadata import Metadata, checked_metadata, terms_of
from eventgraph.log.reader import EffectRecord
from eventgraph.log.runs import RunInfo, runs_of
from eventgraph.log.shared_limits import SharedLimit, SharedLimits, rule_of
from eventgraph.log.sqlite.store import SqliteStore
from eventgraph.log.store import Durability, Query, Store
from eventgraph.log.tasks import TaskInfo, tasks_of
from eventgraph.log.threads import Threads
from eventgraph.log.upkeep import Upkeep
from eventgraph.log.views import (
    LATEST,
    Child,
    Entry,
    Step,
    ThreadInfo,
    ThreadState,
    plain_state_of,
    to_microseconds,
)
from eventgraph.log.waiting import Answers, Paused

if TYPE_CHECKING:
    from eventgraph.log.schedules import CatchUp, Schedule, Schedules

if TYPE_CHECKING:
    from eventgraph.log.memory.shared import Memory


class Log:
    """Threads in a file, in ":memory:" or at a postgresql:// URL. Safe to share between OS threads.

    Classes in stored values are shown as plain data. With `readonly`, the log is never created
    or changed. `durability="full"` survives power loss, and "normal" a crash of the process.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        readonly: bool = False,
        durability: Durability = "full",
    ) -> None:
        check_durability(durability)
        location = locate(path)
        self.path = path = location if isinstance(location, str) else location.url
        """Without a URL's password, which a traceback with variables must not find here either."""
        self.readonly, self._is_closed = readonly, False
        self._threads = Threads(_open_store(location, readonly, durability))
        self._mail = Mail(self._threads)
        is_file = isinstance(location, str) and location != ":memory:"
        self._location = os.path.realpath(os.path.expanduser(path)) if is_file else location  # noqa: PTH111
        self._threads.location = (
            f"{path}{id(self)}" if path == ":memory:" else str(self._location) if is_file else path
        )
        self._list, self._answers = ThreadList(self._threads), Answers(self._threads)
        self._limits = SharedLimits(self._threads)
        self._threads.queue.is_audited = path != ":memory:"

    @cached_property
    def memory(self) -> "Memory":
        """The values that threads share, as `ctx.memory` has them."""
        from eventgraph.log.memory.shared import Memory  # Few programs need it.

        return Memory(self._threads, readonly=self.readonly)

    def threads(
        self,
        *,
        status: Status | str | None = None,
        graph: str | None = None,
        name_contains: str | None = None,
        forked_from: str | None = None,
        metadata: Metadata | None = None,
        since: datetime | None = None,
        before: datetime | None = None,
        after: ThreadInfo | None = None,
        limit: int | None = None,
    ) -> list[ThreadInfo]:
        """The threads that match, most recently updated first.

        A thread matches `metadata` if it has each of those keys, with that value.
        `since` and `before` bound `updated`. For the next page, pass the last line as `after`.
        A large question is read when its `value` is first used, which its thread must live to see.
        """
        query = Query(
            graph=graph,
            name_contains=name_contains,
            parent=forked_from,
            metadata=terms_of(metadata),
            since_us=to_microseconds(since) if since else None,
            before_us=to_microseconds(before) if before else None,
            after=_page_key(after),
        )
        wanted = None if status is None else check_status(status)
        later = None if self.path == ":memory:" else self._lend_threads
        return Rows(islice(_having(metadata, self._list.infos(query, wanted, later=later)), limit))

    def inbox(
        self,
        *,
        metadata: Metadata | None = None,
        after: ThreadInfo | None = None,
        limit: int | None = None,
    ) -> list[ThreadInfo]:
        """The threads that have open questions, longest waiting first."""
        query = Query(
            with_interrupts=True,
            oldest_first=True,
            after=_page_key(after),
            metadata=terms_of(metadata),
        )
        found = _having(metadata, self._list.infos(query))
        return Rows(islice((info for info in found if info.interrupts), limit))

    def state(self, thread: str, *, at: int | str | None = None) -> ThreadState:
        """The thread now, or at a step number or checkpoint id."""
        folded, status = self._threads.reader(thread).fold_with_status(at)
        return plain_state_of(thread, folded.thread, status)

    def topology(self, thread: str, *, at: int | str | None = None) -> Topology:
        """The structure of the graph that the thread follows."""
        return self._threads.reader(thread).outline().fold(at).thread.top.topology

    def tasks(self, thread: str, *, at: int | str | None = None) -> list[TaskInfo]:
        """The tasks of the step that is open, with the results of those that have finished."""
        return tasks_of(self._threads.reader(thread).fold(at).thread)

    def history(self, thread: str) -> list[Step]:
        """One line for each step, oldest first, so that `history(thread)[n].step == n`.

        A workflow's lines are `WorkflowStep`s, with their arguments, times and results.
        """
        reader = self._threads.reader(thread)
        return Rows(reader.workflow_steps().steps if reader.is_workflow() else reader.steps())

    def events(self, thread: str, *, after: int = 0, limit: int | None = None) -> list[Entry]:
        """The events past position `after`. A fork's begin with those that it inherits."""
        return Rows(islice(self.scan(thread, after=after), limit))

    def scan(self, thread: str, *, after: int = 0) -> Iterator[Entry]:
        """Like `events`, but one at a time, in constant memory."""
        return self._threads.reader(thread).entries(min(after, LATEST))

    def effects(self, thread: str, *, after: int = 0) -> Iterator[EffectRecord]:
        """The effects begun past position `after`, each with its whole arguments and its end."""
        return self._threads.reader(thread).effects(min(after, LATEST))

    def children(self, thread: str) -> list[Child]:
        """The subagents' threads that it delegated to, in order. A fork has those it inherits."""
        return [
            Child(child.name, logged.start.agent, len(child.callers()), logged.start.call_id)
            for logged, child in self._threads.reader(thread).children()
            if child.is_living()
        ]

    def files(self, thread: str, at: int | str | None = None) -> Files:
        """The files of the thread's workspace, now or at a step number or checkpoint id.

        It maps each relative path to its bytes, which are read only when they are asked for.
        """
        return files_at(self._threads.reader(thread), at)

    def changes(self, *, timeout: float) -> Iterator[bool]:
        """Yields True at once and after each commit by any process; False after each `timeout`."""
        seen: object = None
        while True:
            now = self._list.wait(seen, timeout)
            changed, seen = now != seen, now
            yield changed

    def fork(
        self,
        thread: str,
        *,
        at: int | str | None = None,
        to: str | None = None,
        experiment: bool = False,
        effects: EffectChoices | None = None,
    ) -> ThreadState:
        """Start the thread `to` with this one's history up to `at`. Only a pointer is stored.

        No node runs, and the source is unchanged, even while it is running.

        The fork holds an unrepeatable effect that its source has performed since: it pauses, and
        asks. An `experiment` gives a call that the source made its recorded result, and holds
        every other unrepeatable one. `effects` chooses by key instead: "live", "held", "recorded"
        or `{"result": value}`. The key "*" stands for every other unrepeatable effect.
        """
        policy = policy_of(self._threads, thread, effects, experiment=experiment)
        journal = self._threads.fork(thread, at, to, policy)
        return plain_state_of(journal.name, journal.thread, journal.thread.status)

    def answer(self, thread: Paused, answers: Any) -> ThreadState:
        """Record answers, all or none, for the thread's runner, a worker, `resume` or `ensure`.

        With a thread's name, `answers` is `{question id: answer}`. With what names a question (an
        `Interrupt`, a result or state that shows it first, or "THREAD:q12"), it is the answer.
        """
        name, question, seen = self._answers.target_of(thread)
        if question is None and seen is not None:
            raise InvalidResume(f"That shows no open question of thread {name!r}.", thread=name)
        given = answers if question is None else {question: answers}
        return self._answers.store(name, given)

    def send(
        self, thread: str, value: Any, topic: str | None = None, *, key: str | None = None
    ) -> bool:
        """Store a message for `ctx.receive(topic)`, whether the thread runs, waits or has finished.

        It is in the thread's events when this returns. False if it was dropped, because the thread
        has had a message with this `key`.
        """
        return self._mail.send(thread, value, topic, key)

    def cancel(self, thread: str, *, run: str | None = None) -> ThreadState:
        """Stop the thread's run, in any process, or one that waits. `recover` continues it.

        With `run`, only that one is stopped, or taken out of the queue. An ended run is left as it
        is. The state is still `running` if a sync node has yet to notice `ctx.cancelled`.
        """
        self._mail.cancel(thread, run)
        return self.state(thread)

    def set_metadata(self, thread: str, metadata: Metadata) -> ThreadState:
        """Set these keys, and remove those that are None, whether or not the thread is running."""
        self._mail.post(thread, MetadataSet(checked_metadata(metadata)))
        return self.state(thread)

    def runs(self, thread: str) -> list[RunInfo]:
        """What has become of each of the thread's inputs, oldest first, queued ones included."""
        return runs_of(self._threads.reader(thread), self._threads.claims)

    def wait(self, thread: str, *, timeout: float | timedelta | None = None) -> ThreadState:
        """The state, once the thread has ended or waits for a person. Else `WaitTimeout`."""
        journal = self._answers.waiter(thread, timeout).block()
        return plain_state_of(thread, journal.thread, journal.status)

    def delete(self, thread: str) -> None:
        """Delete a thread that is not running, with its children. Its forks stay whole.

        Its bytes leave the log's files, unless those are a PostgreSQL server's. If another
        program's read holds them back it raises `StorageError`, and they go when that read ends.
        """
        Upkeep(self._threads).delete(thread)

    def schedule(
        self,
        name: str,
        graph_name: str,
        *,
        every: float | timedelta | None = None,
        cron: str | None = None,
        timezone: str | tzinfo | None = None,
        input: Mapping[str, Any] | None = None,
        thread: str | None = None,
        until: datetime | None = None,
        catch_up: "CatchUp" = "one",
        priority: int = 0,
        metadata: Mapping[str, Any] | None = None,
    ) -> "Schedule":
        """Have workers submit `input` to that graph `every` so many seconds, or by `cron`.

        `cron` is read in `timezone`, by default UTC. Each tick up to `until` starts a new thread,
        or else a turn of `thread`. Ticks that no worker was there for make "one" run, or with
        `catch_up` "all" or "none".

        It replaces a schedule of that name, which keeps its next tick unless its times change.
        So a program may call it at each start.
        """
        from eventgraph.log.schedules import timetable_of

        plan = timetable_of(
            graph_name, every, cron, timezone, input, thread, until, catch_up, priority, metadata
        )
        return self._schedules.put(name, plan)

    def schedules(self) -> "list[Schedule]":
        """All schedules, by name."""
        return self._schedules.all()

    def pause_schedule(self, name: str) -> "Schedule":
        """No tick fires once this returns. Runs that are submitted go on."""
        return self._schedules.pause(name)

    def resume_schedule(self, name: str) -> "Schedule":
        """Let a paused schedule, or one in a backup, fire from its next tick on."""
        return self._schedules.resume(name)

    def remove_schedule(self, name: str) -> None:
        """Remove a schedule. Its threads stay."""
        self._schedules.remove(name)

    def limit(
        self,
        name: str,
        *,
        concurrency: int | None = None,
        calls_per_minute: int | None = None,
        tokens_per_minute: int | None = None,
        models: str | Iterable[str] = (),
        tools: str | Iterable[str] = (),
        steps: str | Iterable[str] = (),
        nodes: str | Iterable[str] = (),
    ) -> None:
        """Make these models, tools, steps and nodes share a limit, in all processes of the log.

        Each takes names, or patterns such as "*". A step's name is also an effect's key, and a
        node may be named as "graph.node". It replaces a limit of that name.
        """
        counts = {
            "concurrency": concurrency,
            "calls_per_minute": calls_per_minute,
            "tokens_per_minute": tokens_per_minute,
        }
        targets = {"models": models, "tools": tools, "steps": steps, "nodes": nodes}
        self._limits.put(name, rule_of(counts, targets))

    def limits(self) -> list[SharedLimit]:
        """All shared limits by name, each with who runs and who waits under it."""
        return self._limits.all()

    def remove_limit(self, name: str) -> None:
        """Whatever waits for it goes ahead."""
        self._limits.put(name, None)

    @cached_property
    def _schedules(self) -> "Schedules":
        from eventgraph.log.schedules import Schedules  # Other programs do not pay for it.

        return Schedules(Ledgers(self._threads))

    def close(self) -> None:
        self._is_closed = True
        self._limits.close()
        self._threads.store.close()

    @contextmanager
    def _lend_threads(self) -> Iterator[Threads]:
        """What a log has listed stays readable once it is closed."""
        if self._is_closed:
            with closing(_open_store(self._location, readonly=True, durability="full")) as store:
                yield Threads(store)
        else:
            yield self._threads

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Log({self.path!r}{', readonly=True' * self.readonly})"


def check_status(status: Status | str) -> Status:
    if status not in set(Status):
        known = [known.value for known in Status]
        raise InvalidArgument(f"{status!r} is not a status. {suggest(status, known)}")
    return Status(status)


def check_durability(durability: object) -> None:
    if durability not in ("full", "normal"):
        raise InvalidArgument(f"`durability` is 'full' or 'normal', not {durability!r}.")


def _open_store(location: str | Address, readonly: bool, durability: Durability) -> Store:
    if isinstance(location, str):
        return SqliteStore(os.path.expanduser(location), readonly=readonly, durability=durability)  # noqa: PTH111
    try:
        from eventgraph.log.postgres.store import PostgresStore
    except ImportError as error:
        from eventgraph.extras import missing_extra  # Slow to import.

        raise missing_extra("postgres", "A log on PostgreSQL") from error
    return PostgresStore(location, readonly=readonly)


def _having(metadata: Metadata | None, infos: Iterator[ThreadInfo]) -> Iterator[ThreadInfo]:
    """A query compares texts, to which 7 and "7" are the same."""
    wanted = (metadata or {}).items()
    return (info for info in infos if all(info.metadata[key] == value for key, value in wanted))


def _page_key(last: ThreadInfo | None) -> tuple[int, str] | None:
    return (to_microseconds(last.updated), last.thread) if last else None
