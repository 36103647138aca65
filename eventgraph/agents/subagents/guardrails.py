"""Asking an agent's guardrails about a value."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

from eventgraph.agents.subagents.outcomes import Blocked
from eventgraph.core.errors import InvalidArgument


def objection(
    guardrails: Iterable[Callable[[Any], object]], value: Any, stage: Literal["input", "output"]
) -> Blocked | None:
    """That of the first guardrail which has one."""
    for guardrail in guardrails:
        verdict = guardrail(value)
        if isinstance(verdict, str):
            return Blocked(verdict, stage)
        if verdict is not None:  # Whether True means "safe" or "tripped" is anybody's guess.
            raise InvalidArgument(f"A guardrail gives a reason to block, or None; got {verdict!r}.")
    return None
