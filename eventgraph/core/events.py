"""The events of a thread. Their JSON form is the log format, so fields are only ever added.

An event is a frozen struct with a `tag`, which is its `type` in the log:

    class Noted(TaskEvent, frozen=True, kw_only=True, tag="noted"):
        topic: str
        note: Value

That class is all that the log, export, import, verify, redaction, the TUI and a search of its
values need. Each field's annotation gives its `Role`, and `core.contents` walks the fields by role,
nested ones too. A new event also gets a row in docs/log-format.md and, if it changes the state, a
handler in `core.fold`. Format 2 is frozen, so a new event or field begins format 3.
"""

from collections.abc import Iterator
from enum import Enum, auto
from typing import TYPE_CHECKING, Annotated, Literal, TypeAlias, Union

from msgspec import UNSET, Struct
from msgspec.structs import astuple

from eventgraph.core.codec.wire import Wire
from eventgraph.core.showing import bounded
from eventgraph.core.status import Status

TOP = 0
"""The scope of the thread's own graph. A subgraph's is the position of its `SubgraphEntered`."""

TaskKey: TypeAlias = tuple[str, int | None]
"""A task within its step: the node, and which Send of the step it is, if one."""

Address: TypeAlias = tuple[str, int | None, int]
"""A task's key, and its scope."""


def task_name(node: str, send: int | None) -> str:
    """Such as "plan", or "read[3]" for a Send."""
    return node if send is None else f"{node}[{send}]"


EffectKind: TypeAlias = Literal["plain", "model", "tool", "agent", "http"]
"""What an effect is: a node's own, or a model call, tool call, agent's run or HTTP request."""


class Role(Enum):
    """What a field holds. Numbers, flags, enums and literals have no role."""

    VALUE = auto()
    """A user's value, in its stored form."""
    OPERAND = auto()
    """The operand of the change that the field `op` beside it names."""
    ARGUMENTS = auto()
    """An effect's arguments: a value or, if `op` is set, an operand. Its lists may borrow items."""
    TYPE_SPEC = auto()
    """A declared type, as `codec.untyped.type_spec` describes it."""
    TEXT = auto()
    """A name or a message from the user's code. Every plain `str` field has this role."""
    PROSE = auto()
    """Such a text that may be large. The fold only carries it along."""
    WORD = auto()
    """An id or a word that the log itself chose, which redaction leaves alone."""


Value: TypeAlias = Annotated[Wire, Role.VALUE]
Operand: TypeAlias = Annotated[Wire, Role.OPERAND]
Arguments: TypeAlias = Annotated[Wire, Role.ARGUMENTS]
TypeSpec: TypeAlias = Annotated[Wire, Role.TYPE_SPEC]
Prose: TypeAlias = Annotated[str, Role.PROSE]
Word: TypeAlias = Annotated[str, Role.WORD]


# The parts of events


class Usage(Struct, frozen=True, omit_defaults=True):
    """The tokens of some model calls. A count that a server did not report is None, never 0.

    `cached_tokens` were read from the server's prompt cache, and `cache_write_tokens` written to
    it. Both are part of `input_tokens`, as `reasoning_tokens` are of `output_tokens`.
    """

    input_tokens: int | None = 0
    output_tokens: int | None = 0
    cached_tokens: int | None = 0
    reasoning_tokens: int | None = 0
    cache_write_tokens: int | None = 0

    @property
    def total_tokens(self) -> int | None:
        """Input plus output."""
        return _sum(self.input_tokens, self.output_tokens)

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(_sum, astuple(self), astuple(other)))


def _sum(a: int | None, b: int | None) -> int | None:
    return None if a is None or b is None else a + b


class Spending(Struct, frozen=True, omit_defaults=True):
    """The tokens of some calls to one model on one server. Either is "" if it is not known."""

    usage: Usage
    model: str = ""
    server: str = ""
    calls: int = 1
    longest: int = 0
    """The input tokens of the longest call, since a long prompt may have a higher price."""


@bounded
class _Data(Struct, frozen=True, omit_defaults=True, gc=False):
    """Holds JSON data only, so it is in no cycle, and the garbage collector can skip it."""


class Change(_Data, frozen=True):
    """A custom reducer's outcome, as a change to the previous value."""

    op: Word
    value: Operand = UNSET
    """Unset where it is the value that was written."""


class Write(_Data, frozen=True):
    channel: str
    value: Value
    replace: bool = False


