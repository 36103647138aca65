"""A node's `Retry` and a server's `Retry-After`."""

import pytest

from eventgraph import START, Graph, NodeFailed, Retry
from eventgraph.models import ErrorResponse, ScriptedProvider, call_model


def graph_of(retry_after, retry, *, wraps=False):
    busy = ErrorResponse("Slow down.", status=429, retryable=True, retry_after=retry_after)
    provider = ScriptedProvider([busy, "Hello."])

    def greet(state, ctx):
        try:
            call_model(ctx, provider, "Hi")
        except ErrorResponse as error:
            if wraps:
                raise RuntimeError("No greeting.") from error
            raise

    graph = Graph({})
    graph.add_node("greet", greet, retry=retry)
    graph.add_edge(START, "greet")
    return graph


@pytest.mark.parametrize("wraps", [False, True])
@pytest.mark.parametrize(("asked", "waited"), [(0.05, 0.05), (0.001, 0.01), (None, 0.01)])
def test_the_wait_is_the_longer_of_the_two(open_engine, asked, waited, wraps):
    engine = open_engine(graph_of(asked, Retry(pause=0.01, max_pause=0.02), wraps=wraps))
    engine.run(thread="t")
    events = [entry.event for entry in engine.log.scan("t")]
    assert [event.pause for event in events if event.type == "retry"] == [waited]


def test_a_wait_past_the_bound_fails_the_node_and_says_why(open_engine):
    engine = open_engine(graph_of(3600, Retry()))
    with pytest.raises(NodeFailed):
        engine.run(thread="t")
    assert "a wait of 3,600 s" in engine.log.state("t").error.traceback
    assert engine.recover("t").status == "completed"
