"""JSON arguments: the text itself, `@file`, or `-` for standard input."""

import sys
from typing import Any

from eventgraph import InvalidArgument, InvalidValue
from eventgraph.core.codec.shapes import is_text
from eventgraph.core.jsontext import parse_json
from eventgraph.debug.files import expanded
from eventgraph.debug.text import preview


def read_json(argument: str, name: str) -> Any:
    """The value of a JSON argument. `name`, such as "--answer", stands for it in errors."""
    if argument == "-":
        return parse_json(sys.stdin.buffer.read() if sys.stdin else b"", "Standard input")
    if argument.startswith("@"):
        return parse_json(_read_file(argument[1:], name), f"The file {argument[1:]!r}")
    if argument.lower().endswith(".json"):
        raise InvalidArgument(f"{name} takes JSON. To read it from a file, write @{argument}.")
    if not is_text(argument):
        raise InvalidValue(f"{name} is not UTF-8 text. Put it in a UTF-8 file, and write @FILE.")
    return parse_json(argument, name)


def read_values(argument: str | None, name: str) -> dict[str, Any]:
    """Like `read_json`, for an optional object of channel values."""
    values = {} if argument is None else read_json(argument, name)
    if not isinstance(values, dict):
        raise InvalidValue(
            f'{name} is a JSON object such as {{"channel": "value"}}, not {preview(values, 40)}.'
        )
    return values


def _read_file(path: str, name: str) -> bytes:
    try:
        return expanded(path).read_bytes()  # No shell expands a ~ that follows the @.
    except OSError as error:
        raise InvalidArgument(f"{name} cannot read {path!r}: {error.strerror}.") from None
