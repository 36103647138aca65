"""The loop that every agent is built on: the model replies, its calls run, it replies again.

`ToolLoop` adds three nodes to a graph, and the graph's builder closes the loop:

    loop = ToolLoop(Model(provider, "Be brief."), [search], "messages")
    graph = Graph(loop.channels, on_abandon=loop.on_abandon)
    loop.add_to(graph)
    graph.add_edge(START, "model")
    graph.add_edge("tool", "model")

The loop knows nothing of subagents. They reach it as a `ToolSource`.
"""

from collections.abc import Awaitable, Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Protocol

from msgspec.structs import replace

from eventgraph.agents.tool_calls import effect_key, error_result, result_message, run_call
from eventgraph.agents.tools import Tool, by_name
from eventgraph.core.errors import InvalidArgument
from eventgraph.core.limits import check_count
from eventgraph.core.topology import END
from eventgraph.engine.context import Context
from eventgraph.engine.pool import on_worker
from eventgraph.graph.builder import (
    AbandonedTask,
    Channel,
    Command,
    DeclaredNode,
    Graph,
    Replace,
    Send,
)
from eventgraph.models.compaction import SUMMARY_LABEL, compact_history
from eventgraph.models.durable import acall_model
from eventgraph.models.messages import Message, Messages, Request, ToolCall, ToolSpec, is_cut_off
from eventgraph.models.provider import Phase, Provider, Speaker, Supervisor

State = Mapping[str, Any]
Writes = dict[str, Any]

STEPS_PER_ROUND = 2
"""A reply commits a step before its calls run, so that it is in the state while they wait."""

TOOL_NODE = "tool"
"""The node that runs one call, and writes its result."""

_CALL = "tool_call"
"""The channel in which a Send carries its call."""
_SUMMARISED = "summarised_task_calls"
"""The channel that counts the open turn's calls to the tool source which a summary replaced."""


@dataclass(frozen=True)
class Model:
    """A model with its instructions, as the nodes of an agent call it."""

    provider: Provider
    instructions: str
    name: str = ""
    """Empty means the provider's."""
    phase: Phase = ""
    schema: dict[str, Any] | None = None
    """The JSON schema of its replies, for a server that can hold a model to one."""
    is_correction: bool = False
    """With `instructions` and `phase`, what a `Supervisor` is told of the node that calls."""

    async def reply(
        self, ctx: Context, messages: Iterable[Message], tools: tuple[ToolSpec, ...] = ()
    ) -> Message:
        system = [Message("system", self.instructions)] if self.instructions else []
        request = Request((*system, *messages), tools, model=self.name, schema=self.schema)
        provider = self.provider
        if isinstance(provider, Supervisor):
            provider = provider.serving(Speaker(self.instructions, self.phase, self.is_correction))
        reply = await acall_model(ctx, provider, request)
        # A reply from an older log, or one that a person supplied, may lack the mark.
        cut_off = is_cut_off(reply) and not reply.message.tool_calls
        return replace(reply.message, partial=True) if cut_off else reply.message


class ToolSource(Protocol):
    """Tools that depend on the conversation, so are made anew for each call, as subagents' are."""

    @property
    def specs(self) -> Mapping[str, ToolSpec]:
        """What the model is shown, by the name of each tool."""

    @property
    def graphs(self) -> Sequence[Graph]:
        """The graphs that the tools run as children, each named after its agent."""

    def tools_for(
        self, call: ToolCall, messages: Sequence[Message], summarised: int
    ) -> dict[str, Tool[..., Any]]:
        """The tools for one call. A summary has replaced `summarised` of the turn's calls."""

    def count_calls(self, messages: Iterable[Message]) -> int:
        """How many of the calls in `messages` are to these tools."""


