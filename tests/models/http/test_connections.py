"""Connections are used again, by whoever can do so safely."""

import asyncio
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from eventgraph.models import Message, Request
from tests.models.servers import Response, Says, error

HI = Request([Message("user", "Hi")])


@pytest.fixture(autouse=True)
def no_expiry(monkeypatch):
    """A slow machine must not close a connection that a test counts on."""
    monkeypatch.setattr("eventgraph.models.http.transport.IDLE_S_MAX", 600)
    monkeypatch.setattr("eventgraph.models.http.transport.LINGER_S", 600)


@pytest.fixture(params=["sync", "async"])
def ask(request, server):
    """The text of a reply, through either driver. The async one keeps to one loop."""
    server.otherwise = Says("Hi")
    with asyncio.Runner() as runner:

        def ask(provider, on_delta=None):
            if request.param == "sync":
                return provider.complete(HI, on_delta).message.content
            return runner.run(provider.acomplete(HI, on_delta)).message.content

        yield ask


def wait_until_closed(connection):
    for _ in range(3000):
        if connection.fileno() == -1:
            return
        threading.Event().wait(0.01)
    pytest.fail("The connection is still open.")


def test_calls_and_retries_share_a_connection_and_nothing_else(server, connect, ask):
    server.script.append(error(503, headers={"Set-Cookie": "session=1"}))
    assert ask(connect(headers={"X-Team": "a"}), [].append) == "Hi"
    assert [ask(connect()), ask(connect(), [].append)] == ["Hi", "Hi"]
    assert (len(server.requests), len(server.connections)) == (4, 1)
    assert not server.requests[-1].headers.keys() & {"cookie", "x-team"}


def test_an_attempt_with_no_retry_left_gets_its_own(server, connect, ask):
    ask(connect())
    ask(connect().without_retries())
    assert len(server.connections) == 2
    wait_until_closed(server.requests[1].connection)


def test_one_that_the_server_closed_costs_no_attempt(server, connect, ask):
    ask(connect())
    server.hang_up()
    server.script.append(error(503))
    assert ask(connect(retries=1)) == "Hi"


def test_one_that_idled_for_long_is_closed(server, connect, ask, monkeypatch):
    ask(connect())
    monkeypatch.setattr("eventgraph.models.http.transport.IDLE_S_MAX", -1)
    ask(connect())
    assert len(server.connections) == 2
    wait_until_closed(server.requests[0].connection)


def test_the_rest_of_an_abandoned_reply_reaches_no_later_call(server, connect, ask):
    server.script.append(Says("One two three"))
    with pytest.raises(ZeroDivisionError):
        ask(connect(), lambda delta: 1 / 0)
    assert ask(connect(), [].append) == "Hi"
    assert len(server.connections) == 2


def test_a_body_left_open_after_its_reply_is_not_waited_for(server, connect, ask, monkeypatch):
    monkeypatch.setattr("eventgraph.models.http.transport.LINGER_S", 0.01)
    returned, gave_up = threading.Event(), []

    def lingering(request):
        yield from Says("One")(request).chunks
        gave_up.append(not returned.wait(30))

    server.script.append(lambda request: Response(lingering(request)))
    assert [ask(connect(), [].append), ask(connect())] == ["One", "Hi"]
    assert not gave_up
    returned.set()


def test_a_silent_connection_is_probed(server, connect, ask, monkeypatch):
    options, set_option = [], socket.socket.setsockopt

    def spy(connection, *option):
        options.append(option)
        set_option(connection, *option)

    monkeypatch.setattr(socket.socket, "setsockopt", spy)
    ask(connect())
    assert (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1) in options


def test_a_loop_closes_its_connections_as_it_ends(server, connect):
    server.otherwise = Says("Hi")
    for _ in range(2):
        asyncio.run(connect().acomplete(HI))
        wait_until_closed(server.requests[-1].connection)
    assert len(server.connections) == 2


def test_threads_loops_and_cancellations_never_mix_replies(server, connect):
    server.otherwise = lambda request: Says(request.body.decode().split("|")[1] + " .")
    provider = connect()

    def question(name):
        return Request([Message("user", f"|{name}|")])

    async def on_loop(name):
        for turns in range(0, 40, 4):
            doomed = asyncio.create_task(provider.acomplete(question("doomed"), [].append))
            for _ in range(turns):
                await asyncio.sleep(0)
            doomed.cancel()
            await asyncio.wait([doomed])
            reply = await provider.acomplete(question(name), [].append)
            assert reply.message.content == f"{name} ."

    def on_thread(name):
        assert {provider.complete(question(name)).message.content for _ in range(5)} == {
            f"{name} ."
        }
        asyncio.run(on_loop(name))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(on_thread, "abcd"))


FORKING = """
import os, sys
from eventgraph.models import Message, OpenAIProvider, Request
from eventgraph.models.http import transport
transport.IDLE_S_MAX = 600
provider = OpenAIProvider(model="m", base_url=sys.argv[1], api_key="")
ask = lambda: provider.complete(Request([Message("user", "Hi")]))
ask()
if os.fork():
    assert os.wait()[1] == 0
ask()
"""


def test_a_forked_child_leaves_the_connection_to_its_parent(server):
    server.otherwise = Says("Hi")
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", FORKING, server.url]
    assert subprocess.run(command, check=True, capture_output=True).stderr == b""
    before, child, after = (request.connection for request in server.requests)
    assert before is after is not child
