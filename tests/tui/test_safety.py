"""Stored text stays text, and a bad file gets a helpful message."""

import json
import re
import subprocess
import sys
from contextlib import suppress

import apsw
import pytest

from eventgraph import START, Channel, Engine, Graph, NodeFailed, Retry, append
from eventgraph.models import Messages, ScriptedProvider, ToolCall, call_model
from tests.tui.driving import using
from tests.tui.terminal import Terminal

NASTY = "[/x][bold]\x1b]0;owned\x07\x9b31m\u202e\x7f界"
SHOWN = r"[/x][bold]\x1b]0;owned"
CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202e]")


@pytest.fixture
def nasty_db(tmp_path):
    """Every name and value holds markup, escapes and wide characters. One value is huge."""
    call = ToolCall(NASTY, {NASTY: NASTY})
    provider = ScriptedProvider([{"content": NASTY, "tool_calls": [call]}] * 9, model=NASTY)

    def speak(state, ctx):
        ctx.progress(NASTY)
        ctx.effect(NASTY, str, NASTY)
        if ctx.attempt == 1:
            raise ValueError(NASTY)
        reply = call_model(ctx, provider, state["messages"])
        value = {NASTY: [NASTY, "界" * 500_000], (1, 2): {b"\x1b"}, "\ud800": float("nan")}
        return {NASTY: value, "messages": reply.message}

    def ask(_state, ctx):
        raise ValueError(ctx.interrupt({NASTY: NASTY}))

    graph = Graph({NASTY: Channel(), "messages": Channel(Messages, reducer=append)}, name=NASTY)
    graph.add_node(NASTY, speak, retry=Retry(tries=2, pause=0))
    graph.add_node(f"{NASTY}?", ask)
    graph.add_edge(START, NASTY)
    graph.add_conditional_edges(NASTY, lambda _: NASTY, {NASTY: f"{NASTY}?"})
    path = tmp_path / "[bold]\x1b]0;owned\x07.db"
    with Engine(graph, path, durability="normal") as engine:
        engine.run({"messages": [NASTY]}, thread=f"{NASTY}1")
        engine.fork(f"{NASTY}1", to=NASTY)
        with suppress(NodeFailed):
            engine.resume(f"{NASTY}1", NASTY)
        engine.resume(NASTY)
    return path


@pytest.mark.anyio
async def test_every_screen_shows_stored_text_as_text(nasty_db, size):
    async with using(nasty_db, size, thread=NASTY) as user:

        async def visit(*keys, shows=SHOWN[:12]):
            await user.press(*keys)
            await user.sees(shows)
            assert not CONTROLS.search("".join(user.lines))
            assert {len(line) + line.count("界") for line in user.lines} == {size[0]}

        for key in "sdbtpoe":
            await visit("G", "h", key)
        for _ in range(4):
            await visit(",", ",", ",")
        for dialog in "xciafrW":
            await visit("G", dialog)
            await user.press("escape")
        await visit("Y", shows="Copied [/x]")
        await visit("h", "s", "tab", "g", "y", shows="Copied 500,")
        assert not CONTROLS.search(user.app.clipboard.replace("\n", ""))
        assert json.loads(user.app.clipboard)["v"][0] == [NASTY, [NASTY, "界" * 500_000]]
        await visit("escape", "escape")
        await visit("1", "s", shows="Failed in [/x]")


def test_the_installed_command_in_a_terminal(nasty_db):
    with Terminal("tui", "--db", nasty_db) as terminal:
        terminal.expect("2 threads", "1 failed", SHOWN[:12])
        for key, shown in [("s", "[State]"), ("p", "Edges"), ("i", "Inbox (1)"), ("a", "Approve")]:
            terminal.type(key)
            terminal.expect(shown)
        terminal.type("\r")
        terminal.expect("Answered", "No open questions")
        terminal.type("q")
        terminal.expect("STEP")
        assert terminal.quit()[0] == 0
    output = terminal.output.decode()
    assert not re.search("\x1b]0;owned|owned\x07|\x9b|\u202e", output)
    assert "\x1b[?1049l" in output  # It gave the screen back.


def test_it_ends_when_its_terminal_is_gone(nasty_db):
    with Terminal("tui", "--db", nasty_db) as terminal:
        terminal.expect("2 threads")
        assert terminal.hang_up() != 0


def test_the_demo_ends_in_the_interface(tmp_path):
    for index in range(20):
        (tmp_path / f"{index}.txt").write_text(str(index % 7))
    with Terminal("demo", tmp_path) as terminal:
        terminal.expect("Press Enter")
        terminal.type("\n")
        terminal.expect("step 3 of 3", "STEP")
        assert terminal.quit()[0] == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "does not exist"), (b"hello", "not an eventgraph log"), (b"", "needs a terminal")],
)
def test_what_cannot_be_opened_is_explained_and_left_alone(db, content, message):
    if content is not None:
        db.write_bytes(content)
    command = [sys.executable, "-m", "eventgraph", "tui", "--db", db]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert (db.read_bytes() if db.exists() else None) == content


@pytest.mark.anyio
@pytest.mark.parametrize("text", ["risk 2 of 10", "A-17"], ids=["later", "at its start"])
async def test_a_damaged_thread_is_shown_as_far_as_it_is_whole(shop_db, size, text):
    connection = apsw.Connection(str(shop_db))
    connection.execute("UPDATE commits SET events = replace(events, ?, 'x')", (text,))
    connection.close()
    async with using(shop_db, size, thread="order-17") as user:
        await user.sees("is damaged at", "order-17", without=["a answer", "HEAD", "OFFLINE"])
        if text != "A-17":
            assert user.screen.count("DAMAGED") == 2
            await user.press("g", "l", "s")
            await user.sees("amount 400")
        await user.go_to("order-16")
        await user.sees("no such order")
