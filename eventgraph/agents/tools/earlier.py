"""What earlier attempts at a tool call have logged. The tool may have changed since."""

from dataclasses import dataclass
from typing import Any

from eventgraph.core.codec.outside import plain
from eventgraph.core.state import QUESTION, effect_slot
from eventgraph.engine.durable.context import Context

_APPROVAL = f"{QUESTION}0"  # A tool's own questions lie within its effect.


@dataclass(frozen=True)
class Earlier:
    asked_approval: bool
    asked_outcome: bool
    """Whether a person was asked to settle it, as a call in doubt."""
    arguments: dict[str, Any] | None
    """Those that it began with, if it began."""
    finished: bool

    @classmethod
    def of(cls, ctx: Context, key: str) -> "Earlier":
        """For the task's one call, whose effect has this key."""
        task, slot = ctx._attempt.task.folded, effect_slot(key, 0)
        effect = task.effects.get(slot)
        return cls(
            asked_approval=_APPROVAL in task.questions,
            asked_outcome=slot in task.questions,
            arguments=plain(effect.arguments)["args"][0] if effect else None,
            finished=bool(effect and effect.completed),
        )
