"""The file tools, as an agent uses them on a real folder."""

import codecs
import os
import stat
from pathlib import Path

import pytest

from eventgraph import Engine, NodeFailed
from eventgraph.agents import ToolError, TypedAgent, create_react_graph, workspace_tools
from eventgraph.agents.workspace.folder import ConfinedFolder
from eventgraph.debug import blame_file, replay, what_if
from eventgraph.models import ScriptedProvider, ToolCall
from tests.agents.scripts import GO, calls, contents, results
from tests.processes import die, run_until_killed


def read(path, **more):
    return "read_file", {"path": path, **more}


def write(path, content):
    return "write_file", {"path": path, "content": content}


def edit(path, old, new, **more):
    return "edit_file", {"path": path, "old_text": old, "new_text": new, **more}


def search(text, path="."):
    return "search_files", {"text": text, "path": path}


def agent(*script):
    return create_react_graph(ScriptedProvider(script), workspace_tools())


def test_the_calls_of_one_reply_land_in_order(open_engine, folder):
    reply = calls(write("a/b", "1\n"), edit("a/b", "1", "2"), edit("a/b", "2", "3"), read("a/b"))
    engine = open_engine(graph := agent(reply, "Done."))
    said = results(engine.run(GO, thread="t", workspace=folder).values["messages"])
    assert said[-1].content == "3\n"
    assert dict(engine.log.files("t")) == {"a/b": b"3\n"}
    assert replay(graph, engine.log, "t").ok
    assert list((folder / "a").iterdir()) == [folder / "a/b"]


def test_in_a_what_if_they_really_run_in_the_forks_folder(db, folder):
    (folder / "a").write_text("one")
    with Engine(agent(calls(edit("a", "one", "two"), read("a")), "Done."), db) as engine:
        engine.run(GO, thread="t", workspace=folder)
    with Engine(agent(calls(edit("a", "one", "three"), read("a")), "Done."), db) as engine:
        result = what_if(engine, "t", values={"messages": ["Again."]})
    assert results(result.values["messages"])[-1].content == "three"
    assert (folder / "a").read_text() == "two"


@pytest.mark.parametrize(
    "call",
    [
        ToolCall("read_file", {"path": "a"}),
        ToolCall("list_files", {}),
        ToolCall("shell", {"command": "ls"}),
    ],
)
def test_without_a_workspace_the_run_fails_until_it_is_given_one(open_engine, folder, call):
    (folder / "a").write_text("a")
    model = ScriptedProvider([call, "Done."])
    engine = open_engine(create_react_graph(model, workspace_tools(shell_approval=False)))
    with pytest.raises(NodeFailed, match="Give it one with workspace=FOLDER"):
        engine.run(GO, thread="t")
    (said,) = results(engine.recover("t", workspace=folder).values["messages"])
    assert said.content.splitlines()[0] == "a"


def test_no_path_leads_out(use, folder, tmp_path):
    (outside := tmp_path / "project-2").mkdir()
    (outside / "x").write_text("private")
    (folder / "link").symlink_to(outside / "x")
    (folder / "door").symlink_to(outside)
    (folder / "dangling").symlink_to(outside / "new")
    paths = ["../project-2/x", str(outside / "x"), "link", "door/x", "door/new", "dangling"]
    tries = [(read(p), write(p, "mine"), edit(p, "private", "mine"), search("a", p)) for p in paths]
    *refused, listed, found = use(
        *(call for each in tries for call in each),
        ("list_files", {"path": "door"}),
        ("list_files", {}),
        search("private"),
    )
    assert all(each.is_error and "outside the folder" in each.content for each in refused)
    assert listed.content.split() == ["dangling", "door", "link"]
    assert found.content == "(No line contains that.)"
    assert {each.name: each.read_text() for each in outside.iterdir()} == {"x": "private"}


@pytest.mark.parametrize("swapped", ["sub", "sub/x"])
def test_a_link_that_is_swapped_in_after_the_check_leads_nowhere(folder, tmp_path, swapped):
    for root in (folder, outside := tmp_path / "outside"):
        (root / "sub").mkdir(parents=True)
        (root / "sub/x").write_text(root.name)
    confined = ConfinedFolder(folder, lambda _: False)
    path = confined.find("sub/x")
    (folder / swapped).rename(tmp_path / "moved")
    (folder / swapped).symlink_to(outside / swapped)
    with pytest.raises(ToolError):
        confined.read(path)
    with pytest.raises(ToolError):
        confined.write(path, b"mine")
    assert (outside / "sub/x").read_text() == "outside"


