"""What the sync and the async engine share."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import copy_context
from datetime import timedelta
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from eventgraph.core.errors import RunCancelled, StorageError
from eventgraph.engine.calls import Calls
from eventgraph.engine.drivers.pool import ThreadPool
from eventgraph.engine.durable.effects import enclosing_run
from eventgraph.engine.options import (
    DEFAULT_MAX_CONCURRENCY,
    Interceptor,
    Options,
    RunOptions,
    check_count,
    resolve,
)
from eventgraph.engine.stepping.attempt import Attempt
from eventgraph.engine.stepping.remote import check_executor
from eventgraph.engine.stepping.run import CANCEL_GRACE_S, Run
from eventgraph.graph.builder import Graph
from eventgraph.graph.program import compile_graph
from eventgraph.graph.signposts import ON_ENGINE, no_attribute
from eventgraph.log.clock import to_seconds
from eventgraph.log.log import Log, check_durability
from eventgraph.log.store import Durability

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from eventgraph.engine.drivers.bridge import Bridge

CLOSE_WAIT_S = 30.0
_CLOSE_POLL_S = 0.01


class BaseEngine:
    def __init__(
        self,
        graph: Graph,
        log: Log | str | os.PathLike[str],
        *,
        durability: Durability = "full",
        ignore_unknown_input: bool = False,
        max_concurrency: int = DEFAULT_MAX_CONCURRENCY,
        executor: "Executor | None" = None,
    ) -> None:
        """Checks the graph, then opens `log`: a path, ":memory:" or a `Log`.

        A `Log` keeps its own durability, and stays open when the engine closes. So does the
        `executor`, which runs the nodes that were added with `remote=True`.
        """
        program = compile_graph(graph)
        check_durability(durability)
        check_count("max_concurrency", max_concurrency, least=1)
        self.graph, self._executor = graph, check_executor(executor)
        self.log = log if isinstance(log, Log) else Log(log, durability=durability)
        self._owns_log = self.log is not log
        self._threads = self.log._threads
        self._calls = Calls(
            graph, program, self._threads, ignore_unknown_input=ignore_unknown_input
        )
        self._max_concurrency = max_concurrency
        self._interceptors: list[Interceptor] = []
        """Entered in every run, after the call's own. The strict runtime attaches itself here."""
        self._pool = ThreadPool()
        self._bridges: list[Bridge] = []
        self._lock = threading.Lock()
        self._runs: set[Run] = set()
        self._is_closing = False
        self._stop_threads = weakref.finalize(self, _stop, self._pool, self._bridges)

    def _options(self, given: RunOptions) -> Options:
        if self.log.readonly:
            raise StorageError(f"The log {self.log.path!r} is open read-only, so nothing can run.")
        if self._is_closing:
            raise StorageError("This engine is closed. Build a new one.")
        if self.log._is_closed:
            raise StorageError(f"The log {self.log.path!r} is closed. Open it again.")
        options = resolve(given, max_concurrency=self._max_concurrency)
        options.interceptors = [*options.interceptors, *self._interceptors]
        options.executor = self._executor
        return options

    @property
    def _bridge(self) -> "Bridge":
        if not self._bridges:
            from eventgraph.engine.drivers.bridge import Bridge  # asyncio is slow to import.

            with self._lock:
                if not self._bridges:
                    self._bridges.append(Bridge(self._pool, self._threads.queue))
        return self._bridges[0]

    def _launch(self, attempt: Attempt) -> None:
        if attempt.function.is_async:
            attempt.run.driver.spawn(attempt, None)
        else:
            self._pool.submit(partial(copy_context().run, attempt.call))

    @contextmanager
    def _active(self, run: Run) -> Iterator[None]:
        self._runs.add(run)
        try:
            if self._is_closing:
                raise StorageError("This engine is closed. Build a new one.")
            yield
        finally:
            self._runs.discard(run)

    def _let_effects_end(self, timeout: float | timedelta) -> Iterator[float]:
        """Cancel each run once it has no effect in flight. Yields how long to sleep meanwhile."""
        deadline = monotonic() + to_seconds("timeout", timeout)
        self._is_closing = True
        runs = self._runs.copy()
        for run in runs:
            run.begin_closing()
        runs.discard(enclosing_run())  # An effect that closes its own engine cannot end first.
        while runs:
            is_late = monotonic() >= deadline
            for run in [run for run in runs if is_late or not run.effects_running]:
                run.cancel()
                runs.discard(run)
            if runs:
                yield _CLOSE_POLL_S

    def _let_runs_end(self) -> Iterator[float]:
        deadline = monotonic() + 1.5 * CANCEL_GRACE_S
        while self._runs and monotonic() < deadline:
            yield _CLOSE_POLL_S

    def _close(self) -> None:
        for run in self._runs.copy():  # Such as one whose sync node holds its caller's OS thread.
            name = run.journal.name
            message = (
                f"Thread {name!r} was cancelled, as its engine closed. `recover` continues it."
            )
            run.cut_off(RunCancelled(message, thread=name))
        self._stop_threads()
        if self._owns_log:
            self.log.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.graph.name!r} on {self.log.path!r}>"

    if not TYPE_CHECKING:  # A type checker would take it to mean that every name exists.

        def __getattr__(self, name: str) -> object:
            raise no_attribute(self, name, ON_ENGINE)


def _stop(pool: ThreadPool, bridges: list["Bridge"]) -> None:
    pool.close()
    for bridge in bridges:
        bridge.close()
