"""What crosses between a graph and a subgraph. Values are checked again against their new type."""

from contextlib import suppress

from eventgraph.core.channels import Channels
from eventgraph.core.codec.outside import plain
from eventgraph.core.codec.wire import Mismatch, identical, to_json
from eventgraph.core.errors import InvalidValue
from eventgraph.core.events import ChannelShared, ChannelWritten, Event, Write
from eventgraph.engine.values.reading import Reader
from eventgraph.engine.values.writing import node_writes, written_value
from eventgraph.graph.channels import Replace
from eventgraph.graph.program import Program, Subgraph

_BYTES_WORTH_SHARING = 256


def inputs(outer: Reader, received: Channels, host: str, subgraph: Subgraph) -> list[Write]:
    writes = []
    for source, target in subgraph.input_map.items():
        value = outer.value(source, received.cells[source])
        if value is not None or _takes_none(subgraph.program, target):
            writes += node_writes(subgraph.program, host, [(target, value)])
        elif subgraph.program.channels[target].spec.reducer == "overwrite":
            writes.append(Write(target, None))  # Any channel may be None before its first write.
    return writes


def check_input(inner: Program, host: str, write: Write) -> None:
    """Raise `InvalidValue` unless the subgraph's channel can hold this stored value as it is."""
    try:
        written_value(inner, write)
    except InvalidValue as error:
        message = f"The update would reach the paused subgraph {host!r}. {error}"
        raise InvalidValue(f"{message} Nothing was stored.", **vars(error)) from None


def by_reference(event: Event, subgraph: Subgraph, outer: Channels, outer_scope: int) -> Event:
    """An input's event, without a large value that the host's graph holds already.

    Otherwise a growing list, such as a conversation, would be stored again at each visit.
    """
    if type(event) is ChannelWritten and len(to_json(event.value)) >= _BYTES_WORTH_SHARING:
        for source, target in subgraph.input_map.items():
            if target == event.channel and identical(event.value, outer.cells[source].value):
                return ChannelShared(target, event.scope, source, outer_scope)
    return event


def _takes_none(program: Program, channel: str) -> bool:
    plan = program.channels[channel]
    try:
        (plan.write_shape if plan.spec.reducer == "append" else plan.shape).encode(None)
    except Mismatch:
        return False
    return True


def outputs(outer: Program, host: str, subgraph: Subgraph, exports: list[Write]) -> list[Write]:
    return [
        _output(outer, host, subgraph, write)
        for write in exports
        if write.channel in subgraph.output_map and not (write.replace and write.value is None)
    ]


def _output(outer: Program, host: str, subgraph: Subgraph, write: Write) -> Write:
    target, inner = subgraph.output_map[write.channel], subgraph.program
    try:
        return node_writes(outer, host, [(target, written_value(inner, write))])[0]
    except InvalidValue:
        # Where plain data means the same to the subgraph, as with messages, the host may hold that.
        data = Replace(plain(write.value)) if write.replace else plain(write.value)
        with suppress(InvalidValue):
            node_writes(inner, host, [(write.channel, data)])
            return node_writes(outer, host, [(target, data)])[0]
        raise
