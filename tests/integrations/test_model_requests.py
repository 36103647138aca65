"""The vendors' own SDKs on a recording client, in the three wire formats."""

import asyncio
import threading
from itertools import chain

import anthropic
import openai
import pytest

import eventgraph
from eventgraph import Engine, Log, NodeFailed, NodeProgress
from eventgraph.debug import redact, replay, what_if
from eventgraph.integrations.http import async_client, client
from eventgraph.models import Message, Reply, ToolCall, model_calls
from tests.integrations.flows import run_twice, then_asks
from tests.models.servers import ModelServer, Response, Says, error, stream, whole
from tests.stores import events_text

KEY = "sk-SECRET-0123456789"
SOON = {"retry-after-ms": "1"}


@pytest.fixture
def http():
    with client() as http:
        yield http


class Api:
    """One wire format through its SDK. `ask` gives the final message as data."""

    def __init__(self, name, http):
        self.name, self._http = name, http

    def ask(self, server, messages="Hi.", *, streams=False, retries=2, on_event=id, **body):
        options = {"api_key": KEY, "http_client": self._http, "max_retries": retries}
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        if self.name == "messages":
            sdk = anthropic.Anthropic(base_url=server.url.removesuffix("/v1"), **options).messages
            body |= {"messages": messages, "max_tokens": 99}
        elif self.name == "chat":
            sdk = openai.OpenAI(base_url=server.url, **options).chat.completions
            body |= {"messages": messages}
        else:
            sdk = openai.OpenAI(base_url=server.url, **options).responses
            body |= {"input": messages}
        if not streams:
            return sdk.create(model="m", **body).to_json()
        events = []
        for event in sdk.create(model="m", stream=True, **body):
            on_event(event)
            events.append(event.to_json())
        return "".join(events)


@pytest.fixture(params=["chat", "responses", "messages"])
def api(request, http):
    return Api(request.param, http)


@pytest.fixture
def chat(http):
    return Api("chat", http)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.sampled
def test_a_request_is_a_model_call_and_its_sdk_gets_the_same_again(api, any_engine, streams):
    with ModelServer(Says("Hello there.", [ToolCall("add", {"a": 1}, "c1")], (7, 3))) as server:
        graph = then_asks(lambda: api.ask(server, streams=streams))
        run_twice(engine := any_engine(graph))
    (call,) = model_calls(engine.log, "t")
    assert (call.request.model, call.request.messages) == ("m", (Message("user", "Hi."),))
    assert call.reply.message.content == "Hello there."
    assert call.reply.message.tool_calls == (ToolCall("add", {"a": 1}, "c1"),)
    assert call.reply.server == server.url
    assert engine.log.state("t").usage.total_tokens == 10
    assert replay(graph, engine.log, "t").ok


def test_tokens_arrive_while_the_server_is_still_writing(api, open_engine):
    has_arrived, waits = threading.Event(), []

    def slowly(request):
        response = Says("Hello there.")(request)
        *early, last = response.chunks

        def chunks():
            yield from early
            waits.append(has_arrived.wait(20))
            yield last

        return Response(chunks(), headers=response.headers)

    with ModelServer(slowly) as server:
        graph = then_asks(
            lambda: api.ask(server, streams=True, on_event=lambda _: has_arrived.set())
        )
        events = list(open_engine(graph).stream(thread="t"))
    assert waits == [True]
    assert "".join(e.value for e in events if isinstance(e, NodeProgress)) == "Hello there."


@pytest.mark.parametrize("is_async", [False, True])
def test_a_stream_that_is_closed_early_is_committed_whole(http, open_engine, is_async):
    asked = {"model": "m", "messages": [{"role": "user", "content": "Hi."}], "stream": True}

    def first():
        sdk = openai.OpenAI(base_url=server.url, api_key=KEY, http_client=http)
        with sdk.chat.completions.create(**asked) as chunks:
            return next(chunks).to_json()

    async def afirst():
        sdk = openai.AsyncOpenAI(base_url=server.url, api_key=KEY, http_client=async_client())
        async with sdk, await sdk.chat.completions.create(**asked) as chunks:
            return (await anext(chunks)).to_json()

    with ModelServer(Says("Hello there.")) as server:
        run_twice(engine := open_engine(then_asks(afirst if is_async else first)))
    assert [c.reply.message.content for c in model_calls(engine.log, "t")] == ["Hello there."]


