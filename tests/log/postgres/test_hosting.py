"""A server as others run it: behind a pooler, and with time-outs that a session inherits."""

import shutil
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from eventgraph import Engine, Log, StorageError
from tests.engines import chain
from tests.postgres import as_ordinary_user, free_port
from tests.processes import running
from tests.stores import sql, store_of
from tests.waiting import until

PGBOUNCER = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
needs_pgbouncer = pytest.mark.skipif(not PGBOUNCER, reason="needs: apt-get install pgbouncer")


@contextmanager
def pooled(server, **settings):
    """The URL of the database "runs" through a PgBouncer of its own."""
    port = free_port()
    settings |= {"listen_addr": "127.0.0.1", "listen_port": port, "unix_socket_dir": ""}
    lines = [
        "[databases]",
        f"runs = host=127.0.0.1 port={server.port} user=tester password={server.password}",
        "[pgbouncer]\nauth_type = any",
        *(f"{name} = {value}" for name, value in settings.items()),
    ]

    def is_listening():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        Path(folder, "pool.ini").write_text("\n".join(lines) + "\n")
        with running([PGBOUNCER, "-q", "pool.ini"], cwd=folder, **as_ordinary_user()):
            until(is_listening)
            yield f"postgresql://tester@127.0.0.1:{port}/runs?sslmode=disable"


@needs_pgbouncer
@pytest.mark.parametrize("readonly", [False, True])
@pytest.mark.parametrize(
    ("mode", "round_robin"), [("transaction", 0), ("transaction", 1), ("statement", 0)]
)
def test_a_pooler_that_shares_sessions_is_refused_unchanged(
    mode, round_robin, readonly, postgres_server, url
):
    import psycopg

    settings = "SELECT current_setting('search_path'), current_setting('transaction_read_only')"
    with pooled(postgres_server, pool_mode=mode, server_round_robin=round_robin) as shared:
        if round_robin:  # So that the pool has two sessions to hand out in turn.
            with psycopg.connect(shared) as one, psycopg.connect(shared) as two:
                one.execute("SELECT"), two.execute("SELECT")
        with pytest.raises(StorageError, match="pool in session mode"):
            Log(shared, readonly=readonly)
        with psycopg.connect(shared, autocommit=True) as other:
            for _ in range(2):
                assert other.execute(settings).fetchone() == ('"$user", public', "off")


@needs_pgbouncer
def test_a_pooler_in_session_mode_keeps_a_claim(postgres_server, url):
    def look(state):
        with Log(shared, readonly=True) as log:
            return {"x": log.state("t").status.value}

    with (
        pooled(postgres_server, pool_mode="session") as shared,
        Engine(chain(a=look), shared) as engine,
    ):
        assert engine.run(thread="t").values["x"] == "running"


def test_inherited_time_outs_cut_no_wait_and_no_transaction_short(postgres_server, url):
    names = "statement_timeout", "idle_in_transaction_session_timeout", "lock_timeout"
    impatient = f"{url}?options=" + "%20".join(f"-c{name}%3D500" for name in names)
    waiting = """
        SELECT FROM pg_stat_activity
        WHERE wait_event_type = 'Lock' AND now() - query_start > interval '0.7 s'
    """
    with (
        Engine(chain(a=lambda state: None), impatient) as engine,
        Log(impatient) as holder,
        ThreadPoolExecutor(1) as pool,
    ):
        with store_of(holder).edit():
            run = pool.submit(engine.run)
            until(lambda: run.done() or sql(url, waiting))
        assert run.result().status == "completed"
