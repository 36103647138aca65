"""`TypedAgent`: an agent's description, which needs no provider or log."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any, Generic, TypeAlias

from eventgraph.agents.checks import check_kind, listed
from eventgraph.agents.subagents.delegation import Delegation
from eventgraph.agents.subagents.schemas import schema_of
from eventgraph.core.errors import InvalidArgument
from eventgraph.engine.options import check_count
from eventgraph.log.log import Log
from eventgraph.models.provider import Provider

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
