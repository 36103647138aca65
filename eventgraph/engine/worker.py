"""`Worker`: runs whatever is due in a log.

The log is the queue: each thread's summary says from when the thread is due. A `_Backlog` reads the
summaries, which are only a guess. An `_Assignment` then folds one thread, checks that it really is
due, and continues it. Workers race for a thread by the same check as any two callers.

All of that blocks, so it is done on OS threads for either kind of engine. Only the run itself
differs: an `AsyncEngine`'s is a task of the event loop that awaits the worker.

A thread may kill its process, and the threads beside it with that. So one that has crashed twice
in a row runs alone, and after `max_crashes` it is marked as failed.
"""

import asyncio
import heapq
import logging
import random
import threading
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Collection, Container, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from enum import Enum, auto
from functools import partial
from inspect import isawaitable
from itertools import islice
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, Self, Unpack

from eventgraph.core.codec.wire import REDACTED, REDACTION_NAMESPACE
from eventgraph.core.errors import (
    CorruptLog,
    FolderBusy,
    InvalidArgument,
    InvalidValue,
    StorageError,
    ThreadBusy,
    UnknownThread,
)
from eventgraph.core.events import Extension, Fault, MetadataSet, Released, Reseeded
from eventgraph.core.limits import PRIORITY_MAX, check_count
from eventgraph.core.state import dump_snapshot, is_due
from eventgraph.core.status import Status
from eventgraph.engine.aio import AsyncEngine
from eventgraph.engine.calls import Start
from eventgraph.engine.options import (
    DEFAULT_CONCURRENCY,
    DEFAULT_MAX_CRASHES,
    RunControl,
    RunOptions,
)
from eventgraph.engine.outcomes import fault_of
from eventgraph.engine.pool import NoOsThread, ThreadPool, unwrap
from eventgraph.engine.sync import Engine, check_can_run, check_same_code
from eventgraph.engine.ticker import Ticker
from eventgraph.log.access import journals_of, listing_of, mail_of, read_thread
from eventgraph.log.ctrl_c import WAIT_SLICE_S
from eventgraph.log.journal import Journal
from eventgraph.log.log import Log
from eventgraph.log.reader import ThreadReader
from eventgraph.log.runs import details_of
from eventgraph.log.store import Listing, Query, is_outage
from eventgraph.log.views import ThreadInfo, describe, now_us

SWEEP_S = 1.0
"""A runner's death commits nothing, so this often the running threads' owners are probed."""

_THREADS_KEPT = 150


_FOLDER_WAIT_S = 0.25


