"""Checkout and rewind."""

import json
import os

import pytest

from eventgraph import Engine, InvalidArgument, InvalidValue, Log
from eventgraph.agents import create_react_graph, workspace_tools
from eventgraph.debug import blame_file, export_thread, import_thread, replay, verify
from eventgraph.models import ScriptedProvider, ToolCall
from eventgraph.workspace.restoring import checkout, rewind
from tests.engines import chain
from tests.processes import die, run_until_killed
from tests.workspace.folders import changes, commands, on_disk, shell, texts, write


def turn(engine, *script, **options):
    engine.run({"x": list(script)}, thread="t", **options)
    return engine.log.state("t").checkpoint_id


def test_a_rewind_takes_state_and_files_back_and_can_be_undone(any_engine, folder):
    engine = any_engine(commands())
    good, then = turn(engine, "chmod 700 a.txt", workspace=folder), on_disk(folder)
    turn(engine, "rm a.txt; mkdir -p a.txt/empty new/deep; touch a.txt/b new/deep/c")
    write(folder, {"mine": "not yet recorded"})
    values, now = engine.state("t").values, on_disk(folder)

    done = rewind(engine.log, "t", good)
    assert (on_disk(folder), os.listdir(folder)) == (then, ["a.txt"])  # noqa: PTH208
    assert engine.state("t").values == engine.state("t", at=good).values
    assert (done.changed, done.kept) == (["a.txt", "a.txt/b", "mine", "new/deep/c"], [])
    rewind(engine.log, "t", done.undo)
    assert (on_disk(folder), engine.state("t").values) == (now, values)
    turn(engine)
    assert changes(engine.log, "t")[-1][0] == "rewind"
    assert replay(commands(), engine.log, "t").ok
    assert verify(engine.log).ok


def test_an_agent_carries_on_without_its_mistake_and_with_a_persons_edits(open_engine, folder):
    write(folder, {"a.txt": "a\nb\nc\nd\ne\n", "needed": "x"})
    script = [
        ToolCall("edit_file", {"path": "a.txt", "old_text": "a", "new_text": "good"}),
        ToolCall("edit_file", {"path": "a.txt", "old_text": "c", "new_text": "bad"}),
        ToolCall("shell", {"command": "rm needed"}),
        "Done.",
    ]
    model = ScriptedProvider([*script, ToolCall("read_file", {"path": "a.txt"}), "Seen."])
    engine = open_engine(create_react_graph(model, workspace_tools(shell_approval=False)))
    engine.run({"messages": "Go."}, thread="t", workspace=folder)
    write(folder, {"a.txt": "good\nb\nbad\nd\nmine\n", "notes": "new"})

    done = rewind(engine.log, "t", blame_file(engine.log, "t", "a.txt")[-1].before, keep_edits=True)
    mended = {"a.txt": "good\nb\nc\nd\nmine\n", "needed": "x", "notes": "new"}
    assert (texts(folder), done.hand_edits, done.conflicts) == (mended, ["a.txt", "notes"], [])
    engine.run({"messages": "Go on."}, thread="t")
    sent = model.requests[-1].messages
    assert sent[-1].content == mended["a.txt"]
    answered = [message.tool_call_id for message in sent if message.role == "tool"]
    assert answered == [call.id for message in sent for call in message.tool_calls]
    assert verify(engine.log).ok


