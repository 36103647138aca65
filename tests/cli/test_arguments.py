import pytest

FLOW = """
from __future__ import annotations
from dataclasses import dataclass
from typing import TypedDict
from eventgraph import START, Graph
{imports}

@dataclass
class Box:
    size: int

class State(TypedDict):
    box: Box

graph = Graph(State)
graph.add_node("pack", lambda state: dict(box=Box(SIZE)))
graph.add_edge(START, "pack")
"""


def write(cli, name, text):
    (cli.folder / name).parent.mkdir(parents=True, exist_ok=True)
    (cli.folder / name).write_text(text)


@pytest.mark.parametrize(
    ("spec", "file", "imports"),
    [
        ("app/flow.py:graph", "app/flow.py", "from sibling import SIZE"),
        ("app/flow.py:graph", "app/flow.py", "from app.sibling import SIZE"),
        ("app/json.py:graph", "app/json.py", "from json import loads; SIZE = loads('3')"),
        ("app/my-flow.v2.py:graph", "app/my-flow.v2.py", "SIZE = 3"),
        ("package/flow.py:graph", "package/flow.py", "from . import SIZE"),
        ("package.flow:graph", "package/flow.py", "from . import SIZE"),
    ],
)
def test_a_graph_is_imported_as_its_author_expects(cli, spec, file, imports):
    write(cli, "app/sibling.py", "SIZE = 3")
    write(cli, "package/__init__.py", "SIZE = 3")
    write(cli, file, FLOW.format(imports=imports))
    assert cli.json("run", spec)["values"] == {"box": {"size": 3}}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["flows.py"], "file.py:name"),
        (["flow.py:simple"], "Did you mean 'flows.py'?"),
        (["flows.py:simpel"], "Did you mean 'simple'?"),
        (["flows.py:count"], "function, not Graph"),
        (["nowhere:graph"], "No module named 'nowhere'"),
        (["flows.py:unfinished"], "'missing'"),
        (["flows.py:simple", "--input", '{\n"n": }'], "line 2, column 6"),
        (["flows.py:simple", "--input", "[1]"], "JSON object"),
        (["flows.py:simple", "--input", "@no.json"], "No such file"),
        (["flows.py:simple", "--input", "in.json"], "write @in.json"),
        (["flows.py:simple", "--input", "-"], "Standard input is empty"),
    ],
)
@pytest.mark.sampled
def test_a_mistake_is_explained_and_creates_no_log(cli, args, message):
    assert message in cli("run", *args, exits=2).stderr
    assert list(cli.folder.glob("*.db*")) == []


@pytest.mark.parametrize("fault", ["1 / 0", "def f(:", "import nowhere", "raise SystemExit"])
@pytest.mark.sampled
def test_a_fault_in_the_module_has_its_file_and_line(cli, fault):
    write(cli, "bad.py", f"\n{fault}\n")
    for spec in ("bad.py:graph", "bad:graph"):
        message = cli("run", spec, exits=2).stderr
        assert 'bad.py", line 2' in message
        assert message.count("File ") == 1


@pytest.mark.parametrize(("text", "hint"), [('{"note": []}', "'notes'"), ('{"n": "x"}', "int")])
@pytest.mark.parametrize("verb", ["run", "submit"])
def test_input_that_the_graph_refuses_is_bad_usage_and_creates_no_log(cli, verb, text, hint):
    assert hint in cli(verb, "flows.py:simple", "--input", text, exits=2).stderr
    assert list(cli.folder.glob("*.db*")) == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_input_is_read_as_windows_saves_it(cli, encoding):
    data = '{\r\n"x": "é"\r\n}\r\n'.encode(encoding)
    (cli.folder / "in.json").write_bytes(data)
    for source in ("@in.json", "-"):
        state = cli.json("run", "flows.py:simple", "--input", source, stdin=data)
        assert state["values"]["x"] == "é"


@pytest.mark.parametrize(
    "command",
    [
        "threads",
        "inbox",
        "show t",
        "history t",
        "events t",
        "fork t",
        "answer t 1",
        "abandon flows.py:simple t",
        "resume flows.py:simple t",
        "recover flows.py:simple t",
    ],
)
@pytest.mark.sampled
def test_a_missing_or_foreign_log_is_left_as_it_is(cli, command):
    assert "does not exist" in cli(*command.split(), exits=2).stderr
    write(cli, "notes.txt", "Some notes. " * 100)
    assert "not an eventgraph log" in cli(*command.split(), "--db", "notes.txt", exits=2).stderr
    assert sorted(path.name for path in cli.folder.iterdir()) == ["flows.py", "notes.txt"]
    assert (cli.folder / "notes.txt").read_text() == "Some notes. " * 100


@pytest.mark.parametrize(
    ("given", "said"),
    [("t1", "goes before 't1'"), ("t1:q12", "goes before"), ("flows.py:simple", "'THREAD'")],
)
def test_a_lone_argument_is_told_which_one_is_missing(cli, given, said):
    assert said in cli("resume", given, exits=2).stderr
