"""`Saver`: LangGraph's checkpointer interface, over the threads of a log.

It keeps the threads that it last used open, and checks before each read that one still ends as it
did. A write needs no such check, since the log refuses a commit that does not follow the last one.
The thread is then read again and the write repeated, so any number of processes may share a log.
"""

import asyncio
import os
import threading
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, Self
from weakref import WeakValueDictionary, ref

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_id,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.pregel import Pregel

from eventgraph.core.errors import InvalidArgument, ThreadBusy, UnknownThread
from eventgraph.integrations.langgraph.apps import App, calling_graph
from eventgraph.integrations.langgraph.checkpoints import (
    ROOT,
    VERSION_DIGITS,
    Checkpoints,
    Place,
    SavedCheckpoint,
    SavedWrite,
)
from eventgraph.integrations.langgraph.threads import SavedThread, is_saved_thread
from eventgraph.integrations.langgraph.values import GuardedSerializer, decode, encode
from eventgraph.log.access import journals_of, listing_of, readers_of, upkeep_of
from eventgraph.log.log import Log
from eventgraph.log.store import Query

THREADS_KEPT_MAX = 128
_CALLERS_KEPT_MAX = 20_000
"""A run must not lose its graph because more threads are running than are kept open."""
_TRIES_MAX = 100
_LATE_WRITES_WAIT_S = 0.25
"""How long a checkpoint waits for the writes of its parallel tasks, which say who changed what."""
_PLAIN = GuardedSerializer()


class _ThreadSlot:
    """Where one thread is kept open. Its `turn` is held for each use."""

    def __init__(self) -> None:
        self.turn = threading.Condition()
        self.thread: SavedThread | None = None
        self.app: App | None = None


