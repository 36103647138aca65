"""What is recorded of a folder, when, and as whose."""

import asyncio
import os
import random
import shutil
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from eventgraph import (
    Engine,
    FolderBusy,
    InDoubt,
    InvalidArgument,
    LimitExceeded,
    Log,
    NodeFailed,
    RunCancelled,
    RunControl,
    Worker,
)
from eventgraph.debug import export_thread, import_thread, prune, redact, replay, verify
from eventgraph.workspace.restoring import checkout
from tests.engines import chain, parallel
from tests.processes import ROOT, die, run_until_killed
from tests.stores import sql
from tests.workspace.folders import changes, commands, on_disk, shell, texts, write


def test_each_change_is_recorded_with_its_maker(any_engine, folder):
    def work(state, ctx):
        shell(ctx, "echo two >> a.txt")
        shell(ctx, "true")
        (ctx.workspace / "b.txt").write_text("by the node")

    engine = any_engine(chain(work=work))
    engine.run(thread="t", workspace=folder)
    (folder / "b.txt").unlink()
    engine.run(thread="t")
    turn = [("shell", ["a.txt"]), ("task", ["b.txt"])]
    assert changes(engine.log, "t") == [("person", ["a.txt"]), *turn, ("person", ["b.txt"]), *turn]
    assert engine.log.files("t", at=0) == {"a.txt": b"one\n"}
    assert engine.log.files("t", 1) == {"a.txt": b"one\ntwo\n", "b.txt": b"by the node"}
    assert engine.log.state("t").workspace == str(folder)


def test_async_nodes_and_failed_effects_are_recorded(open_engine, folder):
    async def work(state, ctx):
        async def fail():
            (ctx.workspace / "half").touch()
            raise OSError("no")

        await ctx.aeffect("make", lambda: (ctx.workspace / "made").touch())
        await asyncio.gather(ctx.aeffect("fail", fail), return_exceptions=True)
        (ctx.workspace / "own").touch()
        raise ValueError("no")

    engine = open_engine(chain(work=work))
    with pytest.raises(NodeFailed):
        engine.run(thread="t", workspace=folder)
    assert changes(engine.log, "t")[1:] == [
        ("make", ["made"]),
        ("fail", ["half"]),
        ("task", ["own"]),
    ]


def test_parallel_tasks_lose_nothing(open_engine, folder):
    def writer(name):
        return lambda state, ctx: [shell(ctx, f"echo {n} >> {name}") for n in range(3)] and None

    engine = open_engine(parallel(**{name: writer(name) for name in "pqrs"}))
    engine.run(thread="t", workspace=folder)
    assert engine.log.files("t") == {"a.txt": b"one\n"} | dict.fromkeys("pqrs", b"0\n1\n2\n")


def test_a_folder_that_is_made_anew_is_still_recorded(open_engine, folder):
    engine = open_engine(commands())
    script = [f"cd ..; rm -r {folder}; mkdir {folder}", "touch fresh"]
    engine.run({"x": script}, thread="t", workspace=folder)
    assert list(engine.log.files("t")) == ["fresh"]


def test_an_edit_during_a_pause_is_the_persons(open_engine, folder):
    def work(state, ctx):
        shell(ctx, "echo agent > a.txt")
        ctx.interrupt("go on?")

    engine = open_engine(chain(work=work))
    engine.run(thread="t", workspace=folder)
    write(folder, {"a.txt": "mine"})
    engine.resume("t", True)
    assert texts(folder) == {"a.txt": "mine"}
    assert changes(engine.log, "t")[-1] == ("person", ["a.txt"])


def test_odd_files_come_back_as_they_were(any_engine, folder, tmp_path):
    outside = write(tmp_path / "outside", {"private": "not ours"})
    large = random.Random(1).randbytes(70_000)
    odd = {"empty": b"", "bin": b"\xff\0", "large": large, "é\n.txt": "é\r\n" * 3000, "$": "{}"}
    write(folder, odd | {os.fsdecode(b"\xe9/\xff"): "latin", "run.sh": "true"})
    (folder / "run.sh").chmod(0o750)
    for name, target in [("to folder", outside), ("to file", outside / "private"), ("dead", "no")]:
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "fifo")
    engine = any_engine(commands())
    engine.run({"x": ["rm a.txt; mkdir a.txt; echo in > a.txt/b"]}, thread="t", workspace=folder)
    assert on_disk(checkout(engine.log, "t", tmp_path / "out")) == on_disk(folder)
    assert b"not ours" not in engine.log.files("t").values()

    export_thread(engine.log, "t", tmp_path / "t.jsonl")
    with Log(":memory:") as other:
        import_thread(other, tmp_path / "t.jsonl")
        assert on_disk(checkout(other, "t", tmp_path / "imported")) == on_disk(folder)


