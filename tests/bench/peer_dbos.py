"""DBOS Transact with a SQLite system database: a node is a step, a thread a workflow."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

import sqlalchemy
from common import THREAD, Message, Peer, Setup
from dbos import DBOS, DBOSClient, SetWorkflowID


def outputs(client: DBOSClient, workflow: str, limit: int | None = None) -> list[Any]:
    return [step["output"] for step in client.list_workflow_steps(workflow, limit=limit)]


def invoke(workflow: Callable[[], Any], thread: str = THREAD) -> Any:
    with SetWorkflowID(thread):
        return workflow()


class Adapter(Peer):
    imports = ("dbos",)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.url = f"sqlite:///{setup.path}"

        # Listening on the Engine class keeps the engine that DBOS configures for itself.
        @sqlalchemy.event.listens_for(sqlalchemy.Engine, "connect")
        def configure(connection: Any, _record: object) -> None:
            for pragma in setup.pragmas:
                connection.execute(pragma)

        self.client: DBOSClient | None = None

    def _launch(self) -> None:
        DBOS(
            config={
                "name": "bench",
                "system_database_url": self.url,
                "application_version": "1",
                "enable_otlp": False,
                "log_level": "ERROR",
            }
        )
        DBOS.launch()

    def _reader(self) -> DBOSClient:
        # A client reads and forks without starting an executor, so a fork stays paused.
        self.client = DBOSClient(system_database_url=self.url)
        return self.client

    def _counting(self, steps: int) -> Callable[[], int]:
        @DBOS.step()
        def increment(n: int) -> int:
            return n + 1

        @DBOS.workflow()
        def count() -> int:
            n = 0
            while n < steps:
                n = increment(n)
            return n

        self._launch()
        return count

    def loop(self, steps: int) -> Callable[[], int]:
        workflow = self._counting(steps)
        return lambda: invoke(workflow)

    def short(self) -> Callable[[str], int]:
        workflow = self._counting(3)
        return lambda thread: invoke(workflow, thread)

    def fanout(self, width: int) -> Callable[[], tuple[list[int], int]]:
        @DBOS.step()
        async def work(item: int) -> int:
            return item

        @DBOS.step()
        async def join(items: list[int]) -> int:
            return sum(items)

        @DBOS.workflow()
        async def fan() -> tuple[list[int], int]:
            items = await asyncio.gather(*(work(i) for i in range(width)))
            return items, await join(items)

        self._launch()
        return lambda: asyncio.run(fan())

    def chat(self, messages: list[Message]) -> Callable[[], list[Message]]:
        @DBOS.step()
        def speak(n: int) -> Message:
            return messages[n]

        @DBOS.workflow()
        def converse() -> list[Message]:
            return [speak(n) for n in range(len(messages))]

        self._launch()
        return lambda: invoke(converse)

    def concurrent(self, threads: int, steps: int, delay: float) -> Callable[[], list[int]]:
        @DBOS.step()
        async def nap(n: int) -> int:
            await asyncio.sleep(delay)
            return n + 1

        @DBOS.workflow()
        async def count() -> int:
            n = 0
            while n < steps:
                n = await nap(n)
            return n

        async def run() -> list[int]:
            return await asyncio.gather(*(count() for _ in range(threads)))

        self._launch()
        return lambda: asyncio.run(run())

    def latest(self) -> Callable[[], list[Message]]:
        client = self._reader()
        return lambda: client.retrieve_workflow(THREAD).get_result()

    def state_at(self, step: int) -> Callable[[], list[Message]]:
        client = self._reader()
        return lambda: outputs(client, THREAD, step)

    def fork(self, step: int) -> Callable[[], Callable[[], list[Message]]]:
        client = self._reader()

        def run() -> Callable[[], list[Message]]:
            branch = client.fork_workflow(THREAD, step + 1).get_workflow_id()
            return lambda: outputs(client, branch)

        return run

    def history(self) -> Callable[[], int]:
        client = self._reader()
        return lambda: len(outputs(client, THREAD))

    def close(self) -> None:
        if self.client is not None:
            self.client.destroy()
        DBOS.destroy()
