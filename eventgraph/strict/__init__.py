"""The strict runtime: a host decides what a model is sent, and the log proves it.

What is stored: `records` in a `feed`, linked by `chain`; `epochs` over them, activated in `lanes`.
A call: `provider` makes it an effect, and `attachment` intercepts that. The `stepper` may act for
the host, then `dispatch` runs `assembly` and `hooks`, and leaves `receipts` for `auditing`.
`profile` is the host's handle on all of it.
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
