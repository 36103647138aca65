"""JSON as people and their editors save it."""

import codecs
import json
import math
import unicodedata
from typing import Any

from eventgraph.core.errors import InvalidValue

END_OF_FILE = "\x1a"
"""What `copy` on Windows adds to a text file."""

_NOT_TEXT = {
    b"\x1f\x8b": "is compressed with gzip. Unpack it first",
    b"BZh": "is compressed with bzip2. Unpack it first",
    b"\xfd7zXZ": "is compressed with xz. Unpack it first",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd. Unpack it first",
    b"PK\x03\x04": "is a zip archive or an Office document. Unpack it, or save it as plain text",
    b"{\\rtf": "is rich text. Save it as plain text",
    b"SQLite format 3\0": "is an SQLite database, where JSON was expected",
}


def check_is_text(start: bytes, source: str) -> None:
    """Raise `InvalidValue` if a file that starts like this is of a well-known other kind."""
    for signature, complaint in _NOT_TEXT.items():
        if start.startswith(signature):
            raise InvalidValue(f"{source} {complaint}.")


def parse_json(data: bytes | str, source: str) -> Any:
    """Parse UTF-8, UTF-16 or UTF-32 JSON, with or without a BOM. `source` names it in errors.

    Refuses what would lose data silently: a repeated key, or a number that no float is near.
    """
    text = (data if isinstance(data, str) else _decoded(data, source)).removesuffix(END_OF_FILE)
    text = text.lstrip(codecs.BOM_UTF8.decode()).replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise InvalidValue(f"{source} is empty, where JSON was expected.")
    try:
        return json.loads(text, object_pairs_hook=_object, parse_float=_float)
    except json.JSONDecodeError as error:
        raise InvalidValue(
            f"{source} is not valid JSON: {error.msg.removesuffix(' at')} at line {error.lineno}, "
            f"column {error.colno}.{_hint(error)}"
        ) from None
    except RecursionError:
        raise InvalidValue(f"{source} is nested too deeply.") from None
    except ValueError as error:
        raise InvalidValue(f"{source} cannot be read: {error}.") from None


def _decoded(data: bytes, source: str) -> str:
    check_is_text(data, source)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise InvalidValue(
            f"{source} is not UTF-8 or UTF-16 text (line {line}). Save it as UTF-8."
        ) from None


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
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if "escape" in error.msg:
        return r' Double each backslash, as in "C:\\Users".'
    if "control character" in error.msg:
        return r" Inside quotes, write a line break as \n and a tab as \t."
    if error.msg == "Extra data" and rest.startswith(("{", "[")):
        return " It holds several values, and must hold one."
    if rest and not rest[0].isprintable():
        name = unicodedata.name(rest[0], f"U+{ord(rest[0]):04X}")
        return f" Remove the invisible character there, {name}."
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
