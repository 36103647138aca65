"""eventgraph, through its public API and with every check on."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any, TypedDict

from common import TEXT, THREAD, Message, Peer, Setup, Turns

from eventgraph import END, START, AsyncEngine, Command, Engine, Graph, Log, Send, append

UNLIMITED = 1_000_000


class Counter(TypedDict):
    n: int


class Numbers(Counter):
    item: int
    items: Annotated[list[int], append]


class Chat(Counter):
    items: Annotated[list[Message], append]


def increment(state: Counter) -> dict[str, int]:
    return {"n": state["n"] + 1}


def looping(schema: type, node: Callable[..., Any], steps: int) -> Graph:
    graph = Graph(schema, max_steps=UNLIMITED)
    graph.add_node("step", node)
    graph.add_edge(START, "step")
    graph.add_conditional_edges("step", lambda state: "step" if state["n"] < steps else END)
    return graph


class Adapter(Peer):
    imports = ("eventgraph:Engine", "eventgraph:Graph")
    chat_schema: type = Chat

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.log = Log(setup.path, durability=setup.sync)

    def loop(self, steps: int) -> Callable[[], int]:
        engine = Engine(looping(Counter, increment, steps), self.log)
        return lambda: engine.run({"n": 0}, thread=THREAD).values["n"]

    def short(self) -> Callable[[str], int]:
        graph = Graph(Counter)
        for before, name in zip([START, "a", "b"], "abc", strict=True):
            graph.add_node(name, increment)
            graph.add_edge(before, name)
        engine = Engine(graph, self.log)
        return lambda thread: engine.run({"n": 0}, thread=thread).values["n"]

    def fanout(self, width: int) -> Callable[[], tuple[list[int], int]]:
        graph = Graph(Numbers)
        graph.add_node(
            "fan", lambda state: Command(sends=[Send("work", {"item": i}) for i in range(width)])
        )
        graph.add_node("work", lambda state: {"items": [state["item"]]})
        graph.add_node("join", lambda state: {"n": sum(state["items"])})
        graph.add_edge(START, "fan")
        graph.add_edge("work", "join")
        engine = Engine(graph, self.log)

        def run() -> tuple[list[int], int]:
            values = engine.run({"n": 0}, thread=THREAD).values
            return values["items"], values["n"]

        return run

    def _chat_engine(self, messages: list[Message]) -> Engine:
        def speak(state: Chat) -> dict[str, Any]:
            return {"n": state["n"] + 1, "items": [messages[state["n"]]]}

        return Engine(looping(self.chat_schema, speak, len(messages)), self.log)

    def chat(self, messages: list[Message]) -> Callable[[], list[Message]]:
        engine = self._chat_engine(messages)
        return lambda: engine.run({"n": 0}, thread=THREAD).values["items"]

    def concurrent(self, threads: int, steps: int, delay: float) -> Callable[[], list[int]]:
        async def nap(state: Counter) -> dict[str, int]:
            await asyncio.sleep(delay)
            return increment(state)

        engine = AsyncEngine(looping(Counter, nap, steps), self.log)

        async def run() -> list[int]:
            runs = (engine.run({"n": 0}, thread=f"t{i}") for i in range(threads))
            return [result.values["n"] for result in await asyncio.gather(*runs)]

        return lambda: asyncio.run(run())

    def latest(self) -> Callable[[], list[Message]]:
        engine = self._chat_engine([])
        return lambda: engine.state(THREAD).values["items"]

    def state_at(self, step: int) -> Callable[[], list[Message]]:
        engine = self._chat_engine([])
        return lambda: engine.state(THREAD, at=step).values["items"]

    def fork(self, step: int) -> Callable[[], Callable[[], list[Message]]]:
        engine = self._chat_engine([])

        def run() -> Callable[[], list[Message]]:
            branch = engine.fork(THREAD, at=step).thread
            return lambda: engine.state(branch).values["items"]

        return run

    def history(self) -> Callable[[], int]:
        return lambda: len(self.log.history(THREAD))

    def react(self, turns: int, how: Turns) -> Callable[[], int]:
        from eventgraph.agents import create_react_graph
        from eventgraph.models import Message as Said
        from eventgraph.models import Provider, Reply, ToolCall

        class Instant(Provider):
            def complete(self, request: Any, on_delta: Any = None) -> Reply:
                if request.messages[-1].role == "tool":
                    return Reply(Said("assistant", TEXT))
                call = ToolCall("look_up", {"key": "k"}, f"call_{len(request.messages)}")
                return Reply(Said("assistant", tool_calls=(call,)))

        graph = create_react_graph(Instant(), how.functions())
        kept, awaited = Engine(graph, self.log), AsyncEngine(graph, self.log)
        said = {"messages": [("user", TEXT)]}
        for thread, messages in how.openings(turns):
            kept.run({"messages": messages}, thread=thread)

        def run() -> int:
            for thread in how.threads(turns):
                engine = Engine(graph, self.log) if how.new_engine else kept
                if how.streamed:
                    *_, last = engine.stream(said, thread=thread)
                    result = last.result
                else:
                    result = engine.run(said, thread=thread)
            return len(result.values["messages"])

        async def arun() -> int:
            for thread in how.threads(turns):
                result = await awaited.run(said, thread=thread)
            return len(result.values["messages"])

        return (lambda: asyncio.run(arun())) if how.awaited else run

    def fork_chain(self, depth: int, steps: int) -> Callable[[], int]:
        graph = Graph(Counter)
        graph.add_node("step", increment)
        graph.add_edge(START, "step")
        graph.add_conditional_edges("step", lambda state: "step" if state["n"] % steps else END)
        engine = Engine(graph, self.log)
        thread = engine.run({"n": 0}).thread
        for _ in range(depth):
            thread = engine.run(thread=engine.fork(thread).thread).thread
        self.log.close()
        self.log = Log(self.setup.path, durability=self.setup.sync)
        reopened = Engine(graph, self.log)
        return lambda: reopened.state(thread).values["n"]

    def close(self) -> None:
        self.log.close()
