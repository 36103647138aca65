"""What is stored as a change, a reference or a part comes back whole."""

from contextlib import suppress

import msgspec

from eventgraph import Channel, Engine, Replace, append
from eventgraph.core.codec.shapes import ANY
from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import to_json
from eventgraph.core.deltas import apply_deltas, make_delta, text_delta
from eventgraph.core.large import Cutter, readable, restore
from eventgraph.log.access import read_thread
from eventgraph.log.views import LATEST
from tests.fuzz import drawing
from tests.fuzz.drawing import harm_bytes, several
from tests.fuzz.seeds import for_seeds
from tests.log.test_large_values import loop
from tests.stores import snapshot_with_every_commit


def edited(rng, text):
    for _ in range(rng.randrange(5)):
        at, moved = rng.randint(0, len(text)), text[rng.randint(0, len(text)) :][:99]
        text = text[:at] + rng.choice([moved, drawing.text(rng)]) + text[at + rng.randrange(9) :]
    return text


@for_seeds(100)
def test_a_delta_of_text_cuts_no_character(rng):
    old = drawing.text(rng, rng.choice([drawing.MARKS, "éèũ", "語誤😀😁"]), 900)
    new = edited(rng, old)
    if (parts := text_delta(data := old.encode(), new.encode())) is not None:
        assert "".join(p if type(p) is str else data[slice(*p)].decode() for p in parts) == new


@for_seeds(100)
def test_a_chain_of_deltas_gives_its_last_version_and_a_damaged_one_is_bytes_or_refused(rng):
    first = last = rng.randbytes(rng.choice([900, 20_000]))
    deltas = []
    for _ in range(rng.randint(1, 8)):
        if delta := make_delta(last, new := harm_bytes(rng, last)):
            deltas, last = [*deltas, delta], new
    assert apply_deltas(first, deltas) == last
    with suppress(msgspec.DecodeError):
        assert type(apply_deltas(first, [harm_bytes(rng, each) for each in deltas])) is bytes


def large(rng, depth=2):
    """A value with parts on both sides of the size from which one is cut out."""
    size = rng.choice([1, 2000, 4095, 4096, 5000])
    if not depth or rng.random() < 0.3:
        lookalikes = "<5 kB of text>", {"large": [{"at": ["value"]}]}
        leaves = "é" * size, "\ud800" * size, bytes(size), 16**size, [0] * (size // 2)
        return rng.choice([*leaves, *lookalikes, drawing.value(rng)])
    items = several(rng, lambda: large(rng, depth - 1))
    keys = rng.sample(["value", "large", "$", "v", 1, "k" * size, ("k" * size,)], len(items))
    return rng.choice([items, tuple(items), dict(zip(keys, items, strict=True))])


@for_seeds(100)
def test_large_values_go_back_in_their_places_and_an_outline_can_be_read(rng):
    cutter, wire = Cutter(), ANY.encode(large(rng))
    stored = cutter.document({"value": cutter.cut(wire)})
    contents = {value.digest.hex(): value.content for _, value in cutter.values}
    restore(whole := msgspec.json.decode(stored), lambda reference: contents[reference.digest])
    assert to_json(whole) == to_json({"value": wire})
    read = set(several(rng, lambda: rng.choice([*contents, ""])))
    outline = msgspec.json.decode(stored)
    restore(
        outline, lambda reference: contents[reference.digest] * (reference.digest in read) or None
    )
    plain(readable(outline["value"]))


@for_seeds(5)
def test_a_snapshot_in_parts_is_what_the_events_fold_to(rng):
    def write(_old, _number):
        items = several(rng, lambda: rng.choice([large(rng, 1), "a" * 3000]))
        return Replace(items) if rng.random() < 0.15 else items

    reducer = rng.choice([append, lambda old, new: ((old or []) + new)[-5:]])
    with Engine(loop(8, write, Channel(reducer=reducer)), ":memory:") as engine:
        with snapshot_with_every_commit():
            engine.run(thread="t")
        reader = read_thread(engine.log, "t")
        folded = {thread.position: stored_list(thread) for thread, *_ in reader.fold_commits()}
        assert {at: stored_list(reader.snapshot(at, LATEST)) for at in folded} == folded


def stored_list(thread):
    return to_json(thread.top.channels.cells["x"].value)
