"""What the commands show of model calls: their cost, their retries and their images."""

import shutil
from base64 import b64encode
from pathlib import Path

import pytest
from genai_prices import Usage as PricedUsage
from genai_prices import calc_price

from eventgraph import Engine, Usage
from eventgraph.agents import TypedAgent, create_react_graph
from eventgraph.models import Media, Message, Reply, ScriptedProvider, ToolCall
from tests.engines import chain

PNG = Media("image/png", b"\x89PNG" + bytes(range(250)) * 8, name="../evil.png")
LINKED = Media("image/png", url="http://127.0.0.1:9/cat.png")


def reply(model, tokens=1000, *calls):
    return Reply(Message("assistant", "Hm.", calls), model=model, usage=Usage(tokens, 100))


def talk(cli, thread, *replies, turns=1, said="Hi", **options):
    graph = create_react_graph(ScriptedProvider(replies), name=thread, **options)
    with Engine(graph, cli.folder / "eventgraph.db") as engine:
        for _ in range(turns):
            engine.run({"messages": said}, thread=thread)


def test_cost_covers_turns_and_children_and_is_never_partial(cli):
    task = ToolCall("task", {"subagent_type": "aide", "description": "Go."})
    team = [TypedAgent("aide", "Helps.")]
    script = reply("gpt-4o", 1000, task), reply("gpt-4o-mini"), reply("gpt-4o")
    talk(cli, "team", *script, subagents=team)
    talk(cli, "twice", reply("gpt-4o"), reply("gpt-4o"), turns=2)
    talk(cli, "mixed", reply("gpt-4o"), reply("mystery"), reply("gpt-4o"), turns=3)

    listed = {each["graph"]: each for each in cli.lines("threads")}
    costs = {"team": 0.00721, "aide": 0.00021, "twice": 0.007, "mixed": None}
    assert {graph: each["cost"] for graph, each in listed.items()} == costs
    assert listed["team"]["usage"]["total_tokens"] == 3300
    nodes = {each["graph"]: each["cost"] for each in cli.lines("stats") if each["node"] == "model"}
    assert nodes == costs | {"team": 0.007}
    for command in "threads", "stats":
        rows = cli(command).stdout.splitlines()
        assert any("twice" in row and "$0.0070" in row for row in rows)
        assert not any("mixed" in row and "$" in row for row in rows)
    cli("verify")


def test_each_call_has_the_rate_of_its_own_length(cli):
    model, lengths = "gemini-2.5-pro", (150_000, 150_000, 250_000)
    talk(cli, "long", *(reply(model, length) for length in lengths), turns=3)
    usages = (PricedUsage(input_tokens=length, output_tokens=100) for length in lengths)
    due = sum(calc_price(usage, model).total_price for usage in usages)
    assert cli.json("threads")["cost"] == pytest.approx(float(due))


def test_a_thread_of_format_1_lists_no_tokens_until_it_is_rebuilt(cli):
    def tokens():
        (agent,) = (each for each in cli.lines("threads") if each["thread"] == "agent")
        return agent["usage"] and agent["usage"]["total_tokens"]

    shutil.copy(
        Path(__file__).parents[2] / "fixtures/format-1/log.db", cli.folder / "eventgraph.db"
    )
    assert tokens() is None
    cli("rebuild")
    assert tokens() == 30


def test_a_providers_retries_are_counted(cli):
    def ask(state, ctx):
        ctx.record("model.retried", {"attempt": 1, "error": "Busy", "status": 429, "wait": 2.0})

    with Engine(chain(ask=ask), cli.folder / "eventgraph.db") as engine:
        engine.run(thread="t")
    assert cli.json("stats")["model_retries"] == 1


def test_media_is_described_and_saved_only_where_the_user_says(cli):
    talk(cli, "t", "A cat.", said=Message("user", "See?", media=[PNG, LINKED]))
    assert "image/png, 2.0 kB" in cli("show", "t").stdout
    for command in ["show", "t"], ["show", "t", "--json"], ["events", "t"], ["media", "t"]:
        printed = cli(*command).stdout
        assert b64encode(PNG.data)[:8].decode() not in printed
        assert "x89" not in printed
    assert [each["size"] for each in cli.lines("media", "t")] == [len(PNG.data), None]

    cli("media", "t", "--save", "1", "cat.png")
    assert (cli.folder / "cat.png").read_bytes() == PNG.data
    assert "exists already" in cli("media", "t", "--save", "1", "cat.png", exits=2).stderr
    assert "fetches none" in cli("media", "t", "--save", "2", "b.png", exits=2).stderr
    assert "no number 3" in cli("media", "t", "--save", "3", "b.png", exits=2).stderr
