"""From the first screen of a log of 64 threads to a cause, in five keys or fewer, at 80x24."""

import pytest

from eventgraph import END, START, Channel, Engine, Graph, Log, NodeFailed
from eventgraph.debug import triage
from eventgraph.debug.browsing import trace
from eventgraph.debug.diagnosis.survey import LogSurvey, ThreadLines, ThreadQuery
from eventgraph.testing import Clock
from tests.tui import incidents
from tests.tui.driving import NARROW, using

pytestmark = pytest.mark.anyio

CAUSES = {
    "a failed Send": ("j enter", "parse x200: 199 done, 1 failed", "parse[137]", 'doc: "n/a"'),
    "a tool that raised": ("! ! enter", "completed !", "ConnectionError: the order", "order: 4031"),
    "one in a subagent": ("4", "task → policy", "TimeoutError: kb index", 'said "30 days."'),
    "a loop": ("5", "model, get_order(4012) x7", "with the same arguments and result"),
    "a token blow-up": ("S S S enter", "ticket-4024", "returned 264 kB", "was shown only"),
    "a slow tool": ("S S enter", "! track(4019)", "track took 6.0s, usually 30ms"),
    "an early write": ("enter <", "step 5 of 35", "post terms.tax.parts 4 → 0"),
    "the same, from why": ("W <", "step 5 of 35", "[Blame]", "4 → 0"),
}


@pytest.mark.parametrize("cause", CAUSES)
async def test_a_cause_is_five_keys_away(incidents_db, cause):
    keys, *shown = CAUSES[cause]
    assert len(keys.split()) <= 5
    async with using(incidents_db, NARROW, read_only=True) as user:
        await user.sees("64 threads 2 failed 5 suspect 1 waiting")
        await user.press(*keys.split())
        await user.sees(*shown)


async def test_experiments_run_on_request_and_lead_to_the_write(incidents_db):
    async with using(incidents_db, NARROW, graph=incidents.billing_graph()) as user:
        await user.press("W")
        await user.sees("close raised ZeroDivisionError", "x run exp", without=["post wrote"])
        await user.press("x")
        await user.sees("post wrote terms.tax.parts = 0 at step 5")
        await user.press("enter")
        await user.sees("step 5 of 35", "[Blame]", "4 → 0")


async def test_a_path_is_followed_back_and_forth_past_the_other_writes(incidents_db):
    async with using(incidents_db, NARROW, thread="bill-2") as user:
        await user.press("h", "s")
        await user.click("parts: 0")
        await user.press("b")
        await user.sees("terms.tax.parts", "step 5 post", without=["step 34 post"])
        await user.press("<")
        await user.sees("step 5 of 35")
        await user.press("h", "h", ">")
        await user.sees("step 5 of 35")
        await user.press(">")
        await user.sees("No later write to terms.tax.parts.")
        await user.press("backspace", "backspace")
        await user.sees("step 3 of 35", without=["No later write"])


async def test_the_table_filters_by_what_was_found(incidents_db):
    filters = {"has:loop": "4012", "time:>2s": "4019", "tokens:>8k tool:search_kb": "4024"}
    async with using(incidents_db, NARROW) as user:
        for typed, ticket in filters.items():
            await user.type(["/", *typed, "enter"])
            await user.sees("1 match", f"▌1 ticket-{ticket} completed !", without=["bill-2"])


async def test_every_send_can_be_reached_and_a_reply_is_rendered(incidents_db):
    async with using(incidents_db, NARROW) as user:
        await user.press("2")
        await user.press("z", *["pagedown"] * 11, "z")
        await user.sees("Input of parse[199]")
        await user.go_to("ticket-4000")
        await user.press("t")
        await user.sees("Order 17 ships today:", "• see the tracker (https://t.example)")
        styles = (part.style for row in user.app.screen._compositor.render_strips() for part in row)
        assert not any(style and style.link for style in styles)


def test_a_survey_forms_the_groups_of_triage(incidents_db):
    with Log(incidents_db, readonly=True) as log:
        survey = LogSurvey(log, ThreadLines(log), ThreadQuery())
        while not (report := survey.read_on()).is_done:
            pass
        groups = [[line.info.thread for line in g.lines if line.findings] for g in report.leaders]
        assert sorted(filter(None, groups)) == sorted(g.threads for g in triage(log, cache=False))


def test_a_thread_is_read_once_though_it_is_also_a_peer(incidents_db):
    def commits_read(at_once):
        commits = []
        lines = ThreadLines(log, lambda: commits.append(1))
        for start in range(0, len(infos), at_once):
            lines.of(infos[start : start + at_once])
        return len(commits)

    with Log(incidents_db, readonly=True) as log:
        infos = log.threads()
        assert commits_read(10) == commits_read(len(infos))


async def test_a_skipped_send_is_not_passed_off_as_done_and_metadata_filters(db):
    graph = incidents.batch_graph(Clock(ticks=False))
    with Engine(graph, db, durability="normal") as engine:
        with pytest.raises(NodeFailed):
            engine.run(thread="ours", metadata={"owner": "ada"})
        engine.recover("ours", skip=[137])
        engine.run(thread="theirs", max_steps=0)
    async with using(db, NARROW) as user:
        await user.type(["/", *"meta:owner=ada", "enter"])
        await user.sees("1 match", "ours", without=["theirs"])
        await user.press("enter")
        await user.sees("199 done, 1 skipped")


async def test_a_long_thread_has_one_axis_without_its_pauses_and_every_step(db, clock, monkeypatch):
    monkeypatch.setattr(trace, "WHOLE_STEPS_MAX", 10)
    monkeypatch.setattr(trace, "BLOCK_STEPS", 4)
    graph = Graph({"n": Channel(int, initial=0)})
    graph.add_node("count", lambda state: {"n": state["n"] + 1})
    graph.add_edge(START, "count")
    graph.add_conditional_edges("count", lambda state: "count" if state["n"] < 16 else END)
    with Engine(graph, db, durability="normal") as engine:
        engine.run(thread="long", max_steps=5)
        clock.move(7 * 86400)
        engine.resume("long", max_steps=100)
    async with using(db, NARROW, thread="long") as user:
        await user.sees("0-11 12 earlier steps", without=["7d"])
        for key, end in ("k", 0), ("j", 16):
            seen = set()
            while end not in seen:
                await user.press(key)
                seen.add(user.app.browser.navigator.scene.place.step)
            assert seen >= set(range(1, 12))
        await user.press("g", "z")
        await user.sees("8-16 9 later steps", without=["7d"])
