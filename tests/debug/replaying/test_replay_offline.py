"""Code outside effects cannot act on the world in a replay, and the rest of the process can."""

import asyncio
import gc
import http.client
import json
import logging
import multiprocessing
import os
import shutil
import socket
import sqlite3
import ssl
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path

import httpx
import pytest

from eventgraph import END, Channel, Engine, Log
from eventgraph.debug import replay
from tests.engines import chain


def nothing(_state):
    return None


def replayed(node, **options):
    """The report on a thread whose node did nothing, and is `node` today."""
    with Engine(chain(a=nothing), ":memory:") as engine:
        engine.run(thread="t")
        return replay(chain(a=(node, options)), engine.log, "t")


def doing(act, *arguments):
    def node(_state):
        act(*arguments)

    return node


def swallowing(act, *arguments):
    def node(_state):
        with suppress(BaseException):
            act(*arguments)

    return node


def assert_refused(report, function=None, offset=0):
    """`offset` is how far the line that acts is below the first line of `function`."""
    assert (report.ok, report.divergence and report.divergence.kind) == (False, "offline"), report
    assert isinstance(report.error, PermissionError)
    line = f"{function.__code__.co_firstlineno + offset}." if function else ""
    assert f"at {__file__}:{line}" in str(report)


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


@pytest.fixture
def address(listener):
    """Of a server that nothing may have reached by the end of the test."""
    yield listener.getsockname()
    assert connections(listener) == 0


def connections(listener):
    count = 0
    with suppress(BlockingIOError):
        while True:
            listener.accept()[0].close()
            count += 1
    return count


def connect(address):
    socket.create_connection(address).close()


def on_socket(method, *arguments, **kind):
    with socket.socket(**kind) as sock:
        getattr(sock, method)(*arguments)


def test_what_the_run_did_is_not_done_again(open_engine, location, listener):
    graph = chain(a=nothing, b=doing(connect, listener.getsockname()))
    engine = open_engine(graph, location)
    engine.run(thread="t")
    assert connections(listener) == 1
    for source in (engine.log, location):
        report = replay(graph, source, "t")
        assert_refused(report, connect, 1)
        assert (report.divergence.step, report.divergence.node) == (2, "b")
        assert report.divergence.replayed == "socket.create_connection(address).close()"
    assert connections(listener) == 0
    engine.run(thread="afterwards")
    assert connections(listener) == 1


NETWORK = {
    "connect": lambda address: on_socket("connect", address),
    "connect_ex": lambda address: on_socket("connect_ex", address),
    "listen": lambda address: on_socket("bind", ("127.0.0.1", 0)),
    "getaddrinfo": lambda address: socket.getaddrinfo("localhost", 80),
    "gethostbyname": lambda address: socket.gethostbyname("localhost"),
    "gethostbyaddr": lambda address: socket.gethostbyaddr("127.0.0.1"),
    "getnameinfo": lambda address: socket.getnameinfo(address, socket.NI_NUMERICHOST),
    "http.client": lambda address: http.client.HTTPConnection(*address).request("GET", "/"),
    "httpx": lambda address: httpx.get("http://{}:{}".format(*address), trust_env=False),
    "asyncio.run": lambda address: asyncio.run(asyncio.open_connection(*address)),
}


@pytest.mark.parametrize("node_of", [doing, swallowing])
@pytest.mark.parametrize("act", NETWORK)
def test_the_network(act, node_of, address):
    assert_refused(replayed(node_of(NETWORK[act], address)))


def test_datagrams_and_unix_sockets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for family, name in [(socket.AF_INET, ("127.0.0.1", 0)), (socket.AF_UNIX, "socket")]:
        with (
            socket.socket(family, socket.SOCK_DGRAM) as receiver,
            socket.socket(family, socket.SOCK_DGRAM) as sender,
        ):
            receiver.bind(name)
            to = receiver.getsockname()
            assert_refused(replayed(doing(sender.sendto, b"x", to)))
            assert_refused(replayed(doing(sender.sendmsg, [b"x"], [], 0, to)))
            sender.connect(to)
            assert_refused(replayed(doing(sender.send, b"x")))
            sender.send(b"first")
            assert receiver.recv(9) == b"first"