class PauseWrite(_Data, frozen=True):
    """A write that a task makes as it asks."""

    write: Write
    outer: Write | None = None
    """From a subgraph, what it comes to in the thread's own graph, if it gets that far."""
    outcome: Write | None = None
    """The value that a custom reducer of the thread's own graph makes of it."""


class Dispatch(_Data, frozen=True):
    """A Send."""

    node: str
    input: list[Write] = []


class Stall(_Data, frozen=True):
    """A barrier that holds some of its signals."""

    node: str
    wait_for: list[str]
    received: list[str]
    missing: list[str]


class Ending(_Data, frozen=True):
    """How a run ends, now that nothing is ready."""

    status: Status
    node: str | None = None
    code: str | None = None
    stalls: list[Stall] = []
    goto: list[str] = []
    """The nodes outside a subgraph that its tasks lead to, in place of its host's edges."""


class Rerouting(_Data, frozen=True):
    """What runs next, in place of what the last step or input chose. The fields are `Routed`'s."""

    routes: dict[str, list[str]] = {}
    next: list[str] = []
    signals: dict[str, list[str]] = {}
    reached_end: bool = False
    ending: Ending | None = None


class Fault(_Data, frozen=True):
    """An exception, as text."""

    type: str
    message: Prose
    traceback: Prose = ""
    classes: list[str] = []
    """The full names of its class and that one's bases. Only an effect's has these and the rest."""
    args: list[Value] = []
    attributes: dict[str, Value] = {}
    members: list[Value] = []
    """The faults of an exception group's members."""

    def __str__(self) -> str:
        return f"{self.type}: {self.message}"


class Stub(_Data, frozen=True):
    """A result that a caller gave for an effect, in the caller's spelling."""

    key: str
    result: Value
    task: int | None = None
    """If set, it is for one call only: `occurrence`, in the task that started at this position."""
    occurrence: int = 0


class EffectPolicy(_Data, frozen=True):
    """How a fork treats its effects. The lists hold the caller's choices, by key."""

    experiment: bool = False
    live: list[str] = []
    held: list[str] = []
    recorded: list[str] = []
    stubs: list[Stub] = []
    later_steps: int = 0
    """How many steps the source had begun past the fork point, for when it cannot be read."""


class Inward(_Data, frozen=True):
    """A channel of a paused subgraph, which takes the new value of the thread's `source`."""

    scope: int
    channel: str
    source: str
    reduces: bool = False
    """It takes the caller's write through its own built-in reducer instead."""


class FileChange(_Data, frozen=True):
    """A file of the workspace, whole."""

    path: Value
    content: Value = None
    """Text if it is UTF-8 with no NUL, and else bytes. None if the file is gone."""
    mode: int = 0
    link: bool = False
    """It is a symbolic link, and `content` is its target."""


class Event(_Data, frozen=True, tag_field="type"):
    """The base of all events. A subclass without a `tag` only groups others, and is not stored."""

    @property
    def type(self) -> str:
        """The event's name in the log."""
        return str(self.__struct_config__.tag)

    @property
    def scope(self) -> int:
        """The graph that the event belongs to. Events that occur in subgraphs store it."""
        return TOP


# Events of the thread as a whole


class Submitted(Event, frozen=True, tag="submitted"):
    """The input that follows is left for a worker to run."""

    code: str = ""
    """As on `Claimed`."""
    priority: int = 0
    """Workers take the higher first."""
    key: str | None = None
    details: Value = None
    """`key` and `details` mean what they do on `Enqueued`."""


class Resumed(Event, frozen=True, tag="resumed"):
    """A paused or broken turn is left for a worker to go on with, as a run of its own."""

    details: Value = None
    """As on `Enqueued`."""


class Claimed(Event, frozen=True, tag="claimed"):
    """A running call took the thread. It is running for as long as `owner` is alive."""

    owner: Word
    call: Literal["run", "resume", "recover"]
    worker: bool = False
    """A worker made the call, and no person."""
    context: bool = False
    """The call had a `context`, which is never stored."""
    code: str = ""
    """A fingerprint of a graph that has no name of its own, if it differs from the last one."""
    experiment: bool = False
    """An experiment runs the thread as its subagent, so the thread is an experiment too."""


class Released(Event, frozen=True, tag="released"):
    """The running call ended."""

    status: Status
    node: str | None = None
    error: Fault | None = None


class GraphAdopted(Event, frozen=True, tag="graph"):
    """From here on the thread follows the topology stored under `digest`."""

    digest: Word
    renames: dict[str, str] = {}


class Forked(Event, frozen=True, tag="forked"):
    """A fork's first own event. The positions before it are those of `parent`."""

    parent: str
    seed: Word
    effects: EffectPolicy | None = None
    """Left out where it has only defaults."""


