"""One log with mail, queues, memory, files, HTTP, a subagent and a hosted app, under every tool."""

import shutil
from dataclasses import field, make_dataclass
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest
from click.testing import CliRunner

import eventgraph
from eventgraph import Engine, Log, Usage, Worker, debug, memory, receive, workflow
from eventgraph.cli import main
from eventgraph.integrations.http import client
from eventgraph.integrations.langgraph import Saver, host
from tests.integrations.langgraph_apps import approving_chat, on
from tests.models.servers import ModelServer, whole
from tests.stores import events_text
from tests.together.lives import assert_replays
from tests.tui.driving import using

SECRET = "sk-live-81xWv47"
HOLDERS = {"metadata", "submitted", "resumed", "mail", "enqueued", "files", "upgraded"}
"""The types of event here that hold the secret, beside those of any graph."""
OTHERS = {"received", "dequeued", "cancel", "drew", "spent", "workspace", "rewound", "restored"}


def office(http, url, *, ticket_has_id=True):
    new = [("id", str, field(default_factory=lambda: uuid4().hex))] if ticket_has_id else []
    Ticket = make_dataclass("Ticket", [("text", str), *new])

    @workflow(name="clerk", timeout=60)  # So it runs as a child thread.
    def clerk(topic: str) -> str:
        return receive(topic)

    @eventgraph.step(name="file", repeatable=True)
    def file(text: str) -> Ticket:
        ctx = eventgraph.current_context()
        (ctx.workspace / "ticket.txt").write_text(text)
        ctx.add_usage(Usage(3, 4))
        return Ticket(text)

    @workflow(name="office")
    def run(user: str) -> str:
        eventgraph.now()
        ticket = file(user)
        memory.put(("users", user), user, clerk(f"from {user}"))
        page = http.post(f"{url}/pages", json={"user": user}).json()["page"]
        return f"{ticket.text} {page} {receive(f'for {user}')} {memory.get(('users', user), user)}"

    return run


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The log's file, and the graph of each thread that an engine runs."""
    folder = tmp_path_factory.mktemp("everything")
    (project := folder / "project").mkdir()
    input, noted = {"user": SECRET}, {"note": SECRET}
    with (
        Log(folder / "runs.db", durability="normal") as log,
        ModelServer(otherwise=whole({"page": SECRET})) as server,
        client(verify=False) as http,
    ):
        graph, hosted = office(http, server.url), host(approving_chat().compile(), name="chat")
        log.limit("desk", concurrency=1, steps="file")
        log.schedule("daily", "office", cron="0 0 1 1 *", input=input, metadata=noted)
        log.pause_schedule("daily")
        with Engine(office(http, server.url, ticket_has_id=False), log) as engine:
            engine.submit(input, thread="office", workspace=project, metadata=noted, details=noted)
            engine.resume("office")
        with Engine(graph, log) as engine:
            engine.submit(input, thread="office", if_busy="enqueue", key=f"a {SECRET}")
            log.cancel("office", run=engine.submit(input, thread="office", if_busy="enqueue").run)
            for number, topic in enumerate(["from", "for"] * 2):
                log.send("office", SECRET, f"{topic} {SECRET}", key=f"evt_{number}")
            engine.submit_resume("office", details=noted)
            Worker(engine).run(drain=True)
            debug.rewind(log, "office", 0)
            log.send("office", SECRET, f"from {SECRET}")
            assert engine.run(input, thread="office").status == "sleeping"
        with Engine(hosted, log) as engine:
            engine.resume(engine.run({"messages": SECRET}, thread="hosted"), SECRET)
        saved = approving_chat().compile(checkpointer=Saver(log))
        saved.invoke({"messages": SECRET}, on("saved"))
        debug.backup(log, folder / "backup.db")
        yield folder / "backup.db", {"office": graph, "hosted": hosted}


@pytest.fixture
def log(built, db):
    shutil.copy(built[0], db)
    with Log(db, durability="normal") as log:
        yield log


