"""A row of a pane, and what choosing it asks for."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TypeAlias

from msgspec import UNSET
from textual.content import Content

from eventgraph.debug.browsing.stored import Wire

Key: TypeAlias = tuple[Hashable, ...]


@dataclass(frozen=True)
class Unfold:
    """Show so many items or lines of the value at `key`. With 0 it is folded."""

    key: Key
    count: int


@dataclass(frozen=True)
class Travel:
    position: int


@dataclass(frozen=True)
class Open:
    """Another thread, at a position or else at its head."""

    thread: str
    position: int | None = None


@dataclass(frozen=True)
class Blame:
    channel: str


@dataclass(frozen=True)
class Answer:
    thread: str
    question: str


@dataclass(frozen=True)
class ShowRequest:
    """Of the model call that gave `message`, passing over so many `later` ones just like it."""

    message: Wire
    later: int = 0


Intent: TypeAlias = Unfold | Travel | Open | Blame | Answer | ShowRequest


@dataclass(frozen=True, slots=True)
class Row:
    text: Content
    key: Key | None = None
    """Names the same row at other cursors, so that it stays selected."""
    intent: Intent | None = None
    value: Wire = UNSET
    """What is copied or saved."""
    channel: str | None = None
    current: bool = False
    """It stands for the cursor, and is selected when the cursor arrives."""
