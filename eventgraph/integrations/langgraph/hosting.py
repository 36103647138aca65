"""`host`: a compiled LangGraph app as a graph of ours.

Each of our steps runs one superstep, with LangGraph's own loop, in a task named after its node.
So a node that has finished never runs again, and the effects inside one are those of its task.

The app's input and output keys are channels, and nothing else holds their values. A caller's write
goes through the app's reducer. A task writes how the superstep changed them. The rest of the
checkpoint, such as which nodes are due, is a note of the thread. There are two notes, which steps
write by turns, so a task that runs again finds the one that it first read.

A superstep that is interrupted commits, with the writes of its other nodes in the note. The next
task asks the questions, and gives LangGraph the answers. `carrying` stops repeated work.

An `@entrypoint` is an app of one node. Its argument and its result are channels of their own.
"""

import asyncio
import json
import re
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Annotated, Any, Self
from uuid import NAMESPACE_OID, uuid5

import langgraph.types
from langchain_core.messages import AIMessageChunk, BaseMessage
from langgraph.channels import (
    BinaryOperatorAggregate,
    DeltaChannel,
    EphemeralValue,
    Topic,
    UntrackedValue,
)
from langgraph.channels.base import MISSING  # type: ignore[attr-defined]
from langgraph.checkpoint.base import WRITES_IDX_MAP, empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT
from langgraph.graph.state import CompiledStateGraph
from langgraph.managed.base import ManagedValue
from langgraph.managed.is_last_step import IsLastStepManager, RemainingStepsManager

from eventgraph.agents.notes import change_note, read_note
from eventgraph.core.channels import diff, patch
from eventgraph.core.codec.shapes import Shape
from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import NAMED, Mismatch, Reading, Wire, identical, tagged, to_json
from eventgraph.core.errors import InvalidArgument, InvalidGraph
from eventgraph.core.events import TOP, Drew
from eventgraph.core.rules import STEPS_PER_CALL
from eventgraph.core.state import REPLAYED
from eventgraph.core.topology import END, START
from eventgraph.engine.context import Context, host_of
from eventgraph.engine.jsondata import to_data
from eventgraph.engine.options import ClientContext
from eventgraph.graph.builder import Channel, Command, Graph, set_origin
from eventgraph.integrations.langgraph.apps import RUNNER, type_name
from eventgraph.integrations.langgraph.carrying import CarriedEffects, FinishedTasks
from eventgraph.integrations.langgraph.checkpoints import ROOT
from eventgraph.integrations.langgraph.messages import MARK
from eventgraph.integrations.langgraph.saver import check_compiled
from eventgraph.integrations.langgraph.sharing import change, changed
from eventgraph.integrations.langgraph.values import GuardedSerializer, decode, encode
from eventgraph.log.metadata import STREAMS

ENTRY, PARALLEL = "(input)", "(parallel)"
"""The nodes that begin a turn, and that run a superstep of several of the app's nodes."""

INPUT, OUTPUT = "input", "output"
"""The channels of an app that takes and gives one value, as an `@entrypoint` does."""

_IS_RESUMING = "__pregel_resuming"
"""If LangGraph took each superstep for a resume, a subgraph that keeps its state would not run."""
_CHANGE = "change"
_IDS_SLOT = "message_ids:0"
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_RUNS_KEPT_MAX = 1024
_STREAMING = {"stream_mode": ["messages", "custom"], "subgraphs": True}
_SERDE = GuardedSerializer()


