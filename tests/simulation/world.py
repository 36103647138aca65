"""Everything outside the log: what was really done, and what a caller was told.

Each piece of work has a receipt, which derives from all that it was given and appears in the log
only as its result. So the checks need not trust the engine's own account of what has finished.
"""

from collections import Counter
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, NamedTuple


def receipt(kind, *given):
    """`kind` is "task", "safe" for an effect that may repeat, or "once" for one that must not.

    "fail" is for one that must not repeat either, and that raises.
    """
    return f"{kind}-{sha256(repr(given).encode()).hexdigest()[:12]}"


class Note(NamedTuple):
    kind: str
    """One of those that `World.play` takes, or "commit" or "returned", which mark moments."""
    value: Any = None


@dataclass
class World:
    done: Counter = field(default_factory=Counter)
    finished: set = field(default_factory=set)
    """The receipts that a caller or a node has been given, or that the log was seen to hold."""
    shown: dict = field(default_factory=dict)
    """The last values that a caller was shown, by (thread, kind of place)."""
    allowed: set = field(default_factory=set)
    """The work that a person has said to run again, and that has not run since."""
    answered: set = field(default_factory=set)
    """The questions that a person has answered, whether or not the log took the answer."""
    drafts: dict = field(default_factory=dict)
    """What a person sees beside a question."""
    mended: set = field(default_factory=set)
    """The acts whose effect has its first arguments again, or whose step no longer fails."""
    remembered: set = field(default_factory=set)
    """The work that a node has seen added to memory."""
    files: dict = field(default_factory=dict)
    """The content of each file of a workspace, or None for one that is gone."""
    broken: list = field(default_factory=list)
    """The promises that were not kept."""

    def play(self, note):
        match note:
            case "did", work:
                is_repeat = work.startswith(("once", "fail")) and self.done[work]
                if work in self.finished or (is_repeat and work not in self.allowed):
                    self.broken.append(f"{work} ran again")
                self.done[work] += 1
                self.allowed.discard(work)
            case "finished", works:
                self.finished |= works
            case "shown", (thread, at, values):
                self.shown[thread, type(at)] = at, values
            case "allowed" | "answered" | "mended" | "remembered" as kind, work:
                getattr(self, kind).add(work)
            case "drafted", (question, draft):
                self.drafts[question] = draft
            case "file", (name, content):
                self.files[name] = content
            case "broken", promise:
                self.broken.append(promise)

    def copy(self):
        return World(**{name: part.copy() for name, part in vars(self).items()})
