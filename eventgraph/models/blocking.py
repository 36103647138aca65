"""Awaiting a call that may block for as long as a model takes."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


async def on_worker(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Like `asyncio.to_thread`, whose few threads would make concurrent calls queue."""
    worker, context = ThreadPoolExecutor(1, "eventgraph-model"), copy_context()
    pending = worker.submit(lambda: context.run(function, *args, **kwargs))
    worker.shutdown(wait=False)
    return await asyncio.wrap_future(pending)