def test_a_connection_that_was_open_before(listener):
    with socket.create_connection(listener.getsockname()) as client, listener.accept()[0] as peer:
        peer.sendall(b"kept")
        for act, argument in [("send", b"x"), ("sendall", b"x"), ("sendmsg", [b"x"]), ("recv", 4)]:
            assert_refused(replayed(lambda _, a=act, b=argument: getattr(client, a)(b) and None))
        client.sendall(b"first")
        assert (peer.recv(9), client.recv(9)) == (b"first", b"kept")
        with ssl.create_default_context().wrap_socket(
            client.dup(), server_hostname="localhost", do_handshake_on_connect=False
        ) as secure:
            secure.setblocking(False)
            assert_refused(replayed(lambda _: secure.sendall(b"x")))


def test_a_loop_that_retries_until_the_server_answers_ends(address):
    def node(_state):
        for _ in range(1000):
            with suppress(Exception):
                tries.append(1)
                connect(address)

    tries = []
    assert_refused(replayed(node), connect, 1)
    assert len(tries) == 2


def test_async_nodes_and_their_tasks(address):
    async def direct(_state):
        await asyncio.open_connection(*address)

    async def in_a_task(_state):
        await asyncio.gather(asyncio.open_connection(*address), return_exceptions=True)

    async def on_a_thread(_state):
        await asyncio.to_thread(socket.create_connection, address)

    async def in_an_executor(_state):
        await asyncio.get_running_loop().run_in_executor(None, socket.create_connection, address)

    async def by_httpx(_state):
        await httpx.AsyncClient(trust_env=False).get("http://localhost:{1}".format(*address))

    async def from_a_loop(node):
        return replayed(node)

    for node in (direct, in_a_task, on_a_thread, in_an_executor, by_httpx):
        assert_refused(replayed(node), node, 1)
        assert_refused(asyncio.run(from_a_loop(node)), node, 1)
    assert_refused(replayed(lambda state: direct(state)), direct, 1)


def test_conditions_reducers_and_remote_nodes(address):
    def graph(in_reducer=nothing, in_condition=nothing):
        channel = Channel(reducer=lambda old, new: in_reducer(old) or new)
        graph = chain({"x": channel}, a=lambda state: {"x": 1})
        graph.add_conditional_edges("a", lambda state: in_condition(state) or END)
        return graph

    with Engine(graph(), ":memory:") as engine:
        engine.run(thread="t")
        for act in (doing(connect, address), swallowing(connect, address)):
            assert_refused(replay(graph(in_reducer=act), engine.log, "t"), connect, 1)
            assert_refused(replay(graph(in_condition=act), engine.log, "t"), connect, 1)
    assert_refused(replayed(doing(connect, address), remote=True), connect, 1)


def test_threads_that_a_node_starts(address):
    def unjoined(_state):
        threading.Timer(0.05, socket.create_connection, [address]).start()

    def nested(_state):
        thread = threading.Thread(target=unjoined, args=[None])
        thread.start()
        thread.join()

    assert_refused(replayed(unjoined), unjoined, 1)
    assert_refused(replayed(nested), unjoined, 1)


def test_a_thread_that_outlives_the_replay_stays_offline(address, monkeypatch, capsys):
    monkeypatch.setattr("eventgraph.debug.replaying.offline.LEFT_RUNNING_WAIT_S", 0)
    go = threading.Event()
    thread = threading.Thread(target=lambda: go.wait() and connect(address))
    report = replayed(doing(thread.start))
    go.set()
    thread.join()
    assert report.skipped == ["step 1, node 'a': the rest of a thread that it left running."]
    assert "outside an effect" in capsys.readouterr().err


@pytest.mark.parametrize("was_used", [False, True])
def test_a_shared_pool_is_offline_only_for_the_replays_jobs(was_used, listener):
    address = listener.getsockname()
    with ThreadPoolExecutor(1) as executor, ThreadPool(1) as pool:
        if was_used:
            executor.submit(int).result()
        for act in (
            lambda: executor.submit(connect, address),
            lambda: list(executor.map(connect, [address] * 3)),
            lambda: executor.submit(int).add_done_callback(lambda _: connect(address)),
            lambda: pool.map(connect, [address] * 3),
            lambda: pool.apply(func=connect, args=[address]),
            lambda: pool.apply_async(int, callback=lambda _: connect(address)),
        ):
            assert_refused(replayed(doing(act)), connect, 1)
        assert connections(listener) == 0
        executor.submit(connect, address).result()
        pool.apply(connect, [address])
    assert connections(listener) == 2


