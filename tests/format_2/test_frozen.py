"""The stored logs hold all that the code can write, so no change to the format goes unnoticed."""

import gzip
import json
import re
from contextlib import ExitStack

import msgspec
import pytest
from msgspec import inspect

from eventgraph import Log
from eventgraph.core.events import AnyEvent
from eventgraph.core.topology import Topology
from eventgraph.models import Reply, Request, model_calls
from tests.format_1 import reading as format_1
from tests.format_2.reading import FOLDER
from tests.simulation.contents import documented_namespaces
from tests.stores import sql

ONLY_IN_CACHES = {"Spending.calls"}
"""An event lists calls one by one. Summaries and snapshots add them up."""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The logs of both formats."""
    folder = tmp_path_factory.mktemp("formats")
    return [format_1.lay_out(folder / each.name, each) for each in (format_1.FOLDER, FOLDER)]


def stored_events(*locations):
    commits = (row[0] for each in locations for row in sql(each, "SELECT events FROM commits"))
    return [event for commit in commits for event in json.loads(commit)]


def declared_fields(kind, seen):
    """Those of the structs in a type, at any depth."""
    if isinstance(kind, inspect.StructType):
        if kind.cls not in seen:
            seen.add(kind.cls)
            for field in kind.fields:
                yield f"{kind.cls.__name__}.{field.name}"
                yield from declared_fields(field.type, seen)
    elif isinstance(kind, inspect.Type | tuple):
        for part in kind if isinstance(kind, tuple) else msgspec.structs.astuple(kind):
            yield from declared_fields(part, seen)


def used_fields(value):
    """Those of the structs in a value that differ from their defaults."""
    if isinstance(value, msgspec.Struct):
        for field in msgspec.structs.fields(value):
            makes = field.default_factory
            if (held := getattr(value, field.name)) != (
                makes() if callable(makes) else field.default
            ):
                yield f"{type(value).__name__}.{field.name}"
                yield from used_fields(held)
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from used_fields(item)


def unused_fields(kind, values):
    return set(declared_fields(inspect.type_info(kind), set())) - set(used_fields(values))


def test_they_have_every_type_and_field_of_event(files, location):
    stored = stored_events(files[0], format_1.lay_out(location, FOLDER))
    assert {each["type"] for each in stored} == {c.__struct_config__.tag for c in AnyEvent.__args__}
    assert unused_fields(AnyEvent, msgspec.convert(stored, list[AnyEvent])) == ONLY_IN_CACHES


def test_each_event_is_written_today_as_it_was_then(files):
    for stored in stored_events(files[1]):
        stored.pop("large", None)
        assert json.loads(msgspec.json.encode(msgspec.convert(stored, AnyEvent))) == stored


def test_they_have_every_field_of_a_topology_and_of_a_model_call(files):
    with ExitStack() as stack:
        logs = [stack.enter_context(Log(file, readonly=True)) for file in files]
        threads = [(log, info.thread) for log in logs for info in log.threads()]
        assert unused_fields(Topology, [log.topology(name) for log, name in threads]) == set()
        calls = [call for log, name in threads for call in model_calls(log, name)]
    assert unused_fields(tuple[Request, Reply], [(c.request, c.reply) for c in calls]) == set()


def test_they_have_every_namespace_and_each_way_of_storing_a_value_once(files):
    events = stored_events(*files)
    namespaces = {event["namespace"] for event in events if event["type"] == "extension"}
    assert namespaces - {"shop.note", "depot.note"} == documented_namespaces()
    kinds = {each["kind"] for event in events for each in event.get("large", ())}
    assert kinds == {"text", "bytes", "json"}
    assert sql(files[1], "SELECT 1 FROM large_values WHERE base IS NOT NULL")
    assert sql(files[1], """SELECT 1 FROM snapshots WHERE state LIKE '%"links":{"done"%'""")
    assert '{"kind":"change"' in (FOLDER / "shelf.jsonl").read_text(encoding="utf-8")


def test_a_new_log_has_the_stored_ones_tables(location, tmp_path):
    def columns(log):
        if "://" not in log:
            listed = "t.name, c.name, c.type FROM sqlite_schema t, pragma_table_info(t.name) c"
            return sql(log, f"SELECT {listed} ORDER BY 1, 2")
        listed = (
            "table_name::text, column_name::text, data_type::text FROM information_schema.columns"
        )
        return sql(log, f"SELECT {listed} WHERE table_schema = 'eventgraph' ORDER BY 1, 2")

    stored = columns(format_1.lay_out(location, FOLDER))
    if "://" in location:
        sql(location, "DROP SCHEMA eventgraph CASCADE")
    else:
        location = str(tmp_path / "new.db")
    Log(location).close()
    assert columns(location) == stored


@pytest.mark.parametrize("file", sorted(FOLDER.iterdir()), ids=lambda file: file.name)
def test_no_file_names_a_machines_folder_or_user(file):
    data = file.read_bytes()
    if file.suffix == ".gz":
        data = re.sub(
            rb"\\x([0-9a-f]+)", lambda m: bytes.fromhex(m[1].decode()), gzip.decompress(data)
        )
    assert re.findall(rb"/(?:tmp|home|root|usr|opt|work|var|dev|Users)/[\w/.-]*|tester", data) == []
