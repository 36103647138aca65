"""The tool step: the calls of one reply, each a task. `ToolNode` is that step for any graph.

    graph = Graph(AgentState)
    graph.add_node("model", ModelNode(provider, tools))
    graph.add_node("tools", ToolNode(tools))
    graph.add_conditional_edges("model", has_tool_calls, {True: "tools", False: END})
    graph.add_edge("tools", "model")

Each call goes out as a Send. So it is saved when it finishes, waits alone for its approval, and is
written in call order. From the outside in, its chain is: the repeat guard, reading on in a cut
result, the user's middleware, approvals, a strict profile's hooks, and the durable call.
"""

from collections.abc import Awaitable, Callable, Container, Iterable, Mapping
from functools import partial
from typing import Annotated, Any, TypedDict, TypeVar

from msgspec.structs import replace

from eventgraph.agents.approvals import Approvals
from eventgraph.agents.conversation import ends_with_result, error_result, open_calls
from eventgraph.agents.middleware import (
    Middleware,
    State,
    ToolContext,
    ToolStep,
    checked_middleware,
    tool_chain,
    without_loop,
    wraps_tools,
)
from eventgraph.agents.model_node import LoopOptions, joined_writes
from eventgraph.agents.notes import FINDING
from eventgraph.agents.shortening import READER
from eventgraph.agents.tool_calls import (
    EarlierAttempts,
    Supervision,
    commanded_writes,
    effect_key,
    result_message,
    run_tool,
)
from eventgraph.agents.tools import Tool, by_name, has_own_checks, is_async
from eventgraph.core.errors import InvalidGraph, suggest
from eventgraph.core.showing import bounded
from eventgraph.engine.attempts import stream_event
from eventgraph.engine.context import Context, host_of
from eventgraph.engine.results import TOOL_CALL, ToolCompleted
from eventgraph.graph.builder import AbandonedTask, Command, DeclaredNode, Replace, Send, append
from eventgraph.models.messages import Message, Messages, ToolCall, as_message
from eventgraph.models.provider import Provider, Supervisor

T = TypeVar("T")
Writes = dict[str, Any]
Tools = Mapping[str, Tool[..., Any]]

CALL = TOOL_CALL
HAND_OVERS = "hand_overs"


class AgentState(TypedDict, total=False):
    """The channels that `ModelNode` and `ToolNode` need. Derive a graph's schema from it."""

    messages: Messages
    tool_call: ToolCall
    """In the task of a call, that call. Elsewhere it is None."""
    hand_overs: Annotated[list[list[str]], append]
    """Where the parallel calls of one reply asked to go, until all of them have ended."""


def has_tool_calls(state: State) -> bool:
    """For a conditional edge: whether the last reply has calls with no result yet."""
    return bool(open_calls(state["messages"]))


