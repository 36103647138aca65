"""Random graphs. What a task does depends only on the state that it is given."""

import random
from contextlib import suppress
from itertools import repeat

from eventgraph import (
    END,
    START,
    Channel,
    Command,
    Context,
    Graph,
    Retry,
    Send,
    Usage,
    append,
    overwrite,
)
from eventgraph.agents import TypedAgent, create_react_graph, tool
from eventgraph.models import Message, Messages, ScriptedProvider, ToolCall
from tests.simulation.acts import ASYNC_ACTS, SYNC_ACTS, Acts, Swallowed
from tests.simulation.world import receipt

SCHEMA = {
    "turn": Channel(),
    "item": Channel(),
    "trail": Channel(reducer=append),
    "window": Channel(list, reducer=lambda old, new: (old + new)[-3:]),
    "page": Channel(reducer=overwrite),
}
SWALLOWED = "swallowed"
"""What a node writes after it has swallowed an error of the engine's. No state may ever have it."""
_PAGE = random.Random(0).randbytes(2100).hex()


def page_with(mark):
    """A large value that differs little from any other page."""
    return _PAGE[:2000] + mark + _PAGE[2000:]


class BadItem(Exception):
    """Where a graph has "skips", the first Send of each node always ends with it."""


def _fallback(state, error):
    """Any other error is an injected fault, or a refusal that the caller must see."""
    if not isinstance(error, BadItem):
        raise error
    return {"window": [f"without {state['item']}"]}


class Drawing:
    """`stage` is as for `Acts`. `features` names what was drawn, and `performed` what has run."""

    def __init__(self, rng, stage):
        self._rng, self._acts = rng, Acts(stage, seed := rng.random())
        self._did = self._acts.did
        self.features, self.performed = set(), self._acts.performed
        if seed < 1 / 3:
            self.features.add("large")
        elif 0.81 < seed < 0.88:
            self.features.add("memory")
        if 0.2 < seed < 0.4:
            self.features.add("skips")
        self._defers = int(seed * 1000) % 4 == 2
        self.graph = self._graph("g", depth=0)

    def _draws(self, feature, chance):
        if drawn := self._rng.random() < chance:
            self.features.add(feature)
        return drawn

    def _graph(self, path, depth):
        rng, graph = self._rng, Graph(SCHEMA)
        names = [f"n{n}" for n in range(rng.randint(1, 2) if depth else rng.randint(2, 4))]
        has_barrier = len(names) > 1 and self._draws("barrier", 0.4)
        worker = self._body(f"{path}/worker", depth + 1)
        on_error = _fallback if "skips" in self.features else None
        if on_error and isinstance(worker, Graph):
            self.features.add("skipped subgraph")
        graph.add_node("worker", worker, retry=Retry(pause=0), on_error=on_error)
        if has_barrier:
            join = self._node(f"{path}/join")
            if self._defers:
                self.features.add("defer")
            waits = {"defer": True} if self._defers else {"wait_for": names[:2]}
            graph.add_node("join", join, retry=Retry(pause=0), **waits)
        for index, name in enumerate(names):
            pauses = {
                f"interrupt_{w}": self._draws("breakpoint", 0.06) for w in ("before", "after")
            }
            sends = rng.randint(1, 3) if not depth and self._draws("sends", 0.25) else 0
            place = f"{path}/{name}"
            body = self._node(place, sends) if sends else self._body(place, depth)
            graph.add_node(name, body, retry=Retry(pause=0), **pauses)
            later = [*names[index + 1 :], END]
            graph.add_conditional_edges(name, lambda s, to=later: to[len(s["trail"]) % len(to)])
            if has_barrier and index < 2:
                graph.add_edge(name, "join")
        for name in names[: rng.randint(1, 2)]:
            graph.add_edge(START, name)
        return graph

    def _body(self, path, depth):
        if depth < 2 and self._draws("subgraph", 0.15):
            return self._graph(path, depth + 1)
        if not depth and self._draws("agent", 0.12):
            return self._agent(path)
        return self._node(path)

    def _node(self, path, sends=0):
        acts = self._rng.sample(SYNC_ACTS + ASYNC_ACTS, self._rng.choice([0, 1, 1, 2]))
        acts = list(dict.fromkeys(acts))

        def result(given, ctx):
            if "memory" in self.features:
                self._acts.remember(ctx, receipt("item", given))
            if (
                "skips" in self.features
                and path.startswith("g/worker")
                and given[1]["item"].endswith(".0")
            ):
                raise BadItem
            work = self._did(receipt("task", given))
            page = {"page": page_with(work[5:])} if "large" in self.features else {}
            return Command(
                update={"trail": [work], "window": [work[5:]], **page},
                sends=[Send("worker", {"item": f"{work[5:]}.{n}"}) for n in range(sends)],
            )

        def node(state, ctx):
            given = [path, dict(state)]
            with suppress(Swallowed):
                for act in acts:
                    given.append(self._acts.perform(act, ctx, receipt(act, given)))
                return result(given, ctx)
            return {"trail": [SWALLOWED]}

        async def async_node(state, ctx):
            given = [path, dict(state)]
            with suppress(Swallowed):
                for act in acts:
                    done = self._acts.perform(act, ctx, receipt(act, given))
                    given.append(await done if act in ASYNC_ACTS else done)
                return result(given, ctx)
            return {"trail": [SWALLOWED]}

        return node if set(ASYNC_ACTS).isdisjoint(acts) else async_node

    def _agent(self, path):
        """A ReAct agent with parallel tools, an approval and perhaps subagents, as a subgraph."""

        def pay(work: str) -> str:
            return self._did(work[::-1])

        def look(work: str, ctx: Context) -> str:
            ctx.progress("looking")
            return self._did(work[::-1])

        tools = [tool(pay, approval=self._draws("approval", 0.5)), tool(look, repeatable=True)]
        helper = TypedAgent("helper", "Helps.", prompt="helper", tools=tools)
        helpers = [helper] if self._draws("subagent", 0.5) else []
        plan = self._rng.sample(["pay", "look"], self._rng.randint(1, 2))
        delegations = self._rng.randint(1, 2) * len(helpers)

        def reply(request):
            said = [path, *(message.content for message in request.messages)]
            text = self._did(receipt("safe", said))
            if request.messages[-1].role == "tool":
                return text
            kinds = {"pay": "once", "look": "safe"}
            # Spelt backwards, a receipt can be an argument without seeming to be saved.
            calls = [(name, {"work": receipt(kinds[name], text)[::-1]}) for name in plan]
            if delegations and not request.messages[0].content.startswith("helper"):
                calls[1:] = [
                    ("task", {"subagent_type": "helper", "description": f"{text[5:]}.{n}"})
                    for n in range(delegations)
                ]
            return Message(
                "assistant", text, tool_calls=[ToolCall(*c, f"c{n}") for n, c in enumerate(calls)]
            )

        provider = ScriptedProvider(repeat(reply), usage=Usage(10, 5))
        graph = Graph(SCHEMA | {"messages": Channel(Messages, reducer=append)})
        graph.add_node("brief", lambda s: {"messages": receipt("brief", path, dict(s))})
        graph.add_node("react", create_react_graph(provider, tools, subagents=helpers))
        graph.add_node("report", lambda s: {"trail": [s["messages"][-1].content]})
        for source, target in [(START, "brief"), ("brief", "react"), ("react", "report")]:
            graph.add_edge(source, target)
        return graph
