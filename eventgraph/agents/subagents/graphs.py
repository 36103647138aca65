"""The graph that an agent runs: the tool loop, then a check of its report."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from eventgraph.agents.loop import State, ToolLoop, Writes
from eventgraph.agents.model import Model
from eventgraph.agents.subagents.agent import Subagent, TypedAgent
from eventgraph.agents.subagents.calls import Runnable
from eventgraph.agents.subagents.delegation import Delegation, below
from eventgraph.agents.subagents.guardrails import objection
from eventgraph.agents.subagents.outcomes import Blocked, OutputInvalid
from eventgraph.agents.subagents.reports import read_report
from eventgraph.agents.subagents.schemas import Unfit, schema_of
from eventgraph.agents.subagents.team import Team
from eventgraph.core.errors import InvalidArgument
from eventgraph.core.topology import START
from eventgraph.engine.durable.context import Context
from eventgraph.graph.builder import Graph
from eventgraph.graph.channels import Channel
from eventgraph.graph.commands import Command
from eventgraph.models.messages import Message
from eventgraph.models.provider import Provider

_ASK_FOR_SHORTER = Message(
    "user",
    "Your answer was cut off. Do not continue it: give a shorter, complete one in its place.",
)


def runnable(agent: TypedAgent[Any, Any], provider: Provider, bounds: Delegation) -> Runnable:
    provider, name = (provider, agent.model) if isinstance(agent.model, str) else (agent.model, "")
    schema = None if agent.output is str else schema_of(agent.output)
    model = Model(provider, _instructions(agent.prompt, schema), name, schema=schema)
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
    graph.add_node("report", _Report(agent))
    graph.add_node("correct", _Correction(model))
    graph.add_edge(START, "model")
    graph.add_edge("tool", "model")
    graph.add_edge("correct", "report")
    return Runnable(agent, graph)


def team_of(subagents: Iterable[Subagent], provider: Provider, bounds: Delegation) -> Team | None:
    """Unbound agents take `provider`."""
    members = []
    for member in subagents:
        agent, own = getattr(member, "agent", member), getattr(member, "provider", provider)
        if not isinstance(agent, TypedAgent):
            raise InvalidArgument(
                f"A subagent is a TypedAgent or a BoundAgent, not {member!r:.80}."
            )
        members.append(runnable(agent, own, below(bounds, agent.delegation)))
    return Team(members, bounds) if members else None


def _instructions(prompt: str, schema: dict[str, Any] | None) -> str:
    if schema is None:
        return prompt
    form = f"Give your final answer as JSON that fits this schema:\n{json.dumps(schema)}"
    return f"{prompt}\n\n{form}".lstrip()


@dataclass(frozen=True)
class _Report:
    agent: TypedAgent[Any, Any]

    def __call__(self, state: State) -> Writes | Command:
        reply = state["messages"][-1]
        try:
            report = read_report(_whole_text(reply), self.agent.output)
        except Unfit as unfit:
            if state["corrected"]:
                return {"refusal": OutputInvalid(unfit.problems, reply.content)}
            complaint = _ASK_FOR_SHORTER if reply.partial else _complaint(unfit)
            return Command(update={"messages": complaint, "corrected": True}, goto="correct")
        blocked = objection(self.agent.output_guardrails, report, "output")
        return {"refusal": blocked} if blocked else {"report": report}


def _whole_text(reply: Message) -> str:
    """The start of an answer is no report, even if it holds a value that fits the type."""
    if reply.partial:
        raise Unfit(["the reply was cut off by the token limit or a filter"])
    if reply.tool_calls:
        raise Unfit(["the reply calls a tool in place of answering"])
    return reply.content


def _complaint(unfit: Unfit) -> Message:
    problems = "".join(f"- {problem}\n" for problem in unfit.problems)
    request = "Reply with only the corrected JSON."
    return Message("user", f"Your answer does not fit the schema:\n{problems}{request}")


@dataclass(frozen=True)
class _Correction:
    """The one corrective call. It has no tools, so that it cannot become a further round."""

    model: Model

    async def __call__(self, state: State, ctx: Context) -> Writes:
        return {"messages": [await self.model.reply(ctx, state["messages"])]}
