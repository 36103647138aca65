"""How fixtures/format-2 was made: `python -m tests.format_2.record FOLDER`.

The same calls are made on a file and on PostgreSQL. The stored files are never made again. A later
format gets a folder of its own.
"""

import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from eventgraph import Engine, Log, NodeFailed, Worker, debug
from eventgraph.integrations.http import client
from eventgraph.integrations.langgraph import Saver, host
from eventgraph.testing import Clock
from tests import postgres
from tests.format_2 import program
from tests.format_2.reading import EXPORTED, facts
from tests.models.servers import ModelServer, Says, whole
from tests.processes import ROOT, calling
from tests.stores import frequent_snapshots, snapshot_with_every_commit, sql


def record(location, scratch):
    """Gives what the log then reads as."""
    with Log(location) as log:
        for part in PARTS:
            (folder := scratch / part.__name__).mkdir()
            part(log, folder)
        with calling(program.run_and_stop, location) as runner:
            runner.stdout.readline()
            log.send("crashed", "held", "late")
        # Tracebacks and workspaces name these folders.
        for path in scratch.parent, sys.prefix, sys.base_prefix, ROOT:
            debug.redact(log, str(path))
        return facts(log)


def orders(log, folder):
    given = {"terms": program.PAGE[:400], "text": program.PAGE[:400], "notes": ["new"]}
    with Engine(program.order_graph(quotes_have_ids=False), log) as engine:
        with suppress(NodeFailed):
            engine.run(given, thread="order", workspace=folder, context="fail", metadata={"a": 1})
        engine.recover("order", fresh=["charge"], context="ok")
        log.send("order", "paid", "payments", key="evt_1")
        engine.resume("order", context="ok")
        engine.resume("order", {"price": 6}, context="ok")
    with Engine(program.order_graph(), log) as engine:
        log.cancel("order")
        engine.recover("order", context="ok")
        engine.update_state("order", {"terms": "Net 30.", "notes": ["edited"]})
        engine.fork("order", to="order, paused")
        (question,) = engine.state("order").interrupts
        engine.submit_resume("order", answers={question.id: "yes"}, details={"by": "Ada"})
        Worker(engine, context="ok").run(drain=True)


def values(log, _folder):
    with Engine(program.shelf_graph(), log) as engine:
        engine.run(program.VALUES, thread="shelf")
        for _ in range(2):
            engine.run(thread="shelf")
    with snapshot_with_every_commit(), Engine(program.diary_graph(), log) as engine:
        for _ in range(3):
            engine.run(thread="diary")


def batches(log, _folder):
    with Engine(program.batch_graph(None), log) as engine:
        for thread in "skipped", "failed":
            with suppress(NodeFailed):
                engine.run(thread=thread)
        engine.recover("skipped", skip="failed")
    with Engine(program.foreman_graph(), log) as engine:
        engine.run(thread="foreman")
        debug.what_if(engine, "foreman", to="foreman, again")
    with Engine(program.slip_graph(), log) as engine, suppress(NodeFailed):
        engine.run(thread="slip")


def forks(log, folder):
    with Engine(program.gate_graph(), log) as engine:
        engine.run({"item": 0}, thread="gate")
        debug.what_if(engine, "gate", values={"item": 1}, to="gate, shut")
        debug.what_if(engine, "gate", values={"item": 2}, to="gate, open")
        first = next(iter(log.effects("gate")))
        at = f"gate@{first.position + 1}"
        effects = {"a": "live", "b": "held", "c": "recorded", "d": {"result": 1}}
        debug.what_if(engine, "gate", at=at, result="heavy", effects=effects, to="gate, stubbed")
        engine.fork("gate", at=0, to="gone")
        debug.export_thread(log, "gone", folder / "gone.jsonl")
        log.delete("gone")
        for name in "imported", "waiting copy":
            debug.import_thread(log, folder / "gone.jsonl", to=name)
        engine.resume("imported")