@pytest.mark.parametrize(
    ("first", "agents", "persons", "merged"),
    [
        (b"a\r\nb\r\n\xe9", b"A\r\nb\r\n\xe9", b"A\r\nb\r\n\xff", b"a\r\nb\r\n\xff"),
        (b"a\nb\nc\n", b"a\nb\n", b"new\na\nb\n", b"new\na\nb\nc\n"),
        (b"a\nb\nc\n", b"A\nb\nC\n", b"a\nb\nC\n", b"a\nb\nc\n"),
        (b"a\n", b"bad\n", b"a\n", b"a\n"),
        (b"a\n", b"a\n", None, None),
        (b"a\n", b"bad\n", b"mine\n", "conflict"),
        (b"a\n", b"bad\n", b"bad\nmine\n", "conflict"),
        (b"\0\nb\nc\n", b"\0\0\nb\nc\n", b"\0\0\nb\nC\n", "conflict"),
        (None, b"made\n", b"made\nmine\n", "conflict"),
        (b"a\n", None, b"mine\n", "conflict"),
        (b"a\n", b"bad\n", None, "conflict"),
    ],
)
def test_a_kept_edit_is_merged_or_else_wins(open_engine, folder, first, agents, persons, merged):
    def put(content):
        file.unlink(missing_ok=True) if content is None else file.write_bytes(content)

    file, engine = folder / "f", open_engine(chain(work=lambda *_: put(agents)))
    put(first)
    engine.run(thread="t", workspace=folder)
    put(persons)
    done = rewind(engine.log, "t", 0, keep_edits=True)
    expected = (persons, ["f"]) if merged == "conflict" else (merged, [])
    assert (file.read_bytes() if file.exists() else None, done.conflicts) == expected


def test_kept_edits_and_modes_outlast_one_rewind_after_another(open_engine, folder):
    engine = open_engine(commands())
    start = turn(engine, "seq 7 > f", workspace=folder)
    middle = turn(engine, "sed s/1/x/ f > g; mv g f")
    write(folder, {"f": "x\n2\nmine\n4\n5\n6\n7\n"})
    turn(engine, "sed s/5/x/ f > g; mv g f")
    write(folder, {"f": "x\n2\nmine\n4\nx\n6\nmine\n"})
    (folder / "f").chmod(0o700)
    rewind(engine.log, "t", middle, keep_edits=True)
    assert on_disk(folder)["f"] == (0o700, b"x\n2\nmine\n4\n5\n6\nmine\n")
    rewind(engine.log, "t", start, keep_edits=True)
    assert on_disk(folder)["f"] == (0o700, b"1\n2\nmine\n4\n5\n6\nmine\n")


def test_bytecode_is_recorded_only_if_an_ignore_file_asks(open_engine, folder):
    engine = open_engine(commands())
    turn(engine, workspace=write(folder, {"pkg/__pycache__/a.pyc": "x"}))
    assert list(engine.log.files("t")) == ["a.txt"]
    turn(engine, "echo '!__pycache__/' > .eventgraphignore")
    assert "pkg/__pycache__/a.pyc" in engine.log.files("t")


def test_a_rewind_abandons_a_paused_run(open_engine, folder):
    engine = open_engine(chain(work=lambda _, ctx: {"x": [shell(ctx, "rm *"), ctx.interrupt("?")]}))
    engine.run(thread="t", workspace=folder)
    rewind(engine.log, "t", "t@1")
    assert (engine.state("t").status, texts(folder)) == ("abandoned", {"a.txt": "one\n"})
    assert engine.run(thread="t").status == "interrupted"


def test_a_rewind_leaves_what_the_log_lacks(open_engine, folder):
    engine = open_engine(commands())
    first = turn(engine, "echo old > notes", workspace=folder)
    second = turn(engine, "printf 'notes\nout\n' > .gitignore; echo new > notes; echo made > out")
    write(folder, {".env": "secret", ".git/HEAD": "main"})
    unrecorded = {"notes": "new\n", "out": "made\n", ".env": "secret", ".git/HEAD": "main"}
    assert rewind(engine.log, "t", first).kept == ["notes"]
    assert texts(folder) == {"a.txt": "one\n"} | unrecorded
    assert rewind(engine.log, "t", second).kept == ["notes", "out"]
    assert texts(folder).items() > unrecorded.items()


def test_a_rewind_writes_through_no_link(open_engine, folder, tmp_path):
    outside = write(tmp_path / "outside", {"b": "theirs"})
    engine = open_engine(commands())
    good = turn(engine, "mkdir d e; echo ours | tee d/b > e/b", workspace=folder)
    turn(engine, f"rm -r d e a.txt; ln -s {outside} d; ln -s {outside} e; ln -s {outside}/b a.txt")
    write(folder, {".gitignore": "e"})
    assert rewind(engine.log, "t", good).kept == ["e/b"]
    assert texts(folder) == {"a.txt": "one\n", "d/b": "ours\n", "e": str(outside)}
    assert texts(outside) == {"b": "theirs"}


