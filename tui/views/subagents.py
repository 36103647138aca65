"""Rows that lead into a subagent's thread."""

from eventgraph.tui.children import Subagent
from eventgraph.tui.rows import Open
from eventgraph.tui.sheet import Sheet
from eventgraph.tui.spot import Spot
from eventgraph.tui.text import FAINT, NAME, Part, line, status_word

_LISTED_MAX = 50


def show_subagents(sheet: Sheet, spot: Spot, children: list[Subagent]) -> None:
    if children:
        sheet.heading("Subagents", right=("v opens one", FAINT))
    for child in children[:_LISTED_MAX]:
        show_subagent(sheet, spot, child)
    if len(children) > _LISTED_MAX:
        sheet.note(f"… {len(children) - _LISTED_MAX:,} more", indent=2)


def show_subagent(sheet: Sheet, spot: Spot, child: Subagent, call: Part = "") -> None:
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
        intent=way_into(spot, child),
        value=child.thread,
    )


def way_into(spot: Spot, child: Subagent) -> Open | None:
    """From the past, the child opens where it stood then."""
    if child.thread is None:
        return None
    return Open(child.thread, None if spot.is_head else child.reached)