@pytest.mark.parametrize("cut", [True, False])
def test_a_stream_that_broke_is_no_reply(api, open_engine, cut):
    def broken(request):
        response = Says("Hello there.")(request)
        kept = 2 if api.name == "chat" else len(response.chunks) - 3
        return Response(response.chunks[:kept], headers=response.headers, cut=cut)

    def ask():
        events = api.ask(server, streams=True)
        assert any(end in events for end in ('"stop"', "message_stop", "response.completed"))
        return events

    with ModelServer(broken, Says("Again.")) as server:
        engine = open_engine(then_asks(ask))
        with pytest.raises(NodeFailed):
            engine.run(thread="t")
        assert engine.recover("t").status == "interrupted"
    first, second = model_calls(engine.log, "t")
    assert first.reply is None
    assert "Hello there.".startswith(first.partial.content)
    assert second.reply.message.content == "Again."


@pytest.mark.parametrize("streams", [False, True])
def test_an_sdks_retries_are_not_made_again(api, db, streams):
    script = error(429, headers=SOON), error(500, headers=SOON), Says("One."), Says("Two.")
    with ModelServer(*script) as server:
        graph = then_asks(lambda: [api.ask(server, text, streams=streams) for text in "ab"])
        with Engine(graph, db) as engine:
            run_twice(engine)
    assert len(server.requests) == 4
    assert replay(graph, db, "t").ok


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.sampled
def test_recover_gets_past_recorded_errors_with_all_its_retries(api, db, streams):
    with ModelServer(Says("One."), *[error(500, headers=SOON)] * 5, Says("Two.")) as server:
        graph = then_asks(lambda: [api.ask(server, text, streams=streams) for text in "ab"])
        with Engine(graph, db) as engine:
            with pytest.raises(NodeFailed, match="500"):
                engine.run(thread="t")
            assert replay(graph, db, "t").ok
            assert engine.resume(engine.recover("t"), True).status == "completed"
    assert len(server.requests) == 7
    assert replay(graph, db, "t").ok


def test_a_fallback_after_an_error_is_kept(chat, db):
    def ask():
        try:
            return chat.ask(server, "First choice.", retries=0)
        except openai.RateLimitError as limited:
            return [limited.body, chat.ask(server, "Second choice.")]

    with (
        ModelServer(error(429, "slow down"), Says("Hi.")) as server,
        Engine(then_asks(ask), db) as engine,
    ):
        assert run_twice(engine)[0] == {"message": "slow down"}
    assert len(server.requests) == 2


def test_concurrent_calls_keep_their_replies_through_a_failure(open_engine):
    shared, is_down = async_client(), True

    def respond(request):
        text = request.json["messages"][0]["content"]
        return error(500, headers=SOON) if is_down and text == "b" else Says(text.upper())

    async def ask(text):
        sdk = openai.AsyncOpenAI(base_url=server.url, api_key=KEY, http_client=shared)
        messages = [{"role": "user", "content": text}]
        reply = await sdk.chat.completions.create(model="m", messages=messages)
        return reply.choices[0].message.content

    async def ask_all():
        return await asyncio.gather(*map(ask, "abc"))

    with ModelServer(otherwise=respond) as server:
        engine = open_engine(then_asks(ask_all))
        with pytest.raises(NodeFailed, match="500"):
            engine.run(thread="t")
        is_down = False
        assert engine.resume(engine.recover("t"), True).values["result"] == ["A", "B", "C"]
    assert len(server.requests) == 6


@pytest.mark.parametrize("vendor", [openai.OpenAI, anthropic.Anthropic])
def test_an_sdk_cannot_retry_a_request_in_doubt(http, db, vendor):
    over = threading.Event()

    def upload():
        sdk = vendor(base_url=server.url, api_key=KEY, http_client=http, timeout=0.2)
        return sdk.post("/batches", body={"n": 1}, cast_to=object)

    with ModelServer(otherwise=lambda _: over.wait(20) and whole({})) as server:
        with Engine(then_asks(upload), db) as engine:
            assert "ReadTimeout" in engine.run(thread="t").interrupt_value["reason"]
            assert len(list(engine.log.effects("t"))) == 1
        over.set()


@pytest.mark.parametrize(
    "refusal",
    [error(401, f"Bad key {KEY}"), stream([{"error": {"message": f"Bad key {KEY}"}}])],
    ids=["status", "event"],
)
def test_a_key_that_the_server_quotes_is_not_logged(chat, db, refusal):
    graph = then_asks(lambda: chat.ask(server, streams=True))
    with ModelServer(refusal) as server, Engine(graph, db) as engine:
        with pytest.raises(NodeFailed, match="Bad key"):
            engine.run(thread="t")
        assert "SECRET" not in events_text(engine.log)


def test_a_secret_that_was_streamed_in_pieces_can_be_redacted(chat, db):
    def ask():
        chat.ask(server, streams=True)
        return "Asked."

    with ModelServer(Says("Say open sesame now.")) as server, Engine(then_asks(ask), db) as engine:
        asked = engine.run(thread="t")
    with Log(db) as log:
        redact(log, "open sesame")
        assert "sesame" not in events_text(log)
    with Engine(then_asks(ask), db) as engine:
        assert engine.resume(asked, True).status == "completed"


