"""The steps of a thread that are worth a sign on its bar."""

from collections import defaultdict
from contextlib import suppress
from itertools import islice

from eventgraph import CorruptLog, Log
from eventgraph.core import events as ev
from eventgraph.debug.browsing.families import position_of
from eventgraph.debug.browsing.recording import Recording

Signs = dict[str, list[int]]
"""The steps that have each sign, in order."""

FAILURE, QUESTION, RETRY, SLEEP, FORK = "✗", "?", "r", "z", "f"

_EVENTS_AT_ONCE = 2000
_FORKS_MAX = 100
_SIGNS: dict[type[ev.Event], str] = {
    ev.TaskFailed: FAILURE,
    ev.Asked: QUESTION,
    ev.BreakpointHit: QUESTION,
    ev.TaskRetried: RETRY,
    ev.Slept: SLEEP,
    ev.Forked: FORK,
}


class Landmarks:
    """Reads the thread a stretch at a time, so that it never holds anything else up."""

    def __init__(self, log: Log, thread: str) -> None:
        self.log, self.thread = log, thread
        self.reached = 0
        self.signs: Signs = defaultdict(list)

    def read_on(self) -> bool:
        """Returns whether there may be more to read."""
        start = self.reached
        with suppress(CorruptLog):  # The panes report it.
            for entry in islice(self.log.scan(self.thread, after=start), _EVENTS_AT_ONCE):
                self.reached = entry.position
                if sign := _SIGNS.get(type(entry.event)):
                    self._add(sign, entry.step)
        if self.reached - start == _EVENTS_AT_ONCE:
            return True
        self._add_forks()
        return False

    def _add(self, sign: str, step: int) -> None:
        steps = self.signs[sign]
        if steps[-1:] != [step]:
            steps.append(step)

    def _add_forks(self) -> None:
        if forks := self.log.threads(forked_from=self.thread, limit=_FORKS_MAX):
            recording = Recording(self.log, self.thread)
            places = (position_of(fork.forked_from) for fork in forks if fork.forked_from)
            steps = {recording.entry(at).step for at in places if at <= self.reached}
            self.signs[FORK] = sorted({*self.signs[FORK], *steps})
