"""What the layers above take from a `Log`. Each function gives one narrow interface.

    read_thread(log, "t").fold(at=3).thread        # Events, states and relatives: `reader.py`.
    journals_of(log).open("t").record(event)       # Opening threads to write: `threads.py`.
    answers_of(log).store("t", {"q12": True})      # Answering, and waiting: `waiting.py`.
    listing_of(log).infos(Query(graph="shop"))     # The thread list: `listing.py`.
    ledgers_of(log).read("notes")                  # Events that belong to no run: `ledgers.py`.
    upkeep_of(log).edit()                          # The store and its files: `upkeep.py`.

They are functions, and not members of `Log`, because `Log` is exported and these are not.
"""

from contextlib import AbstractContextManager
from copy import copy
from typing import TYPE_CHECKING

from eventgraph.log.following import ThreadFollower
from eventgraph.log.ledgers import Ledgers
from eventgraph.log.listing import ThreadList
from eventgraph.log.log import Log
from eventgraph.log.mail import Mail
from eventgraph.log.reader import ThreadReader
from eventgraph.log.shared_limits import SharedLimits
from eventgraph.log.threads import Journals, Readers, Threads
from eventgraph.log.upkeep import Upkeep
from eventgraph.log.waiting import Answers

if TYPE_CHECKING:
    from eventgraph.log.schedules import Schedules


def read_thread(log: Log, name: str) -> ThreadReader:
    """Raises `UnknownThread`."""
    return log._threads.reader(name)


def readers_of(log: Log) -> Readers:
    """For a thread that may not exist, or that is known by its id in the store."""
    return log._threads


def journals_of(log: Log) -> Journals:
    return log._threads


def answers_of(log: Log) -> Answers:
    return log._answers


def mail_of(log: Log) -> Mail:
    return log._mail


def listing_of(log: Log) -> ThreadList:
    return log._list


def ledgers_of(log: Log) -> Ledgers:
    """Keep the result, which remembers where each ledger is."""
    return Ledgers(log._threads)


def schedules_of(log: Log) -> "Schedules":
    return log._schedules


def limits_of(log: Log) -> SharedLimits:
    return log._limits


def log_on(log: Log, threads: Threads) -> Log:
    """The log as it is inside the edit that `threads` belong to."""
    inside = copy(log)
    inside._threads, inside._list, inside._answers = threads, ThreadList(threads), Answers(threads)
    inside._mail = Mail(threads)
    return inside


def upkeep_of(log: Log) -> Upkeep:
    return Upkeep(log._threads)


def following(log: Log, follower: ThreadFollower) -> AbstractContextManager[None]:
    """Inside it, the follower is woken whenever its thread moves."""
    return log._threads.queue.followers.including(follower, log._threads.store)


def location_of(log: Log) -> str:
    """A file's real path, a URL without its password, or a name that begins with ":memory:"."""
    return log._threads.location


def is_closed(log: Log) -> bool:
    return log._is_closed
