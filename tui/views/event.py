"""One event: whole in the Event tab, and as a line of the trace.

Both are made from the event's fields, so a new type of event needs no change here. To give one
better words than its type and fields, add a case to `_of_task` or `_of_thread`.
"""

from typing import Any

import msgspec
from msgspec import structs
from textual.content import Content

from eventgraph import Status
from eventgraph.core import events as ev
from eventgraph.core.state import SLEEP
from eventgraph.debug.browsing.values import glimpse
from eventgraph.debug.text import clock, counted, duration, names
from eventgraph.log.views import run_id, to_time
from eventgraph.tui.cursor import CursorView, dispatched_epoch
from eventgraph.tui.rows import RowSheet, ShowRequest
from eventgraph.tui.text import BAD, FAINT, GOOD, NAME, WAITING, Part, line, status_word
from eventgraph.tui.views.state import hosts_name
from eventgraph.tui.views.subagents import show_subagents

_FIELD_CHARS_MAX = 40


def show_event(sheet: RowSheet, cursor: CursorView) -> None:
    entry = cursor.entry
    data = event_data(entry.event)
    time = f"{entry.time.astimezone():%Y-%m-%d %H:%M:%S.%f}"[:-3]
    sheet.heading(f"#{entry.position} {entry.event.type}", right=(time, FAINT), value=data)
    if cursor.hosts:
        sheet.note(f"inside {hosts_name(cursor)}")
    fields = structs.asdict(entry.event)
    faults = {name: value for name, value in fields.items() if isinstance(value, ev.Fault)}
    for name, value in data.items():
        if name != "type" and name not in faults:
            sheet.value((name, NAME), value, ("event", name))
    for reply in cursor.step.replies:
        if entry.position in (reply.call, reply.position):
            sheet.gap()
            sheet.add(("x shows the exact request", FAINT), intent=ShowRequest(reply.message))
    show_subagents(
        sheet, cursor, [each for each in cursor.subagents if each.belongs_to(entry.event)]
    )
    for name, fault in faults.items():
        sheet.gap()
        sheet.fault(fault, ("event", name))


def event_data(event: ev.Event) -> dict[str, Any]:
    """The event as it is stored, which is without the fields that have their defaults."""
    data: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(event))
    return data


def describe(event: ev.Event) -> Content:
    if isinstance(event, ev.TaskEvent):
        return line((ev.task_name(event.node, event.send), NAME), " ", *_of_task(event))
    return line(*_of_thread(event))


def _of_task(event: ev.TaskEvent) -> list[Part]:
    match event:
        case ev.TaskCompleted(instead=str(instead)):
            return [("is skipped" if instead == "skip" else "falls back", WAITING)]
        case ev.TaskCompleted(sends=[_, *_] as sends):
            return [("done", GOOD), f", {counted(len(sends), 'Send')}"]
        case ev.TaskCompleted(us=microseconds):
            return [("done", GOOD), (f" {duration(microseconds / 1e6)}", FAINT)]
        case ev.TaskRetried(error=error):
            return [("retries", WAITING), (f" {error.type}", FAINT)]
        case ev.TaskFailed(error=error):
            return [("FAILED", BAD), (f" {error.type}", FAINT)]
        case ev.Asked(question=question):
            return [("asks ", WAITING), (glimpse(question), FAINT)]
        case ev.Slept(topic=str(topic)):
            return [("waits for mail ", WAITING), (topic, FAINT)]
        case ev.Received(message=message):
            return [f"receives mail #{message}" if message else "gets no mail in time"]
        case ev.Slept(deadline_us=int(deadline)):
            return [("sleeps", WAITING), (f" until {clock(to_time(deadline))}", FAINT)]
        case ev.Postponed(deadline_us=deadline):
            return [("still asks", WAITING), (f" until {clock(to_time(deadline))}", FAINT)]
        case ev.Drew(slot=slot, text=text):
            return ["draws ", slot, (f" {glimpse(text)}", FAINT)]
        case ev.Spent(key=key, usage=usage):
            return [key, (f" spends {usage.total_tokens or '?'} tokens", FAINT)]
        case ev.Woke(slot=slot):
            return ["wakes" if slot.startswith(SLEEP) else "times out"]
        case ev.Answered(answer=answer):
            return ["is told ", (glimpse(answer), FAINT)]
        case ev.EffectStarted(key=key, supplied=True):
            return ["skips ", key, (", whose result is given", FAINT)]
        case ev.EffectStarted(key=key):
            return ["calls ", key]
        case ev.EffectCompleted(key=key, result=result):
            return [f"← {key} ", (glimpse(result), FAINT)]
        case ev.EffectFailed(key=key, error=ev.Fault(type="Interrupt", traceback="")):
            return [f"← {key} ", ("paused", WAITING)]
        case ev.EffectFailed(key=key, error=error):
            return [(f"← {key} FAILED", BAD), (f" {error.type}", FAINT)]
        case ev.Progressed(values=values):
            return ["progress ", (glimpse(values), FAINT)]
        case ev.SubgraphEntered():
            return ["enters subgraph"]
        case ev.ChildStarted(agent=agent):
            return ["delegates to ", agent]
        case ev.ChildAdvanced(reached=reached):
            return [(f"child at #{reached}", FAINT)]
        case ev.ChildStopped(status=status):
            return ["child ", status_word(status)]
    return _from_fields(event, omit=ev.TaskEvent.__struct_fields__)


