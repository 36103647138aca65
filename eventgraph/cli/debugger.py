"""pdb, for a replay."""

import pdb
import sys
from bdb import BdbQuit
from collections.abc import Callable
from inspect import iscoroutinefunction
from typing import Any

from eventgraph.cli.exits import Exit


def post_mortem(error: Exception) -> None:
    pdb.post_mortem(error.__traceback__)


def stop_inside(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a node, so that the debugger stops as it is entered."""

    def traced(*args: Any) -> Any:
        sys.settrace(_tracer())
        try:
            return function(*args)
        except BdbQuit:
            raise SystemExit(Exit.FAILED) from None
        finally:
            sys.settrace(None)

    async def traced_async(*args: Any) -> Any:
        sys.settrace(_tracer())
        try:
            return await function(*args)
        except BdbQuit:
            raise SystemExit(Exit.FAILED) from None
        finally:
            sys.settrace(None)

    return traced_async if iscoroutinefunction(function) else traced


def _tracer() -> Callable[..., Any]:
    """`Pdb.runcall` does the same, but cannot await, and takes `quit` for a return of None."""
    debugger = pdb.Pdb()
    debugger.reset()
    return debugger.trace_dispatch
