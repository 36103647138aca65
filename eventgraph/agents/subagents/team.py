"""Delegation: a parent's subagents, as the task tools that its model sees.

Subagents that take text share the tool `task`. One with a typed input gets its own, `task_<id>`.
A call to either runs the subagent on a child thread, within the bounds of a `Delegation`, and the
child's report is the tool's result.
"""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Literal
from weakref import WeakValueDictionary

from msgspec import Struct

from eventgraph.agents.conversation import since_user
from eventgraph.agents.schemas import DoesNotFit, convert, object_schema, schema_of, to_text
from eventgraph.agents.subagents.calls import BuiltAgent, DelegatedRun
from eventgraph.agents.subagents.outcomes import NotStarted, Outcome, Refused, Reported
from eventgraph.agents.tool_calls import cut_short
from eventgraph.agents.tools import Escalation, Tool, ToolError, tool
from eventgraph.core.errors import EventgraphError, InvalidArgument, suggest
from eventgraph.core.limits import check_count
from eventgraph.core.showing import bounded
from eventgraph.engine.children import ChildRun
from eventgraph.engine.context import Context
from eventgraph.models.messages import Message, ToolCall, ToolSpec

_TASK = "task"


@bounded
@dataclass(frozen=True, kw_only=True)
class Delegation:
    """The bounds of an agent that delegates.

    A call past a bound gets a tool error, except that extra children wait for their turn.
    """

    max_live_children: int = 4
    max_task_calls: int = 16
    """In one turn, which a user's message begins."""
    max_depth: int = 1
    """How many levels of children there may be below this agent."""
    max_report_bytes: int = 64 * 1024
    on_refusal: Literal["tool_error", "fail"] = "tool_error"
    """With "fail", a child that gives no report fails the parent, whose `recover` continues it."""

    def __post_init__(self) -> None:
        check_count("max_live_children", self.max_live_children, least=1)
        check_count("max_task_calls", self.max_task_calls, least=0)
        check_count("max_depth", self.max_depth, least=0)
        check_count("max_report_bytes", self.max_report_bytes, least=1)
        if self.on_refusal not in ("tool_error", "fail"):
            raise InvalidArgument(
                f"`on_refusal` is 'tool_error' or 'fail', not {self.on_refusal!r}."
            )


def child_bounds(parent: Delegation, own: Delegation | None) -> Delegation:
    """A child's bounds: its own or else its parent's, and never deeper than those allow."""
    bounds = own or parent
    return replace(bounds, max_depth=max(min(bounds.max_depth, parent.max_depth - 1), 0))


class SubagentRefused(Escalation):
    """Under `on_refusal="fail"`, the cause of the parent's failure."""

    outcome: Refused


class _TaskArguments(Struct):
    subagent_type: str
    description: str


