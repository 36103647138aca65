"""A throw-away PostgreSQL server on loopback, for tests, soaks and benchmarks.

with Server() as server:
    url = server.empty_database()
    server.restart()
"""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

_START_TIMEOUT_S = 120


@cache
def binaries():
    """The folder that has `initdb` and `postgres`, or None."""
    folders = [Path(found).resolve().parent for found in [shutil.which("initdb")] if found]
    if shutil.which("pg_config"):
        said = subprocess.run(["pg_config", "--bindir"], capture_output=True, text=True)
        folders += map(Path, said.stdout.splitlines())
    folders += sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    whole = (f for f in folders if (f / "initdb").exists() and (f / "postgres").exists())
    return next(whole, None)


def what_is_missing():
    """Why no server can be started, or None."""
    if not (find_spec("psycopg") and find_spec("psycopg_pool")):
        return "The tests on PostgreSQL need the `postgres` extra."
    if binaries() is None:
        return "The tests on PostgreSQL need its server, as from: apt-get install postgresql"
    return None


class Server:
    """`fsync` is for measurements. Without it, commits still outlive a crash of the server."""

    def __init__(self, *, fsync=False):
        self.password, self._fsync = f"secret-{secrets.token_hex(8)}", fsync
        self._folder = self._process = self.port = None

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="eventgraph-postgres-"))
        try:
            self._create()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_error):
        self.stop(crash=True)
        shutil.rmtree(self._folder, ignore_errors=True)

    def url(self, database="postgres"):
        return f"postgresql://tester:{self.password}@127.0.0.1:{self.port}/{database}"

    def empty_database(self, name="runs"):
        """The URL of that database, which is created, or else rid of its log and its clients."""
        if self.sql("SELECT FROM pg_database WHERE datname = %s", name):
            self.disconnect(name)
            self.sql("DROP SCHEMA IF EXISTS eventgraph CASCADE", database=name)
        else:
            self.sql(f'CREATE DATABASE "{name}"')
        return self.url(name)

    def sql(self, statement, *parameters, database="postgres"):
        import psycopg

        with psycopg.connect(self.url(database), autocommit=True) as connection:
            cursor = connection.execute(statement, parameters or None)
            return [] if cursor.rownumber is None else cursor.fetchall()

    def clients(self, database="runs"):
        """The process ids of the backends that serve that database."""
        sql = "SELECT pid FROM pg_stat_activity WHERE datname = %s AND client_port IS NOT NULL"
        return [pid for (pid,) in self.sql(sql, database)]

    def disconnect(self, database="runs"):
        """Terminate those backends, and wait until they are gone."""
        pids = self.clients(database)
        while pids:
            self.sql("SELECT pg_terminate_backend(pid) FROM unnest(%s::int[]) AS pid", pids)
            pids = [pid for pid in self.clients(database) if pid in pids]

    def start(self):
        """Returns once it takes connections. It keeps its port, and so its URLs."""
        import psycopg

        if self._process:
            return
        self.port = self.port or free_port()
        settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            "fsync": "on" if self._fsync else "off",
        }
        command = [binaries() / "postgres", "-D", "data"]
        command += [f"--{name}={value}" for name, value in settings.items()]
        output = self._folder / "output"
        with output.open("ab") as file:
            self._process = subprocess.Popen(command, stdout=file, stderr=file, **self._as_owner())
        deadline = time.monotonic() + _START_TIMEOUT_S
        # Its own word first, in case some other program has taken the port.
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError, psycopg.OperationalError):
                said = (self._folder / "data" / "postmaster.pid").read_text().split()
                if said[:1] == [str(self._process.pid)] and said[-1] == "ready":
                    self.sql("SELECT")
                    return
            time.sleep(0.01)
        self.stop(crash=True)
        raise RuntimeError(f"PostgreSQL did not start:\n{output.read_text()[-2000:]}")

    def stop(self, *, crash=False):
        """With `crash`, it ends at once, and recovers from its WAL at the next start."""
        if process := self._process:
            process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
            process.wait()
            self._process = None

    def restart(self, *, crash=False):
        self.stop(crash=crash)
        self.start()

    def become_replica(self):
        """Restart as a standby that follows no primary."""
        self.stop()
        (self._folder / "data" / "standby.signal").touch()
        self.start()

    def _create(self):
        (self._folder / "password").write_text(self.password)
        if user := self._as_owner().get("user"):
            for path in (self._folder, self._folder / "password"):
                shutil.chown(path, user)
        options = "-D data -U tester --pwfile password -A md5 -E UTF8 --no-locale --no-sync"
        command = [binaries() / "initdb", *options.split()]
        done = subprocess.run(command, capture_output=True, text=True, **self._as_owner())
        if done.returncode:
            raise RuntimeError(f"initdb failed:\n{done.stderr}")

    def _as_owner(self):
        user = as_ordinary_user()
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PG")}
        return {"cwd": self._folder, "env": environment, "stdin": subprocess.DEVNULL, **user}


class Replica(Server):
    """A standby that follows `primary`."""

    def __init__(self, primary):
        super().__init__()
        self._primary, self.password = primary, primary.password

    def _create(self):
        if user := self._as_owner().get("user"):
            shutil.chown(self._folder, user)
        options = "-D data --write-recovery-conf --checkpoint fast --no-sync --no-manifest"
        command = [binaries() / "pg_basebackup", *options.split(), "-d", self._primary.url()]
        subprocess.run(command, check=True, **self._as_owner())


def as_ordinary_user():
    """Options for `Popen`, since PostgreSQL and its pooler refuse to run as root."""
    return {"user": "nobody", "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}


def free_port():
    """Below the ports that clients are given, so that none takes it during a restart."""
    while True:
        port = 15000 + secrets.randbelow(15000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
