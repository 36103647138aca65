"""What a model is asked."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import asdict, force_setattr, replace

from eventgraph.core.errors import InvalidArgument
from eventgraph.models.message_dicts import MessageLike, to_message
from eventgraph.models.messages import Message


class ToolSpec(Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """A tool as a model sees it."""

    name: str
    description: str
    parameters: dict[str, Any]
    """The JSON schema of the object that holds the arguments."""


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
        if isinstance(messages, str | Mapping | Message):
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
