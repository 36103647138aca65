"""The graph that an agent runs: the tool loop, then a check of its report."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from eventgraph.agents.loop import Model, State, ToolLoop, Writes
from eventgraph.agents.schemas import Unfit, convert, schema_of
from eventgraph.agents.subagents.agent import Delegation, Subagent, TypedAgent, below, objection
from eventgraph.agents.subagents.calls import Runnable
from eventgraph.agents.subagents.outcomes import Blocked, OutputInvalid
from eventgraph.agents.subagents.team import Team
from eventgraph.core.errors import InvalidArgument
from eventgraph.core.topology import START
from eventgraph.engine.context import Context
from eventgraph.graph.builder import Channel, Command, Graph
from eventgraph.models.messages import Message
from eventgraph.models.provider import Provider

# Finding the typed report in a model's reply.


_FENCED = re.compile(r"```[\w-]*[ \t]*\n(.*?)```", re.DOTALL)
_OPENING = re.compile(r'\{(?=\s*["}])|\[')
_DECODER = json.JSONDecoder(strict=False)


def read_report(text: str, kind: Any) -> Any:
    """The first JSON value that fits `kind`: the whole reply, then in fences, then in prose.

    Of several in fences or in prose the last is tried first, since a model may quote its input or
    correct itself. Raises `Unfit`, with the problems of the longest.
    """
    if kind is str:
        return text
    unfit: list[tuple[int, Unfit]] = []
    for data, length in [*_whole(text), *reversed(list(_embedded(text)))]:
        try:
            return convert(data, kind)
        except Unfit as error:
            unfit.append((length, error))
    if not unfit:
        raise Unfit(["the reply holds no valid JSON"])
    raise max(unfit, key=lambda found: found[0])[1]


def _whole(text: str) -> Iterator[tuple[Any, int]]:
    for block in (text, *reversed(_FENCED.findall(text))):
        with suppress(ValueError, RecursionError):
            yield _DECODER.decode(block), len(block)


def _embedded(text: str) -> Iterator[tuple[Any, int]]:
    end = 0
    while opening := _OPENING.search(text, end):
        try:
            data, end = _DECODER.raw_decode(text, opening.start())
        except json.JSONDecodeError as error:
            end = max(error.pos, opening.end())  # A part of broken JSON is no report.
        except (ValueError, RecursionError):
            return
        else:
            yield data, end - opening.start()


# The graph that an agent runs: the tool loop, then a check of its report.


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
