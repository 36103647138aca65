"""Everything outside the log: what was really done, and what a caller was told.

Each piece of work has a receipt, which derives from all that it was given and appears in the log
only as its result. So the checks need not trust the engine's own account of what has finished.
"""

import re
from collections import Counter
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, NamedTuple

import msgspec

_RECEIPT = re.compile(r"\b(?:task|once|safe)-[0-9a-f]{12}")


def receipt(kind, *given):
    """`kind` is "task", "once" for an effect that must not repeat, or "safe" for one that may."""
    return f"{kind}-{sha256(repr(given).encode()).hexdigest()[:12]}"


def receipts_in(log):
    """Of the results that the log has saved, in any thread."""
    events = [entry.event for info in log.threads() for entry in log.scan(info.thread)]
    results = [event for event in events if event.type in ("write", "effect_completed")]
    return set(_RECEIPT.findall(msgspec.json.encode(results).decode()))


class Note(NamedTuple):
    kind: str
    """One of "did", "finished", "shown" and "commit", which only marks a moment."""
    value: Any = None


@dataclass
class World:
    done: Counter = field(default_factory=Counter)
    finished: set = field(default_factory=set)
    """The receipts that a caller or a node has been given, or that the log was seen to hold."""
    shown: dict = field(default_factory=dict)
    """The last values that a caller was shown, by (thread, kind of place)."""
    repeated: list = field(default_factory=list)

    def play(self, note):
        match note:
            case "did", work:
                if work in self.finished or (work.startswith("once") and self.done[work]):
                    self.repeated.append(work)
                self.done[work] += 1
            case "finished", works:
                self.finished |= works
            case "shown", (thread, at, values):
                self.shown[thread, type(at)] = at, values

    def copy(self):
        return World(self.done.copy(), set(self.finished), dict(self.shown), list(self.repeated))
