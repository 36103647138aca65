"""The routes of runs. Each run is stored before it is acknowledged, and a worker then takes it.

The request has        On a thread that                  It becomes
an input               has finished                      `submit`
                       is busy                           `submit`, by its `multitask_strategy`
                       asks, failed or was cancelled     `submit`, and the old run is abandoned
`command.resume`       asks                              `submit_resume` with answers
neither                is paused, failed or cancelled    `submit_resume`
an earlier checkpoint  is not busy                       its values are restored, then `submit`
"""

import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal
from urllib.parse import quote, urlencode
from uuid import uuid4

import msgspec
from msgspec import UNSET, Meta, Struct

from eventgraph.core.errors import NothingToRecover, ThreadBusy
from eventgraph.core.state import Thread
from eventgraph.core.status import BROKEN, FINISHED, Status
from eventgraph.core.topology import START
from eventgraph.engine.attaching import AttachedReader
from eventgraph.engine.calls import IfBusy
from eventgraph.engine.options import ClientContext, RunOptions
from eventgraph.engine.sync import Engine
from eventgraph.engine.values import caller_writes
from eventgraph.graph.builder import Replace
from eventgraph.log.access import read_thread, readers_of
from eventgraph.log.log import Log
from eventgraph.log.metadata import STREAMS, VALUE_BYTES_MAX, checked_details
from eventgraph.log.reader import ThreadReader
from eventgraph.log.runs import RunInfo, details_of
from eventgraph.log.views import run_id
from eventgraph.serve import threads
from eventgraph.serve.calls import (
    ApiCall,
    Json,
    Limit,
    NoArguments,
    Offset,
    PositionIds,
    Refusal,
    parse,
    selected,
    unsupported,
)
from eventgraph.serve.streams import LIMITS, EventWording, Mode, ResultWording, parse_event_id
from eventgraph.serve.values import answers_of, is_hosted, writes_of

QUEUED_MAX = 100
"""How many runs may wait their turn on one thread."""
STEPS_MAX = 10_000
"""The highest `recursion_limit` that a client may ask for."""
_NOT_A_SETTING = re.compile(r"workspace|thread_id|checkpoint_(id|ns|map)|(__|langgraph_).*", re.S)
"""Keys of a context that would seem to choose a folder or a place, or reach LangGraph's own."""
_CREDENTIAL = re.compile(
    r"(.*[_-])?((api|access|secret|private)[_-]?keys?|authorization|cookie|credentials?|jwt)"
    r"|(?!.*(page|next|continuation|stop|eos|bos)_?token).*(token|secret|password)"
    r"|.*api_?keys?",
    re.IGNORECASE,
)
"""Names in a request's settings whose text is a secret. `max_tokens` and `session_id` are none."""
_STOP_WAIT_S, _STOP_POLL_S = 30.0, 0.05

Strategy = Literal["reject", "enqueue", "interrupt", "rollback", "steer"]


@dataclass(frozen=True)
class Accepted:
    """A reply that says which run it is about."""

    body: Json
    headers: Mapping[str, str]


@dataclass(frozen=True)
class Followed:
    """A reply that lasts as long as its run."""

    reader: AttachedReader[bytes]
    headers: Mapping[str, str]
    opening: bytes
    heartbeat: bytes
    if_dropped: bytes
    """How it ends if the run is taken out of the queue."""
    on_disconnect: Callable[[], object] | None


class RunConfig(Struct):
    configurable: Json = {}
    recursion_limit: Annotated[int, Meta(ge=1, le=STEPS_MAX)] | None = None
    tags: list[str] = []
    metadata: Json = {}
    run_name: str = ""


class RunCommand(Struct):
    resume: Any = UNSET
    update: Json = {}


class RunSettings(Struct, kw_only=True):
    """What a run and a cron both take. Every run is as durable and resumable as these can ask."""

    input: Json | None = None
    metadata: Json = {}
    stream_mode: Mode | list[Mode] = "values"
    stream_subgraphs: bool = False
    stream_resumable: bool = True
    checkpoint_during: bool = True
    durability: Literal["sync", "async", "exit"] = "sync"


