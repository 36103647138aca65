"""How fixtures/format-1 was made: `python -m tests.format_1.record FOLDER`.

postgres.sql.gz is `pg_dump --rows-per-insert=100` of the same calls, made on a PostgreSQL log.
The stored files are never made again. A later format gets a folder of its own.
"""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

from eventgraph import Engine, Log, NodeFailed, Worker, debug
from eventgraph.strict import Artifact, RecordedProfile, Stepper
from tests.format_1.depot import depot_graph, gate_graph, hosted_graph, hosted_profile, keeper
from tests.format_1.program import PADDING, agent_graph, model, order_graph
from tests.format_1.reading import states
from tests.stores import frequent_snapshots


def record(path):
    with Log(path) as log, Engine(order_graph(), log) as engine:
        for thread in ("completed", "paused", "failed", "crashed", "abandoned", "deleted"):
            engine.run(thread=thread)
        with suppress(NodeFailed):
            engine.resume("completed", "large", update={"total": 1}, context="fail")
        engine.recover("completed", fresh=["label"])
        with suppress(NodeFailed):
            engine.resume("failed", "large", context="fail")
        engine.abandon("abandoned")
        engine.fork("deleted", at=1, to="fork")
        log.delete("deleted")
        engine.submit({"total": 10}, thread="refused")
        Worker(engine).run(drain=True)
        engine.resume("refused")
        engine.submit(thread="submitted")

        profile = RecordedProfile(model(), log)
        with Engine(agent_graph(profile.provider), log) as agent:
            profile.attach(agent, owner="shop", stepper=Stepper())
            agent.run({"messages": f"{PADDING} Refund order 7."}, thread="agent")

        record_depot(log)
        record_gate(log)
        record_hosted(log)

    if not os.fork():
        Engine(order_graph(), path).resume("crashed", "large", context="crash")
    os.wait()
    with Log(path) as log:
        debug.redact(log, str(Path(__file__).parents[2]))  # Tracebacks name this folder.
        debug.export_thread(log, "agent", path.with_name("agent.jsonl"))
        path.with_name("states.json").write_text(json.dumps(states(log), indent=0) + "\n")
    for lock in path.parent.glob("*-owner-*"):
        lock.unlink()


def record_depot(log):
    with Engine(depot_graph(log), log) as engine:
        for thread in ("stalled", "miscounted"):
            keeper(log).run("Open it.", thread=f"vault of {thread}")
            engine.run({"text": PADDING}, thread=thread)
            with suppress(NodeFailed):
                engine.resume(thread, context="fail")
            engine.recover(thread)
            engine.resume(thread, True)
            engine.resume(thread, {"count": -1})
        engine.resume("stalled", {"count": 2}, update={"text": "Counted twice."})


def record_gate(log):
    with Engine(gate_graph("porter"), log) as engine:
        engine.run(thread="turned away")
        engine.run({"text": "Knock."}, thread="renamed")
    with Engine(gate_graph("guard"), log) as engine:
        engine.update_state("renamed", {"text": " Knock."}, renames={"porter": "guard"})


def record_hosted(log):
    profile = hosted_profile(log)
    feed = profile.feed("kiosk", "chat")
    feed.append({"role": "user", "content": "When do you open?"})
    profile.activate("kiosk", feed.epoch(artifacts=[Artifact("role", "Be brief.")]))
    with Engine(hosted_graph(profile.provider), log) as engine:
        profile.attach(engine, owner="kiosk")
        engine.run(thread="settled")
        engine.resume("settled", {"result": {"message": {"role": "assistant", "content": "At 9."}}})
        engine.run(thread="answered")
        engine.run(thread="unsent", interceptors=[debug.reuse_replies(log, "answered")])


if __name__ == "__main__":
    with frequent_snapshots(4096):
        record(Path(sys.argv[1], "log.db"))