def host(compiled: Any, *, name: str | None = None) -> Graph:
    """The app as a graph for an `Engine`, with the same input and values.

    Its interrupts are the thread's questions, and a call's `context` is the app's. Its own
    checkpointer is not used. `name`, by which workers know it, is by default the app's. An
    `@entrypoint` takes its argument from the channel "input", and gives its result in "output".
    """
    app = _HostedApp(check_compiled(compiled))
    specs = {key: compiled.channels[key] for key in app.keys}
    if app.is_function:
        specs = {INPUT: compiled.channels[START], OUTPUT: compiled.channels[END]}
    graph = Graph(
        {key: _channel(spec) for key, spec in specs.items()},
        name=name or (app.nodes[0] if app.is_function else compiled.name),
        max_steps=app.max_steps,
    )
    set_origin(graph, RUNNER, *(node.bound for node in compiled.nodes.values()))
    task = app.run_async if _needs_async(compiled) else app.run
    before, after = compiled.interrupt_before_nodes, compiled.interrupt_after_nodes
    for node in ENTRY, *app.nodes, PARALLEL:
        is_own = node in app.nodes
        graph.add_node(
            node,
            task,
            interrupt_before=is_own and (before == "*" or node in before),
            interrupt_after=is_own and (after == "*" or node in after),
        )
    graph.add_edge(START, ENTRY)
    return graph


def _needs_async(compiled: Any) -> bool:
    """Whether a node or a tool has no sync form. Where both exist, the sync one is used."""
    for node in compiled.nodes.values():
        for each in node.bound, *getattr(node.bound, "tools_by_name", {}).values():
            is_async = getattr(each, "afunc", None) or getattr(each, "coroutine", None)
            if is_async and getattr(each, "func", None) is None:
                return True
        if any(hasattr(inner, "nodes") and _needs_async(inner) for inner in node.subgraphs):
            return True
    return False


# Channels


@dataclass(frozen=True)
class _Outcome:
    """A task's write: a change to the stored value, which no reducer of the app sees again."""

    op: str
    operand: Wire


class _AppValue(Shape):
    def __init__(self, name: str) -> None:
        self.name = name

    def encode(self, value: Any, depth: int = 0) -> Wire:
        if isinstance(value, _Outcome):
            return tagged(NAMED, [f"{_CHANGE} {value.op}", value.operand])
        try:
            return encode(_SERDE, value)
        except TypeError as error:
            raise Mismatch(f"LangGraph cannot serialize it ({error})") from error

    def decode(self, wire: Wire, reading: Reading) -> Any:
        match wire:
            case {"$": "as", "v": [str(name), operand]} if name.startswith(_CHANGE):
                return _Outcome(name.partition(" ")[2], operand)
        reading.shareable = False
        return decode(_SERDE, wire)


def _reduces(spec: Any) -> bool:
    return isinstance(spec, BinaryOperatorAggregate | DeltaChannel | Topic)


def _lasts_one_step(spec: Any) -> bool:
    return isinstance(spec, EphemeralValue) or (isinstance(spec, Topic) and not spec.accumulate)


def _channel(spec: Any) -> Channel:
    def langgraph_reducer(old: Any, new: Any) -> Any:
        if isinstance(new, _Outcome):
            if new.op == "append":
                return old + decode(_SERDE, new.operand)
            base = None if new.op == "overwrite" else encode(_SERDE, old)
            return decode(
                _SERDE,
                changed(base, new.operand)
                if new.op == "edit"
                else patch(base, new.op, new.operand),
            )
        if not _reduces(spec):
            return new
        known = to_json([encode(_SERDE, old), encode(_SERDE, new)]).decode()
        channel = spec.from_checkpoint(MISSING) if old is None else spec.from_checkpoint(old)
        channel.update([new])
        value = channel.get() if channel.is_available() else None
        return _with_steady_ids(value, known, names_all=isinstance(spec, DeltaChannel))

    declared: Any = Annotated[Any, _AppValue(type_name(spec))]
    return Channel(declared, reducer=langgraph_reducer, initial=None)


def _with_steady_ids(value: Any, known: str, *, names_all: bool) -> Any:
    """Replace the random ids that a reducer has just given to messages, so that a replay agrees."""
    if type(value) is not list:
        return value
    given, seed = set(_UUID.findall(known)), uuid5(NAMESPACE_OID, known)
    for index, item in enumerate(value):
        is_new = isinstance(item, BaseMessage) and item.id not in given
        if is_new and (names_all if item.id is None else _UUID.fullmatch(item.id)):
            item.id = str(uuid5(seed, str(index)))
    return value


