"""A streamed reply is the same wherever it is cut. A damaged one is a reply or a `ModelError`."""

import gzip
import json

from msgspec.structs import astuple

from eventgraph.core.codec.declared import shape_of
from eventgraph.core.codec.wire import Reading
from eventgraph.models import ModelError, Reply, ToolCall
from eventgraph.models.anthropic import MessagesReader
from eventgraph.models.http.exchange import Endpoint, HttpExchange
from eventgraph.models.openai import ChatReader
from eventgraph.models.responses import ResponsesReader
from tests.fuzz import drawing
from tests.fuzz.drawing import cut, several
from tests.fuzz.seeds import for_seeds
from tests.models import wire

ENDPOINT = Endpoint("http://localhost", "/v1", {})  # Only named in errors: nothing is sent.


def openai_events(rng, thought, text, calls):
    if rng.random() < 0.5:
        events = [wire.chunk(content=p) for p in cut(rng, f"<think>{thought}</think>\n{text}")]
    else:
        events = [wire.chunk(reasoning_content=piece) for piece in cut(rng, thought)]
        events += [wire.chunk(content=piece) for piece in cut(rng, text)]
    indexes = rng.choice([range(len(calls)), [0] * len(calls), [None] * len(calls)])
    for index, call in zip(indexes, calls, strict=True):
        parts = [{"function": {"arguments": piece}} for piece in cut(rng, spelled(rng, call))]
        parts.insert(0, {"id": call.id, "function": {"name": call.name, "arguments": ""}})
        events += [wire.chunk(tool_calls=[{"index": index, **part}]) for part in parts]
    usage = {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 5}}
    return [*events, wire.chunk("stop"), usage, "[DONE]"]


def anthropic_events(rng, thought, text, calls):
    blocks = [
        [{"type": "thinking"}, *({"thinking": piece} for piece in cut(rng, thought))],
        [{"type": "text"}, *({"text": piece} for piece in cut(rng, text))],
    ]
    for call in calls:
        start = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
        blocks.append([start, *({"partial_json": p} for p in cut(rng, spelled(rng, call)))])
    return wire.block_events(blocks)


def responses_events(rng, thought, text, calls):
    summary = [{"type": "summary_text", "text": piece} for piece in cut(rng, thought)]
    reasoning = {"type": "reasoning", "id": "r", "summary": summary, "encrypted_content": "s"}
    return wire.item_events([reasoning, wire.said(text), *map(wire.called, calls)])


FORMATS = {
    ChatReader: (openai_events, wire.openai_reply),
    MessagesReader: (anthropic_events, wire.anthropic_reply),
    ResponsesReader: (responses_events, wire.responses_reply),
}


def spelled(rng, call):
    return json.dumps(call.arguments, ensure_ascii=rng.random() < 0.5)


def draw_reply(rng):
    """What the model said, the events that say it, and their reader."""
    arguments = several(rng, lambda: dict(several(rng, lambda: ("k", drawing.json_data(rng)))))
    calls = tuple(ToolCall(rng.choice("ab"), each, f"c{n}") for n, each in enumerate(arguments))
    said = drawing.text(rng), "A" + drawing.text(rng, [*drawing.MARKS, "</think>"]), calls
    reader = rng.choice(list(FORMATS))
    write, _ = FORMATS[reader]
    return said, write(rng, *said), reader


def body_of(rng, events):
    data = (
        event if event == "[DONE]" else json.dumps(event, ensure_ascii=False) for event in events
    )
    lines = (rng.choice(["data: ", "data:", ": ping\n\ndata: "]) + each + "\n\n" for each in data)
    return "".join(lines).replace("\n", rng.choice(["\n", "\r\n", "\r"])).encode()


def read(rng, reader, body, on_delta=None):
    headers = {}
    if rng.random() < 0.2:
        body, headers = gzip.compress(body, mtime=0), {"content-encoding": "gzip"}
    attempt = HttpExchange(ENDPOINT, reader(), on_delta, 2**20)
    attempt.begin(200, headers)
    for chunk in cut(rng, body):
        if not attempt.done:
            attempt.feed(chunk)
    return attempt.outcome()


def said_in(reply):
    return reply.message.reasoning, reply.message.content, reply.message.tool_calls


@for_seeds(300)
def test_a_reply_is_the_same_wherever_it_is_cut(rng):
    said, events, reader = draw_reply(rng)
    deltas = []
    reply = read(rng, reader, body_of(rng, events), deltas.append)
    assert ("".join(d.reasoning for d in deltas), "".join(d.text for d in deltas)) == said[:2]
    assert (said_in(reply), reply.usage.total_tokens) == (said, 15)


@for_seeds(300)
def test_a_stream_that_ends_early_never_passes_for_a_shorter_reply(rng):
    said, events, reader = draw_reply(rng)
    body = body_of(rng, events)
    outcome = read(rng, reader, body[: rng.randrange(len(body))])
    assert isinstance(outcome, ModelError) or said_in(outcome) == said


@for_seeds(600)
def test_a_damaged_stream_gives_a_model_error_or_a_reply_that_can_be_stored(rng):
    said, events, reader = draw_reply(rng)
    _, whole = FORMATS[reader]
    data = rng.choice([events, events, whole(*said[1:], (10, 5))])
    for _ in range(rng.randrange(4)):
        drawing.harm_data(rng, data)
    body = body_of(rng, data) if data is events else json.dumps(data).encode()
    outcome = read(rng, reader, drawing.harm_bytes(rng, body) if rng.random() < 0.3 else body)
    if not isinstance(outcome, ModelError):
        shape = shape_of(Reply)
        assert shape.decode(shape.encode(outcome), Reading()) == outcome
        assert all(0 <= (count or 0) < 2**63 for count in astuple(outcome.usage))
