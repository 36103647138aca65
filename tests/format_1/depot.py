"""The program that wrote the rarer fields of fixtures/format-1/log.db. It never changes either."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, TypedDict

from eventgraph import END, START, Command, Context, Graph, Replace, Retry, Send, Usage, append
from eventgraph.agents import TypedAgent, tool
from eventgraph.models import (
    BrokenReply,
    Delta,
    Message,
    Reply,
    Request,
    ScriptedProvider,
    Settings,
    Thought,
    ToolCall,
    call_model,
)
from eventgraph.strict import Hook, StrictRuntimeProfile
from tests.format_1.program import join

USAGE = Usage(10, 5, 4, 2)


@dataclass
class Crates:
    count: int

    def __post_init__(self):
        if self.count < 0:
            raise ValueError("A count is never negative.")


class Depot(TypedDict):
    text: Annotated[str, join]
    notes: Annotated[list[str], append]


@tool(approval=True)
def unlock(ctx: Context) -> str:
    """Open the time lock."""
    ctx.sleep(0.2)
    return "Open."


def keeper(log):
    def reply(request):
        return "Unlocked." if request.messages[-1].role == "tool" else ToolCall("unlock")

    agent = TypedAgent("keeper", "Opens the vault.", tools=[unlock])
    return agent.bind(ScriptedProvider([reply] * 99, usage=USAGE), log)


def depot_graph(log):
    """Every kind of task event, from a Send two subgraphs deep. It ends in a stall down there."""

    def split(state):
        sends = [Send("check", {"notes": Replace(["sent"])}), Send("shelf", {})]
        return Command(goto="half", sends=sends)

    def check(state, ctx):
        def weigh(side):
            if ctx.attempt == 1 and side == "right":
                raise OSError("The scale is stuck.")
            return side

        ctx.progress("checking")
        ctx.record("depot.note", {"checked": True})
        ctx.effect("tare", int)
        sides = [ctx.effect("weigh", weigh, side) for side in ("left", "right")]
        if ctx.context == "fail":
            raise LookupError("The list is lost.")
        vault = keeper(log).run("Open it.", thread=f"vault of {ctx.thread}", context=ctx)
        crates = ctx.interrupt("How many?", returns=Crates, timeout=timedelta(days=365_000))
        return {"notes": Replace([*sides, vault.report, f"{crates.count} crates"])}

    shelf = Graph(Depot, name="shelf")
    shelf.add_node("dust", lambda state: None)
    shelf.add_edge(START, "dust")

    aisle = Graph(Depot, name="aisle")
    aisle.add_node("split", split, interrupt_before=True)
    aisle.add_node("check", check, retry=Retry(tries=2, pause=0.001, when=OSError, fresh=["tare"]))
    aisle.add_node("shelf", shelf)
    aisle.add_node("half", lambda state: None)
    aisle.add_node("never", lambda state: None)
    aisle.add_node("both", lambda state: None, wait_for=["half", "never"])
    aisle.add_edge(START, "split")
    aisle.add_edge("half", "both")
    aisle.add_edge("never", "both")

    floor = Graph(Depot, name="floor")
    floor.add_node("aisle", aisle)
    floor.add_edge(START, "aisle")

    depot = Graph(Depot, name="depot")
    depot.add_node("floor", floor)
    depot.add_edge(START, "floor")
    return depot


def gate_graph(guard):
    """Its input decides at once: to end, or to signal a barrier. `guard` names its first node."""
    graph = Graph(Depot, name="gate")
    graph.add_node(guard, lambda state, ctx: {"notes": ctx.interrupt("Who is there?")})
    graph.add_node("enter", lambda state: {"notes": "entered"}, wait_for=[START, guard])
    graph.add_conditional_edges(START, lambda state: [guard, "enter"] if state["text"] else END)
    graph.add_edge(guard, "enter")
    return graph


class Stammering(ScriptedProvider):
    """Its first reply breaks off."""

    def complete(self, request, on_delta=None):
        reply = super().complete(request, None)
        if len(self.requests) == 1:
            on_delta(Delta("We op"))
            raise BrokenReply("The line went dead.")
        return reply


def hosted_profile(log):
    """One that its host steps, with an observer that objects."""
    thought = Thought("They want the hours.", "thinking", "seal", 1)
    reply = Reply(Message("assistant", "We open at 9", thoughts=[thought]), "length", usage=USAGE)
    observer = Hook(lambda action: "Too chatty.", on="before_model", mandatory=False)
    provider = Stammering([reply] * 99)
    return StrictRuntimeProfile(provider, log, max_input_tokens=8000, hooks=[observer])


def hosted_graph(provider):
    def answer(state, ctx):
        settings = Settings(temperature=0.5, max_tokens=4)
        request = Request([Message("user", "Hours?")], settings=settings)
        return {"text": call_model(ctx, provider, request).message.content}

    graph = Graph(Depot, name="hosted")
    graph.add_node("answer", answer)
    graph.add_edge(START, "answer")
    return graph
