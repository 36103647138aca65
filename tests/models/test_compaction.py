import pytest

from eventgraph import InvalidArgument, Usage
from eventgraph.agents import create_react_graph
from eventgraph.models import Message, Reply, ScriptedProvider, compact_history
from eventgraph.strict import RecordedProfile
from tests.agents.scripts import add, calls, contents

SYSTEM = Message("system", "Be brief.")
CHAT = [Message(role, f"{role} {n} " * 20) for n in range(5) for role in ("user", "assistant")]
TWO_CALLS = calls(("add", {}), ("add", {}))
RESULTS = [Message("tool", "3", tool_call_id=call.id) for call in TWO_CALLS.tool_calls]


@pytest.mark.parametrize("options", [{}, {"max_tokens": 10, "recent_keep": 10}])
def test_no_model_is_called_within_budget_or_with_nothing_old(options):
    done = compact_history([SYSTEM, *CHAT], ScriptedProvider([]), **options)
    assert (done.compacted, done.messages) == (False, [SYSTEM, *CHAT])


def test_the_old_prefix_becomes_a_labelled_user_message():
    provider = ScriptedProvider(["They chatted."], usage=Usage(7, 2))
    done = compact_history([SYSTEM, *CHAT], provider, max_tokens=100)
    system, summary, *tail = done.messages
    assert (system, summary.role, tail) == (SYSTEM, "user", CHAT[4:])
    assert summary.content.startswith("[Summary")
    assert summary.content.endswith("They chatted.")
    assert (done.summarised, done.usage.total_tokens) == (4, 9)
    assert done.tokens_after < done.tokens_before
    asked = provider.requests[0].messages[-1].content
    assert [text in asked for text in ("user 1", "user 2", "Be brief.")] == [True, False, False]
    assert not compact_history(done.messages, provider, max_tokens=100).compacted


@pytest.mark.parametrize("recent_keep", [1, 2, 3])
@pytest.mark.parametrize("between", [[], [Message("user", "Hurry.")]])
def test_a_call_stays_with_its_results(recent_keep, between):
    tail = [TWO_CALLS, *between, *RESULTS]
    provider = ScriptedProvider(["Chat."])
    done = compact_history([*CHAT, *tail], provider, max_tokens=10, recent_keep=recent_keep)
    assert done.messages[1:] == tail


def test_a_call_whose_result_is_to_come_stays():
    provider = ScriptedProvider(["Chat."])
    done = compact_history([*CHAT, TWO_CALLS], provider, max_tokens=10, recent_keep=0)
    assert done.messages[1:] == [TWO_CALLS]


@pytest.mark.parametrize(("text", "stop"), [(" ", "end"), ("They", "length"), ("No.", "refusal")])
def test_an_unusable_summary_replaces_nothing(text, stop):
    provider = ScriptedProvider([Reply(Message("assistant", text), stop)])
    done = compact_history(CHAT, provider, max_tokens=10)
    assert (done.messages, done.compacted) == (CHAT, False)


def test_react_compacts_durably(open_engine):
    provider = ScriptedProvider(["They chatted.", OSError("down"), "Hello."], usage=Usage(1, 1))
    engine = open_engine(create_react_graph(provider, [add], compact_at=100))
    with pytest.raises(Exception, match="down"):
        engine.run({"messages": [*CHAT, "Hi."]}, thread="t")
    result = engine.recover("t")
    messages = result.values["messages"]
    assert messages[0].content.endswith("They chatted.")
    assert contents(messages[1:]) == [*contents(CHAT[5:]), "Hi.", "Hello."]
    assert list(provider.requests[-1].messages) == messages[:-1]
    assert result.usage.total_tokens == 4


def test_a_profile_is_never_compacted():
    profile = RecordedProfile(ScriptedProvider([]), ":memory:")
    with profile, pytest.raises(InvalidArgument, match="trims nothing"):
        create_react_graph(profile.provider, compact_at=100)
    with pytest.raises(InvalidArgument, match="raw provider"):
        compact_history(CHAT, profile.provider, max_tokens=10)


@pytest.mark.parametrize("messages", ["Hello.", {"role": "user", "content": "Hello."}, SYSTEM])
def test_one_message_is_not_taken_for_a_conversation(messages):
    with pytest.raises(InvalidArgument, match="list of messages"):
        compact_history(messages, ScriptedProvider([]))
