import socket
import threading
import time
from email.utils import formatdate
from functools import partial

import pytest

from eventgraph.agents import create_react_graph
from eventgraph.debug import replay
from eventgraph.models import ConnectionFailed, ErrorResponse, Message, Request, model_calls
from eventgraph.models.http import transport
from tests.models.servers import Response, Says, error, whole
from tests.stores import events_text

HANG_UP = Response(status=None)


@pytest.fixture
def waits(monkeypatch):
    """The seconds that the drivers ask to sleep, without the sleeping."""
    waits = []

    async def sleep(seconds):
        waits.append(seconds)

    monkeypatch.setattr(transport, "send", partial(transport.send, sleep=waits.append))
    monkeypatch.setattr(transport, "asend", partial(transport.asend, sleep=sleep))
    return waits


def test_passing_failures_are_retried_with_growing_waits(server, connect, complete, waits):
    server.script += [error(408), error(429), error(500), error(529), HANG_UP, Says("Fine.")]
    assert complete(connect(retries=5, backoff=1)).message.content == "Fine."
    assert [2**n / 2 <= wait <= 2**n for n, wait in enumerate(waits)] == [True] * 5
    assert len({request.body for request in server.requests}) == 1


@pytest.mark.parametrize(
    ("headers", "wait_s"),
    [
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "7", "Retry-After-Ms": "250"}, 0.25),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        ({"Retry-After": "-1"}, 0),
        ({"Retry-After": "nan"}, 0),
        ({"Retry-After": "soon"}, 0),
    ],
)
def test_retry_after_sets_the_wait(server, read, waits, headers, wait_s):
    server.script.append(error(429, headers=headers))
    read(Says("Fine."))
    assert waits == [wait_s]


def test_long_retry_after_is_left_to_the_caller(read, waits):
    tomorrow = formatdate(time.time() + 86_400, usegmt=True)
    with pytest.raises(ErrorResponse) as caught:
        read(error(429, headers={"Retry-After": tomorrow}))
    assert caught.value.retry_after > 80_000
    assert not waits


@pytest.mark.parametrize(
    "response",
    [
        error(400, "Too long."),
        whole({"error": "Too long."}, 401),
        whole({"object": "error", "message": "Too long."}, 404),
        whole({"detail": "Too long."}, 422),
        whole([{"error": {"message": "Too long."}}], 403),
        Response([b"Too long."], 413, cut=True),
        Response([b"Too long."], 307, {"Location": "/elsewhere"}),
    ],
)
def test_refusal_says_what_the_server_said_and_is_final(server, read, response):
    with pytest.raises(ErrorResponse, match=rf"(?m){response.status}: Too long\.$") as caught:
        read(response)
    assert not caught.value.retryable
    assert not caught.value.maybe_accepted
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("first", "maybe_accepted"), [(error(429), False), (error(504), True), (HANG_UP, True)]
)
def test_doubt_about_any_attempt_is_doubt_about_the_call(server, read, first, maybe_accepted):
    server.script += [first, error(429)]
    with pytest.raises(ErrorResponse) as caught:
        read(error(429))
    assert (caught.value.attempts, caught.value.maybe_accepted) == (3, maybe_accepted)
    assert caught.value.retryable


def test_refused_connection_is_provably_not_accepted(connect, complete):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        provider = connect(base_url=f"http://127.0.0.1:{unheard.getsockname()[1]}")
        with pytest.raises(ConnectionFailed, match="Cannot connect") as caught:
            complete(provider)
    assert (caught.value.attempts, caught.value.maybe_accepted) == (3, False)


def test_silent_server_may_be_at_work_so_is_not_asked_again(server, connect, complete):
    release = threading.Event()
    server.otherwise = lambda request: release.wait(30) and HANG_UP
    with pytest.raises(ConnectionFailed, match="ReadTimeout") as caught:
        complete(connect(timeout=0.3))
    release.set()
    assert (caught.value.attempts, caught.value.maybe_accepted) == (1, True)


def test_without_retries_sends_once_and_leaves_the_original_alone(server, connect, complete):
    server.otherwise = error(503)
    provider = connect()
    for caller, total in (provider.without_retries(), 1), (provider, 4):
        with pytest.raises(ErrorResponse):
            complete(caller)
        assert len(server.requests) == total


SPENT = {"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}}
NO_CREDIT = {"type": "insufficient_quota", "code": "credit_balance_exhausted"}


@pytest.mark.parametrize(
    ("response", "attempts"),
    [
        (error(409), 3),
        (error(400, headers={"X-Should-Retry": "true"}), 3),
        (error(503, headers={"X-Should-Retry": "false"}), 1),
        (whole({"error": SPENT}, 429), 1),
        (whole({"error": NO_CREDIT}, 429), 1),
        (whole({"error": NO_CREDIT}, 429, {"Retry-After": "0"}), 3),
        (whole({"error": {"type": "request_too_large"}}), 1),
    ],
)
def test_the_vendors_own_rules_say_what_is_worth_a_retry(server, connect, response, attempts):
    server.otherwise = response
    with pytest.raises(ErrorResponse) as caught:
        connect().complete(Request([Message("user", "Hi")]))
    assert (len(server.requests), caught.value.retryable) == (attempts, attempts > 1)


def test_each_retry_is_in_the_log_before_the_next_attempt(server, connect, any_engine, waits):
    def retries():
        (call,) = model_calls(engine.log, "t")
        return [(retry.attempt, retry.status, retry.wait) for retry in call.retries]

    def answer(request):
        return Says(str(retries()))

    server.script += [error(429, "Slow down, sk-key", {"Retry-After": "7"}), HANG_UP, answer]
    graph = create_react_graph(connect(api_key="sk-key"))
    engine = any_engine(graph)
    result = engine.run({"messages": "Hi"}, thread="t")
    assert result.output["final_response"] == "[(1, 429, 7.0), (2, None, 0.0)]"
    assert "Slow down, [redacted]" in events_text(engine.log)
    assert replay(graph, engine.log, "t").ok
