"""Running one tool call as an effect, and the outcome that is logged for it.

Every call comes to exactly one result message. A call that is invalid or rejected, and a tool that
raises, give an error result for the model to read. But if the error leaves it unknown whether the
tool acted, as a time-out does, the call is in doubt, and a person settles it.

The task runs again after each pause or crash, perhaps with a changed tool. What it logged before
then takes precedence: an approval, the arguments that it began with, and a result.

An outcome is text, or one of these:

    {"content": text, "media": [...]}
    {"error": text}, perhaps with "traceback", or with "lost" if the call may have taken effect
    {"outcome": one of the above, "update": [[channel, stored value, replaces]], "goto": [node]}
"""

import json
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from inspect import iscoroutine
from typing import Any, NoReturn, Self

import msgspec
from msgspec.structs import asdict, replace

from eventgraph.agents.content import MessageBody, content_of
from eventgraph.agents.conversation import error_result
from eventgraph.agents.doubt import CallLost, may_have_acted
from eventgraph.agents.middleware import (
    BoundCall,
    Middleware,
    RunTool,
    ToolContext,
    ToolStep,
    run_blocking,
)
from eventgraph.agents.notes import change_note, read_note
from eventgraph.agents.tools import Escalation, ToolError, is_async
from eventgraph.core.asserts import note_tool_error
from eventgraph.core.codec.untyped import plain
from eventgraph.core.errors import EventgraphError, InDoubt, InvalidValue
from eventgraph.core.events import Write
from eventgraph.core.state import QUESTION, effect_slot
from eventgraph.engine.attempts import stream_event
from eventgraph.engine.context import aeffect_of_kind, effect_of_kind, host_of
from eventgraph.engine.outcomes import fault_of
from eventgraph.engine.pool import start_thread
from eventgraph.engine.results import ToolStarted
from eventgraph.engine.values import State, result_of, written_value
from eventgraph.graph.builder import Command, Replace
from eventgraph.log.clock import limited_by, monotonic, timed_work, was_moved_past
from eventgraph.log.ctrl_c import WAIT_SLICE_S
from eventgraph.models.media import Media
from eventgraph.models.messages import Message, ToolCall
from eventgraph.models.provider import Supervisor


def effect_key(call: ToolCall) -> str:
    return f"tool:{call.name}"


async def run_tool(step: ToolStep) -> Message:
    """The innermost part of a tool's middleware. Off an event loop, it never suspends."""
    ctx, bound, earlier = step.ctx, step.bound, EarlierAttempts.of(step)
    function: Callable[[object], Any]
    if isinstance(bound, BoundCall):
        arguments = step.call.arguments
        repeatable = bound.tool.repeatable and not earlier.asked_outcome
        running = _ToolEffect(bound, repeatable, step.call)
        function = running.aoutcome if is_async(bound.tool) else running.outcome
    elif earlier.arguments is None:
        return error_result(step.call, str(bound))
    else:  # It began and cannot go on. A result that is stored or supplied still counts.
        arguments, repeatable = earlier.arguments, not earlier.asked_outcome
        function = partial(_refused_outcome, bound)
    key = effect_key(step.call)
    ctx.tool_runs[step.call.name] += 1
    perform: Callable[..., Any] = aeffect_of_kind if ctx.is_on_loop else effect_of_kind
    local = isinstance(bound, BoundCall) and bound.tool.is_local
    outcome = perform(ctx, "tool", key, function, arguments, repeatable=repeatable, is_local=local)
    if ctx.is_on_loop:
        outcome = await outcome
    _follow(step, outcome)
    return result_message(step.call, outcome)


@dataclass(frozen=True)
class Supervision(Middleware):
    """A strict profile's say before and after each call that runs."""

    supervisor: Supervisor

    async def around_tool(self, step: ToolStep, proceed: RunTool) -> Message:
        ctx, call = step.ctx, step.call
        if isinstance(step.bound, ToolError):
            if (arguments := EarlierAttempts.of(step).arguments) is None:
                return await proceed(step)
            call = replace(call, arguments=arguments, error=None)
        await run_blocking(ctx, self.supervisor.before_tool, ctx, call)
        result = await proceed(step)
        await run_blocking(ctx, self.supervisor.after_tool, ctx, call, result)
        return result


