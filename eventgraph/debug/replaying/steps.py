"""Checking what happens between tasks: reducers and routes. Each function raises `Differs`."""

from msgspec import to_builtins
from msgspec.structs import replace

from eventgraph.core import events as ev
from eventgraph.core.channels import Channels, needs_change
from eventgraph.core.codec.wire import Wire
from eventgraph.core.rules import route_input, route_step
from eventgraph.core.topology import END
from eventgraph.debug.history.transitions import Applied
from eventgraph.debug.replaying.matching import Differs, expect
from eventgraph.debug.replaying.scopes import Scope
from eventgraph.engine.stepping.routing import choose
from eventgraph.engine.values.draft import private


def check_reducer(scope: Scope, applied: Applied, writer: str) -> None:
    name = applied.stored.channel
    plan = scope.reader.program.channels.get(name)
    if plan is None:
        raise Differs("graph", f"the graph has no channel {name!r}.")
    reducer = scope.frame.topology.channels[name].reducer
    if plan.spec.reducer != reducer or needs_change(applied.stored, reducer):
        channels = private(scope.reader, Channels({name: applied.old}), [applied.stored], writer)
        summary = f"the reducer of channel {name!r} makes something else of its write."
        expect("reducer", summary, applied.new.value, channels.cells[name].value)


def chosen_after(scope: Scope, channels: Channels, source: str) -> list[str]:
    """Where today's condition leads, if the source has one."""
    has_condition = source in scope.reader.program.conditions
    return choose(scope.reader, channels, source) if has_condition else []


def check_route(scope: Scope, source: str, chosen: list[str], event: ev.Routed) -> None:
    """An edge and a condition that lead to the same node are the same."""
    old = [*scope.frame.topology.edges.get(source, ()), *event.routes.get(source, ())]
    new = [*scope.reader.program.topology.edges.get(source, ()), *chosen]
    expect("route", "it leads elsewhere.", _targets(old), _targets(new))


def check_next(
    scope: Scope, results: list[ev.TaskCompleted], chosen: dict[str, list[str]], event: ev.Routed
) -> None:
    """With the routes alike, barriers and failure exits can still make a difference."""
    topology = scope.reader.program.topology
    if isinstance(event, ev.TurnStarted):
        routing = route_input(topology, chosen.__getitem__)
    else:
        for barrier in scope.frame.signals:
            scope.body(barrier)
        routing = route_step(replace(scope.frame, topology=topology), results, chosen.__getitem__)
    old, new = _sequel(event.next, event.ending), _sequel(routing["next"], routing["ending"])
    expect("route", "what follows its step differs.", old, new)


def _targets(nodes: list[str]) -> Wire:
    return {"next": sorted(set(nodes) - {END}) or [END]}


def _sequel(nodes: list[str], ending: ev.Ending | None) -> Wire:
    return {"next": nodes, "ending": to_builtins(ending)}
