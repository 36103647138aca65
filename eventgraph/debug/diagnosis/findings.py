"""A finding, and how one is worded from a span."""

from bisect import bisect
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from msgspec import Struct

from eventgraph.core.large import readable
from eventgraph.core.quoting import command_for
from eventgraph.core.showing import bounded
from eventgraph.debug.browsing.values import glimpse, parts
from eventgraph.debug.diagnosis.activity import WAITS, ThreadActivity, WorkSpan
from eventgraph.debug.text import clipped, safe_line
from eventgraph.log.views import checkpoint_id

FindingKind: TypeAlias = Literal[
    "cause", "error", "loop", "tokens", "slow", "cut_off", "wait", "limit"
]

SUMMARY_CHARS_MAX = 200
VALUE_CHARS_MAX = 200
_EVENTS_SHOWN = 20


@bounded
class Finding(Struct, frozen=True, kw_only=True):
    """Something that went wrong in a thread.

    `name` is the tool, step or node at fault, `step` is where that first shows, `evidence` has the
    facts as JSON data, and `command` is what to run next.
    """

    kind: FindingKind
    summary: str
    """One line, safe to print, that names the tool, step or node."""
    thread: str
    step: int
    """Where it first shows. For what a subagent did, the step that delegated to it."""
    name: str
    """The tool, step or node, after the subagents, subgraphs and steps that it is inside."""
    position: int
    checkpoint_id: str
    """Its event, in `thread`."""
    evidence: dict[str, Any]
    """JSON data. A subagent's finding has that one's `thread`, `step` and `position` here."""
    command: str
    """What to run next. It lacks `--db`."""


def one_line(text: str, chars_max: int = SUMMARY_CHARS_MAX) -> str:
    return clipped(safe_line(" ".join(text[: 2 * chars_max].split())), chars_max)


def title_of(span: WorkSpan) -> str:
    """Its name, with the number of its Send unless that is only a tool's way to run."""
    names = list(span.names)
    for each in span.outwards():
        if each.send is not None and span.names[: len(each.names)] == each.names:
            names[len(each.names) - 1] += f"[{each.send}]"
    return " > ".join(names)


def arguments_text(span: WorkSpan) -> str:
    """Such as `order=4015, rush=true`."""
    stored = readable(span.arguments)
    if not isinstance(stored, dict):
        return ""
    args, kwargs = stored.get("args") or [], stored.get("kwargs") or {}
    if span.kind == "tool" and isinstance(args, list) and len(args) == 1:
        args, kwargs = [], args[0]
    given = (
        f"{name}=" * isinstance(name, str) + glimpse(value, VALUE_CHARS_MAX)
        for group in (args, kwargs)
        for name, value in parts(group)
    )
    return one_line(", ".join(given), VALUE_CHARS_MAX)


class Reporter:
    """Words the findings of a thread, and of its subagents, in that thread's terms."""

    def __init__(self, top: ThreadActivity) -> None:
        self._top = top
        self._parents = {child: each for each in top.family() for child in each.children}

    def at_span(
        self,
        kind: FindingKind,
        summary: str,
        activity: ThreadActivity,
        span: WorkSpan,
        **evidence: Any,
    ) -> Finding:
        if span.kind not in ("task", *WAITS) and (given := arguments_text(span)):
            evidence = {"arguments": given, **evidence}
        has_failed_here = span.kind == "task" and span.error
        position = span.ended if has_failed_here else span.position
        return self._finding(kind, summary, activity, span.name, position, span.step, evidence)

    def at_end(
        self,
        kind: FindingKind,
        summary: str,
        activity: ThreadActivity,
        names: Sequence[str],
        **evidence: Any,
    ) -> Finding:
        name = " > ".join([*activity.names, *names])
        step = max(activity.step, activity.spans[-1].step if activity.spans else 0)
        return self._finding(kind, summary, activity, name, activity.position, step, evidence)

    def _finding(
        self,
        kind: FindingKind,
        summary: str,
        activity: ThreadActivity,
        name: str,
        position: int,
        step: int,
        evidence: dict[str, Any],
    ) -> Finding:
        thread, step = activity.reader.name, _shown_step(activity, position, step)
        if not activity.reader.is_living():  # A fork's share in a deleted child has no name.
            command = command_for("history", self._top.reader.name)
        elif position == activity.position or evidence.get("fatal"):
            command = command_for("show", thread)
        else:
            command = command_for("events", thread, after=max(position - 1, 0), limit=_EVENTS_SHOWN)
        if activity is not self._top:
            evidence = {**evidence, "thread": thread, "step": step, "position": position}
            while (parent := self._parents[activity]) is not self._top:
                activity = parent
            assert activity.caller
            position = activity.caller.position
            step = _shown_step(self._top, position, activity.caller.step)
        return Finding(
            kind=kind,
            summary=one_line(summary),
            thread=self._top.reader.name,
            step=step,
            name=name,
            position=position,
            checkpoint_id=checkpoint_id(self._top.reader.name, position),
            evidence=evidence,
            command=command,
        )


def _shown_step(activity: ThreadActivity, position: int, step: int) -> int:
    return max(bisect(activity.step_starts, position) - 1, 0) if activity.is_workflow else step
