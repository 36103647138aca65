"""Who wrote the selected channel, newest first."""

from eventgraph.debug import ChannelWrite
from eventgraph.debug.browsing.stored import glimpse
from eventgraph.tui.blames import WRITES_EACH_WAY
from eventgraph.tui.rows import Blame, Travel
from eventgraph.tui.sheet import Sheet
from eventgraph.tui.spot import Spot
from eventgraph.tui.text import FAINT, FUTURE, NAME, STRONG, line, task_name


def show_blame(sheet: Sheet, spot: Spot) -> None:
    channel, channels = spot.channel, spot.moment.top.channels
    if channel is None:
        sheet.note("This graph has no channels.")
        return
    held = channels[channel]
    kind = f"{held.spec.type}, {held.spec.reducer}" if held.spec else ""
    sheet.heading((channel, NAME), right=(kind, FAINT), value=held.value)
    writes = spot.blames.around(channel, spot.position, held.version)
    made = sum(write.position <= spot.position for write in writes)
    shown = writes[max(made - WRITES_EACH_WAY, 0) : made + WRITES_EACH_WAY]
    for write in reversed(shown):
        _write(sheet, write, is_current=write.version == held.version, now=spot.position)
    if not held.version:
        sheet.note("Nothing has written it yet.")
    if made > WRITES_EACH_WAY:
        sheet.note("… press < to go further back")
    if others := [name for name in channels if name != channel]:
        sheet.heading(("Other channels", FAINT))
    for name in others:
        sheet.add(name, right=(f"v{channels[name].version}", FAINT), indent=2, intent=Blame(name))


def _write(sheet: Sheet, write: ChannelWrite, *, is_current: bool, now: int) -> None:
    by = write.source if write.node is None else task_name((write.node, write.send))
    title = line(
        "● " if is_current else "  ",
        (f"v{write.version}", STRONG),
        f"  step {write.step}  ",
        (by, NAME),
        (" replaced it" * write.replace, FAINT),
    )
    brief = line("    ", (glimpse(write.value, sheet.width), FAINT))
    for part, text in enumerate((title, brief)):
        sheet.add(
            text.stylize(FUTURE) if write.position > now else text,
            key=("blame", write.version, part),
            intent=Travel(write.position),
            value=write.value,
            current=is_current and not part,
        )