class RunRequest(RunSettings, kw_only=True):
    assistant_id: str
    config: Json = {}
    context: Json = {}
    command: Json = {}
    checkpoint: Json = {}
    checkpoint_id: str | None = None
    multitask_strategy: Strategy | None = None
    if_not_exists: Literal["reject", "create"] = "reject"
    on_disconnect: Literal["continue", "cancel"] = "continue"
    on_completion: Literal["keep"] | None = None
    after_seconds: Annotated[int, Meta(ge=0, le=0)] = 0
    strict_resume: bool = True

    def check_context(self, call: ApiCall) -> None:
        """Join `config.configurable` to `context`, as LangGraph Server does."""
        settings = parse(self.config, RunConfig, "config.").configurable
        implied = ("thread_id", call.path.get("thread_id")), ("checkpoint_ns", "")
        for within, values in ("config.configurable", settings), ("context", self.context):
            for name, value in values.items():
                if value is None or (name, value) in implied:
                    continue
                if call.served.sets_context:
                    instead = "This server sets each run's context itself. Put it in the input."
                    raise unsupported(f"`{within}.{name:.100}`", instead)
                if _NOT_A_SETTING.fullmatch(name):
                    raise unsupported(f"`{within}.{name:.100}`")
        if name := _credential_in(settings | self.context):
            instead = (
                "A run's settings are stored, so that it outlives a restart. Keep secrets on the "
                "server, in its environment or its `context_for`."
            )
            raise unsupported(f"A credential, such as `{name:.100}`,", instead)
        joined = {} if call.served.sets_context else settings | self.context
        self.context = {n: v for n, v in joined.items() if not _NOT_A_SETTING.fullmatch(n)}

    @property
    def details(self) -> Json:
        config = {name: v for name, v in self.config.items() if v and name != "configurable"}
        return {
            **({"config": config} if config else {}),
            **({"context": self.context} if self.context else {}),
            "assistant_id": self.assistant_id,
            "metadata": self.metadata,
            "multitask_strategy": self.multitask_strategy or "enqueue",
            "stream_mode": _modes(self.stream_mode) or ["values"],
            "stream_subgraphs": self.stream_subgraphs,
        }


def _credential_in(settings: Json) -> str:
    """The name under which they hold a secret text, at any depth, or ""."""
    pending: list[tuple[str, Any]] = [("", settings)]
    while pending:
        name, value = pending.pop()
        if isinstance(value, dict):
            pending += (
                (name or (key if _CREDENTIAL.fullmatch(key[-100:]) else ""), item)
                for key, item in value.items()
            )
        elif isinstance(value, list):
            pending += ((name, item) for item in value)
        elif name and value and isinstance(value, str):
            return name
    return ""


def options_for(details: Any) -> RunOptions:
    """What a run's request has asked of its worker."""
    options = RunOptions()
    if isinstance(details, dict) and "assistant_id" in details:
        if context := details.get("context"):
            options["context"] = ClientContext(context)
        if steps := details.get("config", {}).get("recursion_limit"):
            options["max_steps"] = int(steps)
    return options


def _modes(given: Mode | list[Mode]) -> list[Mode]:
    return [given] if isinstance(given, str) else list(dict.fromkeys(given))


# Starting a run.


def _start(call: ApiCall, given: RunRequest) -> tuple[str, int]:
    """Store the run. Gives its thread's name and its position."""
    name = call.name_of(call.path.get("thread_id") or str(uuid4()))
    with call.served.lock_of(name):  # A strategy takes several commits, and clicks come in bursts.
        return name, _store(call, given, name)


def _store(call: ApiCall, given: RunRequest, name: str) -> int:
    engine, thread_id = call.engine(given.assistant_id), call.path.get("thread_id")
    given.check_context(call)
    if len(msgspec.json.encode(given.details)) > VALUE_BYTES_MAX:
        limit = f"A run's `metadata`, `config` and `context` have {VALUE_BYTES_MAX:,} bytes in all."
        raise Refusal(422, f"{limit} Put what is longer in the input.")
    checked_details(given.details)
    command = parse(given.command, RunCommand, "command.")
    if given.input and (command.resume is not UNSET or command.update):
        raise unsupported("`input` beside a `command`", "Put the values in `command.update`.")
    is_optional = thread_id is None or given.if_not_exists == "create"
    reader = readers_of(call.log).find(name) if is_optional else call.thread()
    if reader is None:
        if command.resume is not UNSET or given.checkpoint or given.checkpoint_id:
            raise Refusal(404, "A new thread has no question or checkpoint to go on from.")
        return _submit(call, given, name, None, given.input or command.update)
    thread = reader.fold().thread
    named = threads.AtCheckpoint(checkpoint=given.checkpoint, checkpoint_id=given.checkpoint_id)
    position = named.position(reader)
    is_earlier = position is not None and not threads.is_latest(reader, position)
    if command.resume is not UNSET:
        answers = answers_of(command.resume, reader.thread_at(position) if position else thread)
        return _resume(engine, given, name, thread, answers, command.update)
    if position and is_earlier:
        return _branch(call, given, reader, position, given.input or command.update)
    if given.input is None and not (thread.status in FINISHED or threads.is_busy(thread)):
        return _resume(engine, given, name, thread, None, command.update)
    if given.input is None and not (command.update or _has_new_values(reader, thread)):
        way_out = "To begin another turn, give an `input`, which may be {}."
        raise Refusal(409, f"The thread has no paused run to go on with. {way_out}")
    if given.multitask_strategy == "rollback" and threads.is_busy(thread):
        check_input(call, given.assistant_id, given.input)
        _stop_all(call, reader)
        _roll_back(engine, reader)
        thread = reader.fold().thread
    return _submit(call, given, name, thread, given.input or command.update)