def test_secrets_the_repository_and_the_log_are_never_recorded(folder):
    key = "-----BEGIN OPENSSH PRIVATE KEY-----\nabc"
    private = [".env", "sub/.ENV.local", ".git/config", "sub/.git", "id_rsa", "tls/site.pem"]
    write(folder, dict.fromkeys(private, "secret") | {"deploy": key, ".env.example": "NAME="})
    write(folder, {".gitignore": "!.env\n!.git\n", "runs.db-notes": ""})
    with Engine(commands(), folder / "runs.db") as engine:
        engine.run({"x": ["echo more >> .env"]}, thread="t", workspace=folder)
        recorded = list(engine.log.files("t"))
    assert recorded == [".env.example", ".gitignore", "a.txt", "runs.db-notes"]


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
@pytest.mark.parametrize("seed", range(12))
def test_it_ignores_what_git_does(folder, seed):
    rng = random.Random(seed)
    patterns = ["*.log", "!k.log", "b/", "/a", "a/**", "!a/k.log", "**/c", "!b", "a/*", "!*/", "*"]
    patterns += ["!*.txt", "b/*.txt", "# c", "[", "\\", "!", "a/**/x.txt", "x.txt ", "!a/", "?"]
    folders = ["", "a/", "b/", "a/b/", "b/a/", "a/b/c/"]
    write(folder, {each + name: "" for each in folders for name in ("k.log", "x.log", "x.txt")})
    subprocess.run(["git", "init", "-q", folder], check=True)
    for path in (".gitignore", "a/.gitignore", "b/.gitignore", ".git/info/exclude"):
        write(folder, {path: "\n".join(rng.sample(patterns, rng.randint(1, 4)))})
    command = ["git", "-c", "core.excludesFile=", "ls-files", "-o", "--exclude-standard"]
    with Engine(commands(), ":memory:") as engine:
        for top in (folder, folder / "a", folder / "a/b"):
            listed = subprocess.run(command, cwd=top, capture_output=True, text=True, check=True)
            if listed.stdout or top == folder:
                thread = engine.run({"x": []}, workspace=top).thread
                assert list(engine.log.files(thread)) == sorted(listed.stdout.split())


def test_it_reads_classes_and_carriage_returns_as_git_does(open_engine, folder):
    write(folder, dict.fromkeys(["Icon/a.tsx", "Icon\r", "v1", "vx"], ""))
    (folder / ".gitignore").write_bytes(b"Icon\r\r\nv[[:digit:]]\n")
    engine = open_engine(commands())
    engine.run({"x": []}, thread="t", workspace=folder)
    assert list(engine.log.files("t")) == [".gitignore", "Icon/a.tsx", "a.txt", "vx"]


def test_an_ignore_file_from_windows_hides_what_it_names(open_engine, folder):
    write(folder, dict.fromkeys(["build/kept", "privé"], ""))
    (folder / ".eventgraphignore").write_bytes("build\\\r\nprivé\r\n".encode("utf-16"))
    engine = open_engine(commands())
    engine.run({"x": []}, thread="t", workspace=folder)
    assert list(engine.log.files("t")) == [".eventgraphignore", "a.txt", "build/kept"]


@pytest.mark.parametrize("own", ["main/.git", "main/.git/worktrees/w"])
def test_a_submodule_or_a_worktree_has_its_repositorys_exclusions(open_engine, folder, own):
    repository = {"main/.git/info/exclude": "notes", "main/.git/worktrees/w/commondir": "../..\n"}
    write(folder.parent, repository)
    write(folder, {".git": f"gitdir: ../{own}\n", "notes": "private"})
    engine = open_engine(commands())
    engine.run({"x": []}, thread="t", workspace=folder)
    assert list(engine.log.files("t")) == ["a.txt"]


def test_a_folder_that_its_repository_ignores_is_recorded(open_engine, folder):
    write(folder.parent, {".git/HEAD": "", ".gitignore": "*"})
    engine = open_engine(commands())
    engine.run({"x": []}, thread="t", workspace=folder)
    assert list(engine.log.files("t")) == ["a.txt"]


