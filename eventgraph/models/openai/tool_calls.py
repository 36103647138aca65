"""Putting streamed tool calls together.

By the protocol, a fragment's index says which call it belongs to. Local servers give every call
index 0, or no index, or no id, so a fragment is also judged by what it holds.
"""

from dataclasses import dataclass, replace
from typing import Any

import msgspec
from msgspec import Struct

from eventgraph.models.messages import ToolCall


class _Function(Struct):
    name: str | None = None
    arguments: Any = None


class Fragment(Struct):
    """An entry of `tool_calls` on the wire: a whole call, or any part of one."""

    index: int | None = None
    id: str | int | None = None
    function: _Function | None = None
    extra_content: dict[str, Any] | None = None


@dataclass
class _Draft:
    index: int | None
    id: str
    name: str
    arguments: str
    extra: dict[str, Any] | None


class ToolCallAssembler:
    """Collects fragments into calls, in the order in which the calls began."""

    def __init__(self) -> None:
        self._drafts: list[_Draft] = []

    def add(self, fragment: Fragment) -> None:
        """Start a call with `fragment`, or extend the one that it belongs to."""
        part = _as_draft(fragment)
        draft = self._candidate(part)
        if draft is None or _starts_another(part, draft):
            self._drafts.append(part)
        elif part.arguments.lstrip().startswith("{") and _is_object(draft.arguments):
            if draft.arguments.strip() == "{}":  # It only held the place.
                draft.arguments = part.arguments
            else:
                self._drafts.append(replace(part, name=part.name or draft.name))
        else:
            draft.id = draft.id or part.id
            draft.name = draft.name or part.name
            draft.arguments += part.arguments
            draft.extra = draft.extra or part.extra

    @property
    def lacks_arguments(self) -> bool:
        """Whether the last call has a name and, so far, nothing else."""
        return any(draft.name and not draft.arguments for draft in self._drafts[-1:])

    def calls(self) -> tuple[ToolCall, ...]:
        """Return the calls so far, leaving out the empty fragments that some servers pad with."""
        return tuple(
            ToolCall.parse(draft.name, draft.arguments, id=draft.id, extra=draft.extra)
            for draft in self._drafts
            if draft.name or draft.arguments
        )

    def _candidate(self, part: _Draft) -> _Draft | None:
        at_index = [draft for draft in self._drafts if part.index in (None, draft.index)]
        with_id = [draft for draft in at_index if part.id and draft.id == part.id]
        return next(reversed(with_id or at_index), None)


def _as_draft(fragment: Fragment) -> _Draft:
    function = fragment.function or _Function()
    arguments = "" if function.arguments is None else function.arguments
    text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
    id = str(fragment.id or "")
    return _Draft(fragment.index, id, function.name or "", text, fragment.extra_content)


def _starts_another(part: _Draft, draft: _Draft) -> bool:
    if not (part.name and draft.name):
        return False
    if part.name != draft.name or (part.id and draft.id and part.id != draft.id):
        return True
    # The same name again: a second call to that tool, or a server that names every fragment.
    if part.id and not part.arguments:
        return False
    return _is_object(draft.arguments)


def _is_object(text: str) -> bool:
    return text.rstrip().endswith("}") and ToolCall.parse("", text).error is None
