"""The kinds of thing that a log can hold, and what a crash has left in one."""

import re
from pathlib import Path

import msgspec

from eventgraph.core.events import AnyEvent
from eventgraph.log.views import LATEST
from tests.stores import store_of

_PAGE = Path(__file__).parents[2] / "docs" / "log-format.md"
_RECEIPT = re.compile(r"\b(?:task|once|safe)-[0-9a-f]{12}")
_LARGE, _DELTA = "(large value)", "(delta)"


class _Reference(msgspec.Struct):
    digest: str


class _Event(msgspec.Struct):
    type: str
    namespace: str | list[str] = ""
    value: msgspec.Raw = msgspec.Raw(b"null")
    result: msgspec.Raw = msgspec.Raw(b"null")
    large: list[_Reference] = []


_EVENTS = msgspec.json.Decoder(list[_Event])


def documented_namespaces():
    """Those of the extension events that eventgraph itself writes."""
    table = _PAGE.read_text(encoding="utf-8").partition("| Namespace |")[2].partition("\n\n")[0]
    cells = (row.split("|")[1] for row in table.splitlines())
    return {name for cell in cells for name in re.findall(r"`([\w.]+)`", cell)}


def all_kinds():
    types = {cls.__struct_config__.tag for cls in AnyEvent.__args__}
    return types | documented_namespaces() | {_LARGE, _DELTA}


def events_in(log):
    """Of its threads and its ledgers, as they are stored, with only the fields of `_Event`."""
    store, events = store_of(log), []
    for head in store.heads():
        position = head.base
        while position < head.last:
            commits = store.read(head.id, position + 1, LATEST, 1000)
            position = commits[-1].last
            events += (each for commit in commits for each in _EVENTS.decode(commit.events))
    return events


def receipts_in(events):
    """Of the results that they have saved."""
    results = [event for event in events if event.type in ("write", "effect_completed")]
    return set(_RECEIPT.findall(msgspec.json.encode(results).decode()))


def tally(log, events):
    """Keys for a run's figures, one for each kind among the log's events."""
    kinds = {event.type for event in events}
    kinds.update(event.namespace for event in events if event.type == "extension")
    digests = {bytes.fromhex(each.digest) for event in events for each in event.large}
    if digests:
        kinds.add(_LARGE)
    if any(len(store_of(log).value_chain(each, 2)) > 1 for each in digests):
        kinds.add(_DELTA)
    return [("held", kind) for kind in kinds]
