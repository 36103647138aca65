"""What a pane is for, and then every key."""

from eventgraph.tui import keys
from eventgraph.tui.sheet import Sheet
from eventgraph.tui.text import KEY

_PANES = {
    "threads": (
        "Newest first, with forks under the thread that they came from. Press / to filter by part "
        'of an id, status:failed, graph:NAME, or text:"words in any event".'
    ),
    "timeline": (
        "A row for each step. Enter unfolds it into its events. Rows after the cursor are dim. "
        "Signs here and on the bar: ✗ failure, ? question, r retry, f fork, ⊞ subgraph, m mark."
    ),
    "detail": (
        "What the thread was at the cursor. Each tab's key is underlined. Enter unfolds a value, "
        "goes to a write, or shows the request behind a reply. Select a channel for b to blame it."
    ),
}


def show_help(sheet: Sheet, pane: str, *, writable: bool) -> None:
    sheet.heading(pane.capitalize())
    sheet.note(_PANES[pane], "")
    for title, group in {"Move": keys.IN_LISTS, **keys.GROUPS}.items():
        sheet.heading(title)
        for key in group:
            if writable or not key.writes:
                sheet.add((f"{key.shown:<10}", KEY), key.help, indent=1)