class Team:
    """The `ToolSource` whose tools run subagents."""

    def __init__(self, members: Sequence[BuiltAgent], bounds: Delegation) -> None:
        ids = [member.id for member in members]
        for twice in (id for id in ids if ids.count(id) > 1):
            raise InvalidArgument(f"Two subagents are named {twice!r}. Give each its own id.")
        self._bounds = bounds
        self.graphs = [member.graph for member in members]
        self._text = {m.id: m for m in members if m.input is str}
        self._typed = {f"{_TASK}_{m.id}": m for m in members if m.input is not str}
        self.specs = {_TASK: _text_spec(self._text)} if self._text else {}
        self.specs |= {name: _typed_spec(name, member) for name, member in self._typed.items()}
        self._semaphores = WeakValueDictionary[object, asyncio.Semaphore]()

    def tools_for(
        self, call: ToolCall, messages: Sequence[Message], summarised: int
    ) -> dict[str, Tool[..., Any]]:
        """The task tools, for this one call. They are repeatable, since a child is durable."""

        async def task(_ctx: Context, /, **_arguments: Any) -> str:
            try:
                self._check_bounds(call, messages, summarised)
                member, input = self._assignment(call)
            except ToolError as refusal:
                raise (refusal if ChildRun(_ctx).is_new else cut_short(refusal)) from None
            return self._report(member.id, await self._delegate(_ctx, member, input, call))

        return dict.fromkeys(self.specs, tool(task, repeatable=True))

    def count_calls(self, messages: Iterable[Message]) -> int:
        return sum(call.name in self.specs for message in messages for call in message.tool_calls)

    def _check_bounds(self, call: ToolCall, messages: Sequence[Message], summarised: int) -> None:
        if not self._bounds.max_depth:
            raise ToolError("The depth limit allows no subagents here. Do the work yourself.")
        reply, *earlier = (m for m in _this_turn(messages) if m.role == "assistant")
        preceding = takewhile(lambda each: each.id != call.id, reply.tool_calls)
        made = (
            summarised
            + self.count_calls(earlier)
            + sum(each.name in self.specs for each in preceding)
        )
        if made >= (limit := self._bounds.max_task_calls):
            raise ToolError(f"The limit of {limit} task calls in a turn is reached. Go on without.")

    def _assignment(self, call: ToolCall) -> tuple[BuiltAgent, Any]:
        try:
            if member := self._typed.get(call.name):
                is_whole = _is_object(schema_of(member.input))
                data = call.arguments if is_whole else call.arguments.get("input")
                return member, convert(data, member.input)
            task = convert(call.arguments, _TaskArguments)
        except DoesNotFit as error:
            raise ToolError(f"Invalid arguments: {error}.") from None
        if (name := task.subagent_type) not in self._text:
            raise ToolError(f"There is no subagent {name!r}. {suggest(name, self._text)}")
        return self._text[name], task.description

    async def _delegate(
        self, ctx: Context, member: BuiltAgent, input: Any, call: ToolCall
    ) -> Outcome[Any]:
        parent = asyncio.get_running_loop(), ctx.thread
        semaphore = self._semaphores.setdefault(
            parent, asyncio.Semaphore(self._bounds.max_live_children)
        )
        async with semaphore:
            try:
                return await DelegatedRun(member, {}, input, ChildRun(ctx), call.id).aperform()
            except EventgraphError as error:  # A changed graph, say. The model cannot mend that.
                raise Escalation(f"Subagent {member.id!r} cannot run: {error}") from error

    def _report(self, agent: str, outcome: Outcome[Any]) -> str:
        if isinstance(outcome, Refused | NotStarted):
            message = f"Subagent {agent!r} gave no report, because {outcome.reason}"
            if self._bounds.on_refusal == "fail" and isinstance(outcome, Refused):
                raise SubagentRefused(message, outcome=outcome)
            raise ToolError(message)
        assert isinstance(outcome, Reported)  # A suspended child has paused the task.
        text, limit = to_text(outcome.report), self._bounds.max_report_bytes
        if (size := len(text.encode(errors="replace"))) > limit:
            raise ToolError(
                f"The report of subagent {agent!r} has {size} bytes, over the limit of {limit}. "
                "Ask for a shorter one."
            )
        return text


def _this_turn(messages: Sequence[Message]) -> list[Message]:
    """The turn up to its last reply, newest first. An update may have added a message since."""
    last = max(index for index, message in enumerate(messages) if message.role == "assistant")
    return list(since_user(messages[: last + 1]))


def _text_spec(members: dict[str, BuiltAgent]) -> ToolSpec:
    listed = "".join(f"\n- {id}: {member.description}" for id, member in members.items())
    properties = {
        "subagent_type": {"type": "string", "enum": list(members)},
        "description": {"type": "string", "description": "The task, with all that it needs."},
    }
    return ToolSpec(
        _TASK,
        f"Give a task to a subagent, which sees nothing else, and get its report.{listed}",
        {"type": "object", "properties": properties, "required": list(properties)},
    )


def _typed_spec(name: str, member: BuiltAgent) -> ToolSpec:
    schema = schema_of(member.input)
    if not _is_object(schema):
        schema = object_schema({"input": member.input}) | {"required": ["input"]}
    return ToolSpec(name, member.description, schema)


def _is_object(schema: dict[str, Any]) -> bool:
    return schema.get("type") == "object"
