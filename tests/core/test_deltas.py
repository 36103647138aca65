"""Bytes as a change to other bytes."""

import json
import random

import pytest

from eventgraph.core.deltas import apply_delta, make_delta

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
    assert delta is None or apply_delta(old, delta) == new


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
    assert apply_delta(old, delta) == new


def test_unrelated_bytes_have_no_delta():
    assert make_delta(NOISE[:100_000], NOISE[100_000:]) is None
