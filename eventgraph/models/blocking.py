"""Awaiting a call that may block for as long as a model takes."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


async def on_worker(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Like `asyncio.to_thread`, whose few threads would make concurrent calls queue."""
    pending, context = Future[T](), copy_context()

    def work() -> None:
        if pending.set_running_or_notify_cancel():
            try:
                pending.set_result(context.run(function, *args, **kwargs))
            except BaseException as error:
                pending.set_exception(error)

    # A daemon, since a call that nobody awaits any more must not keep the process from ending.
    threading.Thread(target=work, name="eventgraph-model", daemon=True).start()
    return await asyncio.wrap_future(pending)
