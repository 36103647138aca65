"""A thread goes out as JSON Lines, and comes back the same."""

import bz2
import gzip
import json
import lzma
import os

import pytest

import eventgraph as eg
from eventgraph import Engine, Log
from eventgraph.debug.exports import export_lines, export_thread, import_thread, open_export
from eventgraph.debug.tables import export_sqlite
from eventgraph.debug.upkeep import backup, verify
from tests.capped import run_capped
from tests.debug.upkeep_support import asking, counter, everything, run
from tests.engines import chain
from tests.stores import store_of

VALUE = ["Straße \u2028 \r\n 😀", b"\0\xff", (1, {2}), 2**80, "\ud800", {"$": 1}]


@pytest.fixture
def log(db):
    with Log(db, durability="normal") as opened:
        run(asking(), opened, "t", {"x": VALUE})
        yield opened


@pytest.fixture
def file(log, tmp_path):
    export_thread(log, "t", tmp_path / "t.jsonl")
    return tmp_path / "t.jsonl"


def test_an_import_has_the_same_events_times_and_state_and_goes_on(log, file):
    with open_export(file) as copy:
        assert everything(copy) == everything(log)
        assert copy.threads() == log.threads()
        assert verify(copy).ok
        assert b"".join(export_lines(copy, "t")) == file.read_bytes()
        with Engine(asking(), copy) as engine:
            assert engine.resume("t", "yes").values == {"x": VALUE, "log": ["yes"]}


def test_an_export_has_one_event_a_line_and_a_longer_thread_only_adds_lines(log, file):
    with Engine(asking(), log) as engine:
        engine.resume("t", "yes")
    old, new = file.read_bytes().splitlines(keepends=True), list(export_lines(log, "t"))
    assert new[: len(old) - 1] == old[:-1]
    assert sum(json.loads(line)["kind"] == "event" for line in new) == len(log.events("t"))


def test_a_fork_at_any_position_brings_its_history_and_no_more(log, tmp_path):
    run(counter(3), log, "root")
    log.fork("root", at=2, to="middle")
    for position in range(3, len(log.events("middle")) + 1):
        name = log.fork("middle", at=f"middle@{position}").thread
        export_thread(log, name, tmp_path / "fork.jsonl", overwrite=True)
        assert "note 2" not in (tmp_path / "fork.jsonl").read_text()
        with open_export(tmp_path / "fork.jsonl") as copy:
            assert everything(copy) == {name: (log.events(name), log.state(name))}
            assert verify(copy).ok
            copy.delete(name)
            assert store_of(copy).heads() == []


def test_a_name_that_is_taken_is_refused_unless_another_is_given(log, file):
    with pytest.raises(eg.ThreadExists, match="--to"):
        import_thread(log, file)
    assert import_thread(log, file, to="again").status == "interrupted"
    assert log.events("again") == log.events("t")
    assert verify(log).ok


def test_a_running_thread_is_imported_as_crashed_even_beside_its_runner(log, tmp_path):
    def export(state):
        export_thread(log, "live", tmp_path / "live.jsonl")
        return {"x": import_thread(log, tmp_path / "live.jsonl", to="copy").status.value}

    assert run(chain(a=export), log, "live").values["x"] == "crashed"
    with open_export(tmp_path / "live.jsonl") as elsewhere:
        assert elsewhere.state("live").status == "crashed"
    with Engine(chain(a=lambda state: None), log) as engine:
        assert engine.recover("copy").status == "completed"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\r\n", "\r", " \n\n"])
def test_files_as_editors_save_them(log, file, encoding, newline):
    file.write_bytes(file.read_bytes().decode().replace("\n", newline).encode(encoding))
    with open_export(file) as copy:
        assert everything(copy) == everything(log)


def test_a_file_with_any_line_missing_or_cut_stores_nothing(file, tmp_path):
    lines = file.read_bytes().splitlines(keepends=True)
    with Log(tmp_path / "other.db", durability="normal") as target:
        for index, line in enumerate(lines):
            for rest in (lines[index + 1 :], [line[:-3]]):
                file.write_bytes(b"".join([*lines[:index], *rest]))
                with pytest.raises(eg.InvalidValue, match=r"t\.jsonl"):
                    import_thread(target, file)
        assert store_of(target).heads() == store_of(target).digests() == []


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        (b'"version":2', b'"version":99', "format 99"),
        (b'"type":"started"', b'"type":"beamed"', "type 'beamed' is unknown. If a newer release"),
        ("ß".encode(), b"\xdf", "line 6: it is not UTF-8"),
        (b'"asked","node":"ask"', b'"asked","node":"other"', "does not follow"),
        (b'"v":"AP8="', b'"v":7', "line 6: a stored value is malformed"),
        (b'"v":"AP8="', b'"v":"!!"', "line 6: a stored value is malformed"),
        pytest.param(
            b'"value":', b'"value":' + b"[" * 200 + b"]" * 200 + b',"was":', "128 deep", id="deep"
        ),
        (b'"started",', b'"progress","values":[],"scope":4,', "no subgraph was entered"),
        (b'"name":"t"', b'"name":""', "line 2: a thread's id is non-empty"),
        (b'{"kind":"end"', b'{"kind":"end","events":7}\n{"kind":"end"', "one file at a time"),
    ],
)
def test_a_bad_file_is_refused_with_the_reason(file, old, new, why):
    file.write_bytes(file.read_bytes().replace(old, new))
    with pytest.raises(eg.InvalidValue, match=why):
        open_export(file)


