"""Forks, experiments, replays and copies have folders of their own."""

import os
import shutil
import threading
from pathlib import Path

import pytest

from eventgraph import Engine, InvalidArgument, Worker, current_context, step, workflow
from eventgraph.agents import TypedAgent, create_react_graph
from eventgraph.debug import backup, export_thread, import_thread, replay, what_if
from eventgraph.engine.context import effect_of_kind
from eventgraph.models import ScriptedProvider, ToolCall
from eventgraph.workspace.restoring import checkout, rewind
from tests.engines import chain, parallel
from tests.processes import die, run_until_killed
from tests.workspace.folders import changes, commands, on_disk, shell, texts, write


def folder_of(engine, thread):
    return Path(engine.log.state(thread).workspace)


def two_turns(engine, folder):
    engine.run({"x": ["echo two >> a.txt"]}, thread="t", workspace=folder)
    good = engine.log.state("t").checkpoint_id
    engine.run({"x": ["echo bad > a.txt"]}, thread="t")
    return good


def test_a_fork_works_in_a_folder_of_its_own(any_engine, folder):
    engine = any_engine(commands())
    fork = engine.fork("t", at=two_turns(engine, folder), to="f", effects={"shell": "live"})
    assert fork.workspace is None
    engine.run({"x": ["echo three >> a.txt"]}, thread="f")
    own = folder_of(engine, "f")
    assert (texts(own), texts(folder)) == ({"a.txt": "one\ntwo\nthree\n"}, {"a.txt": "bad\n"})

    write(own, {"mine": ""})
    engine.run({"x": []}, thread="f")
    assert list(engine.log.files("f")) == ["a.txt", "mine"]
    shutil.rmtree(own)
    engine.run({"x": []}, thread="f")
    own = folder_of(engine, "f")
    assert sorted(texts(own)) == ["a.txt", "mine"]
    engine.log.delete("f")
    assert not own.exists()


def test_a_fork_may_be_given_a_folder_but_not_its_sources(open_engine, folder, tmp_path):
    engine = open_engine(commands())
    engine.fork("t", at=two_turns(engine, folder), to="f")
    for path in (folder, folder / "inner", tmp_path):
        with pytest.raises(InvalidArgument, match="is a fork"):
            engine.run({"x": []}, thread="f", workspace=path)
    engine.run({"x": []}, thread="f", workspace=tmp_path / "new")
    assert texts(tmp_path / "new") == {"a.txt": "one\ntwo\n"}
    assert os.listdir(folder) == ["a.txt"]  # noqa: PTH208


def test_a_fork_is_refused_a_folder_that_its_source_has_got_since(open_engine, folder, tmp_path):
    engine = open_engine(commands())
    engine.run({"x": []}, thread="t")
    engine.fork("t", to="before")
    engine.run({"x": []}, thread="t", workspace=folder)
    engine.fork("t", to="after")
    engine.run({"x": []}, thread="t", workspace=tmp_path / "moved")
    for fork, path in (("before", folder), ("after", tmp_path / "moved")):
        with pytest.raises(InvalidArgument, match="is a fork"):
            engine.run({"x": ["rm a.txt"]}, thread=fork, workspace=path)


def test_a_fork_outlives_its_source_but_stays_out_of_its_folder(open_engine, folder, tmp_path):
    engine = open_engine(commands())
    engine.run({"x": []}, thread="t", workspace=folder)
    engine.fork("t", to="f")
    engine.log.delete("t")
    with pytest.raises(InvalidArgument, match="is a fork"):
        engine.run({"x": []}, thread="f", workspace=folder)
    engine.run({"x": []}, thread="f", workspace=tmp_path / "new")
    assert on_disk(tmp_path / "new") == on_disk(folder)


def die_in_a_build(db, given):
    real = os.fchmod
    os.fchmod = lambda file, mode: die() if mode == 0o700 else real(file, mode)
    Engine(commands(), db).run({"x": []}, thread="f", workspace=given)


@pytest.mark.parametrize("is_given", [False, True])
def test_a_kill_while_a_forks_folder_is_built_loses_nothing(db, folder, tmp_path, is_given):
    given = tmp_path / "given" if is_given else None
    with Engine(commands(), db) as engine:
        engine.run({"x": ["touch b c; chmod 700 b"]}, thread="t", workspace=folder)
        engine.fork("t", to="f")
        run_until_killed(die_in_a_build, db, given)
        engine.run({"x": []}, thread="f", workspace=given)
        assert on_disk(folder_of(engine, "f")) == on_disk(folder)
        assert changes(engine.log, "f") == changes(engine.log, "t")