def part(**fields):
    return [{"role": "user", "content": [fields]}]


@pytest.mark.parametrize(
    ("name", "asked"),
    [
        ("chat", lambda n: {"seed": n}),
        ("chat", lambda n: {"temperature": n}),
        ("chat", lambda n: {"messages": [{"role": "user", "content": "Hi.", "name": f"u{n}"}]}),
        ("chat", lambda n: {"messages": [{"role": ["system", "developer"][n], "content": "Hi."}]}),
        ("chat", lambda n: {"tools": [{"type": "function", "function": {"name": f"f{n}"}}]}),
        (
            "chat",
            lambda n: {
                "messages": part(type="input_audio", input_audio={"data": f"{n}", "format": "wav"})
            },
        ),
        (
            "chat",
            lambda n: {
                "messages": part(
                    type="image_url", image_url={"url": f"data:image/png;base64,AAA{n}"}
                )
            },
        ),
        ("chat", lambda n: {"extra_query": {"api-version": f"v{n}"}}),
        ("responses", lambda n: {"instructions": f"Be {n}."}),
        ("responses", lambda n: {"previous_response_id": f"r{n}"}),
        ("responses", lambda n: {"messages": [{"type": "item_reference", "id": f"i{n}"}]}),
        ("messages", lambda n: {"system": [{"type": "text", "text": f"Be {n}."}]}),
        ("messages", lambda n: {"extra_headers": {"anthropic-beta": f"b{n}"}}),
        (
            "messages",
            lambda n: {
                "messages": part(
                    type="image",
                    source={"type": "base64", "media_type": "image/png", "data": f"AAA{n}"},
                )
            },
        ),
    ],
)
def test_any_change_to_a_request_is_seen(http, db, name, asked):
    def flow(n):
        return then_asks(lambda: Api(name, http).ask(server, **asked(n)))

    with ModelServer(Says("Hi.")) as server, Engine(flow(0), db) as engine:
        run_twice(engine)
    assert len(server.requests) == 1
    assert replay(flow(1), db, "t").divergence.kind == "model_request"


def test_the_log_grows_linearly_with_chats_that_take_turns(api, tmp_path):
    @eventgraph.workflow
    def converse(turns: int):
        chats = [[], []]
        for turn in range(turns):
            messages = chats[turn % 2]
            messages.append({"role": "user", "content": f"Question {turn}. " * 30})
            api.ask(server, messages)
            messages.append({"role": "assistant", "content": f"Answer {turn}. " * 30})

    def size(turns):
        with Engine(converse, tmp_path / f"{turns}.db", durability="normal") as engine:
            engine.run({"turns": turns}, thread="t")
            return len(events_text(engine.log))

    with ModelServer(otherwise=Says("Hi.")) as server:
        assert size(24) < 2.2 * size(12)
    with Log(tmp_path / "24.db") as log:
        redact(log, "Question 3. Question")
        *_, last = model_calls(log, "t")
    assert last.request.messages[-2].content == "Answer 21. " * 30
    assert replay(converse, tmp_path / "24.db", "t").ok


@pytest.mark.parametrize("is_async", [False, True])
def test_a_stream_that_a_workflow_leaves_open_is_committed(http, open_engine, is_async):
    has_left = threading.Event()

    def slowly(request):
        response = Says("Hello there.")(request)
        first, *rest = response.chunks
        late = (chunk for chunk in rest if has_left.wait(20))
        return Response(chain([first], late), headers=response.headers)

    def peek():
        sdk = openai.OpenAI(base_url=server.url, api_key=KEY, http_client=http)
        messages = [{"role": "user", "content": "Hi."}]
        left_open.append(sdk.chat.completions.create(model="m", messages=messages, stream=True))
        next(left_open[-1])
        has_left.set()

    async def peek_on_thread():
        await asyncio.to_thread(peek)

    left_open, graph = [], eventgraph.workflow(peek_on_thread if is_async else peek)
    with ModelServer(slowly) as server:
        (engine := open_engine(graph)).run(thread="t")
    assert [c.reply.message.content for c in model_calls(engine.log, "t")] == ["Hello there."]
    assert replay(graph, engine.log, "t").ok


@pytest.mark.parametrize("streams", [False, True])
def test_a_what_if_gives_the_sdk_another_reply(api, db, streams):
    other = Reply(Message("assistant", "Goodbye.", [ToolCall("leave", {"door": 2}, "c9")]))
    graph = then_asks(lambda: api.ask(server, streams=streams))
    with ModelServer(Says("Hello.")) as server, Engine(graph, db) as engine:
        engine.run(thread="t")
        given = what_if(engine, "t", reply=other).interrupt_value
    assert all(word in given for word in ("Goodbye.", "leave", "door", "c9"))
    assert len(server.requests) == 1
