"""The executor of plan-and-execute: a subgraph that carries out the first step of the plan."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, TypedDict

from eventgraph.agents.loop import STEPS_PER_ROUND, State, ToolLoop, Writes
from eventgraph.agents.model import Model
from eventgraph.core.topology import END, START
from eventgraph.engine.options import check_count
from eventgraph.graph.abandoned import AbandonedTask
from eventgraph.graph.builder import Graph
from eventgraph.graph.channels import Channel, append
from eventgraph.models.messages import Message


class PastStep(TypedDict):
    step: str
    result: str


SHARED_CHANNELS = {
    "objective": Channel(str),
    "plan": Channel(list[str], initial=[]),
    "past_steps": Channel(list[PastStep], reducer=append),
}

_SCRATCH = "step_messages"  # Not `messages`, which would be joined to the outer graph's.


def executor_graph(model: Model, tools: Iterable[Callable[..., Any]], max_calls: int) -> Graph:
    check_count("max_step_iterations", max_calls, least=1)

    def after_tools(state: State) -> str:
        return "model" if _replies(state[_SCRATCH]) < max_calls else "finish"

    loop = ToolLoop(model, tools, _SCRATCH)
    steps = STEPS_PER_ROUND * max_calls + 2
    channels, on_abandon = SHARED_CHANNELS | loop.channels, partial(_on_abandon, loop)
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


def briefing(state: State) -> str:
    """The objective and the steps done so far, for a model."""
    parts = [f"Objective: {state['objective']}"] if state["objective"] else []
    for number, past in enumerate(state["past_steps"], 1):
        parts.append(f"Completed step {number}: {past['step']}\nResult: {past['result']}")
    return "\n\n".join(parts)


def _begin(state: State) -> Writes:
    return {_SCRATCH: f"{briefing(state)}\n\nCurrent step: {state['plan'][0]}".lstrip()}


def _finish(state: State) -> Writes:
    step, *rest = state["plan"]
    return {"plan": rest, "past_steps": [PastStep(step=step, result=_result(state[_SCRATCH]))]}


def _on_abandon(loop: ToolLoop, state: State, tasks: list[AbandonedTask]) -> Writes:
    """Keep the results of the step's tools, as a past step."""
    messages = [*state[_SCRATCH], *loop.on_abandon(state, tasks).get(_SCRATCH, ())]
    results = [message for message in messages if message.role == "tool"]
    if not (results and state["plan"]):
        return {}
    result = f"The step was abandoned. Its tool results were:\n{_listed(results)}"
    return {"past_steps": [PastStep(step=state["plan"][0], result=result)]}


def _result(messages: Sequence[Message]) -> str:
    if messages[-1].partial:
        return (
            "The step is unfinished: its reply was cut off by the token limit or a filter. "
            f"It began:\n{messages[-1].content}"
        )
    if messages[-1].role == "assistant":
        return messages[-1].content
    last_results = list(takewhile(lambda message: message.role == "tool", reversed(messages)))
    return (
        f"The step is unfinished: it reached the limit of {_replies(messages)} model calls "
        "(max_step_iterations). The last tool results were:\n"
    ) + _listed(reversed(last_results))


def _listed(results: Iterable[Message]) -> str:
    return "\n".join(f"{message.name}: {message.content}" for message in results)


def _replies(messages: Sequence[Message]) -> int:
    return sum(message.role == "assistant" for message in messages)