def _has_new_values(reader: ThreadReader, thread: Thread) -> bool:
    """Whether a turn with no input has something to work on, and is no request sent twice."""
    if thread.status not in FINISHED:
        return False
    return not thread.run or threads.checkpoints(reader, thread.position, 1)[0].source == "update"


def _resume(
    engine: Engine, given: RunRequest, name: str, thread: Thread, answers: Json | None, update: Json
) -> int:
    if (owner := thread.top.topology.name) != given.assistant_id:
        raise Refusal(409, f"The thread's unfinished run is one of assistant {owner!r}.")
    _keep_context(given, read_thread(engine.log, name), thread)
    if answers and threads.is_busy(thread) and not update:  # As when two people answer two tasks.
        return _position(engine.log.answer(name, answers).run)
    writes = writes_of(update, thread.top.topology, thread.top)
    state = engine.submit_resume(name, answers=answers, update=writes, details=given.details)
    return _position(state.run)


def _keep_context(given: RunRequest, reader: ThreadReader, thread: Thread) -> None:
    """A request that joins an unfinished turn has that turn's context, unless it brings one."""
    earlier = dict(options_for(details_of(reader, thread.current_run)).get("context", {}))
    given.context = given.context or earlier
    if given.context != earlier and threads.is_busy(thread):
        raise Refusal(409, "The run is under way, so its `context` cannot change.")


def _submit(call: ApiCall, given: RunRequest, name: str, thread: Thread | None, input: Json) -> int:
    engine, strategy = call.engine(given.assistant_id), given.multitask_strategy
    topology = call.served.programs[given.assistant_id].topology
    writes = writes_of(input, topology, thread.top if thread else None)
    is_busy = thread is not None and threads.is_busy(thread)
    asks = thread is not None and thread.status is Status.INTERRUPTED
    if strategy == "reject" and (is_busy or asks):
        raise Refusal(
            409, "The thread has an unfinished run, and `multitask_strategy` is 'reject'."
        )
    if is_busy and any(isinstance(value, Replace) for value in writes.values()):
        raise Refusal(409, "A message cannot be changed or removed while the thread is busy.")
    if thread and len(thread.queue) >= QUEUED_MAX and strategy != "interrupt":
        raise Refusal(429, f"The thread has {QUEUED_MAX} runs waiting, which is the most.")
    is_free = thread is None or thread.status in FINISHED
    if thread and is_busy and strategy == "steer":
        _keep_context(given, read_thread(call.log, name), thread)
    if_busy: IfBusy = "steer" if strategy == "steer" else "enqueue"
    metadata = {"graph_id": topology.name, "assistant_id": topology.name, **call.mark}
    if "thread_id" not in call.path and given.on_completion != "keep":
        metadata[threads.UNLISTED] = True
    state = engine.submit(
        writes,
        thread=name,
        if_busy="refuse" if strategy == "reject" and is_free else if_busy,
        metadata=metadata | ({STREAMS: True} if is_hosted(topology) else {}),
        details=given.details,
    )
    run = _position(state.run)
    if strategy == "interrupt" and state.queued:
        _stop_all(call, read_thread(call.log, name), before=run)
    if thread and not (is_free or is_busy or (asks and strategy in ("enqueue", "steer"))):
        _abandon(engine, name, thread.current_run)
    elif state.queued:
        clear_way(call.served.engines, call.log, name)
    return run


def _branch(
    call: ApiCall, given: RunRequest, reader: ThreadReader, position: int, input: Json
) -> int:
    """A new turn on an earlier checkpoint's values, as when a message is edited or regenerated."""
    engine, then = call.engine(given.assistant_id), reader.thread_at(position).top
    is_at_entry = then.ready == then.topology.edges.get(START) or then.step == then.turn_step
    if not (input or is_at_entry):
        instead = (
            "Give an input too, or choose a checkpoint whose next nodes are the graph's first."
        )
        raise unsupported("Going on from the middle of an earlier turn's `checkpoint`", instead)
    check_input(call, given.assistant_id, input)
    if threads.is_busy(thread := reader.fold().thread) or thread.queue:
        raise Refusal(409, "The thread is busy, so it cannot go back to an earlier `checkpoint`.")
    _abandon(engine, reader.name, thread.current_run)
    threads.restore(engine.log, reader, position)
    return _submit(call, given, reader.name, reader.fold().thread, input)