def _of_thread(event: ev.Event) -> list[Part]:
    match event:
        case ev.ChannelWritten(channel=channel, value=value):
            return [f"write {channel} ", (glimpse(value), FAINT)]
        case ev.StepCommitted(next=ready) | ev.TurnStarted(next=ready):
            word = "commit" if isinstance(event, ev.StepCommitted) else "input"
            return [word, (f" → {names(ready) or 'end'}", FAINT)]
        case ev.Updated(rerouting=ev.Rerouting(next=ready)):
            return ["updated", (f" → {names(ready) or 'end'}", FAINT)]
        case ev.Mailed(value=value, topic=topic):
            return ["mail " + f"on {topic} " * bool(topic), (glimpse(value), FAINT)]
        case ev.Enqueued(writes=writes, steers=steers):
            given = glimpse({write.channel: write.value for write in writes})
            return ["steering input " if steers else "queued input ", (given, FAINT)]
        case ev.Dequeued(run=run):
            return [f"{run_id(run)} leaves the queue"]
        case ev.CancelRequested(run=run):
            return [(f"cancel {run_id(run)}" if run else "cancel", WAITING)]
        case ev.Claimed(call=call):
            return [(f"{call} begins", FAINT)]
        case ev.Released(status=status):
            return [
                ("ends: " if status is Status.COMPLETED else "stops: ", FAINT),
                status_word(status),
            ]
        case ev.Forked(parent=parent, effects=ev.EffectPolicy(experiment=True)):
            return [f"experiment on {parent}"]
        case ev.Forked(parent=parent):
            return [f"forked from {parent}"]
        case ev.BreakpointHit(when=when, node=node):
            return [(f"breakpoint {when} {node}", WAITING)]
        case ev.Extension() if epoch := dispatched_epoch(event):
            return ["receipt: epoch ", (epoch, FAINT)]
        case ev.Extension(namespace="strict.outcome", data={"outcome": str(outcome)}):
            return [f"receipt: {outcome.replace('_', ' ')}"]
        case ev.Extension(
            namespace="model.retried", data={"error": error, "wait": float(wait) | int(wait)}
        ):
            return [(f"model retries in {duration(wait)} ", WAITING), (glimpse(error), FAINT)]
        case ev.Extension(namespace=namespace, data=data):
            return [f"record {namespace} ", (glimpse(data), FAINT)]
        case ev.FilesChanged(changes=[first, *more], by=by):
            others = f" and {len(more):,} more" * bool(more)
            return [f"{by} changes ", (glimpse(first.path) + others, FAINT)]
        case ev.Rewound(to=position):
            return [f"rewound to #{position}"]
        case ev.GraphAdopted(digest=digest):
            return [(f"graph {digest[:8]}", FAINT)]
    return _from_fields(event)


def _from_fields(event: ev.Event, *, omit: tuple[str, ...] = ()) -> list[Part]:
    """The line of an event that has no words of its own: its type, then the start of each field."""
    fields = (
        f" {name}={glimpse(value, _FIELD_CHARS_MAX)}"
        for name, value in event_data(event).items()
        if name not in ("type", *omit)
    )
    return [event.type.replace("_", " "), ("".join(fields), FAINT)]