class _Backlog:
    """The threads that a worker could take next: by priority, and then longest waiting first.

    The store is read again only when it may have something new.
    """

    def __init__(self, log: Log, graphs: Collection[str]) -> None:
        self._list, self._claims, self._graphs = listing_of(log), journals_of(log).claims, graphs
        self._mail = mail_of(log)
        self._found: deque[Listing] = deque()
        self._passed: dict[str, int] = {}
        self.waiting: dict[str, float] = {}
        """The threads that were put off, each with the time at which to try it again."""
        self._is_stale = self._has_news = False
        self._next_sweep = self._contested_until = 0.0
        self.alarm = 0.0
        """When to call `take` again, even if nothing is committed."""

    def take(self, busy: Container[str]) -> Listing | None:
        if monotonic() >= self.alarm or (self._is_stale and not self._can_go_on(busy)):
            self._read(busy)
        while self._found:
            listing = self._found.popleft()
            if monotonic() >= self._contested_until or not self._has_moved(listing):
                return listing
            self._contested_until = monotonic() + SWEEP_S
            if not self._found and self._is_stale:
                self._read(busy)
        return None

    def _has_moved(self, listing: Listing) -> bool:
        with suppress(CorruptLog):  # Its job meets that too, and passes it over.
            return not self._list.is_unmoved(listing)
        return False

    def note_change(self) -> None:
        self._is_stale = self._has_news = True

    def note_lost_race(self) -> None:
        """Workers that all take the oldest thread get in each other's way, so spread out.

        For a while, too, `take` looks whether a thread has moved, which costs far less than a job.
        """
        if monotonic() >= self._contested_until:
            self._mix()
        self._contested_until = monotonic() + SWEEP_S

    def _mix(self) -> None:
        mixed = random.sample(self._found, len(self._found))
        self._found = deque(sorted(mixed, key=lambda listing: _place(listing)[0]))

    def pass_over(self, listing: Listing) -> None:
        """Leave the thread out until somebody changes it."""
        self._passed[listing.name] = listing.time_us

    def put_off(self, listing: Listing) -> None:
        """Leave the thread out for a moment, since no commit tells when its folder is free."""
        self.waiting[listing.name] = retry_at = monotonic() + _FOLDER_WAIT_S
        self.alarm = min(self.alarm, retry_at)

    def sweep_next(self) -> None:
        self.alarm = self._next_sweep = 0.0

    def _can_go_on(self, busy: Container[str]) -> bool:
        """Whether a thread is left of the last read, and none of a higher priority has come."""
        has_news, self._has_news = self._has_news, False
        if not (self._found and has_news):
            return bool(self._found)
        rank = _place(self._found[0])[0]
        higher = self._listings(now_us() if rank > 0 else 0, rank - 1, probing=False)
        return next(self._takeable(higher, busy, probing=False), None) is None

    def _read(self, busy: Container[str]) -> None:
        began = monotonic()
        if probing := began >= self._next_sweep:
            self._next_sweep = began + SWEEP_S
            self._mail.forward_all()
        self.waiting = {name: until for name, until in self.waiting.items() if until > began}
        self.alarm = min([self._next_sweep, *self.waiting.values()])
        listings = self._listings(now_us() + round(SWEEP_S * 1e6), PRIORITY_MAX, probing=probing)
        self._found = deque(islice(self._takeable(listings, busy, probing=probing), _THREADS_KEPT))
        self._is_stale = len(self._found) == _THREADS_KEPT
        if began < self._contested_until:
            self._mix()

    def _takeable(
        self, listings: Iterator[Listing], busy: Container[str], *, probing: bool
    ) -> Iterator[Listing]:
        """The threads that are due. Those that will be before the next sweep advance the alarm."""
        now, began = now_us(), monotonic()
        for listing in listings:
            name, summary = listing.name, listing.summary
            if listing.caller or name in busy or self._passed.get(name) == listing.time_us:
                continue
            if name in self.waiting:
                continue
            if (early_us := (summary.due_us or 0) - now) > 0:
                self.alarm = min(self.alarm, began + early_us / 1e6)
            elif summary.status != Status.RUNNING or (probing and self._has_crashed(listing)):
                yield listing

    def _has_crashed(self, listing: Listing) -> bool:
        return not self._claims.is_alive(listing.summary.owner or "")

    def _listings(self, due_by_us: int, rank_max: int, *, probing: bool) -> Iterator[Listing]:
        """Those that are due at once, up to that rank, and those whose deadline comes by then.

        Only a sweep reads the running threads, or each commit would cost as much as all of them.
        """
        query = partial(Query, oldest_first=True, not_status=None if probing else "running")
        ranges = (-PRIORITY_MAX, rank_max), (PRIORITY_MAX + 1, due_by_us)
        queries = [
            query(graph=graph, due_from_us=first, due_by_us=last)
            for graph in self._graphs
            for first, last in ranges
            if first <= last
        ]
        return heapq.merge(*map(self._list.listings, queries), key=_place)


def _place(listing: Listing) -> tuple[int, int]:
    """A thread's rank, which is minus its priority, and since when it has been due."""
    due_us = listing.summary.due_us or 0
    return (due_us, listing.summary.time_us) if due_us <= PRIORITY_MAX else (0, due_us)


_CRASHES_BEFORE_ALONE = 2
"""After this many crashes in a row a thread runs alone, so that it takes no other with it."""


class _Untaken(Enum):
    """Why a worker did not run a thread."""

    GONE = auto()
    """Another caller got there first."""
    FOLDER_BUSY = auto()
    """Another run has its workspace."""
    SUSPECT = auto()
    """It has crashed repeatedly, so it has to run alone."""


AnyEngine = Engine | AsyncEngine
ContextFor = Callable[[ThreadInfo], Any]
OptionsFor = Callable[[Any], RunOptions]