def posts(log, _folder):
    def post(ctx):
        if ctx.step > 1:
            return
        sender = Engine(graph, log)
        more = {"priority": 2, "key": "second", "details": {"by": "Ada"}}
        sender.submit({"item": 2}, thread="counter", if_busy="enqueue", **more)
        sender.submit({"done": "steered"}, thread="counter", if_busy="steer")
        log.cancel("counter", run=sender.submit(thread="counter", if_busy="enqueue").run)
        log.send("counter", {"unread": True})
        log.set_metadata("counter", {"desk": 4})

    with Engine(graph := program.counter_graph(post), log) as engine:
        engine.submit({"item": 1}, thread="counter", priority=5, key="first", details="By hand.")
        Worker(engine).run(drain=True)
    with Engine(program.counter_graph(), log) as engine:
        engine.submit({"item": 1}, thread="cancelled")
        log.cancel("cancelled")
        log.schedule("hourly", "counter", every=3600, input={"item": 9}, thread="ticks")
        with Clock(skip_waits=False) as clock:
            clock.move(3600)
            Worker(engine).run(drain=True)
        engine.submit({"item": 1}, thread="queued")
        engine.submit({"item": 2}, thread="queued", if_busy="enqueue")
    with Engine(program.counter_graph(name="graph"), log) as engine:
        engine.run(thread="unnamed, run")
        engine.submit(thread="unnamed, submitted")
        engine.resume("unnamed, submitted")


def workflows(log, folder):
    log.memory.embed_with(lambda texts: [[1.0, len(text)] for text in texts], model="lengths")
    log.memory.put(("notes",), "purged", "Gone.")
    log.memory.delete(("notes",), "purged")
    log.memory.purge()
    log.memory.put_many(("notes",), {"home": "I live in Lisbon", "old": "Deleted."})
    log.memory.delete(("notes",), "old")
    with Engine(program.shop, log) as engine:
        engine.resume(engine.run({"user": "ada"}, thread="shop"), True)
        engine.run({"user": "ada"}, thread="shop")
    with (
        ModelServer(Says("One."), Says("Two."), whole({"page": "Three."})) as server,
        client(verify=False) as http,
        Engine(program.chatter(http, server.url), log) as engine,
    ):
        engine.run(thread="chatter")
    log.limit("printer", concurrency=1, calls_per_minute=100, steps="print")
    (folder / "link").symlink_to("left")
    with Engine(program.pair_graph(), log) as engine:
        engine.run(thread="pair", workspace=folder)
        debug.rewind(log, "pair", 0)


def agents(log, folder):
    (folder / "logo.bin").write_bytes(b"\0\xff")
    with Engine(program.agent_graph(), log) as engine:
        asked = engine.run({"messages": "Refund both."}, thread="agent", workspace=folder)
        engine.resume(asked, "always")
        debug.what_if(engine, "agent", to="agent, again")
    with Engine(program.critic_graph(), log) as engine:
        engine.run(thread="critic")
    with Engine(host(program.langgraph_app().compile(), name="hosted"), log) as engine:
        engine.run({"messages": "It came broken."}, thread="hosted")
    with Engine(host(program.mail_app().compile(), name="mail"), log) as engine:
        engine.submit({"messages": "Listen."}, thread="hosted, asleep")
        log.send("hosted, asleep", "tea", "orders")
        engine.resume("hosted, asleep")
    saved = program.langgraph_app().compile(checkpointer=Saver(log))
    saved.invoke({"messages": "It came broken."}, {"configurable": {"thread_id": "saved"}})


PARTS = [orders, values, batches, forks, posts, workflows, agents]


def dump(url):
    command = [postgres.binaries() / "pg_dump", "--no-owner", "--rows-per-insert=100", url]
    lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines(True)
    kept = (line for line in lines if not line.startswith((b"--", b"\\")))
    return gzip.compress(b"".join(kept), mtime=0)


def main(target):
    with tempfile.TemporaryDirectory() as name, postgres.Server() as server:
        scratch = Path(name).resolve()
        os.environ["XDG_STATE_HOME"] = str(scratch / "state")
        locations = {"sqlite": str(scratch / "log.db"), "postgres": server.empty_database()}
        for store, location in locations.items():
            (scratch / store).mkdir()
            text = json.dumps(record(location, scratch / store), indent=0)
            (target / f"{store}.json").write_text(text + "\n")
        with Log(locations["sqlite"], readonly=True) as log:
            for thread in EXPORTED:
                debug.export_thread(log, thread, target / f"{thread}.jsonl", overwrite=True)
        sql(locations["sqlite"], "VACUUM")
        shutil.copyfile(locations["sqlite"], target / "log.db")
        (target / "postgres.sql.gz").write_bytes(dump(locations["postgres"]))


if __name__ == "__main__":
    with frequent_snapshots(1024):
        main(Path(sys.argv[1]))
