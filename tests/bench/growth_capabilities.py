"""Rows of `growth.py`, a few for each capability. Each gives the CPU seconds of one unit of work.

The rows `http`, `saver`, `hosted` and `serve` need their extras.
"""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

from common import TEXT, THREAD, Row, look_up
from growth_reading import (
    agent,
    agent_turn,
    chat,
    chatting,
    cpu_s,
    crowd,
    document,
    looping,
    new_log,
)

import eventgraph as eg
from eventgraph import START, Channel, Command, Engine, Graph, Log, Send, Worker, debug
from eventgraph.agents import create_react_graph
from eventgraph.debug.browsing.recording import Recording
from eventgraph.models import Message, ScriptedProvider, ToolCall
from eventgraph.testing import Clock

Job = Callable[[], object]
Prepare = Callable[[Log, int, ExitStack], Job]
ROWS: dict[str, Row] = {}
_REPEATS = 20
"""How often a job is done whose cost the size should not change."""


def row(size: int, unit: str, *, beside: bool = False) -> Callable[[Prepare], Prepare]:
    """The function fills a log and gives the job: `size` units of work, or one `beside` them."""

    def register(prepare: Prepare) -> Prepare:
        ROWS[prepare.__name__] = Row(partial(_unit_cost, prepare, beside), size, unit)
        return prepare

    return register


def _unit_cost(prepare: Prepare, beside: bool, size: int) -> float:
    with new_log() as log, ExitStack() as stack:
        job = prepare(log, size, stack)
        if not beside:
            return cpu_s(job) / size
        job()
        return cpu_s(lambda: [job() for _ in range(_REPEATS)]) / _REPEATS


def one_node(node: Callable[..., Any] | Graph, width: int = 0) -> Graph:
    """With a `width`, so many Sends go to the node."""
    sends = [Send("node", {"x": n}) for n in range(width)]
    graph = Graph({"x": Channel()}, name="bench")
    graph.add_node("node", node)
    if width:
        graph.add_node("split", lambda _: Command(sends=sends))
    graph.add_edge(START, "split" if width else "node")
    return graph


def asking(state: Any, ctx: Any) -> None:
    ctx.interrupt({"x": state["x"]})


# Questions and sleeps.


@row(100, "`Log.answer` among open questions", beside=True)
def answer_stored(log: Log, size: int, _: ExitStack) -> Job:
    asked = iter(Engine(one_node(asking, size), log).run().interrupts)
    return lambda: log.answer(next(asked), True)


@row(50, "One answer among paused subgraphs", beside=True)
def answer_nested(log: Log, size: int, _: ExitStack) -> Job:
    engine = Engine(one_node(one_node(asking), size), log)
    asked = iter(engine.run().interrupts)
    return lambda: engine.resume(next(asked), True)


@row(200, "One wake among sleeping Sends", beside=True)
def wakes(log: Log, size: int, stack: ExitStack) -> Job:
    clock = stack.enter_context(Clock(skip_waits=False))
    engine = Engine(one_node(lambda state, ctx: ctx.sleep(1000 * state["x"] + 500), size), log)
    engine.run(thread=THREAD, park=True)
    return lambda: (clock.move(1000), engine.resume(THREAD, park=True))


# Effects, large values and workflows.


@row(200, "An effect of one task")
def task_effects(log: Log, size: int, _: ExitStack) -> Job:
    graph = one_node(lambda state, ctx: {"x": sum(ctx.effect("e", abs, n) for n in range(size))})
    return Engine(graph, log).run


@row(20, "An edit of a large text")
def rewrites(log: Log, size: int, _: ExitStack) -> Job:
    return lambda: document(log, size)


@row(20, "Reading that text after so many edits", beside=True)
def read_large(log: Log, size: int, _: ExitStack) -> Job:
    document(log, size)
    return lambda: log.state(THREAD)


@eg.step
def double(number: int) -> int:
    return 2 * number


@eg.workflow
def doubling(steps: int) -> Any:
    return sum(map(double, range(steps))), eg.interrupt("Go on?")


