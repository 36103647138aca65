"""Plan-and-execute: one model call plans, a tool loop runs each step, and one call answers.

    planner -> executor, once for each step -> responder

The executor is a subgraph with a conversation of its own, which begins with a briefing: the
objective, the results so far and the current step.

After `abandon`, `past_steps` has the open step's tool results too, and `plan` has what was left.

In a topology file, a node's own `prompt`, `model` and `max_step_iterations` replace those given to
`plan_execute_node_types`. The file must declare `messages` and `past_steps` with the reducer
`append`, and `objective`, `plan` and `final_response`. The last keeps the previous turn's answer
until the planner has finished, even if the turn is abandoned.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, takewhile
from typing import Any, TypedDict

from eventgraph.agents.loop import STEPS_PER_ORDERED_ROUND, STEPS_PER_ROUND, ToolLoop
from eventgraph.agents.middleware import State
from eventgraph.agents.model_node import Model
from eventgraph.agents.plans import parse_plan
from eventgraph.agents.safeguards import repetition
from eventgraph.agents.tool_node import Writes
from eventgraph.agents.tools import by_name, signatures
from eventgraph.core.errors import InvalidArgument
from eventgraph.core.limits import check_count
from eventgraph.core.topology import END, START
from eventgraph.engine.context import Context
from eventgraph.graph.builder import (
    AbandonedTask,
    Channel,
    DeclaredNode,
    Graph,
    Replace,
    append,
    set_origin,
)
from eventgraph.graph.files import NodeTypes
from eventgraph.models.media import Media
from eventgraph.models.messages import Message, Messages, as_message
from eventgraph.models.naming import as_provider, names_provider
from eventgraph.models.provider import BrokenReply, Phase, Provider


class PastStep(TypedDict):
    step: str
    result: str


def _newer(_old: list[Media] | None, new: list[Media]) -> list[Media]:
    """Unlike a plain channel, one with a reducer reaches a subgraph only once it is written."""
    return new


_SHARED_CHANNELS = {
    "objective": Channel(str),
    "objective_media": Channel(list[Media], reducer=_newer, initial=None),
    "plan": Channel(list[str], initial=[]),
    "past_steps": Channel(list[PastStep], reducer=append),
}

_STEP_MESSAGES = "step_messages"  # Not `messages`, which would be joined to the outer graph's.

_ASK_FOR_PLAN = Message(
    "user",
    "No plan can be read in that. Reply with only a JSON array of steps, or [] for none.",
)


def create_plan_execute_graph(
    provider: Provider | str,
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
        **_SHARED_CHANNELS,
        "final_response": Channel(str | None),
    }
    outputs = {"final_response": _final_response}
    graph = Graph(channels, name="plan_execute", outputs=outputs, on_abandon=_on_abandon)
    provider = as_provider(provider)
    defined = list(by_name(tools).values())
    prompts = planner_prompt, executor_prompt, responder_prompt
    set_origin(graph, graph.name, provider.identity, model, *prompts, *signatures(defined))
    node_types = plan_execute_node_types(provider, defined, *prompts, model, max_step_iterations)
    for name, build in node_types.items():
        graph.add_node(name, build(name, {}))
    graph.add_edge(START, "planner")
    routes = {"empty": "responder", "has_steps": "executor"}
    graph.add_conditional_edges("planner", plan_empty, routes)
    graph.add_conditional_edges("executor", plan_empty, routes)
    graph.add_edge("responder", END)
    return graph


def plan_execute_node_types(
    provider: Provider | str,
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
    provider, usable = as_provider(provider), by_name(tools).values()

    def model_of(spec: dict[str, Any], prompt: str, phase: Phase) -> Model:
        prompt, name = spec.get("prompt", prompt), spec.get("model", model)
        if names_provider(name):
            return Model(as_provider(name), prompt, phase=phase)
        return Model(provider, prompt, name, phase)

    def executor(_name: str, spec: dict[str, Any]) -> Graph:
        max_calls = spec.get("max_step_iterations", max_step_iterations)
        return _executor_graph(model_of(spec, executor_prompt, "executor"), usable, max_calls)

    def planner(_name: str, spec: dict[str, Any]) -> DeclaredNode:
        node = _Planner(model_of(spec, planner_prompt, "planner"))
        return DeclaredNode(node, providers=[node.model.provider])

    def responder(_name: str, spec: dict[str, Any]) -> DeclaredNode:
        node = _Responder(model_of(spec, responder_prompt, "responder"))
        return DeclaredNode(node, providers=[node.model.provider])

    return {"planner": planner, "executor": executor, "responder": responder}


@dataclass(frozen=True)
class _Planner:
    model: Model

    async def __call__(self, state: State, ctx: Context) -> Writes:
        objective = _objective(state)
        prompt = Message("user", objective, media=_media(state))
        # The executor cannot see `messages`. A topology file may lack the channel for its media.
        media = list(prompt.media)
        has_new_media = (state.get("objective_media", media) or []) != media
        plan = await self._plan(ctx, prompt)
        return {
            **({"objective": objective} if "objective" in state else {}),
            **({"objective_media": media} if has_new_media else {}),
            "plan": plan,
            "past_steps": Replace([]),
            "final_response": None,
        }

    async def _plan(self, ctx: Context, prompt: Message) -> list[str]:
        """A reply that holds no plan gets one correction. Only `[]` means that there is no work."""
        reply = await _whole_reply(self.model, ctx, [prompt], "plan")
        if (plan := parse_plan(reply.content)) is None:
            correcting = replace(self.model, is_correction=True)
            reply = await _whole_reply(correcting, ctx, [prompt, reply, _ASK_FOR_PLAN], "plan")
            plan = parse_plan(reply.content)
        if plan is None:
            raise BrokenReply(
                f"The planner twice gave no JSON array or list of steps: {reply.content!r:.200}. "
                "Mend its prompt, and ask again with recover(fresh=['model'])."
            )
        return plan


@dataclass(frozen=True)
class _Responder:
    model: Model

    async def __call__(self, state: State, ctx: Context) -> Writes:
        known = {**state, "objective": state.get("objective") or _objective(state)}
        prompt = Message("user", _briefing(known), media=_media(state))
        text = (await _whole_reply(self.model, ctx, [prompt], "answer")).content
        # A dict, since the channels of a topology file have no type and hold only plain data.
        return {"final_response": text, "messages": [{"role": "assistant", "content": text}]}


async def _whole_reply(model: Model, ctx: Context, prompt: list[Message], what: str) -> Message:
    reply = await model.reply(ctx, prompt)
    if reply.partial:
        raise BrokenReply(
            f"The {what} was cut off by the token limit or a filter. Raise `max_tokens` and "
            "recover, or ask again with recover(fresh=['model'])."
        )
    return reply


def _final_response(state: State) -> str | None:
    """This turn's answer. Until the planner has finished, the channel holds the last turn's."""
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
    if asked := _last_said(state):
        return asked.content
    raise InvalidArgument("There is no objective: put a user message in `messages`.")


def _media(state: State) -> tuple[Media, ...]:
    """The images and documents that came with the objective."""
    asked = _last_said(state)
    return asked.media if asked else ()


def _last_said(state: State) -> Message | None:
    said = map(as_message, reversed(state.get("messages") or ()))
    return next((message for message in said if message.role == "user"), None)


# The executor: a subgraph that carries out the first step of the plan.


def _executor_graph(model: Model, tools: Iterable[Callable[..., Any]], max_calls: int) -> Graph:
    check_count("max_step_iterations", max_calls, least=1)

    def after_tools(state: State) -> str:
        messages = state[_STEP_MESSAGES]
        is_stopped = _count_replies(messages) >= max_calls or repetition(messages)
        return "finish" if is_stopped else "model"

    loop = ToolLoop(model, defined := by_name(tools).values(), _STEP_MESSAGES)
    is_ordered = any(each.ordered for each in defined)
    steps = (STEPS_PER_ORDERED_ROUND if is_ordered else STEPS_PER_ROUND) * max_calls + 2
    channels, on_abandon = _SHARED_CHANNELS | loop.channels, partial(_on_step_abandoned, loop)
    graph = Graph(channels, name="executor", max_steps=steps, on_abandon=on_abandon)
    graph.add_node("begin", _begin)
    loop.add_to(graph, then="finish")
    graph.add_node("finish", _finish)
    # An update may have emptied the plan since the outer graph chose to come here.
    graph.add_conditional_edges(START, plan_empty, {"empty": END, "has_steps": "begin"})
    graph.add_edge("begin", "model")
    graph.add_conditional_edges("tool", after_tools, ["model", "finish"])
    return graph


def plan_empty(state: State) -> str:
    """The condition that follows the planner and the executor: "empty" or "has_steps"."""
    return "has_steps" if state["plan"] else "empty"


def _briefing(state: State) -> str:
    """The objective and the steps done so far, for a model."""
    parts = [f"Objective: {state['objective']}"] if state["objective"] else []
    for number, past in enumerate(state["past_steps"], 1):
        parts.append(f"Completed step {number}: {past['step']}\nResult: {past['result']}")
    return "\n\n".join(parts)


def _begin(state: State) -> Writes:
    text = f"{_briefing(state)}\n\nCurrent step: {state['plan'][0]}".lstrip()
    return {_STEP_MESSAGES: Message("user", text, media=state["objective_media"] or ())}


def _finish(state: State) -> Writes:
    step, *rest = state["plan"]
    return {
        "plan": rest,
        "past_steps": [PastStep(step=step, result=_step_result(state[_STEP_MESSAGES]))],
    }


def _on_step_abandoned(loop: ToolLoop, state: State, tasks: list[AbandonedTask]) -> Writes:
    """Keep the results of the step's tools, as a past step."""
    added = (writes.get(_STEP_MESSAGES) for writes in loop.on_abandon(state, tasks))
    messages = chain(state[_STEP_MESSAGES], *(each for each in added if isinstance(each, list)))
    results = [message for message in messages if message.role == "tool"]
    if not (results and state["plan"]):
        return {}
    result = f"The step was abandoned. Its tool results were:\n{_result_lines(results)}"
    return {"past_steps": [PastStep(step=state["plan"][0], result=result)]}


def _step_result(messages: Sequence[Message]) -> str:
    if messages[-1].partial:
        return (
            "The step is unfinished: its reply was cut off by the token limit or a filter. "
            f"It began:\n{messages[-1].content}"
        )
    if messages[-1].role == "assistant":
        return messages[-1].content
    last_results = list(takewhile(lambda message: message.role == "tool", reversed(messages)))
    why = repetition(messages) or (
        f"it reached the limit of {_count_replies(messages)} model calls (max_step_iterations)"
    )
    lines = _result_lines(reversed(last_results))
    return f"The step is unfinished: {why}. The last tool results were:\n{lines}"


def _result_lines(results: Iterable[Message]) -> str:
    return "\n".join(f"{message.name}: {message.content}" for message in results)


def _count_replies(messages: Sequence[Message]) -> int:
    return sum(message.role == "assistant" for message in messages)
