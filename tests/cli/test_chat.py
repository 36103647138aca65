"""`eventgraph chat`, as a process, against a loopback model."""

import json
import os
import signal
import subprocess
import sys
import threading

import pytest

from eventgraph import Log
from eventgraph.agents import ToolError
from eventgraph.cli.assistant import Folder
from eventgraph.models import ToolCall
from tests.models.servers import ModelServer, Response, Says, error
from tests.models.wire import openai_events, sse

AGENT = """
import os, pathlib
from eventgraph.agents import TypedAgent, create_plan_execute_graph, create_react_graph, tool
from eventgraph.models import OpenAIProvider

@tool(approval=True)
def send(to: str):
    with pathlib.Path("sent").open("a") as file:
        print(to, file=file)
    if to == "crash":
        os._exit(9)
    return f"sent to {to}"

def ask(ctx):
    return ctx.interrupt("How many?", returns=int)

graph = create_react_graph(OpenAIProvider(), [send, ask], max_model_calls=3)
team = create_react_graph(OpenAIProvider(), subagents=[TypedAgent("aide", "Helps.", tools=[ask])])
planner = create_plan_execute_graph(OpenAIProvider(), [send], "Plan.", "Do.", "Answer.")
"""


def calling(name, **arguments):
    return Says(calls=[ToolCall(name, arguments, "c")])


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture
def start(server, tmp_path):
    """Starts a chat in a folder that holds `agent.py`."""
    (tmp_path / "agent.py").write_text(AGENT)
    ours = ("OPENAI_", "ANTHROPIC_", "EVENTGRAPH_")
    clean = {name: value for name, value in os.environ.items() if not name.startswith(ours)}

    def start(*arguments, env=None):
        env = {"OPENAI_BASE_URL": server.url, "OPENAI_MODEL": "m"} if env is None else env
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [sys.executable, "-m", "eventgraph", "chat", *arguments]
        return subprocess.Popen(command, cwd=tmp_path, env=clean | env, text=True, **pipes)

    return start


@pytest.fixture
def chat(start):
    """Types these lines, then leaves. Gives the exit status, stdout and stderr."""

    def chat(typed, *arguments, **options):
        with start(*arguments, **options) as process:
            out, err = process.communicate(typed, timeout=120)
        return process.returncode, out, err

    return chat


def told(server):
    return [message["content"] for message in server.requests[-1].json["messages"]]


def test_built_in_agent_reads_its_folder_and_carries_on_after_a_restart(chat, server, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "a.md").write_text("The code is 42.")
    server.script += [calling("read_file", path="a.md"), Says("It is \x1b[2J42."), Says("Yes.")]
    status, out, err = chat("The code?\n\n/quit\nUnread.\n", "--folder", "notes")
    assert (status, out) == (0, "It is \\x1b[2J42.\n")
    assert '[read_file {"path": "a.md"}]' in err

    status, out, err = chat("Sure?\n", "--folder", "notes")
    assert (status, out) == (0, "Yes.\n")
    assert "> The code?" in err
    assert told(server)[3:] == ["1: The code is 42.\n", "It is \x1b[2J42.", "Sure?"]


def test_without_a_model_it_says_how_to_start_one(chat, tmp_path):
    status, _, err = chat("", env={})
    assert (status, "ollama pull" in err) == (2, True)
    assert not (tmp_path / "eventgraph.db").exists()


def test_another_server_gets_only_the_key_that_is_named_for_it(chat, server):
    server.otherwise = Says("Hello.")
    env = {"OPENAI_API_KEY": "vendors", "OWN_KEY": "own", "OPENAI_MODEL": "m"}
    chat("Hi\n", "--base-url", server.url, env=env)
    chat("Hi\n", "--base-url", server.url, "--api-key-env", "OWN_KEY", env=env)
    assert [each.headers.get("authorization") for each in server.requests] == [None, "Bearer own"]

    status, _, err = chat("", "--base-url", server.url, "--api-key-env", "sk-slip", env=env)
    assert (status, "--api-key-env" in err, "sk-slip" in err) == (2, True, False)


def test_anthropics_variables_choose_its_format(chat, server):
    server.script.append(Says("Hello."))
    assert chat("Hi\n", "--model", "m", env={"ANTHROPIC_BASE_URL": server.url})[1] == "Hello.\n"
    assert server.requests[0].path == "/v1/messages"


def test_one_string_picks_the_model(chat, server):
    server.script += [Says("One."), Says("Two.")]
    assert (
        chat("Hi\n", "--model", "ollama:qwen3:8b", env={"OLLAMA_HOST": server.url})[1] == "One.\n"
    )
    assert chat("Hi\n", "--model", "anthropic:c", "--base-url", server.url)[1] == "Two.\n"
    assert [each.path for each in server.requests] == ["/v1/chat/completions", "/v1/messages"]
    assert chat("", "--model", "ollama:m", "--provider", "openai")[0] == 2


