"""Runs with one planted fault each, and sound ones that look a little like them.

    python -m tests.debug.diagnosis.faults --seed 7 --count 500

A run is a list of `Planned` calls, which a real engine carries out as an agent, a subagent, a
workflow or a fan-out. Most runs belong to one of a few applications, and so have peers; the others
are alone in their graph. Time is simulated: a call moves the clock, and nothing sleeps.
"""

import argparse
import json
import random
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, repeat
from pathlib import Path

import eventgraph
from eventgraph import START, Channel, Command, Engine, Graph, Log, NodeFailed, Retry, Send, Usage
from eventgraph.agents import TypedAgent, create_react_graph, tool
from eventgraph.debug import why
from eventgraph.models import Message, Reply, Request, ScriptedProvider, ToolCall, call_model
from eventgraph.testing import Clock

SHAPES = "agent", "subagent", "workflow", "fan-out"
FAULTS = "error", "loop", "slow", "tokens", "cut_off", "wait"
LOOKALIKES = "plain", "poll", "slowish", "long chat", "approval", "retry", "long reply", "revisit"
NAMES = ["lookup", "track", "search_kb", "quote", "stock", "geocode", "invoice", "notify", "audit"]
ERRORS = ValueError, KeyError, RuntimeError, ZeroDivisionError, PermissionError

HIT_RATE_MIN, FALSE_RATE_MAX = 0.95, 0.02


def simulated_clock():
    """It stands still, more than a year ago."""
    (clock := Clock(ticks=False)).move(-400 * 86400)
    return clock


@dataclass
class Application:
    """A graph's name, and what is usual for each of its tools."""

    name: str
    seconds: dict[str, float]
    chars: dict[str, int]
    noise: float

    @classmethod
    def draw(cls, name, rng):
        names = rng.sample(NAMES, rng.randint(2, 6))
        seconds = {each: 10 ** rng.uniform(-2.5, -0.3) for each in names}
        chars = {each: int(10 ** rng.uniform(1, 3.3)) for each in names}
        seconds["render"], chars["render"] = rng.uniform(1, 6), 40  # It is always slowish.
        return cls(name, seconds, chars, rng.uniform(0.1, 0.6))


@dataclass
class Planned:
    """One call, and how it will go."""

    name: str
    key: int
    seconds: float
    result: str
    error: type[Exception] | None = None
    fails_once: bool = False
    asks: bool = False


@dataclass
class Run:
    thread: str
    shape: str
    plot: str
    application: Application
    calls: list[Planned] = field(default_factory=list)
    culprit: str | None = None
    """The name that the first finding must give. None for a sound run."""
    is_caught: bool = False
    wait_s: float = 0.0
    stop_reason: str = "end"
    reply_chars: int = 60

    def is_explained_by(self, findings):
        if self.culprit is None:
            return not findings
        return (
            bool(findings) and findings[0].kind == self.plot and self.culprit in findings[0].summary
        )


# Planning.


def plan(rng, thread, shape, plot, application):
    run = Run(thread, shape, plot, application)
    tools = [name for name in application.seconds if name != "render"]

    def call(name=None, key=None):
        name = name or rng.choice(tools)
        seconds = application.seconds[name] * rng.lognormvariate(0, application.noise)
        chars = int(application.chars[name] * rng.uniform(0.5, 1.5))
        key = rng.randrange(10**9) if key is None else key
        return Planned(name, key, seconds, f"{key} ".ljust(chars, "x"))

    count = rng.randint(30, 45) if plot == "long chat" else int(10 ** rng.uniform(0.3, 1.3))
    run.calls = [call() for _ in range(count * (4 if shape == "fan-out" else 1))]
    at = rng.randrange(len(run.calls))
    target = run.calls[at]
    run.culprit = target.name if plot in FAULTS else None
    match plot:
        case "error":
            target.error, run.is_caught = rng.choice(ERRORS), rng.random() < 0.5
        case "loop":
            least = 5 if "agent" in shape else 9
            run.calls[at:at] = [target] * rng.randint(least, 25)
        case "slow":
            target.seconds = max(target.seconds * rng.uniform(30, 300), rng.uniform(2, 8))
        case "tokens":
            target.result = target.result.ljust(int(10 ** rng.uniform(4.5, 5.8)), "y")
        case "cut_off":
            run.stop_reason = "length"
            run.culprit = "answer" if shape == "fan-out" else "model"
        case "wait":
            target.asks, run.wait_s = True, 3600 * 10 ** rng.uniform(0.2, 2)
            run.culprit = "question" if shape == "workflow" else run.culprit
            run.culprit = "work" if shape == "fan-out" else run.culprit
        case "poll":
            polls = [call(target.name, target.key) for _ in range(rng.randint(4, 14))]
            is_counting = rng.random() < 0.5
            for number, poll in enumerate(polls[:7] if "agent" in shape else polls):
                poll.result = f"{number}% done" if is_counting else "pending"
                run.calls.insert(at + number, poll)
        case "slowish":
            run.calls[at:at] = [call("render") for _ in range(rng.randint(2, 5))]
        case "approval":
            target.asks, run.wait_s = True, rng.uniform(5, 900)
        case "retry":
            target.fails_once = True
        case "long reply":
            run.reply_chars = rng.randint(3000, 12000)
        case "revisit":  # The same look-up, between other work.
            run.calls = [each for other in run.calls[:10] for each in (other, target)]
    return run


