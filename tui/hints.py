"""Which keys the browser's footer offers, most useful first."""

from eventgraph.tui import keys
from eventgraph.tui.desk import verb_for
from eventgraph.tui.scene import Scene
from eventgraph.tui.widgets.footer import Hint

_STEP, _EVENT, _WRITE = Hint("h/l", "step"), Hint(",/.", "event"), Hint("</>", "write")
_BY_KEY = {key.shown: Hint(key.shown, key.hint, key.action) for key in keys.in_browser()}

ALWAYS = (_BY_KEY["?"], _BY_KEY["q"])


def hints_for(pane: str | None, scene: Scene | None, *, writable: bool) -> list[Hint]:
    if pane == "threads":
        usual = [Hint("Enter", "open"), _BY_KEY["/"]._replace(word="filter"), _STEP]
        more = "icf:Fz"
    elif pane == "timeline":
        usual, more = [_STEP, _EVENT], "db/Fifmcz"
    else:
        usual, more = [_STEP, Hint("Enter", "unfold")], "ybdfz/i"
    shown = [*_urgent(scene), *more] if scene else ["i"]
    allowed = {key.shown for key in keys.in_browser(writable=writable)}
    of_tab = {"Blame": [_WRITE], "Chat": [_BY_KEY["x"]]}.get(scene.tab, []) if scene else []
    hints = [_BY_KEY[key] for key in dict.fromkeys(shown) if key in allowed]
    return [*usual, *(of_tab if pane != "threads" else ()), *hints]


def _urgent(scene: Scene) -> str:
    """What the thread is waiting for someone to press."""
    if scene.info.delegated_by:
        return ""
    if any(waiting.kind != "breakpoint" for waiting in scene.info.interrupts):
        return "a"
    return "r" if verb_for(scene.info.status) else "F" if scene.unseen else ""
