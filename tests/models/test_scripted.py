import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from eventgraph.core.errors import InvalidArgument
from eventgraph.core.events import Usage
from eventgraph.models import (
    Message,
    Provider,
    Reply,
    Request,
    ScriptedProvider,
    ScriptExhausted,
    Thought,
    ToolCall,
)


def ask(text):
    return Request([Message("user", text)])


@pytest.mark.parametrize(
    "entry",
    [
        "Hello",
        {"content": "Hello"},
        Message("assistant", "Hello"),
        Reply(Message("assistant", "Hello")),
        lambda request: request.messages[-1].content,
    ],
)
def test_each_kind_of_entry_gives_its_reply(complete, entry):
    reply = complete(ScriptedProvider([entry]))
    assert reply == Reply(Message("assistant", "Hello"), "end", "scripted")
    assert reply.usage.total_tokens is None


def test_exception_is_raised_and_the_script_goes_on_to_its_end(complete):
    provider = ScriptedProvider([KeyError("boom"), "Fine."], usage=Usage(3, 4))
    with pytest.raises(KeyError, match="boom"):
        complete(provider)
    assert complete(provider).usage.total_tokens == 7
    with pytest.raises(ScriptExhausted, match="call 3"):
        complete(provider)
    assert [request.model for request in provider.requests] == ["scripted"] * 3


def test_reply_is_streamed_by_the_word(complete):
    message = Message("assistant", "One  two\n", thoughts=[Thought("Hm.")])
    deltas = []
    complete(ScriptedProvider([message]), on_delta=deltas.append)
    assert [delta.reasoning or delta.text for delta in deltas] == ["Hm.", "One", "  two", "\n"]


def test_threads_each_take_one_entry_in_the_order_of_the_record():
    provider = ScriptedProvider(str(n) for n in itertools.count())
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(provider.complete, [ask(str(n)) for n in range(200)]))
    taken_by = [provider.requests[int(reply.message.content)] for reply in replies]
    assert [request.messages[0].content for request in taken_by] == [*map(str, range(200))]


def test_bare_string_is_not_a_script():
    with pytest.raises(InvalidArgument, match="list of entries"):
        ScriptedProvider("Hello")


def test_made_ids_are_stable_on_replay_and_differ_between_turns():
    def ids_of_three_turns():
        provider = ScriptedProvider(itertools.repeat(ToolCall("ping")))
        messages = [Message("user", "Go")]
        for _ in range(3):
            message = provider.complete(Request(messages)).message
            result = Message("tool", "pong", tool_call_id=message.tool_calls[0].id)
            messages = [messages[0], message, result]  # As if older turns had been summarised.
            yield result.tool_call_id

    ids = list(ids_of_three_turns())
    assert len(set(ids)) == 3
    assert ids == list(ids_of_three_turns())


def test_own_provider_needs_one_method(complete):
    class Echo(Provider):
        def complete(self, request, on_delta=None):
            return Reply(Message("assistant", request.messages[-1].content))

    assert complete(Echo()).message.content == "Hello"
