"""One thread's events and graphs, with a secret taken out.

Most fields can be scrubbed alone, as `core.contents` finds them. A change means nothing without the
value that it changes, so the thread is folded twice: as it is, and as it will be. That gives each
change its context, and shows that the new events still follow from each other.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from msgspec import UNSET
from msgspec.structs import replace

from eventgraph.core import events as ev
from eventgraph.core.channels import needs_change
from eventgraph.core.codec.wire import REDACTION_NAMESPACE, Wire, identical, to_json
from eventgraph.core.contents import Content, map_contents
from eventgraph.core.events import Role
from eventgraph.core.fold import apply, writes_due
from eventgraph.core.state import Thread, copy_thread
from eventgraph.core.topology import Topology
from eventgraph.debug.redaction.fragments import Fragments, Span
from eventgraph.debug.redaction.secret import Irreplaceable, Leaf, Place, Scrubber, Secret, Stream
from eventgraph.log.reader import Topologies

_SELF_CONTAINED = frozenset({Role.VALUE, Role.TEXT, Role.PROSE, Role.TYPE_SPEC})
"""The roles whose content can be scrubbed without the value that it changes."""
_LANGGRAPH_WORDS = (
    *("__interrupt__", "__pregel_tasks", "__resume__", "append", "arguments", "blocks"),
    *("branch:to:", "change", "channel_values", "channel_versions", "checkpoints", "effects"),
    *("eventgraph.note", "first", "head", "human", "inherited", "Interrupt", "is_error"),
    *("langchain_core.messages", "langgraph.checkpoint", "langgraph.types", "langgraph.writes"),
    *("lists", "loop", "metadata", "next", "only", "overwrite", "parents", "paths", "questions"),
    *("replayed", "Send", "source", "splice", "step", "task", "unset", "values", "versions_seen"),
)
"""What LangGraph's checkpoints are stored with, and could not be read without."""
_CHECKPOINT_IDS = "ns", "id", "parent", "task"


def scrubbed_topology(topology: Topology, secret: Secret) -> Topology:
    """The topology without the secret in its initial values and types.

    Raises `Irreplaceable` if the secret is in a name, which the user's code must match.
    """
    scrubber = Scrubber(secret, lambda _place, text: secret.hide(text))
    channels = {
        name: replace(spec, type=secret.hide(spec.type), initial=scrubber.value(spec.initial, ()))
        for name, spec in topology.channels.items()
    }
    nodes = {
        name: replace(spec, subgraph=spec.subgraph and scrubbed_topology(spec.subgraph, secret))
        for name, spec in topology.nodes.items()
    }
    scrubbed = replace(topology, channels=channels, nodes=nodes)
    if secret.spans(to_json(scrubbed).decode()):
        raise Irreplaceable("part of a name in the graph")
    return scrubbed


def _without_stale_body(result: Wire, scrubbed: Wire) -> Wire:
    """A streamed reply's raw body spells its secret out token by token, so all of it must go.

    The client that recorded it can write a body from the scrubbed message.
    """
    match result, scrubbed:
        case {"message": old}, {"message": new, "raw": {"status": _, "text": _} as raw} if (
            old != new
        ):
            return {**scrubbed, "raw": {name: raw[name] for name in raw if name != "text"}}
    return scrubbed


def _with_checkpoint_ids(old: ev.Extension, new: ev.Extension) -> ev.Extension:
    """LangGraph's ids are random, so some hold a short secret by chance. They must stay whole."""
    if not (old.namespace.startswith("langgraph.") and type(old.data) is dict):
        return new
    ids = {key: old.data[key] for key in _CHECKPOINT_IDS if key in old.data}
    return replace(new, data=new.data | ids)


def _is_langgraphs(topology: Topology) -> bool:
    """Whether a saver or a hosted app keeps checkpoints in a thread that follows it."""
    reducers = (spec.reducer for spec in topology.channels.values())
    return topology.runner == "LangGraph" or any("langgraph_reducer" in each for each in reducers)


@dataclass
class Rewritten:
    """What a pass has made of a thread's events so far. A fork's pass goes on from a copy."""

    old: Thread = field(default_factory=Thread)
    new: Thread = field(default_factory=Thread)
    changed: list[int] = field(default_factory=list)
    """The positions of the events that differ."""
    streams: dict[Place, Stream] = field(default_factory=dict)
    fragments: dict[Place, Fragments[Leaf]] = field(default_factory=dict)
    """The strings of each task's progress, under whichever keys."""

    def copy(self) -> "Rewritten":
        streams = {place: stream.copy() for place, stream in self.streams.items()}
        fragments = {place: each.copy() for place, each in self.fragments.items()}
        old, new = copy_thread(self.old), copy_thread(self.new)
        return Rewritten(old, new, self.changed.copy(), streams, fragments)

    def find(self, secret: Secret, place: Place, leaf: Leaf, text: str) -> list[tuple[Leaf, Span]]:
        """Where the secret stands in the next string, and in earlier ones that it completes."""
        stream = self.streams.get(place) or self.streams.setdefault(place, Stream(secret))
        found = stream.feed(leaf, text)
        if place[0] == "progress":
            if (task := place[:4]) not in self.fragments:
                self.fragments[task] = Fragments(secret.in_streams)
            found += self.fragments[task].feed(leaf, text)
        return found


