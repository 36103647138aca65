"""The effects that other tasks had under way at the place of a fork."""

from msgspec.structs import replace

from eventgraph.core import events as ev
from eventgraph.core.state import effect_slot
from eventgraph.engine.durable.effects import is_nested
from eventgraph.log.log import Log


def end_bystanders(log: Log, source: str, fork: str, edited: ev.EffectStarted | None) -> None:
    """Give the effects that were under way at the fork their recorded ends.

    They did happen, once, so they are not left in doubt. One that encloses the edit is.
    """
    journal = log._threads.open(fork)
    base = log._threads.lineage(fork).row.base
    under_way = {
        (*address, slot)
        for address, task in journal.thread.tasks()
        for slot, effect in task.effects.items()
        if effect.in_flight and not (edited and _encloses(address, slot, edited))
    }
    for entry in log.scan(source, after=base):
        event = entry.event
        if not under_way or isinstance(event, ev.Claimed | ev.Released):
            break
        if isinstance(event, ev.EffectEvent):
            name = *event.address, effect_slot(event.key, event.occurrence)
            if name in under_way and isinstance(event, ev.EffectCompleted):
                journal.record(replace(event, usage=None))
            under_way.discard(name)
    journal.flush()


def _encloses(task: ev.Address, slot: str, inner: ev.EffectStarted) -> bool:
    same_task = task == inner.address
    return same_task and is_nested(effect_slot(inner.key, inner.occurrence), [slot])
