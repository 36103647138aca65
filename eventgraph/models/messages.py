"""The messages of a conversation, in a form that belongs to no vendor."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import force_setattr

from eventgraph.core.errors import InvalidArgument, suggest

Role = Literal["system", "user", "assistant", "tool"]

REASONING_FIELDS = ("reasoning_content", "reasoning")
"""The keys under which a message in OpenAI's form may hold its reasoning."""

_ROLES = get_args(Role)
_QUOTED_CHARS_MAX = 500


def check_role(role: object) -> None:
    """Raise `InvalidArgument` unless `role` is a `Role`."""
    if role not in _ROLES:
        raise InvalidArgument(f"{role!r} is not a role. {suggest(role, _ROLES)}")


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


def _parse_arguments(arguments: object) -> dict[str, Any]:
    if isinstance(arguments, str):
        arguments = msgspec.json.decode(arguments) if arguments.strip() else None
    return {} if arguments is None else msgspec.convert(arguments, dict[str, Any])


class Thought(Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """One block of a model's reasoning, with all it takes to send it back as it came."""

    text: str = ""
    origin: str | None = None
    """The field or block type that carried it. Without one it is never sent back."""
    signature: str = ""
    """The server's seal on the text or, for a redacted block, the encrypted text."""
    position: int = 0
    """Its index among the blocks of its reply."""


class Message(Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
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
        ) -> None: ...

    def __post_init__(self) -> None:
        # Given lists, a message would differ from its own copy read back from the log.
        force_setattr(self, "tool_calls", tuple(self.tool_calls))
        force_setattr(self, "thoughts", tuple(self.thoughts))
        check_role(self.role)
        if not isinstance(self.content, str):
            raise InvalidArgument(f"Content must be text, not {type(self.content).__name__}.")
        if self.tool_calls and self.role != "assistant":
            raise InvalidArgument(f"A {self.role} message cannot have tool_calls.")
        if not all(isinstance(call, ToolCall) for call in self.tool_calls):
            raise InvalidArgument("tool_calls must hold ToolCall objects; to_message reads dicts.")
        if (self.role == "tool") != bool(self.tool_call_id):
            raise InvalidArgument("A tool message needs a tool_call_id, and no other may have one.")

    @property
    def reasoning(self) -> str:
        """The readable text of all `thoughts`."""
        return "".join(thought.text for thought in self.thoughts)