def test_a_link_inside_the_folder_is_followed_and_stays_a_link(use, folder):
    (folder / "real").write_text("one")
    (folder / "link").symlink_to("real")
    use(edit("link", "one", "two"), edit(str(folder / "real"), "two", "three"))
    assert ((folder / "link").readlink(), (folder / "real").read_text()) == (Path("real"), "three")


def test_secrets_the_repository_and_the_log_are_out_of_reach(use, folder):
    (folder / ".git").mkdir()
    held = {".env": "KEY=hunter2", ".git/config": "hunter2", "id_rsa": "hunter2"}
    held["deploy"] = "-----BEGIN OPENSSH PRIVATE KEY-----\nhunter2\n"
    for name, text in held.items():
        (folder / name).write_text(text)
    (folder / "innocent").symlink_to(".env")
    paths = [*held, "innocent", ".GIT/hooks/x", "sub/../.env", "runs.db", "runs.db-wal"]
    tries = [call for path in paths for call in (read(path), write(path, ""), search("h", path))]
    *refused, found = use(*tries, search("hunter"), log=folder / "runs.db")
    assert all(each.is_error and "protected" in each.content for each in refused)
    assert found.content == "(No line contains that.)"
    assert {name: (folder / name).read_text() for name in held} == held
    assert b"hunter2" not in (folder / "runs.db").read_bytes()


WESTERN = "Le café est très chaud, et la crème brûlée aussi.\nprix = 1\n"
STORED = [
    (b"", "utf_8", WESTERN),
    (codecs.BOM_UTF8, "utf_8", WESTERN),
    (codecs.BOM_UTF16_LE, "utf_16_le", WESTERN),
    (codecs.BOM_UTF16_BE, "utf_16_be", WESTERN),
    (codecs.BOM_UTF32_LE, "utf_32_le", WESTERN),
    (b"", "cp1252", WESTERN),
    (b"", "cp932", "これは日本語の文章です。価格を計算します。\nprix = 1\n"),
]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_encodings_marks_line_ends_and_modes_are_kept(use, folder, end):
    reply, due = [], {}
    for number, (mark, encoding, text) in enumerate(STORED):
        new = text.replace("prix = 1\n", f"prix = 2\n{text[:8]}\n")
        for name in (f"e{number}", f"w{number}"):
            (folder / name).write_bytes(mark + text.replace("\n", end).encode(encoding))
            (folder / name).chmod(0o751)
            due[name] = mark + new.replace("\n", end).encode(encoding)
        reply += [read(f"e{number}"), write(f"w{number}", new)]
        reply += [edit(f"e{number}", "\nprix = 1", f"\nprix = 2\n{text[:8]}")]
    assert contents(use(*reply)[::3]) == [text for _, _, text in STORED]
    assert {each.name: each.read_bytes() for each in folder.iterdir()} == due
    assert {stat.S_IMODE(each.stat().st_mode) for each in folder.iterdir()} == {0o751}


def test_each_line_of_a_mixed_file_keeps_its_own_end(use, folder):
    for name in "abcd":
        (folder / name).write_bytes(b"1\r\n2\n3\r\n4\nbar\rdone")
    use(
        edit("a", "1\n2\n3\n", "1\nnew\n2\nthree\n"),
        write("b", "1\n2\n2.5\n3\n4\nbar\rdone"),
        edit("c", "2", "2\n2.5"),
        edit("d", "3", "3\r\n3.5"),
    )
    assert [(folder / name).read_bytes().removesuffix(b"4\nbar\rdone") for name in "abcd"] == [
        b"1\r\nnew\r\n2\nthree\r\n",
        b"1\r\n2\n2.5\n3\r\n",
        b"1\r\n2\n2.5\n3\r\n",
        b"1\r\n2\n3\r\n3.5\r\n",
    ]