class _Assignment:
    """A worker's go at one thread. When it calls `on_end`, it has an `end` or an `error`."""

    def __init__(
        self,
        engine: AnyEngine,
        listing: Listing,
        loop: asyncio.AbstractEventLoop | None,
        on_end: Callable[["_Assignment"], None],
        *,
        alone: bool,
    ) -> None:
        self.listing, self.thread = listing, listing.name
        self.control = RunControl()
        self.end: Released | _Untaken | None = None
        self.error: BaseException | None = None
        self._engine, self._loop, self._on_end, self._alone = engine, loop, on_end, alone
        self._journal: Journal | None = None

    @property
    def runs_alone(self) -> bool:
        """A thread that has crashed twice runs alone until one of its tasks ends."""
        return self._alone and (self._journal is None or self._journal.thread.crashes > 0)

    @property
    def queued(self) -> int:
        """How many inputs the thread has left for later turns."""
        return len(self._journal.thread.queue) if self._journal else 0

    def perform(
        self,
        options: RunOptions,
        max_crashes: int,
        context_for: ContextFor | None,
        options_for: OptionsFor | None,
    ) -> None:
        """Blocks until the run ends or, for an `AsyncEngine`, until the event loop has it."""
        try:
            taken = self._take(options, max_crashes, context_for, options_for)
            if isinstance(taken, Start):
                self._drive(taken)
            else:
                self.end = taken
                self._on_end(self)
        except BaseException as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        if isinstance(error, FolderBusy):
            self.end = _Untaken.FOLDER_BUSY
        elif isinstance(error, ThreadBusy | UnknownThread):
            self.end = _Untaken.GONE
        else:
            self.error = error
        self._on_end(self)

    def _drive(self, start: Start) -> None:
        if isinstance(self._engine, AsyncEngine):
            assert self._loop is not None
            self._loop.call_soon_threadsafe(self._spawn, self._engine, start)
            return
        try:
            self._engine._drive(start)
        except BaseException as error:
            self._ran(start, error)
        else:
            self._ran(start, None)

    def _spawn(self, engine: AsyncEngine, start: Start) -> None:
        async def drive() -> BaseException | None:
            try:
                await engine._drive(start)
            except BaseException as error:  # The loop would take some for its own.
                return error
            return None

        def ended(task: "asyncio.Task[BaseException | None]") -> None:
            self._ran(start, asyncio.CancelledError() if task.cancelled() else task.result())

        self._task = asyncio.create_task(drive())  # The loop holds a task only weakly.
        self._task.add_done_callback(ended)

    def _ran(self, start: Start, error: BaseException | None) -> None:
        """What a run raised is the worker's affair only if its end is not logged."""
        journal = start.journal
        if start.workspace and not journal.owner:  # The run never began.
            start.workspace.close()
        if error and (journal.broken or journal.thread.owner or not journal.owner):
            self.fail(error)
        else:
            self.end = journal.thread.released
            if not error:
                self._engine._calls.keep(journal, start.reader)
            self._on_end(self)

    def _take(
        self,
        given: RunOptions,
        max_crashes: int,
        context_for: ContextFor | None,
        options_for: OptionsFor | None,
    ) -> Start | Released | _Untaken:
        engine = self._engine
        reader = read_thread(engine.log, self.thread)
        if reader.row.copied or reader.row.reached > self.listing.summary.position:
            return _Untaken.GONE
        self._journal = journal = journals_of(engine.log).reopen(reader)
        # Its name may have gone to another graph's thread since it was listed.
        is_ours = journal.thread.top.topology.name == engine.graph.name
        if not (is_ours and is_due(journal.thread, now_us())):
            listing_of(engine.log).repair_summary(self.thread)  # Or it is offered for ever.
            return _Untaken.GONE
        check_same_code(engine, journal, given.get("renames"))
        _check_not_redacted(reader, journal)
        crashes = journal.thread.crashes + 1 if journal.status is Status.CRASHED else 0
        if crashes >= max_crashes:
            return _mark_failed(journal, crashes)
        if crashes >= _CRASHES_BEFORE_ALONE and not self._alone:
            return _Untaken.SUSPECT
        if options_for:
            given = given | options_for(details_of(reader, journal.thread.current_run))
        options = given | {"control": self.control, "park": True}
        if context_for:
            info = describe(self.listing, self.listing.summary, journal.status)
            try:
                options["context"] = self._awaited(context_for(info))
            except Exception as error:
                error.add_note("The worker's `context_for` raised it.")
                return _log_failure(journal, None, fault_of(error))
        return engine._calls.take(journal, engine._options(options))

    def _awaited(self, value: Any) -> Any:
        """An awaitable's result, from the loop on which the engine runs its async nodes."""

        async def result(awaitable: Awaitable[Any]) -> Any:
            return await awaitable

        if not isawaitable(value):
            return value
        loop = self._loop if isinstance(self._engine, AsyncEngine) else None
        loop = loop or self._engine._bridge.background()
        return asyncio.run_coroutine_threadsafe(result(value), loop).result()


