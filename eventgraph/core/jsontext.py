"""JSON from people, read exactly or refused with its cause."""

import json
import math
import unicodedata
from typing import Any

from eventgraph.core.errors import InvalidValue

_HINTS = {
    "Invalid \\": r'Double each backslash, as in "C:\\Users".',
    "Invalid control": r"Inside quotes, write a line break as \n and a tab as \t.",
    "Extra data": "It must hold one value, and neither several values nor comments.",
    "": "JSON has text in straight double quotes, and no comments or trailing commas.",
}
"""By how the parser's message begins."""


def parse_json(data: bytes | str, source: str) -> Any:
    """Parse UTF-8, UTF-16 or UTF-32 JSON, with or without a BOM. `source` names it in errors.

    Refuses what would lose data silently: a repeated key, or a number that no float is near.
    """
    try:
        return json.loads(data, object_pairs_hook=_object, parse_float=_float)
    except UnicodeDecodeError:
        raise InvalidValue(
            f"{source} is not UTF-8 or UTF-16 text. If it is compressed, unpack it. Otherwise "
            "save it as UTF-8."
        ) from None
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise InvalidValue(f"{source} is empty, where JSON was expected.") from None
        raise InvalidValue(
            f"{source} is not valid JSON: {error.msg.removesuffix(' at')} at line {error.lineno}, "
            f"column {error.colno}. {_hint(error)}"
        ) from None
    except RecursionError:
        raise InvalidValue(f"{source} is nested too deeply.") from None
    except ValueError as error:
        raise InvalidValue(f"{source} cannot be read: {error}.") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} appears twice in one object")
        result[key] = value
    return result


def _float(text: str) -> float:
    if math.isinf(value := float(text)):
        raise ValueError(f"the number {text} is too large for a float")
    if not value and text.lower().partition("e")[0].strip("-0."):
        raise ValueError(f"the number {text} is too small for a float")
    return value


def _hint(error: json.JSONDecodeError) -> str:
    if error.doc.strip().lower() in ("yes", "no", "y", "n", "true", "false"):
        return "For yes or no, write true or false. Only text goes in double quotes."
    found = error.doc[error.pos : error.pos + 1]
    if not found.isprintable() and found not in "\r\n\t":
        name = unicodedata.name(found, f"U+{ord(found):04X}")
        return f"Remove the invisible character there, {name}."
    return next(hint for start, hint in _HINTS.items() if error.msg.startswith(start))
