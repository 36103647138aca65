from msgspec import Struct

from eventgraph import Engine, Retry, Usage
from eventgraph.debug import stats
from tests.engines import chain


class Paid(Struct):
    usage: Usage


def flaky(state, ctx):
    ctx.effect("model", lambda: Paid(Usage(3, 4)), returns=Paid)
    if ctx.attempt == 1:
        raise OSError


def test_nodes_are_counted_inside_subgraphs_and_once_across_forks():
    graph = chain(host=chain(flaky=(flaky, {"retry": Retry(pause=0)})), last=lambda s: None)
    with Engine(graph, ":memory:") as engine:
        engine.run(thread="t")
        engine.fork("t", at=1, to="f")
        engine.resume("f")
        rows = [(n.path, n.completed, n.retries, n.usage.total_tokens) for n in stats(engine.log)]
        assert rows == [(("host",), 1, 0, 0), (("host", "flaky"), 1, 1, 7), (("last",), 2, 0, 0)]
        assert [node.completed for node in stats(engine.log, "f")] == [1, 1, 1]
