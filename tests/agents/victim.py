"""An agent that kills itself: `python -m tests.agents.victim FOLDER URL FORMAT POINT`."""

import os
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

from eventgraph import Engine, NodeCompleted
from eventgraph.agents import create_react_graph, tool
from eventgraph.models import AnthropicProvider, OpenAIProvider

FORMATS = {"openai": OpenAIProvider, "anthropic": AnthropicProvider}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def build(folder, url, format, point=None, repeatable=False):
    def mark(name: str):
        with (folder / "marks").open("a") as marks:
            print(name, file=marks)
        if name == "raises":
            raise OSError("half done")
        if point == f"inside {name}":
            die()
        return name

    provider = FORMATS[format](base_url=url, model="m", api_key="")
    return create_react_graph(provider, [tool(mark, repeatable=repeatable)])


def main(folder, url, format, point):
    @contextmanager
    def intercept(call):
        label = call.key if call.key == "model" else call.arguments["args"][0]["name"]
        if point == f"before {label}":
            die()
        yield

    graph = build(Path(folder), url, format, point)
    with Engine(graph, Path(folder) / "runs.db", max_concurrency=1) as engine:
        for event in engine.stream({"messages": "Go."}, thread="t", interceptors=[intercept]):
            if point == "after reply" and isinstance(event, NodeCompleted):
                die()


if __name__ == "__main__":
    main(*sys.argv[1:])
