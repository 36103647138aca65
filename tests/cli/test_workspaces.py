"""The commands on a thread that has a workspace."""

import pytest

from tests.cli.shell import Shell

AGENT = r"""
from eventgraph.agents import create_react_graph, workspace_tools
from eventgraph.models import ScriptedProvider, ToolCall

script = [
    ToolCall("edit_file", {"path": "a.py", "old_text": "two", "new_text": "deux"}),
    ToolCall("shell", {"command": r"printf '\033[2Jtrois\n' >> a.py; chmod +x a.py; rm messages"}),
    ToolCall("shell", {"command": r"printf '\0\1\2\3' > pic; echo hi > $'odd\033[2J\n\xff'"}),
    "Done.",
]
graph = create_react_graph(ScriptedProvider(script), workspace_tools(shell_approval=False))
"""
FIRST = {"a.py": b"one\ntwo\n", "pic": b"\0\1", "messages": "Grüße\n".encode("utf-16")}


def held(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir()}


def start(folder):
    (folder / "agent.py").write_text(AGENT)
    (folder / "w").mkdir()
    for name, data in FIRST.items():
        (folder / "w" / name).write_bytes(data)
        (folder / "w" / name).chmod(0o644)
    cli, said = Shell(folder), '{"messages": "Go."}'
    cli("run", "agent.py:graph", "--thread", "t", "--input", said, "--workspace", "w")
    return cli


@pytest.fixture(scope="module")
def cli(tmp_path_factory):
    return start(tmp_path_factory.mktemp("workspaces"))


def test_blame_names_each_call_with_its_diff(cli):
    person, edit, shell = cli.lines("blame", "t", "a.py")
    assert (person["by"], edit["key"], edit["step"]) == ("person", "tool:edit_file", 2)
    assert edit["diff"]["lines"] == ["@@ -1,2 +1,2 @@", " one", "-two", "+deux"]
    assert shell["arguments"]["command"].endswith("rm messages")
    shown = cli("blame", "t", "./a.py", "--limit", "1").stdout.splitlines()
    assert shown[0].startswith('step 4  shell {"command": "printf')
    assert (shown[1], shown[-1]) == ("~ a.py (mode 644 -> 755)", r"  +\x1b[2Jtrois")
    assert len(cli.lines("blame", "t", "a.py", "--at", "3")) == 2
    assert "'a.py'" in cli("blame", "t", "a.pyy", exits=2).stderr


def test_a_channel_wins_over_a_file_of_its_name(cli):
    assert cli.lines("blame", "t", "messages")[0]["channel"] == "messages"
    assert cli.lines("blame", "t", "./messages")[-1]["diff"]["lines"][-1] == "-Grüße"


def test_diff_is_coloured_and_keeps_names_and_contents_as_text(cli):
    shown = cli("diff", "t", "--from", "0").stdout
    assert "\x1b" not in shown
    assert "+ odd\\x1b[2J\\n\\udcff\n" in shown
    assert "~ pic\n  = binary, 2 bytes -> 4 bytes\n" in shown
    assert "\x1b[32m  +deux" in cli.on_terminal("diff", "t", "--to", "2")
    kinds = [each["kind"] for each in cli.json("diff", "t", "--from", "0")["files"]]
    assert kinds == ["changed", "removed", "added", "changed"]


def test_history_and_search_name_the_files(cli):
    steps = cli.lines("history", "t")
    assert steps[2]["files"] == [{"path": "a.py", "kind": "changed", "by": "task"}]
    assert cli("history", "t").stdout.splitlines()[3].endswith("  ~a.py")
    assert [hit["file"] for hit in cli.lines("search", "GRÜSSE")] == ["messages"]
    assert "a.py: one deux" in cli("search", "deux").stdout


def test_checkout_writes_a_step_into_a_new_folder_only(cli):
    assert cli.json("checkout", "t", "then", "--at", "3")["files"] == 3
    assert held(cli.folder / "then") == FIRST | {"a.py": b"one\ndeux\n"}
    assert "is not empty" in cli("checkout", "t", "then", exits=2).stderr


def test_a_rewind_takes_chat_and_files_back_and_says_how_to_undo_it(tmp_path):
    cli = start(tmp_path)
    (tmp_path / "w" / "mine").write_text("Typed since.")
    latest = held(tmp_path / "w")
    undo = cli("rewind", "t", "--at", "0").stderr.splitlines()[-1]
    assert held(tmp_path / "w") == FIRST
    assert len(cli.json("show", "t")["values"]["messages"]) == 1
    assert "(rewind)" in cli("history", "t").stdout.splitlines()[-1]
    cli.paste(undo)
    assert held(tmp_path / "w") == latest
    assert len(cli.json("show", "t")["values"]["messages"]) == 8


def test_the_rewind_that_blame_prints_keeps_earlier_calls_and_edits_by_hand(tmp_path):
    cli = start(tmp_path)
    (tmp_path / "w" / "mine").write_text("Typed since.")
    cli.paste(cli("blame", "t", "./messages").stderr.splitlines()[-1])
    assert held(tmp_path / "w") == FIRST | {"a.py": b"one\ndeux\n", "mine": b"Typed since."}
    assert not cli("blame", "t", "./messages").stderr


def test_a_rewind_that_takes_back_edits_by_hand_says_how_to_keep_them(tmp_path):
    cli = start(tmp_path)
    (tmp_path / "w" / "mine").write_text("Typed since.")
    warning, again, *_ = cli("rewind", "t", "--at", "0").stderr.splitlines()
    assert warning.startswith("Your own edits of mine went back too.")
    cli.paste(again)
    assert held(tmp_path / "w") == FIRST | {"mine": b"Typed since."}


def test_redact_names_the_files_that_still_hold_the_secret(tmp_path):
    done = start(tmp_path)("redact", "--yes", stdin=b"trois\n", exits=1)
    assert done.stderr.endswith(f"records it again:\n  {tmp_path}/w/a.py\n")
