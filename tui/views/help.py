"""What a pane is for, and then every key."""

from itertools import zip_longest

from eventgraph.tui import keys
from eventgraph.tui.sheet import Sheet
from eventgraph.tui.text import KEY, STRONG, line

_COLUMN_CELLS = 54
_PANES = {
    "threads": (
        "Newest first, with forks and subagents under their parents. Press / to filter by part "
        'of an id, status:failed, graph:NAME, or text:"words in any event".'
    ),
    "timeline": (
        "A row for each step. Enter unfolds it into its events. Rows after the cursor are dim. "
        "Signs here and on the bar:\n✗ failure, ? question, r retry, z sleep, f fork, "
        "⊞ subgraph, m mark."
    ),
    "detail": (
        "What the thread was at the cursor. Each tab's key is underlined. Enter unfolds a value, "
        "goes to a write, opens a subagent, or shows the request behind a reply. Select a channel "
        "for b to blame it."
    ),
}


def show_help(sheet: Sheet, pane: str, *, writable: bool) -> None:
    sheet.heading(pane.capitalize())
    sheet.note(_PANES[pane], "")
    groups = {"Move": keys.IN_LISTS, **keys.GROUPS}
    lines = []
    for title, group in groups.items():
        lines += [line(), line((title, STRONG))]
        lines += [line((f" {k.shown:<10}", KEY), k.help) for k in group if writable or not k.writes]
    if sheet.width < 2 * _COLUMN_CELLS:
        left, right = lines, []
    else:
        half = min(
            (i for i, each in enumerate(lines) if not each), key=lambda i: abs(2 * i - len(lines))
        )
        left, right = lines[:half], lines[half:]
    for ours, theirs in zip_longest(left, right, fillvalue=line()):
        sheet.add(ours.truncate(_COLUMN_CELLS, pad=True) if theirs else ours, theirs)
