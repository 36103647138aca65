"""Receipts: what was about to be sent, and what came of it. They are events of the thread."""

from enum import StrEnum
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from eventgraph.core import events as ev
from eventgraph.core.codec.outside import plain
from eventgraph.log.log import Log
from eventgraph.strict.errors import NotAttached

DISPATCH = "strict.dispatch"
"""Precedes the start of the call's effect, and is durable before anything is sent."""
OUTCOME = "strict.outcome"
UNSENT = "strict.unsent"
"""Follows a call whose reply another interceptor supplied, as that of a what-if does."""

_BOUND = ("owner", "lane", "epoch", "request_digest", "provider", "model")


class Outcome(StrEnum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    """The request was provably not accepted."""
    NEEDS_RECONCILIATION = "needs_reconciliation"
    """Any doubt. A call that is under way reads so too."""
    SETTLED = "settled"
    """It was in doubt, and a person supplied the reply."""


class Receipt(Struct, frozen=True):
    """One dispatch. Sending again, for any reason, gives another."""

    position: int
    """Of the call's `effect_started` event."""
    owner: str
    lane: str
    """Empty for an epoch that the host activated. Otherwise the name of the stepper's feed."""
    epoch: str
    request_digest: str
    provider: str
    model: str
    outcome: Outcome = Outcome.NEEDS_RECONCILIATION
    reply_digest: str | None = None
    error: str | None = None


def receipts(log: Log, thread: str) -> list[Receipt]:
    """The thread's receipts in order, with those of its subgraphs and those that it inherits."""
    return list(Dispatches(log, thread).receipts.values())


class Dispatches:
    """What a thread's events say of its calls, each known by the position of its start."""

    def __init__(self, log: Log, thread: str) -> None:
        self.receipts: dict[int, Receipt] = {}
        self.unsent: set[int] = set()
        self.read_to = 0
        self._announced: dict[object, dict[str, Any]] = {}
        self._started: dict[object, int] = {}
        for entry in log.scan(thread):
            self.read_to = entry.position
            match event := entry.event:
                case ev.Claimed():
                    self._announced.clear()  # It was stopped between its receipt and its start.
                case ev.Extension() if event.namespace in (DISPATCH, OUTCOME, UNSENT):
                    self._note(event, plain(event.data))
                case ev.EffectEvent():
                    self._follow(event)

    def _note(self, event: ev.Extension, facts: dict[str, Any]) -> None:
        call = event.node, event.send, event.scope, facts.get("key"), facts.get("occurrence")
        if event.namespace == DISPATCH:
            self._announced[call] = {name: facts.get(name, "") for name in _BOUND}
        elif event.namespace == OUTCOME:
            self._amend(call, reply_digest=facts.get("reply"), error=facts.get("error"))
        else:
            self._void(call)

    def _follow(self, event: ev.EffectEvent) -> None:
        """The outcome is taken from the effect's end, which is what recovery goes by."""
        call = *event.address, event.key, event.occurrence
        match event:
            case ev.EffectStarted():
                self._started[call] = position = self.read_to
                if bound := self._announced.pop(call, None):
                    self.receipts[position] = Receipt(position, **bound)
            case ev.EffectCompleted(settled=settled):
                self._amend(call, outcome=Outcome.SETTLED if settled else Outcome.SUCCEEDED)
            case ev.EffectFailed(error=error) if error.type == NotAttached.__name__:
                self._void(call)
            case ev.EffectFailed():
                self._amend(call, outcome=Outcome.FAILED)

    def _amend(self, call: object, **fields: Any) -> None:
        if (position := self._started.get(call)) in self.receipts:
            self.receipts[position] = replace(self.receipts[position], **fields)

    def _void(self, call: object) -> None:
        if position := self._started.get(call):
            self.receipts.pop(position, None)
            self.unsent.add(position)
