"""Two slips in a node that would otherwise go unnoticed, or unexplained."""

from collections.abc import Iterable
from operator import is_
from typing import Any

from msgspec import Struct

from eventgraph.core.channels import Channels
from eventgraph.core.errors import InvalidValue
from eventgraph.engine.stepping.outcomes import Failed
from eventgraph.graph.program import Program


def check_nothing_repeats(
    program: Program, node: str, writes: Iterable[tuple[str, Any]], state: dict[str, Any]
) -> None:
    """Refuse a write that would append a channel's messages, or other Structs, to themselves."""
    for channel, value in writes:
        # `dict.get` leaves a value that the node has not read unbuilt.
        if (
            isinstance(value, list)
            and isinstance(channel, str)
            and _begins_with(value, dict.get(state, channel))
            and program.channels[channel].spec.reducer == "append"
        ):
            raise InvalidValue(
                f"Node {node!r} wrote all that it read from channel {channel!r} back to it, which "
                "`append` would add a second time. Write only what is new, or Replace(items) to "
                "set the whole list.",
                node=node,
                channel=channel,
            )


def _begins_with(written: list[Any], held: Any) -> bool:
    """Whether these are the very objects. Plain data is appended as it is written."""
    if not (isinstance(held, list) and 0 < len(held) <= len(written)):
        return False
    if len(written) == 1 and written is not held:
        return False  # `[items[-1]]` repeats one item on purpose.
    return isinstance(held[0], Struct) and all(map(is_, held, written))


def explain_none(failure: Failed, received: Channels) -> None:
    """Add to an error about a None the channels that may have supplied it."""
    message = str(failure.error)
    if isinstance(failure.cause, TypeError | AttributeError) and "NoneType" in message:
        cells = received.cells.items()
        if names := [repr(name) for name, cell in cells if not cell.version and cell.value is None]:
            hint = f"A channel is None until it is written. Not yet written: {', '.join(names)}."
            failure.error.args = (f"{message.rstrip('.')}. {hint}",)
