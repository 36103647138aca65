"""A reply has a size limit, however it is sent."""

import gzip
import sys
from itertools import chain, repeat

import pytest

from eventgraph import LimitExceeded, Usage
from eventgraph.models import BrokenReply, Message, Request
from eventgraph.models.anthropic import MessagesReader
from eventgraph.models.openai import ChatReader
from tests.capped import run_capped
from tests.models import wire
from tests.models.servers import Response, Says

FILLER = "x" * 2**14
BOMB = gzip.compress(b" " * 2**24) * 256  # 4 GiB, of which every 64 KiB sent hold 64 MiB.
GZIP = {"Content-Encoding": "gzip"}


def endless(start, again=None, **options):
    return Response(chain([start], repeat(again or FILLER.encode() * 16)), **options)


def growing_call():
    def call(**function):
        return wire.sse(wire.chunk(tool_calls=[{"index": 0, "function": function}]))

    return endless(call(name="f", arguments='{"a": "'), call(arguments=FILLER))


def growing_block():
    use = {"type": "tool_use", "id": "c", "name": "f"}
    *start, delta = map(wire.sse, wire.block_events([(use, {"partial_json": FILLER})])[:4])
    return endless(b"".join(start), delta)


TOO_MUCH = [
    ("OpenAI", lambda: endless(b'{"choices": "')),
    ("OpenAI", lambda: endless(b"data: ")),
    ("OpenAI", lambda: endless(b"<html>", status=502)),
    ("OpenAI", lambda: Response([gzip.compress(b"{"), BOMB], headers=GZIP)),
    ("OpenAI", lambda: Response([BOMB], 400, GZIP)),
    ("OpenAI", lambda: endless(b"", wire.sse(wire.chunk(content=" " * 2**14)))),
    ("OpenAI", growing_call),
    ("Anthropic", growing_block),
]

CALLING = """
import sys
from eventgraph import Engine, LimitExceeded, models
from tests.engines import chain

url, vendor = sys.argv[1:]

def ask(state, ctx):
    provider = getattr(models, f"{vendor}Provider")(model="m", base_url=url)
    return {"x": models.call_model(ctx, provider, "Hi").message.content}

with Engine(chain(ask=ask), ":memory:") as engine:
    try:
        engine.run(thread="t")
    except Exception as error:
        cause = error if isinstance(error, LimitExceeded) else error.__cause__
        assert isinstance(cause, LimitExceeded), repr(cause)
        print(cause.limit, engine.recover("t").values["x"])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces a cap on memory.")
@pytest.mark.parametrize(("vendor", "response"), TOO_MUCH)
@pytest.mark.long
def test_the_default_limit_holds_under_caps_and_the_thread_recovers(server, vendor, response):
    server.script += [response(), Says("Fine.")]
    printed = run_capped(CALLING, server.url, vendor, memory_mib=512, cpu_s=20)
    assert printed == [f"{128 * 2**20} Fine."]


@pytest.mark.parametrize("streamed", [False, True])
def test_the_limit_is_settable_and_exact(server, connect, complete, streamed):
    hi, on_delta = Request([Message("user", "Hi")]), [].append if streamed else None
    server.otherwise = Says("One two")
    complete(connect(), hi, on_delta)
    size = len(b"".join(Says("One two")(server.requests[0]).chunks))
    assert complete(connect(max_reply_bytes=size), hi, on_delta).message.content == "One two"
    with pytest.raises(LimitExceeded, match="max_reply_bytes") as caught:
        complete(connect(max_reply_bytes=size - 1), hi, on_delta)
    assert isinstance(caught.value, BrokenReply)
    assert (caught.value.limit, caught.value.retryable) == (size - 1, False)
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    ("reader", "reply"), [(ChatReader, wire.openai_reply), (MessagesReader, wire.anthropic_reply)]
)
def test_an_impossible_token_count_is_unreported(reader, reply):
    (reading := reader()).read_whole(reply("Hi", [], (-1, 2**70)))
    assert reading.finish().usage == Usage(None, None, None, None)