def test_an_unreadable_file_keeps_its_last_version(open_engine, folder, monkeypatch):
    write(folder, {"locked/b.txt": "two"})
    engine = open_engine(commands())
    engine.run({"x": []}, thread="t", workspace=folder)
    write(folder, {"a.txt": "unseen", "c.txt": ""})
    real_open = os.open

    def refuse(path, *args, **options):  # No mode stops root, as whom tests may run.
        if path in ("a.txt", "locked"):
            raise PermissionError(13, "Permission denied")
        return real_open(path, *args, **options)

    monkeypatch.setattr(os, "open", refuse)
    engine.run({"x": []}, thread="t")
    assert engine.log.files("t") == {"a.txt": b"one\n", "c.txt": b"", "locked/b.txt": b"two"}


def test_a_folder_past_a_limit_is_refused_before_the_run(open_engine, folder):
    write(folder, {"data/huge.bin": ""})
    os.truncate(folder / "data/huge.bin", 51 * 10**6)
    engine = open_engine(commands())
    for call in (engine.run, engine.submit):
        with pytest.raises(LimitExceeded, match=r"50 MB.*\.gitignore.*data/huge\.bin"):
            call({"x": ["touch ran"]}, thread="t", workspace=folder)
    for number in range(11):
        os.truncate(write(folder, {f"data/{number}": ""}) / f"data/{number}", 49 * 10**6)
    (folder / "data/huge.bin").unlink()
    with pytest.raises(LimitExceeded, match=r"500 MB.*'data/' \(539,000,000 bytes"):
        engine.run({"x": ["touch ran"]}, thread="t", workspace=folder)
    assert engine.log.threads() == []
    write(folder, {".eventgraphignore": "data/"})
    assert engine.run({"x": []}, thread="t", workspace=folder).status == "completed"


def test_an_effect_that_passes_a_limit_keeps_its_result(open_engine, folder):
    engine = open_engine(commands())
    script = ["echo once >> a.txt; dd of=huge bs=1 seek=51000000 count=0 2>/dev/null", "touch next"]
    with pytest.raises(LimitExceeded, match="'huge'"):
        engine.run({"x": script}, thread="t", workspace=folder)
    assert not (folder / "next").exists()
    (folder / "huge").unlink()
    engine.recover("t")
    assert engine.log.files("t") == {"a.txt": b"one\nonce\n", "next": b""}


@pytest.mark.parametrize("bad", ["missing", "project/a.txt", "", 3, "a\0"])
def test_what_is_no_folder_is_refused(open_engine, folder, bad, monkeypatch):
    monkeypatch.chdir(folder.parent)
    engine = open_engine(commands())
    with pytest.raises(InvalidArgument, match="folder"):
        engine.run({"x": []}, workspace=bad)
    assert engine.log.threads() == []


def test_two_runs_never_share_a_folder(open_engine, folder, tmp_path):
    (tmp_path / "alias").symlink_to(folder)
    shared = [folder, write(folder / "inner", {}), tmp_path, tmp_path / "alias"]

    def intrude(state, ctx):
        with Engine(commands(), ":memory:") as other:
            for path in shared:
                with pytest.raises(FolderBusy, match="Another run"):
                    other.run({"x": []}, workspace=path)
            other.run({"x": []}, workspace=write(tmp_path / "project2", {}))

    engine = open_engine(chain(intrude=intrude))
    for _ in range(2):
        assert engine.run(workspace=folder).status == "completed"


def test_a_worker_runs_the_threads_of_one_folder_in_turn(location, folder):
    with Engine(commands(), location) as engine:
        for name in "pqr":
            script = ["mkdir held", f"echo {name} >> a.txt", "rmdir held"]
            engine.submit({"x": script}, thread=name, workspace=folder)
        Worker(engine).run(drain=True)
        assert [engine.state(name).status for name in "pqr"] == ["completed"] * 3
        assert engine.log.files("r", at=0) == {"a.txt": b"one\n"}
    assert sorted(texts(folder)["a.txt"].split()) == ["one", "p", "q", "r"]


def test_a_stream_that_is_left_frees_the_folder(open_engine, folder):
    engine = open_engine(commands())
    stream = engine.stream({"x": []}, workspace=folder)
    next(stream)
    stream.close()
    assert engine.ensure({"x": []}, thread="t", workspace=folder).status == "completed"


