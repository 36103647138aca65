"""The command line and the TUI show a parent's children."""

import pytest

from eventgraph import Engine
from eventgraph.agents import create_react_graph
from eventgraph.tui.cursor import to_position
from tests.agents.scripts import GO
from tests.agents.subagents.cast import agent, echo, model, tasks
from tests.cli.shell import Shell
from tests.tui.driving import using


@pytest.fixture
def anyio_backend():
    return "asyncio"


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


@pytest.mark.anyio
async def test_the_tui_lists_a_child_under_its_parent_and_opens_it_from_an_event(child, db, log):
    started = next(e.position for e in log.events("t") if e.event.type == "child_started")
    async with using(db, thread="t") as user:
        await user.sees(f"└ {child}")
        navigator = user.app.screen.navigator
        navigator.move(to_position(started))
        navigator.choose(tab="Event")
        await user.click(f"open {child}")
        await user.press("enter")
        await user.sees(f"{child} > step")
