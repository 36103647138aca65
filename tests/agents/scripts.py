"""Short ways to script a model, and to read what an agent did."""

from eventgraph.models import Message, ToolCall

GO = {"messages": "Go."}


def calls(*pairs):
    """A reply that calls each (name, arguments), with the ids c0, c1 and so on."""
    made = [ToolCall(name, arguments, f"c{n}") for n, (name, arguments) in enumerate(pairs)]
    return Message("assistant", tool_calls=made)


def results(messages):
    return [message for message in messages if message.role == "tool"]


def contents(messages):
    return [message.content for message in messages]


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b
