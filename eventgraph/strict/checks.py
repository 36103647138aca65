"""Checks of what a host passes in."""

from eventgraph.core.codec.shapes import is_text
from eventgraph.core.errors import InvalidArgument


def check_name(what: str, name: object) -> None:
    if not (is_text(name) and name):
        raise InvalidArgument(f"{what} is non-empty text, not {name!r}.")
