"""Receipts, and the audit that checks them.

A receipt is a pair of events in the thread: what was about to be sent, and what came of it. It
holds digests, and no text. The audit rebuilds each request from its epoch's records, and checks it
and the reply against those digests. It needs only the log.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from eventgraph.core import events as ev
from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import Wire, tagged
from eventgraph.core.showing import bounded
from eventgraph.log.access import ledgers_of
from eventgraph.log.log import Log
from eventgraph.log.reader import EffectRecord
from eventgraph.models.durable import stored_request
from eventgraph.models.messages import Request
from eventgraph.strict.epochs import (
    Lane,
    LaneHistory,
)
from eventgraph.strict.errors import EpochError, NotAttached, Redacted, Tampered
from eventgraph.strict.feeds import Chain, RecordOrFault
from eventgraph.strict.records import (
    ContextEpoch,
    alteration_error,
    digest_of,
    from_wire,
    is_redacted,
    messages_of,
    to_wire,
)

DISPATCH = "strict.dispatch"
"""Precedes the start of the call's effect, and is durable before anything is sent."""
OUTCOME = "strict.outcome"
UNSENT = "strict.unsent"
"""Follows a call whose reply another interceptor supplied, as that of a what-if does."""

_RECEIPT_FIELDS = ("owner", "lane", "epoch", "request_digest", "provider", "model")


