"""What each of the engine's calls checks, and which events it begins with.

`Engine` and `AsyncEngine` hand every call to `Calls`, which blocks, and stores nothing until all is
checked. A call that runs nodes comes back as a `Start`, for a `Run` to carry out. Any other, such
as `submit` or `fork`, is finished here.
"""

import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import replace
from datetime import timedelta
from functools import cached_property, partial
from math import inf
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar, cast, get_args

from msgspec import UNSET, Struct, structs

from eventgraph.core import events as ev
from eventgraph.core.codec.shapes import is_text
from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.upgrades import repeats
from eventgraph.core.codec.wire import equivalent, identical
from eventgraph.core.errors import (
    EventgraphError,
    FolderBusy,
    GraphChanged,
    IncompleteRun,
    InputChanged,
    InvalidArgument,
    InvalidGraph,
    InvalidResume,
    InvalidValue,
    LimitExceeded,
    NothingToRecover,
    PendingInterrupts,
    ThreadBusy,
)
from eventgraph.core.evolution import obstacles
from eventgraph.core.limits import check_priority
from eventgraph.core.state import Thread, stored_key
from eventgraph.core.status import BROKEN, FINISHED, PAUSED, Status
from eventgraph.core.topology import Topology
from eventgraph.engine.children import ChildRun
from eventgraph.engine.effects import discard_events
from eventgraph.engine.options import Options
from eventgraph.engine.own_writes import OVERWRITE, forget_reads
from eventgraph.engine.refusals import (
    abandon_refusal,
    answer_refusal,
    recover_refusal,
    refusal,
    result_refusal,
    resume_refusal,
    run_refusal,
)
from eventgraph.engine.results import RunResult, StreamEvent, result_at
from eventgraph.engine.skips import Sends, choose_sends
from eventgraph.engine.steps import input_events
from eventgraph.engine.updates import (
    ReroutingUpdate,
    abandon_events,
    checked_update,
    has_on_abandon,
)
from eventgraph.engine.upgrades import as_declared, check_types, type_refusal, upgrades
from eventgraph.engine.values import StateReader, caller_writes, written_value
from eventgraph.graph.builder import EditDetector, Graph, Replace
from eventgraph.graph.prepared import PreparedGraph
from eventgraph.log.access import answers_of, journals_of, limits_of, log_on, mail_of
from eventgraph.log.forks import EffectChoices, policy_of
from eventgraph.log.journal import Journal
from eventgraph.log.log import Log
from eventgraph.log.mail import checked_key
from eventgraph.log.metadata import Metadata, checked_details, checked_metadata, metadata_events
from eventgraph.log.recent import may_go_on
from eventgraph.log.threads import Threads, busy
from eventgraph.log.views import (
    ThreadState,
    check_thread_id,
    new_thread_id,
    now_us,
    plain_state_of,
    run_id,
    state_of,
)
from eventgraph.log.waiting import Paused, Target, check_answers, question_for

if TYPE_CHECKING:
    from eventgraph.engine.attaching import AttachedReader, Position
    from eventgraph.log.schedules import Schedule
    from eventgraph.workspace.binding import Workspaces
    from eventgraph.workspace.recording import Workspace

IfBusy = Literal["refuse", "enqueue", "steer"]


class Start(Struct):
    """A running call that has passed its checks."""

    journal: Journal
    reader: StateReader
    options: Options
    call: Literal["run", "resume", "recover"]
    events: list[ev.Event]
    """What the run logs after its claim."""
    by_worker: bool = False
    code: str = ""
    """The fingerprint for its claim to store."""
    child: ChildRun | None = None
    """Set if a task of another thread makes the call."""
    workspace: "Workspace | None" = None
    """It is held from here on, and the run closes it."""
    again: "Callable[[], Start | RunResult] | None" = None
    """Makes the same call anew."""


_P = ParamSpec("_P")
_Begun = TypeVar("_Begun", bound="Start | RunResult")


def _repeatable(call: Callable[_P, _Begun]) -> Callable[_P, _Begun]:
    def begin(*args: _P.args, **kwargs: _P.kwargs) -> _Begun:
        if isinstance(start := call(*args, **kwargs), Start):
            start.again = partial(begin, *args, **kwargs)
        return start

    return begin


