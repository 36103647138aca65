"""Which keys the browser's footer offers: those that do something here, most useful first."""

from eventgraph import Status
from eventgraph.tui import keys
from eventgraph.tui.desk import takes_an_answer, verb_for
from eventgraph.tui.scene import Scene
from eventgraph.tui.widgets.footer import Hint

_BY_KEY = {key.shown: Hint(key.shown, key.hint, key.action) for key in keys.in_browser()} | {
    "h/l": Hint("h/l", "step"),
    ",/.": Hint(",/.", "event"),
    "</>": Hint("</>", "write"),
    "open": Hint("Enter", "open"),
    "unfold": Hint("Enter", "unfold"),
    "filter": Hint("/", "filter", "search"),
}
_OF_TAB = {"Blame": "</>", "Chat": "x"}

ALWAYS = (_BY_KEY["?"], _BY_KEY["q"])


def hints_for(
    pane: str | None, scene: Scene | None, *, writable: bool, has_parent: bool, has_mark: bool
) -> list[Hint]:
    if scene is None:
        return [] if pane == "threads" else [_BY_KEY["Esc"]]
    urgent, of_tab = _urgent(scene), _OF_TAB.get(scene.tab, "")
    family = f"{'v' * bool(scene.child)} {'u' * has_parent}"
    compare = "c" * bool(has_mark or scene.info.forked_from)
    if pane == "threads":
        shown = f"open filter {urgent} h/l i {compare} f : Tab z"
    elif pane == "timeline":
        shown = f"h/l {urgent} {family} {of_tab} Tab Esc ,/. {compare} d b / f i m z"
    else:
        shown = f"h/l {urgent} {family} {of_tab} unfold Esc y {compare} b d f z / i"
    barred = {key.shown for key in keys.in_browser() if key.writes and not writable}
    return [_BY_KEY[key] for key in shown.split() if key not in barred]


def _urgent(scene: Scene) -> str:
    """What the thread is waiting for someone to press."""
    info = scene.info
    if scene.is_damaged:
        return ""
    if not scene.following and (scene.unseen or info.status is Status.RUNNING):
        return "F"
    if info.delegated_by:
        return ""
    if takes_an_answer(info):
        return "a"
    return "r" if verb_for(info.status) else ""
