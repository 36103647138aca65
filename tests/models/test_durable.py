"""The durable model call, and reading it back from the log."""

import threading
from typing import TypedDict

import pytest

from eventgraph import (
    Engine,
    InvalidValue,
    Log,
    NodeFailed,
    NodeProgress,
    RunCancelled,
    RunControl,
    Usage,
    UsageAccumulator,
)
from eventgraph.models import (
    Message,
    Messages,
    OpenAIProvider,
    Provider,
    Reply,
    Request,
    ScriptedProvider,
    Settings,
    Thought,
    ToolCall,
    ToolSpec,
    acall_model,
    call_model,
    model_calls,
)
from eventgraph.strict import audit
from tests.engines import chain, parallel
from tests.models.servers import Response, Says
from tests.models.wire import openai_events, sse

HELLO = {"messages": "Hello"}


class Chat(TypedDict):
    messages: Messages


@pytest.fixture(params=["call_model", "acall_model"])
def asking(request):
    """Builds a graph of one node that asks `provider`, then calls `then` and stores the reply."""

    def build(provider, prompt=None, then=lambda: None, **options):
        def ask(state, ctx):
            reply = call_model(ctx, provider, prompt or state["messages"], **options)
            then()
            return {"messages": reply.message}

        async def aask(state, ctx):
            reply = await acall_model(ctx, provider, prompt or state["messages"], **options)
            then()
            return {"messages": reply.message}

        return chain(Chat, ask=ask if request.param == "call_model" else aask)

    return build


def failing_once():
    errors = [RuntimeError("after the reply")]

    def then():
        if errors:
            raise errors.pop()

    return then


@pytest.mark.parametrize(
    "said",
    [
        "Hi",
        ["Hi"],
        {"role": "user", "content": "Hi"},
        [{"role": "user", "content": "Hi"}],
        [("user", "Hi")],
        Message("user", "Hi"),
    ],
)
def test_channel_and_prompt_take_every_form_of_message(open_engine, asking, said):
    provider = ScriptedProvider(["Yes?"])
    result = open_engine(asking(provider, said)).run({"messages": said})
    assert result.values["messages"] == [Message("user", "Hi"), Message("assistant", "Yes?")]
    assert provider.requests[0].messages == (Message("user", "Hi"),)


def test_malformed_message_is_refused_as_input(open_engine):
    engine = open_engine(chain(Chat, idle=lambda state: None))
    with pytest.raises(InvalidValue, match="'usr'"):
        engine.run({"messages": [{"role": "usr", "content": "Hi"}]})


def test_reply_is_paid_for_and_counted_once_across_a_failure(open_engine, asking):
    provider = ScriptedProvider(["Once."], usage=Usage(7, 3))
    engine, spent = open_engine(asking(provider, then=failing_once())), UsageAccumulator()
    with pytest.raises(NodeFailed):
        engine.run(HELLO, thread="t", usage=spent)
    assert spent.total_tokens == 10
    result = engine.recover("t", usage=spent)
    assert result.values["messages"][-1].content == "Once."
    assert (result.usage.total_tokens, spent.total_tokens, len(provider.requests)) == (10, 10, 1)


def test_fresh_asks_again(open_engine, asking):
    graph = asking(ScriptedProvider(["Bad.", "Good."]), then=failing_once(), key="draft")
    engine = open_engine(graph)
    with pytest.raises(NodeFailed):
        engine.run(HELLO, thread="t")
    assert engine.recover("t", fresh=["draft"]).values["messages"][-1].content == "Good."


@pytest.mark.parametrize(
    ("stream", "expected"), [(True, [{"reasoning": "Hm."}, "Two", " words"]), (False, [])]
)
def test_tokens_are_progress(open_engine, asking, stream, expected):
    provider = ScriptedProvider([Message("assistant", "Two words", thoughts=[Thought("Hm.")])])
    events = open_engine(asking(provider, stream=stream)).stream(HELLO)
    assert [event.value for event in events if isinstance(event, NodeProgress)] == expected


