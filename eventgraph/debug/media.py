"""The images and documents in stored values, which are described and saved but never printed.

A log is read without its types, so a `Media` is known by its fields. Its `data` may be bytes, or
still in its stored form.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

from eventgraph.core.codec.untyped import plain
from eventgraph.core.errors import InvalidArgument

_FIELDS = frozenset({"type", "data", "name", "url", "detail"})
_KILO = 1000


class StoredMedia(NamedTuple):
    type: str
    name: str
    url: str
    held: bytes | str
    """Its data, or the base64 of that, which is decoded only to be saved."""

    @classmethod
    def of(cls, value: Any) -> Self | None:
        """The value as media, if it is that."""
        if not (isinstance(value, dict) and "type" in value and value.keys() <= _FIELDS):
            return None
        kind, name, url = (str(value.get(field) or "") for field in ("type", "name", "url"))
        if "/" not in kind:
            return None
        match value.get("data"):
            case bytes(held) | {"$": "bytes", "v": str(held)} if held:
                return cls(kind, name, "", held)
        return cls(kind, name, url, b"") if url else None

    @property
    def size(self) -> int | None:
        """In bytes. None if only its address is known."""
        if isinstance(self.held, str):
            return len(self.held) * 3 // 4 - self.held[-2:].count("=")
        return len(self.held) or None

    def data(self) -> bytes:
        if self.url:
            raise InvalidArgument(f"The log has only its address, and fetches none: {self.url}")
        data: bytes = (
            plain({"$": "bytes", "v": self.held}) if isinstance(self.held, str) else self.held
        )
        return data

    def facts(self) -> dict[str, Any]:
        return {"type": self.type, "size": self.size, "name": self.name, "url": self.url}

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.type, self.url or _sized(self.size or 0), self.name]))


def media_in(value: Any) -> list[StoredMedia]:
    """Each image and document in plain data, once, in the order of its first appearance."""
    return list(dict.fromkeys(_walk(value)))


def without_bytes(data: Any) -> Any:
    """JSON data, with the facts about each image or document in place of it."""
    if isinstance(data, list):
        return [without_bytes(item) for item in data]
    if not isinstance(data, dict):
        return data
    if (media := StoredMedia.of(data)) and media.held:
        return media.facts()
    return {key: without_bytes(item) for key, item in data.items()}


def _walk(value: Any) -> Iterator[StoredMedia]:
    if media := StoredMedia.of(value):
        yield media
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _walk(item)


def _sized(size: int) -> str:
    if size < _KILO:
        return f"{size} B"
    return f"{size / _KILO:.1f} kB" if size < _KILO**2 else f"{size / _KILO**2:.1f} MB"
