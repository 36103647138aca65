"""The routes of threads: their metadata, state, history, edits and copies, and their mail.

A checkpoint is the position of an input, a step or an update. If runs stopped there, it is the
position of the last stop instead, so that it tells one question from the next. That of a rewind
lies past its files.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Annotated, Any, Literal, NamedTuple
from uuid import uuid4

from msgspec import UNSET, Meta, Struct

from eventgraph.core import events as ev
from eventgraph.core.errors import UnknownThread, suggest
from eventgraph.core.rules import Condition, Reroute, route_step
from eventgraph.core.state import Thread
from eventgraph.core.status import FINISHED, Status
from eventgraph.core.topology import END, START, Topology
from eventgraph.engine.sync import Engine
from eventgraph.engine.updates import ReroutingUpdate
from eventgraph.log.access import journals_of, listing_of, readers_of
from eventgraph.log.log import Log
from eventgraph.log.metadata import plain_metadata, terms_of
from eventgraph.log.reader import ThreadReader
from eventgraph.log.rewinds import events_to_go_back
from eventgraph.log.store import Query
from eventgraph.log.views import ThreadInfo, checkpoint_id, run_id, to_time
from eventgraph.serve.calls import (
    ApiCall,
    Json,
    Limit,
    NoArguments,
    Offset,
    Order,
    PositionIds,
    Refusal,
    given_metadata,
    has_all,
    parse,
    selected,
    shown_metadata,
    unsupported,
)
from eventgraph.serve.streams import LIMITS, shown_fault
from eventgraph.serve.values import questions_of, values_of, writes_of

UNLISTED = "eventgraph.unlisted"
"""The metadata of a thread that was made for a run with none. No search finds it."""
_WINDOW_EVENTS = 64


def status_of(status: Status, *, is_shelved: bool = False) -> str:
    if status is Status.FAILED or status in LIMITS:
        return "error"
    if status is Status.INTERRUPTED:
        return "interrupted"
    return "idle" if status in FINISHED or status is Status.CANCELLED or is_shelved else "busy"


def is_busy(thread: Thread) -> bool:
    """Whether it goes on without a person. One that has just been answered does."""
    is_answered = thread.status is Status.INTERRUPTED and thread.released is None
    return not thread.shelved and (is_answered or status_of(thread.status) == "busy")


# Checkpoints.


class _Mark(NamedTuple):
    position: int
    source: str
    time: str


class CheckpointName(Struct):
    checkpoint_id: str | None = None
    thread_id: str | None = None
    checkpoint_ns: Literal[""] = ""


class AtCheckpoint(Struct, kw_only=True):
    checkpoint: Json = {}
    checkpoint_id: str | None = None

    def position(self, reader: ThreadReader) -> int | None:
        named = parse(self.checkpoint, CheckpointName, "checkpoint.").checkpoint_id
        if not (id := named or self.checkpoint_id):
            return None
        ids = PositionIds("checkpoint", reader.name)
        if (position := ids.position(id)) > reader.length():
            raise ids.unknown(id)
        return position


def checkpoints(reader: ThreadReader, until: int, count: int) -> list[_Mark]:
    """The latest so many up to that position, newest first. Only the thread's end is read."""
    window = _WINDOW_EVENTS
    while True:
        start, marks = max(until - window, 0), list[_Mark]()
        for entry in islice(reader.outline().entries(start), until - start):
            event, time = entry.event, entry.time.isoformat()
            if entry.position == 1:
                marks.append(_Mark(1, "input", time))
            elif isinstance(event, ev.Released | ev.FilesRestored) and marks:
                marks[-1] = marks[-1]._replace(position=entry.position)
            elif isinstance(event, ev.Updated | ev.Abandoned):
                marks.append(_Mark(entry.position, "update", time))
            elif isinstance(event, ev.TurnStarted | ev.StepCommitted) and event.scope == ev.TOP:
                source = "input" if isinstance(event, ev.TurnStarted) else "loop"
                marks.append(_Mark(entry.position, source, time))
        if len(marks) >= count or not start:
            return marks[::-1][:count]
        window *= 8


def is_latest(reader: ThreadReader, position: int) -> bool:
    return position >= checkpoints(reader, reader.length(), 1)[0].position


def _checkpoint(call: ApiCall, reader: ThreadReader, position: int) -> Json:
    id = PositionIds("checkpoint", reader.name).of(position)
    return {"thread_id": call.id_of(reader.name), "checkpoint_ns": "", "checkpoint_id": id}


