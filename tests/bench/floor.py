"""The floor: the same payloads made durable with bare apsw and msgspec, and no engine.

One transaction for a run's input and one per step; one row per task. There is no index,
no graph, no event, no check and no protection of state.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any
from uuid import uuid4

import apsw
import msgspec
from common import THREAD, Message, Peer, Setup

Row = tuple[str, int, bytes]

INSERT = "INSERT INTO log VALUES (?, ?, ?)"
SELECT = "SELECT body FROM log WHERE thread = ? AND step BETWEEN ? AND ?"
LAST_STEP = 2**62

encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder().decode


class Adapter(Peer):
    imports = ("apsw", "msgspec")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.db = apsw.Connection(str(setup.path))
        for pragma in setup.pragmas:
            self.db.execute(pragma).fetchall()
        self.db.execute("CREATE TABLE IF NOT EXISTS log (thread TEXT, step INTEGER, body BLOB)")
        self.cursor = self.db.cursor()

    def _commit(self, thread: str, step: int, writes: dict[str, Any]) -> None:
        self.cursor.execute(INSERT, (thread, step, encode(writes)))

    def _commit_all(self, rows: list[Row]) -> None:
        with self.db:
            self.cursor.executemany(INSERT, rows)

    def _count(self, thread: str, steps: int) -> int:
        for n in range(steps + 1):
            self._commit(thread, n, {"n": n})
        return n

    def _writes(self, thread: str, first: int, last: int) -> list[Any]:
        return [decode(body) for (body,) in self.cursor.execute(SELECT, (thread, first, last))]

    def _items(self, thread: str, last: int) -> list[Message]:
        return [item for writes in self._writes(thread, 1, last) for item in writes["items"]]

    def loop(self, steps: int) -> Callable[[], int]:
        return lambda: self._count(THREAD, steps)

    def short(self) -> Callable[[str], int]:
        return lambda thread: self._count(thread, 3)

    def fanout(self, width: int) -> Callable[[], tuple[list[int], int]]:
        def run() -> tuple[list[int], int]:
            items = list(range(width))
            self._commit(THREAD, 0, {"n": 0})
            self._commit(THREAD, 1, {"sends": [("work", item) for item in items]})
            self._commit_all([(THREAD, 2, encode({"items": [item]})) for item in items])
            self._commit(THREAD, 3, {"n": sum(items)})
            return items, sum(items)

        return run

    def chat(self, messages: list[Message]) -> Callable[[], list[Message]]:
        def run() -> list[Message]:
            self._commit(THREAD, 0, {"n": 0})
            for n, message in enumerate(messages, 1):
                self._commit(THREAD, n, {"n": n, "items": [message]})
            return messages

        return run

    def concurrent(self, threads: int, steps: int, delay: float) -> Callable[[], list[int]]:
        # Steps that end in the same turn of the event loop share a transaction.
        waiting: dict[asyncio.Future[None], Row] = {}

        def flush() -> None:
            self._commit_all(list(waiting.values()))
            for committed in waiting:
                committed.set_result(None)
            waiting.clear()

        def commit(thread: str, n: int) -> asyncio.Future[None]:
            loop = asyncio.get_running_loop()
            if not waiting:
                loop.call_soon(flush)
            committed = loop.create_future()
            waiting[committed] = (thread, n, encode({"n": n}))
            return committed

        async def count(thread: str) -> int:
            await commit(thread, 0)
            for n in range(1, steps + 1):
                await asyncio.sleep(delay)
                await commit(thread, n)
            return n

        async def run() -> list[int]:
            return await asyncio.gather(*(count(f"t{i}") for i in range(threads)))

        return lambda: asyncio.run(run())

    def latest(self) -> Callable[[], list[Message]]:
        return lambda: self._items(THREAD, LAST_STEP)

    def state_at(self, step: int) -> Callable[[], list[Message]]:
        return lambda: self._items(THREAD, step)

    def fork(self, step: int) -> Callable[[], Callable[[], list[Message]]]:
        branch = uuid4().hex

        def run() -> Callable[[], list[Message]]:
            self._commit(branch, 0, {"parent": (THREAD, step)})
            return lambda: self._items(*self._writes(branch, 0, 0)[0]["parent"])

        return run

    def history(self) -> Callable[[], int]:
        return lambda: len(self._writes(THREAD, 0, LAST_STEP))

    def close(self) -> None:
        self.db.close()
