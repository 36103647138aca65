"""The stepper, which does the host's part of the contract before each call of a built-in node.

It appends the conversation's new messages to a feed of its own, and activates an epoch that covers
them. Any node can write to a graph's state, so a message is taken only if the thread's log shows
it to be a run's input, a model's reply or a tool's result.

Each thread, subagent, visit to a subgraph and plan phase gets a feed and epochs of its own. A
thread's feed is named `stepper/THREAD`. Custom nodes still get the owner's active epoch. A plan
phase's briefing, and a subagent's request to correct its answer, are untrusted records.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from inspect import iscoroutinefunction

from msgspec.structs import replace

from eventgraph.agents.conversation import sendable
from eventgraph.agents.loop import TOOL_NODE
from eventgraph.core import events as ev
from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import Wire
from eventgraph.core.errors import InvalidArgument
from eventgraph.core.showing import bounded
from eventgraph.engine.effects import EffectCall
from eventgraph.log.access import read_thread
from eventgraph.log.ledgers import OF_THREAD, Ledgers
from eventgraph.log.log import Log
from eventgraph.log.reader import ThreadReader
from eventgraph.models.messages import Message, as_message
from eventgraph.models.provider import Speaker
from eventgraph.strict.epochs import (
    Lane,
)
from eventgraph.strict.errors import EpochError, Redacted
from eventgraph.strict.feeds import Feed, StoredRecord
from eventgraph.strict.records import (
    Artifact,
    ContextEpoch,
    checked_artifacts,
    digest_of,
    extension_problem,
    to_wire,
)

_INSTRUCTIONS = "agent instructions"


@bounded
@dataclass(frozen=True)
class Stepper:
    """Records a run's input, the model's replies and their tools' results, and activates them.

    `artifacts` go into every epoch. Any other message in the graph's state blocks the call,
    unless `accept` returns true for it. A system message always does.
    """

    artifacts: Sequence[Artifact] = ()
    accept: Callable[[Message], bool] = lambda _message: False

    def __post_init__(self) -> None:
        object.__setattr__(self, "artifacts", checked_artifacts(self.artifacts))
        if not callable(self.accept) or iscoroutinefunction(self.accept):
            raise InvalidArgument(f"`accept` is a sync function of a Message, not {self.accept!r}.")


class StepperCall:
    """The stepper's work before one call.

    It goes by what is stored, so after a crash at any point it does only what is left.
    """

    def __init__(
        self, stepper: Stepper, ledgers: Ledgers, owner: str, call: EffectCall, speaker: Speaker
    ) -> None:
        self._stepper, self._speaker, self._ctx = stepper, speaker, call.context
        name = _feed_name(call, speaker)
        self._feed, self.lane = Feed(ledgers, owner, name), Lane(ledgers, owner, name)

    def prepare(self, log: Log, presented: Sequence[Message]) -> None:
        """Bring the conversation's own feed up to `presented`, and make that active in `lane`."""
        instructions = self._speaker.instructions
        own = [Artifact(_INSTRUCTIONS, instructions)] if instructions else []
        conversation = presented[len(own) :]
        active, start, recorded = self._recorded_so_far(conversation)
        self._vet(_Provenance(log, self._ctx.thread), conversation, recorded)
        for position, message in enumerate(conversation[recorded:], start + recorded):
            self._feed.append(message, at=position)
        self._activate(active, start, (*self._stepper.artifacts, *own))

    def _recorded_so_far(
        self, conversation: Sequence[Message]
    ) -> tuple[ContextEpoch | None, int, int]:
        """The active epoch, where the conversation starts in the feed, and how much of it is there.

        One that has been rewritten or redacted starts anew, at the feed's end.
        """
        end = len(self._feed)
        with suppress(Redacted):
            active = self.lane.history().active()
            start = active.start if active else 0
            records = self.lane.chain(self._feed.name).read(start, end)
            if len(records) <= len(conversation) and all(
                map(StoredRecord.holds, records, conversation)
            ):
                return active, start, len(records)
        return None, end, 0

    def _vet(self, known: "_Provenance", conversation: Sequence[Message], recorded: int) -> None:
        composed = _composed(self._speaker, conversation)
        for index, message in enumerate(conversation[recorded:], recorded):
            if message.role == "system":
                raise self._refusal(index, message, "Make it one of the stepper's artifacts.")
            if index == composed or message in known or _is_placeholder(message, conversation):
                continue
            if not self._stepper.accept(message):
                raise self._refusal(index, message, "Let it in with Stepper(accept=...).")

    def _refusal(self, index: int, message: Message, remedy: str) -> EpochError:
        return EpochError(
            f"The stepper will not record message {index} ({message.role}: "
            f"{message.content!r:.60}). It takes a run's input, the model's replies and their "
            f"tools' results, and no system text. Nothing was sent. {remedy} Or remove it.",
            owner=self._feed.owner,
            feed=self._feed.name,
        )

    def _activate(
        self, active: ContextEpoch | None, start: int, artifacts: tuple[Artifact, ...]
    ) -> None:
        if active and (active.end, active.artifacts) == (len(self._feed), artifacts):
            return
        epoch = self._feed.epoch(extends=active, start=start, artifacts=artifacts)
        if active and extension_problem(epoch, active):
            epoch = self._feed.epoch(start=start, artifacts=artifacts)
        self.lane.activate(epoch)