def test_a_pool_that_a_node_makes_serves_others_afterwards(listener):
    pools = []
    report = replayed(doing(lambda: pools.append(ThreadPool(1))))
    with pools[0] as pool:
        pool.apply(connect, [listener.getsockname()])
    assert (report.ok, report.skipped, connections(listener)) == (True, [], 1)


def test_a_pools_initializer(address):
    def node(_state):
        with ThreadPoolExecutor(1, initializer=connect, initargs=[address]) as pool:
            pool.submit(int).result()

    assert_refused(replayed(node), connect, 1)


def in_process(method, marker):
    process = multiprocessing.get_context(method).Process(target=marker.touch)
    process.start()
    process.join()


PROGRAMS = {
    "run": lambda marker: subprocess.run(["touch", marker], check=True),
    "system": lambda marker: os.system(f"touch {marker}"),
    "popen": lambda marker: os.popen(f"touch {marker}").close(),
    "spawn": lambda marker: os.spawnlp(os.P_WAIT, "touch", "touch", marker),
    "posix_spawn": lambda marker: os.posix_spawnp("touch", ["touch", marker], os.environ),
    "exec": lambda marker: os.execv(marker, ["absent"]),
    "fork": lambda marker: os.fork() or os._exit(0),
    "asyncio": lambda marker: asyncio.run(asyncio.create_subprocess_exec("touch", marker)),
    "process by fork": lambda marker: in_process("fork", marker),
    "process by spawn": lambda marker: in_process("spawn", marker),
    "process by forkserver": lambda marker: in_process("forkserver", marker),
}


@pytest.mark.parametrize("act", PROGRAMS)
def test_programs(act, tmp_path):
    assert_refused(replayed(swallowing(PROGRAMS[act], tmp_path / "ran")))
    assert not (tmp_path / "ran").exists()


def test_processes_that_were_running_before(tmp_path):
    marker, spawning = tmp_path / "ran", multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawning) as executor, spawning.Pool(1) as pool:
        executor.submit(int).result()
        assert_refused(replayed(lambda _: executor.submit(marker.touch).result()))
        assert_refused(replayed(lambda _: pool.apply(marker.touch)))
    assert not marker.exists()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as program:
        assert_refused(replayed(doing(program.kill)))
    assert program.returncode == 0


def through_a_link(file):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "link").symlink_to(file)
        Path(folder, "link").write_text("new")


FILES = {
    "write": lambda file: file.write_text("new"),
    "append": lambda file: file.open("a").close(),
    "update": lambda file: file.open("r+b").close(),
    "create": lambda file: file.with_name("new").touch(),
    "delete": lambda file: file.unlink(),
    "rename": lambda file: file.rename(file.with_name("new")),
    "truncate": lambda file: os.truncate(file, 0),
    "chmod": lambda file: file.chmod(0o400),
    "mkdir": lambda file: file.with_name("new").mkdir(),
    "rmtree": lambda file: shutil.rmtree(file.parent, ignore_errors=True),
    "copy": lambda file: shutil.copy(file, file.with_name("new")),
    "symlink": lambda file: file.with_name("new").symlink_to(file),
    "temporary file beside it": lambda file: tempfile.mkstemp(dir=file.parent),
    "through a link": through_a_link,
    "sqlite3": lambda file: sqlite3.connect(file.with_name("new")).close(),
}


@pytest.mark.parametrize("act", FILES)
def test_files(act, tmp_path, monkeypatch):
    (folder := tmp_path / "kept").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (file := folder / "file").write_text("old")
    mode = file.stat().st_mode
    assert_refused(replayed(swallowing(FILES[act], file)))
    assert (list(folder.iterdir()), file.read_text(), file.stat().st_mode) == ([file], "old", mode)


def test_what_harms_nothing_is_allowed(tmp_path, monkeypatch):
    (tmp_path / "imported_in_a_replay.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    handler = logging.FileHandler(tmp_path / "notes.log", delay=True)

    async def node(_state):
        __import__("imported_in_a_replay")
        Path(__file__).read_text()
        Path(os.devnull).write_text("x")
        tmp_path.mkdir(exist_ok=True)
        handler.handle(logging.makeLogRecord({"msg": "noted"}))
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "a/b").mkdir(parents=True)
            Path(shutil.copy(__file__, Path(folder, "a/b"))).rename(Path(folder, "a/c"))
        with tempfile.TemporaryFile() as unnamed, tempfile.NamedTemporaryFile() as named:
            unnamed.write(b"x"), named.write(b"x")
        sqlite3.connect(":memory:").close()
        await asyncio.to_thread(asyncio.run, asyncio.sleep(0))
        with Engine(chain(a=nothing), ":memory:") as engine:
            engine.run()

    with closing(handler):
        report = replayed(node)
    assert (report.ok, report.skipped) == (True, []), report
    assert (tmp_path / "notes.log").read_text() == "noted\n"


