"""Both drivers behind one blocking interface, and short ways to write graphs."""

import asyncio
import inspect

from eventgraph import START, AsyncEngine, Channel, Engine, Graph, StorageError, append


class Awaited:
    """An `AsyncEngine` that a plain test can call."""

    def __init__(self, *args, **kwargs):
        self._engine = AsyncEngine(*args, **kwargs)
        self._runner = asyncio.Runner()
        self._closed = False
        self.log = self._engine.log

    def __getattr__(self, name):
        def call(*args, **kwargs):
            pending = getattr(self._engine, name)(*args, **kwargs)
            return self._iterate(pending) if inspect.isasyncgen(pending) else self._wait(pending)

        return call

    def close(self):
        if not self._closed:
            self._wait(self._engine.close())
            self._runner.close()
            self._closed = True

    def _wait(self, awaitable):
        return self._runner.get_loop().run_until_complete(awaitable)

    def _iterate(self, stream):
        try:
            while True:
                yield self._wait(anext(stream))
        except StopAsyncIteration:
            return
        finally:
            if not self._closed:
                self._wait(stream.aclose())


KINDS = {"sync": Engine, "async": Awaited}


def graph_of(schema=None, /, **nodes):
    """A graph with these nodes and no edges. A node is a function, or (function, options)."""
    graph = Graph(schema or {"x": Channel(), "log": Channel(reducer=append)})
    for name, node in nodes.items():
        body, options = node if isinstance(node, tuple) else (node, {})
        graph.add_node(name, body, **options)
    return graph


def chain(schema=None, /, **nodes):
    """The nodes, one after another."""
    graph = graph_of(schema, **nodes)
    for source, target in zip([START, *nodes], nodes, strict=False):
        graph.add_edge(source, target)
    return graph


def parallel(schema=None, /, **nodes):
    """The nodes, all in the first step."""
    graph = graph_of(schema, **nodes)
    for name in nodes:
        graph.add_edge(START, name)
    return graph


def is_closing(engine):
    """Whether it refuses new runs. `stream` makes that check, and runs nothing until it is read."""
    try:
        engine.stream()
    except StorageError:
        return True
    return False
