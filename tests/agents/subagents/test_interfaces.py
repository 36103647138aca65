"""The command line shows a parent's children."""

import pytest

from eventgraph import Engine
from eventgraph.agents import create_react_graph
from tests.agents.scripts import GO
from tests.agents.subagents.cast import agent, echo, model, tasks
from tests.cli.shell import Shell


@pytest.fixture
def child(log):
    provider = model(boss=[tasks("scout"), echo], scout=["Found it."])
    with Engine(
        create_react_graph(provider, instructions="boss", subagents=[agent("scout")]), log
    ) as engine:
        engine.run(GO, thread="t")
    return log.children("t")[0].thread


def test_threads_names_the_parent_and_delete_refuses_the_child(child, db):
    cli = Shell(db.parent)
    assert "child of t" in cli("threads", "--db", db).stdout
    assert "delegated child" in cli("delete", child, "--yes", "--db", db, exits=2).stderr
