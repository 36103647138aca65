"""Who is alive. A session holds an advisory lock, which the server frees when the session ends.

An owner is named `token.serial`: the token names the session's lock, and the serial one running
call. A lock named after the owner itself says that it gave up without telling the log.
"""

import os
import sys
import weakref
from contextlib import suppress
from hashlib import sha256
from itertools import count

import psycopg

from eventgraph.log.postgres.server import Connection, rows

IS_ALIVE = """
SELECT pg_is_in_recovery()
       OR NOT pg_try_advisory_xact_lock_shared(%(token)s)
          AND pg_try_advisory_xact_lock_shared(%(owner)s)
"""
"""To be asked on any other connection, with `keys`. Those who ask do not hinder each other.

A replica does not see the primary's locks, so it never declares an owner dead.
"""

RESIGNED_MAX = 32
"""The server has room for only so many locks, so beyond this the needless ones are freed."""

_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


def keys(owner: str) -> dict[str, int]:
    return {"token": _key(owner.rpartition(".")[0]), "owner": _key(owner)}


class Session:
    """A connection, and the claims that last as long as it does. A token is never used again."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._token, self._serials = os.urandom(8).hex(), count(1)
        self._resigned: list[str] = []
        self._sweep_at = RESIGNED_MAX
        _sessions.add(self)

    def begin(self) -> None:
        self._lock(self._token)

    def claim(self) -> str:
        return f"{self._token}.{next(self._serials)}"

    def gave(self, owner: str) -> bool:
        """Whether the claim was made in this session."""
        return owner.startswith(f"{self._token}.")

    def resign(self, owner: str) -> None:
        self._lock(owner)
        self._resigned.append(owner)
        if len(self._resigned) >= self._sweep_at:
            self._sweep()

    def end(self) -> None:
        # The server would free the locks only a moment after `close` has returned.
        with suppress(psycopg.Error):
            self.connection.execute("SELECT pg_advisory_unlock_all()")
        self.connection.close()

    def _lock(self, name: str) -> None:
        rows(self.connection, "SELECT FROM pg_advisory_lock(%(key)s)", {"key": _key(name)})

    def _sweep(self) -> None:
        """Forget the owners that no thread has. The latest may still have a commit queued."""
        sql = "SELECT owner FROM summaries WHERE status != 'completed' AND owner IS NOT NULL"
        needed = {owner for (owner,) in rows(self.connection, sql)}
        old = self._resigned[: -RESIGNED_MAX // 2]
        needless = {owner for owner in old if owner.encode() not in needed}
        sql = "SELECT pg_advisory_unlock(key) FROM unnest(%(keys)s::bigint[]) AS key"
        rows(self.connection, sql, {"keys": [_key(owner) for owner in needless]})
        self._resigned = [owner for owner in self._resigned if owner not in needless]
        self._sweep_at = len(self._resigned) + RESIGNED_MAX // 2


def _key(name: str) -> int:
    return int.from_bytes(sha256(name.encode(errors="surrogatepass")).digest()[:8], signed=True)


def _disown_after_fork() -> None:
    # A child shares its parent's sockets, and would keep a dead parent looking alive.
    for session in list(_sessions):
        if not session.connection.closed:
            with open(os.devnull) as nothing:  # noqa: PTH123
                os.dup2(nothing.fileno(), session.connection.fileno(), inheritable=False)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown_after_fork)
