"""Another library's requests and replies: any is recorded, and none with its password."""

import json
from urllib.parse import urlencode
from xml.sax.saxutils import escape

import httpx2

from eventgraph.core.codec.declared import shape_of
from eventgraph.integrations.http.credentials import Credentials
from eventgraph.integrations.http.formats import read_model_request
from eventgraph.integrations.http.replies import (
    ReplyParser,
    write_chat,
    write_messages,
    write_responses,
    written,
)
from eventgraph.integrations.http.requests import logged_request
from eventgraph.models import (
    AnthropicProvider,
    Media,
    Message,
    OpenAIProvider,
    OpenAIResponsesProvider,
    Reply,
    Request,
    ToolSpec,
)
from eventgraph.models.vendors import ApiDialect
from tests.fuzz import drawing
from tests.fuzz.seeds import for_seeds
from tests.fuzz.test_streams import FORMATS, body_of, draw_reply, said_in

URL = "http://localhost/v1"  # Nothing is sent.
WRITERS = list(zip([write_chat, write_messages, write_responses], FORMATS, strict=True))
PROVIDERS = [
    kind(base_url=URL, model="m")
    for kind in (OpenAIProvider, OpenAIResponsesProvider, AnthropicProvider)
]


def logged(**body):
    request = httpx2.Request("POST", URL, **body)
    request.read()
    return logged_request(request, Credentials(request))


def with_fields(form, fields):
    xml = "".join(f'<s:{name} a="1">{escape(text)}</s:{name}>' for name, text in fields.items())
    return [
        {"json": {"user": [fields]}},
        {"content": json.dumps(fields)},
        {"data": fields},
        {"content": urlencode(fields)},
        {"data": fields, "files": {"file": ("a.txt", b"text")}},
        {"data": fields, "files": {"file": ("a.bin", b"\xff")}},
        {"content": f"<login>{xml}</login>", "headers": {"content-type": "text/xml"}},
    ][form]


@for_seeds(100)
def test_a_password_in_any_body_is_left_out_and_the_other_fields_are_compared(rng):
    name = rng.choice(["password", "Password", "client_secret", "secretKey", "newPassword"])
    form, note = rng.randrange(7), drawing.text(rng)

    def log_of(secret, note):
        return logged(**with_fields(form, {"a": note, name: secret + drawing.text(rng), "z": note}))

    assert "SECRET" not in str(first := log_of("SECRET", note))
    assert first == log_of("other", note) != log_of("SECRET", note + "!")


def read_request(provider, body):
    sent = httpx2.Request("POST", URL + provider._path, content=json.dumps(body))
    return read_model_request(sent, Credentials(sent))


@for_seeds(300)
def test_a_model_request_is_read_as_it_was_written_and_a_damaged_one_can_be_stored(rng):
    (_, text, calls), *_ = draw_reply(rng)
    messages = [
        Message("system", "Be brief."),
        Message("user", text, media=[Media("image/png", b"\x89PNG\r\n")]),
        Message("assistant", text, calls),
        *(Message("tool", text, tool_call_id=call.id) for call in calls),
        Message("user", "Go on."),
    ]
    provider, tool = rng.choice(PROVIDERS), ToolSpec("a", "", {"type": "object"})
    body = provider._body(Request(messages, [tool], model="m"), ApiDialect(), stream=True)
    read = read_request(provider, body).request.messages
    assert read[:2] == tuple(messages[:2]) or read[1].media[0].detail == "auto"
    assert tuple(call for message in read for call in message.tool_calls) == calls
    body = json.loads(json.dumps(body))
    for _ in range(rng.randint(1, 3)):
        drawing.harm_data(rng, body)
    if asked := read_request(provider, body):
        shape_of(Request).encode(asked.request)


def parsed(rng, reader, body):
    parser = ReplyParser(reader())
    for chunk in drawing.cut(rng, body):
        parser.feed(chunk)
    return parser.finish()


@for_seeds(200)
def test_a_recorded_reply_is_read_and_written_again_and_a_damaged_one_can_be_stored(rng):
    said, events, reader = draw_reply(rng)
    reply = parsed(rng, reader, body_of(rng, events))
    assert said_in(reply) == said
    write, other = rng.choice(WRITERS)
    _, text = written(write, reply, is_streamed=rng.random() < 0.5)
    assert said_in(parsed(rng, other, text.encode()))[1:] == said[1:]
    drawing.harm_data(rng, events)
    body = body_of(rng, events)
    if damaged := parsed(rng, reader, rng.choice([body, drawing.harm_bytes(rng, body)])):
        shape_of(Reply).encode(damaged)
