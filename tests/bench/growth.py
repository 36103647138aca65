"""What a unit of work costs at one size and at ten times that size, as a Markdown table.

    python tests/bench/growth.py [--times N] [ROW ...]

The rows are in the `growth_*` modules beside this one, and a few need the `test` extra. Each row
runs in a process of its own, and its figures are the least of up to three samples after a warm-up.
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import growth_capabilities
import growth_reading
import growth_running
from measure import stay_offline

ROWS = growth_running.ROWS | growth_reading.ROWS | growth_capabilities.ROWS
SAMPLES = 3
REPEAT_FOR_S = 1.5
RATIO_MAX = 1.3


def costs(name: str, size: int) -> tuple[float, float]:
    """The two sizes take turns, so that a change in the machine's speed meets both."""
    stay_offline()
    cost = ROWS[name].cost
    cost(size)  # Imports and first calls would hide growth.
    samples, deadline = [], time.monotonic() + REPEAT_FOR_S
    while len(samples) < SAMPLES and time.monotonic() < deadline:
        samples.append((cost(size), cost(10 * size)))
    small, large = map(min, zip(*samples, strict=True))
    return small, large


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of: {', '.join(ROWS)}")
    parser.add_argument("--times", type=int, default=1, metavar="N", help="multiply every size")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)!r}; --help lists them")

    names, over = args.rows or list(ROWS), []
    print("| Row | Unit | Sizes | Small | Large | Ratio |\n|---|---|---|---:|---:|---:|")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in names:
            row = ROWS[name]
            size = row.size * args.times
            small, large = pool.submit(costs, name, size).result()
            shown = " | ".join(f"{each * row.scale:,.1f} {row.measure}" for each in (small, large))
            sizes, ratio = f"{size:,} and {10 * size:,}", round(large / small, 2)
            print(f"| `{name}` | {row.unit} | {sizes} | {shown} | {ratio:.2f} |", flush=True)
            if ratio > RATIO_MAX:
                over.append(name)
    print(f"\n{len(names) - len(over)} of {len(names)} rows are within {RATIO_MAX}x.")
    if over:
        print("The others:", *over)


if __name__ == "__main__":
    main()