def test_a_module_of_the_users_is_offline_as_it_loads(tmp_path, monkeypatch):
    (script := tmp_path / "acts_as_it_loads.py").write_text("open(__file__, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    assert f"at {script}:1." in str(replayed(doing(__import__, script.stem)))


def test_the_line_of_a_program_that_is_installed(tmp_path, address):
    names, file = {}, str(tmp_path / "site-packages/app.py")
    source = f"import socket\ndef node(state):\n    socket.create_connection({address})"
    exec(compile(source, file, "exec"), names)
    assert f"at {file}:3." in str(replayed(names["node"]))


def test_the_garbage_of_other_code_is_still_finalized(tmp_path):
    class Holder:
        def __del__(self):
            (tmp_path / "finalized").touch()

    kept = [Holder()]
    kept[0].cycle = kept[0]
    assert replayed(doing(lambda: (kept.clear(), gc.collect()))).ok
    assert (tmp_path / "finalized").exists()


def test_a_node_may_read_a_log_and_not_write_it(open_engine, location):
    ran = []
    engine = open_engine(chain(a=doing(ran.append, 1)), location)
    engine.run(thread="t")
    assert replayed(doing(engine.state, "t")).ok
    assert replayed(doing(lambda: Log(location, readonly=True).close())).ok
    with Engine(chain(a=doing(ran.append, 1)), engine.log) as other:
        for act in (
            other.run,
            other.submit,
            lambda: other.fork("t"),
            lambda: other.log.delete("t"),
        ):
            assert_refused(replayed(doing(act)))
        assert ([info.thread for info in other.log.threads()], ran) == (["t"], [1])
        assert other.run(thread="u").status == "completed"


def test_a_nodes_own_use_of_postgres(url):
    import psycopg

    async def connects(_state):
        await psycopg.AsyncConnection.connect(url)

    with psycopg.connect(url, autocommit=True) as connection:
        assert_refused(replayed(doing(connection.execute, "CREATE TABLE made ()")))
        assert_refused(replayed(doing(psycopg.connect, url)))
        assert_refused(replayed(connects), connects, 1)
        connection.execute("CREATE TABLE made ()")


def test_another_engine_runs_for_real_meanwhile(open_engine, location, listener, tmp_path):
    def act(_state):
        connect(listener.getsockname())
        subprocess.run(["touch", tmp_path / "ran"], check=True)

    replaying, done = threading.Event(), threading.Event()
    engine = open_engine(chain(a=(act, {"timeout": 60})), location)
    with ThreadPoolExecutor(1) as pool:
        report = pool.submit(replayed, doing(lambda: (replaying.set(), done.wait())))
        replaying.wait()
        try:
            assert engine.run().status == "completed"
        finally:
            done.set()
        assert report.result().ok
    assert (connections(listener), (tmp_path / "ran").exists()) == (1, True)


def test_the_command_and_that_nothing_is_installed_before_a_replay(tmp_path):
    (tmp_path / "app.py").write_text(
        "import socket, subprocess\n"
        "from eventgraph import START, Channel, Graph\n"
        "from eventgraph.debug import replay\n"
        "assert 'send' not in vars(socket.socket)\n"
        "graph = Graph({'x': Channel()})\n"
        "graph.add_node('a', lambda state: subprocess.call(['touch', 'ran']) or None)\n"
        "graph.add_edge(START, 'a')\n"
    )

    def command(*arguments):
        line = [sys.executable, "-m", "eventgraph", *arguments]
        return subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=False)

    assert command("run", "app.py:graph", "--thread", "t").returncode == 0
    (tmp_path / "ran").unlink()
    done = command("replay", "app.py:graph", "t", "--json")
    found = json.loads(done.stdout)["divergence"]
    assert (done.returncode, done.stderr, found["kind"]) == (1, "", "offline")
    assert "starts the program 'touch'" in found["summary"]
    assert "app.py:6." in found["summary"]
    assert not (tmp_path / "ran").exists()