class Calls:
    """The calls of one graph on one log. `Engine` documents those that it exposes."""

    def __init__(
        self, graph: Graph, prepared: PreparedGraph, log: Log, *, ignore_unknown_input: bool
    ) -> None:
        program = prepared.program
        self._program, self._journals, self._answers = program, journals_of(log), answers_of(log)
        self._log, self._fingerprint = log, prepared.fingerprint
        self._edits = EditDetector(graph)
        self._ignore_unknown = ignore_unknown_input
        self._digest = self._journals.topologies.offer(program.topology)

    @_repeatable
    def run(self, input: Any, thread: str | None, options: Options) -> Start:
        name = new_thread_id() if thread is None else thread
        check_thread_id(name)
        journal = self._journals.open(name, create=True)
        if journal.status not in FINISHED:
            raise run_refusal(journal)
        return self._with_workspace(self._new_turn(journal, self._writes(input), options))

    def submit(
        self,
        input: Any,
        thread: str | None,
        renames: Mapping[str, str] | None,
        workspace: object,
        priority: int,
        if_busy: IfBusy = "refuse",
        key: str | None = None,
        metadata: Metadata | None = None,
        details: Metadata | None = None,
    ) -> ThreadState:
        said = checked_details(details)
        name = new_thread_id() if thread is None else thread
        check_priority(priority)
        self._check_if_busy(if_busy, thread, checked_key(key))
        if repeat := self._repeat(name, key):
            return repeat
        try:
            journal = self._journals.open(name, create=True)
            if journal.status in FINISHED and _run_of_key(journal.thread, key) is None:
                submitted = ev.Submitted(priority=priority, key=key, details=said)
                return self._submit(journal, input, renames, workspace, submitted, metadata)
            if if_busy == "refuse":
                raise run_refusal(journal)
            self._journals.keep(journal)
        except (ThreadBusy, IncompleteRun, PendingInterrupts):
            if repeat := self._repeat(name, key):
                return repeat
            if if_busy == "refuse":
                raise
        writes = self._writes(input)
        writes += self._resets(writes)
        queued = ev.Enqueued(writes, if_busy == "steer", priority, key, details=said)
        if metadata is not None:  # First, since a worker may take the input at once.
            self._check_can_queue(
                name, workspace, self._journals.reader(name).outline().fold().thread
            )
            self._post_metadata(name, metadata)
        run = mail_of(self._log).post(name, queued, partial(self._check_can_queue, name, workspace))
        return self._submitted_as(name, run) if run else cast(ThreadState, self._repeat(name, key))

    def _check_if_busy(self, if_busy: IfBusy, thread: str | None, key: str | None) -> None:
        if if_busy not in get_args(IfBusy):
            raise InvalidArgument(f"`if_busy` is 'refuse', 'enqueue' or 'steer', not {if_busy!r}.")
        if if_busy == "steer" and self._program.required_input is not None:
            raise InvalidArgument(
                "A workflow's arguments cannot change while it runs, so it cannot be steered. "
                "Enqueue the input, or `send` it a message to `receive`."
            )
        if key is not None and thread is None:
            raise InvalidArgument("A `key` is remembered by its thread, so name the `thread` too.")

    def _repeat(self, name: str, key: str | None) -> ThreadState | None:
        """What `submit` gives if the thread has had an input with this key."""
        reader = None if key is None else self._journals.find(name)
        if reader is None:
            return None
        journal = self._journals.follow(reader)
        run = _run_of_key(journal.thread, key)
        self._journals.keep(journal)
        return self._submitted_as(name, run) if run else None

    def _check_can_queue(self, name: str, workspace: object, thread: Thread) -> None:
        old, new = thread.top.topology.name, self._program.topology.name
        if old != new:
            raise GraphChanged(
                f"Thread {name!r} is busy with graph {old!r}, so it can queue no input for "
                f"{new!r}. Nothing was stored.",
                thread=name,
                differences=["the graph's name"],
            )
        bound = thread.workspace and plain(thread.workspace.folder)
        if workspace is not None and bound != os.path.realpath(str(workspace)):
            raise InvalidArgument(
                f"Thread {name!r} is busy, so it cannot be given another `workspace` now. "
                "Nothing was stored.",
                thread=name,
            )

    def _submitted_as(self, name: str, run: int) -> ThreadState:
        journal = self._journals.follow(self._journals.reader(name))
        state = self._state(name, journal.thread, journal.status)
        self._journals.keep(journal)
        return replace(state, run=run_id(run))

    def _submit(
        self,
        journal: Journal,
        input: Any,
        renames: Mapping[str, str] | None,
        workspace: object,
        submitted: ev.Submitted,
        metadata: Metadata | None,
    ) -> ThreadState:
        reader = self._reader(journal)
        writes = self._turn_input(journal, self._writes(input), renames)
        events = input_events(reader, journal.thread.top.channels, writes)
        events += _metadata_changes(journal, metadata)
        if workspace is not None:
            self._workspaces.open(journal, workspace, runs=False).close()
        submitted = structs.replace(submitted, code=self._new_code(journal))
        state = self._store(journal, [submitted, *events], Status.SUBMITTED, reader)
        self.keep(journal, reader)
        return state

    def submit_resume(
        self, paused: Paused, answers: Mapping[str, Any] | None, update: Any, details: Any
    ) -> ThreadState:
        resumed = ev.Resumed(checked_details(details))
        options = Options(max_concurrency=1, context={}, begins_later=True)  # The worker has both.
        journal = self._journals.open(name := self._answers.target_of(paused).thread)
        if journal.status is Status.SUBMITTED:
            raise refusal(InvalidResume, journal, "a worker is to run it already")
        if journal.status in BROKEN and not (answers or update):
            start = self.recover(name, (), (), None, options)
        else:
            start = self.resume(paused, UNSET, answers, update, options)
        if start.journal.status is Status.SUBMITTED:
            raise busy(name)
        state = self._store(start.journal, [resumed, *start.events], Status.SUBMITTED)
        return replace(state, run=run_id(start.journal.thread.current_run))

    def submit_tick(self, threads: Threads, schedule: "Schedule", thread: str) -> None:
        """Submit a schedule's run inside the transaction that `threads` belong to."""
        inside, log = copy(self), log_on(self._log, threads)
        inside._log, inside._journals, inside._answers = log, threads, answers_of(log)
        threads.topologies.offer(self._program.topology)
        inside.submit(
            schedule.input,
            thread,
            None,
            None,
            schedule.priority,
            metadata=schedule.metadata or None,
        )

    def enqueue_tick(self, schedule: "Schedule", key: str) -> None:
        run = schedule.input, schedule.thread, None, None, schedule.priority
        self.submit(*run, if_busy="enqueue", key=key, metadata=schedule.metadata or None)

    def check_same_code(self, journal: Journal, renames: Mapping[str, str] | None) -> None:
        """Raise `GraphChanged` if the thread shares nothing with this graph but a default name."""
        code, old, new = journal.thread.code, journal.thread.top.topology, self._program.topology
        if self._fingerprint is None or self._fingerprint.matches(code):
            return
        gone = {*old.nodes, *old.channels} - {*new.nodes, *new.channels}
        if gone & set(renames or ()):
            return  # The caller says that this graph is that one, edited.
        if not code and old.nodes.keys() == new.nodes.keys():
            return  # Format 1 has no fingerprints.
        raise GraphChanged(
            f"Thread {journal.name!r} was begun by other code than this graph's, and both have the "
            f"default name {old.name!r}. If it is the same graph, continue this thread with "
            "`resume` or `recover`. Give each graph a `name`, and workers follow its edits.",
            thread=journal.name,
            differences=["the code of a graph with no name"],
        )

    def take(self, journal: Journal, options: Options) -> Start:
        """A worker's call, on a thread that is due."""
        start = self._continue(
            journal, "resume" if journal.status in PAUSED else "recover", options
        )
        start.by_worker = True
        return self._with_workspace(start)

    @_repeatable
    def resume(
        self,
        paused: Paused,
        answer: Any,
        answers: Mapping[str, Any] | None,
        update: Any,
        options: Options,
    ) -> Start:
        target = self._answers.target_of(paused)
        journal = self._journals.open(thread := target.thread)
        if not _allows(journal, PAUSED):
            raise resume_refusal(journal)
        if answer is UNSET and not answers:
            _check_no_new_breakpoint(target, journal.thread)
        _check_context(journal, options)
        writes = self._writes(update) if update else []
        self._adopt(journal, options.renames, writes)
        if answer is not UNSET:
            if answers:
                raise InvalidResume("Give `answer` or `answers`, not both.", thread=thread)
            if (question := question_for(target, journal.thread, answer)) is None:
                raise answer_refusal(journal)
            answers = {question: answer}
        answers = {} if answers is None else answers
        events: list[ev.Event] = []
        reader = StateReader(self._program)
        if update:
            reroute = update.reroute if isinstance(update, ReroutingUpdate) else None
            events += checked_update(thread, journal.thread, reader, writes, reroute)
        self._check_types(journal, reader, values=not update)
        events += check_answers(
            thread,
            journal.thread,
            answers,
            self._program.limits,
            unbound=bool(update),
            bare=answer is not UNSET and target.is_bare,
        )
        start = Start(journal, reader, options, "resume", events, code=self._new_code(journal))
        return self._with_workspace(start)

    @_repeatable
    def recover(
        self,
        thread: str,
        fresh: Collection[str],
        skip: Sends,
        retry: Sends | None,
        options: Options,
    ) -> Start:
        journal = self._journals.open(thread)
        if not _allows(journal, BROKEN):
            raise recover_refusal(journal)
        start = self._continue(journal, "recover", options)
        options.choices = choose_sends(thread, journal.thread, skip, retry)
        keys = [fresh] if isinstance(fresh, str) else fresh
        for key, _ in journal.thread.top.in_order():
            start.events += discard_events(journal.thread, ev.TOP, key, keys)
        if OVERWRITE in keys:
            start.events += forget_reads(journal.thread)
        return self._with_workspace(start)

    @_repeatable
    def ensure(self, input: Any, thread: str, options: Options) -> Start | RunResult:
        start = self._ensure(self._journals.open(thread, create=True), input, options)
        if isinstance(start, Start):
            return self._with_workspace(start)
        self._post_metadata(thread, options.metadata)
        return start

    def after_lost_race(self, start: Start, error: ThreadBusy) -> Start:
        """The same call again if only mail got ahead of its claim, since that is no rival."""
        after = start.journal.lost_after
        if start.again and after:
            kinds: set[type[ev.Event]] = set()
            with suppress(EventgraphError):  # What cannot be read counts as a rival.
                ahead = self._journals.reader(start.journal.name).outline().entries(after)
                kinds = {type(entry.event) for entry in ahead}
            is_mail = kinds and kinds <= {ev.Mailed, ev.Received, ev.Enqueued}
            if is_mail and isinstance(anew := start.again(), Start):
                return anew
        raise error

    def ensure_child(self, input: Any, child: ChildRun, options: Options) -> Start | RunResult:
        """`ensure`, on the thread that `child` holds open."""
        start = self._ensure(child.journal, input, options)
        if isinstance(start, Start):
            if child.skips_failed:
                journal = child.journal
                start.options.choices = choose_sends(journal.name, journal.thread, "failed", None)
            start.child, start.workspace = child, child.shared_workspace()
            return self._with_workspace(start)
        return start

    def _with_workspace(self, start: Start) -> Start:
        """The last of a call's checks, since the record of a large folder takes several commits."""
        if start.options.metadata is not None:
            start.events += _metadata_changes(start.journal, start.options.metadata)
        is_settled = start.workspace or start.options.begins_later
        return start if is_settled else self._open_workspace(start)

    def begin(self, checked: Start | None, call: Callable[[], Start]) -> Start:
        """A stream's start, once it is read. The `call` is made again if its thread has moved."""
        if checked is None or not self._is_unmoved(checked.journal):
            checked = call()
        return self._open_workspace(checked)

    def _is_unmoved(self, journal: Journal) -> bool:
        if journal.is_new:
            return self._journals.find(journal.name) is None
        return self._journals.is_current(journal)

    def attach(
        self,
        thread: str,
        after: "Position | None",
        run: str | None,
        timeout: float | timedelta | None,
    ) -> "AttachedReader[StreamEvent]":
        from eventgraph.engine import attaching  # Other programs do not pay for it.

        wording = attaching.StreamWording(self._log, thread, self._program, self.stored_result)
        return attaching.AttachedReader(self._log, thread, wording, after, run, timeout)

    def set_metadata(self, thread: str, metadata: Metadata) -> ThreadState:
        if self._journals.find(thread) is None:
            with suppress(ThreadBusy):  # Another caller has just made it.
                if (journal := self._journals.open(thread, create=True)).is_new:
                    self._adopt(journal, None)
                    return self._store(
                        journal, _metadata_changes(journal, metadata), journal.status
                    )
        self._post_metadata(thread, metadata)
        folded, status = self._journals.reader(thread).fold_with_status()
        return self._state(thread, folded.thread, status)

    def _post_metadata(self, thread: str, metadata: Metadata | None) -> None:
        if metadata is not None:
            mail_of(self._log).post(thread, ev.MetadataSet(checked_metadata(metadata)))

    def _open_workspace(self, start: Start) -> Start:
        limits_of(self._log).read_rules()  # Here, where blocking holds up no event loop.
        if start.options.workspace is not None or start.journal.thread.workspace:
            start.workspace = self._workspaces.open(start.journal, start.options.workspace)
        return start

    @cached_property
    def _workspaces(self) -> "Workspaces":
        from eventgraph.workspace.binding import Workspaces  # Other threads do not pay for it.

        return Workspaces(self._log)

    def _ensure(self, journal: Journal, input: Any, options: Options) -> Start | RunResult:
        thread = journal.name
        state, status, writes = journal.thread, journal.status, self._writes(input)
        if not state.steps_begun:  # It is new, or was killed while its folder was first recorded.
            return self._new_turn(journal, writes, options)
        if options.renames:
            self._adopt(journal, options.renames)
        self._check_same_workflow(journal)
        if not self._is_same_input(writes, state.input):
            raise InputChanged(
                f"The last run of thread {thread!r} had another input. Pass the same one, use "
                "another thread, or start a further turn with `run`.",
                thread=thread,
            )
        if state.is_between_turns and (ending := state.top.ending):
            journal.status = ending.status
            return self.stored_result(journal)
        if status is Status.ABANDONED:
            return self._new_turn(journal, writes, options)
        at_breakpoint = any(frame.pause for frame in state.frames.values())
        waits = status is Status.INTERRUPTED and (at_breakpoint or bool(state.waiting()))
        is_late = (state.deadline_us or inf) <= now_us()
        if status in FINISHED or (waits and state.released and not is_late):
            return self.stored_result(journal)
        resumes = status in PAUSED and not at_breakpoint  # Only a resume passes a breakpoint.
        return self._continue(journal, "resume" if resumes else "recover", options)

    def _check_same_workflow(self, journal: Journal) -> None:
        """Two workflows may well take the same input. One's result must not pass as the other's."""
        old, new = journal.thread.top.topology.name, self._program.topology.name
        if self._program.required_input is not None and old != new:
            raise GraphChanged(
                f"Thread {journal.name!r} was run by {old!r}, not by workflow {new!r}. Use another "
                f"thread or, if it was renamed, pass renames={{{old!r}: {new!r}}}.",
                thread=journal.name,
                differences=["the workflow's name"],
            )

    def _is_same_input(self, writes: list[ev.Write], stored: list[ev.Write]) -> bool:
        if self._program.required_input is not None:  # Without what `_turn_input` added.
            given_names = {write.channel for write in writes}
            stored = [w for w in stored if not w.replace or w.channel in given_names]
        recorded = _by_channel(stored)
        if equivalent(_by_channel(writes), recorded):
            return True
        values = {w.channel: written_value(self._program, w) for w in writes}
        given = {
            name: [value.value, True] if isinstance(value, Replace) else [value, False]
            for name, value in values.items()
        }
        return repeats(given, recorded)

    def stored_result(self, journal: Journal) -> RunResult:
        """What the call that last ran the thread returned, or raised."""
        if journal.status in BROKEN:
            raise result_refusal(journal)
        frame, stored = journal.thread.top, journal.thread.top.channels
        frame.channels = as_declared(journal.name, frame, self._program)
        try:
            return result_at(journal, StateReader(self._program), journal.status, [])
        finally:
            frame.channels = stored

    def abandon(self, thread: str, run: str | None = None) -> ThreadState:
        journal = self._journals.open(thread)
        if run not in (None, run_id(journal.thread.current_run)):
            raise refusal(NothingToRecover, journal, f"run {run!r} is not the one to abandon")
        if journal.status in FINISHED:
            raise abandon_refusal(journal)
        kept: list[ev.Event] = []
        if has_on_abandon(self._program):
            try:
                self._adopt(journal, None)
                kept = abandon_events(self._program, journal.thread)
            except GraphChanged:  # Abandoning is the way out of that.
                journal = self._journals.open(thread)
        if journal.status in BROKEN and (bound := journal.thread.workspace) and bound.seal:
            # End and record what the broken run has left. A folder's trouble is no obstacle.
            with suppress(FolderBusy, InvalidArgument, InvalidValue, LimitExceeded):
                self._workspaces.open(journal, None).close()
        return self._store(journal, [ev.Abandoned(), *kept], Status.ABANDONED)

    def update_state(
        self, thread: str, values: Any, renames: Mapping[str, str] | None
    ) -> ThreadState:
        journal = self._journals.open(thread)
        writes = self._writes(values)
        self._adopt(journal, renames, writes)
        reroute = values.reroute if isinstance(values, ReroutingUpdate) else None
        events = checked_update(thread, journal.thread, StateReader(self._program), writes, reroute)
        return self._store(journal, events, journal.status)

    def fork(
        self,
        thread: str,
        at: int | str | None,
        to: str | None,
        experiment: bool,
        effects: EffectChoices | None,
    ) -> ThreadState:
        policy = policy_of(self._journals, thread, effects, experiment=experiment)
        journal = self._journals.fork(thread, at, to, policy)
        return self._state(journal.name, journal.thread, journal.thread.status)

    def state(self, thread: str, at: int | str | None) -> ThreadState:
        folded, status = self._journals.reader(thread).fold_with_status(at)
        top = folded.thread.top
        channels = top.as_shown(as_declared(thread, top, self._program))
        return state_of(thread, folded.thread, status, StateReader(self._program).copies(channels))

    def keep(self, journal: Journal, reader: StateReader) -> None:
        """Leave the thread folded for its next call, once this one has no more use for it."""
        if may_go_on(journal):
            reader = reader.without_drafts(journal.thread.top.channels)
            journal.views = journal.thread.graph, reader, journal.thread.position
            self._journals.keep(journal)

    def _reader(self, journal: Journal) -> StateReader:
        """Call it before the thread is put on this graph."""
        match journal.views:
            case (self._digest, StateReader() as reader, _) if journal.thread.graph == self._digest:
                return reader.under(self._program)
        return StateReader(self._program)

    def _check_types(self, journal: Journal, reader: StateReader, *, values: bool) -> None:
        """All that a thread holds has been checked if this very program left it as it stands."""
        match journal.views:
            case (_, StateReader(program=last), journal.thread.position) if last is self._program:
                pass
            case _:
                check_types(reader, journal.thread, values=values)

    def _new_turn(self, journal: Journal, writes: list[ev.Write], options: Options) -> Start:
        reader = self._reader(journal)
        writes = self._turn_input(journal, writes, options.renames)
        events = input_events(reader, journal.thread.top.channels, writes)
        return Start(journal, reader, options, "run", events, code=self._new_code(journal))

    def _turn_input(
        self, journal: Journal, writes: list[ev.Write], renames: Mapping[str, str] | None
    ) -> list[ev.Write]:
        """Adopt the graph for a new turn. A workflow's other channels go back to their defaults."""
        resets = self._resets(writes)
        self._adopt(journal, renames, writes + resets)
        cells = journal.thread.top.channels.cells
        return writes + [w for w in resets if not identical(cells[w.channel].value, w.value)]

    def _resets(self, writes: list[ev.Write]) -> list[ev.Write]:
        topology, required = self._program.topology, self._program.required_input
        if required is None:
            return []
        given = {write.channel for write in writes}
        if missing := [name for name in required if name not in given]:
            raise InvalidValue(
                f"Workflow {topology.name!r} needs {', '.join(map(repr, missing))} in its input, "
                "which is a dict of its arguments by name. Nothing was stored.",
                channel=missing[0],
            )
        specs = topology.channels.items()
        return [ev.Write(n, spec.initial, replace=True) for n, spec in specs if n not in given]

    def _continue(
        self, journal: Journal, call: Literal["resume", "recover"], options: Options
    ) -> Start:
        _check_context(journal, options)
        reader = self._reader(journal)
        self._adopt(journal, options.renames)
        self._check_types(journal, reader, values=True)
        return Start(journal, reader, options, call, [], code=self._new_code(journal))

    def _new_code(self, journal: Journal) -> str:
        code = str(self._fingerprint or "")
        return "" if code == journal.thread.code else code

    def _writes(self, values: Any) -> list[ev.Write]:
        return caller_writes(self._program, values, ignore_unknown=self._ignore_unknown)

    def _adopt(
        self, journal: Journal, renames: Mapping[str, str] | None, writes: Collection[ev.Write] = ()
    ) -> None:
        """Put the thread on this engine's graph, if it is on another. `writes` come next."""
        if edited := self._edits.edited_graph():
            raise InvalidGraph(
                f"Graph {edited.name!r} was edited after this engine was built, and the engine "
                "would run it as it was. Build a new engine on it. Nothing was stored."
            )
        if journal.thread.graph == self._digest:
            return
        renames = dict(renames or {})
        if not all(map(is_text, [*renames, *renames.values()])):
            raise InvalidArgument(f"`renames` maps old names to new ones, not {renames!r}.")
        finished = journal.status in FINISHED or journal.thread.is_between_turns
        topology = self._program.topology
        if not journal.is_new and (
            found := obstacles(journal.thread, topology, renames, finished=finished)
        ):
            raise GraphChanged(
                f"Thread {journal.name!r} cannot go on under this graph: {'; '.join(found)}. "
                "Pass renames={old: new} for what was renamed, use the earlier graph, or "
                "abandon the run. Nothing was stored.",
                thread=journal.name,
                differences=found,
            )
        before = {scope: frame.topology for scope, frame in journal.thread.frames.items()}
        journal.record(ev.GraphAdopted(self._digest, renames))
        if before:
            self._upgrade(journal, before, renames, writes)

    def _upgrade(
        self,
        journal: Journal,
        before: Mapping[int, Topology],
        renames: Mapping[str, str],
        writes: Collection[ev.Write],
    ) -> None:
        """Store again the values whose types have changed, or refuse them."""
        found, specs = (
            upgrades(journal.thread, self._program, before, renames),
            self._program.topology.channels,
        )
        replaced = {
            w.channel for w in writes if w.replace or specs[w.channel].reducer == "overwrite"
        }
        misfits = [reason for name, reason in found.misfits.items() if name not in replaced]
        if misfits or found.in_flight:
            raise type_refusal(journal.name, misfits, found.in_flight)
        for write in found.writes:
            journal.record(ev.ChannelWritten(write.channel, write.value, write.replace))
        if found.writes:
            journal.record(ev.Updated())

    def _store(
        self,
        journal: Journal,
        events: list[ev.Event],
        status: Status,
        reader: StateReader | None = None,
    ) -> ThreadState:
        for event in events:
            journal.record(event)
        journal.flush()
        return self._state(journal.name, journal.thread, status, reader)

    def _state(
        self, name: str, thread: Thread, status: Status, reader: StateReader | None = None
    ) -> ThreadState:
        """The state after a call that has stored something, which is too late to refuse."""
        try:
            channels = thread.top.as_shown(as_declared(name, thread.top, self._program))
            values = (reader or StateReader(self._program)).copies(channels)
        except GraphChanged:
            return plain_state_of(name, thread, status)
        return state_of(name, thread, status, values)


