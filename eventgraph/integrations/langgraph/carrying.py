"""The effects that a hosted node made before an interrupt, carried to the task that resumes it.

LangGraph runs such a node again from its start, and that is another task of ours. Each call that
the same LangGraph task repeats there gets its earlier result, as it would within one task.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256

import msgspec
from langgraph.config import get_config

from eventgraph.core.codec.wire import Wire, to_json
from eventgraph.core.events import EffectCompleted
from eventgraph.engine.context import Context, host_of
from eventgraph.engine.effects import EffectCall


class CarriedEffects:
    def __init__(self, ctx: Context, carried: list[Wire]) -> None:
        """Intercepts the task's effects from here on. `carried` is what `completed` last gave."""
        self._thread, self._host, self._carried = ctx.thread, host_of(ctx), list(carried)
        self._callers: dict[str, str | None] = {}
        self._host.interceptors = [*self._host.interceptors, self._intercept]

    @contextmanager
    def _intercept(self, call: EffectCall) -> Iterator[None]:
        if call.context.thread == self._thread:  # A subagent inherits the interceptors.
            caller = self._callers[call.slot] = _langgraph_task()
            digest = _digest(call.key, call.arguments) if self._carried and call.will_run else None
            with self._host.recording(new_work=False):
                same = (e for e in self._carried if e[0] == digest and e[1] in (None, caller))
                if found := next(same, None):
                    self._carried.remove(found)
            if found:
                call.reuse_result(msgspec.convert(found[2], EffectCompleted))
        yield

    def completed(self) -> list[Wire]:
        """The task's results so far. One that was recalled after a crash has no known caller."""
        return [
            [_digest(each.key, each.arguments), self._callers.get(slot), each.completed]
            for slot, each in self._host.folded.effects.items()
            if each.completed
        ]


def _digest(key: str, arguments: Wire) -> str:
    return sha256(to_json([key, arguments])).hexdigest()[:32]


def _langgraph_task() -> str | None:
    try:
        return str(get_config()["configurable"]["checkpoint_ns"])
    except (RuntimeError, KeyError):
        return None
