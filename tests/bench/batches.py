"""Time a step of Sends of which a tenth are skipped, at several widths.

    python tests/bench/batches.py [WIDTH ...]

The program fails if a Send of the widest step costs over twice what one of the narrowest does.
"""

import sys
import time

from eventgraph import START, Channel, Command, Engine, Graph, Send, append


def microseconds_per_send(width: int) -> float:
    sends = [Send("read", {"doc": n}) for n in range(width)]
    graph = Graph({"doc": Channel(int), "read": Channel(list, reducer=append)})
    graph.add_node("plan", lambda _: Command(sends=sends))
    graph.add_node("read", lambda state: {"read": [1 // (state["doc"] % 10)]}, on_error="skip")
    graph.add_edge(START, "plan")
    with Engine(graph, ":memory:") as engine:
        began = time.process_time()
        result = engine.run()
        seconds = time.process_time() - began
    assert len(result.failures) == len(range(0, width, 10))
    return seconds / width * 1e6


if __name__ == "__main__":
    costs = []
    for width in sorted(map(int, sys.argv[1:])) or [2000, 8000, 32_000]:
        costs.append(microseconds_per_send(width))
        print(f"{width:>7,} Sends  {costs[-1]:.0f} µs of CPU each")
    sys.exit(costs[-1] > 2 * costs[0])
