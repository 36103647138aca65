"""Plan-and-execute: one model call plans, a tool loop runs each step, and one call answers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from eventgraph.agents.executor import SHARED_CHANNELS, briefing, executor_graph, plan_empty
from eventgraph.agents.loop import State, Writes
from eventgraph.agents.model import Model
from eventgraph.agents.plans import parse_plan
from eventgraph.agents.tools.definition import by_name, signatures
from eventgraph.core.errors import InvalidArgument
from eventgraph.core.topology import END, START
from eventgraph.engine.durable.context import Context
from eventgraph.graph.abandoned import AbandonedTask
from eventgraph.graph.builder import Graph
from eventgraph.graph.channels import Channel, Replace
from eventgraph.graph.files import NodeTypes
from eventgraph.models.channel import Messages, as_message
from eventgraph.models.errors import BrokenReply
from eventgraph.models.messages import Message
from eventgraph.models.provider import Provider
from eventgraph.models.supervisor import Phase


def create_plan_execute_graph(
    provider: Provider,
    tools: Iterable[Callable[..., Any]],
    planner_prompt: str,
    executor_prompt: str,
    responder_prompt: str,
    model: str = "",
    max_step_iterations: int = 5,
) -> Graph:
    """An agent that takes the last user message in `messages` as its objective.

    `planner` fills `plan`; `executor` moves one step at a time to `past_steps`, with at most
    `max_step_iterations` model calls for each; `responder` writes `final_response`, and appends
    it to `messages`. Each prompt is a system message. An empty `model` means the provider's.
    """
    channels = {
        "messages": Channel(Messages),
        **SHARED_CHANNELS,
        "final_response": Channel(str | None),
    }
    outputs = {"final_response": _final_response}
    graph = Graph(channels, name="plan_execute", outputs=outputs, on_abandon=_on_abandon)
    tools, prompts = (
        list(by_name(tools).values()),
        (planner_prompt, executor_prompt, responder_prompt),
    )
    graph._default_name, graph._made_from = graph.name, (*prompts, *signatures(tools))
    node_types = plan_execute_node_types(
        provider,
        tools,
        planner_prompt,
        executor_prompt,
        responder_prompt,
        model,
        max_step_iterations,
    )
    for name, build in node_types.items():
        graph.add_node(name, build(name, {}))
    graph.add_edge(START, "planner")
    routes = {"empty": "responder", "has_steps": "executor"}
    graph.add_conditional_edges("planner", plan_empty, routes)
    graph.add_conditional_edges("executor", plan_empty, routes)
    graph.add_edge("responder", END)
    return graph


def plan_execute_node_types(
    provider: Provider,
    tools: Iterable[Callable[..., Any]] = (),
    planner_prompt: str = "",
    executor_prompt: str = "",
    responder_prompt: str = "",
    model: str = "",
    max_step_iterations: int = 5,
) -> NodeTypes:
    """The types `planner`, `executor` and `responder`, for `load_graph`.

    A node's own `prompt`, `model` and `max_step_iterations` replace those given here.
    """
    usable = by_name(tools).values()

    def model_of(spec: dict[str, Any], prompt: str, phase: Phase) -> Model:
        return Model(provider, spec.get("prompt", prompt), spec.get("model", model), phase)

    def executor(_name: str, spec: dict[str, Any]) -> Graph:
        max_calls = spec.get("max_step_iterations", max_step_iterations)
        return executor_graph(model_of(spec, executor_prompt, "executor"), usable, max_calls)

    return {
        "planner": lambda _name, spec: _Planner(model_of(spec, planner_prompt, "planner")),
        "executor": executor,
        "responder": lambda _name, spec: _Responder(model_of(spec, responder_prompt, "responder")),
    }


@dataclass(frozen=True)
class _Planner:
    model: Model

    async def __call__(self, state: State, ctx: Context) -> Writes:
        objective = _objective(state)
        plan = parse_plan(await _whole_reply(self.model, ctx, objective, "plan"))
        return {
            **({"objective": objective} if "objective" in state else {}),
            "plan": plan,
            "past_steps": Replace([]),
            "final_response": None,
        }


@dataclass(frozen=True)
class _Responder:
    model: Model

    async def __call__(self, state: State, ctx: Context) -> Writes:
        known = {**state, "objective": state.get("objective") or _objective(state)}
        text = await _whole_reply(self.model, ctx, briefing(known), "answer")
        # A dict, since the channels of a topology file have no type and hold only plain data.
        return {"final_response": text, "messages": [{"role": "assistant", "content": text}]}


async def _whole_reply(model: Model, ctx: Context, prompt: str, what: str) -> str:
    reply = await model.reply(ctx, [Message("user", prompt)])
    if reply.partial:
        raise BrokenReply(
            f"The {what} was cut off by the token limit or a filter. Raise `max_tokens` and "
            "recover, or ask again with recover(fresh=['model'])."
        )
    return reply.content


def _final_response(state: State) -> str | None:
    """This turn's. Until the planner has finished, the channel still holds the last turn's."""
    match state["messages"]:
        case [*_, last] if last.role == "assistant" and state["final_response"] is not None:
            return str(state["final_response"])
    return None


def _on_abandon(state: State, tasks: list[AbandonedTask]) -> Writes:
    """Keep a step that had finished, and leave no earlier answer to pass for this turn's."""
    kept = dict(write for task in tasks if task.node == "executor" for write in task.writes or ())
    is_stale = state["final_response"] != _final_response(state)
    return kept | {"final_response": None} if is_stale else kept


def _objective(state: State) -> str:
    for message in map(as_message, reversed(state["messages"])):
        if message.role == "user":
            return message.content
    raise InvalidArgument("There is no objective: put a user message in `messages`.")
