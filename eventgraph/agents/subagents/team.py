"""A parent's subagents, as the task tools that its model sees."""

import asyncio
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any
from weakref import WeakValueDictionary

from msgspec import Struct

from eventgraph.agents.conversation import since_user
from eventgraph.agents.schemas import Unfit, convert, object_schema, schema_of, to_text
from eventgraph.agents.subagents.agent import Delegation
from eventgraph.agents.subagents.calls import DelegatedRun, Runnable
from eventgraph.agents.subagents.outcomes import NotStarted, Outcome, Refused, Reported
from eventgraph.agents.tools import Escalation, Tool, ToolError, cut_short, tool
from eventgraph.core.errors import EventgraphError, InvalidArgument, suggest
from eventgraph.engine.children import ChildRun
from eventgraph.engine.context import Context
from eventgraph.models.messages import Message, ToolCall, ToolSpec

TASK = "task"


class SubagentRefused(Escalation):
    """Under `on_refusal="fail"`, the cause of the parent's failure."""

    outcome: Refused


class _Task(Struct):
    subagent_type: str
    description: str


class Team:
    def __init__(self, members: Sequence[Runnable], bounds: Delegation) -> None:
        ids = [member.agent.id for member in members]
        for twice in (id for id in ids if ids.count(id) > 1):
            raise InvalidArgument(f"Two subagents are named {twice!r}. Give each its own id.")
        self.members, self._bounds = members, bounds
        self._text = {m.agent.id: m for m in members if m.agent.input is str}
        self._typed = {f"{TASK}_{m.agent.id}": m for m in members if m.agent.input is not str}
        self.specs = {TASK: _text_spec(self._text)} if self._text else {}
        self.specs |= {name: _typed_spec(name, member) for name, member in self._typed.items()}
        self._slots = WeakValueDictionary[object, asyncio.Semaphore]()

    def tools_for(
        self, call: ToolCall, messages: Sequence[Message], unseen: int
    ) -> dict[str, Tool[..., Any]]:
        """The task tools, for this one call. They are repeatable, since a child is durable.

        `unseen` is how many of the turn's task calls are no longer in `messages`.
        """

        async def task(_ctx: Context, /, **_arguments: Any) -> str:
            try:
                self._check_bounds(call, messages, unseen)
                member, input = self._assignment(call)
            except ToolError as refusal:
                raise (refusal if ChildRun(_ctx).is_new else cut_short(refusal)) from None
            return self._report(member.agent.id, await self._delegate(_ctx, member, input, call))

        return dict.fromkeys(self.specs, tool(task, repeatable=True))

    def count_calls(self, messages: Iterable[Message]) -> int:
        return sum(call.name in self.specs for message in messages for call in message.tool_calls)

    def _check_bounds(self, call: ToolCall, messages: Sequence[Message], unseen: int) -> None:
        if not self._bounds.max_depth:
            raise ToolError("The depth limit allows no subagents here. Do the work yourself.")
        reply, *earlier = (m for m in _this_turn(messages) if m.role == "assistant")
        beside = takewhile(lambda each: each.id != call.id, reply.tool_calls)
        made = unseen + self.count_calls(earlier) + sum(each.name in self.specs for each in beside)
        if made >= (limit := self._bounds.max_task_calls):
            raise ToolError(f"The limit of {limit} task calls in a turn is reached. Go on without.")

    def _assignment(self, call: ToolCall) -> tuple[Runnable, Any]:
        try:
            if member := self._typed.get(call.name):
                is_whole = _is_object(schema_of(member.agent.input))
                data = call.arguments if is_whole else call.arguments.get("input")
                return member, convert(data, member.agent.input)
            task = convert(call.arguments, _Task)
        except Unfit as unfit:
            raise ToolError(f"Invalid arguments: {unfit}.") from None
        if (name := task.subagent_type) not in self._text:
            raise ToolError(f"There is no subagent {name!r}. {suggest(name, self._text)}")
        return self._text[name], task.description

    async def _delegate(
        self, ctx: Context, member: Runnable, input: Any, call: ToolCall
    ) -> Outcome[Any]:
        parent = asyncio.get_running_loop(), ctx.thread
        slots = self._slots.setdefault(parent, asyncio.Semaphore(self._bounds.max_live_children))
        async with slots:
            try:
                return await DelegatedRun(member, {}, input, ChildRun(ctx), call.id).aperform()
            except EventgraphError as error:  # A changed graph, say. The model cannot mend that.
                raise Escalation(f"Subagent {member.agent.id!r} cannot run: {error}") from error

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
    """Newest first, from the last reply on. An update may have put a user's message after it."""
    last = max(index for index, message in enumerate(messages) if message.role == "assistant")
    return list(since_user(messages[: last + 1]))


def _text_spec(members: dict[str, Runnable]) -> ToolSpec:
    listed = "".join(f"\n- {id}: {member.agent.description}" for id, member in members.items())
    properties = {
        "subagent_type": {"type": "string", "enum": list(members)},
        "description": {"type": "string", "description": "The task, with all that it needs."},
    }
    return ToolSpec(
        TASK,
        f"Give a task to a subagent, which sees nothing else, and get its report.{listed}",
        {"type": "object", "properties": properties, "required": list(properties)},
    )


def _typed_spec(name: str, member: Runnable) -> ToolSpec:
    schema = schema_of(member.agent.input)
    if not _is_object(schema):
        schema = object_schema({"input": member.agent.input}) | {"required": ["input"]}
    return ToolSpec(name, member.agent.description, schema)


def _is_object(schema: dict[str, Any]) -> bool:
    return schema.get("type") == "object"
