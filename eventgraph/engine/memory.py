"""`ctx.memory`: a task's way to the log's memory.

Each call is a repeatable effect, such as "memory.get". So a task that runs again, and a replay, get
what the first call got. A write carries its idempotency key into memory, which takes each key once:
it can always be tried again, and is never in doubt.

A write expects the version that the task has read or, failing that, the one that an earlier step of
the run got from `get`. If the `MemoryConflict` ends the attempt, the task's read is dropped with
it, so that a retry reads again.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from eventgraph.core.codec.wire import to_json
from eventgraph.core.errors import MemoryConflict, StorageError
from eventgraph.core.events import Extension
from eventgraph.core.state import NOTE
from eventgraph.engine.branches import current_branch
from eventgraph.engine.effects import EffectCall
from eventgraph.engine.host import TaskHost
from eventgraph.engine.own_writes import AGAIN, OVERWRITE, PREFIX
from eventgraph.engine.slots import Slots, token_for
from eventgraph.log.memory.calls import (
    Expected,
    MemoryCalls,
    MemoryItem,
    MemoryRequest,
    Namespace,
    get_request,
    items_of,
    search_request,
    write_request,
)
from eventgraph.log.memory.shared import event_of, read_memory, write_memory
from eventgraph.log.metadata import USER, memory_root


@dataclass
class _KnownItem:
    """What one branch of an attempt knows of an item."""

    version: int | None = None
    read: str | None = None
    """The slot of the read that gave the version."""
    refused: tuple[str, str] | None = None
    """The prefix and the slot of a write that met a conflict, which the next write stands for."""


class TaskMemory(MemoryCalls):
    """Memory as a task has it. The methods that begin with "a" are for async code."""

    def __init__(
        self, host: TaskHost, slots: Slots, thread: str, call: Callable[..., EffectCall]
    ) -> None:
        self._host, self._slots, self._thread, self._call = host, slots, thread, call

    async def aget(self, namespace: Namespace, key: str, default: Any = None) -> Any:
        found = await self.aitem(namespace, key)
        return default if found is None else found.value

    async def aitem(self, namespace: Namespace, key: str) -> MemoryItem | None:
        return next(iter(items_of(await self._aperform(get_request(namespace, key)))), None)

    async def aput(
        self, namespace: Namespace, key: str, value: Any, *, version: Expected = UNSET
    ) -> None:
        await self._aperform(write_request(namespace, key, value, version))

    async def adelete(self, namespace: Namespace, key: str, *, version: Expected = UNSET) -> None:
        await self._aperform(write_request(namespace, key, UNSET, version))

    async def aupdate(
        self, namespace: Namespace, key: str, change: Callable[[Any], Any], default: Any = None
    ) -> Any:
        while True:
            value = change(await self.aget(namespace, key, deepcopy(default)))
            try:
                await self.aput(namespace, key, value)
            except MemoryConflict:
                continue
            return value

    async def asearch(
        self,
        namespace: Namespace,
        text: str | None = None,
        *,
        filter: Mapping[str, Any] | None = None,
        limit: int = 10,
        offset: int = 0,
    ) -> list[MemoryItem]:
        request = search_request(namespace, text, filter, limit, offset)
        return items_of(await self._aperform(request))

    def __repr__(self) -> str:
        return f"<Memory in thread {self._thread!r}>"

    def _perform(self, request: MemoryRequest) -> Any:
        with self._effect(request) as call:
            return call.perform()

    async def _aperform(self, request: MemoryRequest) -> Any:
        with self._effect(request) as call:
            return await call.aperform()

    # Around the effect. This part runs in every attempt, and in a replay.

    @contextmanager
    def _effect(self, request: MemoryRequest) -> Iterator[EffectCall]:
        with (self._writing if request.is_write else self._reading)(request) as call:
            yield call

    @contextmanager
    def _reading(self, request: MemoryRequest) -> Iterator[EffectCall]:
        yield (call := self._new_call(request.verb, partial(self._read, request), request))
        if request.verb == "get":
            seen = self._own(request.arguments)
            seen.version, seen.read = _version_in(call.result), call.slot
        for hit in call.result if request.verb == "search" else ():
            if (seen := self._own(hit)).version is None or seen.refused:
                seen.version, seen.read = hit["version"], call.slot

    @contextmanager
    def _writing(self, request: MemoryRequest) -> Iterator[EffectCall]:
        """A write that is tried again after a conflict is the same write, with the same token."""
        known = self._slots.memory_reads.get(_name(request.arguments), {})
        seen = known.get(current_branch()) or next(reversed(known.values()), None)
        seen, prefix = seen or self._own(request.arguments), self._slots.prefix()
        first = seen.refused[1] if seen.refused and seen.refused[0] == prefix else None
        write = partial(self._write, request, seen.version, first)
        call = self._new_call(request.verb + (AGAIN if first else ""), write, request)
        try:
            yield call
        except MemoryConflict as conflict:
            seen.refused, conflict.stale_read = (prefix, first or call.slot), seen.read
            raise
        seen.refused = seen.read = None
        if seen.version is not None:
            seen.version = call.result

    def _new_call(
        self, name: str, function: Callable[[], Any], request: MemoryRequest
    ) -> EffectCall:
        def perform(**_logged: Any) -> Any:
            try:
                return function()
            except StorageError:  # Only now is there surely a journal: an experiment may have none.
                with self._host.as_parent().journal.breaking_on_outage():
                    raise

        return self._call("plain", PREFIX + name, perform, (), request.arguments, True, Any)

    def _own(self, place: Mapping[str, Any]) -> _KnownItem:
        known = self._slots.memory_reads.setdefault(_name(place), {})
        seen: _KnownItem = known.pop(current_branch(), None) or _KnownItem()
        known[current_branch()] = seen  # The latest comes last.
        return seen

    # Inside the effect.

    def _read(self, request: MemoryRequest) -> Any:
        memory, policy = self._host.as_parent().log.memory, self._host.policy
        own = policy.own_writes.all() if policy and policy.is_experiment else []
        root, namespace = self._root(), request.arguments["namespace"]
        own = [(time, replace(each, namespace=root + each.namespace)) for time, each in own]
        rooted = request.arguments | {"namespace": root + namespace}
        if rooted.get("depth"):
            rooted["depth"] += len(root)
        found = read_memory(memory, request._replace(arguments=rooted), own)
        if root and request.verb == "namespaces":
            found = [each[len(root) :] for each in found]
        elif root:
            found = [each | {"namespace": each["namespace"][len(root) :]} for each in found]
        if request.verb == "get":
            self._note(_name(request.arguments), _version_in(found), self._host.thread.top.step)
        return found

    def _write(self, request: MemoryRequest, seen: int | None, first_slot: str | None) -> int:
        host, name, running = self._host, _name(request.arguments), self._slots.enclosing()
        assert running is not None
        with host.recording(new_work=False):
            token = token_for(host.thread, host.folded, first_slot or running.slot)
            noted, step = self._noted(name)
        token = sha256(f"{token} {name}".encode()).hexdigest()[:32]
        write = event_of(request.arguments, self._thread, token)
        if host.policy and host.policy.is_experiment:
            return host.policy.own_writes.make(write)
        memory = host.as_parent().log.memory
        write = replace(write, namespace=self._root() + write.namespace)
        if request.version is not UNSET:
            version = write_memory(memory, write, request.version)
        elif seen is not None:
            version = write_memory(memory, write, seen)
        else:
            version = write_memory(memory, write, noted, or_own=True, advice=_past_a_read(step))
        if noted is not None:
            self._note(name, version, step)
        return version

    def _root(self) -> list[str]:
        """Where the namespaces of the thread's user lie."""
        return memory_root((self._host.thread.metadata or {}).get(USER))

    def _note(self, name: str, version: int, step: int) -> None:
        """Keep a version for the later steps of this run. The item was read after `step`."""
        host = self._host
        with host.recording(new_work=False):
            if self._noted(name)[0] != version:
                note = [PREFIX + name, f"{host.thread.top.turn_step} {version} {step}"]
                host.record(Extension(NOTE, note, *host.address))

    def _noted(self, name: str) -> tuple[int | None, int]:
        thread = self._host.thread
        match [int(n) for n in thread.notes.get(PREFIX + name, "").split() if n.isdecimal()]:
            case [thread.top.turn_step, version, step]:
                return version, step
        return None, 0


def _past_a_read(step: int) -> str:
    return (
        "The read was in an earlier step, which a retry does not repeat. To read again, fork the "
        f"thread with at={step}, or abandon the run. To overwrite the item, recover with "
        f'fresh="{OVERWRITE}". `memory.update` reads and writes in one step.'
    )


def _name(place: Mapping[str, Any]) -> str:
    return sha256(to_json([place["namespace"], place["key"]])).hexdigest()[:24]


def _version_in(found: list[dict[str, Any]]) -> int:
    return int(found[0]["version"]) if found else 0
