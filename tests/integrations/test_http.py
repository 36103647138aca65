"""Recorded requests to any service, through both clients."""

import asyncio
import gzip
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, nullcontext
from itertools import repeat
from uuid import UUID

import httpx2
import pytest

from eventgraph import Engine, NodeFailed, interrupt, step, workflow
from eventgraph.debug import replay
from eventgraph.integrations.http import async_client, client
from tests.integrations.flows import run_twice, then_asks
from tests.models.servers import ModelServer, Response, error, whole
from tests.processes import die, run_until_killed
from tests.stores import events_text

LIMIT = 64 * 2**20


@pytest.fixture
def http():
    with client() as http:
        yield http


@pytest.fixture(params=["client", "async_client"])
def flow(request, http):
    """`flow(read, method, url, ...)` makes one request, and asks about `read(response)`."""
    shared = async_client()

    def build(read, *args, **options):
        async def send():
            return read(await shared.request(*args, **options))

        is_sync = request.param == "client"
        return then_asks((lambda: read(http.request(*args, **options))) if is_sync else send)

    return build


def text(response):
    return response.raise_for_status().text


@pytest.mark.parametrize(
    ("sent", "headers", "content"),
    [
        (b"\xff\x00\xfe", {}, b"\xff\x00\xfe"),
        (gzip.compress(b"caf\xc3\xa9" * 99), {"Content-Encoding": "gzip"}, b"caf\xc3\xa9" * 99),
        (b"caf\xe9", {"Content-Type": "text/plain; charset=latin-1"}, b"caf\xe9"),
        (b"", {"X-Name": "caf\xe9"}, b""),
    ],
    ids=["binary", "gzip", "latin-1", "empty"],
)
@pytest.mark.sampled
def test_a_response_is_the_same_from_the_log(flow, open_engine, sent, headers, content):
    with ModelServer(Response([sent], 201, headers)) as server:
        graph = flow(
            lambda r: [r.status_code, r.content, r.text, dict(r.headers)], "POST", server.url
        )
        assert run_twice(engine := open_engine(graph))[:2] == [201, content]
    assert [(e.kind, e.key) for e in engine.log.effects("t")] == [("http", "http:POST 127.0.0.1")]
    assert replay(graph, engine.log, "t").ok


def test_one_async_client_serves_many_loops_in_and_out_of_runs(db):
    shared = async_client()
    with ModelServer(otherwise=whole("hi", headers={"Set-Cookie": "visit=1"})) as server:

        async def fetch():
            return (await shared.get(server.url)).json()

        for thread in "ab":
            assert asyncio.run(fetch()) == "hi"
            with Engine(then_asks(fetch), db) as engine:
                assert run_twice(engine, thread) == "hi"
        with Engine(then_asks(lambda: asyncio.run(fetch())), db.with_name("own.db")) as engine:
            assert run_twice(engine) == "hi"
    assert [r.headers.get("cookie") for r in server.requests] == [None, *["visit=1"] * 4]


def test_outside_a_run_it_is_plain_and_in_a_lost_thread_it_raises(http, db):
    def fetch_on_pool():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(http.get, server.url).result().text

    with ModelServer(otherwise=whole(1)) as server:
        assert [http.post(server.url).json(), fetch_on_pool()] == [1, "1"]
        with (
            Engine(then_asks(fetch_on_pool), db) as engine,
            pytest.raises(NodeFailed, match="lost"),
        ):
            engine.run()
    assert len(server.requests) == 2


def test_a_redirect_is_part_of_its_request(flow, open_engine, db):
    moved = Response(status=303, headers={"Location": "/file?X-Amz-Signature=signed"})
    with ModelServer(moved, whole("here")) as server:
        graph = flow(lambda response: [response.url.path, response.json()], "POST", server.url)
        assert run_twice(engine := open_engine(graph)) == ["/file", "here"]
    assert server.requests[1].path == "/file?X-Amz-Signature=signed"
    assert "=signed" not in events_text(engine.log)


