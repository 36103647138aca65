"""A saver's checkpoints retold as the events of an ordinary thread, for every other reader.

    LangGraph stores                           The thread gets
    the checkpoint that applied an input       the caller's writes, and `input`
    the one after a superstep                  each node's task with its writes, and `step`
    an update, or a branch from an earlier one the caller's writes, and `updated`
    an interrupt, its resume, or an error      `asked`, `answered` or `failed`

Only the app's own graph is retold, and all the `Send`s to one node are one task. A saver is never
told that a run begins or ends, so between two steps a thread stands at a safe point.
"""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME
from msgspec import UNSET
from msgspec.structs import replace

from eventgraph.core import events as ev
from eventgraph.core.channels import diff
from eventgraph.core.codec.untyped import bare
from eventgraph.core.codec.wire import TAG, Wire, identical
from eventgraph.core.state import QUESTION
from eventgraph.core.status import Status
from eventgraph.core.topology import START, NodeSpec, Topology
from eventgraph.integrations.langgraph.apps import ANY_CHANNEL, sent_nodes
from eventgraph.integrations.langgraph.checkpoints import SavedCheckpoint, SavedWrite
from eventgraph.log.journal import Journal
from eventgraph.log.reader import Topologies

_PULLED, _PUSHED = "~__pregel_pull, ", "~__pregel_push, "


class ShownState(NamedTuple):
    """A checkpoint as readers get it."""

    values: dict[str, Wire]
    next: list[str]


class _ChannelChange(NamedTuple):
    channel: str
    op: str
    operand: Wire


def nodes_run(parent: SavedCheckpoint, saved: SavedCheckpoint) -> list[str]:
    """The nodes that ran between two checkpoints, in task order."""
    before, after = parent.head["versions_seen"], saved.head["versions_seen"]
    pulled = sorted(n for n, seen in after.items() if n != INTERRUPT and seen != before.get(n, {}))
    return list(dict.fromkeys([*pulled, *sent_nodes(parent)]))


def node_of(path: str, sent: list[str]) -> str | None:
    """The node whose task has this path, or has called the one that does."""
    if _PULLED in path:
        return path.partition(_PULLED)[2].split(", ")[0]
    index = path.rpartition(_PUSHED)[2].split(", ")[0]
    return sent[int(index)] if index.isdecimal() and int(index) < len(sent) else None


