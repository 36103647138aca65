"""Bringing over a file of `SqliteSaver`."""

import sqlite3
from contextlib import closing

import pytest
from click.testing import CliRunner
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import MessagesState
from langgraph.types import Command

from eventgraph import InvalidArgument, Log, debug
from eventgraph.cli import main
from eventgraph.integrations.langgraph import Saver, import_checkpoints
from tests.integrations.langgraph_apps import approving_chat, chain, chat, diary, on, said

app = diary().compile()


def nested():
    return chain(MessagesState, agent=approving_chat().compile())


@pytest.fixture
def old(tmp_path):
    (folder := tmp_path / "old #1").mkdir()
    with SqliteSaver.from_conn_string(str(folder / "checkpoints.db")) as saver:
        for turn in range(3):
            chat().compile(saver).invoke({"messages": f"Turn {turn}"}, on("chat"))
            diary().compile(saver).invoke({"notes": ["day"]}, on("diary"))
        nested().compile(saver).invoke({"messages": "Hi"}, on("asks"))
    return folder / "checkpoints.db"


def test_every_checkpoint_comes_over_and_the_threads_go_on(old, location):
    before = old.read_bytes()
    with Log(location, durability="normal") as log:
        assert import_checkpoints(log, old).imported == ["asks", "chat", "diary"]
        assert (list(old.parent.iterdir()), old.read_bytes()) == ([old], before)
        with SqliteSaver.from_conn_string(str(old)) as theirs:
            for thread in "asks", "chat", "diary":
                assert list(Saver(log).list(on(thread))) == list(theirs.list(on(thread)))
        assert [(info.thread, info.interrupts[0].value) for info in log.inbox()] == [
            ("asks", {"order": 1})
        ]
        assert len(log.state("chat").values["messages"]) == 12
        resumed = nested().compile(Saver(log)).invoke(Command(resume="yes"), on("asks"))
        assert said(resumed["messages"])[2] == "They said yes."
        values = diary().compile(Saver(log)).invoke({"notes": []}, on("diary"))
        assert log.state("diary").values == values == {"notes": ["day", 1, "day", 3, "day", 5, 6]}
        again = import_checkpoints(log, old)
        assert (again.imported, len(again.present), again.refused) == ([], 3, {})
        assert debug.verify(log).ok


def test_text_that_is_damaged_in_the_file_is_not_blamed_on_the_log(old):
    with closing(sqlite3.connect(old, isolation_level=None)) as file:
        file.execute("UPDATE checkpoints SET metadata = x'7b94' WHERE thread_id = 'chat'")
    with Log(":memory:") as log:
        done = import_checkpoints(log, old)
    assert (done.imported, list(done.refused)) == (["asks", "diary"], ["chat"])


def test_the_command_leaves_out_what_it_cannot_bring_and_says_so(old, db):
    with Saver(db) as saver:
        chat().compile(saver).invoke({"messages": "Another chat"}, on("chat"))
    with closing(sqlite3.connect(old)) as in_use:
        in_use.execute("UPDATE checkpoints SET checkpoint = x'c1' WHERE checkpoint_ns != ''")
        in_use.commit()
        arguments = ["import", str(old), "--db", str(db), "--app", f"{__name__}:app"]
        result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 1
    assert "Imported 1 thread, and checked 9 checkpoints" in result.stdout
    assert "Left out 'asks': A checkpoint cannot be read" in result.stderr
    assert "Left out 'chat': The log has another thread" in result.stderr
    with Log(db) as log:
        assert {info.thread for info in log.threads()} == {"chat", "diary"}
        assert log.state("diary").values == {"notes": ["day", 1, "day", 3, "day", 5]}


def test_another_kind_of_file_is_refused(db):
    with Log(db) as log, pytest.raises(InvalidArgument, match="no file of LangGraph's"):
        import_checkpoints(log, db)
