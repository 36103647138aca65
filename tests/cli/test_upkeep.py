"""The commands that search, export and look after a log."""

import os
from contextlib import closing

import apsw
import pytest

from tests.cli.shell import next_command
from tests.debug.upkeep_support import asking, counter, run
from tests.stores import sql

SECRET = "sk-Zq81xWv47KpL09"


@pytest.fixture
def db(cli):
    path = cli.folder / "eventgraph.db"
    run(counter(2, f"\x1b[2J{SECRET}"), path, "done")
    run(asking(), path, "asks")
    return path


pytestmark = pytest.mark.usefixtures("db")


def names(cli, *args):
    return [line["thread"] for line in cli.lines("threads", *args)]


def typed(cli, *args, lines):
    """Runs with a terminal for its input, and gives the exit status and stdout."""
    keyboard, terminal = os.openpty()
    with cli.start(*args, stdin=terminal, start_new_session=True) as child:
        for cue, line in lines:
            seen = ""
            while cue not in seen:
                seen += child.stderr.read(1) or pytest.fail(f"No {cue!r} in {seen!r}")
            os.write(keyboard, f"{line}\n".encode())
        stdout, _ = child.communicate()
    os.close(keyboard)
    os.close(terminal)
    return child.returncode, stdout


def test_search(cli):
    assert [hit["step"] for hit in cli.lines("search", SECRET.upper())] == [1, 2]
    done = cli("search", SECRET, "--limit", "1")
    assert rf"\x1b[2J{SECRET} 0" in done.stdout
    assert "--limit" in done.stderr
    assert cli("search", "--", "-absent").stderr == "No hits.\n"


def test_json_lists_are_whole_where_tables_are_cut(cli, db):
    run(counter(1001, "many"), db, "long", max_steps=2000)
    assert len(cli.lines("search", "many")) == len(cli.lines("blame", "long", "log")) == 1001
    assert "more than these 100" in cli("search", "many").stderr
    assert "the last 1,000 writes" in cli("blame", "long", "log").stderr


def test_export_and_import(cli):
    cli("export", "done", "-o", "done.jsonl")
    assert cli("export", "done").stdout == (cli.folder / "done.jsonl").read_text()
    assert cli.lines("export", "done")[0] == {"kind": "eventgraph", "version": 2}
    assert "--overwrite" in cli("export", "done", "-o", "done.jsonl", exits=2).stderr
    assert "exists already" in cli("import", "done.jsonl", exits=2).stderr
    assert cli.json("import", "done.jsonl", "--db", "new.db", "--to", "t")["thread"] == "t"
    assert cli.json("export", "--sqlite", "flat.db") == {"threads": 2, "file": "flat.db"}


@pytest.mark.parametrize(
    "args", ["", "done asks", "done -o a --sqlite b", "--sqlite eventgraph.db", "--otlp nowhere"]
)
@pytest.mark.sampled
def test_bad_exports(cli, args):
    assert cli("export", *args.split(), exits=2).stdout == ""


def test_a_copy_says_why_it_waits_and_how_to_take_it_up(cli):
    cli("export", "asks", "-o", "asks.jsonl")
    hint = next_command(cli("import", "asks.jsonl", "--to", "twin"))
    for listing in (cli("threads"), cli("inbox")):
        assert (listing.stdout.count("copy from import"), next_command(listing)) == (1, hint)
    assert hint in cli("show", "twin").stderr
    cli("backup", "copy.db")
    assert cli.paste(hint).stdout == "Took up 1 unfinished thread.\n"
    assert "copy" not in cli("threads").stdout
    assert "--all" in cli("takeup", "--db", "copy.db", exits=2).stderr
    assert sorted(cli.json("takeup", "--all", "--db", "copy.db")["threads"]) == ["asks", "twin"]


def test_verify_rebuild_and_backup(cli, db):
    assert cli.json("backup", "copy.db") == {"file": "copy.db"}
    sql(db, "UPDATE summaries SET graph = 'other'")
    assert "`rebuild` repairs it" in cli("verify", exits=1).stdout
    assert cli.json("rebuild") == {"ok": True, "problems": []}
    sql(db, "UPDATE commits SET events = replace(events, '09 1', '09 7')")
    (problem,) = cli.json("verify", exits=1)["problems"]
    assert (problem["thread"], problem["position"]) == ("done", 10)
    assert "sound: 2 threads" in cli("verify", "--db", "copy.db").stdout


def test_a_terminal_gets_a_progress_bar(cli):
    assert "Verifying" in cli.on_terminal("verify")


def test_delete_and_prune_ask_first(cli):
    assert "--yes" in cli("delete", "done", exits=2).stderr
    assert "--yes" in cli("prune", "--older-than", "0s", exits=2).stderr
    assert typed(cli, "delete", "done", lines=[("[y/N]", "n")])[0] == 1
    assert cli.json("prune", "--older-than", "0s", "--dry-run")["threads"] == ["done"]
    assert names(cli) == ["asks", "done"]
    assert "Deleted 1 thread." in cli("prune", "--older-than", "0s", "--yes").stdout
    assert typed(cli, "delete", "asks", lines=[("[y/N]", "y")]) == (0, "Deleted 'asks'.\n")
    assert names(cli) == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_redact_leaves_no_trace_in_any_file(cli, db, encoding):
    cli("search", SECRET)
    done = cli("redact", "--yes", stdin=f"{SECRET}\r\n".encode(encoding))
    assert (done.stdout, done.stderr) == ("Redacted 2 events in 1 thread.\n", "")
    assert list(cli.folder.glob("eventgraph.db*")) == [db]
    assert SECRET.encode() not in db.read_bytes()
    cli("verify")


def test_redact_reports_no_success_on_a_text_that_it_did_not_find(cli):
    lookalike = SECRET.replace("-", "\N{EN DASH}")
    missed = cli("redact", "--yes", stdin=lookalike.encode(), exits=1)
    assert (missed.stdout, "No event holds that text" in missed.stderr) == ("", True)


def test_redact_guesses_no_code_page(cli):
    refused = cli("redact", "--yes", stdin=f"{SECRET}é".encode("cp1252"), exits=2)
    assert "Save it as UTF-8" in refused.stderr


def test_redact_fails_while_a_reader_keeps_the_old_bytes(cli, db):
    with closing(apsw.Connection(str(db))) as reader:
        reader.execute("BEGIN; SELECT count(*) FROM commits").fetchall()
        assert "redact again" in cli("redact", "--yes", stdin=SECRET.encode(), exits=1).stderr


def test_redact_at_a_prompt(cli):
    lines = [("Secret:", SECRET), ("[y/N]", "y")]
    assert typed(cli, "redact", lines=lines) == (0, "Redacted 2 events in 1 thread.\n")


@pytest.mark.parametrize(
    ("args", "stdin"),
    [
        ([SECRET], ""),
        ([f"--{SECRET}"], ""),
        ([], SECRET),
        (["--yes"], f"{SECRET}\nmore"),
        (["--yes"], ""),
    ],
)
def test_a_refused_redaction_does_not_show_the_secret(cli, db, args, stdin):
    done = cli("redact", *args, stdin=stdin.encode(), exits=2)
    assert SECRET not in done.stdout + done.stderr
    assert SECRET.encode() in db.read_bytes()