def test_a_malformed_value_in_an_extension_is_refused(log, tmp_path):
    run(chain(a=lambda state, ctx: ctx.record("audit", {"raw": b"hello"})), log, "noted")
    exported = b"".join(export_lines(log, "noted"))
    assert b"aGVsbG8=" in exported
    (file := tmp_path / "noted.jsonl").write_bytes(exported.replace(b"aGVsbG8=", b"!!"))
    with pytest.raises(eg.InvalidValue, match="a stored value is malformed"):
        open_export(file)


def test_a_line_has_a_limit(log, file):
    longest = max(map(len, file.read_text(encoding="utf-8").split("\n")))
    with pytest.raises(eg.LimitExceeded, match=r"at line \d.*--max-line-chars") as caught:
        import_thread(log, file, to="again", max_line_chars=longest - 1)
    assert caught.value.limit == longest - 1
    assert import_thread(log, file, to="again", max_line_chars=longest).thread == "again"
    with pytest.raises(eg.InvalidArgument, match="max_line_chars"):
        open_export(file, max_line_chars=0)


def test_a_line_without_end_is_refused_under_a_cap_on_memory_and_time(file, tmp_path):
    code = """
import sys
from eventgraph import LimitExceeded, Log
from eventgraph.debug import import_thread
with Log(":memory:") as log:
    try:
        import_thread(log, sys.argv[1])
    except LimitExceeded as error:
        print(error.limit, log.threads())
    print(import_thread(log, sys.argv[2]).status)
"""
    with (endless := tmp_path / "endless.jsonl").open("wb") as sparse:
        sparse.writelines(file.read_bytes().splitlines(keepends=True)[:-1])
        sparse.truncate(2**32)
    printed = run_capped(code, endless, file, memory_mib=512, cpu_s=20)
    endless.unlink()
    assert printed == ["268435456 []", "interrupted"]


def test_a_line_of_several_megabytes_comes_back(log, tmp_path):
    run(asking(), log, "long", {"x": "é" * 3_000_000})
    export_thread(log, "long", tmp_path / "long.jsonl")
    with open_export(tmp_path / "long.jsonl") as copy:
        assert copy.state("long") == log.state("long")


@pytest.mark.parametrize("packer", [gzip, bz2, lzma])
def test_a_compressed_file_is_named_as_such_and_not_unpacked(file, packer):
    file.write_bytes(packer.compress(file.read_bytes()))
    with pytest.raises(eg.InvalidValue, match="is compressed, unpack it"):
        open_export(file)


def test_so_is_one_whose_first_bytes_happen_to_be_a_line_of_text(file):
    file.write_bytes(b"BZh91AY&SY\n\xc3\x00\xff")
    with pytest.raises(eg.InvalidValue, match="is compressed, unpack it"):
        open_export(file)


def test_the_log_itself_is_not_opened_as_an_export(log, db):
    with pytest.raises(eg.InvalidArgument, match="is the log"):
        import_thread(log, db)
    with pytest.raises(eg.InvalidArgument, match="in use"):
        open_export(db)


WRITERS = pytest.mark.parametrize(
    "write", [lambda log, *a, **k: export_thread(log, "t", *a, **k), export_sqlite, backup]
)


@WRITERS
def test_nothing_is_written_over_the_log_or_its_side_files(log, db, write):
    db.with_name("soft").symlink_to(db)
    db.with_name("hard").hardlink_to(db)
    sides = [f"{db}-{side}" for side in ("wal", "shm", "journal", "search", f"owner-{'0' * 16}")]
    for path in [db, db.with_name("soft"), db.with_name("hard"), *sides]:
        with pytest.raises(eg.InvalidArgument, match="is the log"):
            write(log, path, overwrite=True)


@WRITERS
def test_a_new_file_is_private_and_replaces_another_only_when_told(log, tmp_path, write):
    (folder := tmp_path / "out").mkdir()
    (path := folder / "file").write_text("mine")
    with pytest.raises(eg.InvalidArgument, match="--overwrite"):
        write(log, path)
    with pytest.raises(eg.InvalidArgument, match="folder"):
        write(log, folder, overwrite=True)
    with pytest.raises(eg.StorageError, match="cannot be written"):
        write(log, folder / "missing" / "file")
    assert path.read_text() == "mine"
    write(log, path, overwrite=True)
    assert list(folder.iterdir()) == [path]
    assert os.name == "nt" or path.stat().st_mode & 0o777 == 0o600


def test_a_failed_export_leaves_no_file(log, tmp_path):
    (folder := tmp_path / "out").mkdir()
    with pytest.raises(eg.UnknownThread):
        export_thread(log, "other", folder / "file")
    assert list(folder.iterdir()) == []
