"""Making a conversation fit a server, wherever it began.

One message that a server refuses would fail every later turn. So each request is sent as
`fitted` gives it, in the server's `ApiDialect`. The log keeps the original.

What is sent in place of each part:

- Reasoning, or a signature on a call: as it came, and only to the server that made it.
- A message with no text, calls or media: nothing, or `(empty)` if it is the user's last.
- A call's id or name with odd characters, a long or repeated id, or a speaker's name with a space:
  a plain one, to OpenAI itself and in the Responses and Messages APIs.
- `$ref` in a tool's schema: its definition, except to OpenAI and Anthropic themselves. Where a type
  contains itself, only its name.
- `oneOf`, `anyOf` or `allOf` at the top of a tool's schema: one object with all their properties,
  and the rule in its description.
- `oneOf`, `const` or `true` within a tool's schema: `anyOf`, `enum` or `{}`, except to OpenAI and
  Anthropic themselves.
- A tool's schema without `type`, or an array without `items`: with them.
- Several system messages, for Qwen, Gemma, Mistral, Llama 2 or gpt-oss: one, at the start.
- A last assistant message that ends in white space: without it, in the Messages API.
- An image or PDF that is labelled as another type: the type that its data shows.
- A lone surrogate: `?`.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from hashlib import sha256
from zlib import crc32

from msgspec.structs import replace

from eventgraph.core.errors import InvalidArgument
from eventgraph.models.media import Media, as_text, with_true_type
from eventgraph.models.messages import Message
from eventgraph.models.vendors import ApiDialect, CallIds

_NAME_CHARS_MAX = 64
_ID_CHARS_MAX = 40

_NOTHING_SAID = "(empty)"


def fitted(messages: Sequence[Message], dialect: ApiDialect) -> list[Message]:
    """The conversation with the ids, the names and the order of roles that `dialect` demands."""
    fit: Iterable[Message] = _with_system_placed(list(_without_blanks(messages)), dialect)
    if dialect.call_ids != "given":
        fit = _with_ids(fit, dialect.call_ids)
    if dialect.plain_names:
        fit = map(_with_plain_names, fit)
    return _alternating(fit) if dialect.alternates else list(fit)


def flagged_text(result: Message) -> str:
    """A tool's result, for an API that has no flag for a failure."""
    if result.is_error and not result.content.lower().startswith("error"):
        return f"Error: {result.content or 'The tool failed.'}"
    return result.content


def _without_blanks(messages: Sequence[Message]) -> Iterator[Message]:
    for number, message in enumerate(messages, 1):
        if message.content.strip() or message.tool_calls or message.media or message.role == "tool":
            yield message
        elif number == len(messages) and message.role == "user":  # The model must still answer.
            yield replace(message, content=_NOTHING_SAID)
        elif any(thought.origin == "server_tool" for thought in message.thoughts):
            yield message


def _with_system_placed(messages: list[Message], dialect: ApiDialect) -> list[Message]:
    system = [message for message in messages if message.role == "system"]
    if dialect.system == "anywhere" or not system:
        return messages
    rest = [message for message in messages if message.role != "system"]
    first = replace(system[0], content="\n\n".join(message.content for message in system))
    if dialect.system == "first":
        return [first, *rest]
    if rest and rest[0].role == "user":
        return [_joined([first, rest[0]]), *rest[1:]]
    return [replace(first, role="user"), *rest]


def _alternating(messages: Iterable[Message]) -> list[Message]:
    """Join what one side says in a row, and fill in for a side that missed its turn."""
    turns: list[list[Message]] = []
    for message in messages:
        last = turns[-1][-1] if turns else Message("system")
        if (last.role, message.role) == ("tool", "user"):
            turns.append([Message("assistant", _NOTHING_SAID)])
        elif (last.role, message.role) == ("system", "assistant"):
            turns.append([Message("user", _NOTHING_SAID)])
        if last.role == message.role in ("user", "assistant") and not last.tool_calls:
            turns[-1].append(message)
        else:
            turns.append([message])
    return [_joined(turn) for turn in turns]


def _joined(messages: Sequence[Message]) -> Message:
    content = "\n\n".join(message.content for message in messages if message.content)
    media = tuple(each for message in messages for each in message.media)
    return replace(messages[-1], content=content, media=media)


# Reasoning.


