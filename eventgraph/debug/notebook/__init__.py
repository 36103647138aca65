"""What a notebook shows for the library's objects: a drawing, a short table or a chat.

Each view is static HTML of bounded size, with no script, and nothing to load. All stored text goes
through `_text`, so it is never taken for HTML or for mathematics.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from datetime import datetime
from html import escape
from itertools import islice
from typing import Any

from eventgraph.core.errors import EventgraphError
from eventgraph.core.events import Fault
from eventgraph.core.showing import brief
from eventgraph.debug.drawing import Drawing, draw_graph
from eventgraph.debug.notebook.svg import to_svg
from eventgraph.debug.text import counted, safe_text
from eventgraph.engine.results import RunResult
from eventgraph.graph.builder import Graph
from eventgraph.log.views import Entry, ThreadInfo, ThreadState
from eventgraph.models.messages import Message, to_message

ROWS_MAX = 20
CELL_CHARS_MAX = 200
MESSAGE_CHARS_MAX = 1000

_CHATS_MAX, _PARTS_MAX = 2, 5
_THREAD_COLUMNS = "thread", "status", "graph", "step", "updated"
_ROLE_COLOURS = {"user": "#1e88e5", "assistant": "#43a047", "tool": "#fb8c00", "system": "#888"}

_MUTED = "opacity:.65"
_CELL_STYLE = 'style="text-align:left;vertical-align:top;overflow-wrap:anywhere"'


def to_html(shown: object) -> str | None:
    """None if there is no view of it, which leaves the notebook its repr."""
    match shown:
        case Graph():
            try:
                body = to_svg(draw_graph(shown))
            except EventgraphError as error:
                body = (
                    f"<p>{_text(f'{shown!r} cannot be drawn yet. {error}', MESSAGE_CHARS_MAX)}</p>"
                )
        case Drawing():
            body = to_svg(shown)
        case RunResult() | ThreadState():
            body = _state(shown)
        case Message():
            body = _message(shown)
        case [_, *_]:
            body = _records(shown)
        case _:
            return None
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def _state(state: RunResult | ThreadState) -> str:
    rows, chats = list[list[str]](), 0
    for name, value in islice(state.values.items(), ROWS_MAX):
        chat = _chat(value) if chats < _CHATS_MAX else None
        chats += chat is not None
        rows.append([f"<b>{_cell(name)}</b>", chat or _cell(value)])
    if (more := len(state.values) - ROWS_MAX) > 0:
        rows.append([_note(f"and {counted(more, 'more channel')}"), ""])
    for asked in state.interrupts[:_PARTS_MAX]:
        rows.append([_note(f"asks {asked.id}"), _cell(asked.value)])
    if (more := len(state.interrupts) - _PARTS_MAX) > 0:
        rows.append([_note(f"and {counted(more, 'more question')}"), ""])
    if isinstance(state, ThreadState) and state.progress:
        rows.append([_note("sends"), _cell(str(state.progress))])
    rows += ([_note(task.status), _cell(str(task))] for task in state.failures[:_PARTS_MAX])
    if (more := len(state.failures) - _PARTS_MAX) > 0:
        rows.append([_note(f"and {counted(more, 'more failure')}"), ""])
    if isinstance(state, ThreadState) and state.error:
        rows.append([_note("error"), _cell(str(state.error))])
    facts = [state.status.value]
    facts += [f"next: {', '.join(state.next_nodes[:_PARTS_MAX])}"] if state.next_nodes else []
    facts += [counted(tokens, "token")] if (tokens := state.usage.total_tokens) else []
    return f"<p><b>{_cell(state.thread)}</b> {_note(', '.join(facts))}</p>{_table((), rows)}"


def _chat(value: Any) -> str | None:
    """The last messages, if the value is a list of them in any of their forms."""
    if not (isinstance(value, list | tuple) and value):
        return None
    try:
        messages = [to_message(each) for each in value[-ROWS_MAX:]]
    except (EventgraphError, ValueError, TypeError):
        return None
    earlier = len(value) - len(messages)
    return _note(counted(earlier, "earlier message")) * bool(earlier) + "".join(
        map(_message, messages)
    )


def _message(message: Message) -> str:
    marks = [message.name, message.is_error and "error", message.partial and "cut off"]
    title = " ".join([message.role, *(mark for mark in marks if mark)])
    calls = (f"{c.name}({brief(c.arguments, CELL_CHARS_MAX)})" for c in message.tool_calls)
    extras = [*islice(calls, _PARTS_MAX), *map(repr, message.media[:_PARTS_MAX])]
    extras += ["…"] * (max(len(message.tool_calls), len(message.media)) > _PARTS_MAX)
    style = f"border-left:3px solid {_ROLE_COLOURS[message.role]};margin:6px 0;padding-left:8px"
    lines = [_note(title), _text(message.content, MESSAGE_CHARS_MAX)]
    lines += (f"<code>{_text(extra, CELL_CHARS_MAX)}</code>" for extra in extras)
    return f'<div style="{style};white-space:pre-wrap">{"<br>".join(filter(None, lines))}</div>'


def _records(records: Sequence[Any]) -> str:
    """The first rows and the last."""
    header, half = list(_columns(records[0])), ROWS_MAX // 2
    hidden = max(len(records) - ROWS_MAX, 0)

    def rows(some: Sequence[Any]) -> Iterator[list[str]]:
        return ([_cell(value) for value in _columns(record).values()] for record in some)

    gap = [[_note(counted(hidden, "more row"))]] if hidden else []
    return _table(header, [*rows(records[:half]), *gap, *rows(records[half + hidden :])])


def _columns(record: Any) -> Mapping[str, Any]:
    if isinstance(record, Entry):
        place = {"position": record.position, "step": record.step, "time": record.time}
        return {**place, "event": record.event}
    if isinstance(record, ThreadInfo):
        return {name: getattr(record, name) for name in _THREAD_COLUMNS}
    if is_dataclass(record):
        return {each.name: getattr(record, each.name) for each in fields(record)}
    return {"value": record}


def _cell(value: Any) -> str:
    if isinstance(value, datetime):
        value = value.isoformat(" ", "seconds")
    elif isinstance(value, Fault):
        value = str(value)
    return _text(value if isinstance(value, str) else brief(value, CELL_CHARS_MAX), CELL_CHARS_MAX)


def _note(words: str) -> str:
    return f'<span style="{_MUTED}">{_text(words, CELL_CHARS_MAX)}</span>'


# Text and tables as HTML


def _text(stored: str, chars_max: int) -> str:
    """Each `$` and backslash stands alone, since a notebook would typeset what lies between two."""
    shown = escape(safe_text(stored[:chars_max]) + "…" * (len(stored) > chars_max))
    return shown.replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML already."""
    head = "".join(f"<th {_CELL_STYLE}>{name}</th>" for name in header)
    body = ("".join(f"<td {_CELL_STYLE}>{cell}</td>" for cell in row) for row in rows)
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in (head, *body) if row)}</table>"