def _feed_name(call: EffectCall, speaker: Speaker) -> str:
    """Its prefix keeps the feed apart from the host's, and has it deleted with its thread."""
    node, send, scope = call.task
    name = f"{OF_THREAD}{call.context.thread}"
    if speaker.phase in ("planner", "responder"):  # Each of their calls stands alone.
        return f"{name}/{node}@{scope}.{call.context.step}{'' if send is None else f'.{send}'}"
    return f"{name}/{speaker.phase or 'agent'}@{scope}" if scope else name


def _composed(speaker: Speaker, conversation: Sequence[Message]) -> int | None:
    """The index of the message that built-in code wrote: a briefing, or a request to correct."""
    if speaker.phase in ("executor", "responder"):
        return 0
    return len(conversation) - 1 if speaker.is_correction else None


def _is_placeholder(message: Message, conversation: Sequence[Message]) -> bool:
    """Whether it is what a loop presents for a call that has no result."""
    return message.role == "tool" and message in sendable(m for m in conversation if m.tool_calls)


# Which messages a thread's own log accounts for.


_RECENT_EVENTS = 100
"""A new message is nearly always among the last so many events, so those are read first."""


class _Provenance:
    """Holds the messages that were a run's input, a model's reply or a tool's result."""

    def __init__(self, log: Log, thread: str) -> None:
        self._unread = _newest_first(read_thread(log, thread))
        self._known: set[str] = set()

    def __contains__(self, message: Message) -> bool:
        key = _key(message)
        while key not in self._known and (known := next(self._unread, None)):
            # A planner presents its objective without the speaker's name.
            self._known |= {_key(known), _key(replace(known, name=None))}
        return key in self._known


def _key(message: Message) -> str:
    return digest_of(to_wire(replace(message, partial=False)))  # Agents mark cut-off replies so.


def _newest_first(reader: ThreadReader) -> Iterator[Message]:
    recent = reader.length() - _RECENT_EVENTS
    for after in (recent, 0) if recent > 0 else (0,):
        for wire in reversed(list(_accounted(_with_kinds(reader, after)))):
            with suppress(InvalidArgument):  # Input that is no message.
                yield as_message(plain(wire))


def _with_kinds(
    reader: ThreadReader, after: int
) -> Iterator[tuple[ev.Event, ev.EffectKind | None]]:
    """The events past `after`. The start and the result of an effect come with its kind."""
    # Only format 1 leaves a kind out, so only its threads pay for the fold that infers one.
    inferred = cache(lambda: {effect.position: effect.kind for effect in reader.effects(after)})
    kinds: dict[object, ev.EffectKind] = {}
    for entry in reader.entries(after):
        if isinstance(event := entry.event, ev.EffectEvent):
            effect = event.address, event.key, event.occurrence
            if isinstance(event, ev.EffectStarted):
                kinds[effect] = event.kind or inferred()[entry.position]
            yield event, kinds.get(effect)
        else:
            yield event, None


def _accounted(events: Iterable[tuple[ev.Event, ev.EffectKind | None]]) -> Iterator[Wire]:
    """The stored messages that are a run's input, a model's reply or a tool's result.

    A caller's writes are an input, an update or what `abandon` kept: the next event tells which.
    """
    written: list[Wire] = []
    tool_tasks: set[ev.Address] = set()
    follows_abandon = False
    for event, kind in events:
        match event:
            case ev.EffectCompleted(result={"message": reply}) if kind == "model":
                yield reply
            case ev.EffectStarted() if kind == "tool":
                tool_tasks.add(event.address)
            case ev.ChannelWritten() if (event.node, event.send, event.scope) in tool_tasks:
                yield from _results(_items(event.value))
            case ev.ChannelWritten() if event.node == TOOL_NODE:
                # A call that was invalid or rejected has an error result, and no effect.
                yield from (each for each in _results(_items(event.value)) if each.get("is_error"))
            case ev.ChannelWritten(node=None, scope=ev.TOP, value=value):
                written += _items(value)
                continue
            case ev.TurnStarted(scope=ev.TOP):
                yield from written
            case ev.Updated() if follows_abandon:
                yield from _results(written)
        written, follows_abandon = [], isinstance(event, ev.Abandoned)


def _items(value: Wire) -> list[Wire]:
    return value if isinstance(value, list) else [value]


def _results(items: Iterable[Wire]) -> Iterator[Wire]:
    return (item for item in items if isinstance(item, dict) and item.get("role") == "tool")