def test_log_gives_the_exact_request_and_reply_but_no_key(open_engine, asking, server, db):
    provider = OpenAIProvider(
        base_url=server.url, model="m", api_key="sk-hush", settings=Settings(temperature=0.5)
    )
    server.script.append(Says("Adding.", [ToolCall("add", {"a": [1]}, "c1")]))
    request = Request([Message("user", "Hi")], [ToolSpec("add", "Add.", {})], Settings(stop="x"))
    engine = open_engine(asking(provider, request))
    result = engine.run(thread="t")
    engine.close()

    with Log(db, readonly=True) as log:
        (call,) = model_calls(log, "t")
        assert call.request == provider.prepare(request)
        assert (call.node, call.step, call.error, call.partial) == ("ask", 1, None, None)
        assert call.reply.message == result.values["messages"][-1]
        assert call.reply.usage == result.usage
    assert b"sk-hush" not in db.read_bytes()


def test_calls_from_a_users_provider_get_ids(open_engine, asking):
    class Careless(Provider):
        def complete(self, request, on_delta=None):
            return Reply(Message("assistant", tool_calls=[ToolCall("a"), ToolCall("b")]))

    reply = open_engine(asking(Careless())).run(HELLO).values["messages"][-1]
    assert len({call.id for call in reply.tool_calls} - {""}) == 2


def test_calls_to_a_users_sync_provider_all_overlap(open_engine):
    together = threading.Barrier(40)
    provider = ScriptedProvider([lambda request: str(together.wait(30))] * together.parties)

    async def ask(state, ctx):
        return {"messages": (await acall_model(ctx, provider, "Hi")).message}

    graph = parallel(Chat, **{f"ask{n}": ask for n in range(together.parties)})
    assert len(open_engine(graph).run().values["messages"]) == together.parties


def broken_off(server, wait=lambda: None):
    """A provider whose reply stops, after `wait`, with its text sent but not its end."""

    def chunks():
        for event in openai_events("Half a thought", (), (1, 1)):
            if event["choices"][0].get("finish_reason"):
                return wait()
            yield sse(event)

    server.script.append(Response(chunks(), headers={"Content-Type": "text/event-stream"}))
    return OpenAIProvider(base_url=server.url, model="m", api_key="")


def test_text_before_a_failure_is_kept_as_partial(open_engine, asking, server):
    engine = open_engine(asking(broken_off(server)))
    with pytest.raises(NodeFailed):
        engine.run(HELLO, thread="t")
    server.script.append(Says("Whole."))
    assert [m.content for m in engine.recover("t").values["messages"]] == ["Hello", "Whole."]

    failed, whole = model_calls(engine.log, "t")
    assert failed.partial == Message("assistant", "Half a thought", partial=True)
    assert (failed.reply, failed.error.type, whole.partial) == (None, "BrokenReply", None)
    (record,) = [e.event for e in engine.log.events("t") if e.event.type == "extension"]
    assert record.data == {"role": "assistant", "content": "Half a thought", "partial": True}


def test_text_before_a_cancel_is_kept_as_partial(open_engine, asking, server):
    over, control, seen = threading.Event(), RunControl(), []
    engine = open_engine(asking(broken_off(server, lambda: over.wait(30))))

    def watch():
        for event in engine.stream(HELLO, thread="t", control=control):
            if isinstance(event, NodeProgress):
                seen.append(event.value)
                control.cancel()

    with pytest.raises(RunCancelled):
        watch()
    over.set()
    (call,) = model_calls(engine.log, "t")
    assert call.partial == Message("assistant", "".join(seen), partial=True)


@pytest.mark.parametrize("value", ["sedan", {"messages": []}])
def test_a_plain_effect_with_a_model_request_argument_is_no_model_call(db, value):
    def order(state, ctx):
        ctx.effect("order", lambda model_request: "ordered", model_request=value)
        call_model(ctx, ScriptedProvider(["Hi"]), "Hello")

    with Engine(chain({}, order=order), db) as engine:
        engine.run({}, thread="t")
        assert [call.reply.message.content for call in model_calls(engine.log, "t")] == ["Hi"]
        assert len(list(audit(engine.log, "t"))) == 1
