"""`@step`: a function whose calls are effects of the task that makes them.

A call is one plain effect, with the function's name as its key and its arguments by name. Each
further try under a `Retry` is an effect of its own, such as "pay~try2", so the log counts them.
"""

import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial, wraps
from inspect import isasyncgenfunction, iscoroutinefunction, isgeneratorfunction, unwrap
from pathlib import Path
from time import sleep
from types import FunctionType
from typing import Any, TypeVar, overload
from weakref import WeakSet

from eventgraph.core.codec.shapes import is_text
from eventgraph.core.codec.wire import Mismatch
from eventgraph.core.errors import InDoubt, InvalidArgument, suggest
from eventgraph.core.porting import STEP_KEYWORDS, with_hints
from eventgraph.engine.branches import running_loop
from eventgraph.engine.context import Context, effect_call, host_of, slots_of
from eventgraph.engine.current import current_context, watch_threads
from eventgraph.engine.effects import EffectCall
from eventgraph.engine.host import refusal_of, stick
from eventgraph.engine.outcomes import refused
from eventgraph.engine.pool import Ended, start_thread
from eventgraph.engine.pool import unwrap as result_of_thread
from eventgraph.graph.builder import Graph, Retry, pause_after
from eventgraph.graph.program import is_async_callable
from eventgraph.log.clock import limited_by, monotonic, real_wait, timed_work, was_moved_past
from eventgraph.workflows.signatures import Declaration, LoggedArguments

F = TypeVar("F", bound=Callable[..., Any])

_POLL_S = 0.05
"""How often a step that waits looks whether its task has been paused or stopped."""

_wrappers: WeakSet[Callable[..., Any]] = WeakSet()


@overload
def step(function: F, /) -> F: ...
@overload
def step(
    *,
    name: str | None = None,
    repeatable: bool = False,
    retry: Retry | None = None,
    timeout: float | None = None,
    omit: Collection[str] = (),
) -> Callable[[F], F]: ...
@with_hints(STEP_KEYWORDS)
def step(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    repeatable: bool = False,
    retry: Retry | None = None,
    timeout: float | None = None,
    omit: Collection[str] = (),
) -> Any:
    """Log each call of a function, so that a task which runs again gets its result back.

    A call that began and never ended, or ran for over `timeout` seconds, is in doubt and pauses the
    thread, unless the step is `repeatable`. `omit` names parameters to keep out of the log.
    A result that is not plain data, such as an SDK's reply, needs a return hint. For an approval,
    call `interrupt` in the function. Outside any run, the step is the plain function.
    """

    def decorate(function: Any) -> Any:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(decorate(function.__func__))
        check_function("step", function)
        omitted = frozenset([omit] if isinstance(omit, str) else omit)
        key = _name_of(function) if name is None else name
        return _wrapper(_StepPlan(Declaration(function), key, repeatable, retry, timeout, omitted))

    watch_threads()
    return decorate if function is None else decorate(function)


def check_function(decorator: str, function: object) -> None:
    if not callable(function):
        raise InvalidArgument(
            f"`{decorator}` takes a function, not {function!r:.80}. Give its options by keyword, "
            f"as in @{decorator}(name=...)."
        )
    if isgeneratorfunction(function) or isasyncgenfunction(function):
        raise InvalidArgument(
            f"A {decorator} has one result, so {_name_of(function)} cannot be a generator. Return "
            "a list, and report the items on the way with `eventgraph.progress`."
        )


def _name_of(function: Any) -> str:
    """Like "pay", or "Shop.pay" for a method."""
    while isinstance(function, partial):
        function = function.func
    name: str = getattr(function, "__name__", type(function).__name__)
    owner = getattr(function, "__qualname__", "").split(".")[-2:-1]
    return name if owner in ([], ["<locals>"]) else f"{owner[0]}.{name}"


def _module_of(function: Any) -> str:
    """Its name is the same whether the module was imported or is the program."""
    module = sys.modules.get(name := getattr(unwrap(function), "__module__", ""))
    if name != "__main__" or module is None:
        return name
    return module.__spec__.name if module.__spec__ else Path(vars(module).get("__file__", "")).stem