def _shown_state(call: ApiCall, reader: ThreadReader, thread: Thread, marks: list[_Mark]) -> Json:
    """`marks` are its checkpoint and that one's parent."""
    mark, is_blank = marks[0], marks[0].position == 1
    tasks = [] if is_blank else _tasks(call, thread, mark)
    run = {"run_id": PositionIds("run", reader.name).of(thread.run)} if thread.run else {}
    return {
        "values": {} if is_blank else values_of(thread.top),
        "next": [task["name"] for task in tasks],
        "tasks": tasks,
        "interrupts": [each for task in tasks for each in task["interrupts"]],
        "checkpoint": _checkpoint(call, reader, mark.position),
        "parent_checkpoint": _checkpoint(call, reader, marks[1].position) if marks[1:] else None,
        "metadata": {"source": mark.source, "step": -1 if is_blank else thread.step, **run},
        "created_at": mark.time,
    }


def _tasks(call: ApiCall, thread: Thread, mark: _Mark) -> list[Json]:
    frame, end = thread.top, thread.released
    questions = questions_of(thread) if thread.status is Status.INTERRUPTED else []
    unfinished = [(node, task) for (node, _), task in frame.in_order() if not task.result]
    failures = {node: task.failure for node, task in unfinished if end and end.error}
    names = [] if frame.ending else [node for node, _ in unfinished] or frame.next_nodes
    return [
        {
            "id": f"{name}:{mark.position}",
            "name": name,
            "error": str(shown_fault(fault, call.user)) if (fault := failures.get(name)) else None,
            "interrupts": [shown for waiting, shown in questions if waiting.path[0] == name],
            "checkpoint": None,
            "state": None,
            "result": None,
        }
        for name in dict.fromkeys(names)
    ]


# Threads.


def _shown_thread(call: ApiCall, reader: ThreadReader) -> Json:
    folded = reader.fold()
    thread, first = folded.thread, next(reader.outline().entries())
    born = next(reader.outline().entries(reader.row.base)) if reader.row.base else first
    status = "busy" if is_busy(thread) else status_of(thread.status, is_shelved=thread.shelved)
    mark, updated = checkpoints(reader, thread.position, 1)[0], to_time(folded.time_us).isoformat()
    return {
        "thread_id": call.id_of(reader.name),
        "created_at": born.time.isoformat(),
        "updated_at": updated,
        "state_updated_at": mark.time,
        "metadata": shown_metadata(plain_metadata(thread.metadata)),
        "status": status,
        "values": None if mark.position == 1 else values_of(thread.top),
        "interrupts": {
            t["id"]: t["interrupts"] for t in _tasks(call, thread, mark) if t["interrupts"]
        },
        "config": {},
        "context": {},
    }


class ThreadRequest(Struct):
    thread_id: str | None = None
    metadata: Json = {}
    if_exists: Literal["raise", "do_nothing"] = "raise"


def create(call: ApiCall, given: ThreadRequest) -> Json:
    name, metadata = call.name_of(given.thread_id or str(uuid4())), given_metadata(given.metadata)
    if readers_of(call.log).find(name) is None:
        engines = call.served.engines
        only = next(iter(engines)) if len(engines) == 1 else None
        engine = engines.get(str(metadata.get("graph_id", only)), call.served.unassigned)
        engine.set_metadata(name, metadata | call.mark)
    elif given.if_exists == "raise":
        raise Refusal(409, f"Thread {given.thread_id!r} exists already.")
    return _shown_thread(call, call.thread(call.id_of(name)))


def get(call: ApiCall, _given: NoArguments) -> Json:
    return _shown_thread(call, call.thread())


class ThreadChange(Struct):
    metadata: Json = {}


def update(call: ApiCall, given: ThreadChange) -> Json | None:
    call.log.set_metadata(call.thread().name, given_metadata(given.metadata))
    is_minimal = "return=minimal" in call.headers.get("prefer", "")
    return None if is_minimal else get(call, NoArguments())


def delete(call: ApiCall, _given: NoArguments) -> None:
    reader = call.thread()
    if is_busy(thread := reader.outline().fold().thread):
        for run in *reversed(thread.queue), thread.run:
            call.log.cancel(reader.name, run=run_id(run))
    for schedule in call.log.schedules():  # Or its next tick would make the thread again.
        if schedule.thread == reader.name:
            call.log.remove_schedule(schedule.name)
    call.log.delete(reader.name)


