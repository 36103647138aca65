"""What is said to a model and by it, in a form that belongs to no vendor.

A `Request` holds `Message`s, tools and settings, and a `Reply` holds one message. All are frozen
structs that the log stores as they are, so their field names are part of its format. The
`__init__`s under `TYPE_CHECKING` tell type checkers of the looser arguments that are accepted.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from hashlib import sha256
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeAlias, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, force_setattr, replace

from eventgraph.core.codec.declared import Accepting
from eventgraph.core.errors import InvalidArgument, suggest
from eventgraph.core.events import Usage
from eventgraph.core.porting import MESSAGE_HINTS, hinting
from eventgraph.core.showing import Displayed, bounded
from eventgraph.graph.builder import append
from eventgraph.models.langchain import ROLE_NAMES, from_langchain
from eventgraph.models.media import Media, read_parts

Role = Literal["system", "user", "assistant", "tool"]

REASONING_FIELDS = ("reasoning_content", "reasoning")
"""The keys under which a message in OpenAI's form may hold its reasoning."""

_ROLES = get_args(Role)
_QUOTED_CHARS_MAX = 500


def _role(name: object) -> object:
    """The `Role` of that name, which may be another library's. Raises `InvalidArgument`."""
    role = ROLE_NAMES.get(name, name) if isinstance(name, str) else name
    if role not in _ROLES:
        raise InvalidArgument(f"{role!r} is not a role. {suggest(role, _ROLES)}")
    return role


