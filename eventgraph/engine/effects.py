"""Effects: calls that are logged, so that a task which runs again gets their results back.

Every effect, sync or async, of any kind, goes through this sequence:

    1. name it by its key, and by which of the task's calls of that key it is (its slot)
    2. recall it: an earlier attempt's result is the result, a failure that it caught is raised
       again, and an earlier start with no end is in doubt, which becomes a question
    3. in a fork, follow the `ForkPolicy`: supply a result, hold the call, or let it run
    4. wait for any shared limit, then enter the interceptors, which may supply a result too
    5. log `EffectStarted`, make that durable, and call the function unless there is a result
    6. log what has changed in the workspace, then `EffectCompleted` or `EffectFailed`, and make
       that durable before the node sees it, unless it is a reply that is about to be committed
    7. if it is recorded and in a concurrent branch, wait for those that ended before it
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from inspect import iscoroutine
from typing import Any, NoReturn

from eventgraph.core import events as ev
from eventgraph.core.codec.declared import shape_of
from eventgraph.core.codec.records import FieldsShape, RecordShape
from eventgraph.core.codec.shapes import ANY, LiteralShape, Shape, UnionShape, is_text
from eventgraph.core.codec.upgrades import Upgrade, layout
from eventgraph.core.codec.wire import (
    Mismatch,
    Reading,
    Wire,
    equivalent,
    to_json,
)
from eventgraph.core.errors import (
    EffectChanged,
    EventgraphError,
    InDoubt,
    InvalidArgument,
    LimitExceeded,
)
from eventgraph.core.events import Usage
from eventgraph.core.state import (
    PAUSED,
    RETRY,
    Effect,
    Task,
    Thread,
    effect_slot,
    is_held,
)
from eventgraph.core.status import Status
from eventgraph.engine.arguments import CallArguments, as_written
from eventgraph.engine.branches import Turns, first_on
from eventgraph.engine.failures import outage_behind, rebuilt_error, whole_fault
from eventgraph.engine.host import (
    EffectWaits,
    Flight,
    Gate,
    TaskFolder,
    TaskHost,
    ask,
    current_flight,
    encode,
    halt,
    refusal_of,
    stick,
)
from eventgraph.engine.outcomes import STOPPED, Errored, Halt, Halted, fault_of, raised, refused
from eventgraph.engine.policy import NEW_KEY, OTHER_FILES, ForkPolicy, PlannedCall, Treatment
from eventgraph.engine.slots import RunningEffect, Slots, is_nested, token_for
from eventgraph.log.files import FileEdits
from eventgraph.log.forks import BranchTrail, LoggedCall, digest_of, first_try, key_of_try, own_key

_NOT_INTERCEPTED = _NOT_LIMITED = nullcontext()


class EffectCall:
    """One occurrence of an effect. An interceptor may read it, or `supply` its result."""

    formerly: dict[str, Any] | None = None
    """The keyword arguments with which an earlier release made the same call, if they differ."""
    is_local = False
    """It touches nothing but the workspace, so it runs live in a fork, which has its own."""
    _edits: FileEdits | None = None
    """The file changes that come with a recorded result."""
    _has_begun = False
    _outer: RunningEffect | None = None
    """The effect around it. This and `_has_begun` are set only where there is a workspace."""
    lane = 0
    """As on `EffectStarted`. It changes only how many bytes the arguments take."""
    subject: Callable[[], object] | None = None
    """Gives plain data that tells it from a concurrent call whose logged arguments are equal."""
    on_known: Callable[[Any], None] | None = None
    """Is shown the result before that waits for its turn among concurrent calls."""
    on_key: Callable[[], None] | None = None
    """Is called when its function asks for its own idempotency key, and may halt the task."""

    def __init__(
        self,
        context: Any,
        host: TaskHost,
        slots: Slots,
        kind: ev.EffectKind,
        key: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        repeatable: bool,
        returns: Any,
    ) -> None:
        if not (is_text(key) and callable(function)):
            raise InvalidArgument(
                "An effect takes a key (text), then a function and its arguments."
            )
        self.context = context
        """The node's `Context`, for interceptors. The call itself works through the host."""
        self._host, self._slots = host, slots
        self._function = function
        self.key, self.occurrence, self.slot = slots.prefix() + key, 0, ""
        self.kind, self.repeatable = kind, repeatable
        self.task = host.address
        self._given = CallArguments(host, key, args, kwargs)
        self.has_result = False
        self.result: Any = None
        self.changed: dict[str, Wire] = {}
        """As on `EffectCompleted`. Its function may set it, and a recorded result brings it."""
        self.name = key
        """The key as its caller wrote it."""
        self._shape = returns if isinstance(returns, Shape) else shape_of(returns)
        self._peers: Turns | None = None
        self._reported: tuple[Usage, ...] = ()
        self._is_reused = self._is_allowed = self._is_answer = False
        self._failure: ev.Fault | None = None
        """A recorded failure, which is raised in place of a call of the function."""
        self._first_try: EffectCall | None = None
        self._waits: EffectWaits | None = None
        self._is_dropped = False
        """It logs nothing more: the effect around it was cut off, or it was held midway."""
        self._after: str | None = None
        self._turns: Turns | None = None
        self._source_turn: tuple[Turns, LoggedCall] | None = None
        """In an experiment, its place among the results that the source got."""

    # What an interceptor may use.

    @property
    def arguments(self) -> Wire:
        """`{"args": [...], "kwargs": {...}}` as stored data."""
        return self._given.whole()

    @property
    def usage(self) -> Usage:
        """What the run has used so far."""
        return self._host.thread.usage

    @property
    def spends_tokens(self) -> bool:
        """Whether it is a model call, declares a result with a `usage`, or has reported tokens."""
        shape = self._shape
        if own_key(self.key) in self._host.thread.spenders:
            return True
        return self.kind == "model" or (isinstance(shape, RecordShape) and "usage" in shape.fields)

    @property
    def will_run(self) -> bool:
        """Whether its function is to be called: it has no result, and no recorded failure."""
        return not self.has_result and self._failure is None

    @property
    def has_key(self) -> bool:
        """Whether its function may have its idempotency key already, as an argument or otherwise.

        It may then be repeatable only under that key, and an experiment has other keys.
        """
        token = token_for(self._host.thread, self._host.folded, self.slot)
        return token in self._slots.given_keys or token.encode() in to_json(self.arguments)

    def supply(self, result: Any) -> None:
        """Give the result. If that happens before the function is called, it is not called."""
        self.result, self.has_result = result, True

    def repeats(self, recorded: Wire) -> bool:
        """Whether it has these arguments, but for fields that their classes have gained or lost."""
        return self._given.repeat(recorded, self.formerly)

    def spellings(self) -> Iterator[Wire]:
        """Its `arguments`, and then those that it had in another folder or an earlier release."""
        return self._given.spellings(self.formerly)

    def reuse(self, stored: Wire) -> None:
        """`supply` stored data, as the declared type. Its tokens do not count as spent."""
        self.supply(self._decoded(stored))
        self._is_reused = True

    def reuse_result(self, completed: ev.EffectCompleted) -> None:
        """`reuse` a recorded result, whose declared type may have changed since."""
        try:
            self.reuse(self._upgraded(completed))
            self.changed = completed.changed
        except Mismatch as mismatch:
            self._refuse_result(mismatch)

    def pause(self, status: Status) -> NoReturn:
        """Do not begin. The thread pauses with `status`, and the task runs again on `resume`."""
        halt(self._host, Halted(status))

    def add_usage(self, usage: Usage) -> None:
        """Count tokens that the function has spent. They are stored with the next commit."""
        with self._host.recording(new_work=False):
            self._host.record(ev.Spent(*self.task, key=own_key(self.key), usage=usage))
            self._reported += (usage,)
        self._host.count_usage(usage)

    def ask_what_happened(self) -> None:
        """Ask now what recovery would ask about this call, which began and is in doubt."""
        task = self._host.folded
        with self._host.recording(new_work=True):
            self._settle(task, task.effects[self.slot])

    # What a layer that gives effects retries and time-outs may use.

    def continue_from(self, first: "EffectCall", number: int) -> None:
        """Be try `number` of a call that has failed. All its tries have one idempotency key."""
        self.key, self._first_try = key_of_try(first.key, number), first
        # An earlier try may have changed an argument in place, which a recalled one does not.
        self._given = first._given

    def cut_off(self) -> None:
        """From its function: give up on code that has timed out, and that may go on running.

        It can log nothing more. If it was in an unrepeatable effect, that is in doubt.
        """
        host, flights = self._host, self._slots.flights
        with host.recording(new_work=False):
            flights[self.slot].is_cut_off = True
            inner = [flights.pop(slot) for slot in list(flights) if is_nested(slot, [self.slot])]
            for flight in inner:
                flight.land()
                flight.call._drop()
        for flight in reversed(inner) if self.repeatable else ():
            if not flight.call.repeatable:
                flight.call.ask_what_happened()

    def _drop(self) -> None:
        self._is_dropped = True
        if self._waits:
            self._waits.drop()

    # The sequence, and the two ways to wait within it.

    def perform(self) -> Any:
        """The effect's result, for a caller that may block."""
        host = self._host
        if host.policy:
            host.policy.read(self.key, repeatable=self.repeatable)
        try:
            try:
                is_logged = self._look_up()
                gate = self._gate()
                with gate.passed() if gate else _NOT_LIMITED, self._sequence(is_logged):
                    if self._source_turn:
                        self._source_turn[0].wait(self._source_turn[1])
                    try:
                        if self._must_run():
                            if self._must_not_end_first():
                                self._wait_for_turn()
                            host.flush()
                            self.supply(self._function(*self._given.args, **self._given.kwargs))
                    finally:
                        if host.workspace:
                            self._record_files()
            finally:
                if not (host.ends_in_a_commit and self._goes_with_step):
                    host.flush()
        except Exception:
            self._wait_for_turn()
            raise
        else:
            self._wait_for_turn()
        finally:
            self._leave_turns()
        return self.result

    async def aperform(self) -> Any:
        """`perform`, for a caller on an event loop."""
        try:
            self._waits = self._host.effect_waits()
            await self._aperform(self._waits)
        except Exception:
            await self._await_turn()
            raise
        else:
            await self._await_turn()
        finally:
            self._leave_turns()
        return self.result

    async def _aperform(self, waits: EffectWaits | None) -> None:
        if waits is None:
            with self._sequence(self._look_up()):
                if self._must_run():
                    self.supply(self._function(*self._given.args, **self._given.kwargs))
                self._record_files()
            return
        try:
            if policy := self._host.policy:
                read = partial(policy.read, self.key, repeatable=self.repeatable)
                must_read = policy.must_read(self.key, repeatable=self.repeatable)
                await waits.read_in_turn(read if must_read else None)
            is_logged = self._look_up()
            if gate := self._gate():
                async with gate.apassed(waits.flush):
                    await self._arun(waits, is_logged)
            else:
                await self._arun(waits, is_logged)
        finally:
            await waits.end()

    async def _arun(self, waits: EffectWaits, is_logged: bool) -> None:
        with self._sequence(is_logged):
            if self._source_turn:
                await waits.uninterrupted(self._source_turn[0].await_turn(self._source_turn[1]))
            try:
                if self._must_run():
                    if self._must_not_end_first():
                        await self._await_turn()
                    await waits.flush()
                    call = self._function, self._given.args, self._given.kwargs
                    self.supply(await waits.call(*call, repeatable=self.repeatable))
            except Exception:
                await self._arecord_files(waits)
                raise
            if self._host.workspace:
                await self._arecord_files(waits)

    @property
    def _goes_with_step(self) -> bool:
        """Whether it has ended with a reply, which no user's code gets before the next flush.

        A tool's result cannot wait so: a provider prepares the next request first.
        """
        return self.kind == "model" and self.has_result and not self._slots.flights

    def _gate(self) -> Gate | None:
        """A call that has its outcome already takes no place in a limit."""
        if not self.will_run:
            return None
        return self._host.gate(self.kind, self.key, self.slot, self._given.whole)

    def _must_not_end_first(self) -> bool:
        """Whether it lost a race in an earlier attempt."""
        return bool(self._turns and self.repeatable and self._turns.was_cut_off(self.slot))

    def _must_run(self) -> bool:
        """Whether the function is to be called. Raises the failure that stands in for that."""
        if self._failure and not self.has_result:
            self._host.failures[self.slot] = error = rebuilt_error(self._failure)
            raise error
        if self._turns and not self.has_result and self.kind != "agent":
            self._turns.run_anew(self.slot)  # An agent only gives what its thread has.
        return not self.has_result

    def _wait_for_turn(self) -> None:
        if self._turns:
            self._show_result()
            self._turns.wait(self.slot, self._after)

    async def _await_turn(self) -> None:
        if self._turns:
            self._show_result()
            await self._turns.await_turn(self.slot, self._after)

    def _show_result(self) -> None:
        if self.on_known and self.has_result:
            self.on_known(self.result)

    def _leave_turns(self) -> None:
        if self.slot:
            self._slots.occurrences.note_made(self.slot)
        if self._turns:
            self._turns.leave(self.slot)
        if self._source_turn:
            self._source_turn[0].leave(self._source_turn[1])

    @contextmanager
    def _sequence(self, is_logged: bool) -> Iterator[None]:
        """The steps that follow `_look_up`. The block calls the function, if it must."""
        if is_logged:
            yield
            return
        with self._intercepted() if self._host.interceptors else _NOT_INTERCEPTED:
            token = current_flight.set(flight := self._start())
            try:
                yield
                if flight.is_unwound:  # The function has swallowed it.
                    raise Halt
            except BaseException as error:
                self._end_with(error, flight)
                raise
            else:
                self._complete(settled=self._is_answer)
            finally:
                flight.land()
                with suppress(ValueError):  # A coroutine that is collected ends in another context.
                    current_flight.reset(token)

    def _intercepted(self) -> ExitStack:
        with ExitStack() as interceptors:
            for intercept in self._host.interceptors:
                interceptors.enter_context(intercept(self))
            return interceptors.pop_all()

    # Its changes to the workspace.

    def as_author(self) -> ev.FilesChanged:
        """The event for the files that it changes, without them."""
        outer = self._outer.as_author().calls if self._outer else []
        calls = [token_for(self._host.thread, self._host.folded, self.slot), *outer]
        call = *self.task, self.key, self.occurrence
        return ev.FilesChanged([], "task", *call, calls=calls, local=self.is_local)

    @property
    def _folder(self) -> TaskFolder | None:
        """The workspace, from its start on. A model call must not be given what others change."""
        return self._host.workspace if self._has_begun and self.kind != "model" else None

    def _record_files(self) -> None:
        if folder := self._folder:
            if self._edits:
                folder.bring(self._edits)
            try:
                folder.record(self.as_author())
            except LimitExceeded as error:  # The effect has happened, so its result is kept.
                self._host.halted = self._host.halted or refused(error)

    async def _arecord_files(self, waits: EffectWaits) -> None:
        if self._folder:
            await waits.call(self._record_files, (), {}, repeatable=False)

    # Looking it up, and logging it.

    def _look_up(self) -> bool:
        """Take a slot, and follow the log and the policy. Says whether the log had the result."""
        host, task = self._host, self._host.folded
        with host.recording(new_work=True):
            self._take_slot()
            if earlier := task.effects.get(self.slot):
                self._slots.met_failure |= earlier.failure is not None
                self._recall(task, earlier)
            elif self._slots.met_failure and not (self.repeatable or self._slots.has_branches):
                self._check_same_fallback(task)
            if self.has_result or self._failure:
                return True
            if done := self._done_in_earlier_try(task):
                self.reuse_result(done)
            elif task.questions or host.policy:
                self._follow_policy(task)
            return False

    def _done_in_earlier_try(self, task: Task) -> ev.EffectCompleted | None:
        """A retry of an effect's function must not repeat the unrepeatable effects inside it."""
        if self.repeatable or first_try(self.key) == self.key:
            return None
        prefix = self._slots.prefix()
        results: dict[str, list[ev.EffectCompleted]] = {}  # By the try in which each call was made.
        key = first_try(self.key)
        for each in task.effects.values():
            if each.completed and first_try(each.key) == key and self.repeats(each.arguments):
                within = each.key.removesuffix(own_key(each.key))
                results.setdefault(within, []).append(each.completed)
        made = len(results.get(prefix, ()))
        return next((those[made] for those in results.values() if len(those) > made), None)

    def _take_slot(self) -> None:
        slots, occurrences = self._slots, self._slots.occurrences
        self.key, self._after = occurrences.stored_key(self.key), occurrences.after()
        if self._after == "" and self.subject:
            self._after = first_on(self.subject())
        if self._first_try:
            self.occurrence = self._first_try.occurrence
        else:
            self.occurrence = occurrences.take(self.key, self._after, self._is_recorded_as)
        self.slot = effect_slot(self.key, self.occurrence)
        slots.reach(self.slot)
        if slots.has_branches or self._after is not None:
            self._peers = slots.turns()
            self._turns = self._peers if self._peers.join(self.slot) else None

    def _is_recorded_as(self, occurrence: int, arguments: Wire) -> bool:
        """Whether this is that recorded call, perhaps with the idempotency key of another.

        A branch takes its key before the call shows which record is its own.
        """
        if self.repeats(arguments):
            return True
        if not self._slots.given_keys:
            return False
        thread, task = self._host.thread, self._host.folded
        expected = self._slots.occurrences.expected(self.key, self._after)
        taken, own = (
            token_for(thread, task, effect_slot(self.key, number))
            for number in (expected, occurrence)
        )
        if digest_of("", self.arguments, taken) != digest_of("", arguments, own):
            return False
        given = self._given.with_key(taken, own, arguments)
        its = task.effects.get(effect_slot(self.key, occurrence))
        if not (equivalent(given.stored, arguments) or (its and (its.completed or its.failure))):
            return False  # Its function would run, and the key is where it cannot be put right.
        self._given = given
        return True

    def _start(self) -> Flight:
        host = self._host
        with host.recording(new_work=True):
            if not host.begin_effect(is_nested=self._slots.enclosing() is not None):
                self.pause(Status.CANCELLED)
            try:
                shorten = host.thread.last_arguments.shorten
                op, stored = shorten(self.key, self.lane, self._given.stored)
                self._record(
                    ev.EffectStarted,
                    arguments=stored,
                    op=op,
                    repeatable=self.repeatable,
                    supplied=self.has_result or self._failure is not None,
                    kind=self.kind,
                    after=self._after,
                    lane=0 if op is None else self.lane,
                )
            except BaseException:
                host.end_effect()
                raise
            self._slots.flights[self.slot] = flight = Flight(host, self)
            if host.workspace:
                self._has_begun, self._outer = True, self._slots.enclosing()
                if folder := self._folder:
                    folder.expect(self.as_author().calls[0])
            return flight

    def _end_with(self, error: BaseException, flight: Flight) -> None:
        """Log how the function ended. A cancellation or an exit leaves the effect in doubt."""
        host = self._host
        if flight.is_unwound and isinstance(error, Exception | Halt | BaseExceptionGroup):
            if isinstance(host.halted, Errored):
                self._fail(fault_of(host.halted.cause), void=True)
            else:
                self._fail(PAUSED)
        elif isinstance(error, InDoubt) and not self.repeatable:
            with host.recording(new_work=False):
                self._settle(host.folded, host.folded.effects[self.slot], fault_of(error).message)
        elif isinstance(error, Exception):
            fault = self._failure or whole_fault(error, host.reader.program.limits)
            # A child that could not reach the log has not failed, and goes on once that is back.
            lost_log = bool(host.folded.children) and outage_behind(error) is not None
            self._fail(fault, void=host.is_cancelled or host.halted == STOPPED or lost_log)
            host.failures[self.slot] = error

    def _recall(self, task: Task, earlier: Effect) -> None:
        """Take the result of an earlier attempt's call, or ask about one that never ended."""
        self._is_allowed = earlier.allowed and self.repeats(earlier.arguments)
        if earlier.in_flight and not self.repeatable and self._held_question(task) is None:
            self._settle(task, earlier)
            self._is_allowed = self.repeats(earlier.arguments)
        if not (earlier.completed or earlier.failure):
            return
        if self.repeats(earlier.arguments):
            if earlier.completed:
                self.supply(self._recalled(earlier.completed))
                self.changed = earlier.completed.changed
            else:
                self._recall_failure(earlier)
        elif (
            self._host.thread.is_workflow and (policy := self._host.policy) and policy.is_experiment
        ):
            return  # A what-if has changed its input, which makes it a new call.
        elif not self.repeatable and (earlier.completed or task.went_on_after(earlier)):
            error = EffectChanged(
                f"Effect {self.key!r} has run with {as_written(earlier.arguments)}, "
                f"and is now called with {as_written(self.arguments)}. "
                "Take clocks and random values from `ctx.now`, `ctx.uuid` and `ctx.random`, "
                f"or run it again with recover(fresh=[{self.key!r}]).",
                node=self.task[0],
                key=self.key,
            )
            self._raise_for_good(error)
        elif earlier.completed:
            self._slots.warn_of_unused(self.key, "it is now called with other arguments")

    def _check_same_fallback(self, task: Task) -> None:
        """A rebuilt error can lack what the node chose by. It must not act on a second branch."""
        if self._slots.enclosing() is not None:
            return
        for slot, skipped in task.effects.items():
            is_own = skipped.kind in ("plain", "tool") and skipped.key == own_key(skipped.key)
            if skipped.completed and is_own and slot not in self._slots.reached:
                error = EffectChanged(
                    f"After a failure that it caught, node {self.task[0]!r} performed effect "
                    f"{skipped.key!r}, and now calls {self.key!r} instead. A recorded error has "
                    "only its plain attributes, so read any others inside the effect's "
                    f"function. To go on this way all the same, recover(fresh=[{skipped.key!r}]).",
                    node=self.task[0],
                    key=skipped.key,
                )
                self._raise_for_good(error)
        self._slots.met_failure = False  # It has reached them all, so later calls need no check.

    def _recall_failure(self, earlier: Effect) -> None:
        """The node chose a branch by this failure, so it gets the failure again."""
        self._failure = earlier.failure

    def _raise_for_good(self, error: EventgraphError) -> NoReturn:
        """Raise an error of the engine's own. The attempt fails with it, even if it is caught."""
        host = self._host
        stick(host, refused(error) if error is host.refusal else raised(error, self.task[0]))
        raise error from None

    def _settle(self, task: Task, earlier: Effect, reason: str = "") -> None:
        """Ask what became of an effect in doubt, or take the answer."""
        question = {
            "effect": self.key,
            "arguments": earlier.arguments,
            "question": 'This effect began, and may or may not have happened. Answer "retry" to '
            'run it again, or {"result": value} if it did happen.',
        }
        if reason:
            question["reason"] = reason
        if folder := self._host.workspace:
            files = folder.changed_by(token_for(self._host.thread, task, self.slot))
            question["files"] = ANY.encode(files)
        asked = task.questions.get(self.slot)  # A later attempt does not know the reason.
        wire = asked.value if asked else question
        answer = ask(self._host, self.slot, wire, _answer_shape(self._shape))
        if answer != RETRY:
            self.supply(answer["result"])
            self._complete(settled=True)

    def _follow_policy(self, task: Task) -> None:
        """Supply a recorded result or a stub, hold the call, or leave it to run."""
        if held := self._held_question(task):  # The answer holds, whoever runs the thread now.
            self._hold(task, held["reason"])
        elif policy := self._host.policy:
            self._decide(task, policy)

    def _decide(self, task: Task, policy: ForkPolicy) -> None:
        has_asked = any(is_nested(slot, [self.slot]) for slot in task.questions)
        token = token_for(self._host.thread, task, self.slot)
        is_safe = self.repeatable and not (policy.is_experiment and self.has_key)
        digest, *former = (digest_of(self.key, each, token) for each in self.spellings())
        decision = policy.decide(
            PlannedCall(
                self.key,
                self.occurrence,
                digest,
                is_safe,
                self.task,
                task.position,
                self.kind == "model",
                has_asked,
                BranchTrail(task.effects, self._after),
                tuple(former),
                self.is_local and self._host.workspace is not None,
            )
        )
        source, folder = decision.source, self._host.workspace
        if folder and decision.edits and not folder.can_bring(decision.edits):
            decision = policy.without_result(repeatable=is_safe, reason=OTHER_FILES)
        if source and (self._after is not None or source.is_concurrent):
            turns = self._slots.turns_of(id(source.peers), partial(policy.spans_beside, source))
            self._source_turn = (turns, source) if turns.join(source) else None
        if decision.treatment is Treatment.RECORDED and source and source.failure:
            self._failure = source.failure
        elif decision.treatment in (Treatment.RECORDED, Treatment.STUBBED):
            is_stub = decision.treatment is Treatment.STUBBED
            try:
                wire, changed = decision.result, self.changed
                if not is_stub and source and source.completed:
                    wire, changed = self._upgraded(source.completed), source.completed.changed
                self.supply(self._shape.decode(wire, Reading(lax=is_stub)))
                self._is_reused, self.changed = True, changed
            except Mismatch as mismatch:
                if is_stub:
                    subject = f"The stub of effect {self.key!r} (fork again with another)"
                    self._raise_for_good(refusal_of(self._host, mismatch, subject))
                decision = policy.without_result(repeatable=is_safe)
        self._edits = decision.edits
        if decision.treatment is Treatment.HELD and not self._is_allowed:
            self._hold(task, decision.reason)
        elif policy.is_experiment and not (self._is_allowed or policy.was_chosen_live(self.key)):
            self.on_key = self._hold_midway

    def _hold_midway(self) -> None:
        """Its end is logged first, since that closes any question about it."""
        self._fail(PAUSED)
        self._is_dropped = True
        self._hold(self._host.folded, NEW_KEY)

    def _held_question(self, task: Task) -> Wire:
        asked = task.questions.get(self.slot)
        return asked.value if asked and is_held(asked.value) else None

    def _hold(self, task: Task, reason: str) -> None:
        """Ask whether to run an effect that has not begun, or take the answer."""
        question = {
            "effect": self.key,
            "arguments": self.arguments,
            "held": True,
            "reason": reason,
            "question": 'This effect has not run. Answer "retry" to run it for real, or '
            '{"result": value} to go on as if it had given that.',
        }
        answer = ask(self._host, self.slot, question, _answer_shape(self._shape))
        if answer != RETRY:
            self.supply(answer["result"])
            self._is_reused = self._is_answer = True

    def _complete(self, *, settled: bool) -> None:
        if iscoroutine(self.result):
            self.result.close()
            error = InvalidArgument(f"Effect {self.key!r} is async. Use `await ctx.aeffect(...)`.")
            self._fail(fault_of(error), void=True)
            self._raise_for_good(error)
        # The effect has happened. So a result that cannot be stored leaves it in doubt, not failed.
        try:
            wire = encode(self._host, self.result, f"result of effect {self.key!r}", self._shape)
        except EventgraphError as refusal:
            self._raise_for_good(refusal)
        usage = getattr(self.result, "usage", None)
        is_counted = self._is_reused or any(usage is each for each in self._reported)
        usage = usage if isinstance(usage, Usage) and not is_counted else None
        if usage is not None:
            self._host.count_usage(usage)
        with self._host.recording(new_work=False):
            self._record(
                ev.EffectCompleted,
                result=wire,
                usage=usage,
                settled=settled,
                returns=self._returns,
                changed=self.changed,
            )
        self.result = self._decoded(wire)  # Exactly what a replay will give.

    def _fail(self, fault: ev.Fault, *, void: bool = False) -> None:
        with self._host.recording(new_work=False):
            self._record(ev.EffectFailed, error=fault, void=void)

    @property
    def _returns(self) -> Wire:
        return None if self._shape is ANY or self.kind == "model" else layout(self._shape)

    def _upgraded(self, completed: ev.EffectCompleted) -> Wire:
        """A result of another run, as its type now reads it. Raises `Mismatch`."""
        if completed.returns == self._returns:
            return completed.result
        return Upgrade(self._shape, completed.result, completed.returns).wire

    def _recalled(self, completed: ev.EffectCompleted) -> Any:
        """The result as its type now reads it. A default that varies is stored, once it is made."""
        returns = self._returns
        if completed.returns == returns:
            return self._decoded(completed.result)
        try:
            upgrade = Upgrade(self._shape, completed.result, completed.returns)
        except Mismatch as mismatch:
            self._refuse_result(mismatch)
        result = self._decoded(upgrade.wire)
        if upgrade.varying:
            wire = encode(self._host, result, f"result of effect {self.key!r}", self._shape)
            self._host.record(ev.Upgraded(*self.task, slot=self.slot, value=wire, returns=returns))
        return result

    def _decoded(self, wire: Wire) -> Any:
        try:
            return self._shape.decode(wire, Reading())
        except Mismatch as mismatch:
            self._refuse_result(mismatch)

    def _refuse_result(self, mismatch: Mismatch) -> NoReturn:
        subject = f"The recorded result of effect {self.key!r} (recover's `fresh` discards it)"
        self._raise_for_good(refusal_of(self._host, mismatch, subject))

    def _record(self, event_type: type[ev.EffectEvent], /, **fields: Any) -> None:
        if self._is_dropped:
            raise Halt
        event = event_type(*self.task, key=self.key, occurrence=self.occurrence, **fields)
        self._host.record(event)
        self._slots.flights.pop(self.slot, None)
        if self._peers and event_type is not ev.EffectStarted and self._peers.join_last(self.slot):
            self._turns = self._peers


def _answer_shape(result: Shape) -> Shape:
    """The answers that a held effect, or one in doubt, takes."""
    happened = FieldsShape('{"result": value}', frozenset({"result"}))
    happened.fields["result"] = result
    return UnionShape([LiteralShape([(RETRY, RETRY)]), happened])


def enclosing_host() -> TaskHost | None:
    """The host of the effect whose function is the caller, if there is one."""
    flight = current_flight.get()
    return flight.host if flight else None


def discard_events(
    thread: Thread, scope: int, key: ev.TaskKey, fresh: Collection[str]
) -> Iterator[ev.EffectsDiscarded]:
    """The events that drop the `fresh` results of a task that is about to run again."""
    task = thread.frames[scope].task(*key)
    if task is None or task.result or task.parked:
        return
    named = (e for e in task.effects.values() if e.key in fresh or first_try(e.key) in fresh)
    ended = [effect for effect in named if effect.completed or effect.failure]
    if keys := sorted({effect.key for effect in ended}):
        yield ev.EffectsDiscarded(*key, scope, keys=keys, failures=any(e.failure for e in ended))
    if task.inner is not None:
        for inner, _ in thread.frames[task.inner].in_order():
            yield from discard_events(thread, task.inner, inner, fresh)