@pytest.mark.parametrize("follows", [True, False])
@pytest.mark.parametrize(
    "location",
    [
        "/back?code=SECRET-of-an-oauth-login&state=1",
        "/file?hmac=SECRET&PHPSESSID=SECRET",
        "/login?next=%2Fhome%3Ftoken%3DSECRET",
        "/home;jsessionid=SECRET?page=2",
    ],
)
def test_a_redirects_credentials_are_not_logged_whoever_follows_it(http, db, location, follows):
    def fetch():
        first = http.get(server.url, follow_redirects=follows)
        return (first if follows else http.get(first.url.join(first.headers["location"]))).json()

    moved = Response(status=302, headers={"Location": location})
    with ModelServer(moved, whole("here")) as server, Engine(then_asks(fetch), db) as engine:
        assert run_twice(engine) == "here"
        assert "SECRET" not in events_text(engine.log)
    assert [request.path for request in server.requests] == ["/v1", location]


def test_what_varies_is_not_compared(flow, open_engine):
    def upload(url, n):
        headers = {"X-Request-Id": n, "traceparent": n, "Idempotency-Key": n, "X-Api-Key": n}
        files = {"file": ("a.bin", b"\xff" * 99)}  # Each request has a random boundary.
        return flow(text, "POST", url, params={"api_key": n}, headers=headers, files=files)

    with ModelServer(whole(1)) as first, ModelServer() as second:
        asked = open_engine(upload(first.url, "one")).run(thread="t")
        assert open_engine(upload(second.url, "two")).resume(asked, True).values["result"] == "1"
    assert not second.requests


@pytest.mark.parametrize(
    "change",
    [
        lambda n: {"params": {"author": n}},
        lambda n: {"params": {"pageToken": n}},
        lambda n: {"params": {"code": n}},
        lambda n: {"headers": {"X-Tenant": n}},
        lambda n: {"json": {"key": n}},
        lambda n: {"data": {"name": n}},
        lambda n: {"files": {"file": ("a", b"\xff" + n.encode())}},
        lambda n: {"content": b"x" * 2**20 + n.encode()},
    ],
)
def test_any_other_change_is_seen(http, db, change):
    def post(n):
        return then_asks(lambda: http.post(server.url, **change(n)).text)

    with ModelServer(whole(1)) as server, Engine(post("ann"), db) as engine:
        run_twice(engine)
    assert replay(post("bob"), db, "t").divergence.kind == "effect"


@pytest.mark.parametrize("status", [200, 401, None])
def test_credentials_never_reach_the_log(flow, open_engine, db, status):
    def echo(request):
        headers = {"Set-Cookie": "id=SECRET-set-cookie; Path=/", "X-Auth-Token": "SECRET-new-token"}
        headers["Link"] = '</v1?page=2&access_token=SECRET-in-a-link>; rel="next"'
        return whole([request.path, request.headers, "SECRET-set-cookie"], status, headers)

    with ModelServer(otherwise=echo) as server:
        url = server.url.replace("//", "//ann:SECRET-password@") + "?key=SECRET/in+the-query"
        headers = {"X-Api-Key": "SECRET-in-a-header", "Cookie": "a=1; id=SECRET-in-a-cookie"}
        graph = flow(lambda r: r.raise_for_status().status_code, "GET", url, headers=headers)
        engine = open_engine(graph)
        with nullcontext() if status == 200 else pytest.raises(NodeFailed):
            engine.run(thread="t")
    stored = events_text(engine.log)
    assert "/v1?key=[credential]" in stored
    assert "SECRET" not in stored
    assert server.requests[0].headers["authorization"].split()[1] not in stored


def test_a_credential_under_any_name_is_only_a_digest(flow, open_engine):
    with ModelServer(whole(1)) as server:
        graph = flow(
            text, "GET", f"{server.url}?page=2&k=SECRET&SECRET", headers={"X-Mine": "SECRET"}
        )
        run_twice(engine := open_engine(graph))
    assert "page=2" in next(engine.log.effects("t")).kwargs["url"]
    assert "SECRET" not in events_text(engine.log)


@pytest.mark.parametrize("lost", [Response(status=None), Response([b"par"], cut=True)])
@pytest.mark.sampled
def test_an_unsafe_request_that_is_cut_off_is_in_doubt(flow, any_engine, lost):
    with ModelServer(lost) as server:
        engine = any_engine(flow(text, "POST", server.url, json={"pay": 5}))
        doubt = engine.run(thread="t")
        assert doubt.interrupt_value["arguments"]["kwargs"]["body"] == {"pay": 5}
        assert engine.resume(doubt, {"result": {"text": "paid"}}).interrupt_value == "paid"
    assert len(server.requests) == 1


