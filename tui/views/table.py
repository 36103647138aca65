"""The table of threads: those that need a look first, then the others by age, as family trees."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from textual.content import Content

from eventgraph import Status, ThreadInfo
from eventgraph.debug import Hit
from eventgraph.debug.browsing.threads import Member, nested, parent_of
from eventgraph.debug.browsing.trace import tool_call_in
from eventgraph.debug.browsing.values import glimpse, parts
from eventgraph.debug.costs import dollars
from eventgraph.debug.diagnosis.overview import ListedThread
from eventgraph.debug.diagnosis.survey import Leaders
from eventgraph.debug.text import age, counted, duration, preview, time_left, value_data
from eventgraph.tui.rows import Row, RowSheet, Unfold
from eventgraph.tui.text import BAD, FAINT, KEY, WAITING, Part, amount, line, shortened, status_word

NUMBERED_MAX = 9
_LEVELS_DRAWN_MAX = 4
_GROUP_SHOWN_MAX = 2
"""Of a larger group, only the latest thread is shown until it is unfolded."""
_WIDE_CELLS = 100


@dataclass(frozen=True)
class ThreadTable:
    leaders: Sequence[Leaders]
    rest: list[ThreadInfo]
    rest_title: str
    lines: Mapping[str, ListedThread]
    """Of the threads that have been assessed so far."""
    hits: Mapping[str, Hit]
    unfolded: Collection[object]

    def show(self, sheet: RowSheet) -> Content:
        """Gives the titles of the columns."""
        first = [each for group in self.leaders for each in group.lines]
        lines = {each.info.thread: each for each in first}
        members = list(nested([info for info in self.rest if info.thread not in lines]))
        lines = {**self.lines, **lines}
        names = [*(each.info.thread for each in first), *("".join(_name(m)) for m in members)]
        infos = [*self.rest, *(each.info for each in first)]
        columns = _TableColumns(
            sheet.width,
            _name_cells(names, len(first), sheet.width),
            max(len(verdict(info, lines.get(info.thread))[0]) for info in infos),
            any(each.bill and each.bill.cost is not None for each in lines.values()),
        )
        for number, group in enumerate(self.leaders, 1):
            self._show_group(sheet, columns, group, number)
        if self.leaders and members:
            sheet.add((self.rest_title, FAINT), indent=2)
        for member in members:
            sheet.rows.append(self._row(columns, member, lines.get(member.info.thread)))
        return columns.line("", "THREAD", "STATUS", ["AGE", "TIME", "TOKENS", "COST"], "FINDING")

    def _show_group(
        self, sheet: RowSheet, columns: "_TableColumns", group: Leaders, number: int
    ) -> None:
        first = group.lines[0]
        key = ("group", first.info.graph, *(each.name for each in first.findings[:1]))
        is_folded = group.total > _GROUP_SHOWN_MAX and key not in self.unfolded
        shown = group.lines[:1] if is_folded else group.lines
        for each in shown:
            digit = str(number) if each is first and number <= NUMBERED_MAX else ""
            sheet.rows.append(self._row(columns, Member(each.info, ()), each, digit))
        if is_folded:
            text = f"▸ {group.total - 1:,} more like it"
            sheet.add((text, FAINT), indent=4, key=(*key, number), intent=Unfold(key, 1))
        elif group.total > len(shown):
            sheet.add((f"… {group.total - len(shown):,} older ones like it", FAINT), indent=4)

    def _row(
        self, columns: "_TableColumns", member: Member, listed: ListedThread | None, digit: str = ""
    ) -> Row:
        info, (tree, name) = member.info, _name(member)
        figures = [_when(info), "", "", ""]
        if listed:
            seconds = "" if listed.seconds is None else duration(listed.seconds)
            cost = dollars(listed.bill.cost) if listed.bill else ""
            figures[1:] = seconds, amount(listed.tokens) or "-", cost
        title = line((tree, FAINT), shortened(name, columns.name - len(tree)))
        note = self.note(info, listed, with_age=columns.width < _WIDE_CELLS)
        text = columns.line(digit, title, verdict(info, listed), figures, note)
        return Row(text, (info.thread,), value=info.thread)

    def note(self, info: ThreadInfo, listed: ListedThread | None, *, with_age: bool) -> Part:
        """What the search hit, what was found, or what it asks. Failing those, what it is."""
        if hit := self.hits.get(info.thread):
            return "…" * (hit.span[0] > 12) + hit.snippet[max(hit.span[0] - 12, 0) :]
        if listed and listed.findings:
            finding, more = listed.findings[0], len(listed.findings) - 1
            kind = f"{finding.kind}: " if finding.kind in ("loop", "slow", "tokens") else ""
            style = BAD if finding.kind == "error" else WAITING
            return line((kind, style), finding.summary, (f"  and {more} more" * bool(more), FAINT))
        if info.interrupts and info.interrupts[0].kind != "breakpoint":
            return line(
                (f"{_when(info)}  " if with_age and info.deadline else "", FAINT), _asks(info)
            )
        facts = ", ".join([info.graph, counted(info.step, "step"), *[_when(info)] * with_age])
        pending = ", ".join(_pending(info))
        lead = (pending, WAITING) if pending else ("none" if listed else "looking…", FAINT)
        return line(lead, (f" ({facts})", FAINT))


@dataclass(frozen=True)
class _TableColumns:
    width: int
    name: int
    status: int
    has_cost: bool

    def line(self, digit: str, name: Part, status: Part, figures: list[str], note: Part) -> Content:
        cells = (7 * (self.width >= _WIDE_CELLS), 6, 7, 8 * self.has_cost)
        pairs = zip(figures, cells, strict=True)
        return line(
            (f"{digit:<2}", f"not bold {KEY.split()[-1]}"),
            line(name).truncate(self.name + 1, pad=True),
            line(status).truncate(max(self.status, 6), pad=True),
            ("".join(text.rjust(width) for text, width in pairs if width), FAINT),
            "  ",
            note,
        ).truncate(self.width, ellipsis=True)


def _name_cells(names: list[str], leading: int, width: int) -> int:
    """Where room is short, a few long ids among the others do not take it from the findings."""
    cells = [cell_len(name) for name in names]
    usual = sorted(cells)[len(cells) * 9 // 10] if width < _WIDE_CELLS else max(cells)
    return min(max(usual, len("THREAD"), *cells[:leading]), width // 4)


def verdict(info: ThreadInfo, listed: ListedThread | None) -> tuple[str, str]:
    """A completed thread is green only once it is known to have no finding."""
    word, style = status_word(info.status)
    if info.status is not Status.COMPLETED:
        return word, style
    if listed and listed.findings:
        return f"{word} !", f"bold {WAITING}"
    return word, style if listed and listed.seconds is not None else FAINT


def _pending(info: ThreadInfo) -> Iterator[str]:
    """What its status leaves unsaid."""
    if info.status is Status.INTERRUPTED and not info.interrupts:
        yield "answered"
    if info.status is Status.SLEEPING and info.deadline is None:
        yield "waits for mail"
    if info.unread:
        yield f"{info.unread:,} unread"


def _asks(info: ThreadInfo) -> str:
    question = info.interrupts[0].value
    if call := tool_call_in(value_data(question)):
        given = ", ".join(f"{name}={glimpse(value)}" for name, value in parts(call[1]))
        return f"approve {call[0]}({given})?"
    return preview(question, 200)


def _when(info: ThreadInfo) -> str:
    """How long until its sleep or time-out ends, or else how long since it changed."""
    if info.copied:  # No worker will wake it.
        return "copy"
    is_waiting = info.status in (Status.SLEEPING, Status.INTERRUPTED)
    return time_left(info.deadline) if info.deadline and is_waiting else age(info.updated)


def _name(member: Member) -> tuple[str, str]:
    """The lines of its family tree, and its id without that of a parent above it."""
    info = member.info
    if not member.branches:
        return "↳ " if parent_of(info) else "", info.thread
    *outer, has_sibling = member.branches[-_LEVELS_DRAWN_MAX:]
    tree = "".join("│" if more else " " for more in outer) + ("├ " if has_sibling else "└ ")
    return tree, info.thread.removeprefix(f"{info.delegated_by}/" if info.delegated_by else "")
