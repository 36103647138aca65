"""Every key, once. The bindings, the help, the palette and the footer are all made from these."""

from collections.abc import Iterable
from typing import NamedTuple

from textual.binding import Binding, BindingType


class Key(NamedTuple):
    keys: str
    """The keys as Textual names them."""
    shown: str
    action: str
    help: str
    hint: str = ""
    """The key's word in the footer."""
    writes: bool = False


IN_LISTS = (
    Key("j,down", "j ↓", "move(1)", "Next row"),
    Key("k,up", "k ↑", "move(-1)", "Previous row"),
    Key("pagedown", "PgDn", "page(1)", "Next page"),
    Key("pageup", "PgUp", "page(-1)", "Previous page"),
    Key("g,home", "g", "first", "First row, thread or event"),
    Key("G,end", "G", "last", "Last row, thread or event"),
    Key("enter", "Enter", "choose", "Go to the finding, open or unfold", "open"),
)

COPYING = (
    Key("y", "y", "copy", "Copy the selected value as JSON", "copy"),
    Key("w", "w", "save", "Save the selected value to a file", "save"),
)

GROUPS = {
    "Travel": (
        Key("h,left", "h ←", "step(-1)", "Previous step"),
        Key("l,right", "l →", "step(1)", "Next step"),
        Key("comma", ",", "event(-1)", "Previous event"),
        Key("full_stop", ".", "event(1)", "Next event"),
        Key("colon", ":", "go_to", "Go to a step, #event or thread", "go to"),
        Key(
            "exclamation_mark",
            "!",
            "trouble",
            "Next finding, or failure, retry or question",
            "next finding",
        ),
        Key("backspace", "Backspace", "return", "Back to before the last jump", "undo jump"),
        Key("less_than_sign", "<", "write(-1)", "Previous change of the selected path"),
        Key("greater_than_sign", ">", "write(1)", "Next change of the selected path"),
        Key("slash", "/", "search", "Filter the threads, or search this one", "search"),
        Key("n", "n", "hit(1)", "Next search hit"),
        Key("N", "N", "hit(-1)", "Previous search hit"),
        Key("v", "v", "child", "Visit the subagent at the cursor", "subagent"),
        Key("u", "u", "parent", "Up to a subagent's or a fork's parent", "parent"),
        Key("F", "F", "follow", "Follow the thread live, or stop", "follow"),
    ),
    "Look": (
        Key("W", "W", "why", "Why: findings, evidence and experiments", "why"),
        Key("S", "S", "sort", "Sort by finding, age, time or tokens", "sort"),
        Key("o", "o", "tab('Call')", "Call: the row's input, output and error"),
        Key("s", "s", "tab('State')", "State: the channels and their versions", "state"),
        Key("d", "d", "tab('Diff')", "Diff: of this step, or since the mark", "diff"),
        Key("e", "e", "tab('Event')", "Event: the raw event"),
        Key("b", "b", "tab('Blame')", "Blame: who changed the selected path", "blame"),
        Key("t", "t", "tab('Chat')", "Chat: messages, tool calls and tokens"),
        Key("p", "p", "tab('Graph')", "Graph: the path taken"),
        Key("L", "L", "tab('Files')", "Files: the workspace, and who changed what"),
        Key("x", "x", "request", "The exact request behind a model's reply", "request"),
        Key("m", "m", "mark", "Mark this position, or clear the mark", "mark"),
        Key("c", "c", "compare", "Compare with the mark, or a fork's parent", "compare"),
        *COPYING,
        Key("Y", "Y", "copy_position", "Copy the cursor's checkpoint id"),
    ),
    "Act": (
        Key("i", "i", "app.inbox", "Inbox: the open questions of all threads", "inbox"),
        Key("O", "O", "app.overview", "Overview of schedules, limits and memory", "overview"),
        Key("a", "a", "answer", "Answer the open question", "answer", writes=True),
        Key("f", "f", "fork", "Fork here, with edits if wanted", "fork", writes=True),
        Key("r", "r", "go_on", "Resume or recover the thread", "run", writes=True),
        Key("M", "M", "send", "Mail: send the thread a message", "send mail", writes=True),
        Key("X", "X", "cancel", "Cancel the thread's run", "cancel", writes=True),
    ),
    "Window": (
        Key("tab", "Tab", "pane(1)", "Next pane", "pane"),
        Key("shift+tab", "Shift+Tab", "pane(-1)", "Previous pane"),
        Key("escape", "Esc", "back", "Back, or clear a search, zoom or filter", "back"),
        Key("z", "z", "zoom", "Zoom the pane", "zoom"),
        Key("T", "T", "app.toggle_dark", "Light or dark"),
        Key("question_mark", "?", "help", "Help for this pane", "help"),
        Key("ctrl+p", "Ctrl+P", "app.command_palette", "Command palette"),
        Key("q,ctrl+c", "q", "app.quit", "Quit", "quit"),
    ),
}


def in_browser(*, writable: bool = True) -> list[Key]:
    return [key for group in GROUPS.values() for key in group if writable or not key.writes]


def bindings(keys: Iterable[Key], *, at_once: bool = False) -> list[BindingType]:
    """With `at_once`, a key has had its effect before the next is looked at."""
    return [Binding(key.keys, key.action, key.help, show=False, priority=at_once) for key in keys]
