"""Functions that share a log in hard ways, each to be called in a child process."""

import os
import resource
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from eventgraph import Engine, Log, StorageError
from tests.engines import chain
from tests.stores import store_of

GRAPH = chain(fill=lambda state: {"x": "x" * 50_000})


def write(db):
    """As fast as it can, once every writer is ready. Says how large the WAL has been."""
    with Engine(GRAPH, db, durability="normal") as engine:
        print("ready", flush=True)
        sys.stdin.readline()
        sizes = [engine.run() and Path(f"{db}-wal").stat().st_size for _ in range(100)]
    print(max(sizes))


def look_within_a_commit(db):
    with Log(db) as log, store_of(log).edit():
        with closing(sqlite3.connect(db)) as connection:
            connection.execute("SELECT * FROM threads").fetchall()
        print("looked", flush=True)
        sys.stdin.readline()


def die_after_a_run(db):
    engine = Engine(GRAPH, db)
    engine.run(thread="killed")
    os._exit(0)


def outlive_the_parents_log(db):
    """A forked child opens the log once its parent has closed it, and dies without closing it."""
    engine = Engine(GRAPH, db)
    engine.run(thread="parent")
    closed, closing_end = os.pipe()
    if child := os.fork():
        engine.close()
        os.write(closing_end, b"!")
        os.waitpid(child, 0)
        return
    os.read(closed, 1)
    try:
        engine.run(thread="inherited")
    except StorageError as error:
        print(error, flush=True)
    again = Engine(GRAPH, db)
    again.run(thread="child")
    elsewhere = "import sys, eventgraph; eventgraph.Log(sys.argv[1]).fork('child', to='other')"
    subprocess.run([sys.executable, "-c", elsewhere, db], check=True)
    again.run(thread="later")
    os._exit(0)


def fork_within_a_commit(db):
    with Log(db) as log, store_of(log).edit():
        if child := os.fork():
            os.waitpid(child, 0)
            return
        try:
            Log(db)
        except StorageError as error:
            print(error, flush=True)
        os._exit(0)


def fill_the_disk(db):
    """To SQLite, a cap on the size of files is a disk that takes no more."""
    with Engine(GRAPH, db) as engine:
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, resource.RLIM_INFINITY))
        try:
            engine.run(thread="t")
        except StorageError as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        print(engine.recover("t").status)