@bounded
class ToolCall(Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """A model's request to run a tool."""

    name: str
    arguments: dict[str, Any] = {}
    id: str = ""
    error: str | None = None
    """Why the call must not be run, worded for the model: give it back as an error result."""
    extra: dict[str, Any] | None = None
    """What the server attached to the call and expects back, such as a thought signature."""

    @classmethod
    def parse(
        cls, name: str, arguments: object, *, id: str = "", extra: dict[str, Any] | None = None
    ) -> Self:
        """Build a call from arguments as a model gave them: JSON text, an object, or nothing.

        Anything but an object gives a call with no arguments and an `error`.
        """
        try:
            return cls(name, _parse_arguments(arguments), id, extra=extra)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as problem:
            quoted = str(arguments)[:_QUOTED_CHARS_MAX]
            error = f"The arguments are not a valid JSON object ({problem}): {quoted}"
            return cls(name, {}, id, error, extra)

    if not TYPE_CHECKING:
        __getattr__ = hinting(MESSAGE_HINTS)

        def __getitem__(self, key: object) -> object:
            raise TypeError("A ToolCall is not a dict. Use its `name`, `arguments` and `id`.")


def _parse_arguments(arguments: object) -> dict[str, Any]:
    if isinstance(arguments, str):
        arguments = msgspec.json.decode(arguments) if arguments.strip() else None
    return {} if arguments is None else msgspec.convert(arguments, dict[str, Any])


@bounded
class Thought(Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """One block of a model's reasoning, with all it takes to send it back as it came."""

    text: str = ""
    origin: str | None = None
    """The field or block type that carried it. Without one it is never sent back."""
    signature: str = ""
    """The server's seal on the text or, for a redacted block, the encrypted text."""
    position: int = 0
    """Its index among the blocks of its reply."""
    server: str = ""
    """The address of the API that made it. No other is sent it."""
    data: dict[str, Any] | None = None
    """Whatever else that server wants back with it, in its own terms."""


@bounded
class Message(Struct, Displayed, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """One message of a conversation. Raises `InvalidArgument` if its fields do not fit its role."""

    role: Role
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    """The call that a tool message answers."""
    name: str | None = None
    """The speaker or, in a tool message, the tool."""
    is_error: bool = False
    """Whether a tool message reports a failure."""
    partial: bool = False
    """Whether it was cut off: by the token limit or a filter, or by a failed or cancelled call."""
    thoughts: tuple[Thought, ...] = ()
    media: tuple[Media, ...] = ()
    """The images and documents of a user's or a tool's message."""
    id: str | None = None
    """The name that a client gave it. No model is sent it."""

    if TYPE_CHECKING:

        def __init__(
            self,
            role: Role,
            content: str = "",
            tool_calls: Iterable[ToolCall] = (),
            tool_call_id: str | None = None,
            name: str | None = None,
            is_error: bool = False,
            partial: bool = False,
            thoughts: Iterable[Thought] = (),
            media: Iterable[Media] = (),
            id: str | None = None,
        ) -> None: ...

    @staticmethod
    def is_mid_exchange(conversation: Sequence["Message"]) -> bool:
        """Whether the last calls still lack results. An input that steers waits for those."""
        answered = set()
        for message in reversed(conversation):
            if message.tool_calls:
                return any(call.id not in answered for call in message.tool_calls)
            if message.role == "user":
                break
            answered.add(message.tool_call_id)
        return False

    def __post_init__(self) -> None:
        # Given lists, a message would differ from its own copy read back from the log.
        force_setattr(self, "tool_calls", tuple(self.tool_calls))
        force_setattr(self, "thoughts", tuple(self.thoughts))
        force_setattr(self, "media", tuple(self.media))
        if self.role not in _ROLES:
            force_setattr(self, "role", _role(self.role))
        if not isinstance(self.content, str):
            raise InvalidArgument(f"Content must be text, not {type(self.content).__name__}.")
        if self.tool_calls and self.role != "assistant":
            raise InvalidArgument(f"A {self.role} message cannot have tool_calls.")
        if self.media and self.role not in ("user", "tool"):
            raise InvalidArgument(f"Only a user or a tool can show media, not the {self.role}.")
        if self.media and not all(isinstance(each, Media) for each in self.media):
            raise InvalidArgument("media must hold Media objects; to_message reads content parts.")
        if self.tool_calls and not all(isinstance(call, ToolCall) for call in self.tool_calls):
            raise InvalidArgument("tool_calls must hold ToolCall objects; to_message reads dicts.")
        if (self.role == "tool") != bool(self.tool_call_id):
            raise InvalidArgument("A tool message needs a tool_call_id, and no other may have one.")

    @property
    def reasoning(self) -> str:
        """The readable text of all `thoughts`."""
        return "".join(thought.text for thought in self.thoughts)

    if not TYPE_CHECKING:
        __getattr__ = hinting(MESSAGE_HINTS)


# Messages as users write them: dicts, pairs and plain text.


MessageLike = Message | Mapping[str, Any]


_KEYS = frozenset(Message.__struct_fields__).union(REASONING_FIELDS)


def to_message(value: MessageLike) -> Message:
    """Return `value` as a message, leaving it unchanged.

    A dict may have the form in which messages are stored, OpenAI's or LangChain's. Raises
    `InvalidArgument` rather than drop anything that it says, such as a sound.
    """
    if isinstance(value, Message):
        return value
    value = from_langchain(value)
    if not isinstance(value, Mapping) or "role" not in value:
        raise InvalidArgument(
            f"A message is a Message or a dict with 'role' and 'content', not {value!r:.80}."
        )
    try:
        return msgspec.convert(_fields(value), Message)
    except msgspec.ValidationError as error:
        raise InvalidArgument(f"Invalid message: {error}") from None


def _fields(value: Mapping[str, Any]) -> dict[str, Any]:
    # Dumps of vendors' objects are padded with empty keys, which say nothing.
    fields = {key: item for key, item in value.items() if item not in (None, [])}
    for key in fields:
        if key not in _KEYS:
            raise InvalidArgument(f"A message has no {key!r}. {suggest(key, _KEYS)}")
    fields["role"] = _role(fields.get("role"))
    if isinstance(parts := fields.get("content"), list | tuple):
        fields["content"], media = read_parts(parts)
        fields["media"] = [*media, *fields.get("media", ())]
    if isinstance(calls := fields.get("tool_calls"), list | tuple):
        fields["tool_calls"] = [_tool_call(call) for call in calls]
    for key in REASONING_FIELDS:
        if text := fields.pop(key, None):
            fields.setdefault("thoughts", [msgspec.convert({"text": text, "origin": key}, Thought)])
    return fields


def _tool_call(call: Any) -> ToolCall:
    match call:
        case {"function": {"name": str(name)} as function}:
            id, extra = str(call.get("id") or ""), call.get("extra_content")
            return ToolCall.parse(name, function.get("arguments"), id=id, extra=extra)
        case {"name": str(name), "args": arguments}:  # LangChain's.
            return ToolCall.parse(name, arguments, id=str(call.get("id") or ""))
        case {**fields} if unknown := [k for k in fields if k not in ToolCall.__struct_fields__]:
            hint = suggest(unknown[0], ToolCall.__struct_fields__)
            raise InvalidArgument(f"A tool call has no {unknown[0]!r}. {hint}")
    return msgspec.convert(call, ToolCall)


Said: TypeAlias = MessageLike | str | tuple[str, str | list[Any]]
"""A message, its dict, a (role, content) pair, or just the text that a user says."""


def as_message(value: Said) -> Message:
    """Like `to_message`, but it also takes the two short forms."""
    match value:
        case str():
            return Message("user", value)
        case (str(role), str() | list() as content):
            return to_message({"role": role, "content": content})
        case Reply():
            raise InvalidArgument("A Reply is not a message. Give its `message`.")
    return to_message(value)


Messages: TypeAlias = Annotated[list[Annotated[Message, Accepting(as_message)]], append]
"""Declare `messages: Messages`. Nodes read `Message`s, and may write one or a list in any form."""


# What a model is asked.


@bounded
class ToolSpec(Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """A tool as a model sees it."""

    name: str
    description: str
    parameters: dict[str, Any]
    """The JSON schema of the object that holds the arguments."""


@bounded
class Settings(Struct, frozen=True, kw_only=True, omit_defaults=True, repr_omit_defaults=True):
    """How a model should answer. None leaves a choice to the provider, then to the server."""

    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    stop: tuple[str, ...] | None = None
    tool_choice: str | None = None
    """`"auto"`, `"none"`, `"required"`, or the name of the tool that must be called."""
    extra: dict[str, Any] | None = None
    """Further fields of the request body, in the server's own terms. None removes a field."""

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            temperature: float | None = None,
            top_p: float | None = None,
            max_tokens: int | None = None,
            stop: str | list[str] | tuple[str, ...] | None = None,
            tool_choice: str | None = None,
            extra: dict[str, Any] | None = None,
        ) -> None: ...

    def __post_init__(self) -> None:
        stop: object = self.stop
        if isinstance(stop, str | list):
            force_setattr(self, "stop", (stop,) if isinstance(stop, str) else tuple(stop))


def with_defaults(settings: Settings, defaults: Settings) -> Settings:
    """Return `settings`, with those of `defaults` wherever they leave a choice."""
    chosen = {name: value for name, value in asdict(settings).items() if value is not None}
    if settings.extra is not None and defaults.extra is not None:
        chosen["extra"] = {**defaults.extra, **settings.extra}
    return replace(defaults, **chosen)


@bounded
class Request(Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """One call to a model. Lists become tuples, and dicts among `messages` become messages."""

    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...] = ()
    settings: Settings = Settings()
    model: str = ""
    """Empty means the provider's."""
    schema: dict[str, Any] | None = None
    """A JSON schema for the reply, sent only by a provider built with `structured_output`."""

    if TYPE_CHECKING:

        def __init__(
            self,
            messages: Iterable[MessageLike],
            tools: Iterable[ToolSpec] = (),
            settings: Settings = ...,
            model: str = "",
            schema: dict[str, Any] | None = None,
        ) -> None: ...

    def __post_init__(self) -> None:
        messages: object = self.messages
        if type(messages) is not tuple and isinstance(messages, str | Mapping | Message):
            raise InvalidArgument("Give a list of messages: [{'role': 'user', 'content': ...}].")
        given = tuple(self.messages)
        ready = {Message}.issuperset(map(type, given))  # Saves a call for each of a long chat's.
        force_setattr(self, "messages", given if ready else tuple(map(to_message, given)))
        force_setattr(self, "tools", tuple(self.tools))
        for spec in self.tools:
            if not isinstance(spec, ToolSpec):
                raise InvalidArgument(
                    f"A request's tools are ToolSpecs, not {spec!r:.80}. "
                    "For a function, give tool(function).spec."
                )


# What a model answers.


StopReason = Literal["end", "tool_calls", "length", "refusal", "other"]

UNREPORTED = Usage(None, None, None, None)

_CUT_OFF: dict[StopReason, str] = {
    "length": "The call was cut off by the token limit, so it was not run.",
    "refusal": "The call was cut off by a content filter, so it was not run.",
}


@bounded
class Delta(Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """The next piece of a streamed reply. The pieces add up to its content and its reasoning."""

    text: str = ""
    reasoning: str = ""


OnDelta = Callable[[Delta], object]


@bounded
class Reply(Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """A model's whole answer to one request."""

    message: Message
    stop_reason: StopReason = "end"
    model: str = ""
    """The model that answered, which a server may name more exactly than the request did."""
    usage: Usage = UNREPORTED
    server: str = ""
    """The `server` of the provider that a durable call asked."""
    raw: dict[str, Any] | None = None
    """What another library's client received, if it made the call, to be given to it again."""


def is_cut_off(reply: Reply) -> bool:
    """Whether something stopped the model before it had finished its answer."""
    return reply.message.partial or reply.stop_reason in _CUT_OFF


def settle(reply: Reply, conversation: Sequence[Message]) -> Reply:
    """Return `reply` in a form that is safe to act on. Settling twice changes nothing.

    A message that was cut off is marked `partial`, and its last call gets an `error`, as do all
    the calls of a refusal. Every call gets an id that is unique in the reply. A new id depends on
    `conversation` alone: it is the same on every replay, and differs from turn to turn.
    """
    if is_cut_off(reply):
        reply = replace(reply, message=replace(reply.message, partial=True))
    calls = list(_with_unique_ids(reply.message.tool_calls, conversation))
    if not calls:
        return reply
    if reply.message.partial:
        error = _CUT_OFF.get(reply.stop_reason) or calls[-1].error
        error = error or "The call was cut off, so it was not run."
        # Even if the arguments parse: some servers close the JSON themselves, or send `{}`.
        first = 0 if reply.stop_reason == "refusal" else -1
        calls[first:] = [replace(call, error=error) for call in calls[first:]]
    return replace(
        reply,
        message=replace(reply.message, tool_calls=tuple(calls)),
        stop_reason="tool_calls" if reply.stop_reason == "end" else reply.stop_reason,
    )


def _with_unique_ids(
    calls: Sequence[ToolCall], conversation: Sequence[Message]
) -> Iterator[ToolCall]:
    unusable = {""}
    for index, call in enumerate(calls):
        yield replace(call, id=_new_id(index, conversation)) if call.id in unusable else call
        unusable.add(call.id)


def _new_id(index: int, conversation: Sequence[Message]) -> str:
    # A digest, where a counter would repeat itself once old messages have been summarised away.
    seed = ascii([index, *((m.role, m.content, m.tool_call_id) for m in conversation)])
    return f"call_{sha256(seed.encode()).hexdigest()[:16]}"
