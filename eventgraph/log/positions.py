"""Names for threads, and for places in them."""

import os

from eventgraph.core.codec.shapes import is_text
from eventgraph.core.errors import InvalidArgument

LATEST = 2**62
"""A position or step beyond any real one."""


def new_thread_id() -> str:
    return os.urandom(8).hex()


def check_thread_id(thread: str) -> None:
    if not (is_text(thread) and thread) or "\0" in thread:
        raise InvalidArgument(
            f"A thread's id is non-empty text, without NUL or lone surrogates; got {thread!r}."
        )


def child_thread_id(parent: str, agent: str, position: int) -> str:
    return f"{parent}/{agent}.{position}"


def checkpoint_id(thread: str, position: int) -> str:
    return f"{thread}@{position}"


def parse_checkpoint_id(at: object) -> tuple[str, int] | None:
    thread, _, position = at.rpartition("@") if isinstance(at, str) else ("", "", "")
    valid = thread and position.isascii() and position.isdecimal() and len(position) < 19
    return (thread, int(position)) if valid else None
