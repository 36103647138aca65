"""Reading a log or an export file, whichever a path names."""

import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TypeAlias

from eventgraph.core.errors import CorruptLog
from eventgraph.debug.exchange.exports import open_export
from eventgraph.log.locations import is_url
from eventgraph.log.log import Log

Source: TypeAlias = Log | str | os.PathLike[str]


def opened(source: Source) -> AbstractContextManager[Log]:
    """A `Log` is left open afterwards. A file is never written."""
    if isinstance(source, Log):
        return nullcontext(source)
    try:
        return Log(source, readonly=True)
    except CorruptLog:
        if is_url(os.fspath(source)) or Path(source).suffix in (".db", ".sqlite", ".sqlite3"):
            raise  # A damaged log, then.
    return open_export(source)
