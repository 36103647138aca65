"""Plays the cases in fixtures/conformance, whose README gives their format and the rules."""

import json
from functools import partial
from pathlib import Path

import eventgraph as eg
from tests.conformance.script import Scripts, condition

FOLDER = Path(__file__).parents[2] / "fixtures" / "conformance"
CASES = [
    json.loads(line)
    for name in ("curated", "generated")
    for line in (FOLDER / f"{name}.jsonl").read_text(encoding="utf-8").splitlines()
]
ERRORS = {
    eg.NodeFailed: "node_failed",
    eg.NoRoute: "no_route",
    eg.UnknownChannel: "unknown_channel",
    eg.UnknownNode: "unknown_node",
    eg.NestedSend: "nested_send",
    eg.InvalidResume: "unknown_interrupt",
    eg.UnknownThread: "unknown_thread",
}


class Conditions(dict):
    def __missing__(self, name):
        return lambda state: condition(name, state.__getitem__)


def build(topology, scripts: Scripts):
    def script(name, spec, state, ctx):
        out = scripts.run(name, spec["do"], state.__getitem__, ctx.interrupt)
        sends = [eg.Send(node, values) for node, values in out["sends"]]
        return eg.Command(update=out["writes"] + out["updates"], goto=out["goto"], sends=sends)

    node_types = {"script": lambda name, spec: partial(script, name, spec)}
    return eg.load_graph(topology, node_types=node_types, conditions=Conditions())


def make_call(engine, call, earlier):
    """`earlier` has what each earlier call returned, or the state that it left if it raised."""
    thread, limit = call.get("thread", "main"), call.get("max_steps", 50)
    match call["op"]:
        case "run":
            return engine.run(call.get("input", {}), thread=thread, max_steps=limit)
        case "resume" if "interrupt" in call:
            number, index = call["interrupt"]
            answers = {earlier[number].interrupts[index].id: call["value"]}
            return engine.resume(thread, answers=answers, max_steps=limit)
        case "resume":
            answer = [call["value"]] if "value" in call else []
            return engine.resume(thread, *answer, max_steps=limit)
        case "recover":
            return engine.recover(thread, max_steps=limit)
        case "fork":
            at = earlier[call["at"]].checkpoint_id if "at" in call else None
            return engine.fork(thread, at=at, to=call["to"])
        case "update_state":
            return engine.update_state(thread, call["values"])
    raise ValueError(call["op"])


def observe(result):
    """A result, in the words of a case's `expect`."""
    if isinstance(result, eg.EventgraphError):
        return {"error": ERRORS[type(result)], "node": result.node}
    if isinstance(result, eg.ThreadState):
        channels = {
            k: {"value": v, "version": result.versions[k]} for k, v in result.values.items()
        }
        return {"channels": channels, "global_version": result.global_version}
    return {
        **result.output,
        **result.output.get("_eventgraph", {}),
        "status": result.status,
        "execution_trace": result.execution_trace,
        "pause": result.breakpoint or "node",
        "interrupt_node": result.interrupt_node,
        "interrupt_value": result.interrupt_value,
        "interrupts": [{"node": each.node, "value": each.value} for each in result.interrupts],
    }
