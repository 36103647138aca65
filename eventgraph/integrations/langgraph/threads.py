"""A saver's thread, open to read and write: its checkpoints, with the journal that stores them.

Each checkpoint or batch of writes is one commit, which also holds what `steps` makes of it. What
is kept in memory is only ever the fold of those commits.
"""

import logging
from collections.abc import Collection
from typing import Any

from langgraph.checkpoint.base import WRITES_IDX_MAP
from langgraph.checkpoint.serde.base import SerializerProtocol
from msgspec.structs import replace

from eventgraph.core import events as ev
from eventgraph.core.codec.wire import Wire
from eventgraph.core.errors import ValidationError
from eventgraph.core.state import Thread
from eventgraph.core.topology import Topology
from eventgraph.integrations.langgraph.apps import (
    RUNNER,
    UNKNOWN_APP,
    App,
    is_state,
    next_nodes,
    sent_nodes,
)
from eventgraph.integrations.langgraph.checkpoints import (
    ROOT,
    Checkpoints,
    Place,
    SavedCheckpoint,
    SavedWrite,
)
from eventgraph.integrations.langgraph.steps import (
    ShownState,
    StepRecorder,
    node_of,
    nodes_run,
    time_of,
)
from eventgraph.integrations.langgraph.values import Encoder, decode
from eventgraph.log.reader import MALFORMED, Folded, ThreadReader
from eventgraph.log.store import NewThread, root_hash
from eventgraph.log.threads import Journals
from eventgraph.log.upkeep import Upkeep

_DELTA_COUNTERS = "counters_since_delta_snapshot"
_SNAPSHOT = "7"
"""The name under which a delta channel's whole value is stored."""

logger = logging.getLogger("eventgraph")


def is_saved_thread(reader: ThreadReader) -> bool:
    """Only its first event is read."""
    first = next(reader.outline().entries()).event
    return type(first) is ev.GraphAdopted and reader.topologies(first.digest).runner == RUNNER


