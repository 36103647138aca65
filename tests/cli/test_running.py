import json
import signal
import time
from contextlib import contextmanager

import pytest

from eventgraph import Engine
from tests.cli import flows
from tests.cli.shell import next_command


@contextmanager
def held(cli, *args):
    """A run of thread t that is inside its node."""
    with cli.start("run", "flows.py:holding", "--thread", "t", "--json", *args) as child:
        while not (cli.folder / "holding").exists():
            assert child.poll() is None, child.stderr.read()
            time.sleep(0.01)
        yield child


def test_a_run_completes_and_takes_a_further_turn(cli):
    first = cli.json("run", "flows.py:simple", "--input", '{"n": 4}')
    assert (first["status"], first["values"]["n"], first["interrupts"]) == ("completed", 5, [])
    assert cli.json("run", "flows.py:simple", "--thread", first["thread"])["values"]["n"] == 6


@pytest.mark.parametrize("answer", [None, {}, "yes"])
def test_a_question_pauses_until_it_has_any_answer(cli, answer):
    paused = cli.json("run", "flows.py:asking", "--thread", "t", exits=3)
    assert [(i["node"], i["value"]) for i in paused["interrupts"]] == [("ask", {"ok?": 1})]
    cli("resume", "flows.py:asking", "t", exits=3)
    done = cli.json("resume", "flows.py:asking", "t", "--answer", json.dumps(answer))
    assert done["values"]["notes"] == [answer]


def test_questions_are_answered_by_id_with_or_without_the_graph(cli):
    _, second = cli.json("run", "flows.py:two_questions", "--thread", "t", exits=3)["interrupts"]
    resume = "resume", "flows.py:two_questions", "t"
    assert "needs --answer" in cli(*resume, "--interrupt", second["id"], exits=2).stderr
    assert "not pending" in cli(*resume, "--interrupt", "q0", "--answer", "1", exits=2).stderr
    cli(*resume, "--interrupt", second["id"], "--answer", "2", exits=3)
    assert next_command(cli("answer", "t", "1")) == "eventgraph resume GRAPH t"
    assert "no open question" in cli("answer", "t", "1", exits=2).stderr
    assert cli.json(*resume)["values"]["notes"] == [1, 2]


def test_a_breakpoint_takes_an_update(cli):
    paused = cli("run", "flows.py:stopping", exits=3)
    assert "breakpoint before 'count'" in paused.stderr
    done = cli.paste(next_command(paused) + """ --update '{"n": 10}' --json""")
    assert json.loads(done.stdout)["values"]["n"] == 11


def test_the_step_limit_pauses(cli):
    assert cli.json("run", "flows.py:asking", "--max-steps", "1", exits=3)["status"] == "step_limit"


@pytest.mark.parametrize(("flags", "ran_again"), [("", False), (" --fresh pid", True)])
def test_a_failure_is_recovered_by_the_command_that_it_prints(cli, flags, ran_again):
    failed = cli("run", "flows.py:failing", "--json", exits=1)
    state = json.loads(failed.stdout)
    assert (state["status"], state["values"]["n"]) == ("failed", 1)
    assert state["error"]["message"] == "out of order"
    assert 'flows.py", line' in failed.stderr
    assert "out of order" in cli("show", state["thread"]).stdout
    (cli.folder / "mended").touch()
    done = cli.paste(f"{next_command(failed)} --json{flags}")
    assert json.loads(done.stdout)["values"]["x"] is ran_again


@pytest.mark.parametrize(
    ("graph", "status", "reason"),
    [
        ("miswriting", "failed", "expected int"),
        ("leaving", "cancelled", "SystemExit"),
        ("giving_up", "failure_exit", "'no_luck'"),
        ("stalling", "barrier_stalled", "waits for 'never'"),
        ("false_start", "failed", "ZeroDivisionError"),
    ],
)
def test_every_bad_end_exits_1_with_its_object_and_reason(cli, graph, status, reason):
    done = cli("run", f"flows.py:{graph}", "--json", exits=1)
    assert json.loads(done.stdout)["status"] == status
    assert reason in done.stderr


def test_a_wrong_verb_names_the_right_one(cli):
    cli("run", "flows.py:asking", "--thread", "t", exits=3)
    id = cli.lines("inbox")[0]["id"]
    for wrong in (["run", "flows.py:asking", "--thread"], ["recover", "flows.py:asking"]):
        refused = cli(*wrong, "t", "--json", exits=2)
        assert refused.stdout == ""
        assert next_command(refused) == f"eventgraph resume flows.py:asking t:{id} --answer JSON"


def test_an_abandoned_run_makes_way_for_a_new_one(cli):
    cli("run", "flows.py:failing", "--thread", "t", exits=1)
    assert cli.json("abandon", "flows.py:failing", "t")["status"] == "abandoned"
    cli("run", "flows.py:simple", "--thread", "t")


def test_a_renamed_node_is_declared(cli):
    cli("run", "flows.py:asking", "--thread", "t", exits=3)
    resume = "resume", "flows.py:renamed", "t", "--answer", "1"
    assert "--rename OLD=NEW" in cli(*resume, exits=2).stderr
    assert "OLD=NEW" in cli(*resume, "--rename", "ask", exits=2).stderr
    cli(*resume, "--rename", "ask=ask_too")