class StepRecorder:
    """Records in one thread's journal. Its caller commits."""

    def __init__(self, journal: Journal, topologies: Topologies) -> None:
        self._journal, self._topologies, self._thread = journal, topologies, journal.thread
        self._record = journal.record
        self._shown: dict[str, Wire] = {}
        """The last values, as the objects that the encoder gives again, and so quick to compare."""
        self._last_answer: Wire = None

    def value(self, channel: str) -> Wire:
        if channel in self._shown:
            return self._shown[channel]
        cell = self._thread.top.channels.cells.get(channel)
        return cell and cell.value

    def adopt(self, topology: Topology) -> None:
        """Follow this graph, with whatever the thread has that it lacks."""
        if self._thread.frames:
            old = self._thread.top.topology
            channels = topology.channels | {
                name: spec for name, spec in old.channels.items() if name not in topology.channels
            }
            topology = replace(topology, channels=channels, nodes=topology.nodes | old.nodes)
            if topology == old:
                return
        self._record(ev.GraphAdopted(self._topologies.offer(topology)))

    def _declare(self, nodes: Iterable[str], channels: Iterable[str] = ()) -> None:
        old = self._thread.top.topology
        new_nodes = {name: NodeSpec() for name in nodes if name not in old.nodes}
        new_channels = {name: ANY_CHANNEL for name in channels if name not in old.channels}
        if new_nodes or new_channels:
            self.adopt(replace(old, nodes=new_nodes, channels=old.channels | new_channels))

    # Checkpoints

    def checkpoint(
        self,
        saved: SavedCheckpoint,
        shown: ShownState,
        source: str,
        parent: SavedCheckpoint | None,
        writes: list[SavedWrite],
    ) -> None:
        """`parent`, whose `writes` these are, is given if the thread stands there."""
        ran = nodes_run(parent, saved) if parent and source == "loop" else []
        self._declare([node for node in (*ran, *shown.next) if node != START], shown.values)
        edits = self._edits(shown.values)
        following = [node for node in shown.next if node != START]
        ending = None if shown.next else ev.Ending(Status.COMPLETED)
        if parent and ran and START not in ran:
            changes = self._tasks(
                ran, edits, _written(parent, writes), _microseconds(parent, saved)
            )
            step = self._thread.step + 1
            self._record(
                ev.StepCommitted(
                    step=step, trace=ran, changes=changes, next=following, ending=ending
                )
            )
        elif START in shown.next and not edits:
            pass  # The input is applied by the next checkpoint.
        elif START in ran or source == "input" or not self._thread.steps_begun:
            changes = self._write(edits, None)
            self._record(ev.TurnStarted(changes=changes, next=following, ending=ending))
        else:
            if self._thread.top.tasks:
                self._record(ev.Abandoned())
            rerouting = ev.Rerouting(next=following, ending=ending)
            self._record(ev.Updated(self._write(edits, None), rerouting))
        self._shown = dict(shown.values)
        if not (START in shown.next and self._thread.top.tasks):
            self._release(Status.SAFE_POINT if shown.next else Status.COMPLETED)

    def _edits(self, values: dict[str, Wire]) -> list[_ChannelChange]:
        edits = []
        for channel, cell in self._thread.top.channels.cells.items():
            old, new = self.value(channel), values.get(channel)
            if not cell.version:
                if channel in values:
                    edits.append(_ChannelChange(channel, "overwrite", new))
            elif type(old) is type(new) is list:
                if (change := diff(old, new)) != ("append", []):
                    edits.append(_ChannelChange(channel, *change))
            elif not identical(old, new):
                edits.append(_ChannelChange(channel, *diff(old, new)))
        return edits

    def _tasks(
        self,
        ran: list[str],
        edits: list[_ChannelChange],
        written: dict[str, list[tuple[str, Wire]]],
        us: int,
    ) -> list[ev.Change]:
        """A change whose author is not known, as under `durability="exit"`, is blamed on none."""
        frame = self._thread.top
        shares: dict[str, list[_ChannelChange]] = {node: [] for node in ran}
        unclaimed = []
        for edit in edits:
            writers = [
                (node, value) for node, value in written.get(edit.channel, ()) if node in ran
            ]
            if len(ran) == 1:
                shares[ran[0]].append(edit)
            elif writers:
                for node, share in _shares(edit, writers, ran):
                    shares[node].append(share)
            else:
                unclaimed.append(edit)
        if unclaimed or frame.ready != ran:
            self._record(ev.Updated(self._write(unclaimed, None), ev.Rerouting(next=ran)))
        changes = []
        for node in ran:
            if is_timed := node not in frame.tasks:
                self._record(ev.TaskStarted(node))
            self._answer(node, (), {})
            changes += self._write(shares[node], node)
            self._record(ev.TaskCompleted(node, us=us if is_timed and len(ran) == 1 else 0))
        return changes

    def _write(self, edits: list[_ChannelChange], node: str | None) -> list[ev.Change]:
        """A write's value is what it set or added, as far as that is made of whole values."""
        changes = []
        for channel, op, operand in edits:
            is_plain = op in ("overwrite", "append")
            value = operand if is_plain else _added(op, operand)
            self._record(ev.ChannelWritten(channel, value, node=node))
            changes.append(ev.Change(op, UNSET if is_plain else operand))
        return changes

    def _release(
        self, status: Status, node: str | None = None, error: ev.Fault | None = None
    ) -> None:
        released = ev.Released(status, node, error)
        if released != self._thread.released or status is not self._thread.status:
            self._record(released)

    # The step under way

    def note_answers(self, writes: list[SavedWrite]) -> None:
        """A subgraph's answer is stored in its own namespace, and its question in the root too."""
        for write in writes:
            if write.channel == RESUME:
                is_list = write.path and type(write.value) is list and write.value
                self._last_answer = write.value[-1] if is_list else write.value

    def pending(self, saved: SavedCheckpoint, special: list[SavedWrite], ended: set[str]) -> None:
        """Show the questions and errors of the tasks at `saved`, but for the paths in `ended`."""
        sent, frame = sent_nodes(saved), self._thread.top
        questions: dict[str, dict[str, Wire]] = {}
        answers: dict[str, Wire] = {}
        faults: dict[str, ev.Fault] = {}
        asker: dict[str, str] = {}  # A task repeats the interrupts of those that it has called.
        for write in special:
            node = node_of(write.path, sent) or next(iter(frame.ready), None)
            if write.channel == RESUME and type(write.value) is list and write.value:
                answers[write.task] = write.value[-1]
            elif node is None or node == START or (write.path and write.path in ended):
                continue
            elif write.channel == INTERRUPT:
                asked = questions.setdefault(node, {})
                for name, question in _questions(write).items():
                    if asker.setdefault(name, write.task) == write.task:
                        asked[f"{QUESTION}{write.task} {name}"] = question
            elif write.channel == ERROR:
                faults[node] = _fault(write.value)
        self._declare([*questions, *faults])
        if missing := [node for node in (*questions, *faults) if node not in frame.ready]:
            ready = list(dict.fromkeys([*frame.ready, *missing]))
            self._record(ev.Updated(rerouting=ev.Rerouting(next=ready)))
        for node in (*questions, *faults):
            if node not in frame.tasks:
                self._record(ev.TaskStarted(node))
        for node, task in frame.tasks.items():
            self._answer(node, questions.get(node, ()), answers)
            for slot, question in questions.get(node, {}).items():
                if slot not in task.questions or task.questions[slot].answered:
                    self._record(ev.Asked(node, slot=slot, question=question))
        if faults and not self._thread.asks:
            node, fault = next(iter(faults.items()))
            if self._thread.status is not Status.FAILED:
                self._record(ev.TaskFailed(node, error=fault))
            self._release(Status.FAILED, node, fault)
        elif frame.tasks:
            self._release(Status.INTERRUPTED if self._thread.asks else Status.SAFE_POINT)

    def _answer(self, node: str, still_open: Iterable[str], answers: dict[str, Wire]) -> None:
        for slot, question in self._thread.top.tasks[node].questions.items():
            if not question.answered and slot not in still_open:
                answer = answers.get(slot[1:].partition(" ")[0], self._last_answer)
                self._record(ev.Answered(node, slot=slot, answer=answer))


