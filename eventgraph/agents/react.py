"""ReAct: a model that calls tools until it has an answer.

If an input or an update leaves a call without a result, or a result without a call, the request is
mended and `messages` stays as it was written. A message that is added while calls are open is sent
after their results, and moves there in `messages` with the next reply.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from eventgraph.agents.answers import ANSWER
from eventgraph.agents.loop import STEPS_PER_ORDERED_ROUND, STEPS_PER_ROUND, ToolLoop
from eventgraph.agents.middleware import Middleware, State, checked_middleware
from eventgraph.agents.model_node import Instructions, LoopOptions, Model
from eventgraph.agents.subagents.agent import Subagent, TypedAgent, team_of
from eventgraph.agents.subagents.team import Delegation
from eventgraph.agents.tool_node import Writes
from eventgraph.agents.tools import by_name, signatures
from eventgraph.core.codec.records import is_typed_dict, typed_dict_fields
from eventgraph.core.errors import InvalidArgument
from eventgraph.core.limits import check_count, check_kind, listed
from eventgraph.core.topology import START
from eventgraph.graph.builder import AbandonedTask, Channel, Graph, set_origin
from eventgraph.graph.schema import plan_channels
from eventgraph.models.naming import as_provider
from eventgraph.models.provider import Provider


def create_react_graph(
    provider: Provider | str,
    tools: Iterable[Callable[..., Any]] = (),
    *,
    instructions: Instructions = "",
    state: type | Mapping[str, Channel] | None = None,
    output: Any = None,
    middleware: Iterable[Middleware] = (),
    parallel_tools: bool = True,
    max_model_calls: int = 50,
    compact_at: int | None = None,
    max_result_chars: int | None = None,
    subagents: Iterable[Subagent] = (),
    delegation: Delegation | None = None,
    name: str = "react",
) -> Graph:
    """An agent over the channel `messages`, whose answer is the output's `final_response`.

    That is None if the reply was cut off, which leaves it in `messages`, marked `partial`. With an
    `output` type, the checked answer is in `structured_response`. `state` is a schema of further
    channels. `instructions`, text or a function of `(state, ctx)`, precede each request as a
    system message. `middleware` wraps each model call and tool call, the first outermost.

    After `max_model_calls` in a turn it pauses as `step_limit`, and resuming that allows as many
    again. Past `compact_at` tokens, old messages are summarised before the next call. Of a result
    over `max_result_chars`, the model is shown the start and a way to read on. It can give tasks
    to `subagents`, within the bounds of `delegation`.
    """
    check_count("max_model_calls", max_model_calls, least=1)
    check_kind("delegation", delegation, Delegation | None, "a Delegation(...)")
    check_kind("parallel_tools", parallel_tools, bool, "True or False")
    provider = as_provider(provider)
    defined, subagents = list(by_name(tools).values()), listed("subagents", subagents)
    is_ordered = not parallel_tools or any(each.ordered for each in defined)
    options = LoopOptions(
        output=output,
        compact_at=compact_at,
        max_result_chars=max_result_chars,
        middleware=checked_middleware(middleware),
        max_replies=max_model_calls if is_ordered else None,
    )
    team = team_of(subagents, provider, delegation or Delegation())
    model = Model(provider, instructions)
    loop = ToolLoop(model, defined, "messages", team, options=options, parallel=parallel_tools)
    channels = dict(loop.channels)
    outputs: dict[str, Callable[[State], Any]] = {"final_response": _final_response}
    if output is not None:
        channels[ANSWER], outputs[ANSWER] = Channel(output | None), _structured_response
    graph = Graph(
        _with_state(channels, state),
        name=name,
        outputs=outputs,
        max_steps=max_model_calls * (STEPS_PER_ORDERED_ROUND if is_ordered else STEPS_PER_ROUND),
        on_abandon=loop.on_abandon if output is None else partial(_drop_old_answer, loop),
    )
    members = tuple((each if isinstance(each, TypedAgent) else each.agent).id for each in subagents)
    set_origin(graph, "react", provider.identity, instructions, members, *signatures(defined))
    loop.add_to(graph)
    graph.add_edge(START, "model")
    graph.add_edge("tool", "model")
    return graph


def _with_state(own: dict[str, Channel], schema: Any) -> dict[str, Channel]:
    """The agent's channels and the user's. A schema may repeat one of the agent's, unchanged."""
    if schema is None:
        return own
    if is_typed_dict(schema):
        schema = {name: Channel(hint) for name, (hint, _) in typed_dict_fields(schema).items()}
    check_kind("state", schema, Mapping, "a TypedDict or a dict of Channels")
    given, needed = plan_channels(schema), plan_channels(own)
    for name in given.keys() & needed.keys():
        if (
            given[name].has_declared_reducer
            and given[name].spec.reducer != needed[name].spec.reducer
        ):
            raise InvalidArgument(
                f"The channel {name!r} is the agent's own, so `state` cannot give it another "
                "reducer. Leave it out, or rename yours."
            )
    return own | {name: channel for name, channel in schema.items() if name not in own}


def _drop_old_answer(loop: ToolLoop, state: State, tasks: list[AbandonedTask]) -> list[Writes]:
    """The `on_abandon` of an agent with an `output`."""
    kept = loop.on_abandon(state, tasks)
    is_old = state[ANSWER] is not None and _awaits_first_reply(state)
    return [{ANSWER: None}, *kept] if is_old else kept


def _structured_response(values: State) -> Any:
    return None if _awaits_first_reply(values) else values[ANSWER]


def _awaits_first_reply(values: State) -> bool:
    """Until that reply clears it, the channel holds the answer of the turn before."""
    return bool(values["messages"]) and values["messages"][-1].role == "user"


def _final_response(values: State) -> str | None:
    match values["messages"]:
        case [*_, last] if last.role == "assistant" and not (last.tool_calls or last.partial):
            return str(last.content)
    return None
