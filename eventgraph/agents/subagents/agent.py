"""Typed agents: their description, their binding to a provider and a log, and their graph.

    critic = TypedAgent("critic", "Reviews a draft.", output=Review)
    with critic.bind(provider, "agents.db") as bound:
        outcome = bound.run("Here is the draft: ...")

An agent's graph is the tool loop, followed by a check of its answer. An answer that does not fit
the output type gets one correction:

    model <-> tools, tool
      |
    report <-> correct
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any, Generic, Self, TypeAlias, Unpack

from eventgraph.agents.answers import complaint, read_answer, with_schema
from eventgraph.agents.loop import ToolLoop
from eventgraph.agents.middleware import State
from eventgraph.agents.model_node import Model
from eventgraph.agents.schemas import DoesNotFit, schema_of
from eventgraph.agents.subagents.calls import (
    AgentCall,
    BuiltAgent,
    DelegatedRun,
    NamedRun,
    NewRun,
    Recovery,
    Resumption,
    RunFromTask,
    run_guardrails,
)
from eventgraph.agents.subagents.outcomes import (
    Blocked,
    NotStarted,
    Outcome,
    OutputInvalid,
    Refused,
    Reported,
)
from eventgraph.agents.subagents.team import Delegation, Team, child_bounds
from eventgraph.agents.tool_node import Writes
from eventgraph.core.errors import InvalidArgument
from eventgraph.core.limits import check_count, check_kind, listed
from eventgraph.core.showing import bounded
from eventgraph.core.topology import START
from eventgraph.engine.children import ChildRun, prepare_child
from eventgraph.engine.context import Context, aeffect_of_kind, effect_of_kind
from eventgraph.engine.options import RunOptions
from eventgraph.graph.builder import Channel, Command, DeclaredNode, Graph
from eventgraph.log.log import Log
from eventgraph.log.views import Child, new_thread_id
from eventgraph.models.naming import as_provider, names_provider
from eventgraph.models.provider import Provider

if TYPE_CHECKING:  # Before Python 3.13, `typing.TypeVar` takes no default.
    from typing_extensions import TypeVar

    In = TypeVar("In", default=str)
    Out = TypeVar("Out", default=str)
else:
    from typing import TypeVar

    In, Out = TypeVar("In"), TypeVar("Out")

Subagent: TypeAlias = "TypedAgent[Any, Any] | BoundAgent[Any, Any]"

_ID = re.compile(r"[A-Za-z0-9_-]{1,59}")  # With "task_" before it, it names a tool.


@bounded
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
    """A model of the provider that it is given, or its own: a provider, or "VENDOR:NAME"."""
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

    def bind(
        self, provider: Provider | str, log: Log | str | os.PathLike[str]
    ) -> "BoundAgent[In, Out]":
        """This agent, ready to run on `log`: a path, ":memory:" or a `Log`."""
        return BoundAgent(self, provider, log)


class BoundAgent(Generic[In, Out]):
    """An agent with its provider and its log.

    It is safe to share between OS threads and event loops. Every call takes the engine's options.
    """

    def __init__(
        self,
        agent: TypedAgent[In, Out],
        provider: Provider | str,
        log: Log | str | os.PathLike[str],
    ) -> None:
        provider = as_provider(provider)
        self._built = _build(agent, provider, agent.delegation or Delegation())
        self.agent, self.provider, self.graph = agent, provider, self._built.graph
        self.log = log if isinstance(log, Log) else Log(log)
        self._owns_log = self.log is not log

    def run(
        self, input: In, *, thread: str | None = None, **options: Unpack[RunOptions]
    ) -> Outcome[Out]:
        """Run on a new thread or, with `thread`, start it, continue it or give its stored outcome.

        A failure that left work to recover is an outcome. Any other raises, and deletes a thread
        that the caller did not name, unless an effect that is not repeatable had begun in it.

        In a node, pass `context=ctx`. The agent's questions then pause the node's thread, its
        usage counts there, and without `thread` it is a delegated child of that thread.
        """
        if not isinstance(ctx := options.get("context"), Context):
            return self._call(input, thread, options).perform()

        def perform(_logged_input: object) -> list[Outcome[Out]]:
            return [self._call_from_task(input, thread, options, ChildRun(ctx)).perform()]

        key, effect_options = self._effect(ctx)
        return effect_of_kind(ctx, "agent", key, perform, input, **effect_options)[0]

    async def arun(
        self, input: In, *, thread: str | None = None, **options: Unpack[RunOptions]
    ) -> Outcome[Out]:
        """`run`, awaited."""
        if not isinstance(ctx := options.get("context"), Context):
            return await self._call(input, thread, options).aperform()

        async def perform(_logged_input: object) -> list[Outcome[Out]]:
            return [await self._call_from_task(input, thread, options, ChildRun(ctx)).aperform()]

        key, effect_options = self._effect(ctx)
        return (await aeffect_of_kind(ctx, "agent", key, perform, input, **effect_options))[0]

    def resume(
        self, child: Child, answers: Mapping[str, Any], **options: Unpack[RunOptions]
    ) -> Outcome[Out]:
        """Answer any of a suspended child's questions, by id. The rest stay parked.

        Raises `InvalidResume` if an id is not pending or the child is not suspended, and
        `ValidationError` if it is delegated or another agent's.
        """
        return Resumption(self._built, self.log, options, child, answers).perform()

    async def aresume(
        self, child: Child, answers: Mapping[str, Any], **options: Unpack[RunOptions]
    ) -> Outcome[Out]:
        """`resume`, awaited."""
        return await Resumption(self._built, self.log, options, child, answers).aperform()

    def recover(self, child: Child, **options: Unpack[RunOptions]) -> Outcome[Out]:
        """Continue a failed, cancelled or crashed child. No finished work runs again.

        Raises `NothingToRecover` for any other, and `ValidationError` as `resume` does.
        """
        return Recovery(self._built, self.log, options, child).perform()

    async def arecover(self, child: Child, **options: Unpack[RunOptions]) -> Outcome[Out]:
        """`recover`, awaited."""
        return await Recovery(self._built, self.log, options, child).aperform()

    def close(self) -> None:
        """Close the log, if it was given as a path."""
        if self._owns_log:
            self.log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<BoundAgent {self.agent.id!r} on {self.log.path!r}>"

    def _call(self, input: In, thread: str | None, options: RunOptions) -> AgentCall:
        if thread is None:
            return NewRun(self._built, self.log, options, input, new_thread_id())
        return NamedRun(self._built, self.log, options, input, thread)

    def _call_from_task(
        self, input: In, thread: str | None, options: RunOptions, child_run: ChildRun
    ) -> AgentCall:
        # An experiment changes no thread but its own.
        if thread is None or child_run.in_experiment:
            return DelegatedRun(self._built, options, input, child_run, None)
        return RunFromTask(self._built, self.log, options, input, thread, child_run)

    def _effect(self, ctx: Context) -> tuple[str, dict[str, Any]]:
        """The effect that logs the outcome for replay. A live run always asks the child's thread.

        The outcome goes in a list, or its `usage` would be counted a second time.
        """
        key, outcome = f"agent:{self.agent.id}", Reported[self.agent.output] | Refused | NotStarted  # type: ignore[name-defined]
        prepare_child(ctx, key, self.graph)
        return key, {"repeatable": True, "returns": list[outcome]}  # type: ignore[valid-type]


# An agent's graph.


def _build(agent: TypedAgent[Any, Any], provider: Provider, bounds: Delegation) -> BuiltAgent:
    name = ""
    if isinstance(agent.model, str) and not names_provider(agent.model):
        name = agent.model
    else:
        provider = as_provider(agent.model)
    schema = None if agent.output is str else schema_of(agent.output)
    model = Model(provider, with_schema(agent.prompt, schema), name, schema=schema)
    team = team_of(agent.subagents, provider, bounds)
    # A server that is held to a schema calls no tools.
    worker = replace(model, schema=None) if agent.tools or team else model
    loop = ToolLoop(worker, agent.tools, "messages", team)
    channels = {
        "report": Channel(agent.output),
        "refusal": Channel(OutputInvalid | Blocked | None),
        "corrected": Channel(bool, initial=False),
    }
    graph = Graph(loop.channels | channels, name=agent.id, on_abandon=loop.on_abandon)
    loop.add_to(graph, then="report")
    graph.add_node("report", _ReportNode(agent))
    correction = _CorrectionNode(replace(model, is_correction=True))
    graph.add_node("correct", DeclaredNode(correction, providers=[model.provider]))
    graph.add_edge(START, "model")
    graph.add_edge("tool", "model")
    graph.add_edge("correct", "report")
    return BuiltAgent(
        id=agent.id,
        description=agent.description,
        graph=graph,
        input=agent.input,
        input_guardrails=agent.input_guardrails,
        max_steps=agent.max_steps,
        token_budget=agent.token_budget,
    )


def team_of(subagents: Iterable[Subagent], provider: Provider, bounds: Delegation) -> Team | None:
    """The team of these subagents, or None if there are none. Unbound ones take `provider`."""
    members = []
    for member in subagents:
        if isinstance(member, BoundAgent):
            agent, own = member.agent, member.provider
        elif isinstance(member, TypedAgent):
            agent, own = member, provider
        else:
            raise InvalidArgument(
                f"A subagent is a TypedAgent or a BoundAgent, not {member!r:.80}."
            )
        members.append(_build(agent, own, child_bounds(bounds, agent.delegation)))
    return Team(members, bounds) if members else None


@dataclass(frozen=True)
class _ReportNode:
    """Reads the last reply as the report. The first that does not fit is sent for correction."""

    agent: TypedAgent[Any, Any]

    def __call__(self, state: State) -> Writes | Command:
        reply = state["messages"][-1]
        try:
            report = read_answer(reply, self.agent.output)
        except DoesNotFit as error:
            if state["corrected"]:
                return {"refusal": OutputInvalid(error.problems, reply.content)}
            asked = complaint(reply, error)
            return Command(update={"messages": asked, "corrected": True}, goto="correct")
        blocked = run_guardrails(self.agent.output_guardrails, report, "output")
        return {"refusal": blocked} if blocked else {"report": report}


@dataclass(frozen=True)
class _CorrectionNode:
    """The one corrective call. It has no tools, so that it cannot become a further round."""

    model: Model

    async def __call__(self, state: State, ctx: Context) -> Writes:
        return {"messages": [await self.model.reply(ctx, state["messages"])]}
