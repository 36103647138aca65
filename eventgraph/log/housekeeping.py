"""The care of the place where a store keeps its data. Running a thread needs none of it.

A store that cannot keep one of these promises raises `StorageError`, and says so.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Protocol, TypeAlias

from msgspec import Struct

from eventgraph.core.errors import StorageError

Mark: TypeAlias = tuple[int, int, bytes]
"""The first and last position that are indexed of a thread, and the hash of the last commit."""


class NotErased(StorageError):
    """A deletion or a redaction is stored, but the log's files still have the old bytes."""


class Block(Struct, frozen=True):
    """The text of some consecutive events of a thread."""

    thread: int
    first: int
    mark: Mark
    """How far the thread is indexed with this block, which ends there."""
    text: str


class TextIndex(Protocol):
    """Says where a text may stand. A cache, whose answers are checked against the log."""

    def marks(self) -> Mapping[int, Mark]: ...

    def update(self, forgotten: Iterable[int], blocks: Iterable[Block]) -> None:
        """Forget those threads, then add the blocks."""

    def find(self, text: str) -> Sequence[tuple[int, int, int]] | None:
        """The thread, first and last position of each block with `text`. None if it cannot say."""

    def close(self) -> None: ...


class Housekeeping(Protocol):
    def owns(self, path: Path) -> bool:
        """Whether this is, or may become, one of the store's own files."""

    def size(self) -> int:
        """In bytes."""

    def check(self) -> Sequence[str]:
        """What is wrong with the storage itself, below the level of commits."""

    def backup(self, path: Path) -> None:
        """Fill this empty file with a log of everything committed, while writers go on.

        Its threads are marked as copies.
        """

    def erase(self) -> bool:
        """Erase what was deleted or rewritten, and the index, or raise.

        False if the files are a server's, and so out of reach.
        """

    def compact(self) -> bool:
        """Like `erase`, and give the free space back. It rewrites the whole log."""

    def open_index(self) -> TextIndex: ...

    def drop_index(self) -> None: ...
