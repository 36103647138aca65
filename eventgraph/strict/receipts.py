"""Receipts: what was about to be sent, and what came of it. They are events of the thread."""

from enum import StrEnum
from typing import Any

from msgspec import Struct

from eventgraph.core import events as ev
from eventgraph.core.codec.outside import plain
from eventgraph.log.log import Log

DISPATCH = "strict.dispatch"
"""Precedes the start of the call's effect, and is durable before anything is sent."""
OUTCOME = "strict.outcome"


class Outcome(StrEnum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    """The request was provably not accepted."""
    NEEDS_RECONCILIATION = "needs_reconciliation"
    """Any doubt. A call that is under way reads so too."""
    SETTLED = "settled"
    """It was in doubt, and a person supplied the reply."""


class Receipt(Struct):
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


_BOUND = ("owner", "lane", "epoch", "request_digest", "provider", "model")


def receipts(log: Log, thread: str) -> list[Receipt]:
    """The thread's receipts in order, with those of its subgraphs and those that it inherits."""
    found: list[Receipt] = []
    announced: dict[object, dict[str, Any]] = {}
    latest: dict[object, Receipt] = {}
    for entry in log.scan(thread):
        match event := entry.event:
            case ev.Claimed():
                announced.clear()  # The call was stopped between its receipt and its start.
            case ev.Extension(namespace=namespace, data=data) if namespace in (DISPATCH, OUTCOME):
                call = event.scope, event.node, event.send, data.get("key"), data.get("occurrence")
                if namespace == DISPATCH:
                    announced[call] = plain(data)
                elif receipt := latest.get(call):
                    receipt.reply_digest, receipt.error = data.get("reply"), data.get("error")
            case ev.EffectEvent():
                call = event.scope, event.node, event.send, event.key, event.occurrence
                if isinstance(event, ev.EffectStarted):
                    latest.pop(call, None)
                    if fields := announced.pop(call, None):
                        bound = {name: fields.get(name, "") for name in _BOUND}
                        latest[call] = Receipt(entry.position, **bound)
                        found.append(latest[call])
                elif receipt := latest.get(call):
                    receipt.outcome = _outcome(event)
    return found


def _outcome(end: ev.EffectEvent) -> Outcome:
    """From the effect's end, which is what recovery goes by."""
    if isinstance(end, ev.EffectCompleted):
        return Outcome.SETTLED if end.settled else Outcome.SUCCEEDED
    return Outcome.FAILED