def file_bytes(db):
    return b"".join(path.read_bytes() for path in db.parent.glob(f"{db.name}*"))


def test_a_backup_has_all_of_it_and_search_finds_it(built, log):
    assert {entry.event.type for entry in log.events("office")} >= HOLDERS | OTHERS
    assert debug.verify(log).ok
    assert log.memory.get(("users", SECRET), SECRET) == SECRET
    assert [each.name for each in (*log.schedules(), *log.limits())] == ["daily", "desk"]
    hits = debug.search(log, SECRET, limit=None)
    assert {hit.type for hit in hits} >= HOLDERS
    assert {hit.thread for hit in hits} >= {"office", "hosted", "saved"}
    assert [hit.type for hit in debug.search(log, "evt_2")] == ["mail"]
    for thread, graph in built[1].items():
        assert_replays(graph, log, thread)


def test_exports_replay_and_go_on_in_another_log(built, log, tmp_path, location):
    with Log(location.replace("runs.db", "other.db"), durability="normal") as other:
        for thread in "office", "hosted", "saved":
            debug.export_thread(log, thread, path := tmp_path / f"{thread}.jsonl")
            debug.import_thread(other, path)
            assert events_text(other, thread) == events_text(log, thread)
        assert_replays(built[1]["office"], tmp_path / "office.jsonl", "office")
        assert dict(other.files("office")) == {"ticket.txt": SECRET.encode()}

        other.send("office", "at last", f"for {SECRET}")
        with Engine(built[1]["office"], other) as engine:
            assert engine.resume("office").values["result"].split()[2:4] == ["at", "last"]
        assert "reseeded" in {entry.event.type for entry in other.events("office")}
        assert debug.verify(other).ok


def test_redaction_leaves_no_trace_and_threads_that_replay_and_go_on(built, log, db):
    debug.search(log, SECRET)
    log.memory.search(("users",), SECRET)
    assert debug.redact(log, SECRET).erased
    assert SECRET.encode() not in file_bytes(db)
    assert debug.verify(log).ok
    for thread, graph in built[1].items():
        assert_replays(graph, log, thread)

    log.send("office", "at last", "for [REDACTED]")
    with Engine(built[1]["office"], log) as engine:
        assert "at last" in engine.resume("office").values["result"]


def test_pruning_leaves_only_what_belongs_to_no_thread(log, db):
    log.remove_schedule("daily")
    log.memory.delete(("users", SECRET), SECRET)
    statuses = {info.status for info in log.threads()}
    debug.prune(log, before=datetime.now(UTC) + timedelta(days=1), statuses=statuses)
    assert log.threads() == []
    assert SECRET.encode() not in file_bytes(db)
    assert debug.verify(log).ok


def test_the_reading_commands_show_every_thread(log, db):
    def printed(*arguments):
        done = CliRunner().invoke(main, [*arguments, "--db", str(db)])
        assert done.exit_code == 0, (arguments, done.output)
        return done.stdout

    for command in "threads", "inbox", "triage", "stats", "schedules", "limits":
        printed(command)
    for info in log.threads():
        for command in "show", "tasks", "history", "runs", "why", "diff", "draw", "stats", "media":
            printed(command, info.thread)
        types = {entry.event.type for entry in log.events(info.thread)}
        assert types <= set(printed("events", info.thread).split())


@pytest.mark.long
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_tui_shows_each_type_of_event_in_each_tab(log, db, anyio_backend):
    async with using(db, read_only=True) as user:
        for thread in "office", "hosted", "saved":
            await user.go_to(thread)
            for type, position in {e.event.type: e.position for e in log.events(thread)}.items():
                if type in HOLDERS | OTHERS | {"extension"}:
                    await user.go_to(f"#{position}")
                    for tab in "osdbtpLe":
                        await user.press(tab)
                        await user.sees(thread)
                    await user.sees(type)
