"""Running one task again, from data alone.

A `TaskCase` is all that a failed task was given: its state, and the results and answers that it
got. It needs no log, so an experiment can vary it and a test file can hold it.

Effects follow the rule for experiments. A call that the task made gets its recorded result, any
other runs if it is repeatable, and the rest are held, which ends the run with no verdict. Code
outside effects is offline, as in a replay, and code inside them changes no file of the user's.
A write to memory succeeds, and is dropped.
"""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from inspect import isawaitable
from typing import Any

import msgspec
from msgspec import Struct

from eventgraph.core import events as ev
from eventgraph.core.channels import Cell, Channels
from eventgraph.core.codec.wire import Wire, to_json
from eventgraph.core.errors import EventgraphError, InvalidArgument
from eventgraph.core.state import Question, Task
from eventgraph.core.status import Status
from eventgraph.debug.replaying.host import AttemptEnd, NodeCaller, RecordedAttempt, RecordedEffects
from eventgraph.debug.replaying.offline import OfflineGuard
from eventgraph.debug.replaying.replayer import graph_named
from eventgraph.debug.replaying.reports import Differs, ReplayPlace
from eventgraph.engine.context import host_of
from eventgraph.engine.effects import EffectCall
from eventgraph.engine.failures import rebuilt_error
from eventgraph.engine.outcomes import Done, Errored, Halted, Outcome, cause_of
from eventgraph.engine.own_writes import writes_memory
from eventgraph.engine.policy import Treatment, default_treatment
from eventgraph.engine.slots import token_for
from eventgraph.engine.steps import choose_targets
from eventgraph.engine.values import StateReader, private_copy
from eventgraph.graph.builder import Graph
from eventgraph.graph.program import Function, Program, Subgraph, compile_graph

MODEL_CALLS_MAX = 20
"""Once the runs of a series have made so many live model calls, further ones are held."""


class KnownCall(Struct, frozen=True, omit_defaults=True):
    """An effect's recorded result, or the failure that its node caught."""

    key: str
    arguments: Wire
    result: Wire = None
    returns: Wire = None
    failure: ev.Fault | None = None


class KnownAnswer(Struct, frozen=True, omit_defaults=True):
    question: Wire
    answer: Wire = None
    expects: Wire = None
    timed_out: bool = False


class TaskCase(Struct, frozen=True, omit_defaults=True):
    """A task and all that it was given. Values are in their stored form."""

    graph: str
    path: tuple[str, ...]
    """The node, after the hosts of the subgraphs that it is in."""
    values: dict[str, Wire]
    thread: str = ""
    step: int = 1
    send: int | None = None
    attempt: int = 1
    is_condition: bool = False
    """What runs is the condition after the node."""
    calls: list[KnownCall] = []
    answers: dict[str, KnownAnswer] = {}
    draws: dict[str, str] = {}
    notes: dict[str, str] = {}
    beyond: list[str] = []
    """The obstacles that the task is known to meet only once it is past its failure."""


@dataclass(frozen=True)
class Rerun:
    """How a run of a case ended. With neither an `error` nor an `obstacle`, it succeeded."""

    error: Exception | None = None
    obstacle: str = ""
    """What it went on to do that an experiment may not, such as an unrepeatable effect."""
    made_all_calls: bool = False
    """Whether it made each of the case's known calls, which all came before the failure."""


@dataclass
class RerunSeries:
    """What the runs of one investigation share."""

    logged: Task | None = None
    """The task in its thread, which says what files the caller's workspace is to have."""
    folder: str | None = None
    """The thread's real workspace."""
    model_calls: int = 0
    """How many live ones they have made."""
    is_over: bool = False
    """A run that has been left behind makes no more calls."""


def rerun_task(graph: Graph, case: Mapping[str, Any], *, context: Any = None) -> None:
    """Run the task that `case` describes, and raise what it raises. Written tests call this.

    It returns once the task ends. One that stops at what an experiment may not do could still
    have its fault ahead of it. That is an `AssertionError`, unless the case lists it as `beyond`.
    """
    try:
        parsed = msgspec.convert(case, TaskCase)
    except msgspec.ValidationError as error:
        raise InvalidArgument(f"That is no case as `why` writes one: {error}.") from None
    with closing(NodeCaller(context, None)) as caller:
        ended = rerun(program_of(graph, parsed), parsed, caller, RerunSeries())
    if ended.error:
        raise ended.error
    if ended.obstacle and ended.obstacle not in parsed.beyond:
        raise AssertionError(
            f"The task was stopped, since {ended.obstacle}. If that comes after the line that "
            f"failed, add this to the case: 'beyond': {[*parsed.beyond, ended.obstacle]!r}"
        )


def program_of(graph: Graph, case: TaskCase) -> Program:
    """The part of today's graph that holds the case's node: a subgraph, or a subagent's graph."""
    program = compile_graph(graph)
    if child := graph_named(graph, case.graph):
        program = compile_graph(child)
    *hosts, node = case.path
    for host in hosts:
        if host not in program.nodes or not isinstance(body := program.nodes[host].body, Subgraph):
            raise InvalidArgument(f"The graph {graph.name!r} has no subgraph {host!r}.")
        program = body.program
    if case.is_condition and node not in program.conditions:
        raise InvalidArgument(f"The graph {graph.name!r} has no condition after {node!r}.")
    is_function = node in program.nodes and isinstance(program.nodes[node].body, Function)
    if not (case.is_condition or is_function):
        raise InvalidArgument(f"The graph {graph.name!r} has no function node {node!r}.")
    return program


