"""SIGKILL at each point in the order of a call, against a server that counts requests."""

import signal
from contextlib import contextmanager

import pytest

from eventgraph import Engine
from eventgraph.agents import create_react_graph
from eventgraph.models import OpenAIProvider
from eventgraph.strict import Stepper, StrictRuntimeProfile
from tests.models.servers import Response
from tests.processes import calling, die
from tests.strict.hosts import verdicts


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


def die_at(point, db, url):
    with build(db, url, lambda reached: die() if reached == point else None) as engine:
        engine.run({"messages": "Go."}, thread="t")


@pytest.mark.parametrize(
    ("point", "arrived", "in_doubt"),
    [
        ("assembly", 0, False),
        ("before_model", 0, False),
        ("after the dispatch receipt", 0, True),
        ("inside the server", 1, True),
        ("before the outcome receipt", 1, True),
        ("after_model", 1, False),
    ],
)
@pytest.mark.sampled
def test_no_crash_causes_a_silent_second_send(server, db, point, arrived, in_doubt):
    if point == "inside the server":
        server.script.append(lambda _request: victim.kill() or Response(status=None))
    with calling(die_at, point, db, server.url) as victim:
        assert victim.wait(120) == -signal.SIGKILL
    assert len(server.requests) == arrived

    reached = []
    with build(db, server.url, reached.append) as engine:
        result = engine.recover("t")
        assert result.interrupted == in_doubt
        if in_doubt:
            assert len(server.requests) == arrived
            result = engine.resume("t", "retry")
        assert result.output["final_response"] == "Done."
        assert len(server.requests) == (arrived + 1 if in_doubt else 1)
        assert reached[-1] == "after_model"
        assert verdicts(engine.log) == ["verified"] * (1 + in_doubt)
