"""An agent's chat under LangGraph, with its `SqliteSaver` and with our `Saver`: size and time.

Each turn is one `invoke`: a user's message, a tool call, its result and the answer. Both savers
write a file and wait for the disk at each commit. `SqliteSaver` needs about 25 GB for 2,000 turns.
"""

import argparse
import tempfile
import time
from pathlib import Path

from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, MessagesState, StateGraph

from eventgraph.integrations.langgraph import Saver

SAVERS = {"SqliteSaver": SqliteSaver.from_conn_string, "Saver": Saver}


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


def measure(open_saver, turns):
    """The bytes of the closed file, the seconds, and the seconds of CPU."""
    with tempfile.TemporaryDirectory() as folder:
        start, cpu = time.perf_counter(), time.process_time()
        with open_saver(f"{folder}/chat.db") as saver:
            app, config = agent().compile(saver), {"configurable": {"thread_id": "t"}}
            for turn in range(turns):
                values = app.invoke({"messages": [("user", f"Where is order {turn}?")]}, config)
        seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
        assert len(values["messages"]) == 4 * turns
        return sum(file.stat().st_size for file in Path(folder).iterdir()), seconds, cpu


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--savers", choices=SAVERS, nargs="+", default=list(SAVERS))
    options = parser.parse_args()
    print("| Turns | Saver | MB | Seconds | CPU seconds |\n|---|---|---|---|---|")
    for turns in options.turns:
        for name in options.savers:
            size, seconds, cpu = measure(SAVERS[name], turns)
            print(f"| {turns:,} | {name} | {size / 1e6:,.1f} | {seconds:.1f} | {cpu:.1f} |")


if __name__ == "__main__":
    main()
