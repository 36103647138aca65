"""No node, tool or model takes a failed read of the log for a failure of its own work."""

from contextlib import contextmanager, nullcontext, suppress

import pytest

from eventgraph import StorageError, current_context
from eventgraph.agents import create_react_graph, tool
from eventgraph.models import ScriptedProvider, ToolCall
from tests.engines import chain
from tests.stores import store_of


@contextmanager
def unreadable(log):
    def fail(*_args, **_options):
        raise StorageError("The disk cannot be read.")

    with pytest.MonkeyPatch.context() as patch:
        for method in "find", "row", "read", "ledgers":
            patch.setattr(type(store_of(log)), method, fail)
        yield


def test_a_model_is_not_told_that_the_mail_could_not_be_read(any_engine):
    outages = [unreadable]

    @tool(repeatable=True)
    def read() -> str:
        """Read the mail."""
        with outages.pop()(engine.log) if outages else nullcontext():
            return current_context().receive(timeout=0, default="Nothing.")

    model = ScriptedProvider([ToolCall("read", {}), lambda request: request.messages[-1].content])
    engine = any_engine(create_react_graph(model, [read]))
    with pytest.raises(StorageError, match="cannot be read"):
        engine.run({"messages": "Go."}, thread="t")
    assert engine.recover("t").values["messages"][-1].content == "Nothing."


@pytest.mark.parametrize(
    ("experiment", "call"),
    [
        (False, lambda ctx: ctx.effect("pay", int, 1)),
        (True, lambda ctx: ctx.effect("pay", int, 1)),
        (True, lambda ctx: int(ctx.random() < 1)),
    ],
    ids=["fork", "experiment", "draw"],
)
def test_a_fork_that_cannot_read_its_source_takes_no_fallback(any_engine, experiment, call):
    outages = []

    def node(state, ctx):
        with suppress(Exception), outages.pop()(engine.log) if outages else nullcontext():
            return {"x": call(ctx)}
        return {"x": -1}

    engine = any_engine(chain(one=node))
    engine.run(thread="t")
    engine.fork("t", at=0, to="f", experiment=experiment)
    outages.append(unreadable)
    with pytest.raises(StorageError, match="cannot be read"):
        engine.resume("f")
    result = engine.recover("f")
    assert result.values["x"] == 1 if experiment else result.interrupts
