"""A Python value as a model is shown it: text, with the images and documents that it held.

content_of({"chart": png, "rows": 3})   # Text that names the chart, and `png` beside it.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import asdict

from eventgraph.agents.schemas import to_text
from eventgraph.agents.unabridged import all_items
from eventgraph.core.errors import InvalidArgument
from eventgraph.models.media import Media, read_parts
from eventgraph.models.messages import Message

_SCALARS = frozenset({str, int, float, bool, type(None)})


class MessageBody(NamedTuple):
    text: str
    media: tuple[Media, ...] = ()


def content_of(value: object) -> MessageBody:
    """A value with no media is what `to_text` makes of it."""
    if isinstance(value, Iterator):
        value = all_items(value)
    if parts := as_parts(value):
        return parts
    media: list[Media] = []
    with suppress(RecursionError):
        named = _naming_media(value, media)
        if media:
            return MessageBody(to_text(named), tuple(media))
    return MessageBody(to_text(value))


def as_parts(value: object) -> MessageBody | None:
    """The value as the content of a message, if it is one with media, or the parts of one."""
    if isinstance(value, Message):
        return MessageBody(value.content, value.media) if value.media else None
    parts = value if isinstance(value, list | tuple) else [value]
    if not any(isinstance(part, Media | Mapping) for part in parts):
        return None
    try:
        text, media = read_parts(parts)
    except InvalidArgument:  # It is ordinary data.
        return None
    return MessageBody(text, tuple(media)) if media else None


def _naming_media(value: Any, found: list[Media]) -> Any:
    """The value with a description in place of each `Media`, which is added to `found`."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Media):
        found.append(value)
        return repr(value)
    before = len(found)
    named: object
    if isinstance(value, list | tuple | set | frozenset):
        named = [_naming_media(item, found) for item in value]
    else:
        named = {key: _naming_media(item, found) for key, item in _members(value).items()}
    return named if len(found) > before else value


def _members(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, Struct):
        return asdict(value)
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return vars(value) if hasattr(type(value), "model_fields") else {}
