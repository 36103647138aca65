"""ReAct: a model that calls tools until it has an answer."""

from collections.abc import Callable, Iterable
from typing import Any

from eventgraph.agents.loop import STEPS_PER_ROUND, CompactingLoop, Model, State, ToolLoop
from eventgraph.agents.subagents.agent import Subagent, TypedAgent, team_of
from eventgraph.agents.subagents.team import Delegation
from eventgraph.agents.tools import by_name, signatures
from eventgraph.core.limits import check_count, check_kind, listed
from eventgraph.core.topology import START
from eventgraph.graph.builder import Graph, set_origin
from eventgraph.models.naming import as_provider
from eventgraph.models.provider import Provider


def create_react_graph(
    provider: Provider | str,
    tools: Iterable[Callable[..., Any]] = (),
    *,
    instructions: str = "",
    max_model_calls: int = 50,
    compact_at: int | None = None,
    subagents: Iterable[Subagent] = (),
    delegation: Delegation | None = None,
    name: str = "react",
) -> Graph:
    """An agent over the channel `messages`, whose answer is the output's `final_response`.

    That is None if the reply was cut off, which leaves it in `messages`, marked `partial`.
    `instructions` precede each request as a system message, and are not part of the state. After
    `max_model_calls` in a turn it pauses as `step_limit`, and resuming that allows as many again.
    Past `compact_at` tokens, `compact_history` shortens `messages` before the next call.
    The model can give tasks to `subagents`, within the bounds of `delegation`.
    """
    check_count("max_model_calls", max_model_calls, least=1)
    check_kind("delegation", delegation, Delegation | None, "a Delegation(...)")
    provider = as_provider(provider)
    model = Model(provider, instructions)
    defined, subagents = list(by_name(tools).values()), listed("subagents", subagents)
    team = team_of(subagents, provider, delegation or Delegation())
    if compact_at is None:
        loop = ToolLoop(model, defined, "messages", team)
    else:
        loop = CompactingLoop(model, defined, "messages", team, compact_at)
    graph = Graph(
        loop.channels,
        name=name,
        outputs={"final_response": _final_response},
        max_steps=STEPS_PER_ROUND * max_model_calls,
        on_abandon=loop.on_abandon,
    )
    members = tuple((each if isinstance(each, TypedAgent) else each.agent).id for each in subagents)
    set_origin(graph, "react", provider.identity, instructions, members, *signatures(defined))
    loop.add_to(graph)
    graph.add_edge(START, "model")
    graph.add_edge("tool", "model")
    return graph


def _final_response(values: State) -> str | None:
    match values["messages"]:
        case [*_, last] if last.role == "assistant" and not (last.tool_calls or last.partial):
            return str(last.content)
    return None
