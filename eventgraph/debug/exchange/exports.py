"""A thread as one self-contained JSON Lines file, and back."""

import os
from collections.abc import Iterator
from typing import cast

from eventgraph.core.codec.wire import to_json
from eventgraph.core.events import AnyEvent, ChildStarted, Forked, GraphAdopted
from eventgraph.debug.browsing.lookup import thread_info
from eventgraph.debug.exchange import export_format as lines
from eventgraph.debug.exchange.importing import Importer
from eventgraph.debug.files import FilePath, apart_from, expanded, new_file
from eventgraph.debug.progress import Meter, OnProgress
from eventgraph.log.children import children
from eventgraph.log.forks import PerformedEffects
from eventgraph.log.lineage import Lineage
from eventgraph.log.log import Log
from eventgraph.log.positions import check_thread_id
from eventgraph.log.store import FORMAT_VERSION
from eventgraph.log.threads import Threads
from eventgraph.log.timeline import entries
from eventgraph.log.views import ThreadInfo


def export_thread(
    log: Log,
    thread: str,
    path: FilePath,
    *,
    overwrite: bool = False,
    progress: OnProgress | None = None,
) -> None:
    """Write the thread, its graphs, the history that it inherits and its children, an event a line.

    The file appears whole or not at all, and the same events always give the same bytes.
    """
    with new_file(log, path, overwrite=overwrite) as draft, draft.open("wb") as file:
        file.writelines(export_lines(log, thread, progress=progress))


def export_lines(log: Log, thread: str, *, progress: OnProgress | None = None) -> Iterator[bytes]:
    """What `export_thread` writes, a line at a time."""
    return (to_json(line) + b"\n" for line in _lines(log._threads, thread, progress))


def import_thread(
    log: Log,
    path: FilePath,
    *,
    to: str | None = None,
    max_line_chars: int = lines.LINE_CHARS_MAX,
    progress: OnProgress | None = None,
) -> ThreadInfo:
    """Add an exported thread, with its times, whole or not at all. Other writers wait meanwhile.

    Raises `ThreadExists` if its name is taken; `to` gives it another. Its ancestors come as
    history only, and take no names. A thread that was running reads as crashed. Workers leave
    it until it is taken up. A line of more than `max_line_chars` characters raises `LimitExceeded`.
    """
    if to is not None:
        check_thread_id(to)
    apart_from(log, path)  # Its result is no use here: a pipe has no real path.
    reader = lines.Reader(expanded(path), os.fspath(path), max_line_chars, progress)
    with log._threads.store.edit() as editor:
        name = Importer(Threads(editor), reader, to).run()
    return thread_info(log, name)


def open_export(path: FilePath, *, max_line_chars: int = lines.LINE_CHARS_MAX) -> Log:
    """A log in memory that holds the exported thread, and no others but its children."""
    log = Log(":memory:")
    try:
        import_thread(log, path, max_line_chars=max_line_chars)
    except BaseException:
        log.close()
        raise
    return log


def _lines(threads: Threads, name: str, progress: OnProgress | None) -> Iterator[lines.Line]:
    lineage = threads.lineage(name)
    yield lines.Header(FORMAT_VERSION)
    yield from _thread_lines(threads, lineage, progress, set())


def _thread_lines(
    threads: Threads, lineage: Lineage, progress: OnProgress | None, digests: set[str]
) -> Iterator[lines.Line]:
    meter, delegates = Meter(lineage.length(), progress), False
    for entry in meter.over(entries(lineage, 0)):
        event = entry.event
        if entry.position == 1 or type(event) is Forked:
            holder = lineage.holder(entry.position)
            is_own = holder.id == lineage.row.id
            is_fork = is_own and type(event) is Forked
            performed = PerformedEffects(threads, holder.id).summary() if is_fork else None
            yield lines.ThreadLine(holder.name, not is_own, performed)
        if type(event) is GraphAdopted and event.digest not in digests:
            digests.add(event.digest)
            yield lines.GraphLine(event.digest, threads.topologies(event.digest))
        delegates |= type(event) is ChildStarted
        yield lines.EventLine(entry.position, cast(AnyEvent, event), entry.time)
    found = children(lineage) if delegates else ()
    rows = {(d.position, d.start.agent): row for d, row in found if d.position <= entry.position}
    yield lines.End(entry.position, list(rows))
    for row in rows.values():
        yield from _thread_lines(threads, threads.lineage_of(row.id), None, digests)
