"""Text and tables as HTML."""

from collections.abc import Iterable, Sequence
from html import escape

from eventgraph.debug.text import safe_text

MUTED = "opacity:.65"
_CELL = 'style="text-align:left;vertical-align:top;overflow-wrap:anywhere"'


def text(stored: str, chars_max: int) -> str:
    """Each `$` and backslash stands alone, since a notebook would typeset what lies between two."""
    shown = escape(safe_text(stored[:chars_max]) + "…" * (len(stored) > chars_max))
    return shown.replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML already."""
    head = "".join(f"<th {_CELL}>{name}</th>" for name in header)
    body = ("".join(f"<td {_CELL}>{cell}</td>" for cell in row) for row in rows)
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in (head, *body) if row)}</table>"
