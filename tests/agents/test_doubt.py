"""A tool that timed out or lost its connection may have acted, so the model cannot repeat it."""

import asyncio
import socket
import subprocess
import sys
import tarfile
import threading
import urllib.error
import urllib.request

import httpx
import pytest

from eventgraph import InDoubt
from eventgraph.agents import ToolError, TypedAgent, create_react_graph, tool
from eventgraph.debug import replay
from eventgraph.models import ScriptedProvider, ToolCall
from tests.agents.scripts import GO, contents, results
from tests.models.servers import ModelServer, Response, error

PAY = ToolCall("pay")


class Bank:
    """Its tool pays, then does `after`. Its model calls that tool twice."""

    def __init__(self, after, **options):
        self.paid = 0

        def pay() -> None:
            self.paid += 1
            after()

        self.tool = tool(pay, **options)
        self.graph = create_react_graph(ScriptedProvider([PAY, PAY, "It failed."]), [self.tool])


def raising(error, cause=None):
    def after():
        raise error from cause

    return after


def is_in_doubt(open_engine, after):
    bank = Bank(after)
    result = open_engine(bank.graph).run(GO)
    assert bank.paid == (1 if result.interrupted else 2)
    return result.interrupted


def with_httpx(url, timeout):
    httpx.post(url, timeout=timeout, trust_env=False).raise_for_status()


def with_urllib(url, timeout):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(url, b"{}", timeout) as response:
            response.read()
    except urllib.error.HTTPError as refusal:
        refusal.close()
        raise


def with_requests(url, timeout):
    with pytest.importorskip("requests").Session() as session:
        session.trust_env = False
        session.post(url, timeout=timeout).raise_for_status()


@pytest.mark.parametrize("post", [with_httpx, with_urllib, with_requests])
def test_what_real_clients_raise(open_engine, post):
    def hang_up():
        with listener.accept()[0] as connection:
            connection.recv(65536)

    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        assert not is_in_doubt(open_engine, lambda: post(url, 30))  # Nothing listens yet.
        listener.listen()
        (server := threading.Thread(target=hang_up)).start()
        assert is_in_doubt(open_engine, lambda: post(url, 30))
        server.join()
        assert is_in_doubt(open_engine, lambda: post(url, 0.2))  # Nothing answers.


@pytest.mark.parametrize(
    ("response", "expected"),
    [(error(504), True), (Response([b"Pai"], cut=True), True), (error(402), False)],
)
def test_what_a_server_answers(open_engine, response, expected):
    def post():
        httpx.post(server.url, json={}, trust_env=False).raise_for_status()

    with ModelServer(otherwise=lambda _request: response) as server:
        assert is_in_doubt(open_engine, post) == expected


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (lambda: subprocess.run([sys.executable, "-c", "while 1: pass"], timeout=0.01), True),
        (raising(InDoubt("no receipt")), True),
        (raising(RuntimeError("The bank failed."), TimeoutError()), True),
        (raising(ExceptionGroup("both", [ValueError(), ConnectionResetError()])), True),
        (raising(httpx.ConnectError("on the second try"), httpx.ReadTimeout("first")), True),
        (raising(httpx.ConnectTimeout("no route"), TimeoutError()), False),
        (raising(ToolError("It was rolled back."), TimeoutError()), False),
        (raising(tarfile.ReadError("no archive")), False),
        (raising(ValueError("timeout must be positive")), False),
    ],
)
def test_other_errors(open_engine, after, expected):
    assert is_in_doubt(open_engine, after) == expected


def test_time_out_that_the_caller_is_handling_is_not_the_tools(open_engine):
    try:
        raise TimeoutError
    except TimeoutError:
        assert not is_in_doubt(open_engine, raising(ValueError("no funds")))


def test_repeatable_tool_gives_an_error_result(open_engine):
    bank = Bank(raising(TimeoutError("slow")), repeatable=True)
    told = results(open_engine(bank.graph).run(GO).values["messages"])
    assert contents(told) == ["Error: TimeoutError: slow"] * 2


def test_only_a_person_repeats_it_and_is_asked_each_time(open_engine, location):
    errors = iter([TimeoutError("slow"), ConnectionResetError("gone")])
    paid = []

    @tool(approval=True)
    async def pay() -> None:
        paid.append(await asyncio.sleep(0))
        raise next(errors)

    graph = create_react_graph(ScriptedProvider([PAY, "Paid."]), [pay])

    def answer(result, value):
        return open_engine(graph, location).resume("t", answers={result.interrupts[0].id: value})

    first = answer(open_engine(graph, location).run(GO, thread="t"), True)
    assert (first.interrupt_value["reason"], len(paid)) == ("TimeoutError: slow", 1)
    second = answer(first, "retry")
    assert (second.interrupt_value["reason"], len(paid)) == ("ConnectionResetError: gone", 2)
    done = answer(second, {"result": "Receipt 7."})
    assert (contents(results(done.values["messages"])), len(paid)) == (["Receipt 7."], 2)
    assert replay(graph, open_engine(graph, location).log, "t").ok


def test_abandoning_says_that_it_may_have_acted(open_engine):
    engine = open_engine(Bank(raising(TimeoutError())).graph)
    engine.run(GO, thread="t")
    engine.abandon("t")
    assert "may or may not" in engine.state("t").values["messages"][-1].content


def test_subagents_call_pauses_its_parent(open_engine):
    bank = Bank(raising(TimeoutError()))
    task = ToolCall("task", {"subagent_type": "clerk", "description": "Pay."})
    clerk = TypedAgent("clerk", "Pays.", tools=[bank.tool])
    graph = create_react_graph(ScriptedProvider([task, PAY, PAY]), subagents=[clerk])
    assert (open_engine(graph).run(GO).interrupt_value["effect"], bank.paid) == ("tool:pay", 1)