@dataclass(frozen=True)
class EarlierAttempts:
    """What the task has logged of the call's next run. The tool may have changed since."""

    asked_approval: bool
    """Whether the task's next question came before that run. A tool's own lie within it."""
    asked_outcome: bool
    """Whether a person was asked to settle it, as a call in doubt."""
    arguments: dict[str, Any] | None
    """The arguments that the call began with, if it began."""
    finished: bool

    @property
    def began(self) -> bool:
        return self.arguments is not None

    @classmethod
    def of(cls, step: ToolStep) -> Self:
        ctx, task = step.ctx, host_of(step.ctx).folded
        slot = effect_slot(effect_key(step.call), ctx.tool_runs[step.call.name])
        effect = task.effects.get(slot)
        asked = task.questions.get(f"{QUESTION}{ctx.questions_asked}")
        return cls(
            asked_approval=asked is not None and not (effect and 0 < effect.began < asked.position),
            asked_outcome=slot in task.questions,
            arguments=plain(effect.arguments)["args"][0] if effect else None,
            finished=bool(effect and effect.completed),
        )


# Inside the effect.


@dataclass(frozen=True)
class _ToolEffect:
    """The function of a call's effect, in a sync and an async form.

    It catches the tool's errors. An effect that fails its task runs again on recovery, though the
    tool may have done half of its work. Only `InDoubt` is raised, which asks a person.
    """

    call: BoundCall
    repeatable: bool
    request: ToolCall

    def outcome(self, _logged_arguments: object) -> Any:
        self._show_start()
        handled = sys.exception()
        try:
            timeout = self.call.tool.timeout
            return self._returned() if timeout is None else self._returned_within(timeout)
        except Escalation:
            raise
        except (Exception, SystemExit) as error:
            return self._outcome_of_error(error, handled)

    async def aoutcome(self, _logged_arguments: object) -> Any:
        import asyncio  # It is slow to import.

        self._show_start()
        handled, limit = sys.exception(), asyncio.timeout(self.call.tool.timeout)
        try:
            try:
                async with limited_by(limit):
                    value = await self.call.invoke()
            except Exception:
                if not limit.expired():
                    raise
                self._time_out()
            return _returned_outcome(self.call.ctx, value)
        except Escalation:
            raise
        except (Exception, SystemExit) as error:
            return self._outcome_of_error(error, handled)

    def _show_start(self) -> None:
        call = self.request
        stream_event(host_of(self.call.ctx), ToolStarted, call.name, call.arguments, call.id)

    def _returned(self) -> Any:
        value = self.call.invoke()
        if iscoroutine(value):
            value.close()
            raise TypeError("a tool that returns a coroutine must be an `async def`")
        return _returned_outcome(self.call.ctx, value)

    def _returned_within(self, seconds: float) -> Any:
        """A sync function cannot be stopped, so it gets a thread that can be left behind."""
        ended = Future[Any]()

        def work() -> None:
            try:
                ended.set_result(self._returned())
            except BaseException as error:
                ended.set_exception(error)

        with timed_work(deadline := monotonic() + seconds):
            start_thread(threading.Thread(target=copy_context().run, args=[work]))
            while not ended.done() and (left_s := deadline - monotonic()) > 0:
                wait([ended], min(left_s, WAIT_SLICE_S))  # On Windows, Ctrl-C ends no long wait.
        if not ended.done() or was_moved_past(deadline):
            self._time_out()
        return ended.result()

    def _time_out(self) -> NoReturn:
        self.call.ctx.is_overdue = True
        raise TimeoutError(f"The tool timed out after {self.call.tool.timeout:g} s.")

    def _outcome_of_error(
        self, error: Exception | SystemExit, handled: BaseException | None
    ) -> Any:
        """Raises `InDoubt` if the tool may have acted: given an error, a model may call again."""
        note_tool_error(self.call.tool.name, error)
        if self.repeatable or not may_have_acted(error, handled):
            return _failed_outcome(error)
        if isinstance(error, CallLost):
            return {"error": f"{error} The call may or may not have taken effect.", "lost": True}
        if isinstance(error, InDoubt):
            raise error
        raise InDoubt(str(fault_of(error))) from error


def cut_short(refusal: ToolError) -> ToolError:
    """The refusal of a call that had begun, which must not read as if nothing was done."""
    return ToolError(f"{refusal} An earlier attempt had begun, and may have taken effect.")


