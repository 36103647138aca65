"""The loop that every agent is built on: the model replies, its calls run, it replies again.

`ToolLoop` adds three nodes to a graph, and the graph's builder closes the loop:

    loop = ToolLoop(Model(provider, "Be brief."), [search], "messages")
    graph = Graph(loop.channels, on_abandon=loop.on_abandon)
    loop.add_to(graph)
    graph.add_edge(START, "model")
    graph.add_edge("tool", "model")

The loop knows nothing of subagents. They reach it as a `ToolSource`.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from eventgraph.agents.conversation import open_calls, since_user
from eventgraph.agents.middleware import State, ToolStep
from eventgraph.agents.model_node import LoopOptions, Model, Replier
from eventgraph.agents.tool_node import CALL, HAND_OVERS, Dispatcher, Writes, hand_over
from eventgraph.agents.tools import Tool, by_name
from eventgraph.core.errors import InvalidArgument
from eventgraph.core.topology import END
from eventgraph.engine.context import Context
from eventgraph.graph.builder import (
    AbandonedTask,
    Channel,
    Command,
    DeclaredNode,
    Graph,
    Replace,
    append,
)
from eventgraph.models.compaction import SUMMARY_LABEL
from eventgraph.models.messages import Message, Messages, ToolCall, ToolSpec

STEPS_PER_ROUND = 2
"""A reply commits a step before its calls run, so that it is in the state while they wait."""

STEPS_PER_ORDERED_ROUND = 1000
"""Where a reply's calls run one by one, each is a step."""

TOOL_NODE = "tool"
"""The node that runs one call, and writes its result."""

_SUMMARISED = "summarised_task_calls"
"""The channel that counts the open turn's calls to the tool source which a summary replaced."""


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

    `tools` sends each call to `tool`. It is `model` that follows a hand-over by one of several
    parallel calls, so that a round takes no third step to join them.
    """

    def __init__(
        self,
        model: Model,
        tools: Iterable[Callable[..., Any]],
        channel: str,
        source: ToolSource | None = None,
        *,
        options: LoopOptions | None = None,
        parallel: bool = True,
    ) -> None:
        options = options or LoopOptions(channel=channel, asks_about_repeats=False)
        self._source, self._tools, self._channel = source, by_name(tools), channel
        self._source_specs = source.specs if source else {}
        for name in self._tools.keys() & self._source_specs.keys():
            raise InvalidArgument(f"The subagents need the tool name {name!r}. Rename that tool.")
        specs = (*(tool.spec for tool in self._tools.values()), *self._source_specs.values())
        self._replier = Replier(model, specs, options)
        self._dispatcher = Dispatcher(options, model.provider, self._tools, parallel=parallel)
        self._then = END
        self.channels = {
            channel: Channel(Messages),
            CALL: Channel(ToolCall),
            HAND_OVERS: Channel(list[list[str]], reducer=append),
        }
        if source and options.compact_at:
            self.channels[_SUMMARISED] = Channel(int, initial=0)

    def add_to(self, graph: Graph, *, then: str = END) -> None:
        """Add the nodes, and go to `then` after a reply with no calls or a tool's END.

        The edges into `model` and out of `tool` are the caller's to add.
        """
        self._then = then
        replier, is_quiet = self._replier, self._dispatcher.is_quiet and not self._source
        model = DeclaredNode(
            self._reply,
            providers=replier.providers,
            blocking=replier.blocking(self._reply),
            is_quiet=replier.is_quiet,
        )
        graph.add_node("model", model)
        graph.add_node("tools", DeclaredNode(self._send_calls, is_quiet=True))
        subagents = self._source.graphs if self._source else ()
        graph.add_node(
            TOOL_NODE, DeclaredNode(self._run_call, subagents=subagents, is_quiet=is_quiet)
        )
        graph.add_conditional_edges("model", self._route, {"calls": "tools", "done": then})

    def on_abandon(self, state: State, tasks: list[AbandonedTask]) -> list[Writes]:
        """Give each open call its result: the real one and its writes, if the tool ran."""
        return self._dispatcher.on_abandon(state, tasks, self._source_specs)

    async def _reply(self, state: State, ctx: Context) -> Command:
        if command := hand_over(state):
            return command
        writes = await self._replier.reply(state, ctx)
        said = writes[0][1]
        if self._source and _SUMMARISED in self.channels and isinstance(said, Replace):
            turns = map(since_user, (state[self._channel], said.value[:-1]))
            before, after = map(self._source.count_calls, turns)
            writes.append((_SUMMARISED, self._summarised_calls(state) + before - after))
        return Command(update=writes)

    def _route(self, state: State) -> str:
        return "calls" if open_calls(state[self._channel]) else "done"

    def _send_calls(self, state: State) -> Command:
        sends = self._dispatcher.sends(state, TOOL_NODE)
        # An update may have given every call its result while the thread was paused.
        return Command(sends=sends) if sends else Command(goto="model")

    def _run_call(self, state: State, ctx: Context) -> Command | Awaitable[Command]:
        call, tools = state[CALL], self._tools
        if self._source and call.name not in tools:
            summarised = self._summarised_calls(state)
            tools = tools | self._source.tools_for(call, state[self._channel], summarised)
        return self._dispatcher.run(state, ctx, tools, self._finish_call)

    def _finish_call(self, step: ToolStep) -> Command:
        step.goto[:] = [self._then if node == END else node for node in step.goto]
        return self._dispatcher.command(step, again="tools", join=None)

    def _summarised_calls(self, state: State) -> int:
        """How many of this turn's calls to the tool source a summary has replaced."""
        if _SUMMARISED not in self.channels:
            return 0
        said = (each.content for each in reversed(state[self._channel]) if each.role == "user")
        return state[_SUMMARISED] if next(said, "").startswith(SUMMARY_LABEL) else 0
