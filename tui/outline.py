"""Which rows of the trace are unfolded, and which one is selected.

The cursor is a position, and the selected row is the deepest that has the event there. But many
rows may share a position, such as a fan-out and its last task, or all those of a subagent. So a row
that was picked by hand stays selected for as long as the cursor does not move.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from eventgraph.debug import Finding
from eventgraph.debug.browsing.trace import TimeAxis, Trace, TraceNode
from eventgraph.tui.rows import Key

Spot = tuple[str, int]
"""A thread, and a position in it."""


def spot_of(finding: Finding) -> Spot:
    """Where it shows, which may be in a subagent's thread."""
    evidence = finding.evidence
    return evidence.get("thread", finding.thread), evidence.get("position", finding.position)


class OutlineRow(NamedTuple):
    key: Key
    trace: Trace
    node: TraceNode
    depth: int
    position: int
    """Where it puts the cursor. For a subagent's row, that is at the call which delegated."""
    event: int | None = None
    """Set if it is one of the node's events, and not the node."""
    is_open: bool = False


class OutlineLayout(NamedTuple):
    rows: list[OutlineRow]
    selected: int
    axis: TimeAxis

    @property
    def row(self) -> OutlineRow:
        return self.rows[self.selected]


def key_of(trace: Trace, node: TraceNode) -> Key:
    return trace.recording.thread, node.key


class TraceOutline:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.findings: Sequence[Finding] = ()
        self._opened: set[Key] = set()
        self._with_events: set[Key] = set()
        self._picked: tuple[Key, int] | None = None
        self._inner: Spot | None = None
        self._on_event = False
        self._revealed: list[Key] = []
        """The rows that are open only because the cursor is inside them."""

    def aim(self, *, on_event: bool = False, inner: Spot | None = None) -> None:
        """Follow the cursor again: down to its event, or into a subagent, if that is wanted."""
        self._picked, self._on_event, self._inner = None, on_event, inner

    def pick(self, row: OutlineRow) -> int:
        """Select the row, and give its position. What is unfolded now stays so."""
        self._opened.update(self._revealed)
        self._with_events.update(self._revealed[-1:] if self._on_event else ())
        self._picked, self._on_event = (row.key, row.position), False
        return row.position

    def toggle(self, row: OutlineRow) -> int:
        """On an event, it folds the row above."""
        key = key_of(row.trace, row.node)
        position = self.pick(row._replace(key=key))
        if row.is_open or row.event:
            self._opened.discard(key)
            self._with_events.discard(key)
        else:
            self._opened.add(key)
        return position

    def reveal(self, key: Key, position: int) -> int:
        """Select a row that lies inside the selected one."""
        outer = self.lay_out(position).row
        self.pick(outer)
        self._opened.add(outer.key)
        rows = self.lay_out(outer.position).rows
        return self.pick(next((row for row in rows if row.key == key), outer))

    def lay_out(self, position: int) -> OutlineLayout:
        window = self.trace.around(position, self._marked(self.trace))
        if self._picked and self._picked[1] == position:
            self._revealed = []
            rows = list(self._rows(self.trace, window.nodes, 0, None))
            for index, row in enumerate(rows):
                if row.key == self._picked[0]:
                    return OutlineLayout(rows, index, window.axis)
        chain = self._chain(self.trace, window.nodes, position)
        if self._on_event:
            chain.append((self.trace.recording.thread, "event", position))
        self._revealed = chain[:-1]
        rows = list(self._rows(self.trace, window.nodes, 0, None))
        index = next((at for at, row in enumerate(rows) if [row.key] == chain[-1:]), len(rows) - 1)
        return OutlineLayout(rows, index, window.axis)

    def _marked(self, trace: Trace) -> list[int]:
        """A loop is best seen folded."""
        findings = [each for each in self.findings if each.kind != "loop"]
        spots = [*map(spot_of, findings), *((each.thread, each.position) for each in findings)]
        return [position for thread, position in spots if thread == trace.recording.thread]

    def _chain(self, trace: Trace, nodes: Sequence[TraceNode], position: int) -> list[Key]:
        """The rows from the top down to the one that has this event."""
        for node in nodes:
            if node.owns(position):
                return [key_of(trace, node), *self._chain_to_inner(trace, node)]
            if node.children and (below := self._chain(trace, node.children, position)):
                return [key_of(trace, node), *below]
        return []

    def _chain_to_inner(self, trace: Trace, node: TraceNode) -> list[Key]:
        if self._inner is None or self._inner[0] == trace.recording.thread:
            return []
        for child, nodes in self._subagents(trace, node):
            if child.recording.thread == self._inner[0]:
                return self._chain(child, nodes, self._inner[1])
            for caller in (each for top in nodes for each in top.walk() if each.subagents):
                if self._chain_to_inner(child, caller):
                    return self._chain(child, nodes, caller.positions[0])
        return []

    def _subagents(self, trace: Trace, node: TraceNode) -> Iterator[tuple[Trace, list[TraceNode]]]:
        for record in node.subagents:
            if child := trace.subagent(record):
                thread, position = self._inner or ("", 0)
                position = position if thread == child.recording.thread else record.reached
                nodes = child.around(min(position, child.recording.head), self._marked(child)).nodes
                logged = range(record.start.reached + 1, record.reached + 1)
                yield child, [n for n in nodes if n.kind != "caller" and _begins(n) in logged]

    def _rows(
        self, trace: Trace, nodes: Sequence[TraceNode], depth: int, anchor: int | None
    ) -> Iterator[OutlineRow]:
        for node in nodes:
            key, position = key_of(trace, node), anchor or node.position
            is_open = key in self._opened or key in self._revealed
            yield OutlineRow(key, trace, node, depth, position, None, is_open)
            if not is_open:
                continue
            yield from self._rows(trace, node.children, depth + 1, anchor)
            for child, inner in self._subagents(trace, node):
                yield from self._rows(child, inner, depth + 1, position)
            is_wanted = key in self._with_events or (
                self._on_event and [key] == self._revealed[-1:]
            )
            if is_wanted or not (node.children or node.subagents):
                for at in node.positions:
                    yield OutlineRow(
                        (key[0], "event", at), trace, node, depth + 1, anchor or at, at
                    )


def _begins(node: TraceNode) -> int:
    return next((each.positions[0] for each in node.walk() if each.positions), node.position)