class _RunValue(UntrackedValue[Any]):
    """An untracked channel that keeps its value from one superstep of a run to the next."""

    kept: dict[str, Any]

    def from_checkpoint(self, checkpoint: Any) -> Self:
        channel = super().from_checkpoint(checkpoint)
        channel.kept = self.kept
        channel.value = self.kept.get(self.key, channel.value)
        return channel

    def copy(self) -> Self:
        channel = super().copy()
        channel.kept = {}
        return channel

    def update(self, values: Any) -> bool:
        if values:
            self.kept[self.key] = values[-1]
        return super().update(values)


def _counting(spec: Any, steps_left: int) -> Any:
    """`RemainingSteps` and `IsLastStep` by our count: LangGraph's starts anew in each task."""
    if spec is not RemainingStepsManager and spec is not IsLastStepManager:
        return spec

    class Counted(ManagedValue[int]):
        @staticmethod
        def get(scratchpad: object) -> int:
            return steps_left if spec is RemainingStepsManager else steps_left == 1

    return Counted


# Tasks


class _HostedApp:
    def __init__(self, compiled: Any) -> None:
        self.compiled = compiled
        self.is_function = not isinstance(compiled, CompiledStateGraph)
        gives_one_value = isinstance(compiled.output_channels, str)
        if compiled.output_channels != END if self.is_function else gives_one_value:
            raise InvalidArgument(
                "Only an entrypoint, or a StateGraph whose state has keys, can be hosted. Give "
                "this app a Saver."
            )
        self.keys = [] if self.is_function else _public_keys(compiled.builder)
        self.brief_keys = [key for key in self.keys if _lasts_one_step(compiled.channels[key])]
        self.nodes = [node for node in compiled.nodes if node != START]
        self.max_steps: int | None = (compiled.config or {}).get("recursion_limit")
        self._untracked: OrderedDict[str, dict[str, Any]] = OrderedDict()

    def run(self, state: Any, ctx: Context) -> Command:
        step = _Superstep(self, ctx)
        if not step.is_ours:
            return Command(goto=END)
        if step.streams:
            for part in step.app.stream(step.input(), step.config, **step.options | _STREAMING):
                step.relay(*part)
        else:
            step.app.invoke(step.input(), step.config, **step.options)
        return step.outcome()

    async def run_async(self, state: Any, ctx: Context) -> Command:
        step = _Superstep(self, ctx)
        if not step.is_ours:
            return Command(goto=END)
        if step.streams:
            parts = step.app.astream(step.input(), step.config, **step.options | _STREAMING)
            async for part in parts:
                step.relay(*part)
        else:
            await step.app.ainvoke(step.input(), step.config, **step.options)
        return step.outcome()

    def for_step(self, ctx: Context, saver: InMemorySaver, taken: int, *, begins_run: bool) -> Any:
        """A copy of the app that stops only where it is told to, `taken` steps into a turn."""
        limit = self.max_steps or STEPS_PER_CALL
        left = limit - taken % limit
        channels = {key: _counting(spec, left) for key, spec in self.compiled.channels.items()}
        if untracked := [key for key, spec in channels.items() if type(spec) is UntrackedValue]:
            earlier = self._untracked.pop(ctx.thread, {})
            kept = self._untracked[ctx.thread] = {} if begins_run else earlier
            if len(self._untracked) > _RUNS_KEPT_MAX:
                self._untracked.popitem(last=False)
            for key in untracked:
                channels[key] = channel = _RunValue(channels[key].typ, channels[key].guard)
                channel.key, channel.kept = key, kept
        app = copy(self.compiled)
        app.checkpointer, app.channels = saver, channels
        app.interrupt_before_nodes = app.interrupt_after_nodes = ()
        return app


def _public_keys(builder: Any) -> list[str]:
    declared = [*builder.schemas[builder.input_schema], *builder.schemas[builder.output_schema]]
    return [
        key
        for key in dict.fromkeys(declared)
        if key in builder.channels and not isinstance(builder.channels[key], UntrackedValue)
    ]


