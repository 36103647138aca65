"""Time the recording of a one-file change in a real tree, beside `git add -A && git write-tree`.

    python tests/bench/workspace.py [--source FOLDER] [--files 10000] [--samples 15] [--dir DIR]

The tree is a copy of the first files under `--source`, by default the installed packages. A sample
is one effect that rewrites a file, from its call until its result is committed. Times are CPU
times, git's with its processes, and the median counts. The program fails if a target is missed.
"""

import argparse
import os
import resource
import shutil
import sqlite3
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

from eventgraph import START, Channel, Engine, Graph

GIT_RATIO_MAX = 3.0
GROWTH_MAX = 12.0
"""How many times more a change may cost in a tree of ten times the files."""
STORED_RATIO_MAX = 1.2

_EDITED = "edited.bin"
_EDITED_BYTES = 20_000
_SOURCE_FILE_BYTES_MAX = 10**6
_STORED = """
SELECT (SELECT sum(length(events)) FROM commits) + (SELECT sum(length(data)) FROM large_values)
    + (SELECT coalesce(sum(length(state)), 0) FROM snapshots)
"""


class Figures(NamedTuple):
    megabytes: float
    first_s: float
    change_s: float
    turn_s: float
    reopen_s: float
    git_s: float
    stored_bytes: int


def source_files(source: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(source):
        folders[:] = sorted(set(folders) - {"__pycache__", ".git"})
        for path in (Path(parent, name) for name in sorted(names)):
            if path.is_file() and path.stat().st_size <= _SOURCE_FILE_BYTES_MAX:
                yield path


def copy_tree(source: Path, target: Path, count: int) -> int:
    """Returns the size of the copy."""
    paths = list(islice(source_files(source), count))
    if len(paths) < count:
        sys.exit(f"{source} has only {len(paths):,} files. Name a larger tree with --source.")
    for path in paths:
        (copy := target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    return sum(path.stat().st_size for path in paths)


def cpu_s(action: Callable[[], object]) -> float:
    def now() -> float:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.process_time() + children.ru_utime + children.ru_stime

    began = now()
    action()
    return now() - began


def edit(folder: Path) -> None:
    """The content is new throughout, so no delta makes it smaller."""
    (folder / _EDITED).write_bytes(os.urandom(_EDITED_BYTES))


def git_s(folder: Path, repository: Path, samples: int) -> float:
    def git(*arguments: str) -> None:
        place = f"--git-dir={repository}", f"--work-tree={folder}"
        subprocess.run(["git", *place, *arguments], check=True, capture_output=True)

    def change() -> None:
        edit(folder)
        git("add", "-A")
        git("write-tree")

    git("init")
    change()
    return median(cpu_s(change) for _ in range(samples))


def editing_graph(times: list[float]) -> Graph:
    def work(state, ctx):
        for _ in range(state["edits"]):
            times.append(cpu_s(lambda: ctx.effect("edit", lambda: edit(ctx.workspace))))

    graph = Graph({"edits": Channel()})
    graph.add_node("work", work)
    graph.add_edge(START, "work")
    return graph


def stored_bytes(db: Path) -> int:
    with closing(sqlite3.connect(f"file:{db}?mode=ro", uri=True)) as connection:
        return connection.execute(_STORED).fetchone()[0]


def measure(source: Path, scratch: Path, count: int, samples: int) -> Figures:
    folder, db, times = scratch / "tree", scratch / "runs.db", list[float]()
    size = copy_tree(source, folder, count)
    time.sleep(1.1)  # Neither side trusts the times of files that have only just been written.
    git = git_s(folder, scratch / "git", samples)
    with Engine(editing_graph(times), db) as engine:
        first = cpu_s(lambda: engine.run({"edits": 0}, thread="t", workspace=folder))
        before = stored_bytes(db)
        engine.run({"edits": samples}, thread="t")
        change, stored = median(times), (stored_bytes(db) - before) // samples
        turn = median(cpu_s(lambda: engine.run({"edits": 1}, thread="t")) for _ in range(samples))
        if engine.log.files("t")[_EDITED] != (folder / _EDITED).read_bytes():
            raise AssertionError("The last change was not recorded.")
    with Engine(editing_graph(times), db) as engine:
        reopen = cpu_s(lambda: engine.run({"edits": 0}, thread="t"))
    return Figures(size / 1e6, first, change, turn, reopen, git, stored)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--source", type=Path, default=sysconfig.get_path("purelib"))
    parser.add_argument("--files", type=int, default=10_000)
    parser.add_argument("--samples", type=int, default=15)
    parser.add_argument("--dir", type=Path)
    options = parser.parse_args()
    print("  files      MB   change      git   stored     turn  first run  new engine")
    results = []
    for count in (options.files // 10, options.files):
        with tempfile.TemporaryDirectory(dir=options.dir) as scratch:
            results.append(f := measure(options.source, Path(scratch), count, options.samples))
        print(
            f"{count:7,} {f.megabytes:7.1f} {f.change_s * 1e3:5.1f} ms {f.git_s * 1e3:5.1f} ms "
            f"{f.stored_bytes:6,} B {f.turn_s * 1e3:5.0f} ms {f.first_s:8.2f} s {f.reopen_s:9.2f} s"
        )
    small, large = results
    targets = {
        "a change, over git's": (large.change_s / large.git_s, GIT_RATIO_MAX),
        "a change in ten times the files": (large.change_s / small.change_s, GROWTH_MAX),
        "bytes stored, over the file's": (large.stored_bytes / _EDITED_BYTES, STORED_RATIO_MAX),
    }
    for name, (ratio, most) in targets.items():
        print(f"{name}: {ratio:.2f}x (at most {most:g}x){'' if ratio <= most else ' MISSED'}")
    return any(ratio > most for ratio, most in targets.values())


if __name__ == "__main__":
    sys.exit(main())
