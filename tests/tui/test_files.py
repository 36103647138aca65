"""The Files tab, and files in Diff and Compare."""

import asyncio
from dataclasses import replace

import pytest

from eventgraph import Engine
from eventgraph.agents import create_react_graph, workspace_tools
from eventgraph.models import ScriptedProvider, ToolCall
from tests.tui.driving import NARROW, WIDE, using


@pytest.fixture
def coded(db, tmp_path):
    (folder := tmp_path / "w").mkdir()
    (folder / "a.py").write_text("one\ntwo\n")
    script = [
        ToolCall("edit_file", {"path": "a.py", "old_text": "two", "new_text": "[bold]\x1b[2J"}),
        ToolCall("shell", {"command": r"printf '\0\1' > '[red]pic'"}),
        "Done.",
    ]
    graph = create_react_graph(ScriptedProvider(script), workspace_tools(shell_approval=False))
    with Engine(graph, db, durability="normal") as engine:
        engine.run({"messages": "Go."}, thread="t", workspace=folder)
    return db


@pytest.mark.parametrize("size", [WIDE, NARROW])
def test_the_tab_shows_the_folder_at_the_cursor_and_each_calls_diff(coded, size):
    async def browse():
        async with using(coded, size, thread="t") as user:
            await user.press("L")
            await user.sees("[Files]", "2 files", "step 4 shell", "step 2 edit_file")
            await user.go_to("4")
            await user.sees("+ [red]pic", "= binary, 2 bytes")
            await user.go_to("2")
            await user.sees("~ a.py", "-two", r"+[bold]\x1b[2J", "1 file", without=["+ [red]pic"])
            await user.go_to("0")
            await user.sees("(person)", without=["-two"])

    asyncio.run(browse())


def test_a_file_leads_to_its_last_change_and_diff_and_compare_cover_files(coded):
    async def browse():
        async with using(coded, thread="t") as user:
            await user.press("L")
            await user.click("▸ a.py")
            await user.press("enter")
            await user.sees("-two", "Go to step 2")
            await user.press("j", "enter")
            await user.sees("1 file")
            await user.press("d")
            await user.sees("[Diff]", "~ a.py", "-two")
            await user.press("m")
            await user.go_to("4")
            await user.sees("Mark (step 2)", "+ [red]pic", without=["-two"])
            await user.press("c", "G")
            await user.sees("Compare", "= binary, 2 bytes")

    asyncio.run(browse())


def test_an_approval_shows_the_diff_that_it_would_make(db, tmp_path):
    (folder := tmp_path / "w").mkdir()
    (folder / "a.py").write_text("one\ntwo\n")
    edit = ToolCall("edit_file", {"path": "./a.py", "old_text": "two", "new_text": "2"})
    tools = [replace(each, approval=True) for each in workspace_tools()]
    graph = create_react_graph(ScriptedProvider([edit]), tools)
    with Engine(graph, db, durability="normal") as engine:
        engine.run({"messages": "Go."}, thread="t", workspace=folder)

    async def browse():
        async with using(db, NARROW, thread="t") as user:
            for keys in ([], ["i"], ["a"]):
                await user.press(*keys)
                await user.sees("~ a.py", "-two", "+2")

    asyncio.run(browse())
    assert (folder / "a.py").read_text() == "one\ntwo\n"
