import pytest

from eventgraph import Engine
from eventgraph.agents import create_react_graph, workspace_tools
from eventgraph.models import ScriptedProvider
from tests.agents.scripts import GO, calls, results


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def use(folder, db):
    """`use(*pairs)` has an agent make these calls in one reply, and gives their results."""

    def use(*pairs, log=db, **options):
        tools = workspace_tools(shell_approval=False, **options)
        graph = create_react_graph(ScriptedProvider([calls(*pairs), "Done."]), tools)
        with Engine(graph, log, durability="normal") as engine:
            return results(engine.run(GO, workspace=folder).values["messages"])

    return use