class Dispatcher:
    """The tool step: it sends out the open calls, and gives each its result and its way on."""

    def __init__(
        self, options: LoopOptions, provider: Provider | None, tools: Tools, *, parallel: bool
    ) -> None:
        self._channel, self._is_parallel = options.channel, parallel
        self._ordered = {name for name, tool in tools.items() if tool.ordered}
        chain = [*options.chain(provider), Approvals()]
        self._may_suspend = self._vets_results = any(map(wraps_tools, options.middleware))
        if isinstance(provider, Supervisor):
            chain.append(Supervision(provider))
            self._vets_results |= provider.vets_results
        self._chain = tool_chain(chain, run_tool)
        has_rules = any(map(has_own_checks, tools.values()))
        self.is_quiet = not (self._may_suspend or has_rules or isinstance(provider, Supervisor))
        """Whether no hook, rule or check of the user's comes before a call's effect."""

    def sends(self, state: State, node: str) -> list[Send]:
        messages = state[self._channel]
        calls = open_calls(messages, have_begun=ends_with_result(messages))
        return [Send(node, {CALL: call}) for call in (calls if self._at_once(calls) else calls[:1])]

    def _at_once(self, calls: list[ToolCall]) -> bool:
        return self._is_parallel and not any(call.name in self._ordered for call in calls)

    def run(
        self, state: State, ctx: Context, tools: Tools, finish: Callable[[ToolStep], T]
    ) -> T | Awaitable[T]:
        """Run the task's call, and give what `finish` makes of its step.

        A sync tool runs here and not on an event loop, unless a user's middleware may need one.
        That spares it two changes of OS thread.
        """
        call = state[CALL]
        tool = tools.get(call.name)
        is_on_loop = self._may_suspend or (tool is not None and is_async(tool))
        step = ToolStep(ToolContext(ctx, state, is_on_loop=is_on_loop), state, call, tool)
        work = self._run(step, tools, finish)
        return work if is_on_loop else without_loop(work)

    async def _run(self, step: ToolStep, tools: Tools, finish: Callable[[ToolStep], T]) -> T:
        call = step.call
        if step.tool is None and not call.error and call.name != READER:
            earlier = EarlierAttempts.of(step)
            if earlier.asked_approval or earlier.began:
                error = f"The tool {call.name!r} has been removed, so the call cannot run."
            else:
                error = f"Unknown tool {call.name!r}. {suggest(call.name, tools)}"
            step = step.replace(call=replace(call, error=error))
        result = await self._chain(step)
        told = call.name, call.arguments, call.id, result.content, result.is_error
        stream_event(host_of(step.ctx), ToolCompleted, *told)
        step.writes[:] = self._with_result(step.writes, result)
        return finish(step)

    def _with_result(self, writes: list[tuple[str, Any]], result: Message) -> list[tuple[str, Any]]:
        (channel, said), *others = joined_writes(writes, self._channel)
        return [(channel, _said_with(said, result)), *others]

    def command(self, step: ToolStep, *, again: str, join: list[str] | None) -> Command:
        """The task's writes, and where it leads.

        One by one, a call leads to the node `again` for the next, and a hand-over cancels the
        rest. Parallel calls lead to `join`, which follows the first of their hand-overs.
        """
        calls = open_calls(step.state[self._channel], have_begun=True)
        others = [call for call in calls if call.id != step.call.id]
        if others and self._at_once(calls):
            noted = [(HAND_OVERS, [step.goto])] if step.goto else []
            return Command(update=[*step.writes, *noted], goto=join)
        if others and step.goto:
            text = "An earlier call ended this agent's turn, so this one was not run."
            step.writes.append((self._channel, [error_result(call, text) for call in others]))
        return Command(update=step.writes, goto=step.goto or (again if others else None))

    def on_abandon(
        self, state: State, tasks: list[AbandonedTask], task_tools: Container[str] = ()
    ) -> list[Writes]:
        """Give each open call its result: the real one and its writes, if the tool ran."""
        begun = {task.input[CALL].id: task for task in tasks if task.input and CALL in task.input}
        kept: list[Writes] = [{HAND_OVERS: Replace([])}] if state[HAND_OVERS] else []
        answered: set[str | None] = set()
        messages = state[self._channel]
        for call in open_calls(messages, have_begun=bool(begun) or ends_with_result(messages)):
            if call.id in answered:  # An earlier call's hand-over has cancelled it.
                continue
            task = begun.get(call.id)
            writes = task.writes if task else None
            if not writes:
                result = _abandoned_result(call, task, task_tools, self._vets_results)
                outcome = task.results.get(effect_key(call)) if task else None
                writes = self._with_result(commanded_writes(outcome), result)
            kept += ({name: value} for name, value in writes if name != HAND_OVERS)
            answered |= _answered_by(writes, self._channel)
        return kept


def hand_over(state: State) -> Command | None:
    """Where the first of the last reply's parallel calls to ask for it leads, if one did."""
    if not state[HAND_OVERS]:
        return None
    return Command(update={HAND_OVERS: Replace([])}, goto=state[HAND_OVERS][0])


