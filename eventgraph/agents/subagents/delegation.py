"""The bounds and the policy of an agent that delegates."""

from dataclasses import dataclass, replace
from typing import Literal

from eventgraph.core.errors import InvalidArgument
from eventgraph.engine.options import check_count


@dataclass(frozen=True, kw_only=True)
class Delegation:
    """A call past a bound gets a tool error, except that extra children wait for their turn."""

    max_live_children: int = 4
    max_task_calls: int = 16
    """In one turn, which a user's message begins."""
    max_depth: int = 1
    """How many levels of children there may be below this agent."""
    max_report_bytes: int = 64 * 1024
    on_refusal: Literal["tool_error", "fail"] = "tool_error"
    """With "fail", a child that gives no report fails the parent, whose `recover` continues it."""

    def __post_init__(self) -> None:
        check_count("max_live_children", self.max_live_children, least=1)
        check_count("max_task_calls", self.max_task_calls, least=0)
        check_count("max_depth", self.max_depth, least=0)
        check_count("max_report_bytes", self.max_report_bytes, least=1)
        if self.on_refusal not in ("tool_error", "fail"):
            raise InvalidArgument(
                f"`on_refusal` is 'tool_error' or 'fail', not {self.on_refusal!r}."
            )


def below(parent: Delegation, own: Delegation | None) -> Delegation:
    """A child's bounds: its own or else its parent's, and never deeper than those allow."""
    bounds = own or parent
    return replace(bounds, max_depth=max(min(bounds.max_depth, parent.max_depth - 1), 0))
