"""Thread ids and paths are taken as they are, and files come from wherever a shell has them."""

import sys

import pytest

from eventgraph import Engine, Log
from eventgraph.debug import export_thread, open_export, search
from tests.cli.shell import next_command
from tests.debug.upkeep_support import asking

IDS = ["a b", " a", "it's", '"a"', "a/b", "../..", "c:\\a", "a@1", "7", "-a", "%", "_", "a\nb"]
IDS += ["A", "a", "é", "e\u0301", "語", "مرحبا", "😀", "'; DROP TABLE threads; --", "x" * 5000]
FOLDER = "~a b'c\" 語?x=1#%41"
NOT_UTF8 = "\udce9" if sys.platform == "linux" else ""


def test_every_id_is_a_thread_of_its_own(db, tmp_path):
    with Engine(asking(), db, durability="normal") as engine:
        asked = {id: engine.run({"x": f"<{n}>"}, thread=id) for n, id in enumerate(IDS)}
        for id, result in asked.items():
            engine.resume(id, answers={result.interrupt_id: id})
    with Log(db) as log:
        assert sorted(info.thread for info in log.threads()) == sorted(IDS)
        for n, id in enumerate(IDS):
            assert log.state(id, at=asked[id].checkpoint_id).values == {"x": f"<{n}>", "log": []}
            assert {hit.thread for hit in search(log, f"<{n}>")} == {id}
            export_thread(log, id, tmp_path / "out.jsonl", overwrite=True)
            with open_export(tmp_path / "out.jsonl") as copy:
                assert copy.state(id).values["log"] == [id]


def test_the_commands_take_awkward_ids_and_paths(cli):
    thread, folder = "a b/'c\" 語 مرحبا $x;@1", FOLDER + NOT_UTF8
    (cli.folder / folder).mkdir()
    (cli.folder / "flows.py").rename(cli.folder / folder / "my flows.py")
    (cli.folder / folder / "in put.json").write_text('{"n": 41}')
    graph, export, copy = (f"{folder}/{name}" for name in ("my flows.py:asking", "t.jsonl", "b.db"))
    db = "--db", f"{folder}/{folder}.db"

    paused = cli(
        "run", graph, "--thread", thread, "--input", f"@{folder}/in put.json", *db, exits=3
    )
    cli.paste(next_command(paused).replace("JSON", "7"))
    cli("export", thread, "--output", export, "--json", *db)
    cli("replay", graph, export, *db)
    cli("import", export, "--to", f"{thread} 2", *db)
    cli("backup", copy, "--json", *db)
    shown = cli.json("show", f"{thread} 2", "--db", copy)
    assert shown["values"] == {"n": 42, "x": None, "notes": [7]}


def test_a_file_may_be_in_the_home_folder_or_a_pipe(cli):
    (home := cli.folder / "home").mkdir()
    (home / "in.json").write_text('{"n": 1}')
    cli.env["HOME"] = str(home)
    cli("run", "flows.py:simple", "--thread", "t", "--input", "@~/in.json")
    command = "eventgraph import <(eventgraph export t) --db other.db"
    assert "longer than 50" in cli.paste(f"{command} --max-line-chars 50", exits=2).stderr
    cli.paste(command)
    assert cli.json("show", "t", "--db", "other.db")["values"]["n"] == 2


@pytest.mark.parametrize(
    ("source", "message"), [("- <&-", "is empty"), (r"""$'{"x": "\351"}'""", "not UTF-8")]
)
def test_input_that_is_no_text_is_refused(cli, source, message):
    assert message in cli.paste(f"eventgraph run flows.py:simple --input {source}", exits=2).stderr