def _check_not_redacted(reader: ThreadReader, journal: Journal) -> None:
    """Whether to go on with "[REDACTED]" in place of a value is for a person to decide."""
    back = (next(reader.entries(at)).event for at in reversed(range(journal.thread.position)))
    for event in islice((e for e in back if not isinstance(e, Reseeded | MetadataSet)), 1):
        is_last = isinstance(event, Extension) and event.namespace == REDACTION_NAMESPACE
        if is_last and REDACTED.encode() in dump_snapshot(journal.thread):
            raise InvalidValue(
                f"Thread {journal.name!r} was redacted, and its nodes would be given {REDACTED} as "
                "a value. Update its state, or continue it with `resume` or `recover`.",
                thread=journal.name,
            )


def _mark_failed(journal: Journal, crashes: int) -> Released:
    unfinished = (node for (node, _), task in journal.thread.top.in_order() if not task.result)
    message = (
        f"Gave up after {crashes} crashes in a row with no progress. It probably kills its "
        "process, as running out of memory does."
    )
    return _log_failure(journal, next(unfinished, None), Fault("Crash", message))


def _log_failure(journal: Journal, node: str | None, fault: Fault) -> Released:
    journal.record(end := Released(Status.FAILED, node, fault))
    journal.flush()
    return end


_NEWS_S = 0.02
"""The least time between two looks at a log that others keep writing."""
_BACKOFF_S_MIN, _BACKOFF_S_MAX = 0.1, 5.0

logger = logging.getLogger("eventgraph.worker")