def _added(op: str, operand: Wire) -> Wire:
    if op == "edit":
        whole = ("overwrite", "append")
        return {key: new for key, (how, new) in operand[0].items() if how in whole and key != TAG}
    return operand[2] if op == "splice" else operand


def _written(
    parent: SavedCheckpoint, writes: list[SavedWrite]
) -> dict[str, list[tuple[str, Wire]]]:
    """The node and the value of each write, by channel."""
    found: dict[str, list[tuple[str, Wire]]] = {}
    sent = sent_nodes(parent)
    for write in writes:
        if node := node_of(write.path, sent):
            found.setdefault(write.channel, []).append((node, write.value))
    return found


def _shares(
    edit: _ChannelChange, writers: list[tuple[str, Wire]], ran: list[str]
) -> list[tuple[str, _ChannelChange]]:
    """New items or keys go to the nodes that wrote them. Any other change goes to the last."""
    channel, op, operand = edit
    nodes = [node for node, _ in writers]
    sizes = [len(value) if type(value) is list else 1 for _, value in writers]
    if nodes == sorted(nodes, key=ran.index):
        if op in ("append", "overwrite") and type(operand) is list and sum(sizes) == len(operand):
            shares, start = list[tuple[str, _ChannelChange]](), 0
            for node, size in zip(nodes, sizes, strict=True):
                items = operand[start : start + size]
                shares.append((node, _ChannelChange(channel, "append" if shares else op, items)))
                start += size
            return shares
        if op == "edit" and not operand[1] and all(type(value) is dict for _, value in writers):
            authors = {key: node for node, value in writers for key in value}
            owners = [authors.get(key, nodes[-1]) for key in operand[0]]
            if owners == sorted(owners, key=ran.index):  # Or the keys would change their order.
                return [
                    (node, _ChannelChange(channel, op, [{key: each}, []]))
                    for node, (key, each) in zip(owners, operand[0].items(), strict=True)
                ]
    return [(nodes[-1], edit)]


def _questions(write: SavedWrite) -> dict[str, Wire]:
    """By the interrupt's id."""
    found = {}
    for index, each in enumerate(write.value if type(write.value) is list else [write.value]):
        match bare(each):
            case {"id": str(id), "value": question}:
                found[id] = question
            case {"value": question} | question:
                found[f"{write.task} {index}"] = question
    return found


def _fault(error: Wire) -> ev.Fault:
    """LangGraph keeps only the `repr` of an error."""
    name, bracket, rest = error.partition("(") if type(error) is str else ("", "", "")
    if not bracket:
        return ev.Fault("Error", name)
    message = rest.removesuffix(")")
    is_quoted = message[:1] in ("'", '"') and message[:1] == message[-1:]
    return ev.Fault(name, message[1:-1] if is_quoted else message)


def time_of(saved: SavedCheckpoint) -> int | None:
    """When the checkpoint was made, in microseconds since 1970."""
    try:
        return round(datetime.fromisoformat(saved.head["ts"]).timestamp() * 1e6)
    except (LookupError, TypeError, ValueError):
        return None


def _microseconds(parent: SavedCheckpoint, saved: SavedCheckpoint) -> int:
    start, end = time_of(parent), time_of(saved)
    return max(end - start, 0) if start and end else 0
