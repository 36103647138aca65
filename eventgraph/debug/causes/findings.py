"""An investigation as findings, among those that the log alone gave."""

from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from eventgraph.core.quoting import command_for
from eventgraph.debug.causes.investigating import Cause, Investigation
from eventgraph.debug.diagnosis.findings import Finding, one_line
from eventgraph.debug.text import value_data
from eventgraph.log.views import checkpoint_id

_SUMMARY_CHARS_MAX = 400


def with_causes(findings: list[Finding], found: Investigation) -> list[Finding]:
    """The causes come first. The first finding has the shrunk input, and what was not tested."""
    ranked = [*(_finding(cause, found) for cause in found.causes), *findings]
    evidence: dict[str, Any] = {"experiments": found.experiments}
    if found.input is not None:
        evidence["input"] = value_data(found.input)
    if found.untested:
        evidence["untested"] = found.untested
    return [replace(first, evidence=first.evidence | evidence) for first in ranked[:1]] + ranked[1:]


def _finding(cause: Cause, found: Investigation) -> Finding:
    sides = {"before": cause.before, "after": cause.after}
    if cause.is_result or cause.step == found.step or found.is_in_subgraph:
        command = command_for("history", cause.thread)  # Blame would not have this write.
    else:
        command = command_for("blame", cause.thread, cause.where)
    return Finding(
        kind="cause",
        summary=one_line(str(cause), _SUMMARY_CHARS_MAX),
        thread=cause.thread,
        step=cause.step,
        name=cause.channel if cause.is_result else cause.node or "input",
        position=cause.position,
        checkpoint_id=checkpoint_id(cause.thread, cause.position),
        evidence={
            "path": cause.where,
            **{name: value_data(side) for name, side in sides.items() if side is not UNSET},
            "fails": f"{found.node} at step {found.step}",
        },
        command=command,
    )
