"""The stored logs, and a log's states in a form that JSON holds exactly."""

import gzip
import shutil
from hashlib import sha256
from pathlib import Path

from eventgraph.log.locations import is_url
from tests.stores import sql

FOLDER = Path(__file__).parents[2] / "fixtures" / "format-1"


def lay_out(location, folder=FOLDER):
    """Put the stored log of that kind of store there."""
    if is_url(str(location)):
        sql(location, gzip.decompress((folder / "postgres.sql.gz").read_bytes()).decode())
    else:
        shutil.copy(folder / "log.db", location)
    return location


def states(log):
    """Each thread at each step, and at its end."""
    threads = sorted(info.thread for info in log.threads())
    return {
        f"{thread} at {'the end' if at is None else at}": _facts(log.state(thread, at=at))
        for thread in threads
        for at in [*sorted({step.step for step in log.history(thread)}), None]
    }


def _facts(state):
    return {
        "status": state.status.value,
        "checkpoint": state.checkpoint_id,
        "next": " ".join(state.next_nodes),
        "questions": ascii([(each.id, each.kind, each.value) for each in state.interrupts]),
        "tokens": state.usage.total_tokens,
        "values": {n: f"v{state.versions[n]} {brief(v)}" for n, v in state.values.items()},
    }


def brief(value):
    text = ascii(value).replace("WindowsPath(", "Path(").replace("PosixPath(", "Path(")
    return text if len(text) < 80 else f"{text[:40]}... {sha256(text.encode()).hexdigest()[:16]}"
