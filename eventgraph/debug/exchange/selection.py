"""The threads that a caller names."""

from collections.abc import Iterable

from eventgraph.debug.browsing.lookup import thread_info
from eventgraph.log.log import Log
from eventgraph.log.views import ThreadInfo


def select_threads(log: Log, names: str | Iterable[str] | None) -> list[ThreadInfo]:
    """Those threads, each once, or all of them for None. Raises `UnknownThread`."""
    if names is None:
        return log.threads()
    unique = dict.fromkeys([names] if isinstance(names, str) else names)
    return [thread_info(log, name) for name in unique]
