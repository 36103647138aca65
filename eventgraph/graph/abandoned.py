"""What a graph's `on_abandon` function is shown."""

from typing import Any

from msgspec import Struct


class AbandonedTask(Struct, frozen=True):
    """A task of the step that `abandon` drops, with what it had got done."""

    node: str
    input: dict[str, Any] | None
    """That of its Send, if it is one."""
    writes: list[tuple[str, Any]] | None
    """None unless it had finished."""
    results: dict[str, Any]
    """The last result of each of its effects, by key, as plain data."""
    in_doubt: list[str]
    """The keys of its effects that began and never ended."""