@row(200, "A `@step`")
def workflow(log: Log, size: int, _: ExitStack) -> Job:
    return partial(Engine(doubling, log).run, {"steps": size})


@row(200, "A `@step` that is passed on resuming")
def workflow_resume(log: Log, size: int, _: ExitStack) -> Job:
    engine = Engine(doubling, log)
    return partial(engine.resume, engine.run({"steps": size}), True)


@row(100, "A recorded request")
def http(log: Log, size: int, stack: ExitStack) -> Job:
    import httpx2

    from eventgraph.integrations.http import client

    server = httpx2.MockTransport(lambda request: httpx2.Response(200, text=TEXT))
    get = stack.enter_context(client(transport=server)).get
    graph = one_node(lambda _: {"x": [get(f"http://localhost/{n}").text for n in range(size)]})
    return Engine(graph, log).run


# Models and agents.


@row(2000, "A streamed token")
def tokens(log: Log, size: int, _: ExitStack) -> Job:
    engine = Engine(create_react_graph(ScriptedProvider(["word " * size])), log)
    return lambda: list(engine.stream({"messages": TEXT}))


@row(20, "A tool call of one reply")
def tool_calls(log: Log, size: int, _: ExitStack) -> Job:
    calls = [ToolCall("look_up", {"key": str(n)}, f"call_{n}") for n in range(size)]
    script = [Message("assistant", tool_calls=tuple(calls)), "Done."]
    graph = create_react_graph(ScriptedProvider(script), [look_up])
    return partial(Engine(graph, log).run, {"messages": TEXT})


@row(30, "A tool round of one turn")
def tool_rounds(log: Log, size: int, _: ExitStack) -> Job:
    return lambda: agent_turn(log, size)


@row(20, "A child of one task")
def children(log: Log, size: int, _: ExitStack) -> Job:
    child = chatting(1)
    return Engine(
        one_node(lambda _: {"x": [eg.run_graph(child, {}) for _ in range(size)]}), log
    ).run


# Workspaces.


def writing(log: Log, stack: ExitStack, files: int, steps: int) -> Job:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    for number in range(files):
        (folder / f"{number}.txt").write_text(f"{number} {TEXT}")
    graph = looping(Channel(int), lambda _, n: (folder / "0.txt").write_text(f"{n}"), steps)
    return partial(Engine(graph, log).run, thread=THREAD, workspace=folder)


@row(100, "A file of a workspace")
def files(log: Log, size: int, stack: ExitStack) -> Job:
    return writing(log, stack, size, 1)


@row(100, "A step that changes a file")
def file_changes(log: Log, size: int, stack: ExitStack) -> Job:
    return writing(log, stack, 10, size)


# Experiments, the browser and upkeep.


@row(50, "A tool round")
def what_if(log: Log, size: int, _: ExitStack) -> Job:
    agent_turn(log, size)
    engine = Engine(agent(size), log)
    options: Any = {"max_steps": 10 * size}
    return lambda: debug.what_if(engine, THREAD, result="other", options=options)