def test_a_request_that_never_left_is_not_in_doubt(flow, open_engine):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}/v1"
        with pytest.raises(NodeFailed) as failure:
            open_engine(flow(text, "POST", url)).run(thread="t")
    assert isinstance(failure.value.__cause__, httpx2.ConnectError)
    with ModelServer(whole(1)) as server:
        assert open_engine(flow(text, "POST", server.url)).recover("t").interrupt_value == "1"


def dies_in(method, url, db):
    class Dying(httpx2.HTTPTransport):
        def handle_request(self, request):
            super().handle_request(request)
            die()

    Engine(then_asks(lambda: client(transport=Dying()).request(method, url).text), db).run(
        thread="t"
    )


@pytest.mark.parametrize(("method", "requests"), [("GET", 2), ("DELETE", 1)])
def test_after_a_kill_only_a_safe_request_is_sent_again(http, db, method, requests):
    with ModelServer(otherwise=whole(1)) as server:
        run_until_killed(dies_in, method, server.url, db)
        with Engine(then_asks(lambda: http.request(method, server.url).text), db) as engine:
            (asked,) = engine.recover("t").interrupts
    assert asked.kind == ("question" if method == "GET" else "effect")
    assert len(server.requests) == requests


def test_an_error_status_that_the_code_handled_stays_and_one_that_ended_it_does_not(http, db):
    def fetch():
        statuses = [http.get(f"{server.url}/{name}").status_code for name in "ab"]
        if statuses[1] != 200:
            raise RuntimeError("b is down")
        return statuses

    with (
        ModelServer(error(404), error(503), whole(1)) as server,
        Engine(then_asks(fetch), db) as engine,
    ):
        with pytest.raises(NodeFailed, match="b is down"):
            engine.run(thread="t")
        assert engine.resume(engine.recover("t"), True).values["result"] == [404, 200]
    assert [request.path for request in server.requests] == ["/v1/a", "/v1/b", "/v1/b"]
    assert replay(then_asks(fetch), db, "t").ok


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("then", ["falls silent", "goes on"])
@pytest.mark.sampled
def test_an_endless_stream_is_recorded_as_far_as_it_was_read(http, db, is_async, then):
    over = threading.Event()

    def lines():
        yield b"first\n"
        while not over.wait(0.01):
            yield b"more\n" * (then == "goes on")

    def first_line():
        with http.stream("GET", server.url) as response:
            return next(response.iter_lines())

    async def afirst_line():
        async with (
            async_client() as own,
            own.stream("GET", server.url) as response,
            aclosing(response.aiter_lines()) as read,
        ):
            return await anext(read)

    with ModelServer(Response(lines())) as server:
        with Engine(then_asks(afirst_line if is_async else first_line), db) as engine:
            assert run_twice(engine) == "first"
            assert next(engine.log.effects("t")).result["partial"]
        over.set()


def test_bodies_have_a_limit(http, db):
    bomb = Response([gzip.compress(bytes(LIMIT + 1), 1)], headers={"Content-Encoding": "gzip"})
    with ModelServer(bomb) as server:
        for options in {}, {"content": repeat(bytes(2**20))}:
            graph = then_asks(lambda: http.request("GET", server.url, **options).text)  # noqa: B023
            with Engine(graph, db) as engine, pytest.raises(NodeFailed, match=f"{LIMIT:,} bytes"):
                engine.run()
    assert len(server.requests) == 1


def test_a_clients_default_encoding_holds(db):
    graph = then_asks(lambda: http.get(server.url).text)
    with (
        ModelServer(Response([b"caf\xe9"])) as server,
        client(default_encoding="latin-1") as http,
        Engine(graph, db) as engine,
    ):
        assert run_twice(engine) == "caf\xe9"


def test_hooks_run_from_the_log_too(db):
    seen = []
    hooks = {"request": [seen.append], "response": [lambda r: seen.append(r.status_code)]}
    with (
        ModelServer(whole(1)) as server,
        client(event_hooks=hooks) as http,
        Engine(then_asks(lambda: http.get(server.url).text), db) as engine,
    ):
        run_twice(engine)
    assert seen[1::2] == [200, 200]