@pytest.mark.parametrize(
    ("typed", "result"),
    [
        ("what\ne [1]\ny\n", "sent to bob"),
        ("n too rude\n", "Reason: too rude"),
        ('e {"to": "eve"}\n', "sent to eve"),
        ("/abandon\nForget it.\n", "abandoned"),
    ],
)
@pytest.mark.sampled
def test_approval_waits_across_a_restart(chat, server, typed, result):
    server.script += [calling("send", to="bob"), Says("Fine.")]
    assert chat("Send it.\n", "agent.py:graph")[0] == 3
    status, out, err = chat(typed, "agent.py:graph")
    assert (status, out, len(server.requests)) == (0, "Fine.\n", 2)
    assert 'Approve send {"to": "bob"}?' in err
    assert result in told(server)[2]


def test_tools_question_is_asked_until_the_answer_fits(chat, server):
    server.script += [calling("ask"), Says("Fine.")]
    assert chat("Go.\nsome\n3\n", "agent.py:graph")[2].count("How many?") == 2
    assert told(server)[-1] == "3"


def test_tool_caught_by_a_crash_is_settled_by_the_person(chat, server, tmp_path):
    server.script += [calling("send", to="crash"), Says("Fine.")]
    assert chat("Go.\ny\n", "agent.py:graph")[0] == 9
    status, out, err = chat("d It went out.\n", "agent.py:graph")
    assert (status, out, "may or may not" in err) == (0, "Fine.\n", True)
    assert (told(server)[-1], (tmp_path / "sent").read_text()) == ("It went out.", "crash\n")


def test_failed_turn_goes_on_at_enter(chat, server):
    server.script += [error(400, "Overloaded."), Says("Back.")]
    status, out, err = chat("Hi\n\n")
    assert (status, out, "Overloaded." in err) == (0, "Back.\n", True)


def test_plan_and_execute_as_json(chat, server):
    server.script += [Says('["send"]'), calling("send", to="bob"), Says("Sent."), Says("Done.")]
    status, out, _ = chat("Go.\ny\n", "agent.py:planner", "--json", "--thread", "t")
    paused, done = map(json.loads, out.splitlines())
    assert (status, paused["status"], done["thread"]) == (0, "interrupted", "t")
    assert done["values"]["final_response"] == "Done."


@pytest.fixture
def speaking(start, server):
    """A chat whose model has said "Half", and says no more."""
    over = threading.Event()

    def chunks():
        for event in openai_events("Half", (), (1, 1)):
            if event["choices"][0].get("finish_reason"):
                return over.wait(120)
            yield sse(event)

    server.script.append(Response(chunks(), headers={"Content-Type": "text/event-stream"}))
    with start() as process:
        print("Hi", file=process.stdin, flush=True)
        assert process.stdout.read(4) == "Half"
        yield process
        process.kill()
    over.set()


def test_chat_killed_in_mid_reply_carries_on(speaking, chat, server):
    speaking.kill()
    speaking.wait()
    server.script.append(Says("Whole."))
    assert chat("")[:2] == (0, "Whole.\n")


def test_ctrl_c_stops_the_reply_and_keeps_its_text(speaking, server, tmp_path):
    server.script.append(Says("Fine."))
    speaking.send_signal(signal.SIGINT)
    speaking.communicate("Stop.\n", timeout=120)
    assert (speaking.returncode, told(server)[1:]) == (0, ["Hi", "Half", "Stop."])
    with Log(tmp_path / "eventgraph.db", readonly=True) as log:
        assert log.state("chat").values["messages"][1]["partial"]


@pytest.fixture
def folder(tmp_path):
    root = tmp_path / "root"
    (root / "sub").mkdir(parents=True)
    for name in "../outside", ".env", "log.db", "log.db-wal", "sub/a.txt":
        (root / name).write_text("one\nThe Word\n")
    (root / "image").write_bytes(b"word\0")
    (root / "link").symlink_to(tmp_path / "outside")
    (root / "loop").symlink_to(root / "loop")
    return Folder(root, root / "log.db")


def test_folder_shows_only_its_own_visible_files(folder):
    assert folder.list_files() == "image\nsub/\n"
    assert folder.search_files("word") == "sub/a.txt:2: The Word\n"
    assert folder.read_file("sub/a.txt", first_line=2) == "2: The Word\n"


@pytest.mark.parametrize("path", ["../outside", "link", ".env", "log.db", "image", "sub", "loop"])
def test_folder_refuses_to_read(folder, path):
    with pytest.raises(ToolError):
        folder.read_file(path)


def test_long_file_is_read_in_parts(folder, tmp_path):
    (tmp_path / "root" / "long").write_text(("x" * 5000 + "\n") * 100)
    text = folder.read_file("long")
    assert (len(text) < 10_000, text.endswith("(There is more.)")) == (True, True)