def asking():
    def work(state, ctx):
        ctx.interrupt("go?")
        shell(ctx, "echo copy > a.txt")

    return chain(work=work)


@pytest.mark.parametrize("how", ["import", "backup", "answered"])
def test_a_copy_never_writes_to_the_folder_that_its_log_names(db, folder, tmp_path, how):
    with Engine(asking(), db) as engine:
        engine.run(thread="t", workspace=folder)
        export_thread(engine.log, "t", tmp_path / "t.jsonl")
        backup(engine.log, tmp_path / "backup.db")
        engine.log.delete("t")
        import_thread(engine.log, tmp_path / "t.jsonl")
    with Engine(asking(), tmp_path / "backup.db" if how == "backup" else db) as engine:
        if how == "answered":
            engine.log.answer(engine.log.state("t"), True)
            Worker(engine).run(drain=True)
        else:
            engine.resume("t", True)
        assert texts(folder_of(engine, "t")) == {"a.txt": "copy\n"}
    assert texts(folder) == {"a.txt": "one\n"}


def test_a_copied_file_must_be_told_its_folder(db, folder, tmp_path):
    with Engine(asking(), db) as engine:
        engine.run(thread="t", workspace=folder)
    with Engine(asking(), shutil.copy(db, tmp_path / "copy.db")) as engine:
        with pytest.raises(InvalidArgument, match="moved, copied or replaced"):
            engine.resume("t", True)
        engine.resume("t", True, workspace=folder.rename(tmp_path / "moved"))
    assert texts(tmp_path / "moved") == {"a.txt": "copy\n"}


def editing(calls):
    """Writes `x` to a.txt with a file tool, runs a command, and reads what is there."""

    def put(path, text):
        calls.append("put")
        Path(path).write_text(text)

    def edit(state, ctx):
        path = str(ctx.workspace / "a.txt")
        effect_of_kind(ctx, "tool", "put", put, path, state["x"], is_local=True)

    def build(state, ctx):
        def run(path):
            calls.append("build")
            with path.open("a") as file:
                file.write("built")

        ctx.effect("build", run, ctx.workspace / state["log"][0])
        return {"x": texts(ctx.workspace)}

    return chain(edit=edit, build=build)


def test_a_what_if_runs_file_tools_and_brings_recorded_changes_along(db, folder):
    calls = []
    with Engine(editing(calls), db) as engine:
        engine.run({"x": "old", "log": ["out"]}, thread="t", workspace=folder)
        result = what_if(engine, "t", values={"x": "new"}, to="f")
        assert result.values["x"] == {"a.txt": "new", "out": "built"}
        assert changes(engine.log, "f")[1:] == [("put", ["a.txt"]), ("build", ["out"])]
    assert calls == ["put", "build", "put"]
    assert texts(folder) == {"a.txt": "old", "out": "built"}


def test_a_recording_does_not_overwrite_what_the_experiment_changed(db, folder):
    with Engine(editing([]), db) as engine:
        engine.run({"x": "old", "log": ["a.txt"]}, thread="t", workspace=folder)
        (held,) = what_if(engine, "t", values={"x": "new"}, to="f").interrupts
        assert "different in this thread" in held.value["reason"]
        assert engine.resume("f", "retry").values["x"] == {"a.txt": "newbuilt"}


def test_a_replay_sees_the_files_of_the_time_and_touches_none(db, folder):
    calls = []
    with Engine(editing(calls), db) as engine:
        for text in ("first", "second"):
            engine.run({"x": text, "log": ["out"]}, thread="t", workspace=folder)
            write(folder, {"mine": text})
    before = on_disk(folder)
    report = replay(editing(calls), db, "t")
    assert report.ok, report
    assert (len(calls), on_disk(folder)) == (4, before)


def test_a_replayed_node_may_write_to_its_workspace(db, folder):
    def work(state, ctx):
        with (ctx.workspace / "a.txt").open("a") as file:
            file.write("more\n")
        return {"x": texts(ctx.workspace)}

    graph = chain(one=work, two=work)
    with Engine(graph, db) as engine:
        engine.run(thread="t", workspace=folder)
    assert replay(graph, db, "t").ok
    assert texts(folder) == {"a.txt": "one\nmore\nmore\n"}


