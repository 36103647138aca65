"""Mail for a thread whose runner does not respond, as when its process is stopped.

Only its runner appends to a running thread, so such a message is held in a ledger that belongs to
the thread, and so are all later ones until that is empty. Whoever writes the thread next copies
them in, and then removes them here. A copy is known by its token, so none is made twice.
"""

from collections.abc import Collection

import msgspec
from msgspec import Struct

from eventgraph.core import events as ev
from eventgraph.core.codec.wire import to_json
from eventgraph.core.errors import LimitExceeded, ThreadBusy, UnknownThread
from eventgraph.log.ledgers import OF_THREAD, Ledgers
from eventgraph.log.reader import ThreadReader
from eventgraph.log.threads import Threads

HELD_MAX = 1000
"""How many messages are held for one thread."""
_NAMESPACE = "mail.held"


class HeldMessage(Struct):
    mail: ev.Mailed
    after: int
    """The thread did not have it up to this position."""


class HeldMail:
    """The held messages of a log. A thread is named by its id in the store and its name."""

    def __init__(self, threads: Threads) -> None:
        self._ledgers = Ledgers(threads)
        self._since, self._known = 0, set[str]()

    def has_any(self, thread: int, name: str) -> bool:
        """Whether mail is held for the thread, at the cost of one look at an index."""
        return self._ledgers.reader(_ledger_of(thread, name)) is not None

    def read(self, thread: int, name: str) -> list[HeldMessage]:
        """The oldest first."""
        ledger = _ledger_of(thread, name)
        while reader := self._ledgers.reader(ledger):
            try:
                held = _read(self._ledgers, ledger)
            except (UnknownThread, ThreadBusy):  # It was begun anew, or redacted.
                continue
            if self._ledgers.threads.store.row(reader.row.id):
                return held
        return []

    def add(self, thread: int, name: str, message: HeldMessage) -> bool:
        """False if one with its key is held already."""
        ledger, key = _ledger_of(thread, name), message.mail.key
        with self._ledgers.edit() as ledgers:
            if key is not None and any(each.mail.key == key for each in _read(ledgers, ledger)):
                return False
            if (count := ledgers.length(ledger)) >= HELD_MAX:
                raise LimitExceeded(
                    f"{HELD_MAX:,} messages wait for the process that runs thread {name!r}, which "
                    "is the most. Continue that process, or kill it. Nothing was stored.",
                    thread=name,
                )
            _append(ledgers, ledger, count, message)
        return True

    def remove(self, thread: int, name: str, stored: Collection[HeldMessage]) -> None:
        ledger, tokens = _ledger_of(thread, name), {each.mail.token for each in stored}
        with self._ledgers.edit() as ledgers:
            left = [each for each in _read(ledgers, ledger) if each.mail.token not in tokens]
            ledgers.drop(ledger)
            for at, message in enumerate(left):
                _append(ledgers, ledger, at, message)

    def threads(self) -> list[str]:
        """The names of the threads that have some."""
        self._since, begun = self._ledgers.begun(self._since)
        known = self._known.union(each for each in begun if each.startswith(f'["{_NAMESPACE}",'))
        self._known = known = {each for each in known if self._ledgers.reader(each)}
        return [msgspec.json.decode(each)[-1].removeprefix(OF_THREAD) for each in known]


def not_stored(reader: ThreadReader, held: list[HeldMessage]) -> list[ev.Mailed]:
    """Those of these messages that the thread's stored events lack."""
    later = reader.outline().entries(min(each.after for each in held)) if held else ()
    stored = {entry.event.token for entry in later if isinstance(entry.event, ev.Mailed)}
    return [each.mail for each in held if each.mail.token not in stored]


def _ledger_of(thread: int, name: str) -> str:
    return to_json([_NAMESPACE, thread, OF_THREAD + name]).decode()


def _read(ledgers: Ledgers, ledger: str) -> list[HeldMessage]:
    return [msgspec.convert(entry.data, HeldMessage) for entry in ledgers.read(ledger)]


def _append(ledgers: Ledgers, ledger: str, at: int, message: HeldMessage) -> None:
    if at:
        ledgers.append(ledger, at, _NAMESPACE, msgspec.to_builtins(message))
    else:
        ledgers.begin_anew(ledger, _NAMESPACE, msgspec.to_builtins(message))
