"""Searching a memory of many items: `python -m tests.bench.memory [ITEMS]`.

Words are drawn by Zipf's law, so that a question has words which most items share.
"""

import random
import sys
import tempfile
from itertools import accumulate
from pathlib import Path
from statistics import median, quantiles
from time import perf_counter

from eventgraph import Log

NAMESPACE = "users", "ada"


def milliseconds(call, *args, **options):
    start = perf_counter()
    call(*args, **options)
    return (perf_counter() - start) * 1000


def report(name, times):
    print(f"{name:28} median {median(times):6.1f} ms   p95 {quantiles(times, n=20)[-1]:6.1f} ms")


def main(items):
    rng = random.Random(0)
    letters = "abcdefghiklmnoprstu"
    words = ["".join(rng.choices(letters, k=rng.randint(3, 10))) for _ in range(20_000)]
    weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))

    def sentence(length):
        return " ".join(rng.choices(words, cum_weights=weights, k=length))

    questions = {
        "one word": lambda: sentence(1),
        "a question of 8 words": lambda: sentence(8),
        "5 of the commonest words": lambda: " ".join(rng.sample(words[:20], 5)),
        "no text": lambda: None,
    }
    with tempfile.TemporaryDirectory() as folder:
        with Log(db := Path(folder, "runs.db")) as log:
            values = {f"k{n}": {"text": sentence(15)} for n in range(items)}
            print(
                f"storing {items:,}: {milliseconds(log.memory.put_many, NAMESPACE, values):.0f} ms"
            )
            for name, ask in questions.items():
                report(name, [milliseconds(log.memory.search, NAMESPACE, ask()) for _ in range(60)])
            report("get", [milliseconds(log.memory.get, NAMESPACE, f"k{n}") for n in range(60)])
            report("put", [milliseconds(log.memory.put, NAMESPACE, f"k{n}", n) for n in range(60)])
        with Log(db) as log:
            first = milliseconds(log.memory.search, NAMESPACE, sentence(8))
        size = Path(f"{db}-memory").stat().st_size / 1e6
        print(f"first search after opening: {first:.0f} ms, with an index of {size:.0f} MB")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100_000)