class Rewriter:
    """Takes the events that follow `progress`, in order. `edit` gives each string's new form."""

    def __init__(
        self,
        secret: Secret,
        topologies: Topologies,
        edit: Callable[[Place, Leaf, str], str],
        progress: Rewritten,
    ) -> None:
        self._secret, self._topologies, self._edit = secret, topologies, edit
        self._scrubber = Scrubber(secret, self._edit_next)
        self._old, self._new = progress.old, progress.new
        self._strings = 0

    @property
    def position(self) -> int:
        """The position of the event that is next, or is being rewritten."""
        return self._old.position + 1

    def rewrite(self, event: ev.Event) -> ev.Event:
        self._strings = 0
        is_ours = type(event) is ev.Extension and event.namespace == REDACTION_NAMESPACE
        scrub = partial(self._scrubbed, _place(event))
        new = event if is_ours else map_contents(self._in_context(event), scrub, _SELF_CONTAINED)
        if isinstance(event, ev.EffectCompleted) and isinstance(new, ev.EffectCompleted):
            new = replace(new, result=_without_stale_body(event.result, new.result))
        if isinstance(event, ev.Extension) and isinstance(new, ev.Extension):
            new = _with_checkpoint_ids(event, new)
        if isinstance(new, ev.MemoryWritten) and new != event:
            new = replace(new, model="", vector=None)  # A text can be guessed from its embedding.
        apply(self._new, new, self._topologies)
        apply(self._old, event, self._topologies)
        return new

    def _edit_next(self, place: Place, text: str) -> str:
        self._strings += 1
        return self._edit(place, (self.position, self._strings), text)

    def _scrubbed(self, place: Place, content: Content) -> Wire:
        if content.role in (Role.TEXT, Role.PROSE):
            return self._secret.hide(content.stored)
        if content.role is Role.TYPE_SPEC:  # The node that asked still checks its answer.
            holds_secret = self._secret.spans(to_json(content.stored).decode())
            return "unchecked" if holds_secret else content.stored
        return self._scrubber.value(content.stored, place)

    def _in_context(self, event: ev.Event) -> ev.Event:
        """Scrub what the event says only by reference: its changes, arguments or graph."""
        match event:
            case ev.Routed() | ev.Updated() if event.changes:
                return replace(event, changes=list(self._changes(event)))
            case ev.EffectStarted():
                return self._with_arguments(event)
            case ev.GraphAdopted():
                topology = self._topologies(event.digest)
                if _is_langgraphs(topology) and any(map(self._secret.spans, _LANGGRAPH_WORDS)):
                    raise Irreplaceable("part of a word that checkpoints are stored with")
                if (scrubbed := scrubbed_topology(topology, self._secret)) != topology:
                    return replace(event, digest=self._topologies.offer(scrubbed))
        return event

    def _with_arguments(self, event: ev.EffectStarted) -> ev.EffectStarted:
        place = "arguments", event.key
        if event.op is None:
            return replace(event, arguments=self._scrubber.value(event.arguments, place))
        old = self._old.last_arguments.base(event.key, event.lane)
        new = self._new.last_arguments.base(self._secret.hide(event.key), event.lane)
        op, arguments = self._scrubber.change(event.op, event.arguments, old, new, place)
        return replace(event, op=op, arguments=arguments)

    def _changes(self, event: ev.Routed | ev.Updated) -> Iterator[ev.Change]:
        scope, changes = event.scope, iter(event.changes)
        specs = self._old.frames[scope].topology.channels
        old, new = (thread.frames[scope].channels.copy() for thread in (self._old, self._new))
        pairs = zip(writes_due(self._old, event), writes_due(self._new, event), strict=True)
        for write, new_write in pairs:
            name, reducer = write.channel, specs[write.channel].reducer
            change = new_change = None
            if needs_change(write, reducer):
                change = next(changes)
                # Reading a list joins it, and an append has no need of it.
                before = [
                    None if change.op == "append" else c.cells[name].value for c in (old, new)
                ]
                new_change = self._change(change, write, new_write, before, (scope, name))
                yield new_change
            old.write(write, reducer, change)
            new.write(new_write, reducer, new_change)

    def _change(
        self, change: ev.Change, write: ev.Write, new: ev.Write, before: list[Wire], place: Place
    ) -> ev.Change:
        implied = change.value is UNSET
        operand = write.value if implied else change.value
        op, operand = self._scrubber.change(change.op, operand, before[0], before[1], place)
        return ev.Change(op, UNSET if implied and identical(operand, new.value) else operand)


def _place(event: ev.Event) -> Place:
    if type(event) is ev.ChannelWritten:
        return event.type, event.scope, event.channel
    return event.type, event.scope, getattr(event, "node", None), getattr(event, "send", None)
