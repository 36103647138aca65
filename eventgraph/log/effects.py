"""A thread's effects, each with its whole arguments and its end."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from eventgraph.core import events as ev
from eventgraph.core.codec.outside import plain
from eventgraph.core.codec.wire import Wire
from eventgraph.core.fold import Topologies
from eventgraph.core.state import effect_slot
from eventgraph.log.lineage import Lineage
from eventgraph.log.replay import ends_step, walk


@dataclass
class EffectRecord:
    """One call of an effect. With no `end` it is under way, or in doubt."""

    position: int
    step: int
    start: ev.EffectStarted
    stored_arguments: Wire
    end: ev.EffectCompleted | ev.EffectFailed | None = None

    @property
    def node(self) -> str:
        return self.start.node

    @property
    def key(self) -> str:
        return self.start.key

    @property
    def args(self) -> list[Any]:
        return list(plain(self.stored_arguments["args"]))

    @property
    def kwargs(self) -> dict[str, Any]:
        return dict(plain(self.stored_arguments["kwargs"]))

    @property
    def result(self) -> Any:
        """As plain data. None unless it completed."""
        return plain(self.end.result) if isinstance(self.end, ev.EffectCompleted) else None


def effects(lineage: Lineage, topologies: Topologies, after: int) -> Iterator[EffectRecord]:
    """In the order of their starts, each once its end is known."""
    queue: deque[EffectRecord] = deque()
    unended: dict[tuple[object, ...], EffectRecord] = {}
    for thread, event in walk(lineage, topologies, after):
        if isinstance(event, ev.EffectEvent):
            slot = effect_slot(event.key, event.occurrence)
            name = *event.address, slot
            if isinstance(event, ev.EffectStarted):
                task = thread.frames[event.scope].task(event.node, event.send)
                assert task is not None
                arguments = task.effects[slot].arguments
                unended[name] = EffectRecord(thread.position, thread.step + 1, event, arguments)
                queue.append(unended[name])
            elif isinstance(event, ev.EffectCompleted | ev.EffectFailed) and name in unended:
                unended.pop(name).end = event
        elif isinstance(event, ev.Abandoned) or ends_step(event) is not None:
            unended.clear()
        while queue and (queue[0].end or not unended):
            yield queue.popleft()
    yield from queue