def edit_and_die(db, folder):
    def work(state, ctx):
        shell(ctx, "touch earlier")
        ctx.effect("shell", lambda _: (write(ctx.workspace, {"a.txt": "", "b": ""}), die()), "edit")

    Engine(chain(work=work), db).run(thread="t", workspace=folder)


@pytest.mark.sampled
def test_a_call_in_doubt_lists_its_files(any_engine, location, folder):
    run_until_killed(edit_and_die, location, folder)
    engine = any_engine(
        chain(work=lambda state, ctx: [shell(ctx, c) for c in ("touch earlier", "edit")])
    )
    (asked,) = engine.recover("t").interrupts
    assert asked.value["files"] == ["a.txt", "b"]
    assert engine.log.files("t") == {"a.txt": b"", "b": b"", "earlier": b""}


def test_a_call_that_doubts_itself_lists_its_files(open_engine, folder):
    def work(state, ctx):
        def send():
            (ctx.workspace / "sent").touch()
            raise InDoubt("It timed out.")

        ctx.effect("send", send)

    (asked,) = open_engine(chain(work=work)).run(workspace=folder).interrupts
    assert asked.value["files"] == ["sent"]


def test_a_task_that_outlives_its_run_does_not_hold_the_folder(db, folder):
    go = threading.Event()

    def slow(state, ctx):
        go.wait()

    with Engine(chain(slow=(slow, {"timeout": 0.01})), db) as engine:
        with pytest.raises(NodeFailed):
            engine.run(thread="t", workspace=folder)
        with Engine(commands(), engine.log) as other:
            other.run({"x": ["touch b"]}, workspace=folder)
        go.set()
        assert list(engine.log.files("t")) == ["a.txt"]


def test_a_change_stores_only_that_file_and_contents_are_read_late(db, folder):
    rng = random.Random(2)
    write(folder, {f"f{n}": rng.randbytes(5000) for n in range(200)})
    stored = (
        "SELECT (SELECT sum(length(events)) FROM commits) + sum(length(data)) FROM large_values"
    )
    with Engine(commands(), db) as engine:
        engine.run({"x": []}, thread="t", workspace=folder)
        [(before,)] = sql(db, stored)
        engine.run({"x": ["echo >> f7"]}, thread="t")
        assert sql(db, stored)[0][0] - before < 7000
        assert sql(db, "SELECT max(length(state)) < 3000 FROM snapshots") == [(1,)]
        sql(db, "DELETE FROM large_values")
        assert len(engine.log.files("t", at=0)) == 201
        assert engine.log.files("t")["a.txt"] == b"one\n"
        assert not verify(engine.log).ok


def test_redaction_and_deletion_cover_files(location, folder):
    secret = "hunter2-token"
    write(folder, {"small": secret, "large": "x" * 5000 + secret, "bin": b"\xff" + secret.encode()})
    with Engine(commands(), location) as engine:
        engine.run({"x": []}, thread="t", workspace=folder)
        engine.run({"x": []}, thread="t")
        redact(engine.log, secret)
        files = engine.log.files("t")
        assert [name for name in files if b"[REDACTED]" in files[name]] == ["bin", "large", "small"]
        write(folder, dict.fromkeys(["small", "bin"], "") | {"large": files["large"]})
        engine.run({"x": []}, thread="t")
        assert changes(engine.log, "t")[-1] == ("person", ["bin", "small"])
        assert verify(engine.log).ok
        engine.log.delete("t")
    assert sql(location, "SELECT count(*) FROM large_values") == [(0,)]
    assert (folder / "a.txt").exists()


def test_a_redaction_names_the_files_that_still_hold_the_secret(db, folder):
    write(folder, {"left": "hunter2-token", "cleaned": "hunter2-token"})
    with Engine(commands(), db) as engine:
        engine.run({"x": []}, thread="t", workspace=folder)
        engine.fork("t", to="f")
        engine.run({"x": ["rm left"]}, thread="f")
        write(folder, {"cleaned": ""})
        expected = {f"{folder}/left", f"{engine.state('f').workspace}/cleaned"}
        assert set(redact(engine.log, "hunter2-token").files) == expected