def test_json_is_alone_on_stdout_and_in_the_form_of_the_log(cli):
    done = cli("run", "flows.py:chatty", "--thread", "t", "--json")
    state = json.loads(done.stdout)
    assert state["values"]["x"][0] == {"$": "date", "v": "2030-01-02"}
    assert state == cli.json("show", "t")
    assert all(text in done.stderr for text in ("from print", "from a child", "at exit"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_cancels_the_run_recoverably(cli, number):
    with held(cli) as child:
        child.send_signal(number)
        stdout, stderr = child.communicate()
    assert (child.returncode, json.loads(stdout)["status"]) == (1, "cancelled")
    assert "Traceback" not in stderr
    (cli.folder / "go").touch()
    cli.paste(stderr.splitlines()[-1])


def test_a_running_thread_is_busy_and_a_killed_one_leaves_its_effect_in_doubt(cli):
    with held(cli, "--input", '{"x": true}'):
        assert "another caller" in cli("recover", "flows.py:holding", "t", exits=2).stderr
    assert cli.json("threads")["status"] == "crashed"
    in_doubt = cli("recover", "flows.py:holding", "t", exits=3)
    (cli.folder / "go").touch()
    cli.paste(next_command(in_doubt))


@pytest.mark.parametrize("thread", ["-t", "it's $HOME", "a\n\x1b1\\'é"])
def test_the_next_command_survives_a_shell(cli, thread):
    paused = cli("run", "flows.py:stopping", "--thread", thread, "--db", "my runs.db", exits=3)
    cli.paste(next_command(paused))
    info = cli.json("threads", "--db", "my runs.db")
    assert (info["thread"], info["status"]) == (thread, "completed")


def test_the_environment_names_the_log(cli):
    cli.env["EVENTGRAPH_DB"] = "other.db"
    assert "--db" not in next_command(cli("run", "flows.py:stopping", exits=3))
    assert [path.name for path in cli.folder.glob("*.db")] == ["other.db"]


def test_a_long_list_shows_its_newest_item(cli):
    messages = json.dumps({"messages": ["An opening that goes on. " * 20, "The last word."]})
    (cli.folder / "talk.py").write_text(
        "from eventgraph.agents import create_react_graph\n"
        "from eventgraph.models import ScriptedProvider\n"
        "graph = create_react_graph(ScriptedProvider(['The answer.']))\n"
    )
    shown = cli("run", "talk.py:graph", "--input", messages).stdout
    assert '(3 items) […, {"role": "assistant", "content": "The answer."}]' in shown


APPROVING = """
from eventgraph import START, Channel, Graph

graph = Graph({"paid": Channel(list)}, name="approving")
graph.add_node("pay", lambda s, ctx: {"paid": [ctx.interrupt(n, returns=bool) for n in (5, 5000)]})
graph.add_edge(START, "pay")
"""


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("verb", ["resume", "answer"])
@pytest.mark.sampled
def test_an_approval_typed_twice_approves_once(cli, verb, is_named):
    def approve(target, exits):
        if verb == "resume":
            return cli("resume", "pay.py:graph", target, "--answer", "true", exits=exits)
        answered = cli("answer", target, "true", exits=2 if exits == 2 else 0)
        return answered if exits == 2 else cli("resume", "pay.py:graph", "t", exits=exits)

    (cli.folder / "pay.py").write_text(APPROVING)
    hint = next_command(cli("run", "pay.py:graph", "--thread", "t", exits=3))
    target = hint.split()[3] if is_named else "t"
    hint = next_command(approve(target, exits=3))
    assert ("not pending" if is_named else "sent twice") in approve(target, exits=2).stderr
    assert [question["value"] for question in cli.lines("inbox")] == [5000]
    approve(hint.split()[3], exits=0)


def test_a_run_that_had_a_context_goes_on_once_it_is_given_again(cli):
    run = "run", "flows.py:signing", "--thread", "t"
    paused = cli(*run, "--context", '"hunter2"', exits=3)
    assert next_command(paused).endswith("--answer JSON --context CONTEXT")
    assert "hunter2" not in paused.stdout + paused.stderr
    resume = "resume", "flows.py:signing", "t", "--answer", "1"
    assert "--context JSON" in cli(*resume, exits=2).stderr
    assert cli.json(*resume, "--context", "-", stdin=b'{"key": 1}')["values"]["x"] == {"key": 1}
    (cli.folder / "context.json").write_text("[2]")
    whatif = "whatif", "flows.py:signing", "t", "--answer", "2", "--context", "@context.json"
    assert cli.json(*whatif)["values"]["x"] == [2]


def test_a_recovery_and_a_worker_take_a_context(cli):
    cli("run", "flows.py:failing", "--thread", "t", "--context", "{}", exits=1)
    (cli.folder / "mended").touch()
    assert "--context JSON" in cli("recover", "flows.py:failing", "t", exits=2).stderr
    cli("recover", "flows.py:failing", "t", "--context", "{}")
    cli("run", "flows.py:signing", "--thread", "w", "--context", "0", exits=3)
    assert next_command(cli("answer", "w", "1")).endswith("w --context CONTEXT")
    cli("worker", "flows.py:signing", "--drain", "--context", "3")
    assert cli.json("show", "w")["values"]["x"] == 3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--context", "{key}"], "--context is not valid JSON"),
        (["--context", "-", "--input", "-"], "cannot both read standard input"),
    ],
)
def test_a_bad_context_creates_no_log(cli, flags, cause):
    assert cause in cli("run", "flows.py:simple", *flags, stdin=b"{}", exits=2).stderr
    assert not (cli.folder / "eventgraph.db").exists()


def test_show_says_when_a_thread_is_an_experiment(cli):
    with Engine(flows.simple, cli.folder / "eventgraph.db") as engine:
        engine.run(thread="t")
        engine.fork("t", to="fork")
        engine.fork("t", to="trial", experiment=True)
    assert cli("show", "trial").stdout.startswith("trial  completed  experiment  step 1")
    assert "experiment" not in cli("show", "fork").stdout
