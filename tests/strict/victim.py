"""A strict agent that kills itself: `python -m tests.strict.victim DB URL POINT`."""

import sys
from contextlib import contextmanager

from eventgraph import Engine
from eventgraph.agents import create_react_graph
from eventgraph.models import OpenAIProvider
from eventgraph.strict import Stepper, StrictRuntimeProfile
from tests.agents.victim import die


@contextmanager
def build(db, url, reach):
    """`reach` hears of each point in the order of a call."""

    class Provider(OpenAIProvider):
        def complete(self, request, on_delta=None):
            reach("after the dispatch receipt")
            reply = super().complete(request, on_delta)
            reach("before the outcome receipt")
            return reply

    def hook(action):
        reach(action.point)

    provider = Provider(base_url=url, model="m", api_key="")
    with (
        StrictRuntimeProfile(provider, db, max_input_tokens=1000, hooks=[hook]) as profile,
        Engine(create_react_graph(profile.provider), profile.log) as engine,
    ):
        profile.attach(engine, owner=lambda _: reach("assembly") or "alice", stepper=Stepper())
        yield engine


if __name__ == "__main__":
    db, url, point = sys.argv[1:]
    with build(db, url, lambda reached: die() if reached == point else None) as engine:
        engine.run({"messages": "Go."}, thread="t")
