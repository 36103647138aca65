import json

import pytest


def sends_in(text):
    return [line for line in text.splitlines() if line.startswith("divide[")]


@pytest.mark.parametrize("graph", ["flows.py:spreading", "flows.py:hosting"])
def test_the_sends_that_failed_last_are_named_with_their_input(cli, graph):
    both = [
        'divide[1] {"n": -1} failed with ZeroDivisionError',
        'divide[3] {"n": 0} failed with ZeroDivisionError',
    ]
    failed = cli("run", graph, "--thread", "t", "--input", '{"x": [1, -1, 2, 0]}', exits=1)
    assert sends_in(failed.stderr) == both
    first = cli.json("show", "t")["checkpoint_id"]
    (cli.folder / "mended").touch()
    assert sends_in(cli("recover", graph, "t", exits=1).stderr) == both[1:]
    assert sends_in(cli("show", "t").stdout) == both[1:]
    assert sends_in(cli("show", "t", "--at", first).stdout) == both


def test_many_failed_sends_are_counted(cli):
    failed = cli("run", "flows.py:spreading", "--input", json.dumps({"x": [0] * 13}), exits=1)
    assert len(sends_in(failed.stderr)) == 10
    assert "3 more failed." in failed.stderr


def test_only_json_has_the_frames_of_eventgraph_itself(cli):
    graph = "flows.py:spreading"
    failed = cli("run", graph, "--thread", "t", "--input", '{"x": [0]}', "--json", exits=1)
    assert "context.py" in json.loads(failed.stdout)["error"]["traceback"]
    for text in (failed.stderr, cli("show", "t").stdout, cli("replay", graph, "t").stdout):
        assert 'ctx.effect("divide"' in text
        assert "ZeroDivisionError: " in text
        assert "context.py" not in text
        assert "contextlib.py" not in text
