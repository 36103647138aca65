"""Reading a log by keyboard and mouse, at both sizes."""

import json
import shutil
from pathlib import Path

import pytest

from eventgraph import Engine
from tests.tui import shop
from tests.tui.driving import NARROW, WIDE, using

pytestmark = pytest.mark.anyio

LIVE_RUN = Path(__file__).parents[2] / "fixtures" / "live" / "weather.db"


async def test_threads_nest_filter_and_open(shop_db, size):
    async with using(shop_db, size) as user:
        await user.sees(
            "6 threads 1 failed 2 waiting", "└ what-if", "▌1 order-16 FAILED", "inbox 2"
        )
        await user.sees("approve send_refund(", "3 without findings")
        await user.press("j")
        await user.sees("▌2 order-17")
        await user.press("/")
        await user.type("status:wating")
        await user.press("enter")
        await user.sees("Did you mean 'waiting'?", "status:wating")
        await user.press("ctrl+u")
        await user.type("status:waiting graph:support")
        await user.press("enter")
        await user.sees("▌1 chat-2", without=["order-17", "chat-1"])
        await user.press("/")
        await user.type('text:"paid 75"')
        await user.press("enter")
        await user.sees("↳ what-if", "1 match", "paid 75", without=["chat-2"])
        await user.press("enter")
        await user.sees("what-if > step 4", "[Event]", 'result "paid 75"', "PAST")
        await user.press("escape", "escape", "escape")
        await user.sees("chat-2", "order-17")
        await user.press("G", "enter")
        await user.sees("STEP", "chat-1 > step 5 of 5")


async def test_the_list_turns_its_pages(db, size):
    with Engine(shop.support_graph(), db, durability="normal") as engine:
        for index in range(230):
            engine.run(thread=f"t{index}", max_steps=0)
    async with using(db, size) as user:
        await user.sees("230 threads", "▌ t229")
        await user.press("G")
        await user.sees("▌ t0 ")
        await user.press("g")
        await user.type("j" * 99)
        await user.press("j")
        await user.sees("▌ t129 ")
        await user.press("k")
        await user.sees("▌ t130 ")


async def test_scrubbing_by_step_and_by_event_into_subgraphs_and_sends(shop_db, size):
    async with using(shop_db, size, thread="order-17") as user:
        await user.press("s")
        await user.sees("HEAD", "? approve", "amount 400 v5")
        await user.press("h", "h", "h", "h")
        await user.sees("PAST", "step 0 of 4", "amount 0 v0")
        await user.press("l", ",", ",", "tab", "G", "shift+tab")
        await user.sees("step 1 of 4", "price[2]", "Pending", "amount 335 by price[2]")
        await user.press("tab", "g", "shift+tab", ":")
        await user.type("#37")
        await user.press("enter")
        await user.sees("Inside fraud", "risk 2 v3", "#37 commit → verdict")
        await user.press("d")
        await user.sees("~ risk v2 → v3 by score")
        await user.press("G")
        await user.sees("HEAD", without=["#3"])


async def test_diff_blame_and_the_raw_event(shop_db, size):
    async with using(shop_db, size, thread="order-15") as user:
        await user.press("h", "h", "d")
        await user.sees("Step 2 → step 3", "by fraud", '+ [1] "risk 2 of 10"', "6 channels unch")
        await user.press("s", "tab", "j", "j", "j", "b")
        await user.sees("amount int, add", "● v4 step 1 price[1]", "v3 step 1 price[0]")
        await user.press("<")
        await user.sees("step 1 of 4")
        await user.press(">")
        await user.sees("No later write to amount.")
        await user.press("e")
        await user.sees("#14 step", "trace", "price[send]")


async def test_scrubbing_keeps_the_selection_and_the_folds(shop_db, size):
    async with using(shop_db, size, thread="chat-1") as user:
        await user.press("s", "tab", "g")
        await user.sees("▾ messages 6 items")
        await user.press("enter", "h", "h")
        await user.sees("▌▸ messages 5 items")


async def test_an_agent_reads_as_a_conversation_with_its_exact_requests(shop_db, size):
    async with using(shop_db, size, thread="chat-1") as user:
        await user.press("t")
        await user.sees("[Chat]", "refunded 40 for A-17", "step 5 · 412 in, 37 out", " 449")
        await user.press("tab", "g")
        await user.sees("My kettle from order A-17", '→ find_order {"order": "A-17"}')
        await user.press("j", "j", "j", "enter")
        await user.sees("Request", "2 messages, 2 tools", "You work at the help desk")
        await user.press("escape", "shift+tab", "x")
        await user.sees("6 messages, 2 tools")


async def test_a_real_model_s_run(db, size):
    shutil.copy(LIVE_RUN, db)
    async with using(db, size, thread="react-openai") as user:
        await user.press("t")
        await user.sees("[Chat]", "assistant step 3 ·")
        await user.press("x")
        await user.sees("Request", "1 tool")


