"""Apache Burr with its SQLite persisters and no tracker."""

import asyncio
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from itertools import count, takewhile
from typing import Any
from uuid import uuid4

import aiosqlite
from burr.core import ApplicationBuilder, Condition, GraphBuilder, State, action, default
from burr.core.parallelism import MapStates
from burr.core.persistence import SQLitePersister
from burr.integrations.persisters.b_aiosqlite import AsyncSQLitePersister
from common import THREAD, Message, Peer, Setup


@action(reads=["n"], writes=["n"])
def increment(state: State[Any]) -> State[Any]:
    return state.update(n=state["n"] + 1)


@action(reads=[], writes=[])
def stop(state: State[Any]) -> State[Any]:
    return state


@action(reads=["items"], writes=["n"])
def join(state: State[Any]) -> State[Any]:
    return state.update(n=sum(state["items"]))


class SharedPersister(SQLitePersister):
    """Lets sub-applications share one connection, and so its pragmas."""

    def copy(self) -> "SharedPersister":
        return self


class Fan(MapStates):
    """One persisted sub-application per item."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def action(self, state: State[Any], inputs: dict[str, Any]) -> Any:
        return increment

    def states(self, state: State[Any], context: Any, inputs: Any) -> Generator[State[Any]]:
        return (state.update(n=i - 1) for i in range(self.width))

    def reduce(self, state: State[Any], results: Any) -> State[Any]:
        return state.update(items=[result["n"] for result in results])

    @property
    def reads(self) -> list[str]:
        return ["n"]

    @property
    def writes(self) -> list[str]:
        return ["items"]


def looping(step: Any, steps: int) -> Any:
    more = Condition.lmda(lambda state: state["n"] < steps, ["n"])
    builder = GraphBuilder().with_actions(step=step, stop=stop)
    return builder.with_transitions(("step", "step", more), ("step", "stop", default)).build()


def application(graph: Any, entry: str, persister: Any, thread: str = THREAD) -> Any:
    builder: Any = ApplicationBuilder().with_graph(graph).with_identifiers(app_id=thread)
    return builder.with_state(n=0).with_entrypoint(entry).with_state_persister(persister)


class Adapter(Peer):
    imports = ("burr.core", "burr.core.persistence")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.persister: Any = SharedPersister(str(setup.path), connection=setup.connect())
        self.persister.initialize()

    def loop(self, steps: int) -> Callable[[], int]:
        app = application(looping(increment, steps), "step", self.persister).build()
        return lambda: app.run(halt_before=["stop"])[2]["n"]

    def short(self) -> Callable[[str], int]:
        builder = GraphBuilder().with_actions(a=increment, b=increment, c=increment)
        graph = builder.with_transitions(("a", "b"), ("b", "c")).build()

        def run(thread: str) -> Any:
            app = application(graph, "a", self.persister, thread).build()
            return app.run(halt_after=["c"])[2]["n"]

        return run

    def fanout(self, width: int) -> Callable[[], tuple[list[int], int]]:
        graph = GraphBuilder().with_actions(fan=Fan(width), join=join)
        builder = application(
            graph.with_transitions(("fan", "join")).build(), "fan", self.persister
        )
        app = builder.with_parallel_executor(lambda: ThreadPoolExecutor(1)).build()

        def run() -> tuple[list[int], int]:
            state = app.run(halt_after=["join"])[2]
            return state["items"], state["n"]

        return run

    def chat(self, messages: list[Message]) -> Callable[[], list[Message]]:
        @action(reads=["n", "items"], writes=["n", "items"])
        def speak(state: State[Any]) -> State[Any]:
            # State.append would deep-copy the whole list first.
            n = state["n"]
            return state.update(n=n + 1, items=[*state["items"], messages[n]])

        builder = application(looping(speak, len(messages)), "step", self.persister)
        app = builder.with_state(items=[]).build()
        return lambda: app.run(halt_before=["stop"])[2]["items"]

    def concurrent(self, threads: int, steps: int, delay: float) -> Callable[[], list[int]]:
        @action(reads=["n"], writes=["n"])
        async def nap(state: State[Any]) -> State[Any]:
            await asyncio.sleep(delay)
            return state.update(n=state["n"] + 1)

        graph = looping(nap, steps)

        async def one(persister: Any, thread: str) -> Any:
            app = await application(graph, "step", persister, thread).abuild()
            return (await app.arun(halt_before=["stop"]))[2]["n"]

        async def run() -> list[int]:
            async with aiosqlite.connect(self.setup.path) as connection:
                for pragma in self.setup.pragmas:
                    await connection.execute(pragma)
                persister = AsyncSQLitePersister(connection)
                await persister.initialize()
                return await asyncio.gather(*(one(persister, f"t{i}") for i in range(threads)))

        return lambda: asyncio.run(run())

    def latest(self) -> Callable[[], list[Message]]:
        return lambda: self.persister.load(None, THREAD)["state"]["items"]

    def state_at(self, step: int) -> Callable[[], list[Message]]:
        return lambda: self.persister.load(None, THREAD, step - 1)["state"]["items"]

    def fork(self, step: int) -> Callable[[], Callable[[], list[Message]]]:
        graph, branch = looping(increment, 0), uuid4().hex

        def run() -> Callable[[], list[Message]]:
            builder: Any = ApplicationBuilder().with_graph(graph).with_identifiers(app_id=branch)
            builder = builder.initialize_from(
                self.persister,
                resume_at_next_action=True,
                default_state={},
                default_entrypoint="step",
                fork_from_app_id=THREAD,
                fork_from_sequence_id=step - 1,
            )
            # A fork is first stored by its next action, here one that changes nothing.
            builder.with_state_persister(self.persister).build().step()
            return lambda: self.persister.load(None, branch)["state"]["items"]

        return run

    def history(self) -> Callable[[], int]:
        # The persister has no listing call, so each sequence number is loaded in turn.
        states = (self.persister.load(None, THREAD, index) for index in count())
        return lambda: sum(1 for _ in takewhile(bool, states))

    def close(self) -> None:
        self.persister.cleanup()