class Reseeded(Event, frozen=True, tag="reseeded"):
    """A copy goes on by itself, so its new work gets other idempotency keys than the original's."""

    salt: Word
    """Random. The children of a copy take over their parent's."""


class MetadataSet(Event, frozen=True, tag="metadata"):
    """Sets these keys of the thread's metadata, and removes those whose value is None."""

    values: dict[str, Value]
    token: Word = ""


class Updated(Event, frozen=True, tag="updated"):
    """Applies the caller's writes that precede it."""

    changes: list[Change] = []
    rerouting: Rerouting | None = None
    """Set by a what-if whose values lead a condition elsewhere."""
    inward: list[Inward] = []
    takes_over: bool = False
    """Its writes begin with those that paused tasks made to the same channels as they asked."""


class Abandoned(Event, frozen=True, tag="abandoned"):
    """The uncommitted step was dropped."""


# Events that reach a thread from outside. By its `token`, a poster finds one among the others.


class Mailed(Event, frozen=True, tag="mail"):
    """A message, which is known by this event's position."""

    value: Value
    topic: str = ""
    key: str | None = None
    """A later message with the same key is not stored."""
    token: Word = ""


class Enqueued(Event, frozen=True, tag="enqueued"):
    """An input for a busy thread. It is a run, which is known by this event's position."""

    writes: list[Write] = []
    steers: bool = False
    """It is for the turn under way, if that takes another step."""
    priority: int = 0
    key: str | None = None
    """A later input with the same key is not stored."""
    token: Word = ""
    details: Value = None
    """What the caller says of the run. No node sees it."""


class Dequeued(Event, frozen=True, tag="dequeued"):
    """The input that follows, or the update if it steers, is that of the queued `run`."""

    run: int
    steers: bool = False


class CancelRequested(Event, frozen=True, tag="cancel"):
    """A queued run is dropped, and the one under way must stop. 0 means whichever that is."""

    run: int = 0
    token: Word = ""


# Events of steps


class Routed(Event, frozen=True, kw_only=True):
    """Applies the writes that precede it, and says what runs next."""

    scope: int = TOP
    changes: list[Change] = []
    """One for each of those writes that went through a custom reducer, in order."""
    routes: dict[str, list[str]] = {}
    """Where each condition led."""
    next: list[str] = []
    signals: dict[str, list[str]] = {}
    reached_end: bool = False
    ending: Ending | None = None


class TurnStarted(Routed, frozen=True, tag="input"):
    """A run began, with the caller's writes as its input."""


class StepCommitted(Routed, frozen=True, tag="step"):
    step: int
    trace: list[str]


class BreakpointHit(Event, frozen=True, tag="breakpoint"):
    when: Literal["before", "after"]
    node: str
    scope: int = TOP


class ChannelWritten(Event, frozen=True, tag="write"):
    """A write, which takes effect with its step, input or update. A caller's has no `node`."""

    channel: str
    value: Value
    replace: bool = False
    node: str | None = None
    send: int | None = None
    scope: int = TOP


class ChannelShared(Event, frozen=True, tag="shared"):
    """A write to a subgraph's input, of the value that a channel of its host's graph holds."""

    channel: str
    scope: int
    source: str
    source_scope: int = TOP
    replace: bool = False


# Events of tasks


class TaskEvent(Event, frozen=True):
    node: str
    send: int | None = None
    scope: int = TOP

    @property
    def address(self) -> Address:
        return self.node, self.send, self.scope


class TaskStarted(TaskEvent, frozen=True, tag="started"):
    pass


class TaskCompleted(TaskEvent, frozen=True, kw_only=True, tag="completed"):
    """Saves the task's result, with the writes that precede it."""

    us: int = 0
    """How many microseconds the attempt took."""
    goto: list[str] | None = None
    sends: list[Dispatch] = []
    ending: Ending | None = None
    """A subgraph's stall or failure exit, which ends this graph too."""
    instead: Literal["skip", "fallback"] | None = None
    """Set if the task has just failed, and its step goes on with no result, or with a fallback."""
    by_person: bool = False
    """The caller of `recover` chose that, and not the node."""


class TaskRetried(TaskEvent, frozen=True, kw_only=True, tag="retry"):
    attempt: int
    error: Fault
    pause: float
    us: int = 0
    uncaught: list[str] = []
    """The slots of the effects whose failures ended the attempt. They run again."""


