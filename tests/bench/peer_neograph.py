"""NeoGraph with SqliteCheckpointStore, which fixes its own pragmas (WAL, FULL)."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any
from uuid import uuid4

import neograph_engine as ng
from common import THREAD, Message, Peer, Setup

Body = Callable[[Any], list[Any]]
UNLIMITED = 1_000_000


class FunctionNode(ng.GraphNode):  # type: ignore[misc]
    def __init__(self, name: str, body: Body) -> None:
        super().__init__()
        self.name, self.body = name, body

    def get_name(self) -> str:
        return self.name

    def run(self, node_input: Any) -> list[Any]:
        return self.body(node_input.state)


def increment(state: Any) -> list[Any]:
    return [ng.ChannelWrite("n", state.get("n") + 1)]


def value(state: Any, channel: str) -> Any:
    return state["channels"][channel]["value"]


def invoke(engine: Any, thread: str = THREAD) -> Any:
    return engine.run(ng.RunConfig(thread_id=thread, input={"n": 0}, max_steps=UNLIMITED)).output


def path(*names: str) -> list[dict[str, Any]]:
    return [{"from": source, "to": target} for source, target in pairwise(names)]


class Adapter(Peer):
    imports = ("neograph_engine",)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.store = ng.SqliteCheckpointStore(str(setup.path))

    def _compile(self, nodes: dict[str, Body], edges: list[Any], *, items: bool = False) -> Any:
        ng.NodeFactory.register_type("function", lambda name, *_: FunctionNode(name, nodes[name]))
        channels = {"n": {"reducer": "overwrite"}}
        if items:
            channels["items"] = {"reducer": "append"}
        definition = {
            "schema_version": ng.TOPOLOGY_SCHEMA_VERSION,
            "name": "bench",
            "channels": channels,
            "nodes": {name: {"type": "function"} for name in nodes},
            "edges": edges,
        }
        return ng.GraphEngine.compile(
            definition, ng.NodeContext(), self.store, stderr_notices=False
        )

    def _looping(self, body: Body, steps: int, *, items: bool = False) -> Any:
        ng.ConditionRegistry.register_condition(
            "more", lambda state: "yes" if state.get("n") < steps else "no"
        )
        again = {"from": "step", "condition": "more", "routes": {"yes": "step", "no": ng.END_NODE}}
        return self._compile({"step": body}, [*path(ng.START_NODE, "step"), again], items=items)

    def loop(self, steps: int) -> Callable[[], int]:
        engine = self._looping(increment, steps)
        return lambda: value(invoke(engine), "n")

    def short(self) -> Callable[[str], int]:
        edges = path(ng.START_NODE, "a", "b", "c", ng.END_NODE)
        engine = self._compile(dict.fromkeys("abc", increment), edges)
        return lambda thread: value(invoke(engine, thread), "n")

    def fanout(self, width: int) -> Callable[[], tuple[list[int], int]]:
        nodes: dict[str, Body] = {
            "fan": lambda _: [ng.Send("work", {"n": i}) for i in range(width)],
            "work": lambda state: [ng.ChannelWrite("items", [state.get("n")])],
            "join": lambda state: [ng.ChannelWrite("n", sum(state.get("items")))],
        }
        edges = path(ng.START_NODE, "fan") + path("work", "join", ng.END_NODE)
        engine = self._compile(nodes, edges, items=True)

        def run() -> tuple[list[int], int]:
            state = invoke(engine)
            return value(state, "items"), value(state, "n")

        return run

    def _chat_engine(self, messages: list[Message]) -> Any:
        def speak(state: Any) -> list[Any]:
            n = state.get("n")
            return [ng.ChannelWrite("n", n + 1), ng.ChannelWrite("items", [messages[n]])]

        return self._looping(speak, len(messages), items=True)

    def chat(self, messages: list[Message]) -> Callable[[], list[Message]]:
        engine = self._chat_engine(messages)
        return lambda: value(invoke(engine), "items")

    def concurrent(self, threads: int, steps: int, delay: float) -> Callable[[], list[int]]:
        # Python nodes cannot be coroutines here, so each run gets an OS thread.
        def nap(state: Any) -> list[Any]:
            time.sleep(delay)
            return increment(state)

        engine = self._looping(nap, steps)

        def run() -> list[int]:
            with ThreadPoolExecutor(threads) as pool:
                return list(pool.map(lambda i: value(invoke(engine, f"t{i}"), "n"), range(threads)))

        return run

    def _checkpoint_at(self, step: int) -> Any:
        sql = "SELECT checkpoint_id FROM neograph_checkpoints WHERE thread_id = ? AND step = ?"
        return self.setup.scalar(sql, THREAD, step - 1)

    def latest(self) -> Callable[[], list[Message]]:
        engine = self._chat_engine([])
        return lambda: value(engine.get_state(THREAD), "items")

    def state_at(self, step: int) -> Callable[[], list[Message]]:
        checkpoint = self._checkpoint_at(step)
        return lambda: value(self.store.load_by_id(checkpoint).channel_values, "items")

    def fork(self, step: int) -> Callable[[], Callable[[], list[Message]]]:
        engine, checkpoint, branch = self._chat_engine([]), self._checkpoint_at(step), uuid4().hex

        def run() -> Callable[[], list[Message]]:
            engine.fork(THREAD, branch, checkpoint)
            return lambda: value(engine.get_state(branch), "items")

        return run

    def history(self) -> Callable[[], int]:
        engine = self._chat_engine([])
        return lambda: len(engine.get_state_history(THREAD, UNLIMITED))

    def close(self) -> None:
        del self.store  # The store has no close method; it closes with its last reference.
