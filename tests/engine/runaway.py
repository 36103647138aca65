"""Run one runaway node under a cap on memory and CPU time, then mend it and recover."""

import itertools
import resource
import sys

from eventgraph import Channel, Command, Engine, LimitExceeded, Send
from tests.engines import chain


def doubling(levels):
    value = ["leaf"]
    for _ in range(levels):
        value = [value, value]
    return value


def nested(levels):
    value = []
    for _ in range(levels):
        value = [value]
    return value


RUNAWAYS = {
    "long text": lambda ctx: {"x": "a" * 2**28},
    "one text many times": lambda ctx: {"x": ["a" * 2**20] * 2**20},
    "one number many times": lambda ctx: {"x": [1 << 2**23] * 2**14},
    "doubling": lambda ctx: {"x": doubling(60)},
    "deep": lambda ctx: {"x": nested(5000)},
    "question": lambda ctx: ctx.interrupt(doubling(60)),
    "progress": lambda ctx: ctx.progress(doubling(60)),
    "arguments": lambda ctx: ctx.effect("count", len, doubling(60)),
    "result": lambda ctx: ctx.effect("make", doubling, 60, repeatable=True),
    "a Send's input": lambda ctx: Command(sends=[Send("work", {"x": doubling(60)})]),
    "endless Sends": lambda ctx: Command(sends=itertools.repeat(Send("work"))),
    "one text in many Sends": lambda ctx: Command(sends=[Send("work", {"x": "a" * 2**20})] * 50000),
    "endless goto": lambda ctx: Command(goto=itertools.repeat("work")),
    "endless update": lambda ctx: Command(update=(("x", n) for n in itertools.count())),
    "an effect's key": lambda ctx: ctx.effect("a" * 2**28, int),
}

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
    resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
    schema = {"x": Channel()}
    for name, runaway in RUNAWAYS.items():
        graph = chain(schema, work=lambda state, ctx, runaway=runaway: runaway(ctx))
        with Engine(graph, sys.argv[1]) as engine:
            try:
                engine.run(thread=name)
            except LimitExceeded:
                with Engine(chain(schema, work=lambda state: {"x": 1}), engine.log) as mended:
                    print(name, mended.recover(name).status, sep=": ")