class TaskFailed(TaskEvent, frozen=True, kw_only=True, tag="failed"):
    """Also discards a saved result, where a reducer refused one of its writes."""

    error: Fault
    us: int = 0
    uncaught: list[str] = []
    """The slots of the effects whose failures ended the attempt. They run again."""


class Progressed(TaskEvent, frozen=True, kw_only=True, tag="progress"):
    values: list[Value]


class SubgraphEntered(TaskEvent, frozen=True, tag="subgraph"):
    """Opens the scope named by this event's position."""


class Asked(TaskEvent, frozen=True, kw_only=True, tag="asked"):
    """A question, whose id derives from this event's position."""

    slot: str
    """Its turn among the task's questions ("?0", "?1"), or a held or doubtful effect ("0:key")."""
    question: Value
    expects: TypeSpec = None
    """The answer's type."""
    refusal: str | None = None
    """Why the last answer to this question was not taken."""
    child: str | None = None
    """The slot of the child whose question this is, if the task only passes it on."""
    deadline_us: int | None = None
    """When it times out, in microseconds since 1970."""
    timeout_us: int | None = None
    """How long it is to be open for."""
    writes: list[PauseWrite] = []
    """They are shown from here on, and are written again among the task's own when it ends."""


class Postponed(TaskEvent, frozen=True, kw_only=True, tag="postponed"):
    """A question has a later deadline, because nobody could be shown it until now."""

    slot: str
    deadline_us: int


class Slept(TaskEvent, frozen=True, kw_only=True, tag="slept"):
    """A sleep began. The fold keeps it as a question that only time can answer."""

    slot: str
    """Its turn among the task's sleeps ("~0", "~1")."""
    deadline_us: int | None = None
    child: str | None = None
    topic: str | None = None
    """Set if mail on this topic ends it. Only such a sleep may have no deadline."""


class Received(TaskEvent, frozen=True, kw_only=True, tag="received"):
    """The task got mail, at once or at the end of the sleep in `slot`."""

    slot: str
    topic: str = ""
    message: int | None = None
    """None if there was none in time."""


class Woke(TaskEvent, frozen=True, kw_only=True, tag="woke"):
    """The deadline of a sleep or of a question has passed."""

    slot: str


class Reworded(TaskEvent, frozen=True, kw_only=True, tag="reworded"):
    """An answer that came with an update went to this form of its question."""

    slot: str
    question: Value


class Answered(TaskEvent, frozen=True, kw_only=True, tag="answered"):
    slot: str
    answer: Value
    unbound: bool = False
    """It came with an update, so it holds even if that changes the question."""
    bare: bool = False
    """Its giver named no question, so a second copy of the request could reach the next one."""


class Drew(TaskEvent, frozen=True, kw_only=True, tag="drew"):
    """The task read the clock, or took a UUID or a random number."""

    slot: str
    """Its turn among the task's values of that kind ("now:0", "uuid:1", "random:0")."""
    text: str


class Spent(TaskEvent, frozen=True, kw_only=True, tag="spent"):
    """The function of the effect `key` reported tokens, which count however it ends."""

    key: str
    usage: Usage


class EffectEvent(TaskEvent, frozen=True, kw_only=True):
    key: str
    occurrence: int = 0


class EffectStarted(EffectEvent, frozen=True, kw_only=True, tag="effect_started"):
    arguments: Arguments
    """`{"args": [...], "kwargs": {...}}`, shortened as `channels.LastArguments` describes."""
    op: Word | None = None
    """If set, `arguments` is a change to those of the last such event with this key."""
    repeatable: bool = False
    supplied: bool = False
    """Its function is not called: the result is a recorded one, a stub or an answer."""
    kind: EffectKind | None = None
    """None in format 1. So read the `kind` of the folded `Effect`, or of an `EffectRecord`."""
    after: str | None = None
    """Set in a concurrent branch of a node: the slot of that branch's previous effect.

    Its first effect has "", or "@" and a short digest of what the call was made on.
    """
    lane: int = 0
    """Which of the conversations under its key it continues, and so what `op` is a change to."""


class EffectCompleted(EffectEvent, frozen=True, kw_only=True, tag="effect_completed"):
    result: Value
    usage: Usage | None = None
    settled: bool = False
    """The result is a person's answer about a held or doubtful effect, in their spelling."""
    returns: TypeSpec = None
    """The result's declared type. The types of the project's own model calls are left out."""
    changed: dict[str, Value] = {}
    """What a step changed in its arguments, by parameter, as `workflows.changes` describes."""


