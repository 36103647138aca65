"""How the debugging commands show writes and differences, to people and as JSON."""

from collections.abc import Iterable
from typing import Any

from msgspec import UNSET
from msgspec.structs import asdict

from eventgraph.cli import output
from eventgraph.cli.output import Cell
from eventgraph.debug import ChannelWrite, Difference
from eventgraph.debug.text import value_data

_COLOURS = {"+": "green", "-": "red", "~": "yellow"}


def print_marked(lines: Iterable[str]) -> None:
    """Print lines, in colour where they begin with the sign of a difference."""
    for text in lines:
        output.line(Cell(text, _COLOURS.get(text.lstrip()[:1])))


def writer(write: ChannelWrite) -> str:
    if write.node is None:
        return f"({write.source})"
    return write.node if write.send is None else f"{write.node}[{write.send}]"


def write_data(write: ChannelWrite) -> dict[str, Any]:
    return {**asdict(write), "value": value_data(write.value)}


def difference_data(difference: Difference) -> dict[str, Any]:
    sides = sides_data(before=difference.before, after=difference.after)
    return {"kind": difference.kind, "path": value_data(list(difference.path)), **sides}


def sides_data(**sides: Any) -> dict[str, Any]:
    """A side that has nothing is left out, since null is a value."""
    return {name: value_data(value) for name, value in sides.items() if value is not UNSET}
