"""What a log holds, in the forms that are shown: harmless text, previews and JSON data."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from itertools import groupby
from typing import Any

import msgspec

from eventgraph.core.codec.untyped import SHOWN
from eventgraph.core.topology import END, START
from eventgraph.log.views import Entry, Interrupt, Step, ThreadInfo, ThreadState

# What a log holds, in the forms that are shown: harmless text, previews and JSON data.


Record = ThreadState | ThreadInfo | Interrupt | Step | Entry

_UNSAFE = re.compile(
    r"[\x00-\x1f\x7f-\x9f"  # C0, DEL and C1, which start a terminal's escape sequences
    r"\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069"  # Bidi controls, which reorder what is seen
    r"\u2028\u2029\ud800-\udfff]"  # Line separators, and surrogates, which cannot be encoded
)


def safe_line(text: str) -> str:
    r"""`text` as one line that a terminal only displays: its controls become visible, as `\x1b`.

    The result may still look like markup, so give it to Rich or Textual as `Text` or `Content`.
    """
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def safe_text(text: str) -> str:
    """Like `safe_line`, but line breaks and tabs stay layout. For messages and tracebacks."""
    return "\n".join(safe_line(line.expandtabs(4)) for line in re.split(r"\r?\n", text))


def preview(value: Any, chars_max: int = 80) -> str:
    """A safe line that reads like the value's JSON. Only the part that fits is formatted."""
    line = ""
    for piece in _pieces(value, chars_max):
        line += safe_line(piece)
        if len(line) > chars_max:
            return line[: chars_max - 1] + "…"
    return line


def value_data(value: Any) -> Any:
    """A value as JSON data, tagged as in the log where JSON lacks its type. A class is a dict."""
    return SHOWN.encode(value)


def record_data(record: Record) -> dict[str, Any]:
    """What `Log` returned, as JSON data: its own times in ISO 8601, its values as `value_data`."""
    data: dict[str, Any] = msgspec.to_builtins(_with_value_data(record))
    for interrupt in [data] if isinstance(record, Interrupt) else data.get("interrupts", ()):
        del interrupt["thread"]  # The record that holds it has that.
    if isinstance(record, ThreadState):
        usage = record.usage
        data["usage"] = {**msgspec.structs.asdict(usage), "total_tokens": usage.total_tokens}
    return data


def _with_value_data(record: Any) -> Any:
    if isinstance(record, Interrupt):
        return replace(record, value=value_data(record.value))
    if isinstance(record, ThreadState):
        record = replace(record, values={k: value_data(v) for k, v in record.values.items()})
    if isinstance(record, ThreadState | ThreadInfo) and record.interrupts:
        return replace(record, interrupts=list(map(_with_value_data, record.interrupts)))
    return record


def _pieces(value: Any, chars_max: int) -> Iterator[str]:
    if isinstance(value, Mapping):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield ", " if index else ""
            yield from _pieces(key, chars_max)
            yield ": "
            yield from _pieces(item, chars_max)
        yield "}"
    elif isinstance(value, list | tuple | set | frozenset):
        yield "["
        for index, item in enumerate(value):
            yield ", " if index else ""
            yield from _pieces(item, chars_max)
        yield "]"
    else:
        yield _scalar(value, chars_max)


def _scalar(value: Any, chars_max: int) -> str:
    match value:
        case str():
            return json.dumps(value[:chars_max], ensure_ascii=False)
        case bytes():
            return repr(value[:chars_max])
        case int() if value.bit_length() > 2048:  # Python refuses to print one in decimal.
            return hex(value)
        case None | int() | float():
            return json.dumps(value)
        case _:
            return str(value)


# Times and lists of nodes, in the words that the commands and the TUI share.


SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def clock(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}"


def has_passed(deadline: datetime | None) -> bool:
    return deadline is not None and deadline <= datetime.now(UTC)


def node_name(name: str) -> str:
    return {START: "start", END: "end"}.get(name, name)


def names(nodes: Iterable[str]) -> str:
    """Names with their repeats counted, as in "plan, read x40"."""
    runs = ((node_name(name), len(list(run))) for name, run in groupby(nodes))
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in runs)
