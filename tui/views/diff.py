"""What changed: in the cursor's step, or since the mark."""

from collections.abc import Callable, Iterator

from msgspec import UNSET

from eventgraph.core.events import TOP
from eventgraph.debug import Difference
from eventgraph.debug.browsing.moments import Held, Scope
from eventgraph.debug.browsing.recording import Recording
from eventgraph.debug.browsing.steps import scope_of
from eventgraph.debug.browsing.stored import changes
from eventgraph.debug.history.wording import path_text
from eventgraph.debug.phrases import names
from eventgraph.tui.rows import Key, Unfold
from eventgraph.tui.sheet import Sheet
from eventgraph.tui.spot import Spot
from eventgraph.tui.text import BAD, FAINT, GOOD, NAME, counted, line
from eventgraph.tui.views.state import hosts_name, show_pending

_DIFFERENCES_AT_FIRST = 20
_ABSENT = Held(UNSET, 0, None)


def show_diff(sheet: Sheet, spot: Spot) -> None:
    step, recording = spot.latest_work, spot.recording
    if mark := spot.mark:
        is_ours = mark.thread == recording.thread
        marked = recording if is_ours else Recording(recording.log, mark.thread)
        title = f"Mark ({'' if is_ours else mark.thread + ', '}step {mark.step})"
        sheet.heading(f"{title} → step {step.number}")
        _scope(sheet, marked.moment(mark.position).top, spot.moment.top, lambda _: "")
        return
    scope = scope_of(spot.entry.event) if spot.moment.inner else TOP

    def writers(channel: str) -> str:
        return names(node or "input" for node in step.writers.get((scope, channel), ()))

    if inner := spot.moment.inner:
        earlier = [at for at in step.commits.get(scope, ()) if at < spot.position]
        sheet.heading(f"Inside {hosts_name(spot)}")
        _scope(sheet, recording.moment(earlier[-1]).inner if earlier else None, inner, writers)
    else:
        before = f"Step {step.number - 1}" if step.number else "Start"
        sheet.heading(f"{before} → step {step.number}")
        _scope(sheet, recording.moment(max(step.first - 1, 1)).top, spot.moment.top, writers)


def changed_channels(
    before: Scope | None, after: Scope
) -> Iterator[tuple[str, Held, Held, list[Difference]]]:
    """Each channel whose value differs. With no `before`, each that has been written."""
    olds = before.channels if before else {k: v for k, v in after.channels.items() if not v.version}
    for name in olds | after.channels:
        old, new = olds.get(name, _ABSENT), after.channels.get(name, _ABSENT)
        if found := changes(old.value, new.value):
            yield name, old, new, found


def _scope(sheet: Sheet, before: Scope | None, after: Scope, writers: Callable[[str], str]) -> None:
    changed = list(changed_channels(before, after))
    for name, old, new, found in changed:
        sign = "+" if all(each.kind == "added" for each in found) else "~"
        by = writers(name)
        sheet.add(
            (f"{sign} {name}", f"bold {NAME}"),
            (f"  v{old.version} → v{new.version}", FAINT),
            right=(by and f"by {by}", FAINT),
            key=("diff", name),
            value=new.value,
            channel=name,
        )
        _differences(sheet, name, found)
    if (unchanged := len(after.channels) - len(changed)) > 0:
        sheet.note(f"= {counted(unchanged, 'channel')} unchanged")
    show_pending(sheet, after, ("diff",))


def _differences(sheet: Sheet, channel: str, found: list[Difference]) -> None:
    key: Key = ("diff", channel)
    shown = sheet.folds.get(key, _DIFFERENCES_AT_FIRST)
    for index, each in enumerate(found[:shown]):
        for sign, side, style in (("-", each.before, BAD), ("+", each.after, GOOD)):
            if side is not UNSET:
                label = line((sign, style), (f" {path_text(each.path)}".rstrip(), FAINT))
                sheet.value(label, side, (*key, index, sign), style=style, channel=channel)
    if len(found) > shown:
        more = (f"… {len(found) - shown:,} more", FAINT)
        sheet.add(more, indent=2, intent=Unfold(key, shown * 5), channel=channel)