def copy(call: ApiCall, _given: NoArguments) -> Json:
    new = str(uuid4())
    if UNLISTED in call.log.fork(call.thread().name, to=call.name_of(new)).metadata:
        call.log.set_metadata(call.name_of(new), {UNLISTED: None})
    return _shown_thread(call, call.thread(new))


class ThreadCriteria(Struct):
    metadata: Json = {}
    values: Json = {}
    status: Literal["idle", "busy", "interrupted", "error"] | None = None
    ids: Annotated[list[str], Meta(max_length=1000)] | None = None


class ThreadSearch(ThreadCriteria):
    limit: Limit = 10
    offset: Offset = 0
    sort_by: Literal["thread_id", "status", "created_at", "updated_at", "state_updated_at"] = (
        "updated_at"
    )
    sort_order: Order = "desc"
    select: list[str] = []


def _matches(call: ApiCall, given: ThreadCriteria) -> Iterator[ThreadInfo]:
    """Most recently updated first."""
    query = Query(metadata=terms_of(given_metadata(given.metadata) | call.mark))
    for info in listing_of(call.log).infos(query, outline=True):
        id = call.id_of(info.thread)
        is_shown = info.thread.startswith(call.prefix) and not info.delegated_by and "/" not in id
        is_named = UNLISTED not in info.metadata if given.ids is None else id in given.ids
        if is_shown and is_named and has_all(info.metadata, given.metadata):
            with suppress(UnknownThread):  # It has been deleted meanwhile.
                if _has_state(call, info, given):
                    yield info


def _has_state(call: ApiCall, info: ThreadInfo, given: ThreadCriteria) -> bool:
    status = status_of(info.status)
    if given.status and status == "busy" and info.forked_from:
        thread = readers_of(call.log).reader(info.thread).outline().fold().thread
        status = status_of(info.status, is_shelved=thread.shelved)
    if given.status not in (None, status):
        return False
    reader = readers_of(call.log).reader(info.thread) if given.values else None
    return reader is None or has_all(values_of(reader.fold().thread.top), given.values)


def search(call: ApiCall, given: ThreadSearch) -> list[Json]:
    found, page = _matches(call, given), []
    if (given.sort_by, given.sort_order) != ("updated_at", "desc"):
        field = given.sort_by.partition("_")[0]

        def key(info: ThreadInfo) -> Any:
            if field == "state":
                reader = readers_of(call.log).find(info.thread)
                return checkpoints(reader, reader.length(), 1)[0].time if reader else ""
            return status_of(info.status) if field == "status" else getattr(info, field)

        found = iter(sorted(found, key=key, reverse=given.sort_order == "desc"))
    for info in islice(found, given.offset, given.offset + given.limit):
        if reader := readers_of(call.log).find(info.thread):
            page.append(selected(_shown_thread(call, reader), given.select))
    return page


def count(call: ApiCall, given: ThreadCriteria) -> int:
    return sum(1 for _ in _matches(call, given))


# State.


class StateQuery(AtCheckpoint):
    subgraphs: bool = False
    select: list[str] = []


def state(call: ApiCall, given: StateQuery) -> Json:
    reader, given.checkpoint_id = call.thread(), call.path.get("checkpoint_id", given.checkpoint_id)
    position = given.position(reader)
    thread = reader.thread_at(position) if position else reader.fold().thread
    if given.subgraphs and len(thread.frames) > 1:
        raise unsupported("`subgraphs`, inside one,", "Its questions are among its node's.")
    marks = checkpoints(reader, thread.position, 2)
    return selected(_shown_state(call, reader, thread, marks), given.select)


class HistoryQuery(Struct):
    limit: Limit = 10
    before: str | Json | None = None
    metadata: Json = {}
    checkpoint: Json = {}
    select: list[str] = []


