"""The strict runtime: a host decides what a model is sent, and the log proves it.

A host appends `records` to `feeds`, and activates `epochs` over them through its `profile`. Each
model call then goes through `dispatch`, which sends the active epoch in place of the graph's
messages and leaves a receipt for `auditing`. The `stepper` can do the host's part for it.
"""

from eventgraph.models.compaction import compact_history
from eventgraph.strict.auditing import (
    Finding,
    Outcome,
    Receipt,
    Verdict,
    audit,
    audit_call,
    receipts,
)
from eventgraph.strict.dispatch import Action, Hook
from eventgraph.strict.errors import (
    ContextTooLarge,
    EpochError,
    FeedConflict,
    HookBlocked,
    HostSteppedError,
    NotAttached,
    Redacted,
    StrictError,
    Tampered,
)
from eventgraph.strict.feeds import Feed
from eventgraph.strict.profile import RecordedProfile, StrictRuntimeProfile
from eventgraph.strict.records import Artifact, ContextEpoch, Record, Trust
from eventgraph.strict.stepper import Stepper

__all__ = [
    "Action",
    "Artifact",
    "ContextEpoch",
    "ContextTooLarge",
    "EpochError",
    "Feed",
    "FeedConflict",
    "Finding",
    "Hook",
    "HookBlocked",
    "HostSteppedError",
    "NotAttached",
    "Outcome",
    "Receipt",
    "Record",
    "RecordedProfile",
    "Redacted",
    "Stepper",
    "StrictError",
    "StrictRuntimeProfile",
    "Tampered",
    "Trust",
    "Verdict",
    "audit",
    "audit_call",
    "compact_history",
    "receipts",
]