def die_in_a_rewind(location, at):
    real = os.replace
    os.replace = lambda draft, name, **at: die() if name == "b" else real(draft, name, **at)
    rewind(Log(location), "t", at)


def test_a_rewind_that_is_killed_is_finished_by_the_next_call(location, folder):
    with Engine(commands(), location) as engine:
        good = turn(engine, "echo good | tee a.txt b > c", workspace=folder)
        turn(engine, "echo bad | tee a.txt b > c")
        write(folder, {"mine": "unrecorded"})
        run_until_killed(die_in_a_rewind, location, good)
        assert [texts(folder)[name] for name in ("a.txt", "b")] == ["good\n", "bad\n"]
        write(folder, {"c": "edited since"})
        turn(engine)
        assert texts(folder) == {"a.txt": "good\n", "b": "good\n", "c": "edited since"}
        (rewound,) = (e.position for e in engine.log.events("t") if e.event.type == "rewound")
        assert engine.log.files("t", f"t@{rewound - 1}")["mine"] == b"unrecorded"


def test_a_fork_is_rewound_in_its_own_folder(open_engine, folder):
    engine = open_engine(commands())
    turn(engine, "echo two > a.txt", workspace=folder)
    engine.fork("t", to="f")
    assert texts(rewind(engine.log, "f", 0).folder) == {"a.txt": "one\n"}
    assert texts(folder) == {"a.txt": "two\n"}


def test_checkout_needs_an_empty_folder_and_a_workspace(open_engine, folder, tmp_path):
    engine = open_engine(commands())
    turn(engine)
    with pytest.raises(InvalidArgument, match="no workspace"):
        checkout(engine.log, "t", tmp_path / "out")
    with pytest.raises(InvalidArgument, match="no workspace"):
        rewind(engine.log, "t", 0)
    turn(engine, workspace=folder)
    with pytest.raises(InvalidArgument, match="not empty"):
        checkout(engine.log, "t", tmp_path)


@pytest.mark.parametrize(
    "path",
    [
        *("../out", "{tmp}/out", "d/../../out", "", ".", "d//x", "a\0", "x" * 1001, "link/out"),
        *(".git/hooks/pre-commit", ".GIT/config", ".g\u200cit/config", "d/.env", "a.txt/b"),
        *("A.TXT", "LINK/out"),
    ],
    ids=lambda path: repr(path[:20]),
)
def test_a_name_that_is_unsafe_to_write_is_refused(db, folder, tmp_path, path):
    (folder / "link").symlink_to(tmp_path)
    export = tmp_path / "t.jsonl"
    with Engine(commands(), db) as engine:
        turn(engine, workspace=write(folder, {"edited": "x"}))
        export_thread(engine.log, "t", export)
        edited = json.dumps(path.format(tmp=tmp_path))
        export.write_text(export.read_text().replace('"edited"', edited))
        import_thread(engine.log, export, to="copy")
        with pytest.raises(InvalidValue, match="cannot be written"):
            checkout(engine.log, "copy", tmp_path / "new")
        if path not in ("A.TXT", "LINK/out"):  # Whether these can run depends on the disk.
            with pytest.raises(InvalidValue, match="cannot be written"):
                engine.run({"x": []}, thread="copy")
            with pytest.raises(InvalidValue, match="cannot be written"):
                rewind(engine.log, "copy", 0, workspace=folder)
    assert not any((tmp_path / name).exists() for name in ("new", "out"))
    assert sorted(on_disk(folder)) == ["a.txt", "edited", "link"]


def test_a_rewind_never_touches_the_log(folder, tmp_path):
    with Engine(commands(), ":memory:") as engine:
        turn(engine, "touch runs.db-journal", workspace=write(tmp_path / "other", {"runs.db": ""}))
        export_thread(engine.log, "t", tmp_path / "t.jsonl")
    with Log(folder / "runs.db") as log:
        import_thread(log, tmp_path / "t.jsonl")
        assert rewind(log, "t", 1, workspace=folder).kept == ["runs.db", "runs.db-journal"]
        assert verify(log).ok
