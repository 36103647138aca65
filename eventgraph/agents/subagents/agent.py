"""`TypedAgent`: an agent's description, which needs no provider or log."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias

from eventgraph.agents.schemas import check_kind, listed, schema_of
from eventgraph.agents.subagents.outcomes import Blocked
from eventgraph.core.errors import InvalidArgument
from eventgraph.engine.options import check_count
from eventgraph.log.log import Log
from eventgraph.models.provider import Provider

# Asking an agent's guardrails about a value.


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


# The bounds and the policy of an agent that delegates.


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


# `TypedAgent`: an agent's description, which needs no provider or log.


if TYPE_CHECKING:
    from typing_extensions import TypeVar

    from eventgraph.agents.subagents.bound import BoundAgent

    In = TypeVar("In", default=str)
    Out = TypeVar("Out", default=str)
else:
    from typing import TypeVar

    In, Out = TypeVar("In"), TypeVar("Out")

Subagent: TypeAlias = "TypedAgent[Any, Any] | BoundAgent[Any, Any]"

_ID = re.compile(r"[A-Za-z0-9_-]{1,59}")  # With "task_" before it, it names a tool.


@dataclass(frozen=True, eq=False)
class TypedAgent(Generic[In, Out]):
    """An agent that takes an `input` and reports an `output`: text, or a class with a JSON form.

    `description` tells a parent's model what it is for, and `prompt` is its own system message.
    """

    id: str
    description: str
    _: KW_ONLY
    input: type[In] = str  # type: ignore[assignment]
    output: type[Out] = str  # type: ignore[assignment]
    prompt: str = ""
    tools: Sequence[Callable[..., Any]] = ()
    model: str | Provider = ""
    """A model of the provider that it is given, or a provider of its own."""
    max_steps: int = 100
    """For its whole run, across pauses and crashes. Each model call takes two."""
    token_budget: int | None = None
    input_guardrails: Sequence[Callable[[In], str | None]] = ()
    """Each gives a reason to block the value, or None. So do `output_guardrails`."""
    output_guardrails: Sequence[Callable[[Out], str | None]] = ()
    subagents: Sequence[Subagent] = ()
    delegation: Delegation | None = None
    """By default its parent's, if it has one."""

    def __post_init__(self) -> None:
        if not (isinstance(self.id, str) and _ID.fullmatch(self.id)):
            raise InvalidArgument(
                f"{self.id!r} cannot name an agent. Use up to 59 letters, digits, '_' and '-'."
            )
        for name in ("tools", "input_guardrails", "output_guardrails", "subagents"):
            object.__setattr__(self, name, listed(name, getattr(self, name)))
        check_kind("description", self.description, str, "text")
        check_kind("prompt", self.prompt, str, "text")
        check_kind("model", self.model, str | Provider, "a model's name or a Provider")
        check_kind("delegation", self.delegation, Delegation | None, "a Delegation(...)")
        check_count("max_steps", self.max_steps, least=1)
        if self.token_budget is not None:
            check_count("token_budget", self.token_budget, least=0)
        for guardrail in (*self.input_guardrails, *self.output_guardrails):
            if not callable(guardrail) or iscoroutinefunction(guardrail):
                raise InvalidArgument(f"A guardrail is a plain function, not {guardrail!r:.80}.")
        for kind in (self.input, self.output):
            try:
                schema_of(kind)
            except (NameError, TypeError) as error:
                message = f"The type {kind!r} of agent {self.id!r} has no JSON schema: {error}"
                raise InvalidArgument(message) from error

    def bind(self, provider: Provider, log: Log | str | os.PathLike[str]) -> "BoundAgent[In, Out]":
        """This agent, ready to run on `log`: a path, ":memory:" or a `Log`."""
        from eventgraph.agents.subagents.bound import BoundAgent  # It builds on this module.

        return BoundAgent(self, provider, log)