def _refused_outcome(refusal: ToolError, _logged_arguments: object) -> dict[str, str]:
    return _failed_outcome(cut_short(refusal))


def _returned_outcome(ctx: ToolContext, value: object) -> str | dict[str, Any]:
    if type(value) is str:
        return value
    match value:
        case Command():
            return _commanded_outcome(ctx, "Done.", value)
        case (result, Command() as command):
            return _commanded_outcome(ctx, result, command)
    text, media = content_of(value)
    if not media:
        return text
    stored = [{name: part for name, part in asdict(each).items() if part} for each in media]
    return {"content": text, "media": stored}


def _commanded_outcome(ctx: ToolContext, result: object, command: Command) -> dict[str, Any]:
    """The command is checked as a node's would be, so that none is logged which cannot apply."""
    host = host_of(ctx)
    try:
        if command.sends:
            raise InvalidValue("A tool cannot return Sends. Go to a node that does.")
        done = result_of(
            host.reader.program, ctx.node, True, command, host.committed, State(ctx.state)
        )
    except EventgraphError as error:
        raise ToolError(f"The tool ran, but its Command was refused. {error}") from None
    update = [[write.channel, write.value, write.replace] for write in done.writes]
    return {"outcome": _returned_outcome(ctx, result), "update": update, "goto": done.goto or []}


def _failed_outcome(error: Exception | SystemExit) -> dict[str, str]:
    fault = fault_of(error)
    if isinstance(error, ToolError):
        return {"error": fault.message}
    return {"error": str(fault), "traceback": fault.traceback}


# What is made of a logged outcome, which is any value where a person settled a call in doubt.


def _follow(step: ToolStep, outcome: Any) -> None:
    """Take over what the tool commanded, and note a call that was lost."""
    match outcome:
        case {"outcome": _, "update": list(update), "goto": list(goto)}:
            program = host_of(step.ctx).reader.program
            for channel, stored, replaces in update:
                write = Write(channel, stored, replaces)
                step.writes.append((channel, written_value(program, write)))
            step.goto[:] = goto
        case {"error": str(), "lost": True}:
            marks = {"any", *_marks(step.call)}
            change_note(
                step.ctx, lost_note(step.call), lambda old: " ".join(sorted({*old.split(), *marks}))
            )


def result_message(call: ToolCall, outcome: Any) -> Message:
    match outcome:
        case {"outcome": result, "update": list(), "goto": list()}:
            return result_message(call, result)
        case {"error": str(text), **rest} if text and rest.keys() <= {"traceback", "lost"}:
            return error_result(call, text)
    text, media = _outcome_content(outcome)
    return Message("tool", text, tool_call_id=call.id, name=call.name, media=media)


def commanded_writes(outcome: Any) -> list[tuple[str, Any]]:
    """The update of a tool's `Command` as plain data, for where there is no graph to read it."""
    match outcome:
        case {"outcome": _, "update": list(update), "goto": list()}:
            return [
                (channel, Replace(plain(stored)) if replaces else plain(stored))
                for channel, stored, replaces in update
            ]
    return []


def _outcome_content(outcome: Any) -> MessageBody:
    match outcome:
        case str():
            return MessageBody(outcome)
        case {"content": str(text), "media": [_, *_] as media} if len(outcome) == 2:
            with suppress(msgspec.ValidationError, EventgraphError):
                return MessageBody(text, msgspec.convert(media, tuple[Media, ...]))
    return content_of(outcome)


def lost_note(call: ToolCall) -> str:
    """The key of the note that holds a mark for each argument of this tool's lost calls."""
    return f"lost:{call.name}"


def might_repeat(step: ToolStep) -> bool:
    """Whether the tool has a lost call, and this one has no arguments or shares a value with it."""
    lost = read_note(step.ctx, lost_note(step.call)).split()
    return bool(lost) and not (step.call.arguments and _marks(step.call).isdisjoint(lost))


def _marks(call: ToolCall) -> set[str]:
    """A digest of each argument's value, which is the same for 7, 7.0 and "7"."""
    texts = (_spelling(value) for value in call.arguments.values())
    return {sha256(text.encode(errors="replace")).hexdigest()[:16] for text in texts}


def _spelling(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
