import pytest

from eventgraph import Channel, Engine, GraphChanged
from eventgraph.debug import check
from tests.engines import chain


def graph(kind=int, inner_kind=int, host="host"):
    inner = chain({"y": Channel(inner_kind, initial=None)}, w=write, ask=ask)
    return chain({"x": Channel(kind)}, **{host: inner})


def write(state):
    return {"y": 1}


def ask(state, ctx):
    ctx.interrupt("ok?")


@pytest.mark.parametrize(
    ("changed", "reason"),
    [
        (graph(host="other"), "the pending node 'host' is gone"),
        (graph(kind=str), "channel 'x' is invalid"),
        (graph(inner_kind=str), "channel 'y' is invalid"),
    ],
)
def test_only_threads_that_cannot_go_on_are_listed(db, changed, reason):
    with Engine(graph(), db) as engine:
        engine.run({"x": 1}, thread="waiting")
        engine.run({"x": 1}, thread="done")
        engine.resume("done", True)
    assert check(graph(), db) == []
    assert check(graph(host="other"), db, renames={"host": "other"}) == []
    found, *finished = check(changed, db)
    assert [each.thread for each in finished] == (["done"] if "'x'" in reason else [])
    assert (found.thread, found.status) == ("waiting", "interrupted")
    assert reason in found.reasons[0]
    with Engine(changed, db) as engine, pytest.raises(Exception, match=reason) as refusal:
        engine.resume("waiting", True)
    assert GraphChanged in (refusal.type, type(refusal.value.__cause__))