def check_input(call: ApiCall, assistant_id: str, input: Json | None) -> None:
    """For an input that is submitted later, or only once something is undone for its sake."""
    program = call.served.programs[call.engine(assistant_id).graph.name]
    caller_writes(program, writes_of(input or {}, program.topology, None), ignore_unknown=False)


def _position(run: str | None) -> int:
    assert run is not None
    return int(run[1:])


# Stopping runs.


def clear_way(engines: Mapping[str, Engine], log: Log, name: str) -> None:
    """Abandon a run that has broken off, if a client's run waits behind it."""
    thread = read_thread(log, name).outline().fold().thread
    waits = any(each.details for run, each in thread.queue.items() if run != thread.current_run)
    engine = engines.get(thread.top.topology.name)
    if engine and waits and (thread.status in BROKEN or thread.status in LIMITS):
        _abandon(engine, name, thread.current_run)


def _abandon(engine: Engine, name: str, run: int) -> None:
    with suppress(NothingToRecover, ThreadBusy):  # It has ended, or another has gone on with it.
        engine.abandon(name, run=run_id(run))


def _stop_all(call: ApiCall, reader: ThreadReader, before: float = float("inf")) -> None:
    thread = reader.outline().fold().thread
    for run in *reversed(thread.queue), thread.run:
        if 0 < run < before:
            call.log.cancel(reader.name, run=run_id(run))


def _wait_for_stop(reader: ThreadReader) -> None:
    thread, deadline = reader.outline().fold().thread, time.monotonic() + _STOP_WAIT_S
    while thread.is_cancelling:
        if time.monotonic() > deadline:
            raise Refusal(409, f"The run is cancelled, but has not stopped in {_STOP_WAIT_S:g} s.")
        time.sleep(_STOP_POLL_S)
        reader.outline().fold_on(thread)


def _roll_back(engine: Engine, reader: ThreadReader) -> None:
    """Undo the writes of a cancelled turn, its input among them."""
    _wait_for_stop(reader)
    if (thread := reader.outline().fold().thread).status is Status.CANCELLED:
        marks = threads.checkpoints(reader, thread.position, thread.position)
        turn = next(index for index, mark in enumerate(marks) if mark.source == "input")
        _abandon(engine, reader.name, thread.current_run)
        threads.restore(engine.log, reader, marks[turn + 1].position)


class Cancellation(Struct):
    wait: bool = False
    action: Literal["interrupt", "rollback"] = "interrupt"


def cancel(call: ApiCall, given: Cancellation) -> None:
    reader, run = _run(call)
    thread = reader.outline().fold().thread
    is_undone = given.action == "rollback" and _position(run.id) not in thread.queue
    if is_undone and (thread.queue or not thread.can_cancel(_position(run.id))):
        raise Refusal(409, "Only a run that is under way, with none behind it, can be rolled back.")
    call.log.cancel(reader.name, run=run.id)
    if is_undone:
        _roll_back(threads.engine_of(call, thread), reader)
    elif given.wait:
        _wait_for_stop(reader)
    clear_way(call.served.engines, call.log, reader.name)


# Reading runs.


def _run(call: ApiCall) -> tuple[ThreadReader, RunInfo]:
    reader = call.thread()
    return reader, _info(
        call, reader.name, PositionIds("run", reader.name).position(call.path["run_id"])
    )


def _info(call: ApiCall, name: str, position: int) -> RunInfo:
    for run in call.log.runs(name):
        if run.id == run_id(position):
            return run
    ids = PositionIds("run", name)
    raise ids.unknown(ids.of(position))


def _status(run: RunInfo) -> str:
    if run.error or run.status in LIMITS:
        return "error"
    if run.status in (Status.INTERRUPTED, Status.CANCELLED, Status.ABANDONED):
        return "interrupted"
    if run.status in FINISHED:
        return "success"
    return "running" if run.status in (Status.RUNNING, Status.SLEEPING) else "pending"


def _shown_run(call: ApiCall, name: str, run: RunInfo) -> Json:
    details = run.details or {}
    return {
        "run_id": PositionIds("run", name).of(_position(run.id)),
        "thread_id": call.id_of(name),
        "assistant_id": details.get("assistant_id") or call.log.topology(name).name,
        "created_at": run.created.isoformat(),
        "updated_at": (run.updated or run.created).isoformat(),
        "status": _status(run),
        "metadata": details.get("metadata", {}),
        "kwargs": {name: details.get(name, {}) for name in ("config", "context")},
        "multitask_strategy": details.get("multitask_strategy", "enqueue"),
        "cancel_reason": None,
    }