def history(call: ApiCall, given: HistoryQuery) -> list[Json]:
    reader, before = call.thread(), given.before or {}
    before = {"checkpoint_id": before} if isinstance(before, str) else before
    end = AtCheckpoint(checkpoint=before.get("configurable", before)).position(reader)
    until = end or AtCheckpoint(checkpoint=given.checkpoint).position(reader) or reader.length()
    marks = checkpoints(reader, until, until if given.metadata else given.limit + 2)
    if len(marks) == 1:
        return []  # Nothing has happened to it.
    marks = marks[bool(end) :]
    states = (
        _shown_state(call, reader, reader.thread_at(mark.position), marks[index : index + 2])
        for index, mark in enumerate(marks)
    )
    found = (each for each in states if has_all(each["metadata"], given.metadata))
    return [selected(each, given.select) for each in islice(found, given.limit)]


class StateEdit(AtCheckpoint):
    values: Json = {}
    as_node: str | None = None


def update_state(call: ApiCall, given: StateEdit) -> Json:
    reader = call.thread()
    thread, position = reader.fold().thread, given.position(reader)
    if position and not is_latest(reader, position):
        instead = "Start a run from that checkpoint, or update the latest."
        raise unsupported("An update at an earlier `checkpoint`", instead)
    if is_busy(thread):
        raise Refusal(409, "The thread is busy. Wait for its run, or cancel it.")
    writes = writes_of(given.values, thread.top.topology, thread.top)
    engine = engine_of(call, thread)
    if given.as_node == END:  # As an inbox marks a question as resolved.
        if writes:
            raise unsupported(f"`values` with an `as_node` of {END!r}", "Update the values first.")
        if thread.status not in FINISHED:
            engine.abandon(reader.name, run=run_id(thread.current_run))
    else:
        reroute = _as_node(thread, given.as_node) if given.as_node else None
        engine.update_state(reader.name, ReroutingUpdate(writes, reroute))
    checkpoint = _checkpoint(call, reader, checkpoints(reader, reader.length(), 1)[0].position)
    return {"checkpoint": checkpoint, "configurable": checkpoint}


def _as_node(thread: Thread, node: str) -> Reroute:
    """What follows that node comes next. Only a pause between two steps can change course."""
    frame = thread.top

    def reroute(topology: Topology, condition: Condition) -> ev.Rerouting | None:
        if node != START and node not in topology.nodes:
            hint = suggest(node[:100], topology.nodes)
            raise Refusal(422, f"`as_node` names no node of the graph: {node!r:.100}. {hint}")
        new = ev.Rerouting(**route_step(frame, [ev.TaskCompleted(node)], condition))
        if thread.status in FINISHED:
            if new.next and new.next != topology.edges.get(START):
                instead = "The thread has finished, so its next run begins at the graph's start."
                raise unsupported(f"An `as_node` that leads to {new.next[0]!r}", instead)
            return None
        if new.next == frame.ready:
            return None
        if frame.tasks or topology.is_workflow:
            instead = f"Answer its question, or end the run with an `as_node` of {END!r}."
            raise unsupported("An `as_node` that skips a step which has begun", instead)
        return new

    return reroute


def engine_of(call: ApiCall, thread: Thread) -> Engine:
    if engine := call.served.engines.get(thread.top.topology.name):
        return engine
    way_out = "Run an assistant on it first, or create it with a `graph_id`."
    raise Refusal(409, f"The thread has none of this server's graphs. {way_out}")


def restore(log: Log, reader: ThreadReader, position: int) -> None:
    """Take the channels, and any workspace, back to there. The log keeps what came since."""
    journal, then = journals_of(log).open(reader.name), reader.thread_at(position)
    if journal.status not in FINISHED:
        raise Refusal(409, "Another run has begun on the thread. Nothing was undone.")
    for name, spec in journal.thread.top.topology.channels.items():
        if then.top.topology.channels.get(name, spec) != spec:
            raise Refusal(409, f"The channel {name!r} has changed its type since that checkpoint.")
    if journal.thread.workspace:
        from eventgraph.workspace.restoring import rewind_journal  # Not every system has them.

        at = checkpoint_id(reader.name, position)
        rewind_journal(log, journal, at, keep_edits=True, workspace=None)
        return
    for event in list(events_to_go_back(reader, then, journal.thread)):
        journal.record(event)
    journal.flush()


class MailQuery(Struct):
    topic: str | None = None


def mail(call: ApiCall, given: MailQuery) -> Json:
    """A webhook. The body is the message."""
    name, key = call.thread().name, call.headers.get("idempotency-key")
    if call.body is UNSET:
        raise Refusal(422, "Send the message as the body, in JSON.")
    return {"stored": call.log.send(name, call.body, given.topic, key=key)}
