"""Carrying a redaction out: events, hashes, graphs, caches, and what the file still holds."""

from dataclasses import dataclass

from msgspec.structs import replace

from eventgraph.core.errors import EventgraphError, StorageError
from eventgraph.core.events import Extension
from eventgraph.core.redacted import REDACTION_NAMESPACE
from eventgraph.debug.progress import OnProgress
from eventgraph.debug.redaction.graphs import scrubbed_topology
from eventgraph.debug.redaction.plan import Edits, Plan
from eventgraph.debug.redaction.secret import Secret
from eventgraph.debug.redaction.values import Irreplaceable
from eventgraph.debug.upkeep.maintenance import recache
from eventgraph.log.chain import commit_hash
from eventgraph.log.housekeeping import NotErased
from eventgraph.log.log import Log
from eventgraph.log.positions import LATEST
from eventgraph.log.store import Editor
from eventgraph.log.threads import Threads

_PAGE_COMMITS = 256


@dataclass(frozen=True)
class Redaction:
    positions: dict[str, list[int]]
    """The events that changed, inherited ones included, in each thread that was chained anew."""
    erased: bool
    """False for a dry run, and on PostgreSQL, whose WAL and replicas are out of reach."""


def redact(
    log: Log, secret: str, *, dry_run: bool = False, progress: OnProgress | None = None
) -> Redaction:
    """Put `REDACTED` wherever the log holds `secret`: whole, escaped, encoded or in pieces.

    All threads change or none. Each that does is chained anew, and gets an `Extension` event that
    lists the positions. Raises `ThreadBusy` if one of them is running, `CorruptLog` if any thread
    is damaged, and `InvalidArgument` if the secret is a name or a number. Raises `StorageError` if
    the events are redacted but the file still has their old bytes. No error shows the secret.
    """
    hidden = Secret(secret)
    try:
        return _redact(log, hidden, dry_run, progress)
    except EventgraphError as error:
        facts = {k: hidden.hide(v) if isinstance(v, str) else v for k, v in vars(error).items()}
        raise type(error)(hidden.hide(str(error)), **facts) from None


def _redact(log: Log, secret: Secret, dry_run: bool, progress: OnProgress | None) -> Redaction:
    threads = log._threads
    plan = Plan(secret, threads.store)
    plan.update(threads, progress)  # The long part, before any writer has to wait.
    if dry_run:
        return Redaction(_positions(plan.edits), erased=False)
    with threads.store.edit() as editor:
        _carry_out(plan, editor)
    try:
        erased = threads.store.housekeeping.compact()
    except StorageError as error:
        raise NotErased(
            f"The events are redacted, but their old bytes are still in the file. {error} "
            "Then redact again."
        ) from None
    return Redaction(_positions(plan.edits), erased)


def _carry_out(plan: Plan, editor: Editor) -> None:
    threads = Threads(editor)
    plan.update(threads)
    _replace_topologies(plan, editor)
    editor.drop_offers()
    for edits in plan.edits:
        _rechain(threads, editor, edits)
        if not edits.head.deleted:
            journal = threads.reopen(threads.lineage_of(edits.head.id))
            journal.record(Extension(REDACTION_NAMESPACE, {"positions": edits.positions}))
            journal.flush()
        recache(threads, editor, edits.head)


def _replace_topologies(plan: Plan, editor: Editor) -> None:
    """Also those that only deleted threads followed."""
    for digest in editor.digests():
        topology = plan.topologies(digest)
        try:
            clean = scrubbed_topology(topology, plan.secret) == topology
        except Irreplaceable:
            clean = False
        if not clean:
            editor.drop_topology(digest)
    for digest, text in plan.topologies.texts.items():
        editor.add_topology(digest, text)


def _rechain(threads: Threads, editor: Editor, edits: Edits) -> None:
    thread, position = edits.head.id, edits.first
    previous = threads.lineage_of(thread).hash_before(position)
    while page := editor.read(thread, position, LATEST, _PAGE_COMMITS):
        for old in page:
            events = edits.commits.get(old.position, old.events)
            previous = commit_hash(previous, old.position, old.last, old.step, old.time_us, events)
            editor.rewrite(thread, replace(old, events=events, hash=previous))
        position = page[-1].last + 1


def _positions(edited: list[Edits]) -> dict[str, list[int]]:
    return {edits.head.name: edits.positions for edits in edited if not edits.head.deleted}
