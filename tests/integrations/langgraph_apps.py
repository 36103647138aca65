"""LangGraph apps, written as its users would, for the tests of `Saver`, `host` and the import."""

import operator
import os
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage, ToolMessage
from langgraph.channels import DeltaChannel
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Send, interrupt

os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false")


def on(thread):
    return {"configurable": {"thread_id": thread}}


def said(messages):
    return [message.content for message in messages]


def chain(schema, **nodes):
    return StateGraph(schema).add_sequence(list(nodes.items())).add_edge(START, next(iter(nodes)))


def chat(tool=lambda order: f"Order {order} has shipped."):
    """Each turn calls the tool by a `Send` that carries the whole state, and then answers."""

    def model(state):
        number = len(state["messages"])
        if state["messages"][-1].type == "tool":
            return {"messages": AIMessage(f"Answer {number}.")}
        call = {"name": "look_up", "args": {"order": number}, "id": f"call-{number}"}
        return {"messages": AIMessage("", tool_calls=[call])}

    def tools(sent):
        result = tool(**sent["call"]["args"])
        return {"messages": ToolMessage(result, name="look_up", tool_call_id=sent["call"]["id"])}

    def route(state):
        calls = state["messages"][-1].tool_calls
        return [Send("tools", {"call": call, "state": state}) for call in calls] or END

    builder = StateGraph(MessagesState).add_node(model).add_node(tools)
    builder.add_edge(START, "model").add_edge("tools", "model")
    return builder.add_conditional_edges("model", route, ["tools", END])


def approving_chat():
    return chat(lambda order: f"They said {interrupt({'order': order})}.")


class Notes(TypedDict):
    notes: Annotated[list, operator.add]


def fan_out(left=lambda state: {"notes": ["left"]}, right=lambda state: {"notes": ["right"]}):
    builder = StateGraph(Notes).add_node("left", left).add_node("right", right)
    builder.add_node("join", lambda state: {"notes": ["join"]})
    builder.add_edge(START, "left").add_edge(START, "right")
    return builder.add_edge(["left", "right"], "join")


def extend(notes, batches):
    return [*notes, *(note for batch in batches for note in batch)]


class Diary(TypedDict):
    notes: Annotated[list, DeltaChannel(extend, snapshot_frequency=5)]


def diary():
    return chain(Diary, write=lambda state: {"notes": [len(state["notes"])]})
