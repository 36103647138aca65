"""Raising a recorded error again, so that the node's `except` clauses treat it as they did."""

from collections.abc import Iterator
from contextlib import suppress

from eventgraph.core.events import Fault


class _Recorded:
    """Has the original's class and message. Its other attributes were never logged."""

    args: tuple[str, ...]

    def __str__(self) -> str:
        return self.args[0]


def rebuild(fault: Fault) -> Exception:
    """Nothing is imported and no `__init__` runs: the name picks among the classes in memory."""
    named = [kind for kind in dict.fromkeys(_kinds(Exception)) if kind.__name__ == fault.type]
    exact = [kind for kind in named if f"\n{_as_printed(kind)}" in fault.traceback]
    candidates = exact or named
    # Namesakes, such as those of a reloaded module, may each be the one that is caught.
    for bases in (candidates, candidates[-1:]):
        with suppress(TypeError):  # A final class, or namesakes that cannot be combined.
            return _instance(fault, bases or [Exception])
    return _instance(fault, [Exception])


def _instance(fault: Fault, bases: list[type[Exception]]) -> Exception:
    kind: type[Exception] = type(fault.type, (_Recorded, *bases), {})
    error = kind.__new__(kind)
    error.args = (fault.message,)
    error.add_note(f"Raised again from the log, which has:\n{fault.traceback}".rstrip())
    return error


def _kinds(base: type[Exception]) -> Iterator[type[Exception]]:
    if not issubclass(base, _Recorded):
        yield base
        for kind in base.__subclasses__():
            yield from _kinds(kind)


def _as_printed(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
