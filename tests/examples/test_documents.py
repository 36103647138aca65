import shutil
from unicodedata import normalize

import pytest

from eventgraph import Engine, NodeFailed, NodeRetry
from eventgraph.debug import replay
from eventgraph.examples.documents import WordCounter, build
from eventgraph.models import ScriptedProvider


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "papers"
    (folder / "folder.md").mkdir(parents=True)
    (folder / "a.md").write_text("Kettles and teapots.")
    (folder / "b.txt").write_bytes(b"Teapots \xff")
    (folder / "c.png").write_text("pictures")
    return folder


def test_each_document_is_retried_and_indexed_and_replays_without_the_folder(folder, open_engine):
    graph = build(WordCounter())
    engine = open_engine(graph)
    events = list(engine.stream({"folder": str(folder)}, thread="t"))
    assert sorted(event.send for event in events if isinstance(event, NodeRetry)) == [0, 1]
    assert events[-1].result.values["index"] == {"kettles": ["a.md"], "teapots": ["a.md", "b.txt"]}
    shutil.rmtree(folder)
    assert replay(graph, engine.log, "t").ok


def test_an_unreadable_reply_is_asked_for_again(folder, db):
    model = ScriptedProvider(["Certainly!", "[1]", '["Tea", "tea"]', '["tea"]'])
    with Engine(build(model), db) as engine:
        assert engine.run({"folder": str(folder)}).values["index"] == {"tea": ["a.md", "b.txt"]}


def test_recovery_asks_only_about_the_document_that_failed(folder, db):
    model = ScriptedProvider(['["first"]', RuntimeError("no funds"), '["second"]'])
    with Engine(build(model), db, max_concurrency=1) as engine:
        with pytest.raises(NodeFailed, match="no funds"):
            engine.run({"folder": str(folder)}, thread="t")
        assert engine.recover("t").values["index"] == {"first": ["a.md"], "second": ["b.txt"]}


def test_a_further_turn_on_an_empty_folder_empties_the_index(folder, db):
    with Engine(build(ScriptedProvider(['["tea"]'] * 2)), db) as engine:
        assert engine.run({"folder": str(folder)}, thread="t").values["index"]
        assert engine.run({"folder": str(folder / "folder.md")}, thread="t").values["index"] == {}


@pytest.mark.parametrize(("input", "cause"), [({}, "needs the input"), ({"folder": "no"}, "/no'")])
def test_a_missing_folder_is_named(input, cause, db):
    with Engine(build(WordCounter()), db) as engine, pytest.raises(NodeFailed, match=cause):
        engine.run(input)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8-sig", "utf-16"])
def test_a_document_is_read_in_its_encoding_and_a_binary_file_is_left_out(encoding, tmp_path, db):
    text = "Grüße aus Köln, die Straße ist schön.\nDas Frühstück kostet 3 €.\n"
    (tmp_path / "a.txt").write_text(text, encoding=encoding, newline="\r\n")
    (tmp_path / "b.txt").write_bytes(bytes(range(256)))
    model = ScriptedProvider(['["Köln"]'])
    with Engine(build(model), db) as engine:
        assert engine.run({"folder": str(tmp_path)}).values["index"] == {"köln": ["a.txt"]}
    assert [request.messages[-1].content for request in model.requests] == [text]


@pytest.mark.parametrize("repeats", [1, 9001])
def test_a_word_is_one_keyword_however_its_file_was_saved(tmp_path, repeats):
    text = "Über Zürich. " * repeats
    files = {f"{name}.txt": text.encode(name) for name in ("utf-8", "utf-16", "cp1252")}
    files |= {"CAPITALS.TXT": text.upper().encode(), "mac.md": normalize("NFD", text).encode()}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    with Engine(build(WordCounter()), ":memory:") as engine:
        assert engine.run({"folder": str(tmp_path)}).values["index"]["zürich"] == sorted(files)


def test_utf_8_with_odd_words_is_taken_for_no_other_encoding(tmp_path):
    (tmp_path / "a.txt").write_bytes("The Zürich delivery. Suë Fîmö-Moçränä".encode())
    with Engine(build(WordCounter()), ":memory:") as engine:
        index = engine.run({"folder": str(tmp_path)}).values["index"]
    assert list(index) == ["delivery", "moçränä", "zürich"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp932"])
@pytest.mark.parametrize("lead", ["", "a", "ab"])
def test_an_opening_that_ends_inside_a_character_is_read_right(tmp_path, encoding, lead):
    (tmp_path / "a.txt").write_bytes((lead + "。普通のテキストです" * 9000).encode(encoding))
    with Engine(build(WordCounter()), ":memory:") as engine:
        assert "普通のテキストです" in engine.run({"folder": str(tmp_path)}).values["index"]