async def test_failures_retries_and_parallel_tasks(shop_db, size):
    async with using(shop_db, size, thread="order-16") as user:
        await user.sees("lookup FAILED", "LookupError: no such order", "raise LookupError")
        await user.click("in lookup")
        await user.press("enter")
        await user.sees("Traceback")
        await user.press(":")
        await user.type("order-17")
        await user.press("enter", "!")
        await user.sees("order-17 > step 2 of 4", "policy 1 retry")
        await user.sees("policy, try 1", "the policy service is down")
        await user.press("h")
        await user.sees("4 tasks in", "price[0]", "price[2]")
        await user.until(lambda: "r" in user.lines[-2] and "?" in user.lines[-2])


async def test_the_graph_shows_the_path_and_the_cursor(shop_db, size):
    async with using(shop_db, size, thread="order-17") as user:
        await user.press("p")
        await user.sees("? approve", "✓ fraud ⊞", "○ pay")
        await user.press("h", "h")
        await user.sees("● history", "● policy", "○ fraud")
        await user.press("l", *"," * 7)
        await user.sees("refund > fraud", "● score ↺")


async def test_searching_a_thread(shop_db, size):
    async with using(shop_db, size, thread="order-17") as user:
        await user.press("/")
        await user.type("RISK 2")
        await user.press("enter")
        await user.sees("event 39 of", '"risk 2 of 10"')
        await user.press("n")
        await user.sees("event 42 of")
        await user.press("n", "N")
        await user.sees("event 42 of")
        await user.press("/")
        await user.type(".*")
        await user.press("enter")
        await user.sees("No event of this thread holds .*")


async def test_keys_that_arrive_in_one_burst_reach_their_prompt_and_close_it_once(shop_db):
    async with using(shop_db) as user:
        await user.type([*":chat-1", "enter", "enter"])
        await user.sees("chat-1 > step 5 of 5", without=["Go to"])
        await user.type([*"/refunded", "enter"])
        await user.sees("[Event]", "refunded 40", without=["Search this thread"])


async def test_comparing_a_fork_with_its_parent_and_with_the_mark(shop_db, size):
    async with using(shop_db, size, thread="what-if") as user:
        await user.press("c")
        await user.sees("order-15 step 4 │ what-if step 4", "update", "amount 65 │ amount 75")
        await user.press("escape", "g", "m", "G", "d")
        await user.sees("Mark (step 0) → step 4", "+ 75")
        await user.press("c")
        await user.sees("what-if step 0 │ what-if step 4", "amount 0 │ amount 75")


async def test_copying_and_saving(shop_db, size, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with using(shop_db, size, thread="order-15") as user:
        await user.press("Y")
        assert user.app.clipboard.startswith("order-15@")
        await user.press("y")
        assert json.loads(user.app.clipboard) == {"type": "released", "status": "completed"}
        await user.press("s", "tab", "j", "w")
        await user.type("runs.db")
        await user.press("enter")
        await user.sees("That file exists already.")
        await user.type(".json")
        await user.press("enter")
    assert json.loads((tmp_path / "runs.db.json").read_text()) == ["kettle", "toaster"]


async def test_the_mouse(shop_db, size):
    async with using(shop_db, size) as user:
        await user.click("order-15")
        await user.sees("▌ order-15")
        await user.click("order-15")
        await user.click("history, policy")
        await user.sees("step 2 of 4")
        await user.click("Diff")
        await user.sees("[Diff]")
        await user.pilot.click(offset=(3, size[1] - 2))
        await user.sees("step 0 of 4")
        await user.click("inbox 2")
        await user.sees("Inbox (2)")
        await user.click("Esc back")
        await user.sees("[Diff]")


async def test_help_the_palette_and_the_themes(shop_db, size):
    async with using(shop_db, size, thread="order-17") as user:
        assert user.lines[-1].rstrip().endswith("? help  q quit")
        await user.press("?")
        await user.sees("on one time axis", "h ← Previous step")
        await user.press("escape", "T")
        assert not user.app.current_theme.dark
        await user.press("ctrl+p")
        await user.type("who changed the sel")
        await user.sees("Key: b")
        await user.press("enter")
        await user.sees("[Blame]")


async def test_resizing_and_zooming_keep_the_cursor(shop_db):
    async with using(shop_db, WIDE, thread="order-17") as user:
        await user.press("h", "h")
        await user.pilot.resize_terminal(*NARROW)
        await user.sees("step 2 of 4", "STEP", "[Call]", without=["THREAD"])
        await user.press("z")
        await user.sees("STEP", without=["[Call]"])
        await user.press("escape", "escape")
        await user.sees("THREAD", "▌2 order-17", without=["STEP"])
        await user.pilot.resize_terminal(20, 6)
        await user.press("enter", "l", "p", "o")
        await user.pilot.resize_terminal(*WIDE)
        await user.sees("step 3 of 4", "STEP", "[Call]")
