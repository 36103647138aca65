"""The support agent and the hand-over of the docs, against a real model."""

from eventgraph import Engine
from eventgraph.debug import replay
from eventgraph.models import OpenAIProvider
from tests.agents.samples import INPUTS, finish, sample


def test_the_support_agent_asks_refunds_and_gives_a_typed_answer(live_options, db):
    support = sample("support")
    graph = support.build(OpenAIProvider(**live_options, structured_output=True))
    with Engine(graph, db) as engine:
        paused = engine.run(INPUTS["support"], thread="t")
        assert paused.interrupt_value["arguments"] == {"dollars": 250}
        values = finish(engine, paused).values
        assert replay(graph, engine.log, "t").ok
    assert values["customer"] == support.Customer("Ada", 250)
    assert isinstance(values["structured_response"], support.Resolution)


def test_reception_hands_over_to_billing(live_options, db):
    graph = sample("desk").build(OpenAIProvider(**live_options))
    with Engine(graph, db) as engine:
        result = engine.run(INPUTS["desk"], thread="t", max_steps=12)
        assert replay(graph, engine.log, "t").ok
    assert (result.status, result.values["agent"]) == ("completed", "billing")
    assert result.execution_trace[-1] == "billing"
