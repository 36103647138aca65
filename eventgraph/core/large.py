"""Large values: cutting them out of what is stored, and putting them back.

Events and states hold whole values. Only on the way to the store is each large text, bytes, list or
dict cut out, innermost first, to be kept once under the digest of its content. What is left is a
document. It has a stand-in in the value's place, and the reference in a field of its own, where no
data of a user's can be taken for one:

    {"type": "write", "channel": "chat", "value": [{"content": "<4.0 MB of text>"}],
     "large": [{"at": ["value", 0, "content"], "kind": "text", "digest": "9f…", "size": 4000000}]}

The content of a large list or dict is such a document too, with the one field `value`.

Whoever needs no values leaves the stand-ins where they are, and so has an outline. The fold takes
an outline as it takes whole events.
"""

from binascii import a2b_base64
from collections.abc import Callable, Iterable
from functools import reduce
from hashlib import sha256
from operator import getitem
from typing import Any, Literal, TypeAlias

import msgspec
from msgspec import UNSET, Struct

from eventgraph.core.codec.wire import (
    BORROWED,
    BY_TAG,
    MODEL,
    STAND_IN,
    TAG,
    Wire,
    tagged,
    to_json,
)

ValueKind: TypeAlias = Literal["text", "bytes", "json"]
Steps: TypeAlias = tuple[str | int, ...]
"""The keys and indexes that lead to a part of some JSON data."""

LARGE_BYTES = 4096
"""The size from which a value is large. A smaller one is cheaper to repeat than to refer to."""

REPLY_BYTES_MAX = 3 * LARGE_BYTES
"""An outline that reads values up to this size shows which model gave each reply."""

REFERENCES = "large"
"""The field of a document that lists its references."""

_REFERENCE_BYTES = 128
_STAND_IN_JSON = to_json({TAG: STAND_IN})[:-1]
_NOUNS = {"text": "text", "bytes": "bytes", "json": "data"}
_TWO_LEVEL_TAGS = "dict", MODEL, BORROWED
"""Their data has parts, such as a dict's pairs, that are no values either."""


class Reference(Struct, frozen=True):
    at: Steps
    """Where in the document the value belongs."""
    kind: ValueKind
    digest: str
    size: int
    """The length of its content, without the large values inside it."""


class LargeValue(Struct, frozen=True):
    """Content on its way to a store."""

    digest: bytes
    content: bytes
    change: tuple[bytes, bytes] | None = None
    """The digest of a similar value, and the delta from it. The store may keep that instead."""

    @classmethod
    def of(cls, content: bytes) -> "LargeValue":
        return cls(sha256(content).digest(), content)