class Worker:
    """Runs the threads of these engines' graphs that are submitted, crashed, answered or awake.

    It also fires their schedules.

    It runs up to `concurrency` at once, each with `options`, and marks one as failed after
    `max_crashes` in a row. Any number of workers may share a log. What it does goes to the
    logger "eventgraph.worker".

    `context_for` builds the `context` of each run from its thread's `ThreadInfo`. It may be async.
    If it raises, the thread has failed. `after_run` gets each thread and status that a run ends
    with, on an OS thread of the worker's. `options_for` gives a run further options, from the
    `details` that it was submitted with.

    `with worker:` and `async with worker:` work in the background until the block ends.
    """

    def __init__(
        self,
        *engines: AnyEngine,
        concurrency: int = DEFAULT_CONCURRENCY,
        max_crashes: int = DEFAULT_MAX_CRASHES,
        context_for: ContextFor | None = None,
        after_run: Callable[[str, Status], object] | None = None,
        options_for: OptionsFor | None = None,
        **options: Unpack[RunOptions],
    ) -> None:
        check_count("concurrency", concurrency, least=1)
        check_count("max_crashes", max_crashes, least=_CRASHES_BEFORE_ALONE + 1)
        for name in options.keys() & {"control", "park"}:
            raise InvalidArgument(f"A worker sets `{name}` itself. To end its runs, call `stop`.")
        for name in ("workspace", "metadata"):
            if options.get(name) is not None:
                raise InvalidArgument(f"Each thread has its own `{name}`. Give it to `submit`.")
        if context_for is not None and not callable(context_for):
            raise InvalidArgument(f"`context_for` is a function of a thread, not {context_for!r}.")
        if context_for and options.get("context") is not None:
            raise InvalidArgument("Give a worker `context` or `context_for`, not both.")
        self._engines, self._context_for = _by_graph(engines), context_for
        self._after_run, self._options_for = after_run, options_for
        self._loop: asyncio.AbstractEventLoop | None = None
        self._concurrency, self._max_crashes, self._options = concurrency, max_crashes, options
        self._check_engines()
        self._list = listing_of(engines[0].log)
        self._backlog = _Backlog(engines[0].log, self._engines)
        self._ticker = Ticker(engines[0].log, self._engines)
        self._jobs: dict[str, _Assignment] = {}
        self._suspects: dict[str, Listing] = {}
        self._news: SimpleQueue[_Assignment | None] = SimpleQueue()
        """A job that has ended, or None for any other reason to look again."""
        self._backoff_s = self._retry_at = 0.0
        self._refusal: NoOsThread | None = None
        """Why a job has just failed to start. It ends a drain that has nothing else running."""
        self._is_stopping = False
        self._running = threading.Lock()

    def run(self, *, drain: bool = False) -> None:
        """Work until `stop` or, with `drain`, until nothing is due or running here."""
        if not any(isinstance(engine, AsyncEngine) for engine in self._engines.values()):
            self._work(None, drain)
        elif asyncio._get_running_loop() is None:
            asyncio.run(self.arun(drain=drain))
        else:
            raise InvalidArgument(
                "`run` would block this event loop. Use `await worker.arun()`, or `async with`."
            )

    async def arun(self, *, drain: bool = False) -> None:
        """`run`, awaited. An `AsyncEngine` runs on this event loop. Cancelling it calls `stop`."""
        with closing(ThreadPool()) as pool:
            work = pool.start(partial(self._work, asyncio.get_running_loop(), drain))
            try:
                unwrap(await asyncio.shield(work))
            except asyncio.CancelledError:
                self.stop()
                await work
                raise

    def __enter__(self) -> Self:
        self._check_engines()
        executor = ThreadPoolExecutor(1, "eventgraph-worker")
        self._in_background = executor.submit(self.run)
        self._in_background.add_done_callback(_report_death)
        executor.shutdown(wait=False)
        return self

    def __exit__(self, *_error: object) -> None:
        self.stop()
        self._in_background.result()

    async def __aenter__(self) -> Self:
        self._check_engines()
        self._task = asyncio.create_task(self.arun())
        self._task.add_done_callback(_report_death)
        return self

    async def __aexit__(self, *_error: object) -> None:
        self.stop()
        await self._task

    def _work(self, loop: asyncio.AbstractEventLoop | None, drain: bool) -> None:
        if not self._running.acquire(blocking=False):
            raise InvalidArgument("This worker is running already. Raise its `concurrency`.")
        self._loop = loop
        pool, ended = ThreadPool(), threading.Event()
        try:
            self._list.restore_summaries()
            self._ticker.begin(drain=drain)
            pool.submit(partial(self._watch, ended), lambda _: None)  # Sweeps find the work too.
            while not self._is_stopping:
                self._check_engines()
                if drain and not self._jobs:
                    self._backlog.sweep_next()
                alarm = self._fill(pool)
                is_retrying = self._backoff_s or alarm == self._retry_at or self._backlog.waiting
                if drain and not (self._jobs or is_retrying or self._ticker.is_behind):
                    break
                self._take_news(alarm)
                refusal, self._refusal = self._refusal, None
                if drain and refusal and not self._jobs:
                    raise refusal
        finally:
            ended.set()
            self._wind_down()
            pool.close()
            self._running.release()

    def stop(self) -> None:
        """Have `run` return, once each thread is at a safe point, where any worker continues it.

        It is permanent, and callable from any OS thread or a signal handler.
        """
        self._is_stopping = True
        self._news.put(None)

    def _check_engines(self) -> None:
        """Raise what every run would. A closed engine or log is no outage to wait out."""
        for engine in self._engines.values():
            check_can_run(engine, self._options)

    def _watch(self, ended: threading.Event) -> None:
        seen: object = None
        while not ended.wait(_NEWS_S):
            try:
                version = self._list.wait(seen, SWEEP_S)
            except StorageError:
                ended.wait(SWEEP_S)  # The next sweep meets it too, and says so.
            else:
                if version != seen:
                    seen = version
                    self._news.put(None)

    def _fill(self, pool: ThreadPool) -> float:
        """Fire schedules, and start jobs while there is room. Gives when to try again."""
        if monotonic() < self._retry_at:
            return self._retry_at
        try:
            next_tick = self._ticker.fire()
            while self._has_room():
                if self._suspects:
                    self._start(pool, self._suspects.pop(next(iter(self._suspects))), alone=True)
                elif listing := self._backlog.take(self._jobs):
                    self._start(pool, listing, alone=False)
                else:
                    if not self._jobs:
                        self._note_recovery()
                    return min(self._backlog.alarm, next_tick)
        except CorruptLog:
            raise
        except StorageError as error:
            self._note_outage(error)
            return self._retry_at
        return min(monotonic() + SWEEP_S, next_tick)

    def _has_room(self) -> bool:
        jobs = self._jobs.values()
        if self._suspects or any(job.runs_alone for job in jobs):
            return not jobs
        return len(jobs) < self._concurrency

    def _start(self, pool: ThreadPool, listing: Listing, *, alone: bool) -> None:
        engine = self._engines[listing.summary.graph]
        job = _Assignment(engine, listing, self._loop, self._news.put, alone=alone)
        settings = self._options, self._max_crashes, self._context_for, self._options_for
        pool.submit(partial(job.perform, *settings), job.fail)
        self._jobs[job.thread] = job

    def _take_news(self, alarm: float) -> None:
        """Wait for news, until `alarm` at most, and take in all that there is."""
        with suppress(Empty):
            news = self._news.get(timeout=min(max(alarm - monotonic(), 0), WAIT_SLICE_S))
            self._backlog.note_change()
            while True:
                if news and self._jobs.pop(news.thread, None):
                    self._note_end(news)
                news = self._news.get_nowait()

    def _note_end(self, job: _Assignment) -> None:
        end, error = job.end, job.error
        if isinstance(end, Released):
            self._note_recovery()
            _report(job.thread, end, job.queued)
            try:
                if self._after_run:
                    self._after_run(job.thread, end.status)
            except Exception:
                logger.exception("Thread %r: `after_run` raised.", job.thread)
        elif end is _Untaken.GONE:
            self._backlog.note_lost_race()
        elif end is _Untaken.FOLDER_BUSY:
            self._backlog.put_off(job.listing)
        elif end is _Untaken.SUSPECT:
            _log(logging.WARNING, job.thread, Status.CRASHED, "crashed again, so it will run alone")
            self._suspects[job.thread] = job.listing
            self._request_safe_points()
        elif isinstance(error, NoOsThread):
            self._refusal, self._retry_at = error, monotonic() + SWEEP_S
            self._backlog.sweep_next()
            _log(logging.WARNING, job.thread, None, f"has to wait: {error}")
        elif is_outage(error):
            self._note_outage(error)
        else:
            self._backlog.pass_over(job.listing)
            _log(logging.ERROR, job.thread, None, f"passed over: {type(error).__name__}: {error}")

    def _note_outage(self, error: StorageError) -> None:
        if monotonic() < self._retry_at:
            return
        if not self._backoff_s:
            logger.warning("The log is unavailable. Trying until it is back. %s", error)
        self._backoff_s = min(max(2 * self._backoff_s, _BACKOFF_S_MIN), _BACKOFF_S_MAX)
        self._retry_at = monotonic() + self._backoff_s
        self._backlog.sweep_next()

    def _note_recovery(self) -> None:
        if self._backoff_s:
            logger.warning("The log is back.")
            self._backoff_s = 0.0

    def _request_safe_points(self) -> None:
        for job in self._jobs.values():
            job.control.request_safe_point()

    def _wind_down(self) -> None:
        self._request_safe_points()
        if self._jobs:
            logger.warning("Stopping, once each running thread is at a safe point.")
        while self._jobs:
            self._take_news(monotonic() + SWEEP_S)

    def __repr__(self) -> str:
        return f"<Worker of {', '.join(map(repr, self._engines))}>"


