"""The subagents that a step or a call delegated to, as links into their threads."""

from eventgraph.tui.cursor import CursorView, Subagent
from eventgraph.tui.rows import OpenThread, RowSheet
from eventgraph.tui.text import FAINT, NAME, Part, line, status_word

_SUBAGENTS_MAX = 50


def show_subagents(sheet: RowSheet, cursor: CursorView, children: list[Subagent]) -> None:
    if children:
        sheet.heading("Subagents", right=("v opens one", FAINT))
    for child in children[:_SUBAGENTS_MAX]:
        show_subagent(sheet, cursor, child)
    if len(children) > _SUBAGENTS_MAX:
        sheet.note(f"… {len(children) - _SUBAGENTS_MAX:,} more", indent=2)


def show_subagent(sheet: RowSheet, cursor: CursorView, child: Subagent, call: Part = "") -> None:
    """`call` is the tool call that began it, if that is to be named."""
    sheet.add(
        line(call, " ") if call else "",
        ("↳ ", FAINT),
        (child.start.agent, f"underline {NAME}" if child.thread else FAINT),
        indent=2,
        right=line(
            (f"{child.tokens:,} tok " * bool(child.tokens), FAINT), status_word(child.status)
        ),
        key=("subagent", child.position),
        intent=way_into(cursor, child),
        value=child.thread,
    )


def way_into(cursor: CursorView, child: Subagent) -> OpenThread | None:
    """Opens the child's thread. From a cursor in the past, it opens where it stood then."""
    if child.thread is None:
        return None
    return OpenThread(child.thread, None if cursor.is_head else child.reached)
