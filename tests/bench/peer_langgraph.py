"""LangGraph with SqliteSaver and durability="sync"."""

import asyncio
import operator
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Annotated, Any, TypedDict

import aiosqlite
from common import TEXT, THREAD, Message, Peer, Setup, Turns
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send


class Counter(TypedDict):
    n: int


class Items(Counter):
    items: Annotated[list[Any], operator.add]


def config(thread: str = THREAD, **extra: str) -> Any:
    return {"configurable": {"thread_id": thread, **extra}, "recursion_limit": 1_000_000}


def increment(state: Counter) -> dict[str, int]:
    return {"n": state["n"] + 1}


def looping(schema: type, node: Callable[..., Any], steps: int) -> Any:
    builder: Any = StateGraph(schema)
    builder.add_node("step", node)
    builder.add_edge(START, "step")
    builder.add_conditional_edges("step", lambda state: "step" if state["n"] < steps else END)
    return builder


class Adapter(Peer):
    imports = ("langgraph.graph", "langgraph.checkpoint.sqlite")
    schema: type = Items

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.saver = SqliteSaver(setup.connect())
        self.saver.setup()

    def loop(self, steps: int) -> Callable[[], int]:
        graph = looping(Counter, increment, steps).compile(self.saver)
        return lambda: graph.invoke({"n": 0}, config(), durability="sync")["n"]

    def short(self) -> Callable[[str], int]:
        builder: Any = StateGraph(Counter)
        builder.add_sequence([(name, increment) for name in "abc"])
        graph = builder.add_edge(START, "a").compile(self.saver)
        return lambda thread: graph.invoke({"n": 0}, config(thread), durability="sync")["n"]

    def fanout(self, width: int) -> Callable[[], tuple[list[int], int]]:
        builder: Any = StateGraph(self.schema)
        builder.add_node("fan", lambda state: {})
        builder.add_node("work", lambda item: {"items": [item]})
        builder.add_node("join", lambda state: {"n": sum(state["items"])})
        builder.add_edge(START, "fan")
        builder.add_conditional_edges("fan", lambda _: [Send("work", i) for i in range(width)])
        graph = builder.add_edge("work", "join").compile(self.saver)

        def run() -> tuple[list[int], int]:
            state = graph.invoke({"n": 0}, config(), durability="sync")
            return state["items"], state["n"]

        return run

    def _chat_graph(self, messages: list[Message]) -> Any:
        def speak(state: dict[str, Any]) -> dict[str, Any]:
            return {"n": state["n"] + 1, "items": [messages[state["n"]]]}

        return looping(self.schema, speak, len(messages)).compile(self.saver)

    def chat(self, messages: list[Message]) -> Callable[[], list[Message]]:
        graph = self._chat_graph(messages)
        return lambda: graph.invoke({"n": 0}, config(), durability="sync")["items"]

    def concurrent(self, threads: int, steps: int, delay: float) -> Callable[[], list[int]]:
        async def nap(state: Counter) -> dict[str, int]:
            await asyncio.sleep(delay)
            return increment(state)

        builder = looping(Counter, nap, steps)

        async def run() -> list[int]:
            async with self._async_saver() as saver:
                graph = builder.compile(saver)
                runs = (
                    graph.ainvoke({"n": 0}, config(f"t{i}"), durability="sync")
                    for i in range(threads)
                )
                return [state["n"] for state in await asyncio.gather(*runs)]

        return lambda: asyncio.run(run())

    @asynccontextmanager
    async def _async_saver(self) -> AsyncIterator[AsyncSqliteSaver]:
        async with aiosqlite.connect(self.setup.path) as connection:
            for pragma in self.setup.pragmas:
                await connection.execute(pragma)
            yield AsyncSqliteSaver(connection)

    def _config_at(self, step: int) -> Any:
        # Two checkpoints precede the first step: the input and the start.
        sql = "SELECT checkpoint_id FROM checkpoints ORDER BY checkpoint_id LIMIT 1 OFFSET ?"
        return config(checkpoint_ns="", checkpoint_id=self.setup.scalar(sql, step + 1))

    def latest(self) -> Callable[[], list[Message]]:
        graph = self._chat_graph([])
        return lambda: graph.get_state(config()).values["items"]

    def state_at(self, step: int) -> Callable[[], list[Message]]:
        graph, source = self._chat_graph([]), self._config_at(step)
        return lambda: graph.get_state(source).values["items"]

    def fork(self, step: int) -> Callable[[], Callable[[], list[Message]]]:
        graph, source = self._chat_graph([]), self._config_at(step)

        def run() -> Callable[[], list[Message]]:
            branch = graph.update_state(source, None, as_node="__copy__")
            return lambda: graph.get_state(branch).values["items"]

        return run

    def history(self) -> Callable[[], int]:
        graph = self._chat_graph([])
        return lambda: sum(1 for _ in graph.get_state_history(config()))

    def react(self, turns: int, how: Turns) -> Callable[[], int] | None:
        from langchain_core.language_models import BaseChatModel
        from langchain_core.messages import AIMessage
        from langchain_core.outputs import ChatGeneration, ChatResult
        from langgraph.prebuilt import create_react_agent

        class Instant(BaseChatModel):
            @property
            def _llm_type(self) -> str:
                return "instant"

            def bind_tools(self, tools: Any, **options: Any) -> Any:
                return self

            def _generate(self, messages: Any, *args: Any, **options: Any) -> ChatResult:
                call = {"name": "look_up", "args": {"key": "k"}, "id": f"call_{len(messages)}"}
                answers = messages[-1].type == "tool"
                reply = AIMessage(TEXT) if answers else AIMessage("", tool_calls=[call])
                return ChatResult(generations=[ChatGeneration(message=reply)])

        agent = create_react_agent(Instant(), how.functions(), checkpointer=self.saver)
        said = {"messages": [("user", TEXT)]}
        for thread, messages in how.openings(turns):
            agent.invoke({"messages": messages}, config(thread), durability="sync")

        def run() -> int:
            for thread in how.threads(turns):
                if how.streamed:
                    modes = ["messages", "values"]
                    *_, (_, state) = agent.stream(
                        said, config(thread), stream_mode=modes, durability="sync"
                    )
                else:
                    state = agent.invoke(said, config(thread), durability="sync")
            return len(state["messages"])

        async def arun() -> int:
            async with self._async_saver() as saver:
                awaited = agent.copy({"checkpointer": saver})
                for thread in how.threads(turns):
                    state = await awaited.ainvoke(said, config(thread), durability="sync")
            return len(state["messages"])

        return (lambda: asyncio.run(arun())) if how.awaited else run

    def fork_chain(self, depth: int, steps: int) -> Callable[[], int] | None:
        builder: Any = StateGraph(Counter)
        builder.add_node("step", increment)
        builder.add_edge(START, "step")
        builder.add_conditional_edges("step", lambda state: "step" if state["n"] % steps else END)
        graph = builder.compile(self.saver)
        graph.invoke({"n": 0}, config(), durability="sync")
        for _ in range(depth):
            branch = graph.update_state(graph.get_state(config()).config, None, as_node="__copy__")
            graph.invoke({}, branch, durability="sync")
        self.saver.conn.close()
        self.saver = SqliteSaver(self.setup.connect())
        self.saver.setup()
        reopened = builder.compile(self.saver)
        return lambda: reopened.get_state(config()).values["n"]

    def close(self) -> None:
        self.saver.conn.close()
