"""Skipping the part of a conversation that was sent before changes nothing of what is sent."""

import random

from eventgraph.agents.conversation import SendableCache, sendable
from eventgraph.models import Message, ToolCall


def any_message(rng):
    calls = tuple(ToolCall("add", {}, id) for id in rng.sample("ab", rng.randrange(3)))
    result = Message("tool", "3", tool_call_id=rng.choice("ab"))
    return rng.choice([Message("user", "Go."), Message("assistant", tool_calls=calls), result])


def test_it_sends_what_a_full_pass_would():
    rng, cache, messages = random.Random(0), SendableCache(), []
    for _ in range(3000):
        kept = rng.choice([messages, sendable(messages), messages[: rng.randrange(8)]])
        messages = kept + [any_message(rng) for _ in range(rng.randrange(4))]
        assert cache.of(messages) == sendable(messages)


def test_it_sends_the_very_messages_that_it_was_given():
    """The log stores those as a reference to their channel."""
    cache, said = SendableCache(), Message("user", "Go.")
    cache.of([Message("user", "Go.")])
    assert cache.of([said])[0] is said