class SavedThread:
    """For one OS thread at a time. After an error in a write it must be opened again."""

    def __init__(self, journals: Journals, name: str) -> None:
        self.name, self.checkpoints, self.encoder = name, Checkpoints(), Encoder()
        self._journals = journals
        self._app: App | None = None
        self._head: SavedCheckpoint | None = None
        """The root's latest checkpoint, at which the thread stands for every reader."""
        self._deltas: dict[str, tuple[str, Any]] = {}
        """Each delta channel as rebuilt, with the checkpoint at which it is so."""
        if reader := journals.find(name):
            self.journal = self._read(reader)
        else:
            self.journal = journals.journal(
                name, NewThread(name), Folded(Thread(), root_hash(name))
            )
        self._steps = StepRecorder(self.journal, journals.topologies)

    def _read(self, reader: ThreadReader) -> Any:
        if not is_saved_thread(reader):
            raise ValidationError(
                f"Thread {self.name!r} is run by an engine, and has no LangGraph checkpoints. "
                "Give the app another thread_id.",
                thread=self.name,
            )
        journal = self._journals.reopen(reader)
        for entry in reader.entries():
            if entry.position > journal.thread.position:
                break
            if type(event := entry.event) is ev.Extension:
                try:
                    self.checkpoints.take(event)
                except MALFORMED as error:
                    raise reader.damage(entry.position, "its checkpoint is malformed") from error
        head = self.checkpoints.latest.get(ROOT)
        self._head = None if head is None else self.checkpoints[ROOT, head]
        return journal

    @property
    def exists(self) -> bool:
        return bool(self.journal.thread.position)

    def is_current(self) -> bool:
        """Whether nobody else has written to it, redacted it or deleted it."""
        if self.exists:
            return self._journals.is_current(self.journal)
        return self._journals.find(self.name) is None

    # Writing. The caller flushes the journal.

    def put(
        self,
        saved: SavedCheckpoint,
        serde: SerializerProtocol,
        app: App | None,
        shown: ShownState | None = None,
    ) -> None:
        self._follow(app)
        self._record(self.checkpoints.checkpoint_event(saved))
        if saved.namespace != ROOT or saved.id != self.checkpoints.latest[ROOT]:
            return
        head = self._head
        parent = head if head and head.id == saved.parent else None
        source = decode(serde, saved.metadata).get("source", "")
        shown = shown or ShownState(self._values(saved, serde), next_nodes(saved, self._app))
        is_parallel = parent and len(nodes_run(parent, saved)) > 1
        writes = self.checkpoints.writes((ROOT, parent.id)) if parent and is_parallel else []
        self._steps.checkpoint(saved, shown, source, parent, writes)
        self._head = saved
        self._show_pending()
        self.encoder.age()

    def put_writes(self, place: Place, writes: list[SavedWrite], app: App | None) -> None:
        self._follow(app)
        if event := self.checkpoints.writes_event(place, writes):
            self._record(event)
            self._steps.note_answers(writes)
            is_special = any(write.number < 0 for write in writes)
            at_head = self._head and place == (ROOT, self._head.id)
            if at_head and (is_special or self.journal.thread.top.tasks):
                self._show_pending()

    def lacks_writes(self, saved: SavedCheckpoint) -> bool:
        """Whether it ends a step of several nodes, one of whose writes are yet to be stored."""
        head = self._head
        if not (head and saved.namespace == ROOT and head.id == saved.parent):
            return False
        if len(ran := nodes_run(head, saved)) < 2:
            return False
        match head.metadata, saved.metadata:
            case {"step": int(before)}, {"step": step, "source": "loop"} if step == before + 1:
                sent, paths = sent_nodes(head), self.checkpoints.writers((ROOT, head.id))
                return len(paths) < len(sent) or not {node_of(p, sent) for p in paths} >= set(ran)
        return False

    def _record(self, event: ev.Extension) -> None:
        self.journal.record(event)
        self.checkpoints.take(event)

    def _follow(self, app: App | None) -> None:
        if app and app is not self._app:
            self._app, self._deltas = app, {}
            self._steps.adopt(app.topology)
        elif not self.exists:
            self._steps.adopt(UNKNOWN_APP)

    def _show_pending(self) -> None:
        assert self._head is not None
        place = ROOT, self._head.id
        if special := self.checkpoints.writes(place, WRITES_IDX_MAP):
            self._steps.pending(self._head, special, self.checkpoints.writers(place))

    def _values(self, saved: SavedCheckpoint, serde: SerializerProtocol) -> dict[str, Wire]:
        values = {name: _whole(value) for name, value in saved.values.items() if is_state(name)}
        for name in self._delta_channels(saved):
            old = self._steps.value(name)
            if self._app and name in self._app.deltas:
                try:
                    values[name] = self._rebuilt(name, saved, serde)
                    continue
                except Exception:  # It is only for show, and must not cost the checkpoint.
                    logger.exception("The delta channel %r is shown as it last was.", name)
            if old is not None:
                values[name] = old
        return values

    def _delta_channels(self, saved: SavedCheckpoint) -> list[str]:
        """Those that have been written, and whose value is not in the checkpoint."""
        counted = saved.metadata.get(_DELTA_COUNTERS, ()) if type(saved.metadata) is dict else ()
        is_opaque = type(saved.metadata) is not dict or "$" in saved.metadata
        known = self._app.deltas if self._app else ()
        return [
            name
            for name in saved.head["channel_versions"]
            if name not in saved.values
            and (
                name in counted or name in known or (is_opaque and not self._app and is_state(name))
            )
        ]

    def _rebuilt(self, name: str, saved: SavedCheckpoint, serde: SerializerProtocol) -> Wire:
        """The channel's value, which the app's reducer makes of copies of the stored writes."""
        assert self._app is not None
        at, channel = self._deltas.pop(name, (None, None))
        if channel is not None and at == saved.parent:
            writes = [[w.task, w.value] for w in self.checkpoints.writes((ROOT, at or ""), [name])]
            if not writes:
                self._deltas[name] = saved.id, channel
                return self._steps.value(name)
        else:
            history = self.checkpoints.history((ROOT, saved.id), name)
            channel = self._app.deltas[name].from_checkpoint(decode(serde, history.get("seed")))
            writes = history["writes"]
        channel.replay_writes([(task, name, decode(serde, value)) for task, value in writes])
        self._deltas[name] = saved.id, channel
        return self.encoder.encode(serde, channel.get())

    # Writing a thread anew

    def add(
        self,
        saved: SavedCheckpoint,
        writes: list[SavedWrite],
        serde: SerializerProtocol,
        app: App | None,
        shown: ShownState | None = None,
    ) -> None:
        """Commit an earlier checkpoint under its own time, with all of its writes."""
        self.put(saved, serde, app, shown)
        tasks: dict[tuple[str, str], list[SavedWrite]] = {}
        for write in writes:
            tasks.setdefault((write.path, write.task), []).append(write)
        for each in tasks.values():
            self.put_writes((saved.namespace, saved.id), each, app)
        if (time_us := time_of(saved)) and time_us > 0:
            self.journal.flush_dated(time_us)
        self.journal.flush()

    def keep_only(self, kept: Collection[Place], upkeep: Upkeep, serde: SerializerProtocol) -> None:
        """Replace the thread, in one transaction, by one that has only these checkpoints.

        Raises `ThreadBusy` if it has changed meanwhile. `Upkeep.erase` then frees its space.
        """
        old, frame = self.checkpoints, self.journal.thread.top
        with upkeep.edit() as edit:
            edit.delete_all([(edit.threads.reader(self.name).row, self.journal.hash)])
            new = SavedThread(edit.threads, self.name)
            for place in filter(kept.__contains__, old):
                new._begin_as(frame.topology)
                saved, shown = old[place], None
                if saved.parent and (saved.namespace, saved.parent) not in kept:
                    inherited = {n: old.history(place, n) for n in self._delta_channels(saved)}
                    saved = replace(saved, inherited=inherited)
                if self._head and place == (ROOT, self._head.id):
                    cells = frame.channels.cells.items()
                    values = {name: cell.value for name, cell in cells if cell.version}
                    shown = ShownState(values, frame.ready or next_nodes(saved, self._app))
                new.add(saved, old.writes(place), serde, self._app, shown)

    def _begin_as(self, topology: Topology) -> None:
        if not self.exists:
            self._steps.adopt(topology)


def _whole(value: Wire) -> Wire:
    match value:
        case {"$": "as", "v": [name, data]} if name == _SNAPSHOT:
            return data
    return value