class ToolLoop:
    """The nodes `model`, `tools` and `tool`, over the conversation in `channel`.

    `tools` sends each call to `tool`. So each is a task of its own: saved when it finishes,
    waiting alone for its approval, and written in call order.
    """

    def __init__(
        self,
        model: Model,
        tools: Iterable[Callable[..., Any]],
        channel: str,
        source: ToolSource | None = None,
    ) -> None:
        self.model, self.source, self._tools, self._channel = model, source, by_name(tools), channel
        self._source_specs = source.specs if source else {}
        for name in self._tools.keys() & self._source_specs.keys():
            raise InvalidArgument(f"The subagents need the tool name {name!r}. Rename that tool.")
        self._specs = (*(tool.spec for tool in self._tools.values()), *self._source_specs.values())
        self.channels = {channel: Channel(Messages), _CALL: Channel(ToolCall)}
        self._sendable = SendableCache()

    def add_to(self, graph: Graph, *, then: str = END) -> None:
        """Add the nodes, and go to `then` after a reply with no calls.

        The edges into `model` and out of `tool` are the caller's to add.
        """
        graph.add_node("model", DeclaredNode(self._reply, providers=[self.model.provider]))
        graph.add_node("tools", self._send_calls)
        subagents = self.source.graphs if self.source else ()
        graph.add_node(TOOL_NODE, DeclaredNode(self._run_call, subagents=subagents))
        graph.add_conditional_edges("model", self._route, {"calls": "tools", "done": then})

    def on_abandon(self, state: State, tasks: list[AbandonedTask]) -> Writes:
        """Give each open call its result: the real one, if the tool ran."""
        begun = {task.input[_CALL].id: task for task in tasks if task.input}
        calls = _open_calls(state[self._channel])
        provider = self.model.provider
        is_vetted = isinstance(provider, Supervisor) and provider.vets_results
        results = [
            _abandoned_result(call, begun.get(call.id), self._source_specs, is_vetted)
            for call in calls
        ]
        return {self._channel: results} if results else {}

    async def _reply(self, state: State, ctx: Context) -> Writes:
        messages = self._sendable.of(state[self._channel])
        return {self._channel: [await self.model.reply(ctx, messages, self._specs)]}

    def _route(self, state: State) -> str:
        return "calls" if _open_calls(state[self._channel]) else "done"

    def _send_calls(self, state: State) -> Command:
        sends = [Send(TOOL_NODE, {_CALL: call}) for call in _open_calls(state[self._channel])]
        # An update may have given every call its result while the thread was paused.
        return Command(sends=sends) if sends else Command(goto="model")

    def _run_call(self, state: State, ctx: Context) -> Writes | Awaitable[Writes]:
        call, tools = state[_CALL], self._tools
        if self.source and call.name not in tools:
            summarised = self._summarised_calls(state)
            tools = tools | self.source.tools_for(call, state[self._channel], summarised)
        outcome = run_call(ctx, tools, call, self.model.provider)
        if isinstance(outcome, Message):
            return {self._channel: [outcome]}
        return self._await_result(outcome)

    def _summarised_calls(self, state: State) -> int:
        """How many of this turn's calls to the tool source a summary has replaced."""
        return 0

    async def _await_result(self, run: Callable[[], Awaitable[Message]]) -> Writes:
        return {self._channel: [await run()]}


def _abandoned_result(
    call: ToolCall, task: AbandonedTask | None, task_tools: Container[str], is_vetted: bool
) -> Message:
    """The result of a call whose turn was abandoned, which tells the model how far it got."""
    if task and task.writes:
        message: Message = task.writes[0][1][0]
        return message
    if task and effect_key(call) in task.results:
        if is_vetted:
            return error_result(call, "The tool ran, but the host has withheld its result.")
        return result_message(call, task.results[effect_key(call)])
    if task and call.name in task_tools:
        return error_result(call, "The subagent was abandoned. It may have done part of the task.")
    if task and task.in_doubt:
        return error_result(call, "The call was interrupted. It may or may not have taken effect.")
    if task and task.results:
        done = ", ".join(key.rpartition("/")[2] for key in task.results)
        return error_result(call, f"The turn was abandoned midway through it, after: {done}.")
    return error_result(call, "The turn was abandoned before this call was carried out.")


