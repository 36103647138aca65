"""One event: in a line, and whole."""

from typing import Any

import msgspec
from textual.content import Content

from eventgraph import Entry, Status
from eventgraph.core import events as ev
from eventgraph.core.contents import contents
from eventgraph.core.state import SLEEP
from eventgraph.debug.browsing.values import glimpse
from eventgraph.debug.text import clock, names
from eventgraph.log.views import to_time
from eventgraph.tui.cursor import CursorView, dispatched_epoch
from eventgraph.tui.rows import Sheet, ShowRequest
from eventgraph.tui.text import (
    BAD,
    FAINT,
    GOOD,
    NAME,
    WAITING,
    Part,
    counted,
    duration,
    line,
    status_word,
    task_name,
)
from eventgraph.tui.views.state import hosts_name
from eventgraph.tui.views.work import show_subagents


def show_event(sheet: Sheet, spot: CursorView) -> None:
    entry = spot.entry
    data = event_data(entry)
    time = f"{entry.time.astimezone():%Y-%m-%d %H:%M:%S.%f}"[:-3]
    sheet.heading(f"#{entry.position} {entry.event.type}", right=(time, FAINT), value=data)
    if spot.hosts:
        sheet.note(f"inside {hosts_name(spot)}")
    for name, value in data.items():
        if name not in ("type", "error"):
            sheet.value((name, NAME), value, ("event", name))
    for reply in spot.step.replies:
        if entry.position in (reply.call, reply.position):
            sheet.gap()
            sheet.add(("x shows the exact request", FAINT), intent=ShowRequest(reply.message))
    show_subagents(sheet, spot, [each for each in spot.subagents if each.belongs_to(entry.event)])
    if error := getattr(entry.event, "error", None):
        sheet.gap()
        sheet.fault(error, ("event", "error"))


def event_data(entry: Entry) -> dict[str, Any]:
    """As it is stored."""
    data: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(entry.event))
    return data


def describe(event: ev.Event) -> Content:
    if isinstance(event, ev.TaskEvent):
        return line((task_name((event.node, event.send)), NAME), " ", *_of_task(event))
    return line(*_of_thread(event))


def _of_task(event: ev.TaskEvent) -> list[Part]:
    match event:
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
        case ev.Slept(deadline_us=deadline):
            return [("sleeps", WAITING), (f" until {clock(to_time(deadline))}", FAINT)]
        case ev.Postponed(deadline_us=deadline):
            return [("still asks", WAITING), (f" until {clock(to_time(deadline))}", FAINT)]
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
    return _by_type(event)


def _of_thread(event: ev.Event) -> list[Part]:
    match event:
        case ev.ChannelWritten(channel=channel, value=value):
            return [f"write {channel} ", (glimpse(value), FAINT)]
        case ev.Routed(next=ready):
            word = "commit" if isinstance(event, ev.StepCommitted) else "input"
            return [word, (f" → {names(ready) or 'end'}", FAINT)]
        case ev.Updated(rerouting=ev.Rerouting(next=ready)):
            return ["updated", (f" → {names(ready) or 'end'}", FAINT)]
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
        case ev.Extension(namespace=namespace, data=data):
            return [f"record {namespace} ", (glimpse(data), FAINT)]
        case ev.GraphAdopted(digest=digest):
            return [(f"graph {digest[:8]}", FAINT)]
    return _by_type(event)


def _by_type(event: ev.Event) -> list[Part]:
    """The line of an event that has no wording of its own: its type, and its values."""
    values = (each.stored for each in contents(event) if each.role is ev.Role.VALUE)
    return [event.type.replace("_", " "), *((f" {glimpse(value)}", FAINT) for value in values)]