def get(call: ApiCall, _given: NoArguments) -> Json:
    reader, run = _run(call)
    return _shown_run(call, reader.name, run)


class RunQuery(Struct):
    limit: Limit = 10
    offset: Offset = 0
    status: Literal["pending", "running", "error", "success", "timeout", "interrupted"] | None = (
        None
    )
    select: list[str] = []


def list_all(call: ApiCall, given: RunQuery) -> list[Json]:
    name = call.thread().name
    found = [run for run in reversed(call.log.runs(name)) if given.status in (None, _status(run))]
    page = found[given.offset :][: given.limit]
    return [selected(_shown_run(call, name, run), given.select) for run in page]


def create(call: ApiCall, given: RunRequest) -> Accepted:
    name, run = _start(call, given)
    headers = {"content-location": _path(call, name, run)}
    return Accepted(_shown_run(call, name, _info(call, name, run)), headers)


def wait(call: ApiCall, given: RunRequest) -> Followed:
    return _result(call, *_start(call, given), cancels=given.on_disconnect == "cancel")


def stream(call: ApiCall, given: RunRequest) -> Followed:
    name, run = _start(call, given)
    return _events(call, name, run, given.details, (), cancels=given.on_disconnect == "cancel")


class Joining(Struct):
    cancel_on_disconnect: bool = False


def join(call: ApiCall, given: Joining) -> Followed:
    reader, run = _run(call)
    return _result(call, reader.name, _position(run.id), cancels=given.cancel_on_disconnect)


class StreamJoining(Joining):
    stream_mode: list[Mode] = []
    checkpoint_id: str | None = None


def join_stream(call: ApiCall, given: StreamJoining) -> Followed:
    reader, run = _run(call)
    after = parse_event_id(call.headers.get("last-event-id", ""))
    if after and after[0] > reader.length():
        raise Refusal(422, "Last-Event-ID is the id of no event of this run.")
    if seen := threads.AtCheckpoint(checkpoint_id=given.checkpoint_id).position(reader):
        after = max(after, (seen, 0, 0, 0))
    details = (run.details or {}) | (
        {"stream_mode": given.stream_mode} if given.stream_mode else {}
    )
    cancels = given.cancel_on_disconnect
    return _events(call, reader.name, _position(run.id), details, after, cancels=cancels)


def _path(call: ApiCall, name: str, run: int) -> str:
    """Clients put their own base URL before it, so it has no part of where the app is mounted."""
    return f"/threads/{quote(call.id_of(name), safe='')}/runs/{PositionIds('run', name).of(run)}"


def _result(call: ApiCall, name: str, run: int, *, cancels: bool) -> Followed:
    path = _path(call, name, run)
    return Followed(
        AttachedReader(call.log, name, ResultWording(call.user), run=run_id(run)),
        {"content-type": "application/json", "content-location": path, "location": f"{path}/join"},
        opening=b"",
        heartbeat=b"\n",
        if_dropped=b'{"__error__": {"error": "RunCancelled", "message": "It never began."}}',
        on_disconnect=_canceller(call, name, run) if cancels else None,
    )


def _events(
    call: ApiCall, name: str, run: int, details: Json, after: tuple[int, ...], *, cancels: bool
) -> Followed:
    path, modes = _path(call, name, run), details.get("stream_mode", ["values"])
    about = {"run_id": PositionIds("run", name).of(run), "thread_id": call.id_of(name)}
    wording = EventWording(
        about, run, modes, after, call.user, subgraphs=bool(details.get("stream_subgraphs"))
    )
    again = f"{path}/stream?{urlencode({'stream_mode': modes}, doseq=True)}"
    return Followed(
        AttachedReader(call.log, name, wording, run=run_id(run)),
        {"content-type": "text/event-stream", "content-location": path, "location": again},
        opening=wording.opening(),
        heartbeat=b": heartbeat\n\n",
        if_dropped=b"event: end\ndata: null\n\n",
        on_disconnect=_canceller(call, name, run) if cancels else None,
    )


def _canceller(call: ApiCall, name: str, run: int) -> Callable[[], None]:
    def cancel_if_going() -> None:
        if threads.is_busy(read_thread(call.log, name).outline().fold().thread):
            call.log.cancel(name, run=run_id(run))
            clear_way(call.served.engines, call.log, name)

    return cancel_if_going
