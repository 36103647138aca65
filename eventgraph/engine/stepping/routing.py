"""Calling a graph's conditions, and turning a run's input into events."""

from functools import partial
from typing import Any

from eventgraph.core.channels import Channels
from eventgraph.core.errors import NoRoute, suggest
from eventgraph.core.events import TOP, ChannelWritten, Event, TurnStarted, Updated, Write
from eventgraph.core.rules import Reroute, route_input
from eventgraph.core.topology import END
from eventgraph.engine.stepping.outcomes import raised
from eventgraph.engine.values.draft import Draft
from eventgraph.engine.values.reading import Reader
from eventgraph.graph.commands import Send
from eventgraph.graph.program import Program


def choose(reader: Reader, channels: Channels, source: str) -> list[str]:
    """The targets that the condition after `source` chooses."""
    state = reader.state(channels)
    try:
        chosen = reader.program.conditions[source].route(state)
    except Exception as cause:
        raise raised(cause, source, f"The condition after {source!r}").error from cause
    return _targets(reader.program, source, chosen)


def _targets(program: Program, source: str, label: Any) -> list[str]:
    routes = program.conditions[source].routes
    if routes is None:
        if isinstance(label, str) and (label == END or label in program.nodes):
            return [str.__str__(label)]
    else:
        try:
            return routes[label]
        except (KeyError, TypeError):
            pass
    if isinstance(label, set | frozenset):
        label = sorted(label, key=str)
    if isinstance(label, list | tuple):
        return [target for each in label for target in _targets(program, source, each)]
    if isinstance(label, Send):
        hint = "Return Sends from a node, in Command(sends=[...])."
    elif routes is not None and "default" in routes:
        return routes["default"]
    else:
        hint = suggest(label, [*program.nodes, END] if routes is None else map(str, routes))
    raise NoRoute(
        f"The condition after {source!r} gave {label!r}, which has no route. {hint}",
        node=source,
        label=label,
    )


def input_events(
    reader: Reader, channels: Channels, writes: list[Write], scope: int = TOP
) -> list[Event]:
    draft = _drafted(reader, channels, writes)
    routing = route_input(reader.program.topology, partial(choose, reader, draft.channels))
    return [*_written(writes, scope), TurnStarted(scope=scope, changes=draft.changes, **routing)]


def update_events(
    reader: Reader, channels: Channels, writes: list[Write], reroute: Reroute | None = None
) -> list[Event]:
    draft = _drafted(reader, channels, writes)
    condition = partial(choose, reader, draft.channels)
    rerouting = reroute(reader.program.topology, condition) if reroute else None
    return [*_written(writes, TOP), Updated(draft.changes, rerouting)]


def _drafted(reader: Reader, channels: Channels, writes: list[Write]) -> Draft:
    draft = Draft(reader, channels)
    draft.write(writes, None)
    reader.state(draft.channels)  # Raises if a stored value no longer fits its declared type.
    return draft


def _written(writes: list[Write], scope: int) -> list[Event]:
    return [ChannelWritten(w.channel, w.value, w.replace, scope=scope) for w in writes]
