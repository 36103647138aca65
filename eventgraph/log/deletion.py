"""Deleting threads, so that nothing of them is kept but the history of their forks."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from eventgraph.core.errors import CorruptLog, StorageError, UnknownCheckpoint
from eventgraph.core.status import Status
from eventgraph.log.ledgers import dropping_ledgers
from eventgraph.log.reader import Lineage, fold_to
from eventgraph.log.store import Call, Editor, NotErased, ThreadRow
from eventgraph.log.threads import Threads, busy
from eventgraph.log.views import LATEST, check_thread_id, checkpoint_id


def delete_thread(threads: Threads, name: str) -> None:
    check_thread_id(name)
    threads.queue.audit()
    store = threads.store
    row = store.find(name) or threads.lineage(name).row
    threads.check_own(row)
    last = store.commit_at(row.id, LATEST)
    if _is_running(threads, row):
        raise busy(name)
    with store.edit() as editor:
        delete_all(editor, {row: last.hash if last else None})
    with already_deleted():
        store.housekeeping.erase()


@contextmanager
def already_deleted() -> Iterator[None]:
    """Around the erasing that follows a deletion, whose errors must not read as a refusal."""
    try:
        yield
    except StorageError as error:
        raise NotErased(
            f"The deletion is stored, but the old bytes are still in the file. {error} "
            "Then any `prune` erases them."
        ) from error


def delete_all(editor: Editor, doomed: Mapping[ThreadRow, bytes | None]) -> None:
    """Each thread comes with its last hash, and raises `ThreadBusy` if that has changed."""
    threads = Threads(editor)
    line = [each for row in doomed for each in (row, *editor.ancestors(row))]
    tops = {(threads.callers(row) or [row])[-1].id for row in line}
    with dropping_ledgers(editor):
        for row, last in doomed.items():
            if not editor.delete(row.id, last):
                raise busy(row.name)
        for top in tops:
            if (kept := editor.row(top)) and not threads.is_living(kept):
                _trim(threads, editor, kept, 0)
    editor.housekeeping.drop_index()  # Before the commit, so that no crash leaves it behind.


def _trim(threads: Threads, editor: Editor, row: ThreadRow, seen: int) -> None:
    """Cut a deleted thread after the position `seen`, or after its last fork point.

    A child that was under way there is cut where it then stood.
    """
    at = checkpoint_id(row.name, editor.cut(row.id, seen))
    with suppress(CorruptLog, UnknownCheckpoint):  # No fork can read a damaged one's children.
        for delegate in fold_to(Lineage(editor, row), threads.topologies, at).thread.delegates():
            if child := editor.child(Call(row.id, delegate.position)):
                _trim(threads, editor, child, max(delegate.reached, child.base + 1))


def _is_running(threads: Threads, row: ThreadRow) -> bool:
    """A thread that cannot be read can be deleted too, so then its summary tells."""
    with suppress(CorruptLog):
        return threads.load(threads.lineage(row.name))[1] is Status.RUNNING
    with suppress(CorruptLog):
        summary = threads.store.summary(row.id)
        return bool(summary and summary.owner and threads.store.is_alive(summary.owner))
    return False
