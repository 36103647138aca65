"""Following a parent into its children, and reading a strict profile's receipts."""

import apsw
import pytest

from eventgraph import START, Channel, Engine, Graph, Log, Usage, append
from eventgraph.agents import TypedAgent, create_react_graph
from eventgraph.models import Media, Message, OpenAIProvider, Reply, ScriptedProvider, ToolCall
from tests.models.servers import ModelServer, Says, error
from tests.tui import agents, shop
from tests.tui.driving import using

pytestmark = pytest.mark.anyio


async def test_a_key_or_a_click_leads_into_a_child_and_u_leads_back(db, size):
    agents.delegate(db)
    async with using(db, size, thread="desk") as user:
        await user.press("t")
        await user.sees(
            "→ task ↳ finder 898 tok completed", "↳ payer 449 tok interrupted", "v subagent"
        )
        await user.sees("? tool ↳ payer")
        await user.press("v")
        await user.sees("desk/payer.", "Refund A-17.", "u parent", without=["a answer"])
        await user.press("u")
        await user.click("↳ finder")
        await user.sees("desk/finder.", "It is done.")
        await user.press("u", "o", "enter", "j", "enter", "j", "j")
        await user.sees("desk > step", "task → finder", "Step 2 find_order", 'order: "A-17"')


async def test_from_the_past_a_child_opens_where_it_stood_then(db):
    agents.delegate(db)
    with Log(db, readonly=True) as log:
        first = next(each for each in log.scan("desk") if each.event.type == "child_advanced")
    async with using(db, thread="desk") as user:
        await user.go_to(f"#{first.position}")
        await user.sees(" running", without=["tok completed"])
        await user.press("v")
        await user.sees("desk/", f"event {first.event.reached} of", "PAST")
        await user.press("u")
        await user.sees(f"desk > step 2 of 2 > event {first.position} of")
        await user.press("g", "v")
        await user.sees("No subagent has begun in this step.")


async def test_a_reused_call_id_leads_to_each_call_s_own_child(db):
    def task(agent):
        return ToolCall("task", {"subagent_type": agent, "description": "Go."}, id="same")

    plain = ToolCall("find_order", {"order": "A-17"}, id="same")
    provider = ScriptedProvider([plain, task("one"), "1", task("two"), "2", "Both."])
    team = [TypedAgent("one", "First."), TypedAgent("two", "Second.")]
    with Engine(create_react_graph(provider, [shop.find_order], subagents=team), db) as engine:
        engine.run({"messages": "Hi."}, thread="t")
    async with using(db, (120, 50), thread="t") as user:
        await user.press("t")
        await user.sees('→ find_order {"order"', '2 find_order("A-17")', "task → one")
        assert user.screen.count("↳") == 2
        assert user.screen.index("→ task ↳ one") < user.screen.index("→ task ↳ two")


async def test_an_agent_that_a_node_runs_can_be_visited_too(db):
    with Log(db) as log:
        bound = TypedAgent("poet", "Rhymes.").bind(ScriptedProvider(["A rose."]), log)
        graph = Graph({"poem": Channel(str)})
        graph.add_node(
            "ask", lambda _, ctx: {"poem": bound.run("Go.", thread="p", context=ctx).report}
        )
        graph.add_edge(START, "ask")
        with Engine(graph, log) as engine:
            engine.run(thread="t")
    async with using(db, thread="t") as user:
        await user.sees("Subagents", "↳ poet completed")
        await user.press("v")
        await user.sees(" p > step", "A rose.")
        await user.press("u")
        await user.sees(" t > step")


async def test_a_strict_call_shows_its_receipt_and_what_was_really_sent(db, size):
    epoch = agents.ask_strictly(db).id[:12]
    async with using(db, size, thread="strict") as user:
        await user.press("t")
        await user.sees(f"sent from epoch {epoch}")
        await user.press("x")
        await user.sees(
            *(
                "Receipt: verified",
                "outcome succeeded",
                f"epoch {epoch} of alice",
                "chat: 1 record",
            ),
            *("You are a careful clerk.", "What is 1 + 2?"),
            without=["Smuggled"],
        )
        await user.press("escape")
        await user.go_to("#6")
        await user.sees(f"▌ #6 receipt: epoch {epoch}")
        await user.press("x")
        await user.sees("Receipt: verified")


async def test_a_changed_record_is_named_and_the_graph_s_messages_are_not_passed_off(db):
    agents.ask_strictly(db)
    connection = apsw.Connection(str(db))
    connection.execute("UPDATE commits SET events = replace(events, '1 + 2', '1 + 3')")
    connection.close()
    async with using(db, thread="strict") as user:
        await user.press("x")
        await user.sees(
            "Receipt: TAMPERED", "Record 0 of feed 'chat'", "only what the graph presented"
        )


async def test_cost_is_shown_and_an_image_is_described_and_saved(db, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    png = Media("image/png", bytes(range(250)) * 8)
    reply = Reply(Message("assistant", "A cat."), model="gpt-4o", usage=Usage(1000, 100))
    with Engine(create_react_graph(ScriptedProvider([reply])), db) as engine:
        engine.run({"messages": Message("user", "See?", media=[png])}, thread="t")
    async with using(db, thread="t") as user:
        await user.press("t")
        await user.sees("1.1k tokens $0.0035", "100 out · $0.0035")
        await user.click("<image/png, 2.0 kB>")
        await user.press("w", "enter")
        await user.sees("Saved to media.png")
    assert (tmp_path / "media.png").read_bytes() == png.data


async def test_a_providers_retry_is_shown_with_its_request(db):
    with ModelServer(error(429, "Slow down."), Says("Hello.")) as server:
        provider = OpenAIProvider(model="m", base_url=server.url, api_key="", backoff=0)
        with Engine(create_react_graph(provider), db) as engine:
            engine.run({"messages": "Hi."}, thread="t")
    async with using(db, thread="t") as user:
        await user.press("x")
        await user.sees("Attempt 1 failed", "Slow down.")
        await user.press("escape")
        await user.go_to("1")
        await user.press("enter")
        await user.sees("model retries in")


async def test_chat_has_the_calls_inside_a_subgraph_folded(db):
    script = [ToolCall("find_order", {"order": "A-17"}), "One kettle."]
    graph = Graph({"report": Channel(str)})
    graph.add_node("research", create_react_graph(ScriptedProvider(script), [shop.find_order]))
    graph.add_edge(START, "research")
    outer = Graph({"messages": Channel(list, reducer=append)})
    outer.add_node("team", graph)
    outer.add_edge(START, "team")
    with Engine(outer, db) as engine:
        engine.run({"messages": [{"role": "user", "content": "Look."}]}, thread="t")
    async with using(db, thread="t") as user:
        await user.press("t")
        await user.sees("Look.", "▸ team → find_order", without=["One kettle."])
        await user.click("▸ team → find_order")
        await user.press("enter")
        await user.sees("← find_order", "One kettle.")
