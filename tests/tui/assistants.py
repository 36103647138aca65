"""A log of threads that get mail, queue up, share a limit, remember, and run by the clock."""

from eventgraph import START, Channel, Engine, Graph


def desk_graph():
    def listen(_state, ctx):
        payment = ctx.receive("payments")
        ctx.memory.put(("users", "ada"), "paid", {"note": "likes green tea", **payment})
        return {"paid": payment["amount"]}

    graph = Graph({"item": Channel(str), "paid": Channel(int)}, name="desk")
    graph.add_node("listen", listen)
    graph.add_edge(START, "listen")
    return graph


def build(path):
    with Engine(desk_graph(), path, durability="normal") as engine:
        log = engine.log
        for thread in ("paid", "unpaid"):
            engine.run({"item": "tea"}, thread=thread)
        log.send("paid", {"amount": 5}, topic="payments")
        engine.resume("paid")
        log.send("unpaid", "[b]Hurry[/b]", topic="notes")
        engine.submit({"item": "milk"}, thread="unpaid", if_busy="enqueue")
        log.schedule("morning", "desk", cron="0 7 * * *", timezone="Europe/Paris")
        log.limit("gpu", concurrency=1, models="llama*")