def test_concurrent_requests_of_two_accounts_keep_their_responses_in_any_order(open_engine):
    shared, orders = async_client(), iter([["ann", "bob"], ["bob", "ann"]])

    async def who(name):
        return name, (await shared.get(server.url, headers={"X-Api-Key": name})).json()

    async def both():
        return dict(await asyncio.gather(*map(who, next(orders))))

    with ModelServer(otherwise=lambda request: whole(request.headers["x-api-key"])) as server:
        assert run_twice(open_engine(then_asks(both))) == {"ann": "ann", "bob": "bob"}


def logs_in_and_pauses(http, server, method, then):
    @workflow(name="flow")
    def flow():
        http.request(method, f"{server.url}/login")
        interrupt("Go?")
        return then().json()

    return flow


LOGIN = whole(1, headers={"Set-Cookie": "sid=SECRET; Path=/"})


def test_a_request_that_has_lost_its_login_is_not_sent(http, db):
    with ModelServer(LOGIN, whole(2)) as server:
        flow = logs_in_and_pauses(http, server, "POST", lambda: http.get(server.url))
        with Engine(flow, db) as engine:
            asked = engine.run(thread="t")
            http.cookies.clear()  # As in a new process.
            with pytest.raises(NodeFailed, match=r"lacks the cookies \['sid'\]"):
                engine.resume(asked, True)
            assert len(server.requests) == 1
            http.cookies.set("sid", "SECRET")
            assert engine.recover("t").values["result"] == 2
            assert "SECRET" not in events_text(engine.log)


@pytest.mark.parametrize(
    ("method", "path", "options"),
    [
        ("GET", "page", {}),
        ("POST", "login", {}),
        ("POST", "page", {"auth": ("ann", "pw")}),
        ("POST", "page", {"headers": {"X-Api-Key": "k"}}),
    ],
)
def test_a_request_that_needs_no_such_cookie_is_sent(http, db, method, path, options):
    with ModelServer(LOGIN, whole(2)) as server:
        url = f"{server.url}/{path}"
        flow = logs_in_and_pauses(http, server, method, lambda: http.get(url, **options))
        with Engine(flow, db) as engine:
            asked = engine.run(thread="t")
            http.cookies.clear()
            assert engine.resume(asked, True).values["result"] == 2


@pytest.mark.parametrize(
    "key", ["xK3pQ9vLm2Zt7RbW4nYc8dFs", "bot1234567:AAH-SECRETkey", str(UUID(int=7**45))]
)
def test_a_key_in_a_path_is_not_logged_but_is_compared(http, db, key):
    def post(key):
        def send():
            moved = http.post(f"{server.url}/hooks/{key}/sendMessage")
            return [key in str(moved.url), key in moved.headers["link"], moved.status_code]

        return then_asks(send)

    def refusal(request):
        return whole(f"No hook {request.path}", 404, {"Link": f"<{request.path}>"})

    moved = Response(status=307, headers={"Location": f"/v2/{key}"})
    with ModelServer(moved, refusal) as server, Engine(post(key), db) as engine:
        assert run_twice(engine) == [True, True, 404]
        assert key[-9:] not in events_text(engine.log)
        url = next(engine.log.effects("t")).kwargs["url"]
    assert re.fullmatch(r".*/v1/hooks/sha256:\w+/sendMessage", url)
    assert replay(post(key + "0"), db, "t").divergence.kind == "effect"


def test_a_path_of_words_stays_readable(http, db):
    path = "/gemini-2.5-flash:generateContent/annual_report-2024-Q1.pdf/Caf%C3%A9_de_Flore/12345"
    graph = then_asks(lambda: http.get(server.url + path).text)
    with ModelServer(whole(1)) as server, Engine(graph, db) as engine:
        engine.run(thread="t")
        assert next(engine.log.effects("t")).kwargs["url"].endswith(path)


def test_a_recorded_stream_does_not_wait_for_the_steps_that_its_reader_calls(http, db, monkeypatch):
    monkeypatch.setattr("eventgraph.engine.branches.PATIENCE_S", 3600)
    noted = threading.Event()
    note = step(lambda line: line)

    def lines():
        yield b"first\n"
        noted.wait()
        yield b"second\n"

    def read():
        with http.stream("GET", server.url) as response:
            return [(note(line), noted.set())[0] for line in response.iter_lines()]

    with ModelServer(Response(lines())) as server, Engine(then_asks(read), db) as engine:
        assert run_twice(engine) == ["first", "second"]
