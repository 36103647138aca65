"""What a log holds, in the forms that the commands and the TUI show.

Stored text can hold anything, so `safe_line` and `safe_text` make it harmless to a terminal. The
rest gives values as previews and as JSON data, and words times, counts and lists of nodes.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec

from eventgraph.core.codec.untyped import SHOWN
from eventgraph.core.events import Usage
from eventgraph.core.topology import END, START
from eventgraph.debug.media import StoredMedia
from eventgraph.log.tasks import TaskInfo
from eventgraph.log.views import Entry, Interrupt, Step, ThreadInfo, ThreadState, now_us, to_time

Record = ThreadState | ThreadInfo | Interrupt | Step | Entry | TaskInfo

SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
"""The length of each unit of time, longest first."""

_UNSAFE = re.compile(
    r"[\x00-\x1f\x7f-\x9f"  # C0, DEL and C1, which start a terminal's escape sequences
    r"\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069"  # Bidi controls, which reorder what is seen
    r"\u2028\u2029\ud800-\udfff]"  # Line separators, and surrogates, which cannot be encoded
)
_OUR_FOLDER = re.escape(f"{Path(__file__).parents[1]}{os.sep}")
_OURS_ELSEWHERE = r'[^"\n]*[/\\]eventgraph[/\\](?:agents|core|engine|models|workflows)[/\\]'
"""A log is often read on another machine than the one that ran it."""
_OUR_FRAME = rf'  File "(?:{_OUR_FOLDER}(?!examples)|{_OURS_ELSEWHERE}).*\n(?:    .*\n)*'
_CONTEXTLIB_FRAME = r'  File ".*contextlib\.py", .*\n(?:    .*\n)*'
_OUR_FRAMES = re.compile(rf"^{_OUR_FRAME}(?:{_OUR_FRAME}|{_CONTEXTLIB_FRAME})*", re.MULTILINE)


def safe_line(text: str) -> str:
    r"""`text` as one line that a terminal only displays: its controls become visible, as `\x1b`.

    The result may still look like markup, so give it to Rich or Textual as `Text` or `Content`.
    """
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def safe_text(text: str) -> str:
    """Like `safe_line`, but line breaks and tabs stay layout. For messages and tracebacks."""
    return "\n".join(safe_line(line.expandtabs(4)) for line in re.split(r"\r?\n", text))


def brief_traceback(traceback: str, remark: str = "") -> str:
    """The traceback, with one line in place of each run of eventgraph's own frames."""
    return _OUR_FRAMES.sub(f"  ... in eventgraph{remark}\n", traceback).rstrip()


def clipped(text: str, chars_max: int) -> str:
    """The text, or as much of it as fits before an ellipsis."""
    return text if len(text) <= chars_max else text[: chars_max - 1] + "…"


def preview(value: Any, chars_max: int = 80) -> str:
    """A safe line that reads like the value's JSON. Only the part that fits is formatted."""
    line = ""
    for piece in _pieces(value, chars_max):
        line += safe_line(piece)
        if len(line) > chars_max:
            break
    return clipped(line, chars_max)


def value_data(value: Any) -> Any:
    """A value as JSON data, tagged as in the log where JSON lacks its type. A class is a dict."""
    return SHOWN.encode(value)


def record_data(record: Record) -> dict[str, Any]:
    """What `Log` returned, as JSON data: its own times in ISO 8601, its values as `value_data`."""
    data: dict[str, Any] = msgspec.to_builtins(_with_value_data(record))
    for interrupt in [data] if isinstance(record, Interrupt) else data.get("interrupts", ()):
        del interrupt["thread"]  # The record that holds it has that.
    if isinstance(record, ThreadState):
        data["usage"] = usage_data(record.usage)
    data.pop("spending", None)  # It is shown priced, or not at all.
    return data


def usage_data(usage: Usage) -> dict[str, int | None]:
    return {**msgspec.structs.asdict(usage), "total_tokens": usage.total_tokens}


def _with_value_data(record: Any) -> Any:
    if isinstance(record, Interrupt):
        return replace(record, value=value_data(record.value))
    if isinstance(record, TaskInfo):
        writes = [(name, value_data(value)) for name, value in record.writes]
        return replace(record, input=value_data(record.input), writes=writes)
    if isinstance(record, ThreadState):
        values = {k: value_data(v) for k, v in record.values.items()}
        record = replace(record, values=values, failures=[*map(_with_value_data, record.failures)])
    if isinstance(record, ThreadState | ThreadInfo) and record.interrupts:
        return replace(record, interrupts=list(map(_with_value_data, record.interrupts)))
    return record


def _pieces(value: Any, chars_max: int) -> Iterator[str]:
    if media := StoredMedia.of(value):
        yield f"<{media}>"[: chars_max + 1]
    elif isinstance(value, Mapping):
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


# Times, counts and lists of nodes


def clock(time: datetime) -> str:
    """The local date and time, to the second."""
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}"


def age(time: datetime) -> str:
    """The time since then, such as "3m", or "now"."""
    return _roughly(_seconds_since(time))


def ago(time: datetime) -> str:
    """Such as "3m ago", "now", or "in 2h" for a time to come."""
    seconds = _seconds_since(time)
    if abs(seconds) < 1:
        return "now"
    return f"{_roughly(seconds)} ago" if seconds > 0 else f"in {_roughly(-seconds, round)}"


def time_left(deadline: datetime) -> str:
    """Such as "in 2h", or "due"."""
    seconds = -_seconds_since(deadline)
    return f"in {_roughly(max(seconds, 1))}" if seconds > 0 else "due"


def duration(seconds: float, *, precise: bool = False) -> str:
    """Such as "12ms", "3.4s" or "5m". For a table of figures, `precise` gives "12.3 ms"."""
    if precise:
        return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:,.1f} s"
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms" if seconds >= 0.001 else "<1ms"
    return f"{seconds:.1f}s" if seconds < 120 else _roughly(seconds)


def _seconds_since(time: datetime) -> float:
    return (to_time(now_us()) - time).total_seconds()


def _roughly(seconds: float, whole: Callable[[float], int] = int) -> str:
    """A whole number of the longest unit that fits."""
    spans = (f"{whole(seconds / size)}{unit}" for unit, size in SECONDS.items() if seconds >= size)
    return next(spans, "now")


def has_passed(deadline: datetime | None) -> bool:
    return deadline is not None and deadline <= to_time(now_us())


def takes_an_answer(waiting: Interrupt) -> bool:
    return waiting.kind != "breakpoint" and not has_passed(waiting.deadline)


def counted(count: int, noun: str, plural: str = "") -> str:
    """Such as "1 step" or "1,200 steps"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def node_name(name: str) -> str:
    return {START: "start", END: "end"}.get(name, name)


def names(nodes: Iterable[str]) -> str:
    """Names with their repeats counted, as in "plan, read x40"."""
    runs = ((node_name(name), len(list(run))) for name, run in groupby(nodes))
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in runs)
