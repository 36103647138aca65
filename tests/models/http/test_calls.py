"""What holds for a call in any format, through either driver."""

import asyncio
import gzip
import re
import subprocess
import sys
import threading
import zlib

import httpx
import pytest

from eventgraph.core.errors import InvalidArgument
from eventgraph.core.events import Usage
from eventgraph.models import BrokenReply, Delta, Message, Reply, Request, Settings, ToolCall
from tests.models.servers import Response, Says, whole

HI = Request([Message("user", "Hi")])


@pytest.mark.parametrize("streamed", [False, True])
def test_reply_is_the_same_streamed_or_not(server, connect, complete, streamed):
    text, calls = "One\u2028two\x85three 🙂", [ToolCall("f", {"n": 1}, "a"), ToolCall("g", {}, "b")]
    server.script.append(Says(text, calls))
    deltas = []
    reply = complete(connect(), on_delta=deltas.append if streamed else None)
    message = Message("assistant", text, calls)
    details = 0 if server.requests[0].api == "responses" else None
    assert reply == Reply(message, "tool_calls", "served", Usage(10, 5, details, details))
    assert len(deltas) == (4 if streamed else 0)


def test_deltas_arrive_while_the_server_is_still_writing(server, connect, complete):
    seen = threading.Event()

    def pause_until_seen(request):
        for chunk in Says("One two")(request).chunks:
            if b"two" in chunk and not seen.wait(30):
                return
            yield chunk

    server.script.append(lambda request: Response(pause_until_seen(request)))
    assert complete(connect(), on_delta=lambda delta: seen.set()).message.content == "One two"


@pytest.mark.parametrize("cut", [False, True], ids=["closed", "dropped"])
def test_stream_that_ends_anywhere_early_is_an_error(server, connect, complete, cut):
    server.script.append(Says("One two"))
    complete(connect(), on_delta=lambda delta: None)
    body = b"".join(Says("One two")(server.requests[0]).chunks)
    after_last_word = body.index(b"\n\n", body.index(b"two")) + 2
    for end in *range(0, after_last_word, 61), after_last_word:
        server.requests.clear()
        server.script.append(Response([body[:end]], cut=cut))
        with pytest.raises(BrokenReply) as caught:
            complete(connect(), on_delta=lambda delta: None)
        assert caught.value.retryable
        assert caught.value.maybe_accepted
        assert len(server.requests) == 1


def test_complete_reply_survives_a_dropped_connection(read):
    def without_last_mark(request):
        chunks = Says("Hi")(request).chunks
        return Response([c for c in chunks if not re.search(b"DONE|message_stop", c)], cut=True)

    reply = read(without_last_mark)
    assert reply.message.content == "Hi"


@pytest.mark.parametrize(
    "response",
    [Response([b"<html>Sign in</html>"]), whole({}), whole([1]), whole({"choices": 1, "usage": 1})],
)
def test_success_that_is_no_reply_is_an_error(read, response):
    with pytest.raises(BrokenReply):
        read(response)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("encoding", "pack"),
    [
        ("gzip", lambda chunks: [gzip.compress(b"".join(chunks))]),
        ("gzip", lambda chunks: map(gzip.compress, chunks)),
        ("Deflate", lambda chunks: [bytes([byte]) for byte in zlib.compress(b"".join(chunks))]),
        ("utf-8", lambda chunks: [b"\xef\xbb\xbf", *chunks]),
    ],
)
def test_packed_reply_is_unpacked(server, connect, streamed, encoding, pack):
    text, headers = "é" * 100_000 + " end", {"Content-Encoding": encoding}
    server.otherwise = lambda request: Response(pack(Says(text)(request).chunks), headers=headers)
    assert connect().complete(HI, [].append if streamed else None).message.content == text


def test_packing_that_was_not_asked_for_is_named(read):
    with pytest.raises(BrokenReply, match="packed as br"):
        read(Response([b"\x0b\x02\x80{}\x03"], headers={"Content-Encoding": "br"}))


@pytest.mark.parametrize("kind", [ValueError, httpx.ReadError])
def test_error_from_the_callback_ends_the_call(server, connect, complete, kind):
    def stop(delta):
        raise kind(delta.text)

    server.otherwise = Says("One two")
    with pytest.raises(kind, match="One"):
        complete(connect(), on_delta=stop)
    assert len(server.requests) == 1


def test_cancelling_closes_the_connection(server, connect):
    hung_up = threading.Event()

    def endless(request):
        try:
            yield from (c for c in Says("One two")(request).chunks if b"One" in c or b"start" in c)
            while True:
                yield b": still here\n\n"
        finally:
            hung_up.set()

    async def cancel_at_first_word():
        deltas = asyncio.Queue()
        call = asyncio.create_task(connect().acomplete(HI, deltas.put_nowait))
        assert await deltas.get() == Delta("One")
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call

    server.script.append(lambda request: Response(endless(request)))
    asyncio.run(cancel_at_first_word())
    assert hung_up.wait(30)


def test_one_provider_serves_overlapping_calls_on_several_loops(server, connect):
    provider, all_arrived = connect(), threading.Barrier(3, timeout=30)

    async def three_at_once():
        replies = await asyncio.gather(*(provider.acomplete(HI) for _ in range(3)))
        return sorted(reply.message.content for reply in replies)

    server.otherwise = lambda request: Says(str(all_arrived.wait()))
    for _ in range(3):
        assert asyncio.run(three_at_once()) == ["0", "1", "2"]


def test_prepared_request_holds_the_defaults_that_are_sent(connect, write):
    options = {"settings": Settings(temperature=1, max_tokens=9)}
    request = Request(HI.messages, settings=Settings(temperature=0), schema={})
    prepared = connect(**options).prepare(request)
    assert prepared == Request(HI.messages, (), Settings(temperature=0, max_tokens=9), "m")
    assert write(prepared) == write(request, **options)


def test_lone_surrogate_is_replaced_on_the_wire(write):
    assert "a?b" in str(write(Request([Message("user", "a\udc80b")])))


def test_request_that_is_not_json_is_not_sent(server, connect):
    with pytest.raises(InvalidArgument, match="JSON"):
        connect(settings=Settings(temperature=float("nan"))).complete(HI)
    assert not server.requests


def test_httpx_is_not_imported_until_a_call_needs_it():
    code = (
        "import sys, eventgraph.models as m;"
        "m.OpenAIProvider(model='m', base_url='http://127.0.0.1');"
        "assert 'httpx' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
