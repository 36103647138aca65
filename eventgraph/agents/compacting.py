"""A tool loop that keeps its conversation within a budget."""

from collections.abc import Callable, Iterable
from typing import Any

from eventgraph.agents.conversation import since_user
from eventgraph.agents.loop import State, ToolLoop, Writes
from eventgraph.agents.model import Model
from eventgraph.agents.subagents.team import Team
from eventgraph.core.errors import InvalidArgument
from eventgraph.engine.durable.context import Context
from eventgraph.engine.options import check_count
from eventgraph.graph.channels import Channel, Replace
from eventgraph.models.blocking import on_worker
from eventgraph.models.compaction import LABEL, compact_history
from eventgraph.models.supervisor import Supervisor

_SUMMARISED = "summarised_task_calls"
"""Those of the open turn that the summary replaced, which still count towards its bound."""


class CompactingLoop(ToolLoop):
    """The summary replaces the old messages in the state. Earlier steps still hold them."""

    def __init__(
        self,
        model: Model,
        tools: Iterable[Callable[..., Any]],
        channel: str,
        team: Team | None,
        max_tokens: int,
    ) -> None:
        check_count("compact_at", max_tokens, least=1)
        if isinstance(model.provider, Supervisor):
            raise InvalidArgument(
                "A profile sends its epoch and trims nothing, so `compact_at` cannot serve it. "
                "Have the host append a summary, and activate an epoch that starts there."
            )
        super().__init__(model, tools, channel, team)
        self._max_tokens = max_tokens
        if team:
            self.channels[_SUMMARISED] = Channel(int, initial=0)

    async def _reply(self, state: State, ctx: Context) -> Writes:
        channel, provider = self._channel, self.model.provider
        history = await on_worker(
            compact_history, state[channel], provider, max_tokens=self._max_tokens, ctx=ctx
        )
        if not history.compacted:
            return await super()._reply(state, ctx)
        writes = await super()._reply({**state, channel: history.messages}, ctx)
        if self.team:
            turns = map(since_user, (state[channel], history.messages))
            before, after = map(self.team.count_calls, turns)
            writes[_SUMMARISED] = self._unseen(state) + before - after
        return writes | {channel: Replace([*history.messages, *writes[channel]])}

    def _unseen(self, state: State) -> int:
        said = (
            message.content for message in reversed(state[self._channel]) if message.role == "user"
        )
        return state[_SUMMARISED] if next(said, "").startswith(LABEL) else 0
