"""An agent loop as a workflow, for the manual's picture."""

import json
import time
from contextlib import suppress

import eventgraph
from eventgraph import Engine, Usage
from eventgraph.models import Message, ScriptedProvider, ToolCall, call_model

PACE_S = 0.04
SCRIPT = (
    ToolCall("find_order", {"order": "A-17"}),
    ToolCall("refund", {"order": "A-17", "amount": 40}),
    "Sorry about the kettle. The money is on its way back to your card.",
)


@eventgraph.step(repeatable=True)
def track(parcel: str) -> str:
    time.sleep(3 * PACE_S)
    raise TimeoutError("the carrier did not answer")


@eventgraph.step(repeatable=True)
def find_order(order: str) -> dict:
    time.sleep(PACE_S)
    with suppress(TimeoutError):
        track("PK-5521")
    return {"items": ["kettle"], "total": 40}


@eventgraph.step
def refund(order: str, amount: int) -> str:
    time.sleep(2 * PACE_S)
    return f"refunded {amount}"


def reply(request):
    time.sleep(8 * PACE_S)
    return SCRIPT[len(request.messages) // 2]


@eventgraph.workflow
def support(ticket: str) -> str:
    model, chat = ScriptedProvider([reply] * 3, usage=Usage(412, 37)), [Message("user", ticket)]
    while (said := call_model(eventgraph.current_context(), model, chat).message).tool_calls:
        (call,) = said.tool_calls
        if call.name == "refund" and not eventgraph.interrupt("Refund 40?"):
            return "Declined."
        result = {"find_order": find_order, "refund": refund}[call.name](**call.arguments)
        chat += [said, Message("tool", json.dumps(result), tool_call_id=call.id, name=call.name)]
    return said.content


def build(path):
    with Engine(support, path, durability="normal") as engine:
        for thread in ("ticket-1", "ticket-2", "ticket-3"):
            engine.run({"ticket": "My kettle from order A-17 arrived broken."}, thread=thread)
            if thread != "ticket-2":
                engine.resume(thread, True)
