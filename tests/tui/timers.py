"""A log of threads that wait for a worker or for a time."""

from eventgraph import START, Channel, Engine, Graph

DAYS_S = 2.5 * 86400


def reminder_graph():
    def nap(state, ctx):
        ctx.sleep(state["sleep"])

    def confirm(state, ctx):
        seen = ctx.interrupt("Seen it?", returns=bool, timeout=state["timeout"], default=False)
        return {"seen": seen}

    channels = {"sleep": Channel(float), "timeout": Channel(float), "seen": Channel(bool)}
    graph = Graph(channels, name="remind")
    graph.add_node("nap", nap)
    graph.add_node("confirm", confirm)
    graph.add_edge(START, "nap")
    graph.add_edge("nap", "confirm")
    return graph


def build(path):
    with Engine(reminder_graph(), path, durability="normal") as engine:
        engine.run({"sleep": 0.0, "timeout": 0.0}, thread="defaulted")
        engine.run({"sleep": 0.0, "timeout": DAYS_S}, thread="asking")
        engine.run({"sleep": DAYS_S}, thread="napping", park=True)
        engine.submit({"sleep": 0.0, "timeout": 0.0}, thread="queued")