def test_a_file_that_windows_saved_as_utf_16_is_text(folder, tmp_path):
    (tmp_path / "root" / "notes").write_text("Straße\r\n", encoding="utf-16")
    assert folder.read_file("notes") == "1: Straße\n"


@pytest.mark.parametrize(
    ("line", "encoding"),
    [
        ("Le café coûte 3 €. C'est très cher, dit ma mère.", "cp1252"),
        ("José,São Paulo,Zoë,Köln", "cp1252"),
        ("He said “hello”, and left… naïve", "cp1252"),
        ("Привет! Это обычный текстовый файл.", "cp1251"),
        ("これは普通のテキストファイルです。", "shift_jis"),
    ],
)
def test_a_file_in_a_windows_encoding_keeps_its_letters(folder, tmp_path, line, encoding):
    (tmp_path / "root" / "notes").write_bytes(line.encode(encoding))
    assert folder.read_file("notes") == f"1: {line}\n"


def test_a_file_that_is_cut_inside_a_letter_is_still_searched(folder, tmp_path):
    (tmp_path / "root" / "notes").write_bytes("Grüße\na needle\n☃".encode()[:-1])
    assert folder.search_files("a needle") == "notes:2: a needle\n"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_file_reads_the_same_in_any_encoding(folder, tmp_path, encoding):
    line = "Grüße aus Köln, die Straße ist schön. Das Frühstück kostet 3 €."
    (tmp_path / "root" / "notes").write_bytes(f"Hallo\r\n{line}\r\n".encode(encoding))
    assert folder.read_file("notes") == f"1: Hallo\n2: {line}\n"
    assert folder.search_files("köln") == f"notes:2: {line}\n"


def test_a_subagents_calls_and_text_are_shown_beside_the_answer(chat, server):
    task = calling("task", subagent_type="aide", description="Count.")
    server.script += [task, calling("ask"), Says("There are\n\x1b[2Jthree."), Says("Three.")]
    status, out, err = chat("Go.\n3\n", "agent.py:team")
    assert (status, out) == (0, "Three.\n")
    assert "aide: [ask {}]\naide: There are\naide: \\x1b[2Jthree.\n" in err


def test_a_providers_retry_is_shown(chat, server):
    server.script += [error(503, "Overloaded.", {"retry-after": "0"}), Says("Back.")]
    status, out, err = chat("Hi\n")
    assert (status, out) == (0, "Back.\n")
    assert "[The model failed, and is tried again in" in err


def test_always_approves_the_tools_later_calls(chat, server, tmp_path):
    server.script += [calling("send", to="ada"), calling("send", to="bob"), Says("Sent.")]
    status, out, _ = chat("Go.\na\n", "agent.py:graph")
    assert (status, out, (tmp_path / "sent").read_text()) == (0, "Sent.\n", "ada\nbob\n")


def test_undo_keeps_edits_by_hand_and_no_command_reaches_the_model(chat, server, tmp_path):
    (file := tmp_path / "a.txt").write_text("a\nb\nc\n")
    server.script += [calling("write_file", path="a.txt", content="bad\nb\nc\n"), Says("Done.")]
    chat("Go.\n", "--workspace", ".")
    file.write_text("bad\nb\nmine\n")
    _, _, err = chat("/help\n/udno\n/undo\n", "--workspace", ".")
    assert (file.read_text(), len(server.requests)) == ("a\nb\nmine\n", 2)
    assert "/abandon  Give up" in err
    assert "There is no command /udno" in err
    assert "Your own edits are kept in: a.txt." in err


def test_the_coding_agent_edits_asks_for_the_shell_and_undoes_turn_by_turn(chat, server, tmp_path):
    (file := tmp_path / "a.txt").write_text("0")
    server.script += [calling("write_file", path="a.txt", content="1"), Says("One.")]
    assert chat("/undo\nFirst.\n", "--workspace", ".")[:2] == (0, "One.\n")
    (tmp_path / "mine.txt").write_text("Typed between turns.")
    server.script += [calling("shell", command="echo 2 > a.txt; touch b"), Says("Two.")]
    server.script += [calling("read_file", path="a.txt"), calling("shell", command="rm a.txt")]
    status, out, err = chat("Second.\ny\n/undo\nThird.\n/undo\n", "--workspace", ".")
    assert (status, out) == (0, "Two.\n")
    assert "Files put back: a.txt, b." in err
    assert [text for text in told(server)[1:] if text] == [
        *("First.", "Wrote a.txt.", "One.", "Third.", "1")
    ]
    assert (file.read_text(), (tmp_path / "mine.txt").exists()) == ("1", True)
    server.script += [Says("Hello.")]
    _, _, err = chat("/undo\n/undo\nAfresh.\n", "--workspace", ".")
    assert "nothing to undo" in err
    assert (file.read_text(), told(server)[1:]) == ("0", ["Afresh."])
