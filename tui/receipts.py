"""Finding the receipts of a strict profile among a step's events, without importing it."""

from eventgraph import Entry
from eventgraph.core import events as ev
from eventgraph.debug.browsing.recording import Recording
from eventgraph.debug.browsing.steps import StepRecord

ID_CHARS = 12
"""Of an epoch's id, as `eventgraph audit` shows it."""


def dispatched_epoch(event: ev.Event) -> str | None:
    """The start of the epoch's id, if the event is the receipt that precedes a model call."""
    match event:
        case ev.Extension(namespace="strict.dispatch", data={"epoch": epoch}):
            return str(epoch)[:ID_CHARS]
    return None


def epoch_of_call(recording: Recording, step: StepRecord, position: int) -> str | None:
    """The same, of the step's model call that began at `position`, if that has a receipt."""
    for entry in reversed(step.asides):
        epoch = dispatched_epoch(entry.event) if entry.position < position else None
        if epoch and call_after(recording, entry) == position:
            return epoch
    return None


def call_after(recording: Recording, receipt: Entry) -> int | None:
    """Where the call began that the receipt announces, unless the run was stopped before it."""
    for entry in recording.scan(after=receipt.position):
        if isinstance(entry.event, ev.Claimed):
            break
        if isinstance(entry.event, ev.EffectStarted) and _task(entry.event) == _task(receipt.event):
            return entry.position
    return None


def _task(event: ev.Event) -> list[object]:
    return [getattr(event, name) for name in ("scope", "node", "send")]
