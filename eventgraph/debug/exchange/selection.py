"""The threads that a caller names."""

from collections.abc import Iterable

from eventgraph.log.log import Log
from eventgraph.log.views import ThreadInfo


def select_threads(log: Log, names: str | Iterable[str] | None) -> list[ThreadInfo]:
    """Those threads, each once, or all of them for None. Raises `UnknownThread`."""
    if names is None:
        return log.threads()
    chosen: list[ThreadInfo] = []
    for name in dict.fromkeys([names] if isinstance(names, str) else names):
        log._threads.lineage(name)  # For its error.
        chosen += (info for info in log.threads(name_contains=name) if info.thread == name)
    return chosen
