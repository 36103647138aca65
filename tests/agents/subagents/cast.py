"""Agents and models for these tests. A model answers by what it is asked, in whatever order."""

import asyncio
from dataclasses import dataclass
from itertools import repeat

from eventgraph import Usage
from eventgraph.agents import TypedAgent, tool
from eventgraph.models import ScriptedProvider
from tests.agents.scripts import calls, contents, results

ONE_CALL = Usage(10, 5)


@dataclass
class Topic:
    name: str
    words: int = 10


@dataclass
class Finding:
    text: str
    score: int


@tool(approval=True)
def pay(amount: int) -> str:
    return f"paid {amount}"


def tick() -> str:
    return "tock"


def agent(id, **options):
    """Its prompt is its id, which is how `model` knows it."""
    return TypedAgent(id, f"The {id}.", prompt=id, **options)


def model(**scripts):
    """Gives the agent with each prompt its script's entry for the number of replies so far."""

    def answer(request):
        script = scripts[request.messages[0].content.partition("\n")[0]]
        replies = sum(message.role == "assistant" for message in request.messages)
        entry = script[min(replies, len(script) - 1)]
        return entry(request) if callable(entry) else entry

    return ScriptedProvider(repeat(answer), usage=ONE_CALL)


def asked(provider, id):
    return [r for r in provider.requests if r.messages[0].content.partition("\n")[0] == id]


def tasks(*ids):
    return calls(*(("task", {"subagent_type": id, "description": f"Do {id}."}) for id in ids))


def echo(request):
    """Reports the results of its tools."""
    return " | ".join(contents(results(request.messages)))


def failing_once(then):
    errors = [OSError("the line is down")]
    return lambda _request: errors.pop() if errors else then


class Awaited:
    """A `BoundAgent`'s async calls, for a plain test."""

    def __init__(self, bound):
        self._bound, self.log, self.graph = bound, bound.log, bound.graph

    def __getattr__(self, name):
        return lambda *args, **kwargs: asyncio.run(
            getattr(self._bound, f"a{name}")(*args, **kwargs)
        )
