"""A secret that was streamed is removed, whatever stands between its pieces."""

import json
from contextlib import suppress
from itertools import zip_longest

import httpx2
import pytest

from eventgraph import Engine
from eventgraph.core.codec.untyped import plain
from eventgraph.core.events import Progressed
from eventgraph.debug import redact, replay, verify
from eventgraph.debug.redaction import REDACTED
from eventgraph.integrations.http import client
from tests.engines import chain
from tests.integrations.flows import then_asks
from tests.models.servers import ModelServer, Response
from tests.stores import events_text

SECRET = "sk-Zq81xWv47KpL09mNb3Tc"


def tokens(text, size):
    return [text[start : start + size] for start in range(0, len(text), size)]


def progress_after_redaction(db, values):
    def stream(state, ctx):
        for value in values:
            ctx.progress(value)

    with Engine(chain(stream=stream), db, durability="normal") as engine:
        engine.run(thread="t")
        redact(engine.log, SECRET)
        events = (entry.event for entry in engine.log.events("t"))
        return [plain(value) for e in events if type(e) is Progressed for value in e.values]


@pytest.mark.parametrize(("size", "other_size"), [(1, 1), (3, 3), (2, 5), (7, 4)])
@pytest.mark.parametrize("other", ["Nothing but plain news here.", f"({SECRET})"])
def test_replies_that_stream_side_by_side(db, size, other, other_size):
    pairs = zip_longest(tokens(f"<{SECRET}>", size), tokens(other, other_size), fillvalue="")
    left = progress_after_redaction(db, [token for pair in pairs for token in pair])
    texts = ["".join(left[n::2]).replace(REDACTED, "") for n in (0, 1)]
    assert texts == ["<>", other.replace(SECRET, "")]


def test_pieces_under_different_keys(db):
    values = [{"reasoning": f"Keys: {SECRET[:7]}"}, SECRET[7:15], {"text": f"{SECRET[15:]}."}]
    expected = [{"reasoning": f"Keys: {REDACTED}"}, REDACTED, {"text": f"{REDACTED}."}]
    assert progress_after_redaction(db, values) == expected


def test_a_stream_that_broke_off_within_it(db):
    assert set(progress_after_redaction(db, tokens(SECRET[:-3], 4))) == {REDACTED}


def test_words_around_it_and_a_key_that_only_begins_alike_stay(db):
    before, after = ["keys", " sk-Zq", "77"], [" cats", "cats"]
    left = progress_after_redaction(db, [*before, SECRET[:9], SECRET[9:-1], "c", *after])
    assert left == [*before, *[REDACTED] * 3, *after]


WRAPPERS = {
    "events": lambda token: f"event: a\r\ndata: {json.dumps({'id': 'x', 'text': token})}\r\n\r\n",
    "plain events": lambda token: f"data: {token}\n\n",
    "lines": lambda token: json.dumps({"message": {"content": token}}) + "\n",
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("is_cut", [False, True])
@pytest.mark.parametrize("secret", [SECRET, 'Qz"7\\Xy9 Kp0Lw'])
def test_a_recorded_response_that_has_it_token_by_token(db, wrapper, is_cut, secret):
    def read():
        with suppress(httpx2.RequestError):
            http.get(server.url)
        return "Read."

    wrap, pieces = WRAPPERS[wrapper], tokens(secret, 5)
    body = Response([wrap(token).encode() for token in ("Use ", *pieces, ".")], cut=is_cut)
    with ModelServer(body) as server, client() as http, Engine(then_asks(read), db) as engine:
        engine.run(thread="t")
        redact(engine.log, secret)
        (effect,) = engine.log.effects("t")
        response = plain(effect.end.error.attributes["response"]) if is_cut else effect.result
        assert response["text"] == "".join(map(wrap, ["Use ", *[REDACTED] * len(pieces), "."]))
        assert pieces[1] not in events_text(engine.log)
        assert verify(engine.log).ok
        assert replay(then_asks(read), engine.log, "t").ok
