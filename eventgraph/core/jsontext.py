"""JSON as people and their editors save it."""

import codecs
import json
import math
from typing import Any

from eventgraph.core.errors import InvalidValue


def parse_json(data: bytes | str, source: str) -> Any:
    """Parse UTF-8, UTF-16 or UTF-32 JSON, with or without a BOM. `source` names it in errors.

    Refuses what would lose data silently: a repeated key, or a number too large for a float.
    """
    try:
        text = data if isinstance(data, str) else data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1  # type: ignore[arg-type]
        raise InvalidValue(
            f"{source} is not UTF-8 or UTF-16 text (line {line}). Save it as UTF-8."
        ) from None
    text = text.lstrip(codecs.BOM_UTF8.decode()).replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise InvalidValue(f"{source} is empty, where JSON was expected.")
    try:
        return json.loads(text, object_pairs_hook=_object, parse_float=_float)
    except json.JSONDecodeError as error:
        raise InvalidValue(
            f"{source} is not valid JSON: {error.msg.removesuffix(' at')} at line {error.lineno}, "
            f"column {error.colno}.{_hint(text, error.pos)}"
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
    return value


def _hint(text: str, position: int) -> str:
    before, rest = text[:position].rstrip(), text[position:]
    if rest.startswith(("'", "\u201c", "\u201d", "\u2018")):
        return ' Put text in straight double quotes: "like this".'
    if rest.startswith("```"):
        return " Remove the Markdown fence around it."
    if rest.startswith(("//", "/*", "#")):
        return " JSON has no comments."
    if before.endswith(",") and rest.startswith(("}", "]")):
        return " Remove the comma before it."
    if rest.startswith(("True", "False", "None")):
        return " JSON spells these true, false and null."
    return ' Text needs double quotes: "like this".' if rest[:1].isalpha() else ""
