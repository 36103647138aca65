"""A parent with three children, to be killed: `python -m tests.agents.subagents.victim LOG URL`."""

import sys

from eventgraph import Engine
from eventgraph.agents import create_react_graph
from eventgraph.models import OpenAIProvider
from tests.agents.scripts import GO
from tests.agents.subagents.cast import agent, pay, tick


def build(url):
    provider = OpenAIProvider(base_url=url, model="m", api_key="")
    subagents = [agent("quick"), agent("payer", tools=[pay]), agent("slow", tools=[tick])]
    return create_react_graph(provider, instructions="boss", subagents=subagents)


if __name__ == "__main__":
    with Engine(build(sys.argv[2]), sys.argv[1]) as engine:
        engine.run(GO, thread="t")