# Carrying a plan out.


class World:
    """The tools and the model of one run."""

    def __init__(self, run, clock, rng):
        self.run, self._clock, self._rng = run, clock, rng
        self._left = {}
        for call in run.calls:
            self._left.setdefault((call.name, call.key), []).append(call)

    def perform(self, name, key):
        call = self._left[name, key][0]
        self._clock.move(call.seconds)
        if call.fails_once:
            call.fails_once = False
            raise OSError("try again")
        del self._left[name, key][0]
        if call.error:
            raise call.error(f"cannot handle {key}")
        return call.result

    def function(self, name):
        def function(key: int) -> str:
            """Do some work."""
            return self.perform(name, key)

        function.__name__ = function.__qualname__ = name
        return function

    def model(self, says=()):
        """It says these things, and then gives its final reply each time."""
        return ScriptedProvider(self._entry(said) for said in chain(says, repeat(None)))

    def _entry(self, said):
        def reply(request):
            message = Message("assistant", "Done. ".ljust(self.run.reply_chars, "z"))
            if isinstance(said, str):
                message = Message("assistant", said)
            elif said:
                message = Message("assistant", tool_calls=(said,))
            read = 150 + sum(len(each.content) // 4 + 20 for each in request.messages)
            usage = Usage(read, 15 + len(message.content) // 4)
            seconds = 0.3 + usage.output_tokens / 50 + read / 20_000
            self._clock.move(seconds * self._rng.lognormvariate(0, 0.3))
            return Reply(message, usage=usage, stop_reason="end" if said else self.run.stop_reason)

        return reply


def _tools_and_model(world):
    """A tool's failure is not retried by the engine, so in an agent it is the model's call."""
    run, says = world.run, []
    for call in run.calls:
        if call.fails_once:
            call.fails_once = False
            says.append(ToolCall(call.name, {"key": "no number"}))
        says.append(ToolCall(call.name, {"key": call.key}))

    def needs_approval(name):
        return any(call.asks and call.name == name for call in run.calls)

    tools = [
        tool(world.function(name), repeatable=True, approval=needs_approval(name))
        for name in run.application.seconds
    ]
    return tools, world.model(says)


def agent(world):
    tools, model = _tools_and_model(world)
    graph = create_react_graph(model, tools, max_model_calls=99, name=world.run.application.name)
    return graph, {"messages": "Please help."}


def subagent(world):
    tools, model = _tools_and_model(world)
    helper = TypedAgent("helper", "Helps.", tools=tools, model=model, max_steps=200)
    task = ToolCall("task", {"subagent_type": "helper", "description": "Help."})
    name = world.run.application.name
    graph = create_react_graph(world.model([task, "Done."]), subagents=[helper], name=name)
    return graph, {"messages": "Please help."}


def _ask(ctx, model, texts):
    return call_model(ctx, model, Request(tuple(Message("user", text) for text in texts)))


def workflow(world):
    run, model = world.run, world.model()
    retry = Retry(tries=2, pause=0) if run.plot == "retry" else None
    steps = {
        name: eventgraph.step(repeatable=True, retry=retry)(world.function(name))
        for name in run.application.seconds
    }

    def flow() -> str:
        ctx, notes = eventgraph.current_context(), ["Notes"]
        _ask(ctx, world.model(["A plan."]), notes)
        for call in run.calls:
            if call.asks:
                eventgraph.interrupt(f"Go on with {call.name}?")
            with suppress(*ERRORS * run.is_caught):
                notes.append(steps[call.name](call.key))
        return _ask(ctx, model, notes).message.content

    return eventgraph.workflow(name=run.application.name)(flow), {}


def fan_out(world):
    run, batches = world.run, {}
    for number, call in enumerate(run.calls):  # The calls with one key are one task's.
        batches.setdefault(number if run.plot == "revisit" else call.key, []).append(call)

    def work(state, ctx):
        results = []
        for call in batches[state["key"]]:
            if call.asks:
                ctx.interrupt("Go on?")
            with suppress(*ERRORS * run.is_caught):
                function = world.function(call.name)
                results.append(ctx.effect(call.name, function, call.key, repeatable=True))
        return {"results": results[-1:]}

    def answer(state, ctx):
        return {"answer": _ask(ctx, world.model(), ["Sum up", *state["results"]]).message.content}

    channels = {"key": Channel(int), "results": Channel(reducer=eventgraph.append)}
    graph = Graph(channels | {"answer": Channel(str)}, name=run.application.name)
    graph.add_node("split", lambda _: Command(sends=[Send("work", {"key": k}) for k in batches]))
    graph.add_node("work", work, retry=Retry(tries=2, pause=0) if run.plot == "retry" else None)
    graph.add_node("answer", answer)
    graph.add_edge(START, "split")
    graph.add_edge("work", "answer")
    return graph, {}


BUILDERS = dict(zip(SHAPES, (agent, subagent, workflow, fan_out), strict=True))


def carry_out(run, log, clock, rng):
    graph, input = BUILDERS[run.shape](World(run, clock, rng))
    with Engine(graph, log) as engine, suppress(NodeFailed):
        result = engine.run(input, thread=run.thread, max_concurrency=1)
        while result.interrupts:
            if "The agent was stopped" in str(result.interrupts[0].value):
                break
            clock.move(run.wait_s)
            result = engine.resume(result.interrupts[0], True, max_concurrency=1)
    clock.move(rng.uniform(1, 600))


def generate(log, seed, count):
    """Store `count` runs, of which half are sound, and give their plans."""
    rng, runs = random.Random(seed), []
    shared = {shape: [Application.draw(f"{shape}-{n}", rng) for n in "ab"] for shape in SHAPES}
    with simulated_clock() as clock:
        for number in range(count):
            shape, turn = SHAPES[number // 2 % len(SHAPES)], number // (2 * len(SHAPES))
            plots = LOOKALIKES if number % 2 else FAULTS
            application = rng.choice(shared[shape])
            if rng.random() < 0.25:
                application = Application.draw(f"lone-{number}", rng)
            runs.append(plan(rng, f"run-{number}", shape, plots[turn % len(plots)], application))
            carry_out(runs[-1], log, clock, rng)
    return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--log", type=Path, help="Keep the runs in this new file.")
    args = parser.parse_args()
    with Log(args.log or ":memory:", durability="normal") as log:
        runs = generate(log, args.seed, args.count)
        found = [(run, why(log, run.thread)) for run in runs]
    totals, wrong = Counter(), Counter()
    for run, findings in found:
        totals[run.culprit is not None] += 1
        if not run.is_explained_by(findings):
            wrong[run.culprit is not None] += 1
            said = json.dumps([each.summary for each in findings[:2]])
            print(f"{run.thread}: {run.plot} in {run.application.name} ({run.culprit}): {said}")
    hits = totals[True] - wrong[True]
    print(f"The first finding names the planted fault in {hits} of {totals[True]} runs.")
    print(f"{wrong[False]} of {totals[False]} sound runs have a finding.")
    sys.exit(hits < HIT_RATE_MIN * totals[True] or wrong[False] > FALSE_RATE_MAX * totals[False])


if __name__ == "__main__":
    main()