class Outcome(StrEnum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    """The request was provably not accepted."""
    NEEDS_RECONCILIATION = "needs_reconciliation"
    """Any doubt. A call that is under way reads so too."""
    SETTLED = "settled"
    """It was in doubt, and a person supplied the reply."""


@bounded
class Receipt(Struct, frozen=True):
    """One dispatch. Sending again, for any reason, gives another."""

    position: int
    """The position of the call's `effect_started` event."""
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
    return list(_ReceiptReader(log, thread).receipts.values())


class _ReceiptReader:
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
                    self._announced.clear()  # A call may have stopped before its start.
                case ev.Extension() if event.namespace in (DISPATCH, OUTCOME, UNSENT):
                    self._note(event, plain(event.data))
                case ev.EffectEvent():
                    self._follow(event)

    def _note(self, event: ev.Extension, facts: dict[str, Any]) -> None:
        call = event.node, event.send, event.scope, facts.get("key"), facts.get("occurrence")
        if event.namespace == DISPATCH:
            self._announced[call] = {name: facts.get(name, "") for name in _RECEIPT_FIELDS}
        elif event.namespace == OUTCOME:
            self._amend(call, reply_digest=facts.get("reply"), error=facts.get("error"))
        else:
            self._mark_unsent(call)

    def _follow(self, event: ev.EffectEvent) -> None:
        """The outcome is taken from the effect's end, which is what recovery goes by."""
        call = *event.address, event.key, event.occurrence
        match event:
            case ev.EffectStarted():
                self._started[call] = position = self.read_to
                if fields := self._announced.pop(call, None):
                    self.receipts[position] = Receipt(position, **fields)
            case ev.EffectCompleted(settled=settled):
                self._amend(call, outcome=Outcome.SETTLED if settled else Outcome.SUCCEEDED)
            case ev.EffectFailed(error=error) if error.type == NotAttached.__name__:
                self._mark_unsent(call)
            case ev.EffectFailed():
                self._amend(call, outcome=Outcome.FAILED)

    def _amend(self, call: object, **fields: Any) -> None:
        if (position := self._started.get(call)) in self.receipts:
            self.receipts[position] = replace(self.receipts[position], **fields)

    def _mark_unsent(self, call: object) -> None:
        if position := self._started.get(call):
            self.receipts.pop(position, None)
            self.unsent.add(position)


# The audit.


class Verdict(StrEnum):
    VERIFIED = "verified"
    REDACTED = "redacted"
    TAMPERED = "tampered"
    MISSING = "missing"
    """The log lacks the epoch, as it does for an imported thread."""
    UNRECEIPTED = "unreceipted"
    """The call did not go through a profile."""


_VERDICTS = {Redacted: Verdict.REDACTED, Tampered: Verdict.TAMPERED}


@bounded
@dataclass(frozen=True)
class Finding:
    """What the audit found of one model call."""

    thread: str
    position: int
    step: int
    node: str
    verdict: Verdict
    problem: str | None = None
    receipt: Receipt | None = None
    epoch: ContextEpoch | None = None
    request: Request | None = None
    """What was sent, if the call is verified."""

    @property
    def ok(self) -> bool:
        """Whether the log accounts for the call: it is verified, or was redacted."""
        return self.verdict in (Verdict.VERIFIED, Verdict.REDACTED)


def audit(log: Log, thread: str) -> Iterator[Finding]:
    """A finding for each model call of the thread, then of its subagents. It needs no graph."""
    yield from _findings(log, thread, 0)
    for child in log.children(thread):
        yield from audit(log, child.thread)


def audit_call(log: Log, thread: str, position: int) -> Finding | None:
    """The finding for the model call that began at `position`, if one did."""
    finding = next(_findings(log, thread, position - 1), None)
    return finding if finding and finding.position == position else None


def _findings(log: Log, thread: str, after: int) -> Iterator[Finding]:
    auditor = _Auditor(log, thread)
    for effect in log.effects(thread, after=after):
        if effect.kind == "model" and (finding := auditor.finding(effect)):
            yield finding


class _Auditor:
    """Reads each lane and feed once, unless a running thread makes calls meanwhile."""

    def __init__(self, log: Log, thread: str) -> None:
        self._log, self._thread, self._ledgers = log, thread, ledgers_of(log)
        self._receipts = _ReceiptReader(log, thread)
        self._history, self._feed = cache(self._read_history), cache(self._read_feed)

    def finding(self, effect: EffectRecord) -> Finding | None:
        """None if the call provably sent nothing."""
        read = self._receipts_past(effect.position)
        if effect.position in read.unsent:
            return None
        place = self._thread, effect.position, effect.step, effect.node
        if (receipt := read.receipts.get(effect.position)) is None:
            problem = "The call has no receipt, so it did not go through a profile."
            return Finding(*place, Verdict.UNRECEIPTED, problem)
        epoch = None
        try:
            epoch = self._epoch(receipt)
            request = self._rebuilt(epoch, receipt, stored_request(effect.stored_arguments))
            _check_reply(receipt, effect)
        except EpochError as error:
            verdict = _VERDICTS.get(type(error), Verdict.MISSING)
            return Finding(*place, verdict, str(error), receipt, epoch)
        return Finding(*place, Verdict.VERIFIED, None, receipt, epoch, request)

    def _receipts_past(self, position: int) -> _ReceiptReader:
        if position > self._receipts.read_to:
            self._receipts = _ReceiptReader(self._log, self._thread)
            self._history.cache_clear()
            self._feed.cache_clear()
        return self._receipts

    def _epoch(self, receipt: Receipt) -> ContextEpoch:
        fields = [receipt.owner, receipt.lane, receipt.epoch, receipt.provider, receipt.model]
        if is_redacted(fields):
            raise alteration_error(fields, "The receipt")
        history = self._history(receipt.owner, receipt.lane)
        if receipt.epoch not in history.epochs:
            raise EpochError(f"This log has no epoch {receipt.epoch:.12} of {receipt.owner!r}.")
        return history.epoch(receipt.epoch)

    def _rebuilt(self, epoch: ContextEpoch, receipt: Receipt, presented: Wire) -> Request:
        chain, found = self._feed(epoch.owner, epoch.feed)
        records = (
            stored.message for stored in chain.matching(epoch, found[epoch.start : epoch.end])
        )
        rest = presented | {"messages": tagged("tuple", [])}
        subject = "The request, or its receipt,"
        request = replace(from_wire(Request, rest, subject), messages=messages_of(epoch, records))
        if (digest_of(to_wire(request)), request.model) != (receipt.request_digest, receipt.model):
            raise alteration_error([rest, receipt.request_digest], subject)
        return request

    def _read_history(self, owner: str, lane: str) -> LaneHistory:
        return Lane(self._ledgers, owner, lane).history()

    def _read_feed(self, owner: str, feed: str) -> tuple[Chain, list[RecordOrFault]]:
        chain = Chain(self._ledgers, owner, feed)
        return chain, list(chain.inspect(0, chain.length()))


def _check_reply(receipt: Receipt, effect: EffectRecord) -> None:
    end, digest = effect.end, receipt.reply_digest
    if not isinstance(end, ev.EffectCompleted):
        return
    # A reply that a person supplied has no digest.
    is_altered = digest != digest_of(end.result) if digest else is_redacted(end.result)
    if is_altered:
        raise alteration_error([end.result, digest], "The reply")