@dataclass
class _StepPlan:
    declaration: Declaration
    name: str
    repeatable: bool
    retry: Retry | None
    timeout: float | None
    omit: frozenset[str]

    def __post_init__(self) -> None:
        function = self.declaration.function
        path = getattr(function, "__qualname__", self.name).replace("<locals>.", "")
        self.full_name = f"{_module_of(function)}.{path}"
        self._warned_of: set[str] = set()
        if problem := self._problem():
            raise InvalidArgument(f"Step {_name_of(function)} has {problem}")

    def warn_of_lost_change(self, parameter: str, reason: str) -> None:
        import logging  # It is slow to import.

        if parameter not in self._warned_of:
            self._warned_of.add(parameter)
            logging.getLogger("eventgraph").warning(
                "Step %r changed its argument %r, and the log cannot hold that: %s. After a pause "
                "or a crash the change will be missing. Name its items' classes in the "
                "parameter's hint, or return what the workflow needs.",
                self.name,
                parameter,
                reason,
            )

    def _problem(self) -> str | None:
        timeout, parameters = self.timeout, self.declaration.signature.parameters
        if not (is_text(self.name) and self.name):
            return f"name={self.name!r}. Give it as text."
        if not isinstance(self.retry, Retry | None):
            return f"retry={self.retry!r}. Give a Retry, such as Retry(tries=3)."
        if self.retry and self.retry.fresh:
            return "a Retry with `fresh`, which only a node's takes. Make those steps repeatable."
        if not (timeout is None or (isinstance(timeout, int | float) and timeout > 0)):
            return f"timeout={timeout!r}. Give a positive number of seconds."
        if unknown := sorted(self.omit - parameters.keys()):
            return f"no parameter {unknown[0]!r} to omit. {suggest(unknown[0], parameters)}"
        return None


def _wrapper(plan: _StepPlan) -> Callable[..., Any]:
    """A real function, since frameworks look at what kind of thing a tool is."""
    function = plan.declaration.function
    hides_async = iscoroutinefunction(unwrap(function))

    def call(*args: Any, **kwargs: Any) -> Any:
        if (ctx := current_context()) is None:
            return function(*args, **kwargs)
        if hides_async and running_loop():  # A plain decorator hands the coroutine on.
            return acall(*args, **kwargs)
        return _StepCall(plan, ctx, args, kwargs).perform()

    async def acall(*args: Any, **kwargs: Any) -> Any:
        if (ctx := current_context()) is None:
            return await function(*args, **kwargs)
        return await _StepCall(plan, ctx, args, kwargs).aperform()

    _wrappers.add(wrapper := wraps(function)(acall if is_async(function) else call))
    return wrapper


def is_step(function: Any) -> bool:
    """Whether it is a step, or a method or a wrapper of one."""
    return _is_wrapper(unwrap(function, stop=_is_wrapper))


def _is_wrapper(function: Any) -> bool:
    function = getattr(function, "__func__", function)
    return isinstance(function, FunctionType) and function in _wrappers


def is_async(function: Any) -> bool:
    if isinstance(function, Graph):  # A workflow.
        function = vars(function)["__wrapped__"]
    return is_async_callable(function)


