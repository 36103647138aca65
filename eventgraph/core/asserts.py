"""How a test learns of an `assert` that failed in a tool, whose errors go to the model.

The pytest plugin loads this module in every test session, so it imports nothing of the package.
"""

from collections.abc import Iterator
from contextlib import contextmanager

_watchers: list[list[AssertionError]] = []


@contextmanager
def failed_asserts() -> Iterator[list[AssertionError]]:
    """Gathers those of the block, from any OS thread. An inner block keeps its own to itself."""
    _watchers.append(failed := list[AssertionError]())
    try:
        yield failed
    finally:
        _watchers[:] = [each for each in _watchers if each is not failed]


def note_tool_error(tool: str, error: BaseException) -> None:
    """`error` is about to become a result for the model."""
    for failed in _watchers[-1:]:
        if isinstance(error, BaseExceptionGroup):
            for member in error.exceptions:
                note_tool_error(tool, member)
        elif isinstance(error, AssertionError):
            failed.append(error)
            error.add_note(f"It failed in the tool {tool!r}, and a run gives that to the model.")