def test_a_call_that_cannot_be_made_says_why_and_changes_nothing(use, folder):
    held = {"a": b"xxx y y", "old": WESTERN.encode("cp1252"), "bin": b"\0\1\xff", "locked": b"1"}
    for name, data in held.items():
        (folder / name).write_bytes(data)
    (folder / "locked").chmod(0o444)
    os.mkfifo(folder / "pipe")
    refusals = {
        "2 times": edit("a", "y", "z"),
        "is in the file": edit("a", "xx", "z"),
        "not in the file": edit("a", "q", "z"),
        "is empty": edit("a", "", "z"),
        "cp1252, which has no": edit("old", "prix", "价"),
        "not text. It has 3 bytes": read("bin"),
        "read-only": write("locked", "2"),
        "not a regular file": read("pipe"),
        "is a folder": write(".", ""),
        "no file 'b'": edit("b", "x", "y"),
        "Not a directory": write("a/b", ""),
        "cannot name a file": read("a\0"),
        "ends before line 9": read("a", first_line=9),
    }
    for words, said in zip(refusals, use(*refusals.values()), strict=True):
        assert said.is_error
        assert words in said.content
    assert {each.name: each.read_bytes() for each in folder.iterdir() if each.is_file()} == held
    use(edit("a", "y", r"\1", replace_all=True))
    assert (folder / "a").read_text() == r"xxx \1 \1"


def test_results_are_bounded_and_leave_ignored_files_out(use, folder):
    (folder / "long").write_text("".join(f"Line {n}\n" for n in range(1, 20_001)))
    (folder / "wide").write_text("x" * 500_000 + "needle" + "x" * 500_000)
    (folder / ".gitignore").write_text("built\n")
    (folder / "built").write_text("needle")
    reads = read("long"), read("long", first_line=20_000), read("wide")
    first, last, wide, lines, needles, listed = contents(
        use(*reads, search("LINE"), search("needle"), ("list_files", {}))
    )
    assert max(map(len, (first, wide, lines))) < 21_000
    assert f"first_line={len(first.splitlines())}." in first
    assert last == "Line 20000\n"
    assert lines.startswith("long:1: Line 1\nlong:2: Line 2\n")
    assert "There is more" in lines
    assert (needles[:9], needles.count("needle"), len(needles) < 400) == ("wide:1: …", 1, True)
    assert listed.split() == [".gitignore", "long", "wide"]


def edit_and_die(db, folder, moment):
    rename = os.replace

    def rename_and_die(*args, **kwargs):
        if moment == "after" or args[1] != "a":
            rename(*args, **kwargs)
        if args[1] == "a":
            die()

    os.replace = rename_and_die
    Engine(agent(calls(edit("a", "x", "xy"))), db).run(GO, thread="t", workspace=folder)


@pytest.mark.parametrize(
    ("moment", "meanwhile", "due"),
    [("before", "", "xy"), ("after", "", "xy"), ("after", "!", "xy!")],
)
def test_an_edit_that_a_crash_cut_short_lands_once(db, folder, moment, meanwhile, due):
    (file := folder / "a").write_text("x")
    run_until_killed(edit_and_die, db, folder, moment)
    file.write_text(file.read_text() + meanwhile)
    with Engine(agent("Done."), db) as engine:
        (said,) = results(engine.recover("t").values["messages"])
        assert dict(engine.log.files("t")) == {"a": due.encode()}
    assert said.is_error == bool(meanwhile)
    assert [each.read_text() for each in folder.iterdir()] == [due]


def delegate(engine_for, db, folder, names):
    """Has a subagent for each name put that letter of the file in capitals."""
    (folder / "a").write_text("x y")
    workers = [
        TypedAgent(name, "Edits.", tools=workspace_tools()).bind(
            ScriptedProvider([calls(edit("a", name, name.upper())), "Done."]), db
        )
        for name in names
    ]
    reply = calls(*(("task", {"subagent_type": name, "description": "Go."}) for name in names))
    engine = engine_for(create_react_graph(ScriptedProvider([reply, "Done."]), subagents=workers))
    engine.run(GO, thread="t", workspace=folder)
    return engine


def test_parallel_subagents_lose_no_edit(open_engine, db, folder):
    assert delegate(open_engine, db, folder, "xy").log.files("t")["a"] == b"X Y"


def test_blame_names_a_subagents_call(open_engine, db, folder):
    last = blame_file(delegate(open_engine, db, folder, "x").log, "t", "a")[-1]
    assert last.author.startswith("t/x.")
    assert last.author.endswith(": edit_file")
