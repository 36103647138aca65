"""Times and lists of nodes, in the words that the commands and the TUI share."""

from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import groupby

from eventgraph.core.topology import END, START

SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def clock(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}"


def has_passed(deadline: datetime | None) -> bool:
    return deadline is not None and deadline <= datetime.now(UTC)


def node_name(name: str) -> str:
    return {START: "start", END: "end"}.get(name, name)


def names(nodes: Iterable[str]) -> str:
    """Names with their repeats counted, as in "plan, read x40"."""
    runs = ((node_name(name), len(list(run))) for name, run in groupby(nodes))
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in runs)
