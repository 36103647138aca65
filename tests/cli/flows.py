"""Graphs for the command to run. Files in the working folder steer them."""

import atexit
import os
import subprocess
import time
from datetime import date
from pathlib import Path

from eventgraph import END, START, Channel, Command, Graph, Send, append

NASTY = "\x1b]0;title\x07\x9b31m\u202e[/x][bold]"


def chain(*nodes, name="chain", **options):
    """The nodes in a row. `options` go to the last."""
    channels = {
        "n": Channel(int, initial=0),
        "x": Channel(),
        "notes": Channel(list, reducer=append),
    }
    graph, previous = Graph(channels, name=name), START
    for node in nodes:
        graph.add_node(node.__name__, node, **(options if node is nodes[-1] else {}))
        graph.add_edge(previous, node.__name__)
        previous = node.__name__
    graph.add_edge(previous, END)
    return graph


def count(state):
    return {"n": state["n"] + 1}


def ask(state, ctx):
    return {"notes": [ctx.interrupt({"ok?": state["n"]})]}


def ask_too(state, ctx):
    return ask(state, ctx)


def sign(state, ctx):
    return {"x": ctx.context}


def fragile(state, ctx):
    pid = ctx.effect("pid", os.getpid)
    if not Path("mended").exists():
        raise RuntimeError("out of order")
    return {"x": pid == os.getpid()}


def miswrite(state):
    return {"n": "text"}


def leave(state):
    raise SystemExit(0)


def hold(state, ctx):
    def wait():
        ctx.progress(NASTY + " holding")
        Path("holding").touch()
        while not Path("go").exists():
            time.sleep(0.01)

    ctx.effect("wait", wait, repeatable=not state["x"])


def chatter(state):
    print("from print")
    subprocess.run(["echo", "from a child"], check=True)
    atexit.register(print, "at exit")
    return {"x": [date(2030, 1, 2), float("nan"), "é\x9b\udcff"]}


def spite(state, ctx):
    ctx.interrupt({NASTY: NASTY + "\udcff"})
    raise ValueError(NASTY + "\udcff")


def spread(state):
    return Command(sends=[Send("divide", {"n": n}) for n in state["x"]])


def divide(state, ctx):
    if state["n"] < 0 and Path("mended").exists():
        return
    ctx.effect("divide", divmod, 1, max(state["n"], 0))


simple = chain(count, name="simple")
asking = chain(count, ask, name="asking")
renamed = chain(count, ask_too, name="asking")
signing = chain(ask, sign, name="signing")
failing = chain(count, fragile)
miswriting = chain(miswrite)
leaving = chain(leave)
holding = chain(count, hold)
chatty = chain(chatter)
stopping = chain(count, interrupt_before=True)
giving_up = chain(count, failure_exit="no_luck")

spreading = chain(spread)
spreading.add_node("divide", divide)

hosting = chain(count)
hosting.add_node("inner", spreading)
hosting.add_edge("count", "inner")

two_questions = chain(ask)
two_questions.add_node("ask_too", ask_too)
two_questions.add_edge(START, "ask_too")
two_questions.add_edge("ask_too", END)

stalling = Graph({"n": Channel(int, initial=0)})
stalling.add_node("count", count)
stalling.add_node("never", count)
stalling.add_node("join", count, wait_for=["count", "never"])
stalling.add_edge(START, "count")
stalling.add_edge("count", "join")
stalling.add_edge("never", "join")

false_start = chain(count)
false_start.add_conditional_edges(START, lambda state: 1 / 0)

unfinished = Graph({"n": Channel(int)})
unfinished.add_edge(START, "missing")

nasty = Graph({NASTY: Channel(initial=NASTY + "\udcff")}, name=NASTY)
nasty.add_node(NASTY + "node", spite)
nasty.add_edge(START, NASTY + "node")