def with_own_reasoning(message: Message, server: str, dialect: ApiDialect) -> Message:
    """`message` without the reasoning, and the signatures on calls, that `server` may not get."""
    if not (message.thoughts or message.tool_calls):
        return message
    makers = {"unless foreign": (server, ""), "own": (server,), "none": ()}[dialect.reasoning]
    if (message.thoughts[0].server if message.thoughts else "") in makers:
        return message
    calls = tuple(replace(call, extra=None) for call in message.tool_calls)
    return replace(message, thoughts=(), tool_calls=calls)


# Images and documents.


def with_showable_media(
    messages: Sequence[Message], can_show: Callable[[Media], bool], dialect: ApiDialect
) -> list[Message]:
    """The conversation with words in place of the media that the server cannot take.

    Raises `InvalidArgument` if the user has just sent such a one, and so can send another.
    """
    shown = list(messages)
    last = next((m for m in reversed(messages) if m.role != "system"), None)
    for index, message in enumerate(messages):
        if not message.media:
            continue
        is_new = message.role == "user" and message is last
        kept, texts = [], [message.content]
        for media in map(with_true_type, message.media):
            if (text := text_of(media)) is not None:
                texts.append(f"[{media.name or media.type}]\n{text}")
            elif can_show(media) and (dialect.takes_old_media or is_new):
                kept.append(media)
            elif is_new:
                raise InvalidArgument(
                    f"This API cannot be sent {media!r}. Convert it to UTF-8 text, or to the data "
                    "of a PDF, PNG, JPEG, GIF or WebP file."
                )
            else:
                texts.append(f"[Left out, since this model cannot be shown it: {media!r}]")
        shown[index] = replace(message, content="\n\n".join(filter(None, texts)), media=tuple(kept))
    return shown


def text_of(media: Media) -> str | None:
    """A document that is text goes as text, which every server takes."""
    is_text = media.type.startswith("text/") or media.type.endswith(("json", "xml", "yaml"))
    return as_text(media.data) if is_text and media.data else None


def is_common_image(media: Media) -> bool:
    """Whether it is an image that every API takes. One at a URL may have an unknown type."""
    return media.type in ("image/png", "image/jpeg", "image/gif", "image/webp") or (
        media.type == "image/*" and bool(media.url)
    )


# Ids and names.


def _with_ids(messages: Iterable[Message], form: CallIds) -> Iterator[Message]:
    """Each id depends only on what precedes it, so a server's cache of the prefix stays valid."""
    latest: dict[str | None, str] = {}
    used: set[str] = set()
    for message in messages:
        if message.tool_calls:
            for call in message.tool_calls:
                id = _id_in_form(call.id, form)
                while id in used:
                    id = _id_in_form(f"{id}_{len(used)}", form)
                latest[call.id] = id
                used.add(id)
            calls = tuple(replace(call, id=latest[call.id]) for call in message.tool_calls)
            yield replace(message, tool_calls=calls)
        elif message.tool_call_id in latest:
            yield replace(message, tool_call_id=latest[message.tool_call_id])
        else:
            yield message


def _id_in_form(id: str, form: CallIds) -> str:
    if form != "nine":
        return acceptable_name(id, _ID_CHARS_MAX if form == "short" else _NAME_CHARS_MAX)
    is_fit = re.fullmatch("[A-Za-z0-9]{9}", id)
    return id if is_fit else sha256(ascii(id).encode()).hexdigest()[:9]


def _with_plain_names(message: Message) -> Message:
    if not (message.name or message.tool_calls):
        return message
    calls = tuple(replace(call, name=acceptable_name(call.name)) for call in message.tool_calls)
    speaker = message.name and re.sub(r"[\s<|\\/>]", "_", message.name)
    return replace(message, name=speaker, tool_calls=calls)


def acceptable_name(name: str, chars_max: int = _NAME_CHARS_MAX) -> str:
    """`name` in letters, digits, `_` and `-`. One that is too long ends in a checksum of it."""
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", name) or "_"
    return plain if len(plain) <= chars_max else distinct_name(name, chars_max)


def distinct_name(name: str, chars_max: int = _NAME_CHARS_MAX) -> str:
    """An acceptable name that tells `name` from those that read alike once made acceptable."""
    checksum = f"_{crc32(ascii(name).encode()):08x}"
    return acceptable_name(name[: chars_max - len(checksum)], chars_max) + checksum