class _AsStored(SerializerProtocol):
    """Lets the superstep's saver hold values in their stored form."""

    def dumps_typed(self, obj: Any) -> tuple[str, Any]:
        return "stored", encode(_SERDE, obj)

    def loads_typed(self, data: tuple[str, Any]) -> Any:
        return decode(_SERDE, data[1])


class _StepSaver(InMemorySaver):
    """Holds one superstep, and tells `finished` of each of the root's tasks but the `only` one."""

    def __init__(self, finished: FinishedTasks, only: str | None) -> None:
        super().__init__(serde=_AsStored())
        self._finished, self._only = finished, only
        self.paths: dict[str, str] = {}
        """By task. A delta channel takes parallel writes in the order of their paths."""

    def put_writes(
        self, config: Any, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self.restore_writes(config, writes, task_id, task_path)
        channels = {channel for channel, _ in writes}
        has_finished = channels - WRITES_IDX_MAP.keys() and not channels & {ERROR, INTERRUPT}
        is_roots = config["configurable"]["checkpoint_ns"] == ROOT
        if has_finished and is_roots and task_id != self._only and START not in task_path:
            self._finished.add(task_id, [task_path, encode(_SERDE, list(writes))])

    async def aput_writes(
        self, config: Any, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        await asyncio.to_thread(self.put_writes, config, writes, task_id, task_path)

    def restore_writes(self, config: Any, writes: Any, task_id: str, task_path: str) -> None:
        self.paths[task_id] = task_path
        super().put_writes(config, writes, task_id, task_path)


class _Superstep:
    """One task: a saver is filled from the thread, LangGraph runs, and the saver is read."""

    def __init__(self, hosted: _HostedApp, ctx: Context) -> None:
        task_host = host_of(ctx)
        if task_host.address[2] != TOP:
            raise InvalidGraph(
                "A hosted app cannot be a subgraph. Make it a subagent, or put the graph around it "
                "in LangGraph."
            )
        self._hosted, self._ctx = hosted, ctx
        self._note, self._free_key = _latest_note(ctx)
        self.is_ours = ctx.node in (ENTRY, PARALLEL) or len(self._note["next"]) == 1
        """False for the tasks that only stand for their nodes in a parallel superstep."""
        if not self.is_ours:
            return
        self._cells = cells = task_host.committed.cells
        self._values = {key: cells[key].value for key in hosted.keys if cells[key].version}
        done = {} if ctx.node == ENTRY else self._note
        self._effects = CarriedEffects(ctx, done.get("effects", []), done.get("waits", []))
        self._finished = FinishedTasks(ctx, self._effects)
        self._saver = _StepSaver(self._finished, self._note.get("only"))
        begins_run = ctx.node == ENTRY or bool(self._note["questions"])
        self._taken: int = done.get("taken", 0)
        self.app = hosted.for_step(ctx, self._saver, self._taken, begins_run=begins_run)
        # LangGraph copies `configurable` into its checkpoints, so no other context may go there.
        settings = ctx.context if isinstance(ctx.context, ClientContext) else {}
        self.config: Any = {"configurable": {**settings, "thread_id": ctx.thread}}
        stop = "interrupt_before" if ctx.node == ENTRY else "interrupt_after"
        self.options = {"context": ctx.context, stop: "*", "durability": "sync"}
        self.streams = STREAMS in (task_host.thread.metadata or ())

    def relay(self, _namespace: tuple[str, ...], mode: str, data: Any) -> None:
        """Make progress of a piece of a model's reply, or of what a node gave its stream writer."""
        if mode == "custom":
            self._ctx.progress({"custom": to_data(data)})
        elif isinstance(chunk := data[0], AIMessageChunk):
            fields = {key: value for key, value in to_data(chunk).items() if value}
            self._ctx.progress({"chunk": fields, "node": data[1].get("langgraph_node")})

    def input(self) -> Any:
        if self._ctx.node == ENTRY:
            self._load()
            return self._argument() if self._hosted.is_function else self._brief_input()
        questions = self._note["questions"]
        answers = {id: self._ctx.interrupt(question) for id, question in _asked(questions)}
        self._load()
        if answers:
            return langgraph.types.Command(resume=answers)
        self.config["configurable"][_IS_RESUMING] = False
        return None

    def _brief_input(self) -> dict[str, Any]:
        """The caller's writes to channels that LangGraph empties as a turn begins."""
        seen = self._note.get("versions", {})
        return {
            key: decode(_SERDE, self._cells[key].value)
            for key in self._hosted.brief_keys
            if self._cells[key].version > seen.get(key, 0)
        }

    def _argument(self) -> Any:
        if (given := self._cells[INPUT].value) is None:
            raise InvalidArgument(f"An entrypoint needs an argument: run({{{INPUT!r}: ...}}).")
        return decode(_SERDE, given)

    def _load(self) -> None:
        stored = self._note.get("checkpoints") or [
            [ROOT, None, encode(_SERDE, empty_checkpoint()), {"step": -2}, []]
        ]
        for namespace, parent, fields, metadata, writes in stored:
            checkpoint = decode(_SERDE, fields)
            versions = checkpoint["channel_versions"]
            if namespace == ROOT:
                for key, value in self._values.items():
                    has_reducer = _reduces(self.app.channels[key])
                    if value is not None or not (has_reducer or key in self._note.get("unset", ())):
                        checkpoint["channel_values"][key] = decode(_SERDE, value)
                        versions.setdefault(key, self._saver.get_next_version(None, None))
            place = {"thread_id": self._ctx.thread, "checkpoint_ns": namespace}
            config: Any = {"configurable": place | {"checkpoint_id": parent}}
            config = self._saver.put(config, checkpoint, decode(_SERDE, metadata), versions)
            tasks: dict[str, list[tuple[str, Any]]] = {}
            for task, channel, value in decode(_SERDE, writes):
                tasks.setdefault(task, []).append((channel, value))
            for task, each in tasks.items():
                self._saver.restore_writes(config, each, task, self._note["paths"][task])
            if namespace == ROOT:
                own_slots = len(self._note.get("questions", ()))
                own_slots += _IDS_SLOT in host_of(self._ctx).folded.draws
                for task, (path, each) in self._finished.skip(own_slots):
                    self._saver.restore_writes(config, decode(_SERDE, each), task, path)

    def outcome(self) -> Command:
        state = self.app.get_state(self.config)
        questions = [[each.id, encode(_SERDE, each.value)] for each in state.interrupts]
        following = list(dict.fromkeys(task.name for task in state.tasks))
        update, unset = {}, self._note.get("unset", [])
        if self._hosted.is_function:
            if not following:
                update[OUTPUT] = _Outcome("overwrite", encode(_SERDE, state.values))
        elif not questions:
            keys = self._hosted.keys
            values = {key: encode(_SERDE, state.values[key]) for key in keys if key in state.values}
            unset = [key for key in self._values if key not in values]
            update = dict(self._changes(self._as_first_run(values) | dict.fromkeys(unset)))
        checkpoints = list(self._checkpoints(state, is_paused=bool(questions)))
        writers = [write[0] for *_, writes in checkpoints for write in writes]
        note = {
            "step": self._ctx.step,
            "taken": self._taken + 1,
            "next": following,
            "only": state.tasks[0].id if len(state.tasks) == 1 else None,
            "questions": questions,
            "effects": self._effects.completed() if questions else [],
            "waits": self._effects.waits() if questions else [],
            "unset": unset,
            "versions": {
                key: self._cells[key].version + (key in update) for key in self._hosted.brief_keys
            },
            "checkpoints": checkpoints,
            "paths": {task: self._saver.paths[task] for task in writers},
        }
        change_note(self._ctx, self._free_key, lambda _: to_json(note).decode())
        goto = [*following, PARALLEL] if len(following) > 1 else following or [END]
        return Command(update=update, goto=goto)

    def _changes(self, values: dict[str, Wire]) -> Iterator[tuple[str, _Outcome]]:
        for key, new in values.items():
            old = self._values.get(key)
            if key in self._values and identical(old, new):
                continue
            if type(old) is type(new) is list:
                yield key, _Outcome(*diff(old, new))
            elif type(old) is type(new) is dict:
                yield key, _Outcome("edit", change(old, new))
            else:
                yield key, _Outcome("overwrite", new)

    def _as_first_run(self, values: dict[str, Wire]) -> dict[str, Wire]:
        """The values with the ids that their new messages had when this task first ended.

        LangChain draws ids at random, and a replay must find the same writes.
        """
        known = {id for value in self._values.values() for id in _message_ids(value)}
        ids = [id for value in values.values() for id in _message_ids(value) if id not in known]
        if not ids:
            return values
        task_host = host_of(self._ctx)
        with task_host.recording(new_work=False):
            if (drawn := task_host.folded.draws.get(_IDS_SLOT)) is None:
                drawn = json.dumps(ids)
                task_host.record(Drew(*task_host.address, slot=_IDS_SLOT, text=drawn))
        first = json.loads(drawn)
        if first == ids or len(first) != len(ids):
            return values
        text = to_json(values)
        for new, old in zip(ids, first, strict=True):
            text = text.replace(to_json(new), to_json(old))
        return dict(json.loads(text))

    def _checkpoints(self, state: Any, *, is_paused: bool) -> Iterator[Wire]:
        """The root's last one, and those of subgraphs that are under way or keep their state."""
        for each in self._saver.list(self.config):
            place, checkpoint = each.config["configurable"], each.checkpoint
            namespace, parent = place["checkpoint_ns"], each.parent_config
            if namespace == ROOT:
                if checkpoint["id"] != state.config["configurable"]["checkpoint_id"]:
                    continue
                values = self._private_deltas(each.config) | checkpoint["channel_values"]
                checkpoint["channel_values"] = {
                    key: value for key, value in values.items() if key not in self._hosted.keys
                }
                parent = None
            elif ":" in namespace and not is_paused:
                continue
            fields = (checkpoint, each.metadata, each.pending_writes)
            parent_id = parent and parent["configurable"]["checkpoint_id"]
            yield [namespace, parent_id, *(encode(_SERDE, part) for part in fields)]

    def _private_deltas(self, config: Any) -> dict[str, Any]:
        """Their values, since the history that they are rebuilt from is not kept."""
        specs = self.app.channels.items()
        names = [k for k, s in specs if isinstance(s, DeltaChannel) and k not in self._hosted.keys]
        values = {}
        for name, history in self._saver.get_delta_channel_history(
            config=config, channels=names
        ).items():
            if history["writes"] or "seed" in history:
                channel = self.app.channels[name].from_checkpoint(history.get("seed"))
                channel.replay_writes(history["writes"])
                values[name] = channel.get()
        return values


def _latest_note(ctx: Context) -> tuple[dict[str, Any], str]:
    """The note of the last step before this one, and the key of the other.

    That is nearly always the one of the other parity. A rewind brings back notes of any steps.
    """
    keys = [f"{REPLAYED}langgraph {step % 2}" for step in (ctx.step - 1, ctx.step)]
    likely, other = (json.loads(read_note(ctx, key) or "{}") for key in keys)
    if likely.get("step", 0) >= ctx.step or likely.get("step", 0) < other.get("step", 0) < ctx.step:
        return other, keys[0]
    return likely, keys[1]


def _asked(questions: list[Wire]) -> Iterator[tuple[str, Any]]:
    return ((id, plain(question)) for id, question in questions)


def _message_ids(value: Wire) -> list[str]:
    items = value if type(value) is list else ()
    return [m["id"] for m in items if type(m) is dict and MARK in m and type(m.get("id")) is str]
