"""What a shared limit costs a call, and whether that grows with its use."""

import argparse
import tempfile
import time
from pathlib import Path

from eventgraph import Engine
from tests.engines import chain

ROUNDS = 5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=20_000, help="in each round")
    calls = parser.parse_args().calls

    def work(_state, ctx):
        for n in range(100):
            ctx.effect("call", str, n)

    with (
        tempfile.TemporaryDirectory() as folder,
        Engine(chain(work=work), Path(folder, "runs.db")) as engine,
    ):
        for round in range(ROUNDS + 1):
            if round == 1:
                engine.log.limit("l", concurrency=4, calls_per_minute=10**9, steps="call")
            began = time.perf_counter()
            for _ in range(calls // 100):
                engine.run()
            ms = (time.perf_counter() - began) * 1000 / calls
            print(f"{f'limited, round {round}' if round else 'no limit':20}{ms:.2f} ms a call")


if __name__ == "__main__":
    main()