class Saver(BaseCheckpointSaver[str]):
    """A checkpointer, sync and async, whose threads are threads of `log`.

        app = builder.compile(checkpointer=Saver("runs.db"))

    It learns edges and delta channels from the compiled graph that calls it, or else from `graph`.
    Without a `serde`, it rebuilds LangGraph's safe types and the data classes that are loaded.
    """

    def __init__(
        self,
        log: Log | str | os.PathLike[str],
        *,
        graph: Any = None,
        serde: SerializerProtocol | None = None,
    ) -> None:
        super().__init__(serde=serde or GuardedSerializer())
        self._app = None if graph is None else App(check_compiled(graph))
        self.log, self._owns_log = (log, False) if isinstance(log, Log) else (Log(log), True)
        self._lock = threading.Lock()
        self._slots: WeakValueDictionary[str, _ThreadSlot] = WeakValueDictionary()
        self._recent: OrderedDict[str, _ThreadSlot] = OrderedDict()
        self._callers: OrderedDict[str, ref[Any]] = OrderedDict()

    def close(self) -> None:
        """Close the log, unless it was given as a `Log`."""
        if self._owns_log:
            self.log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def get_next_version(self, current: str | int | None, channel: None) -> str:
        return f"{int(str(current or 0).partition('.')[0]) + 1:0{VERSION_DIGITS}}"

    # Reading

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        self._notice_caller(config)
        with self._reading(_thread_id(config)) as thread:
            found = _find(thread.checkpoints, config)
            if found is None:
                return None
            saved, writes = thread.checkpoints[found], thread.checkpoints.writes(found)
        return self._tuple(thread.name, saved, writes)

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """Newest first, thread by thread."""
        matches = self._matches((config or {}).get("configurable", {}), filter or {}, before)
        return islice(matches, None if limit is None else max(limit, 0))

    def _matches(
        self, wanted: dict[str, Any], filter: dict[str, Any], before: RunnableConfig | None
    ) -> Iterator[CheckpointTuple]:
        bound = get_checkpoint_id(before) if before else None
        for name in [str(wanted["thread_id"])] if "thread_id" in wanted else self._names():
            with self._reading(name) as thread:
                places = sorted(thread.checkpoints, key=lambda place: place[1], reverse=True)
            slot, checkpoints = self._slot(name), thread.checkpoints
            for place in places:
                namespace, id = place
                if (
                    wanted.get("checkpoint_ns") in (None, namespace)
                    and (wanted.get("checkpoint_id") or id) == id
                    and not (bound and id >= bound)
                    and self._has(checkpoints.metadata(place), filter)
                ):
                    with slot.turn:
                        saved, writes = checkpoints[place], checkpoints.writes(place)
                    yield self._tuple(name, saved, writes)

    def _has(self, metadata: Any, filter: dict[str, Any]) -> bool:
        fields = decode(self.serde, metadata) if filter else {}
        return all(fields.get(key) == value for key, value in filter.items())

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        with self._reading(_thread_id(config)) as thread:
            place = _find(thread.checkpoints, config) or (ROOT, "")
            stored = {name: thread.checkpoints.history(place, name) for name in channels}
        histories: dict[str, DeltaChannelHistory] = {}
        for name, history in stored.items():
            writes = [(task, name, decode(self.serde, value)) for task, value in history["writes"]]
            histories[name] = {"writes": writes}
            if "seed" in history:
                histories[name]["seed"] = decode(self.serde, history["seed"])
        return histories

    def _tuple(
        self, thread: str, saved: SavedCheckpoint, writes: Sequence[SavedWrite]
    ) -> CheckpointTuple:
        serde = self.serde
        checkpoint = decode(_PLAIN, saved.head) | {
            "id": saved.id,
            "channel_values": {name: decode(serde, each) for name, each in saved.values.items()},
        }
        return CheckpointTuple(
            _config(thread, saved.namespace, saved.id),
            checkpoint,
            decode(serde, saved.metadata),
            _config(thread, saved.namespace, saved.parent) if saved.parent else None,
            [(write.task, write.channel, decode(serde, write.value)) for write in writes],
        )

    # Writing

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        name, namespace, serde = _thread_id(config), _namespace(config), self.serde
        head = {k: v for k, v in checkpoint.items() if k not in ("id", "channel_values")}
        described = encode(_PLAIN, head), encode(serde, get_checkpoint_metadata(config, metadata))
        place = namespace, checkpoint["id"], get_checkpoint_id(config) or None
        values: dict[str, Any] = {}

        def put(slot: _ThreadSlot, thread: SavedThread) -> None:
            for channel, value in checkpoint["channel_values"].items():
                if channel not in values:
                    values[channel] = thread.encoder.encode(serde, value)
            saved = SavedCheckpoint(*place, *described, values)
            slot.turn.wait_for(lambda: not thread.lacks_writes(saved), _LATE_WRITES_WAIT_S)
            thread.put(saved, serde, slot.app or self._app)

        self._write(name, put)
        return _config(name, namespace, checkpoint["id"])

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        place = _namespace(config), str(config["configurable"]["checkpoint_id"])

        def put(slot: _ThreadSlot, thread: SavedThread) -> None:
            saved = [
                SavedWrite(
                    task_path,
                    str(task_id),
                    WRITES_IDX_MAP.get(channel, number),
                    channel,
                    thread.encoder.encode(self.serde, value),
                )
                for number, (channel, value) in enumerate(writes)
            ]
            thread.put_writes(place, saved, slot.app or self._app)

        if writes:
            self._write(_thread_id(config), put)

    # Upkeep

    def delete_thread(self, thread_id: str) -> None:
        with self._reading(name := str(thread_id)) as thread:
            if thread.exists:
                self._slot(name).thread = None
                with suppress(UnknownThread):
                    self.log.delete(name)

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """The copy is a fork, which takes no space."""
        with self._reading(str(source_thread_id)) as thread:
            if thread.exists:
                self.log.fork(thread.name, to=str(target_thread_id))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """Keep only the latest checkpoint of each namespace, or with "delete" none."""
        if strategy not in ("keep_latest", "delete"):
            raise InvalidArgument(f"`strategy` is 'keep_latest' or 'delete', not {strategy!r}.")
        names = [thread_ids] if isinstance(thread_ids, str) else [*map(str, thread_ids)]
        self._keep(names, lambda all: set() if strategy == "delete" else {*all.latest.items()})

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        doomed = {*map(str, run_ids)}

        def of_other_runs(checkpoints: Checkpoints) -> set[Place]:
            runs = {
                p: decode(self.serde, checkpoints.metadata(p)).get("run_id") for p in checkpoints
            }
            return {place for place, run in runs.items() if run is None or str(run) not in doomed}

        self._keep(self._names() if doomed else [], of_other_runs)

    def _keep(self, names: Sequence[str], choose: Callable[[Checkpoints], set[Place]]) -> None:
        upkeep, has_dropped = upkeep_of(self.log), False

        def rewrite(slot: _ThreadSlot, thread: SavedThread) -> None:
            nonlocal has_dropped
            if len(kept := choose(thread.checkpoints)) < sum(1 for _ in thread.checkpoints):
                slot.thread, has_dropped = None, True
                thread.keep_only(kept, upkeep, self.serde)

        for name in names:
            with self._reading(name):
                self._write(name, rewrite)
        if has_dropped:
            upkeep.erase()

    # Open threads

    def _names(self) -> Sequence[str]:
        listed = [info.thread for info in listing_of(self.log).infos(Query(), outline=True)]
        readers = filter(None, map(readers_of(self.log).find, listed))
        return [reader.name for reader in readers if is_saved_thread(reader)]

    def _slot(self, name: str) -> _ThreadSlot:
        with self._lock:
            slot = self._recent[name] = self._slots.setdefault(name, _ThreadSlot())
            self._recent.move_to_end(name)
            if len(self._recent) > THREADS_KEPT_MAX:
                self._recent.popitem(last=False)
            caller = self._callers.get(name)
            if caller and (graph := caller()) and not (slot.app and slot.app.graph is graph):
                slot.app = App(graph)
            return slot

    def _notice_caller(self, config: RunnableConfig) -> None:
        """Every run and update begins by reading a checkpoint, from a method of its graph."""
        if _namespace(config) == ROOT and (graph := calling_graph()):
            with self._lock:
                self._callers[name := _thread_id(config)] = ref(graph)
                self._callers.move_to_end(name)
                if len(self._callers) > _CALLERS_KEPT_MAX:
                    self._callers.popitem(last=False)
            self._slot(name)

    @contextmanager
    def _reading(self, name: str) -> Iterator[SavedThread]:
        slot = self._slot(name)
        with slot.turn:
            if not (slot.thread and slot.thread.is_current()):
                slot.thread = SavedThread(journals_of(self.log), name)
            yield slot.thread

    def _write(self, name: str, record: Callable[[_ThreadSlot, SavedThread], None]) -> None:
        slot = self._slot(name)
        with slot.turn:
            for tries_left in reversed(range(_TRIES_MAX)):
                thread = slot.thread = slot.thread or SavedThread(journals_of(self.log), name)
                try:
                    record(slot, thread)
                    thread.journal.flush()
                    break
                except BaseException as error:
                    slot.thread = None
                    if not (isinstance(error, ThreadBusy) and tries_left):
                        raise
            slot.turn.notify_all()

    # The same for async code. LangGraph reads these signatures, so each is spelled out.

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        self._notice_caller(config)
        return await asyncio.to_thread(self.get_tuple, config)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        matches = self.list(config, filter=filter, before=before, limit=limit)
        while found := await asyncio.to_thread(next, matches, None):
            yield found

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        read = self.get_delta_channel_history
        return await asyncio.to_thread(read, config=config, channels=channels)

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await asyncio.to_thread(self.put, config, checkpoint, metadata, new_versions)

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        await asyncio.to_thread(self.put_writes, config, writes, task_id, task_path)

    async def adelete_thread(self, thread_id: str) -> None:
        await asyncio.to_thread(self.delete_thread, thread_id)

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await asyncio.to_thread(self.copy_thread, source_thread_id, target_thread_id)

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await asyncio.to_thread(self.prune, thread_ids, strategy=strategy)

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await asyncio.to_thread(self.delete_for_runs, run_ids)


def check_compiled(graph: Any) -> Any:
    if not isinstance(graph, Pregel):
        raise InvalidArgument(
            f"That is a {type(graph).__name__}, and no compiled LangGraph app. Pass what "
            "`builder.compile()` returns."
        )
    return graph


def _thread_id(config: RunnableConfig) -> str:
    return str(config["configurable"]["thread_id"])


def _namespace(config: RunnableConfig) -> str:
    return config["configurable"].get("checkpoint_ns") or ROOT


def _config(thread: str, namespace: str, id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread, "checkpoint_ns": namespace, "checkpoint_id": id}}


def _find(checkpoints: Checkpoints, config: RunnableConfig) -> Place | None:
    namespace = _namespace(config)
    place = namespace, get_checkpoint_id(config) or checkpoints.latest.get(namespace, "")
    return place if place in checkpoints else None
