"""Real servers on loopback: in a thread of this process, or as the command."""

import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager

import httpx
from langgraph_sdk.client import SyncLangGraphClient

from eventgraph.serve.listening import HttpServer, bind
from tests.processes import ROOT, running
from tests.waiting import until

TOKEN = "test-token"


@contextmanager
def listening(server):
    """Runs a uvicorn server, and gives its URL."""
    with bind("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            until(lambda: server.started or not thread.is_alive())
            yield url
        finally:
            server.should_exit = True
            thread.join()


def serving(app):
    return listening(HttpServer(app))


@contextmanager
def command(db, *graphs, port=0, token=TOKEN, options=(), module="tests.serve.graphs"):
    """Gives the process of `eventgraph serve`, and its URL."""
    arguments = [*(f"{module}:{name}" for name in graphs), "--port", port, "--db", db, *options]
    line = [sys.executable, "-m", "eventgraph", "serve", *map(str, arguments)]
    environment = os.environ | {"EVENTGRAPH_TOKEN": token}
    with running(line, cwd=ROOT, env=environment, text=True, stderr=subprocess.PIPE) as process:
        said = process.stderr.readline()
        found = re.search(r"http://\S+", said)
        assert found, said + process.stderr.read()
        yield process, found[0]


def connect(url, key=TOKEN):
    headers = {} if key is None else {"x-api-key": key}
    return httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False, verify=False)


def sdk(url, key=TOKEN):
    return SyncLangGraphClient(connect(url, key))


def say(text, **more):
    return {"messages": [{"type": "human", "content": text, **more}]}


def data(parts, event):
    return [part.data for part in parts if part.event == event]


def texts(values):
    return [message["content"] for message in values["messages"]]
