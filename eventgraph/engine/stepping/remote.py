"""Nodes that run on an executor, which may be other processes or machines.

Only a node's function and its state travel. Its result is checked and logged by the runner.
"""

from collections.abc import Callable, Mapping
from copy import deepcopy
from inspect import iscoroutine
from os import urandom
from typing import TYPE_CHECKING, Any, NoReturn

from eventgraph.core.errors import InvalidArgument, InvalidGraph, InvalidValue
from eventgraph.engine.durable.context import Context
from eventgraph.engine.stepping.outcomes import fault_of

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from eventgraph.engine.stepping.attempt import Attempt


def check_executor(executor: Any) -> "Executor | None":
    if hasattr(executor, "get_executor"):  # A Dask client.
        executor = executor.get_executor()
    if executor is None or (hasattr(executor, "submit") and not isinstance(executor, type)):
        return executor
    raise InvalidArgument(f"`executor` is a concurrent.futures.Executor, not {executor!r}.")


def call_remotely(attempt: "Attempt", state: Mapping[str, Any]) -> Any:
    """Wait for what the node returns. Without an executor it runs here, under the same rules."""
    function, executor = attempt.function, attempt.run.options.executor
    arguments = (state, _RemoteContext(attempt)) if function.takes_context else (state,)
    if executor is None:
        return function.call(*arguments)
    future = executor.submit(_perform, _Job(function.call, arguments))
    attempt.interrupt = future.cancel
    if attempt.is_over or attempt.run.is_stopping:
        future.cancel()
    if isinstance(returned := future.result(), _Raised):
        raise returned.rebuilt()
    return returned


class _Job:
    """Opaque and unique, since Dask looks into plain arguments and merges calls that are equal."""

    has_travelled = False

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.function, self.arguments, self.nonce = function, arguments, urandom(16)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, has_travelled=True)

    def call(self) -> Any:
        returned = self.function(*self.arguments)
        if iscoroutine(returned):
            import asyncio  # It is slow to import.

            return asyncio.run(returned)
        return returned


def _perform(job: _Job) -> Any:
    """What cannot make the way back would break a process pool, and leave Dask's caller waiting."""
    try:
        returned = job.call()
    except Exception as error:
        if job.has_travelled and _obstacle(error):
            return _Raised(error)
        raise
    if job.has_travelled and (obstacle := _obstacle(returned)):
        raise InvalidValue(f"Its result cannot be sent back: {obstacle}. Return plain data.")
    return returned


def _obstacle(value: object) -> Exception | None:
    """Why `value` cannot travel. A copy takes it apart and rebuilds it, as an executor does."""
    try:
        deepcopy(value)
    except Exception as error:
        return error
    return None


class _Raised:
    """The parts that can travel, of an error that cannot."""

    def __init__(self, error: Exception) -> None:
        self._kind, self._traceback = type(error), fault_of(error).traceback
        self._args = (str(error),) if _obstacle(error.args) else error.args
        self._facts = {name: fact for name, fact in vars(error).items() if not _obstacle(fact)}

    def rebuilt(self) -> Exception:
        error = self._kind.__new__(self._kind)
        error.args = self._args
        vars(error).update(self._facts)
        error.add_note(f"On the executor:\n{self._traceback}")
        return error


class _RemoteContext:
    """The facts of a `Context`, and nothing that needs the log."""

    cancelled = False

    def __init__(self, attempt: "Attempt") -> None:
        self.thread, self.attempt = attempt.run.journal.name, attempt.number
        self.step, self.node = attempt.task.step, attempt.task.node

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not (name == "context" or hasattr(Context, name)):
            raise AttributeError(name)
        raise InvalidGraph(
            f"Node {self.node!r} is remote, so it cannot use `ctx.{name}`. An executor may run it "
            "twice, and it cannot reach the log, so it must be a pure function of its state. Move "
            "effects and questions to another node, or drop remote=True.",
            node=self.node,
        )
