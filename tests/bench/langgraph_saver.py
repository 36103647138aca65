"""An agent's chat under LangGraph, with its `SqliteSaver` and with our `Saver`: size and time.

Each turn is one `invoke`: a user's message, a tool call, its result and the answer. Both savers
write a file and wait for the disk at each commit.

A whole run's cost grows with the square of its turns, so above `--whole-max` turns it is estimated:
a few turns are run at evenly spaced lengths of the chat, each time in a new file.
"""

import argparse
import tempfile
import time
from pathlib import Path

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, MessagesState, StateGraph

from eventgraph.integrations.langgraph import Saver

SAVERS = {"SqliteSaver": SqliteSaver.from_conn_string, "Saver": Saver}
CONFIG = {"configurable": {"thread_id": "t"}}
SAMPLES, TURNS_SAMPLED = 4, 10


def model(state):
    number = len(state["messages"])
    if state["messages"][-1].type == "tool":
        return {"messages": AIMessage(f"Order {number} is on its way, and will arrive on Monday.")}
    call = {"name": "look_up", "args": {"order": number}, "id": f"call_{number}"}
    return {"messages": AIMessage("", tool_calls=[call])}


def tools(state):
    (call,) = state["messages"][-1].tool_calls
    return {"messages": ToolMessage(f"Shipped: {call['args']}.", tool_call_id=call["id"])}


def agent():
    builder = StateGraph(MessagesState).add_node(model).add_node(tools)
    builder.add_edge(START, "model").add_edge("tools", "model")
    return builder.add_conditional_edges(
        "model", lambda state: "tools" if state["messages"][-1].tool_calls else END
    )


def talk(app, turns):
    """The seconds, and the seconds of CPU."""
    start, cpu = time.perf_counter(), time.process_time()
    for turn in turns:
        values = app.invoke({"messages": [("user", f"Where is order {turn}?")]}, CONFIG)
    assert len(values["messages"]) == 4 * turns.stop
    return time.perf_counter() - start, time.process_time() - cpu


def size_of(folder):
    return sum(file.stat().st_size for file in Path(folder).iterdir())


def measure(open_saver, turns):
    """The bytes of the closed file, the seconds, and the seconds of CPU."""
    with tempfile.TemporaryDirectory() as folder:
        with open_saver(f"{folder}/chat.db") as saver:
            times = talk(agent().compile(saver), range(turns))
        return size_of(folder), *times


def measure_turn(open_saver, earlier):
    """The same for one turn, of a chat that is given the messages of that many earlier ones."""
    state = {"messages": []}
    for turn in range(earlier):
        state["messages"].append(HumanMessage(f"Where is order {turn}?"))
        for node in model, tools, model:
            state["messages"].append(node(state)["messages"])
    with tempfile.TemporaryDirectory() as folder:
        with open_saver(f"{folder}/chat.db") as saver:
            agent().compile(saver).update_state(CONFIG, state, as_node="model")
        before = size_of(folder)
        with open_saver(f"{folder}/chat.db") as saver:
            app = agent().compile(saver)
            talk(app, range(earlier, earlier + 1))  # It reads the thread, as a run does only once.
            times = talk(app, range(earlier + 1, earlier + 1 + TURNS_SAMPLED))
        size = (size_of(folder) - before) / (TURNS_SAMPLED + 1)
        return size, *(each / TURNS_SAMPLED for each in times)


def estimate(open_saver, turns):
    middles = (turns * (2 * n + 1) // (2 * SAMPLES) for n in range(SAMPLES))
    samples = [measure_turn(open_saver, max(n - TURNS_SAMPLED // 2, 1)) for n in middles]
    return [sum(column) * turns / SAMPLES for column in zip(*samples, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--savers", choices=SAVERS, nargs="+", default=list(SAVERS))
    parser.add_argument("--whole-max", type=int, default=200, help="the most turns run whole")
    options = parser.parse_args()
    print("| Turns | Saver | MB | Seconds | CPU seconds |\n|---|---|---|---|---|")
    for turns in options.turns:
        for name in options.savers:
            is_whole = turns <= options.whole_max
            size, seconds, cpu = (measure if is_whole else estimate)(SAVERS[name], turns)
            label = f"{turns:,}" if is_whole else f"{turns:,}, estimated"
            print(f"| {label} | {name} | {size / 1e6:,.1f} | {seconds:.1f} | {cpu:.1f} |")


if __name__ == "__main__":
    main()