def _by_graph(engines: tuple[AnyEngine, ...]) -> dict[str, AnyEngine]:
    if not engines or not all(isinstance(engine, AnyEngine) for engine in engines):
        raise InvalidArgument(
            "A worker takes an `Engine` or an `AsyncEngine` for each graph, as in "
            "Worker(Engine(graph, log))."
        )
    if any(engine.log is not engines[0].log for engine in engines):
        raise InvalidArgument("A worker's engines share one log. Give them all the same `Log`.")
    name, count = Counter(engine.graph.name for engine in engines).most_common(1)[0]
    if count > 1:
        raise InvalidArgument(
            f"{count} of the graphs are named {name!r}, and a worker finds a thread's graph by "
            "its name. Give each its own, with Graph(..., name=...) or @workflow(name=...)."
        )
    return {engine.graph.name: engine for engine in engines}


def _report_death(work: "Future[None] | asyncio.Task[None]") -> None:
    """Nobody waits for a worker in the background until its block ends."""
    if not work.cancelled() and (error := work.exception()):
        logger.error("The worker has stopped: %s", error, exc_info=error)


def _report(thread: str, end: Released, queued: int) -> None:
    if fault := end.error:
        where = f" in {end.node!r}" if end.node else ""
        _log(logging.ERROR, thread, end.status, f"failed{where}: {fault.type}: {fault.message}")
    else:
        _log(logging.INFO, thread, end.status, end.status.value)
    if queued and end.status in (Status.FAILED, Status.CANCELLED):
        text = f"its queued inputs ({queued}) wait until it is recovered or abandoned"
        _log(logging.WARNING, thread, end.status, text)


def _log(level: int, thread: str, status: Status | None, text: str) -> None:
    facts = {"eventgraph_thread": thread, "eventgraph_status": status}
    logger.log(level, "Thread %r: %s", thread, text, extra=facts)
