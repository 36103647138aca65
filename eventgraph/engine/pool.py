"""OS threads for sync nodes and for blocking calls.

`ThreadPoolExecutor` does not serve: it has a fixed size, which attempts that timed out would use
up, and it joins its threads at exit, where one that hangs would keep the process alive.
"""

import threading
from collections import deque
from collections.abc import Callable

_IDLE_S = 30.0


class ThreadPool:
    """Every job gets a thread without waiting for another job to end.

    Only one thread is woken at a time, and it wakes the next if jobs remain. So quick jobs are
    drained by a few threads, and slow ones spread out.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs: deque[Callable[[], object]] = deque()
        self._idle: list[threading.Lock] = []
        self._waking = self._closed = False

    def submit(self, job: Callable[[], object]) -> None:
        """`job` must not raise."""
        with self._lock:
            self._jobs.append(job)
            self._wake_one()

    def close(self) -> None:
        """Let the threads end. Those still in a job are not waited for."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().release()

    def _wake_one(self) -> None:
        if self._waking:
            return
        if self._idle:
            self._idle.pop().release()
        else:
            threading.Thread(target=self._work, name="eventgraph-pool", daemon=True).start()
        self._waking = True

    def _work(self) -> None:
        bell = threading.Lock()
        bell.acquire()
        woken = True
        while True:
            with self._lock:
                self._waking &= not woken
                job = self._jobs.popleft() if self._jobs else None
                if self._jobs:
                    self._wake_one()
                elif job is None:
                    if self._closed:
                        return
                    self._idle.append(bell)
            woken = job is None
            if job:
                job()
                del job
            elif not self._sleep(bell):
                return

    def _sleep(self, bell: threading.Lock) -> bool:
        if bell.acquire(timeout=_IDLE_S):
            return True
        with self._lock:
            if bell in self._idle:
                self._idle.remove(bell)
                return False
        return bell.acquire()