@row(400, "A step")
def find_cause(log: Log, size: int, stack: ExitStack) -> Job:
    graph = looping(Channel(int, initial=1), lambda x, n: (n < size - 1) // x, size + 1)
    try:
        Engine(graph, log).run(thread=THREAD)
    except eg.NodeFailed:
        return lambda: debug.find_cause(graph, log, THREAD)
    raise AssertionError("The run was meant to fail.")


@row(10, "A thread")
def evaluate(log: Log, size: int, _: ExitStack) -> Job:
    crowd(log, size)
    return lambda: debug.evaluate(chatting(1), log, [f"t{n}" for n in range(size)])


@row(300, "Opening a thread at its middle step", beside=True)
def browse(log: Log, size: int, _: ExitStack) -> Job:
    chat(log, size)
    return lambda: Recording(log, THREAD).step(size // 2)


@row(100, "A thread")
def prune(log: Log, size: int, _: ExitStack) -> Job:
    crowd(log, size)
    return lambda: debug.prune(log, before=datetime.now(UTC) + timedelta(days=1))


# Mail, queued inputs, schedules, memory and limits.


@row(100, "A message, sent and received")
def mail(log: Log, size: int, _: ExitStack) -> Job:
    """All are sent, each with a key, before the first is read."""
    engine = Engine(looping(Channel(), lambda *_: eg.receive(), size), log)
    engine.run(thread=THREAD)

    def job() -> None:
        for number in range(size):
            log.send(THREAD, TEXT, key=str(number))
        engine.resume(THREAD)

    return job


@row(30, "An input, queued and run")
def queued_inputs(log: Log, size: int, _: ExitStack) -> Job:
    engine = Engine(one_node(lambda _: None), log)

    def job() -> None:
        for number in range(size):
            engine.submit({"x": number}, thread=THREAD, if_busy="enqueue")
        Worker(engine).run(drain=True)

    return job


@row(20, "A schedule, set and fired")
def schedules(log: Log, size: int, stack: ExitStack) -> Job:
    """Each is set, and fires once."""
    clock = stack.enter_context(Clock(skip_waits=False))

    def job() -> None:
        for number in range(size):
            log.schedule(f"s{number}", "bench", every=3600)
        clock.move(3601)
        Worker(Engine(one_node(lambda _: None), log)).run(drain=True)

    return job


@row(100, "An item")
def memory_put(log: Log, size: int, _: ExitStack) -> Job:
    return lambda: [log.memory.put(("me",), f"k{n}", f"w{n} {TEXT}") for n in range(size)]


@row(1000, "A search among the items", beside=True)
def memory_search(log: Log, size: int, _: ExitStack) -> Job:
    log.memory.put_many(("me",), {f"k{n}": f"w{n} {TEXT}" for n in range(size)})
    return lambda: log.memory.search(("me",), "w7")


@row(50, "A call that waits for a shared limit")
def limited(log: Log, size: int, _: ExitStack) -> Job:
    """All calls come at once, and four may run."""
    log.limit("l", concurrency=4, steps="e")
    return Engine(one_node(lambda state, ctx: ctx.effect("e", int) or None, size), log).run


# Web apps and other runners.


@row(200, "A step")
def attach(log: Log, size: int, _: ExitStack) -> Job:
    chat(log, size)
    return lambda: list(Engine(chatting(size), log).attach(THREAD))


@row(200, "Finding one of the threads", beside=True)
def by_metadata(log: Log, size: int, _: ExitStack) -> Job:
    engine = Engine(chatting(1), log)
    for number in range(size):
        engine.run(metadata={"user": f"u{number}"})
    return lambda: log.threads(metadata={"user": "u7"})


def counting(steps: int) -> Any:
    from peer_langgraph import Counter, increment, looping

    return looping(Counter, increment, steps)


@row(50, "A LangGraph step on our saver")
def saver(log: Log, size: int, _: ExitStack) -> Job:
    from eventgraph.integrations.langgraph import Saver

    config = {"configurable": {"thread_id": THREAD}, "recursion_limit": size + 1}
    return partial(counting(size).compile(Saver(log)).invoke, {"n": 0}, config)


@row(20, "A step of a hosted LangGraph app")
def hosted(log: Log, size: int, _: ExitStack) -> Job:
    from eventgraph.integrations.langgraph import host

    return partial(Engine(host(counting(size).compile()), log).run, {"n": 0})


@row(10, "A served turn of one thread")
def serve(log: Log, size: int, stack: ExitStack) -> Job:
    """The runs are turns of one thread. No socket is used."""
    from starlette.testclient import TestClient

    from eventgraph.serve import AgentServer

    app = AgentServer(
        create_react_graph(ScriptedProvider(repeat("Noted."))), log=log, token="token"
    )
    client = stack.enter_context(
        TestClient(app, "http://localhost", headers={"x-api-key": "token"})
    )
    path = f"/threads/{client.post('/threads', json={}).json()['thread_id']}/runs/wait"
    body = {"assistant_id": "react", "input": {"messages": [TEXT]}}
    return lambda: [client.post(path, json=body).raise_for_status() for _ in range(size)]
