import hashlib
import os
import tracemalloc
from pathlib import Path

import pytest

from eventgraph import Engine, InvalidResume, NodeFailed
from eventgraph.examples.audit import File, Skipped, graph, list_files, measure


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder" / "sub").mkdir(parents=True)
    return tmp_path / "folder"


@pytest.fixture
def engine(db):
    with Engine(graph, db, durability="normal") as engine:
        yield engine


def audit(engine, folder="folder", **more):
    return engine.run({"folder": folder, **more}, thread="t").values


def test_files_are_measured_and_duplicates_found(engine, folder):
    contents = {"a": b"x\r\ny", "bin": b"\0\n", "empty": b"", "sub/b": b"x\r\ny", "sub/empty": b""}
    for name, data in contents.items():
        (folder / name).write_bytes(data)
    values = audit(engine)
    assert values["files"][0] == File("a", 4, hashlib.sha256(b"x\r\ny").hexdigest(), 2)
    assert [file.lines for file in values["files"]] == [2, None, 0, 2, 0]
    assert values["duplicates"] == [["a", "sub/b"]]


@pytest.mark.parametrize("approved", [True, False])
def test_the_report_is_written_only_when_told_to(engine, folder, monkeypatch, approved):
    report = folder.parent / "out.txt"
    audit(engine, report="out.txt")
    with pytest.raises(InvalidResume):
        engine.resume("t", "no")
    assert not report.exists()
    monkeypatch.chdir(folder)
    assert engine.resume("t", approved).values["written"] is approved
    assert report.exists() is approved


def test_a_further_turn_starts_afresh(engine, folder):
    (folder / "a").write_text("a")
    audit(engine)
    engine.resume("t", False)
    assert len(audit(engine)["files"]) == 1


def test_a_missing_folder_fails_until_it_is_there(engine, folder):
    with pytest.raises(NodeFailed, match="No such file"):
        audit(engine, "later")
    Path("later").mkdir()
    assert engine.recover("t").interrupt_value["files"] == 0


def test_links_and_fifos_are_skipped(engine, folder):
    (folder / "loop").symlink_to("loop")
    (folder / "sub" / "up").symlink_to(folder)
    os.mkfifo(folder / "pipe")
    assert [skipped.name for skipped in audit(engine)["skipped"]] == ["loop", "pipe", "sub/up"]


def test_the_log_in_the_audited_folder_is_not_opened(engine, folder):
    values = audit(engine, ".")
    assert values["files"] == []
    assert Skipped("runs.db", "Database in use") in values["skipped"]


def test_odd_names_are_exact_in_the_state_and_text_in_the_report(engine, folder):
    name = "-a\n\x1b[2J\u202e<b>é"
    (folder / name).touch()
    assert audit(engine)["files"][0].name == name
    engine.resume("t", True)
    assert Path("audit-report.txt").read_text("utf-8").endswith("  -a\\n\\x1b[2J\\u202e<b>é\n")


def test_a_name_that_is_not_utf8_is_kept(engine, folder):
    try:
        (folder / "caf\udce9").touch()
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    assert audit(engine)["files"][0].name == "caf\udce9"
    assert engine.resume("t", True).values["written"]


def test_a_vanished_file_is_skipped(folder):
    assert measure(str(folder), "gone") == Skipped("gone", "No such file or directory")


def test_what_may_not_be_read_is_skipped(folder):
    folder.parent.chmod(0o755)
    (folder / "secret").touch(0)
    (folder / "sub").chmod(0)
    user = os.geteuid()
    os.seteuid(user or 65534)  # Root may read anything.
    try:
        found = list_files(Path("folder")), measure("folder", "secret")
    finally:
        os.seteuid(user)
        (folder / "sub").chmod(0o700)
    denied = "Permission denied"
    assert found == ((["secret"], [Skipped("sub/", denied)]), Skipped("secret", denied))


def test_a_large_file_is_not_held_in_memory(folder):
    with (folder / "large").open("wb") as file:
        file.truncate(64 * 2**20)
    tracemalloc.start()
    try:
        assert measure(str(folder), "large").size == 64 * 2**20
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
    finally:
        tracemalloc.stop()
