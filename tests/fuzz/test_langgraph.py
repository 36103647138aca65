"""LangGraph's values come back as its own serializer gives them, also from a damaged file."""

import sqlite3
from contextlib import closing
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Send

from eventgraph import Log, debug
from eventgraph.core.codec.wire import to_json
from eventgraph.integrations.langgraph import import_checkpoints
from eventgraph.integrations.langgraph.sharing import SharedLists, change, changed
from eventgraph.integrations.langgraph.values import Encoder, GuardedSerializer, decode, encode
from tests.fuzz import drawing
from tests.fuzz.drawing import json_data, several
from tests.fuzz.seeds import for_seeds
from tests.integrations.langgraph_apps import approving_chat, on

SERDE = GuardedSerializer()


def value(rng, depth=2):
    text, data = drawing.text(rng), {rng.choice(["lc", "$", "role", "a"]): json_data(rng)}
    content = rng.choice([text, [text, {"type": "text", "text": text}, data]])
    match rng.randrange(8 if depth else 5):
        case 0:
            return HumanMessage(content, id=rng.choice([None, text]), additional_kwargs=data)
        case 1:
            return AIMessage(content, tool_calls=[{"name": text, "args": data, "id": "c"}])
        case 2:
            status = rng.choice(["success", "error"])
            return ToolMessage(content, tool_call_id=text, status=status, artifact=data)
        case 3:
            return data
        case 4:
            return drawing.value(rng, 1)
        case 5:
            return Send("node", value(rng, depth - 1))
        case 6:
            return several(rng, lambda: value(rng, depth - 1), 5)
    return {rng.choice(["a", "lc", "$", 1]): value(rng, depth - 1)}


@for_seeds(200)
def test_a_value_comes_back_as_from_langgraphs_serializer(rng):
    given = value(rng)
    try:
        expected = SERDE.loads_typed(SERDE.dumps_typed(given))
    except (TypeError, ValueError):
        return
    for wire in encode(SERDE, given), Encoder().encode(SERDE, given):
        found = decode(SERDE, wire)
        assert found == expected or sorted(repr(found)) == sorted(repr(expected))  # With a NaN.


@for_seeds(50)
def test_shared_lists_and_changes_give_each_version_back(rng):
    writer, state, versions = SharedLists(), {}, []
    for _ in range(10):
        key = rng.choice("abc")
        items = list(state.get(rng.choice("abc"), ()))
        at = rng.choice([0, len(items), rng.randint(0, len(items))])
        new = several(rng, lambda: rng.choice([1, 1.0, True, "a", {"k": [1] * 4}, [1.0] * 4]), 5)
        items[at : at + rng.randrange(3)] = new
        old, state = state, {k: v for k, v in state.items() if rng.random() < 0.9} | {key: items}
        assert to_json(changed(old, change(old, state))) == to_json(state)
        versions.append((to_json(state), writer.share(state)))
    reader = SharedLists()
    reader.definitions = writer.definitions
    for expected, shared in rng.sample(versions, len(versions)):
        assert to_json(reader.expand(shared)) == expected


@cache
def saved_file():
    with SqliteSaver.from_conn_string(":memory:") as saver:
        approving_chat().compile(saver).invoke({"messages": "Hi"}, on("t"))
        return "\n".join(saver.conn.iterdump())


@for_seeds(10)
def test_a_damaged_checkpoint_is_refused_or_gives_a_sound_thread(rng):
    table, column = rng.choice(
        [("checkpoints", "checkpoint")] * 3
        + [("checkpoints", name) for name in ("metadata", "type", "parent_checkpoint_id")]
        + [("writes", name) for name in ("value", "value", "type", "channel")]
    )
    with TemporaryDirectory() as folder, Log(":memory:") as log:
        with closing(sqlite3.connect(path := Path(folder, "old.db"), isolation_level=None)) as file:
            file.executescript(f"PRAGMA synchronous = OFF; {saved_file()}")
            row, old = rng.choice(file.execute(f"SELECT rowid, {column} FROM {table}").fetchall())
            new = drawing.harm_bytes(rng, old) if type(old) is bytes else drawing.text(rng)
            file.execute(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", (new, row))
        if import_checkpoints(log, path).refused:
            assert log.threads() == []
        else:
            assert debug.verify(log).ok
            log.state("t")
            log.history("t")