@step
def append(text: str) -> None:
    with (current_context().workspace / "a.txt").open("a") as file:
        file.write(text)


@workflow
def twice() -> None:
    append("two\n")
    append("three\n")


def test_a_fork_inside_a_workflows_step_gets_its_files_with_its_result(db, folder):
    with Engine(twice, db) as engine:
        engine.run(thread="t", workspace=folder)
        start = next(engine.log.effects("t")).position
        engine.fork("t", at=f"t@{start}", to="f", experiment=True)
        assert engine.log.files("f") == {"a.txt": b"one\ntwo\n"}
        engine.resume("f")
        assert texts(folder_of(engine, "f")) == {"a.txt": "one\ntwo\nthree\n"}


def delegating(act):
    def note(name: str) -> str:
        """Make a file."""
        (current_context().workspace / name).touch()
        return act()

    task = ToolCall("task", {"subagent_type": "writer", "description": "Write."})
    script = [task, ToolCall("note", {"name": "draft"}), "Written.", "Done."]
    writer = TypedAgent("writer", "Writes.", tools=[note])
    return create_react_graph(ScriptedProvider(script), subagents=[writer])


def test_a_subagents_changes_are_in_the_thread_at_the_top(open_engine, folder, tmp_path):
    engine = open_engine(delegating(str))
    engine.run({"messages": "Go."}, thread="t", workspace=folder)
    (child,) = engine.log.children("t")
    event = [entry.event for entry in engine.log.events("t") if entry.event.type == "files"][-1]
    assert (event.key, event.child, event.child_key) == ("tool:task", child.thread, "tool:note")
    assert on_disk(checkout(engine.log, "t", tmp_path / "out")) == on_disk(folder)
    assert list(engine.log.files(child.thread, at=0)) == ["a.txt"]
    assert list(engine.log.files(child.thread)) == ["a.txt", "draft"]

    what_if(Engine(delegating(pytest.fail), engine.log), "t", to="f")
    assert list(texts(folder_of(engine, "f")).keys() - {"a.txt"}) == ["draft"]


def die_in_a_subagent(db, folder):
    Engine(delegating(die), db).run({"messages": "Go."}, thread="t", workspace=folder)


def test_a_subagents_call_in_doubt_lists_its_files(db, folder):
    run_until_killed(die_in_a_subagent, db, folder)
    with Engine(delegating(str), db) as engine:
        (asked,) = engine.recover("t").interrupts
    assert (asked.value["effect"], asked.value["files"]) == ("tool:note", ["draft"])


def test_a_workflow_can_be_rewound(db, folder):
    with Engine(twice, db) as engine:
        engine.run(thread="t", workspace=folder)
        rewind(engine.log, "t", 1)
        assert texts(folder) == {"a.txt": "one\ntwo\n"}
        engine.run(thread="t")
        assert engine.log.history("t")[-1].kind == "return"
    assert texts(folder) == {"a.txt": "one\ntwo\ntwo\nthree\n"}
    assert replay(twice, db, "t").ok


def test_an_agent_goes_on_from_a_rewind_into_its_turn(db, folder):
    with Engine(delegating(str), db) as engine:
        engine.run({"messages": "Go."}, thread="t", workspace=folder)
        assert replay(delegating(pytest.fail), engine.log, "t").ok
        rewind(engine.log, "t", 1)
    with Engine(create_react_graph(ScriptedProvider(["Stopped."])), db) as engine:
        messages = engine.run({"messages": "Stop."}, thread="t").values["messages"]
    assert [message.content for message in messages] == ["Go.", "", "Stop.", "Stopped."]
    assert list(texts(folder)) == ["a.txt"]


@pytest.mark.parametrize("is_local", [False, True])
def test_a_change_that_a_parallel_call_picked_up_is_brought_along(db, folder, is_local):
    written, looked = threading.Event(), threading.Event()

    def build(state, ctx):
        def run():
            (ctx.workspace / "out").touch()
            written.set()
            looked.wait()

        ctx.effect("build", run)

    def look(state, ctx):
        effect_of_kind(ctx, "tool", "look", lambda: written.wait(), is_local=is_local)
        looked.set()

    with Engine(parallel(build=build, look=look), db) as engine:
        engine.run(thread="t", workspace=folder)
        assert changes(engine.log, "t")[1:] == [("look", ["out"])]
        assert what_if(engine, "t", to="f").status == "completed"
        assert list(engine.log.files("f")) == ["a.txt", "out"]
