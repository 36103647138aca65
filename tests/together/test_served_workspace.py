"""A workflow that edits a folder, driven over HTTP."""

from contextlib import contextmanager
from pathlib import Path

import eventgraph
from eventgraph import Engine, Log, debug
from eventgraph.serve import AgentServer
from tests.serve.serving import TOKEN, sdk, serving
from tests.together.lives import answer_to, assert_replays, killed_lives, pay, payments, with_kills


@eventgraph.step(repeatable=True)
def write(name: str, text: str) -> None:
    (eventgraph.current_context().workspace / name).write_text(text)


@eventgraph.workflow(name="publish")
def publish(text: str, folder: str) -> str:
    write("draft.txt", text)
    if eventgraph.interrupt("Publish?"):
        write("final.txt", text)
    return pay(folder)


@contextmanager
def served(location, thread, folder):
    """No request can choose a folder, so the server's owner submits the thread's first run."""
    (workspace := Path(folder, thread)).mkdir(exist_ok=True)
    with Engine(publish, location, durability="normal") as engine:
        if not engine.log.threads(name_contains=thread):
            input = {"text": "one", "folder": str(folder)}
            engine.submit(input, thread=thread, workspace=workspace)
        with serving(AgentServer(publish, log=engine.log, token=TOKEN)) as url, sdk(url) as client:
            yield engine.log, client


def see_through(log, client, thread, folder):
    while (state := log.wait(thread, timeout=60)).interrupts:
        answers = {each.id: answer_to(each, folder) for each in state.interrupts}
        client.runs.wait(thread, "publish", command={"resume": answers})
    assert client.threads.get_state(thread)["values"]["result"] == "paid"


def life(location, thread, folder):
    with served(location, thread, folder) as (log, client):
        if log.state(thread).status == "safe_point":  # A fork waits until it is asked to go on.
            client.runs.wait(thread, "publish")
        see_through(log, client, thread, folder)


def on_disk(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@with_kills(6)
def test_the_next_server_finishes_the_run_in_its_folder(location, moments, tmp_path):
    for thread in killed_lives(life, location, tmp_path, moments):
        with Log(location) as log:
            files, folder = {"draft.txt": b"one", "final.txt": b"one"}, log.state(thread).workspace
            assert dict(log.files(thread)) == on_disk(folder) == files
            assert (Path(folder) == tmp_path / thread) != thread.startswith("fork")
            assert payments(tmp_path, thread) == 1
            assert_replays(publish, log, thread)
    with Log(location) as log:
        assert debug.verify(log).ok


def test_a_copy_works_in_a_folder_of_its_own(location, tmp_path):
    with served(location, "t", tmp_path) as (log, client):
        log.wait("t", timeout=60)
        client.threads.copy("t")
        [copy] = log.threads(forked_from="t")
        see_through(log, client, copy.thread, tmp_path)
        assert on_disk(log.state(copy.thread).workspace).keys() == {"draft.txt", "final.txt"}
        assert on_disk(tmp_path / "t").keys() == {"draft.txt"}


def test_going_back_takes_the_files_along_and_keeps_a_persons_edits(db, tmp_path):
    def turn(text, **more):
        return client.runs.wait("t", "publish", input={"text": text, "folder": folder}, **more)

    folder = str(tmp_path)
    with served(db, "t", tmp_path) as (log, client):
        see_through(log, client, "t", tmp_path)
        first = client.threads.get_state("t")["checkpoint"]
        turn("two")
        see_through(log, client, "t", tmp_path)
        (tmp_path / "t" / "mine.txt").write_text("by hand")

        turn("three", checkpoint=first)
        files = {"draft.txt": b"three", "final.txt": b"one", "mine.txt": b"by hand"}
        assert on_disk(tmp_path / "t") == files

        run = client.runs.list("t")[0]["run_id"]
        client.runs.cancel("t", run, action="rollback")
        assert on_disk(tmp_path / "t") == files | {"draft.txt": b"one"}
        assert client.threads.get_state("t")["values"]["text"] == "one"
