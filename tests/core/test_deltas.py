"""Bytes as a change to other bytes."""

import json
import random
import tracemalloc

import msgspec
import pytest

from eventgraph.core.deltas import apply_deltas, make_delta

NOISE = random.Random(0).randbytes(200_000)


def records(numbers, changed=()):
    return json.dumps({f"k{n}": n if n in changed else "v" * 100 for n in numbers}).encode()


@pytest.mark.parametrize("seed", range(200))
def test_a_delta_gives_exactly_the_new_bytes(seed):
    rng = random.Random(seed)
    alphabet = rng.choice([b"a", b"ab", bytes(range(256))])
    old = bytes(rng.choices(alphabet, k=rng.choice([0, 40, 3000])))
    new = bytearray(old)
    for _ in range(rng.randrange(6)):
        at, source = rng.randint(0, len(new)), rng.choice([old, rng.randbytes(300)])
        new[at : at + rng.randrange(200)] = source[rng.randrange(300) :][: rng.randrange(300)]
    delta = make_delta(old, bytes(new))
    assert delta is None or apply_deltas(old, [delta]) == new


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (NOISE, NOISE + b"more"),
        (NOISE, b"first" + NOISE),
        (NOISE, NOISE[:500] + b"a" + NOISE[501:150_000] + b"bc" + NOISE[150_000:]),
        (NOISE, NOISE[100_000:] + NOISE[:100_000]),
        (NOISE, NOISE[:50_000] + NOISE[90_000:] + b"end"),
        (records(range(2000)), records(range(2000), changed={5, 700, 701, 1990})),
        (records(range(2000)), records(range(300, 2001))),
    ],
    ids=["end", "start", "twice", "swapped", "cut", "keys", "window"],
)
def test_a_small_change_anywhere_gives_a_small_delta(old, new):
    delta = make_delta(old, new)
    assert len(delta) < 400
    assert apply_deltas(old, [delta]) == new


def test_unrelated_bytes_have_no_delta():
    assert make_delta(NOISE[:100_000], NOISE[100_000:]) is None


@pytest.mark.parametrize("seed", range(10))
def test_a_chain_of_deltas_gives_its_last_version(seed):
    rng, latest, deltas = random.Random(seed), NOISE, []
    for _ in range(100):
        at = rng.choice([0, len(latest), rng.randrange(len(latest))])
        new = latest[:at] + rng.randbytes(rng.randrange(90)) + latest[at + rng.randrange(90) :]
        deltas.append(make_delta(latest, new))
        latest = new
    assert apply_deltas(NOISE, deltas) == latest


def test_the_versions_inside_a_chain_are_never_built():
    deltas = [make_delta(NOISE + b"!" * n, NOISE + b"!" * (n + 1)) for n in range(20)]
    tracemalloc.start()
    try:
        apply_deltas(NOISE, deltas)
        assert tracemalloc.get_traced_memory()[1] < 1.5 * len(NOISE)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("span", [(-1, 2), (2, 1), (0, 4)])
def test_a_span_outside_the_old_bytes_is_malformed(span):
    with pytest.raises(msgspec.DecodeError):
        apply_deltas(b"abc", [msgspec.msgpack.encode([span])])
