"""Search is literal, never stale, and the same with and without its index."""

import shutil
from pathlib import Path

import pytest

import eventgraph as eg
from eventgraph import Engine, Log
from eventgraph.debug.caseless import fold
from eventgraph.debug.searching import search
from tests.debug.upkeep_support import asking, counter, run
from tests.engines import chain
from tests.stores import sql

TEXTS = [
    'say "hello" OR NOT (this) AND *that* NEAR/2 col:umn ^100%_',
    "Straße İstanbul ΣΊΣΥΦΟΣ",
    "東京都に行く 😀",
    "nul\0after\ud800lone",
    "two\nlines\\",
]


@pytest.fixture
def log(db):
    with Log(db, durability="normal") as opened:
        yield opened


@pytest.fixture
def index(db):
    return Path(f"{db}-search")


def places(log, text, **options):
    return [(hit.thread, hit.step) for hit in search(log, text, **options)]


def test_a_hit_says_where_it_is_and_shows_its_surroundings(log, index):
    run(
        chain(a=lambda s: None, b=lambda s: {"x": {"k": f"{'ß' * 50} Needle {'y' * 50}"}}), log, "t"
    )
    (hit,) = search(log, "NEEDLE")
    assert (hit.thread, hit.step, hit.node, hit.type) == ("t", 2, "b", "write")
    assert hit.snippet == f"…{'ß' * 39} Needle {'y' * 39}…"
    assert hit.snippet[slice(*hit.span)] == "Needle"
    assert log.state("t", at=hit.checkpoint_id).step == 1
    assert index.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("length", [1, 2, 3, 7])
def test_every_part_of_a_text_is_found_alike_by_index_and_scan(log, length):
    with Log(":memory:") as scanned:
        for number, text in enumerate(TEXTS):
            for each in (log, scanned):
                run(chain(a=lambda state: None), each, str(number), {"x": text})
        for part in {text[i : i + length] for text in TEXTS for i in range(len(text))}:
            holders = [str(n) for n, text in enumerate(TEXTS) if fold(part) in fold(text)]
            for each in (log, scanned):
                assert [hit.thread for hit in search(each, part.swapcase())] == holders[::-1]


def test_what_is_searched(log):
    def node(state, ctx):
        for chunk in ("stre", "amed"):
            ctx.progress(chunk)
        ctx.effect("lookup", lambda *_: b"reply", {"order": 4711})
        raise ValueError("broken")

    with pytest.raises(eg.NodeFailed):
        run(chain(node=node), log, "t")
    found = {text: {hit.type for hit in search(log, text)} for text in ("4711", "order", "reply")}
    assert found["4711"] == found["order"] == {"effect_started"}
    assert found["reply"] == {"effect_completed"}
    assert {hit.type for hit in search(log, "ValueError: broken")} == {"failed", "released"}
    assert search(log, "stre")
    assert search(log, "claimed") == search(log, "bytes") == []


def test_the_index_follows_a_thread_that_grows_and_reads_only_what_is_new(log):
    run(asking(), log, "t", {"x": "question"})
    assert places(log, "answer") == []
    indexed, reports = len(log.events("t")), []
    with Engine(asking(), log) as engine:
        engine.resume("t", "answer")
    assert len(search(log, "answer", progress=lambda *report: reports.append(report))) == 2
    assert reports[-1] == (len(log.events("t")) - indexed,) * 2


def test_many_blocks_and_a_limit(log):
    run(counter(300), log, "t")
    assert places(log, "note", limit=None) == [("t", step) for step in range(1, 301)]
    assert places(log, "note 29", limit=2) == [("t", 30), ("t", 291)]


def test_a_deleted_or_replaced_thread_is_never_served(log):
    run(counter(1, "old"), log, "t")
    assert places(log, "old") == [("t", 1)]
    log.delete("t")
    assert places(log, "old") == []
    run(counter(1, "new"), log, "t")
    assert (places(log, "old"), places(log, "new")) == ([], [("t", 1)])


def test_another_log_under_the_same_name_is_indexed_anew(db):
    for note, steps in (("old", 1), ("new", 1), ("longer", 2)):
        run(counter(steps, note), db.with_name("next.db"), "t")
        shutil.move(db.with_name("next.db"), db)
        with Log(db, readonly=True) as log:
            assert places(log, f"{note} 0") == places(log, " 0", limit=None) == [("t", 1)]


def test_what_a_fork_inherits_is_found_once_and_outlives_its_parent(log):
    run(counter(3), log, "parent")
    log.fork("parent", at=2, to="fork")
    assert places(log, "note") == [("parent", 1), ("parent", 2), ("parent", 3)]
    assert places(log, "note", thread="fork") == [("fork", 1), ("fork", 2)]
    log.delete("parent")
    assert places(log, "note") == [("fork", 1), ("fork", 2)]


@pytest.mark.parametrize("harm", [Path.mkdir, lambda path: path.write_bytes(b"garbage" * 999)])
def test_an_index_that_is_unusable_changes_no_hit(log, index, harm):
    run(counter(2), log, "t")
    harm(index)
    for _ in range(2):
        assert places(log, "note 1") == [("t", 2)]
    assert index.is_dir() or sql(index, "SELECT count(*) FROM blocks") == [(1,)]


def test_a_damaged_event_is_not_shown_and_what_precedes_it_is(log, db):
    run(counter(3), log, "t")
    sql(db, "UPDATE commits SET events = replace(events, 'note 1', 'note 7')")
    assert places(log, "note") == [("t", 1)]


def test_bad_arguments(log):
    with pytest.raises(eg.InvalidArgument):
        search(log, "")
    with pytest.raises(eg.UnknownThread):
        search(log, "text", thread="missing")


@pytest.mark.parametrize(
    ("stored", "asked"),
    [
        ("Zürich", "ZU\u0308RICH"),
        ("Zu\u0308rich", "zürich"),
        ("o\ufb03ce", "OFFICE"),
        ("\uff21\uff22\uff23", "abc"),
        ("İstanbul", "istanbul"),
        ("ILIK", "\u0131l\u0131k"),
        ("\u1112\u1161\u11ab\u1100\u1173\u11af", "한글"),
        ("é" * 100, "E\u0301" * 100),
    ],
)
@pytest.mark.parametrize("offset", [0, 16_381, 40_000])
def test_a_word_is_found_in_any_form_anywhere_in_a_long_text(log, stored, asked, offset):
    run(chain(a=lambda state: None), log, "t", {"x": f"{'ß' * offset} {stored} {'y' * 20_000}"})
    for index in (True, False):
        (hit,) = search(log, asked, index=index)
        assert hit.snippet[slice(*hit.span)] == stored


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize(
    "text", ['"rate": 0', '{"rate": 0, "on": true', "[1, 2]", "1, 2", r"say \"hi\"\nthen", "null}"]
)
def test_text_that_is_copied_from_a_shown_value_is_found(db, text, index):
    config = {"rate": 0, "on": True, "ids": (1, 2), "note": 'say "hi"\nthen go', "end": None}
    with Engine(chain(set=lambda state: {"x": config}), db) as engine:
        engine.run(thread="t")
        (hit,) = search(engine.log, text, index=index)
        assert hit.snippet[slice(*hit.span)] == text
        assert search(engine.log, '"rate": 1', index=index) == []
