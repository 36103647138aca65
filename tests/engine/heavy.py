"""Nodes that another process can import."""

import os
import threading
from pathlib import Path

from eventgraph import START, Channel, Command, Graph, Send, append
from tests.processes import die


def fan_out(work, **options):
    graph = Graph({"n": Channel(int), "folder": Channel(str), "done": Channel(reducer=append)})
    graph.add_node("plan", lambda s: Command(sends=[Send("work", {"n": n}) for n in range(s["n"])]))
    graph.add_node("work", work, remote=True, **options)
    graph.add_edge(START, "plan")
    return graph


def square(state):
    return {"done": [(state["n"] ** 2, os.getpid())]}


async def describe(state, ctx):
    return {"done": f"{ctx.thread} {ctx.node} {ctx.step} {ctx.attempt}"}


def ask(state, ctx):
    ctx.interrupt("?")


def act(state, ctx):
    ctx.effect("touch", Path(state["folder"], "touched").touch)


def tries(state):
    """Count this call, and give how many the task has had."""
    with Path(state["folder"], str(state["n"])).open("a") as marks:
        marks.write("x")
        return marks.tell()


def fail_once(state):
    if tries(state) == 1:
        raise ValueError("not yet")
    return {"done": state["n"]}


def die_once_at_three(state):
    if tries(state) == 1 and state["n"] == 3:
        die()
    return {"done": state["n"]}


class RefusedError(Exception):
    """Like the errors of many clients, it cannot be rebuilt from its `args`."""

    def __init__(self, message, *, code):
        super().__init__(message)
        self.code, self.connection = code, threading.Lock()


def refuse(state):
    raise RefusedError("Not today.", code=429)


def return_a_lock(state):
    return {"done": threading.Lock()}