class _StepCall:
    """One call of a step, through all its tries."""

    def __init__(
        self, plan: _StepPlan, ctx: Context, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._plan, self._ctx, self._host = plan, ctx, host_of(ctx)
        limits = self._host.reader.program.limits
        self._arguments = LoggedArguments(plan.declaration, args, kwargs, plan.omit, limits)
        self._key = slots_of(ctx).key_for(plan.name, plan.full_name)
        self._tries: list[EffectCall] = []
        self._has_run = False
        """Whether the latest try called the function, and did not take its end from a log."""

    def perform(self) -> Any:
        while True:
            try:
                return self._ended(self._next_try(self._call).perform())
            except Exception as error:
                if (pause := self._pause_after(error)) is None:
                    raise
            for seconds in self._slices(pause):
                sleep(seconds)

    async def aperform(self) -> Any:
        import asyncio  # It is slow to import.

        while True:
            try:
                return self._ended(await self._next_try(self._acall).aperform())
            except Exception as error:
                if (pause := self._pause_after(error)) is None:
                    raise
            for seconds in self._slices(pause):
                await asyncio.sleep(seconds)

    def _next_try(self, function: Callable[..., Any]) -> EffectCall:
        plan, logged = self._plan, self._arguments.by_name
        returns = plan.declaration.result_shape
        call = effect_call(
            self._ctx, "plain", self._key, function, logged, plan.repeatable, returns
        )
        call.subject = self._arguments.subject
        if self._tries:
            call.continue_from(self._tries[0], len(self._tries) + 1)
        self._tries.append(call)
        self._has_run = False
        return call

    def _returned(self, result: Any) -> Any:
        """The function has returned, so what it did to its arguments is logged with its result."""
        self._tries[-1].changed = self._arguments.changes(self._plan.warn_of_lost_change)
        return result

    def _ended(self, result: Any) -> Any:
        """A result from a log brings what the function did to its arguments."""
        if not self._has_run and (changed := self._tries[-1].changed):
            try:
                self._arguments.repeat(changed)
            except Mismatch as mismatch:
                subject = f"The argument that step {self._plan.name!r} changed"
                stick(self._host, refused(error := refusal_of(self._host, mismatch, subject)))
                raise error from None
        return result

    def _pause_after(self, error: Exception) -> float | None:
        """Seconds until the next try, or None to give up."""
        retry, failures = self._plan.retry, self._host.failures
        if error is self._host.refusal and self._tries and self._tries[-1].has_result:
            error.add_note(f"Step {self._plan.name!r} declares its result by its return hint.")
        if retry is None or self._host.halted:
            return None
        pause = pause_after(retry, len(self._tries), error)
        if pause is None:  # If this error ends the task, `recover` grants every try again.
            failures.update({call.slot: error for call in self._tries if call.slot in failures})
        return pause if pause is None or self._has_run else 0.0

    def _slices(self, seconds: float) -> Iterator[float]:
        """Short waits that add up to `seconds`, or end early with the task."""
        deadline, host = monotonic() + seconds, self._host
        while monotonic() < deadline and not (host.halted or host.is_cancelled):
            yield min(real_wait(deadline), _POLL_S)

    def _bound(self, logged: dict[str, Any]) -> Callable[[], Any]:
        self._has_run = True
        args, kwargs = self._arguments.for_call(logged)
        return partial(self._plan.declaration.function, *args, **kwargs)

    def _call(self, /, **logged: Any) -> Any:
        function, timeout = self._bound(logged), self._plan.timeout
        if timeout is None:
            return self._returned(function())
        thread = _StepThread(function)
        with timed_work(deadline := monotonic() + timeout):
            start_thread(thread)
            while thread.is_alive() and (left := deadline - monotonic()) > 0:
                thread.join(min(left, _POLL_S))
        if thread.ended is None or was_moved_past(deadline):
            raise self._time_out()
        return self._returned(result_of_thread(thread.ended))

    async def _acall(self, /, **logged: Any) -> Any:
        import asyncio  # It is slow to import.

        if self._plan.timeout is None:
            return self._returned(await self._bound(logged)())
        try:
            async with limited_by(limit := asyncio.timeout(self._plan.timeout)):
                return self._returned(await self._bound(logged)())
        except Exception:
            if not limit.expired():
                raise
        raise self._time_out()

    def _time_out(self) -> Exception:
        plan = self._plan
        self._tries[-1].cut_off()
        message = f"Step {plan.name!r} timed out after {plan.timeout:g} s."
        return TimeoutError(message) if plan.repeatable else InDoubt(message)


class _StepThread(threading.Thread):
    """Calls a sync function that has a time-out. Python cannot stop it, so it is left behind."""

    ended: Ended[Any] | None = None

    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__(name="eventgraph-step")
        self._function, self._variables = function, copy_context()

    def run(self) -> None:
        try:
            self.ended = self._variables.run(self._function), None
        except BaseException as error:
            self.ended = None, error