class CompactingLoop(ToolLoop):
    """A tool loop that keeps its conversation within `max_tokens`.

    A summary replaces the old messages in the state. Earlier steps still hold them.
    """

    def __init__(
        self,
        model: Model,
        tools: Iterable[Callable[..., Any]],
        channel: str,
        source: ToolSource | None,
        max_tokens: int,
    ) -> None:
        check_count("compact_at", max_tokens, least=1)
        if isinstance(model.provider, Supervisor):
            raise InvalidArgument(
                "A profile sends its epoch and trims nothing, so `compact_at` cannot serve it. "
                "Have the host append a summary, and activate an epoch that starts there."
            )
        super().__init__(model, tools, channel, source)
        self._max_tokens = max_tokens
        if source:
            self.channels[_SUMMARISED] = Channel(int, initial=0)

    async def _reply(self, state: State, ctx: Context) -> Writes:
        channel, provider = self._channel, self.model.provider
        history = await on_worker(
            compact_history, state[channel], provider, max_tokens=self._max_tokens, ctx=ctx
        )
        if not history.compacted:
            return await super()._reply(state, ctx)
        writes = await super()._reply({**state, channel: history.messages}, ctx)
        if self.source:
            turns = map(since_user, (state[channel], history.messages))
            before, after = map(self.source.count_calls, turns)
            writes[_SUMMARISED] = self._summarised_calls(state) + before - after
        return writes | {channel: Replace([*history.messages, *writes[channel]])}

    def _summarised_calls(self, state: State) -> int:
        said = (
            message.content for message in reversed(state[self._channel]) if message.role == "user"
        )
        return state[_SUMMARISED] if next(said, "").startswith(SUMMARY_LABEL) else 0


# Matching the tool calls of a conversation with their results.


def _open_calls(messages: Sequence[Message]) -> list[ToolCall]:
    """The calls of the last reply that have no result yet."""
    answered = set()
    for message in reversed(messages):
        if message.role == "assistant":
            return [call for call in message.tool_calls if call.id not in answered]
        answered.add(message.tool_call_id)
    return []


def since_user(messages: Sequence[Message]) -> Iterator[Message]:
    """The messages after the user's last, newest first."""
    return takewhile(lambda message: message.role != "user", reversed(messages))


def sendable(messages: Iterable[Message]) -> list[Message]:
    """The conversation as servers demand it: each reply followed by one result for each call.

    An agent's own messages are so already. A caller's input or update may part a call from its
    result, or give it none or two. This runs before each model call, on conversations of any
    length, so the usual path through the loop calls no Python function.
    """
    sent: list[Message] = []
    waiting: dict[str | None, ToolCall] = {}
    held: list[Message] = []
    for message in messages:
        if message.role == "assistant":
            if waiting:
                sent += map(_no_result, waiting.values())
                waiting = {}
            if held:
                sent += held
                held = []
            for call in message.tool_calls:
                waiting[call.id] = call
            sent.append(message)
        elif message.role != "tool":
            held.append(message)
        elif waiting.pop(message.tool_call_id, None):
            sent.append(message)
    return [*sent, *map(_no_result, waiting.values()), *held]


class SendableCache:
    """`sendable`, but it skips the start of a conversation if that is what it last returned."""

    def __init__(self) -> None:
        self._last: list[Message] = []

    def of(self, messages: list[Message]) -> list[Message]:
        last = self._last  # Read once: other threads of the graph replace it.
        known = messages[: len(last)]
        if known != last:
            known = []
        self._last = sent = known + sendable(messages[len(known) :])
        return sent


def _no_result(call: ToolCall) -> Message:
    return error_result(call, "This call has no result.")