def _said_with(write: list[Any] | Replace, result: Message) -> list[Message] | Replace:
    """A task's write to the conversation. A result that the tool wrote there itself stands."""
    if isinstance(write, Replace):
        kept = [as_message(each) for each in write.value]
        is_open = any(call.id == result.tool_call_id for call in open_calls(kept))
        return Replace([*kept, result] if is_open else kept)
    said = [as_message(each) for each in write]
    is_answered = any(message.tool_call_id == result.tool_call_id for message in said)
    return said if is_answered else [result, *said]


def _answered_by(writes: list[tuple[str, Any]], channel: str) -> set[str | None]:
    added = (value for name, value in writes if name == channel and isinstance(value, list))
    return {message.tool_call_id for messages in added for message in messages}


def _abandoned_result(
    call: ToolCall, task: AbandonedTask | None, task_tools: Container[str], is_vetted: bool
) -> Message:
    """The result of a call whose task never ended, which tells the model how far it got."""
    if task is None:
        return error_result(call, "The turn was abandoned before this call was carried out.")
    if effect_key(call) in task.results:
        if is_vetted:
            return error_result(call, "The tool ran, but the host has withheld its result.")
        return result_message(call, task.results[effect_key(call)])
    if call.name in task_tools:
        return error_result(call, "The subagent was abandoned. It may have done part of the task.")
    if any(not key.startswith(FINDING) for key in task.in_doubt):
        return error_result(call, "The call was interrupted. It may or may not have taken effect.")
    done = ", ".join(key.rpartition("/")[2] for key in task.results if not key.startswith(FINDING))
    if done:
        return error_result(call, f"The turn was abandoned midway through it, after: {done}.")
    return error_result(call, "The turn was abandoned before this call was carried out.")


@bounded
class ToolNode(DeclaredNode):
    """A node that runs the last reply's calls, and adds their results to `messages`.

    Once all have a result, the node's edges are followed, unless a tool's `Command` leads
    elsewhere. `abandon` keeps what was done, by `on_abandon`, which a graph's own should call.
    `provider` is needed only if it is a strict profile's, whose hooks then see each call.
    """

    __name__ = "tools"  # Its node's, unless `add_node` is given another.

    def __init__(
        self,
        tools: Iterable[Callable[..., Any]],
        *,
        parallel_tools: bool = True,
        max_result_chars: int | None = None,
        middleware: Iterable[Middleware] = (),
        provider: Provider | None = None,
    ) -> None:
        checked = checked_middleware(middleware)
        options = LoopOptions(max_result_chars=max_result_chars, middleware=checked)
        self._tools = by_name(tools)
        self._dispatcher = Dispatcher(options, provider, self._tools, parallel=parallel_tools)
        super().__init__(self._run, providers=[provider] if provider else (), keep=self.on_abandon)

    def on_abandon(self, state: State, tasks: list[AbandonedTask]) -> list[Writes]:
        """Give each open call its result: the real one and its writes, if the tool ran."""
        return self._dispatcher.on_abandon(state, tasks)

    def _run(self, state: State, ctx: Context) -> Command | Awaitable[Command] | None:
        """The node sends each call to itself, and runs once more to join parallel ones."""
        if missing := sorted(AgentState.__annotations__.keys() - state.keys()):
            raise InvalidGraph(
                f"The ToolNode {ctx.node!r} needs the channels {missing}. Derive the graph's "
                "schema from AgentState.",
                node=ctx.node,
            )
        if state[CALL] is not None:
            finish = partial(self._dispatcher.command, again=ctx.node, join=[ctx.node])
            return self._dispatcher.run(state, ctx, self._tools, finish)
        if sends := self._dispatcher.sends(state, ctx.node):
            stale = {HAND_OVERS: Replace([])} if state[HAND_OVERS] else None
            return Command(update=stale, sends=sends, goto=[])
        return hand_over(state)