def _metadata_changes(journal: Journal, metadata: Metadata | None) -> list[ev.Event]:
    given = {} if metadata is None else checked_metadata(metadata)
    return [*metadata_events(journal.thread.metadata, given)]


def _check_no_new_breakpoint(target: Target, thread: Thread) -> None:
    """A resume that says what it saw passes no breakpoint which came after that."""
    seen = int(target.question[1:]) if target.seen is None and target.question else target.seen
    for frame in thread.frames.values():
        if seen is not None and frame.pause and frame.pause.position > seen:
            raise InvalidResume(
                f"Thread {target.thread!r} has gone on since then, to the breakpoint "
                f"{frame.pause.when} {frame.pause.node!r}. Look at it, and resume that state. "
                "Nothing was stored.",
                thread=target.thread,
            )


def _check_context(journal: Journal, options: Options) -> None:
    if journal.thread.needs_context and options.context is None:
        raise InvalidArgument(
            f"The run of thread {journal.name!r} had a `context`, which is never stored, and this "
            "call has none. Pass it again, as in resume(..., context=...), Worker(engine, "
            "context=...) or a command's --context JSON. If no node needs it any more, pass "
            "context={}. Nothing was stored.",
            thread=journal.name,
        )


def _run_of_key(thread: Thread, key: str | None) -> int | None:
    return None if key is None else thread.keys.get(stored_key(ev.Submitted(key=key)))


def _allows(journal: Journal, statuses: Collection[Status]) -> bool:
    return journal.status in statuses or (journal.thread.cut and journal.status not in FINISHED)


def _by_channel(writes: list[ev.Write]) -> dict[str, Any]:
    return {write.channel: [write.value, write.replace] for write in writes}