class Cutter:
    """Makes one document: `cut` each of its values, then call `document` with what holds them.

    Equal contents share one copy in memory, also with the values that are `known` already.
    """

    def __init__(self, known: Iterable[LargeValue] = ()) -> None:
        self._known = {value.digest: value for value in known}
        self.values: list[tuple[Steps, LargeValue]] = []
        """What has been cut out, each with its place in the value that was given to `cut`."""
        self._stand_ins: dict[int, tuple[str, ValueKind, LargeValue]] = {}
        """By the identity of each stand-in, since a user's text may be equal to one."""

    def cut(self, wire: Wire, path: Steps = (), syntax: int = 0) -> Wire:
        """The value with stand-ins. Its top `syntax` levels belong to a tag, and stay in place."""
        kind = type(wire)
        if kind is str:
            return self._take("text", wire.encode(), path) if len(wire) >= LARGE_BYTES else wire
        if kind is not list and kind is not dict:
            return wire
        tag = wire.get(TAG) if kind is dict else None
        if tag == "bytes" and len(wire["v"]) * 3 >= LARGE_BYTES * 4:
            return self._take("bytes", a2b_base64(wire["v"]), path)
        if tag == "bytes" or len(to_json(wire)) < LARGE_BYTES:
            return wire
        rest, known = wire.copy(), len(self.values)
        if tag not in ("int", "decimal"):  # A stand-in is no spelling of a number.
            below = syntax - 1 if tag is None else 2 if tag in _TWO_LEVEL_TAGS else 1
            for key, item in enumerate(wire) if kind is list else wire.items():
                rest[key] = self.cut(item, (*path, key), below)
        inner = len(self.values) - known
        if syntax > 0 or (inner and len(to_json(rest)) + inner * _REFERENCE_BYTES < LARGE_BYTES):
            return rest
        content = self.document({"value": rest}) if inner else to_json({"value": rest})
        return self._take("json", content, path)

    def document(self, holder: Any, enc_hook: Callable[[Any], Any] | None = None) -> bytes:
        """The JSON of a struct or dict, with a reference for each stand-in in it."""
        if not self._stand_ins:
            return msgspec.json.encode(holder, enc_hook=enc_hook)
        data = msgspec.to_builtins(holder, str_keys=True, enc_hook=enc_hook)
        references: list[Reference] = []
        self._refer(data, (), references)
        return to_json(data | {REFERENCES: references} if references else data)

    def _take(self, kind: ValueKind, content: bytes, path: Steps) -> str:
        value, text = LargeValue.of(content), _stand_in_text(kind, len(content))
        value = self._known.setdefault(value.digest, value)
        self.values.append((path, value))
        self._stand_ins[id(text)] = text, kind, value
        return text

    def _refer(self, data: Any, path: Steps, references: list[Reference]) -> None:
        for key, item in enumerate(data) if type(data) is list else data.items():
            if type(item) is list or type(item) is dict:
                self._refer(item, (*path, key), references)
            elif id(item) in self._stand_ins:
                text, kind, value = self._stand_ins[id(item)]
                data[key] = text if kind == "text" else tagged(STAND_IN, text)
                digest, size = value.digest.hex(), len(value.content)
                references.append(Reference((*path, key), kind, digest, size))


def _stand_in_text(kind: ValueKind, size: int) -> str:
    return f"<{size_text(size)} of {_NOUNS[kind]}>"


def size_text(size: int) -> str:
    """Such as "40 kB" or "4.0 MB". Stand-ins are stored in these words, so they may not change."""
    return f"{size / 1e6:.1f} MB" if size >= 10**6 else f"{size / 1e3:.0f} kB"


def restore(document: dict[str, Any], load: Callable[[Reference], bytes | None]) -> None:
    """Put each value of a decoded document back. Where `load` gives no content, it is left out."""
    for reference in msgspec.convert(document.pop(REFERENCES, ()), list[Reference]):
        if (value := _value(reference, load)) is not UNSET:
            holder: Any = reduce(getitem, reference.at[:-1], document)  # type: ignore[arg-type]
            holder[reference.at[-1]] = value


def _value(reference: Reference, load: Callable[[Reference], bytes | None]) -> Wire:
    if (content := load(reference)) is None:
        return UNSET
    if reference.kind == "text":
        return content.decode()
    if reference.kind == "bytes":
        return tagged("bytes", BY_TAG["bytes"].write(content))
    restore(document := msgspec.json.decode(content, type=dict), load)
    return document["value"]


def has_stand_in(outline: Wire) -> bool:
    """Whether more than text is left out of this value, which then cannot be decoded."""
    return _STAND_IN_JSON in to_json(outline)


def readable(outline: Wire) -> Wire:
    """A value of an outline as one that can be decoded, with text for each stand-in."""
    return _with_texts(outline) if has_stand_in(outline) else outline


def _with_texts(outline: Wire) -> Wire:
    if type(outline) is list:
        return list(map(_with_texts, outline))
    if type(outline) is not dict:
        return outline
    if outline.get(TAG) == STAND_IN:
        return outline["v"]
    return dict(zip(outline, map(_with_texts, outline.values()), strict=True))
