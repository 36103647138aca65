import json
import random

import pytest

from eventgraph.core.channels import diff, patch


def random_json(rng, depth=0):
    kind = rng.choice("lldds" if depth < 3 else "s")
    if kind == "l":
        return [random_json(rng, depth + 2) for _ in range(rng.randrange(6))]
    if kind == "d":
        return {key: random_json(rng, depth + 1) for key in rng.sample("abc", rng.randrange(4))}
    return rng.choice([0, 1, 1.0, True, None, "x" * 40, "x" * 41])


def test_patching_with_the_difference_gives_the_new_value_exactly():
    rng = random.Random(1)
    for _ in range(5000):
        old, new = random_json(rng), random_json(rng)
        before = json.dumps(old)
        assert json.dumps(patch(old, *diff(old, new))) == json.dumps(new), (old, new)
        assert json.dumps(old) == before


LONG = list(range(1000))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (LONG, [*LONG, "a"]),
        (LONG, ["a", *LONG]),
        (LONG, [*LONG[1:], "a"]),
        (LONG, [*LONG[:500], "a", *LONG[501:]]),
        ({"k": LONG, "gone": 1}, {"k": [*LONG, "a"], "new": 1}),
        ("x" * 1000, "x" * 1000 + "a"),
    ],
    ids=["append", "prepend", "window", "middle", "nested", "text"],
)
def test_a_small_edit_of_a_large_value_is_small(old, new):
    assert len(json.dumps(diff(old, new))) < 80