class Upgraded(TaskEvent, frozen=True, kw_only=True, tag="upgraded"):
    """The result or the answer in `slot` lacked a field whose default varies, and now has it."""

    slot: str
    value: Value
    returns: TypeSpec = None
    """As on `EffectCompleted`."""
    answer: bool = False
    """It is an answer, which from here on is stored as a value of its type, and not as given."""


class EffectFailed(EffectEvent, frozen=True, kw_only=True, tag="effect_failed"):
    error: Fault
    void: bool = False
    """The attempt had been stopped or refused, so no branch rests on this. It runs again."""


class EffectsDiscarded(TaskEvent, frozen=True, kw_only=True, tag="effects_discarded"):
    keys: list[str]
    failures: bool = False
    """Whether their failures are discarded too, and not only their results."""


class ChildEvent(TaskEvent, frozen=True, kw_only=True):
    slot: str
    """The slot of the effect which runs the child."""


class ChildStarted(ChildEvent, frozen=True, kw_only=True, tag="child_started"):
    """The task delegates to a thread of its own, which is known by this event's position."""

    agent: str
    call_id: str | None = None
    thread: str | None = None
    """Set if the task only runs a thread of this name, and does not own it."""
    reached: int = 0
    """How far that thread had got already."""


class ChildAdvanced(ChildEvent, frozen=True, kw_only=True, tag="child_advanced"):
    reached: int
    usage: Usage | None = None
    """What the child has used since the last such event."""
    progressed: bool = False
    """Whether a task has ended since, in the child or below it."""
    spending: list[Spending] = []
    """`usage`, call by call."""


class ChildSkip(_Data, frozen=True):
    """A task that a child went on without."""

    path: list[str]
    send: int | None
    input: list[Write]
    error: Fault
    instead: Literal["skip", "fallback"]
    writes: list[Write]


class ChildStopped(ChildEvent, frozen=True, kw_only=True, tag="child_stopped"):
    status: Status
    open: list[str] = []
    """The slots of the questions that it still waits on. Its others are dropped."""
    skipped: list[ChildSkip] = []
    """Set once it has finished."""


class Extension(Event, frozen=True, tag="extension"):
    """A record of a layer above the engine. The fold passes over it, unless it is a `NOTE`."""

    namespace: str
    data: Value
    node: str | None = None
    send: int | None = None
    scope: int = TOP


class MemoryWritten(Event, frozen=True, tag="memory"):
    """A write to memory, in its ledger. One that has been purged has only its `token`."""

    namespace: list[str] = []
    key: str = ""
    value: Value = None
    deleted: bool = False
    thread: str | None = None
    token: Word = ""
    """Tells a task's write from all others, so that it is stored once."""
    created_us: int = 0
    """When the item was first written, unless that is now."""
    model: str = ""
    vector: Value = None
    """The item's embedding by `model`, as bytes."""


# Events of a workspace


class WorkspaceBound(Event, frozen=True, tag="workspace"):
    """From here on the thread works in `folder`."""

    folder: Value
    seal: Word
    """What the folder and the log must still give, for a call to go there unasked."""
    own: bool = False
    """The engine made the folder, and may make another."""


class FilesChanged(Event, frozen=True, tag="files"):
    """The fold passes over it. `log.files` folds these."""

    changes: list[FileChange]
    by: Literal["person", "task", "crash", "rewind"]
    """After a "crash" nobody can tell a person's changes from those of the work in flight."""
    node: str | None = None
    send: int | None = None
    scope: int = TOP
    key: str | None = None
    """The effect that made them, unless the node's own code did."""
    occurrence: int = 0
    child: str | None = None
    child_key: str | None = None
    """The thread below that effect which made them, and its own effect."""
    calls: list[Word] = []
    """The idempotency keys of the effect that made them, and then of those around it."""
    beside: list[Word] = []
    """Those of the other effects in flight, which may have had a part."""
    local: bool = False
    """The effect touches only the folder, so a fork runs it, and does not take these from it."""


class Rewound(Event, frozen=True, tag="rewound"):
    """The update and the file changes that follow bring back what there was at position `to`."""

    to: int


class FilesRestored(Event, frozen=True, tag="restored"):
    """The files of the last rewind are on disk."""


def _stored_types(base: type[Event]) -> Iterator[type[Event]]:
    for cls in base.__subclasses__():
        if cls.__struct_config__.tag != cls.__name__:  # msgspec's default, where none is given.
            yield cls
        yield from _stored_types(cls)


if TYPE_CHECKING:
    AnyEvent: TypeAlias = Event
else:
    AnyEvent = Union[*_stored_types(Event)]
    """The union of the event types above, for decoders."""
