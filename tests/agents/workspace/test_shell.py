"""The shell tool: its approval, its bounds, and that no process outlives it."""

import os
import signal
import threading
from contextlib import suppress

import psutil
import pytest

from eventgraph import Engine, InvalidArgument, RunCancelled, RunControl
from eventgraph.agents import create_react_graph, workspace_tools
from eventgraph.debug import blame_file, rewind
from eventgraph.models import ScriptedProvider
from tests.agents.scripts import GO, calls, results
from tests.processes import running
from tests.waiting import until

# A background job, an orphan, one in a session of its own, and one that also has no environment.
FAMILY = """
trap '' TERM HUP
sleep 600 & echo $! >> ../pids
(sleep 600 & echo $! >> ../pids)
(setsid sleep 600 & echo $! >> ../pids)
{last}
echo $$ >> ../pids; echo $PPID > supervisor; echo begun; : > ready
"""
MARKED = FAMILY.format(last="sleep 600 & echo $! >> ../pids")
ALL = FAMILY.format(last="(setsid env -i sleep 600 & echo $! >> ../pids)")


def shell(command):
    return "shell", {"command": command}


def agent(*script, **options):
    return create_react_graph(ScriptedProvider(script), workspace_tools(**options))


def survivors(folder):
    pids, alive = (folder.parent / "pids").read_text().split(), []
    assert len(pids) == 5
    for pid in pids:
        with suppress(psutil.Error):
            if psutil.Process(int(pid)).cwd() == str(folder):
                alive.append(pid)
    return alive


def test_it_asks_first_and_its_changes_are_recorded(open_engine, folder):
    engine = open_engine(agent(calls(shell("echo hi > a; echo out; echo err >&2; exit 3")), "Ok."))
    paused = engine.run(GO, thread="t", workspace=folder)
    assert (paused.interrupt_value["tool"], list(folder.iterdir())) == ("shell", [])
    (said,) = results(engine.resume(paused, True).values["messages"])
    assert said.content == "out\nerr\n(Exit status 3.)"
    assert dict(engine.log.files("t")) == {"a": b"hi\n"}


def test_it_gets_no_input_and_its_output_is_bounded(use):
    reads, long, binary, pipe, unnamed = use(
        shell("cat; read line || echo none"),
        shell("seq 1000000"),
        shell(r"printf '\377\0'"),
        shell("yes | head -1"),
        shell("a\0"),
    )
    assert reads.content == "none\n(Exit status 0.)"
    assert long.content.startswith("1\n2\n")
    assert long.content.endswith("\n1000000\n(Exit status 0.)")
    assert len(long.content) < 21_000
    assert binary.content == "\ufffd\ufffd\n(Exit status 0.)"
    assert pipe.content == "y\n(Exit status 0.)"
    assert "could not be started" in unnamed.content


def test_credentials_of_the_environment_are_usable_but_not_in_the_output(use, monkeypatch):
    key = "sk-0123456789abcdef"
    monkeypatch.setenv("ACME_API_KEY", key)
    monkeypatch.setenv("ACME_URL", "postgresql://me:correct-horse-battery@db/app")
    monkeypatch.setenv("ACME_PASSWORD", "postgres")
    listed, length, many = use(
        shell("env | grep ^ACME_ | sort"),
        shell("echo ${#ACME_API_KEY}"),
        shell("yes $ACME_API_KEY | head -50000"),
    )
    assert listed.content.splitlines()[:3] == [
        "ACME_API_KEY=[credential]",
        "ACME_PASSWORD=postgres",
        "ACME_URL=postgresql://me:[credential]@db/app",
    ]
    assert length.content.startswith(f"{len(key)}\n")
    left_out = 50_000 * len("[credential]\n") - 20_000  # So none was split between two reads.
    assert f"({left_out:,} bytes are left out.)" in many.content


def test_background_processes_end_with_the_command(use, folder):
    assert use(shell(ALL))[0].content == "begun\n(Exit status 0.)"
    assert survivors(folder) == []


def test_a_time_out_is_an_error_result(use):
    (said,) = use(shell("trap '' TERM; yes"), shell_timeout=0.3)
    assert said.is_error
    assert "timed out after 0.3 s" in said.content
    with pytest.raises(InvalidArgument, match="shell_timeout"):
        workspace_tools(shell_timeout=0)


def test_a_cancel_leaves_no_process(open_engine, folder):
    def cancel_when_ready():
        until((folder / "ready").exists)
        control.cancel()

    control, canceller = RunControl(), threading.Thread(target=cancel_when_ready)
    engine = open_engine(agent(calls(shell(f"{ALL} wait")), shell_approval=False))
    canceller.start()
    with pytest.raises(RunCancelled):
        engine.run(GO, workspace=folder, control=control)
    canceller.join()
    until(lambda: not survivors(folder))


def run_command(db, folder, command):
    graph = agent(calls(shell(command)), shell_approval=False)
    Engine(graph, db).run(GO, thread="t", workspace=folder)


def test_a_kill_leaves_no_process_even_without_a_recovery(db, folder, spawn):
    child = spawn(run_command, db, folder, f"{ALL} wait")
    until((folder / "ready").exists)
    assert len(survivors(folder)) == 5
    child.kill()
    until(lambda: not survivors(folder))


@pytest.mark.parametrize("call", ["recover", "abandon", "rewind"])
def test_if_the_supervisor_is_killed_too_the_next_call_ends_only_its_own(db, folder, spawn, call):
    child = spawn(run_command, db, folder, f"{MARKED} wait")
    until((folder / "ready").exists)
    child.send_signal(signal.SIGSTOP)
    os.waitpid(child.pid, os.WUNTRACED)
    os.kill(int((folder / "supervisor").read_text()), signal.SIGKILL)
    child.kill()
    child.wait()
    assert len(survivors(folder)) == 5
    graph = agent(shell_approval=False)
    with running(["sleep", "600"], cwd=folder) as stranger, Engine(graph, db) as engine:
        if call == "recover":
            assert "ready" in engine.recover("t").interrupt_value["files"]
        elif call == "abandon":
            engine.abandon("t")
            assert [write.by for write in blame_file(engine.log, "t", "ready")] == ["crash"]
        else:
            assert "ready" in rewind(engine.log, "t", 0).changed
        until(lambda: not survivors(folder))
        assert stranger.poll() is None