def rerun(program: Program, case: TaskCase, caller: NodeCaller, series: RerunSeries) -> Rerun:
    guard, effects = OfflineGuard(), _ExperimentEffects(case, series)
    effects.recorded_task = series.logged or Task(0)
    error = None
    with guard.at(ReplayPlace(case.step, case.path, case.send)):
        try:
            outcome = _outcome(program, case, caller, effects)
        except EventgraphError as refusal:
            outcome = Errored(cause_of(refusal), refusal)
        if isinstance(outcome, Errored):
            error = outcome.cause
        elif isinstance(outcome, Halted):
            effects.obstacle = effects.obstacle or "it pauses"
    if guard.refused:
        return Rerun(None, guard.refused.summary.rstrip("."))
    return Rerun(error, effects.obstacle, effects.made_all_calls())


def _outcome(
    program: Program, case: TaskCase, caller: NodeCaller, effects: "_ExperimentEffects"
) -> Outcome:
    node, reader = case.path[-1], StateReader(program)
    cells = {name: Cell(number, wire) for number, (name, wire) in enumerate(case.values.items(), 1)}
    channels = Channels(Channels.initial(program.topology.channels).cells | cells, len(cells))
    if case.is_condition:
        choose_targets(reader, channels, node)
        return Done()
    end = AttemptEnd(ev.TaskCompleted(node), channels, case.thread, _SEED)
    attempt = RecordedAttempt(case.attempt, end=end, began=effects.recorded_task.position)
    attempt.notes = case.notes
    outcome = caller.call(reader, case.step, (node, case.send), channels, attempt, effects)
    if isinstance(outcome, Done):  # A reducer that refuses a write fails the task.
        private_copy(reader, channels, outcome.writes, node)
    return outcome


_SEED = "experiment"
"""So that no idempotency key of a real thread is ever used."""


class _InlineWaits:
    """The `EffectWaits` of a host that stores nothing: only the function is waited for."""

    async def call(
        self, function: Callable[..., Any], args: Any, kwargs: Any, *, repeatable: bool
    ) -> Any:
        result = function(*args, **kwargs)
        return await result if isawaitable(result) else result

    async def uninterrupted(self, wait: Any) -> None:
        await asyncio.shield(wait)

    async def read_in_turn(self, read: Callable[[], None] | None) -> None: ...
    async def flush(self) -> None: ...
    async def end(self) -> None: ...
    def drop(self) -> None: ...


class _ExperimentEffects(RecordedEffects):
    """Serves a case's results by key and arguments, wherever the calls now come."""

    waits = _InlineWaits()

    def __init__(self, case: TaskCase, series: RerunSeries) -> None:
        questions = {
            slot: Question(
                0, a.question, a.expects, answered=True, timed_out=a.timed_out, answer=a.answer
            )
            for slot, a in case.answers.items()
        }
        task = Task(0, questions=questions, draws=dict(case.draws))
        super().__init__(task, RecordedAttempt(), concurrent=True)
        self._unused: dict[str, list[KnownCall]] = {}
        for known in case.calls:
            self._unused.setdefault(known.key, []).append(known)
        self._series, self.obstacle = series, ""

    @contextmanager
    def intercept(self, call: EffectCall) -> Iterator[None]:
        host = host_of(call.context)
        known = self._take(call, token_for(host.thread, host.folded, call.slot))
        if known and known.failure:
            raise rebuilt_error(known.failure)
        if known:
            ended = ev.EffectCompleted("", key=call.key, result=known.result, returns=known.returns)
            call.reuse_result(ended)
        elif writes_memory(call.name, call.arguments):
            call.supply(1)  # The item's version.
        else:
            self._admit(call)
        is_harmless = call.kind == "model" or call.is_local
        with OfflineGuard.lifted() if is_harmless else OfflineGuard.online(self._series.folder):
            yield

    def _admit(self, call: EffectCall) -> None:
        """Hold a call that has no result, unless its function may run."""
        series, keyed = self._series, f"it calls {call.name!r}, which uses an idempotency key"
        treatment = default_treatment("experiment", has_result=False, repeatable=call.repeatable)
        if treatment is Treatment.HELD:
            self._hold(call, f"it calls {call.name!r}, which is not repeatable and has no result")
        elif call.has_key:
            self._hold(call, keyed)
        elif call.kind == "agent":
            self._hold(call, f"it runs {call.name!r} anew")
        elif series.is_over:
            self._hold(call, "the experiments are over")
        elif call.kind == "model" and series.model_calls >= MODEL_CALLS_MAX:
            self._hold(call, "it calls a model, and the live calls are used up")
        series.model_calls += call.kind == "model"
        call.on_key = partial(self._hold, call, keyed)

    def note_need_of_log(self) -> None:
        self.obstacle = self.obstacle or "it reads memory or runs a subagent anew"

    def made_all_calls(self) -> bool:
        return not any(self._unused.values())

    def _take(self, call: EffectCall, token: str) -> KnownCall | None:
        unused = self._unused.get(call.key, [])
        for index, known in enumerate(unused):
            arguments = with_token(known.arguments, TOKEN, token)
            if call.repeats(arguments) or arguments in call.spellings():
                return unused.pop(index)
        return None

    def _hold(self, call: EffectCall, why: str) -> None:
        self.obstacle = self.obstacle or why
        call.pause(Status.INTERRUPTED)

    def _note(self, differs: Differs | None, slot: str | None = None) -> None:
        """An answer holds only for the question that was asked."""
        if differs and differs.kind == "question":
            self.obstacle = self.obstacle or "it asks a question that has no recorded answer"


TOKEN = "<idempotency key>"
"""Stands for a call's own idempotency key among its known arguments."""


def with_token(arguments: Wire, old: str, new: str) -> Wire:
    text = to_json(arguments)
    if old.encode() not in text:
        return arguments
    return msgspec.json.decode(text.replace(old.encode(), new.encode()))
