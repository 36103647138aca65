"""Putting streamed tool calls together.

By the protocol, a fragment's index says which call it belongs to. Local servers give every call
index 0, or no index, or no id, so a fragment is also judged by what it holds.
"""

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


class _Draft:
    def __init__(self, fragment: Fragment) -> None:
        function = fragment.function or _Function()
        given = "" if function.arguments is None else function.arguments
        self.index, self.extra = fragment.index, fragment.extra_content
        self.id, self.name = str(fragment.id or ""), function.name or ""
        text = given if isinstance(given, str) else msgspec.json.encode(given).decode()
        self.pieces = [text] if text else []
        self.last_mark = text.rstrip()[-1:]

    @property
    def arguments(self) -> str:
        return "".join(self.pieces)

    def extend(self, part: "_Draft") -> None:
        self.id = self.id or part.id
        self.name = self.name or part.name
        self.extra = self.extra or part.extra
        self.pieces += part.pieces
        self.last_mark = part.last_mark or self.last_mark

    def is_whole(self) -> bool:
        return self.last_mark == "}" and ToolCall.parse("", self.arguments).error is None


class ToolCallAssembler:
    """Collects fragments into calls, in the order in which the calls began."""

    def __init__(self) -> None:
        self._drafts: list[_Draft] = []
        self._latest: dict[tuple[int | None, str], _Draft] = {}
        """By index and id, of which None and "" stand for any."""

    def add(self, fragment: Fragment) -> None:
        """Start a call with `fragment`, or extend the one that it belongs to."""
        part = _Draft(fragment)
        draft = self._latest.get((part.index, part.id)) or self._latest.get((part.index, ""))
        if draft is None or _starts_another(part, draft):
            self._start(part)
        elif part.arguments.lstrip().startswith("{") and draft.is_whole():
            if draft.arguments.strip() == "{}":  # It only held the place.
                draft.pieces, draft.last_mark = part.pieces, part.last_mark
            else:
                part.name = part.name or draft.name
                self._start(part)
        else:
            draft.extend(part)
            if draft.id:
                self._note(draft, draft.id)

    @property
    def lacks_arguments(self) -> bool:
        """Whether the last call has a name and, so far, nothing else."""
        return any(draft.name and not draft.pieces for draft in self._drafts[-1:])

    def calls(self) -> tuple[ToolCall, ...]:
        """Return the calls so far, leaving out the empty fragments that some servers pad with."""
        return tuple(
            ToolCall.parse(draft.name, draft.arguments, id=draft.id, extra=draft.extra)
            for draft in self._drafts
            if draft.name or draft.pieces
        )

    def _start(self, draft: _Draft) -> None:
        self._drafts.append(draft)
        self._note(draft, "")
        self._note(draft, draft.id)

    def _note(self, draft: _Draft, id: str) -> None:
        self._latest[draft.index, id] = self._latest[None, id] = draft


def _starts_another(part: _Draft, draft: _Draft) -> bool:
    if not (part.name and draft.name):
        return False
    if part.name != draft.name or (part.id and draft.id and part.id != draft.id):
        return True
    # The same name again: a second call to that tool, or a server that names every fragment.
    if part.id and not part.pieces:
        return False
    return draft.is_whole()
