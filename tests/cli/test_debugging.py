import pytest

FLOW = """
from eventgraph import START, Channel, Graph, append

def greet(state, ctx):
    return {"log": ctx.effect("name", str, state["x"]) + " says hello\\x1b"}

async def divide(state):
    divisor = state["x"]
    return {"log": 6 // divisor}

graph = Graph({"x": Channel(), "log": Channel(reducer=append)})
graph.add_node("greet", greet)
graph.add_node("divide", divide)
graph.add_edge(START, "greet")
graph.add_edge("greet", "divide")
"""
GRAPH = "flow.py:graph"


@pytest.fixture
def cli(cli):
    (cli.folder / "flow.py").write_text(FLOW)
    cli("run", GRAPH, "--thread", "good", "--input", '{"x": 2}')
    cli("run", GRAPH, "--thread", "bad", "--input", '{"x": 0}', exits=1)
    return cli


def test_replay(cli):
    good, bad = cli.lines("replay", GRAPH, "--all")
    assert (good["ok"], good["tasks"], bad["failure"]["type"]) == (True, 2, "ZeroDivisionError")
    cli("export", "good", "--output", "good.jsonl")
    (cli.folder / "flow.py").write_text(FLOW.replace("hello", "goodbye"))
    shown = cli("replay", GRAPH, "good.jsonl", "--db", "none.db", exits=1).stdout
    assert "step 1, node 'greet'" in shown
    assert r"~ log: 2 says [-hello-]{+goodbye+}\x1b" in shown
    found = cli.json("replay", GRAPH, "good", exits=1)["divergence"]
    assert (found["kind"], found["recorded"]) == ("write", {"log": "2 says hello\x1b"})
    cli("replay", GRAPH, "good", "--step", "2..")
    for mistake in ([], ["nope"], ["good", "--step", "x"], ["flow.py"], ["missing.jsonl"]):
        cli("replay", GRAPH, *mistake, exits=2)


def test_the_debugger(cli):
    done = cli.paste(f"printf 'p divisor + 41\\nc\\n' | eventgraph replay {GRAPH} bad --pdb")
    assert "(Pdb) 41" in done.stdout
    for where in ("--step 1", "--node divide"):
        keys = """printf 'p state["x"] + 40\\nc\\n'"""
        assert (
            "(Pdb) 42" in cli.paste(f"{keys} | eventgraph replay {GRAPH} good --pdb {where}").stdout
        )
    left = cli("replay", GRAPH, "good", "--pdb", "--step", "1", stdin=b"q\n", exits=1)
    assert "match" not in left.stdout


def test_whatif_and_diff(cli):
    state = cli.json("whatif", GRAPH, "bad", "--at", "1", "--values", '{"x": 3}', "--to", "f")
    assert state["values"]["log"] == ["0 says hello\x1b", 2]
    assert cli.json("whatif", GRAPH, "good", "--result", '"Ann"')["values"]["log"][0][:3] == "Ann"
    cli("whatif", GRAPH, "good", "--answer", "1", exits=2)
    assert "~ x: 0 -> 3" in cli("diff", "bad", "f").stdout
    assert cli.json("diff", "bad", "f")["moves"][0][1]["source"] == "update"
    [channel] = cli.json("diff", "good", "--from", "1")["channels"]
    assert channel["differences"] == [{"kind": "added", "path": [1], "after": 3}]


def test_blame_stats_and_draw(cli):
    writes = cli.lines("blame", "good", "log")
    assert [(w["step"], w["node"], w["version"]) for w in writes] == [
        (1, "greet", 2),
        (2, "divide", 3),
    ]
    assert cli.lines("blame", "good", "log", "--limit", "1") == writes[1:]
    assert [item["node"] for item in cli.lines("blame", "good", "log", "--items")] == [
        "greet",
        "divide",
    ]
    assert "\x1b" not in cli("blame", "good", "log").stdout
    assert [(n["node"], n["failures"]) for n in cli.lines("stats")] == [("divide", 1), ("greet", 0)]
    assert "greet" in cli("stats", "good").stdout
    assert "divide (failed)" in cli("draw", "bad").stdout
    assert cli("draw", "--graph", GRAPH, "--format", "dot").stdout.startswith("digraph")
    assert cli.json("draw", "good")["edges"][0]["taken"] == 1


def test_check(cli):
    assert cli.lines("check", GRAPH) == []
    (cli.folder / "flow.py").write_text(FLOW.replace('"divide"', '"split"'))
    found = cli.json("check", GRAPH, exits=1)
    assert (found["thread"], found["reasons"]) == ("bad", ["the pending node 'divide' is gone"])
    cli("check", GRAPH, "--rename", "divide=split")
