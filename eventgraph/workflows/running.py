"""The methods of `Context` as functions, which find the running task themselves.

Outside any run each does the plain thing, so that a unit test needs no engine. Only a question
has nobody to go to, mail nobody to come from, and memory no log.
"""

from datetime import datetime, timedelta
from functools import wraps
from random import random as any_random
from typing import TYPE_CHECKING, Any, cast
from uuid import UUID, uuid4

from eventgraph.core.errors import InvalidArgument
from eventgraph.engine.context import Context
from eventgraph.engine.current import current_context
from eventgraph.log import clock
from eventgraph.log.views import to_time

if TYPE_CHECKING:
    from eventgraph.engine.memory import TaskMemory

    interrupt = cast(Context, None).interrupt  # The method's overloads.
else:

    def interrupt(question: Any, **options: Any) -> Any:
        """The answer to `question`, or a pause until there is one.

            if eventgraph.interrupt(f"Charge {cents} cents?", returns=bool):
                charge(cents)

        Give an approval `returns=bool`: otherwise any answer is taken, and the text "no" is true.
        Answer with `engine.resume(result, True)` or `eventgraph resume`. The task then runs again
        from its top. `Context.interrupt` describes `timeout`, `default` and `update`.
        """
        if ctx := current_context():
            return ctx.interrupt(question, **options)
        raise InvalidArgument(
            f"Nobody can answer {question!r:.80} outside a run. Run the workflow on an engine, "
            'which in a test can be Engine(workflow, ":memory:").'
        )


class _CurrentMemory:
    """`Context.memory`, of whichever task uses it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        from eventgraph.engine.memory import TaskMemory  # Few workflows need it.

        @wraps(method := getattr(TaskMemory, name))
        def call(*args: Any, **kwargs: Any) -> Any:
            if ctx := current_context():
                return method(ctx.memory, *args, **kwargs)
            raise InvalidArgument(
                "Outside a run there is no telling whose memory is meant. Use `log.memory`, or run "
                'the workflow on an engine, which in a test can be Engine(workflow, ":memory:").'
            )

        return call

    def __repr__(self) -> str:
        return "<Memory of the running task>"


memory = cast("TaskMemory", _CurrentMemory())


def sleep(seconds: float | timedelta) -> None:
    """`Context.sleep`: pause the task until a deadline that outlives the process."""
    if ctx := current_context():
        ctx.sleep(seconds)
    else:
        clock.sleep(_length(seconds))


async def asleep(seconds: float | timedelta) -> None:
    """`sleep` for async code."""
    ctx = current_context()
    await (ctx.asleep(seconds) if ctx else clock.asleep(_length(seconds)))


def receive(topic: str | None = None, **options: Any) -> Any:
    """`Context.receive`: the thread's next message on `topic`, or a pause until there is one."""
    if ctx := current_context():
        return ctx.receive(topic, **options)
    raise InvalidArgument(
        "No mail can come outside a run. Run the workflow on an engine, which in a test can be "
        'Engine(workflow, ":memory:").'
    )


async def areceive(topic: str | None = None, **options: Any) -> Any:
    """`receive` for async code."""
    return receive(topic, **options)


def now() -> datetime:
    """`Context.now`: the time in UTC, which is the same when the task runs again."""
    return ctx.now() if (ctx := current_context()) else to_time(clock.now_us())


def uuid() -> UUID:
    """`Context.uuid`: a new UUID, which is the same when the task runs again."""
    return ctx.uuid() if (ctx := current_context()) else uuid4()


def random() -> float:
    """`Context.random`: a number from 0 up to 1, which is the same when the task runs again."""
    return ctx.random() if (ctx := current_context()) else any_random()


def idempotency_key(key: str) -> str:
    """`Context.idempotency_key`: a token for the step `key`, the same in all its tries."""
    return ctx.idempotency_key(key) if (ctx := current_context()) else uuid4().hex


def progress(value: Any) -> None:
    """`Context.progress`: send `value` to the run's stream."""
    if ctx := current_context():
        ctx.progress(value)


def _length(duration: float | timedelta) -> float:
    return max(duration.total_seconds() if isinstance(duration, timedelta) else duration, 0)
