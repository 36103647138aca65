"""A typed agent against a real model."""

from dataclasses import dataclass

from eventgraph.agents import Reported, TypedAgent
from eventgraph.models import OpenAIProvider


@dataclass
class Person:
    name: str
    age: int


def test_a_typed_agent_reports(live_options, db):
    reader = TypedAgent("reader", "Finds the person in a text.", output=Person)
    with reader.bind(OpenAIProvider(**live_options, structured_output=True), db) as bound:
        outcome = bound.run("Ada is 36 years old. Give her name and age as JSON.", thread="t")
        assert isinstance(outcome, Reported), outcome
        assert outcome.report == Person("Ada", 36)
        assert outcome.usage.total_tokens > 0