def test_pruning_removes_a_forks_folder_and_no_other(db, folder):
    with Engine(commands(), db) as engine:
        engine.run({"x": ["seq 5000 > large"]}, thread="t", workspace=folder)
        engine.fork("t", to="f")
        engine.run({"x": []}, thread="f")
        own = Path(engine.state("f").workspace)
        assert on_disk(own) == on_disk(folder)
        assert len(prune(engine.log, before=datetime.now(UTC) + timedelta(days=1)).threads) == 2
    assert (own.exists(), sorted(on_disk(folder))) == (False, ["a.txt", "large"])
    assert sql(db, "SELECT count(*) FROM large_values") == [(0,)]


def test_a_run_can_be_abandoned_when_its_folder_is_gone(open_engine, folder):
    engine = open_engine(commands())
    with pytest.raises(NodeFailed):
        engine.run({"x": ["false"]}, thread="t", workspace=folder)
    shutil.rmtree(folder)
    assert engine.abandon("t").status == "abandoned"


@pytest.mark.parametrize("path", [".vault-token", ".streamlit/secrets.toml", "infra/prod.tfstate"])
def test_the_secret_files_of_common_tools_are_not_recorded(db, folder, path):
    with Engine(commands(), db) as engine:
        engine.run({"x": []}, thread="t", workspace=write(folder, {path: "secret"}))
        assert list(engine.log.files("t")) == ["a.txt"]


def test_windows_is_refused_a_workspace_and_nothing_else(folder):
    program = """
import sys, eventgraph, eventgraph.agents, eventgraph.cli.commands.workspace
from tests.engines import chain
engine = eventgraph.Engine(chain(n=lambda s: {}), ":memory:")
eventgraph.agents.workspace_tools()
sys.platform = "win32"
try:
    engine.run(thread="t", workspace=sys.argv[1])
except eventgraph.InvalidArgument as error:
    print(error, engine.log.threads(), engine.run().status == "completed")
"""
    command = [sys.executable, "-c", program, folder]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.startswith("A workspace needs Linux, macOS or WSL."), done.stderr
    assert done.stdout.endswith("[] True\n")


def test_a_thread_with_no_workspace_pays_nothing():
    program = """
import sys, eventgraph
from tests.engines import chain
engine = eventgraph.Engine(chain(n=lambda s, ctx: {"x": ctx.effect("e", int)}), ":memory:")
engine.run(thread="t")
print([m for m in sys.modules if m.startswith(("eventgraph.workspace", "pathspec", "platformd"))])
print([e.event.type for e in engine.log.events("t") if e.event.type in ("files", "workspace")])
print(dict(engine.log.files("t")))
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.split() == ["[]", "[]", "{}"]
    with (
        Engine(commands(), ":memory:") as engine,
        pytest.raises(NodeFailed, match="has no workspace"),
    ):
        engine.run({"x": ["true"]})


def die_in_the_first_record(db, folder):
    real = os.open
    os.open = lambda path, *args, **at: die() if path == "last" else real(path, *args, **at)
    Engine(commands(), db).ensure({"x": ["touch ran"]}, thread="t", workspace=folder)


def test_a_kill_while_a_large_folder_is_first_recorded_is_no_obstacle(db, folder):
    write(folder, {"b": b"b" * 17 * 2**20, "c": b"c" * 17 * 2**20, "last": ""})
    run_until_killed(die_in_the_first_record, db, folder)
    with Engine(commands(), db) as engine:
        assert list(engine.log.files("t")) == ["a.txt", "b"]
        engine.ensure({"x": ["touch ran"]}, thread="t", workspace=folder)
        assert list(engine.log.files("t", at=0)) == ["a.txt", "b", "c", "last"]
        assert "ran" in engine.log.files("t")


def test_a_cancelled_call_keeps_its_files(open_engine, folder):
    control = RunControl()

    async def work(state, ctx):
        async def hang():
            (ctx.workspace / "begun").touch()
            control.cancel()
            await asyncio.Event().wait()

        await ctx.aeffect("hang", hang)

    engine = open_engine(chain(work=work))
    with pytest.raises(RunCancelled):
        engine.run(thread="t", workspace=folder, control=control)
    (asked,) = engine.recover("t").interrupts
    assert asked.value["files"] == ["begun"]


def test_a_subgraph_works_in_its_threads_folder(open_engine, folder):
    graph = chain(inner=commands())
    engine = open_engine(graph)
    engine.run({"x": ["touch b"]}, thread="t", workspace=folder)
    assert changes(engine.log, "t")[-1] == ("shell", ["b"])
    assert [step.step for step in engine.log.history("t")] == [0, 1]
    assert replay(graph, engine.log, "t").ok
