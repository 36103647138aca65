"""What a child process runs, for the tests of who may run a thread."""

import os
import sys
import time
from pathlib import Path

from eventgraph import Engine, EventgraphError
from tests.engines import chain, parallel


def mark(name):
    """A node that leaves a line in a file each time it runs."""

    def node(state, ctx):
        with Path(ctx.context["marks"]).open("a") as file:
            print(name, file=file)
        return {"log": name}

    return node


def hold(state, ctx):
    if ctx.context.get("hold"):
        child = os.fork() if ctx.context["hold"] == "fork" else None
        os.write(1, f"{child or 'holding'}\n".encode())  # At once, or two lines may interleave.
        time.sleep(60)


def confirm(state, ctx):
    answer = ctx.interrupt("go?")
    return mark("confirm")(state, ctx) | {"x": answer}


WORK = parallel(first=mark("first"), hold=hold)
LONE = chain(first=mark("first"), hold=hold)
ASKS = chain(confirm=confirm)


def play(role, db, marks):
    context = {"marks": marks, "hold": role}
    with Engine({"answer": ASKS, "parallel": WORK}.get(role, LONE), db) as engine:
        if role != "answer":
            return engine.run(thread="t", context=context)
        for line in sys.stdin:
            try:
                print(engine.resume(line.strip(), os.getpid(), context=context).status, flush=True)
            except EventgraphError as error:
                print(type(error).__name__, flush=True)
        return None
