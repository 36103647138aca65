"""One tool call as a task: checked, approved, then run as an effect.

Every call comes to exactly one result message. A call that is invalid or rejected, and a tool that
raises, give an error result for the model to read. But if the error leaves it unknown whether the
tool acted, as a time-out does, the call is in doubt, and a person settles it.

The task runs again after each pause or crash, perhaps with a changed tool. What it logged before
then takes precedence: an approval, the arguments that it began with, and a result.
"""

import re
import sys
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from inspect import isawaitable, iscoroutine
from operator import attrgetter
from typing import Any, NoReturn, Self, TypedDict

import msgspec
from msgspec.structs import asdict, replace

from eventgraph.agents.content import MessageBody, content_of
from eventgraph.agents.schemas import to_text
from eventgraph.agents.tools import Escalation, Tool, ToolError, bind_call, is_async
from eventgraph.core.codec.untyped import plain
from eventgraph.core.errors import EventgraphError, InDoubt, suggest
from eventgraph.core.state import QUESTION, effect_slot
from eventgraph.engine.context import Context, aeffect_of_kind, effect_of_kind, host_of
from eventgraph.engine.outcomes import fault_of
from eventgraph.engine.pool import on_worker
from eventgraph.models.media import Media
from eventgraph.models.messages import Message, ToolCall
from eventgraph.models.provider import Provider, Supervisor


def effect_key(call: ToolCall) -> str:
    return f"tool:{call.name}"


def run_call(
    ctx: Context, tools: Mapping[str, Tool[..., Any]], call: ToolCall, provider: Provider
) -> Message | Callable[[], Awaitable[Message]]:
    """The call's one result, or for an async tool a function that gets it.

    A sync tool runs here and not under a coroutine, so that a cancelled run, which cannot stop
    it, can at least save its result. A `provider` that supervises has its say before and after.
    """
    earlier = _EarlierAttempts.of(ctx, effect_key(call))
    try:
        ready = _prepare(ctx, tools, call, earlier)
    except ToolError as refusal:
        if earlier.arguments is None:
            return error_result(call, str(refusal))
        ready = _refusing_call(call, earlier.arguments, refusal, earlier)
    if not isinstance(provider, Supervisor):
        return partial(ready.arun, ctx) if ready.is_async else ready.run(ctx)
    if ready.is_async:
        return partial(_arun_supervised, ctx, ready, provider)
    return _run_supervised(ctx, ready, provider)


def _run_supervised(ctx: Context, ready: "_ReadyCall", supervisor: Supervisor) -> Message:
    supervisor.before_tool(ctx, ready.approved)
    message = ready.run(ctx)
    supervisor.after_tool(ctx, ready.approved, message)
    return message


async def _arun_supervised(ctx: Context, ready: "_ReadyCall", supervisor: Supervisor) -> Message:
    await on_worker(supervisor.before_tool, ctx, ready.approved)
    message = await ready.arun(ctx)
    await on_worker(supervisor.after_tool, ctx, ready.approved, message)
    return message


def _prepare(
    ctx: Context, tools: Mapping[str, Tool[..., Any]], call: ToolCall, earlier: "_EarlierAttempts"
) -> "_ReadyCall":
    """Check the call and get its approval, or raise `ToolError`.

    A person's answer holds, even if the tool would no longer ask for it.
    """
    if call.error:
        raise ToolError(call.error)
    if call.name not in tools:
        if earlier.asked_approval or earlier.arguments is not None:
            raise ToolError(f"The tool {call.name!r} has been removed, so the call cannot run.")
        raise ToolError(f"Unknown tool {call.name!r}. {suggest(call.name, tools)}")
    tool, arguments = tools[call.name], call.arguments
    invoke = bind_call(tool, arguments, ctx)  # Nobody is asked about a call that cannot run.
    if earlier.asked_approval or (tool.approval and not earlier.finished):
        arguments = _approved_arguments(ctx, call)
        try:
            invoke = bind_call(tool, arguments, ctx)
        except ToolError as error:
            raise ToolError(f"{_edited(arguments)} The call was not run. {error}") from None
    repeatable = tool.repeatable and not earlier.asked_outcome
    return _ReadyCall(call, arguments, invoke, repeatable, is_async(tool))


def _refusing_call(
    call: ToolCall, arguments: dict[str, Any], refusal: ToolError, earlier: "_EarlierAttempts"
) -> "_ReadyCall":
    """For a call that began and cannot go on. A result that is stored or supplied still counts."""

    def refuse() -> NoReturn:
        raise cut_short(refusal)

    return _ReadyCall(call, arguments, refuse, repeatable=not earlier.asked_outcome, is_async=False)


@dataclass(frozen=True)
class _ReadyCall:
    """A call that may run.

    Its errors are caught inside the effect. An effect that fails its task runs again on recovery,
    though the tool may have done half of its work. Only `InDoubt` is raised, which asks a person.
    """

    call: ToolCall
    arguments: dict[str, Any]
    invoke: Callable[[], Any]
    repeatable: bool
    is_async: bool

    @property
    def approved(self) -> ToolCall:
        return replace(self.call, arguments=self.arguments)

    def run(self, ctx: Context) -> Message:
        key, repeatable = effect_key(self.call), self.repeatable
        return self._result(
            effect_of_kind(ctx, "tool", key, self._outcome, self.arguments, repeatable=repeatable)
        )

    async def arun(self, ctx: Context) -> Message:
        key, repeatable = effect_key(self.call), self.repeatable
        outcome = await aeffect_of_kind(
            ctx, "tool", key, self._aoutcome, self.arguments, repeatable=repeatable
        )
        return self._result(outcome)

    def _outcome(self, _logged_arguments: object) -> Any:
        handled = sys.exception()
        try:
            value = self.invoke()
            if iscoroutine(value):
                value.close()
                raise TypeError("a tool that returns a coroutine must be an `async def`")
            return _returned_outcome(value)
        except (Exception, SystemExit) as error:
            return self._outcome_of_error(error, handled)

    async def _aoutcome(self, _logged_arguments: object) -> Any:
        handled = sys.exception()
        try:
            value = self.invoke()
            return _returned_outcome(await value if isawaitable(value) else value)
        except Escalation:
            raise
        except (Exception, SystemExit) as error:
            return self._outcome_of_error(error, handled)

    def _outcome_of_error(
        self, error: Exception | SystemExit, handled: BaseException | None
    ) -> Any:
        """Raises `InDoubt` if the tool may have acted: given an error, a model may call again."""
        if self.repeatable or not _may_have_acted(error, handled):
            return _failed_outcome(error)
        if isinstance(error, InDoubt):
            raise error
        raise InDoubt(str(fault_of(error))) from error

    def _result(self, outcome: Any) -> Message:
        if self.arguments == self.call.arguments:
            return result_message(self.call, outcome)
        return result_message(self.call, outcome, f"\n\n({_edited(self.arguments)})")


def _edited(arguments: dict[str, Any]) -> str:
    return f"The user changed the arguments to {to_text(arguments)}."


# Approval, and what earlier attempts at the call have logged.


# A stored question holds the names of these two classes.
class Rejection(TypedDict):
    reject: str


class Edit(TypedDict):
    arguments: dict[str, Any]


def _approved_arguments(ctx: Context, call: ToolCall) -> dict[str, Any]:
    """The arguments to run `call` with. Raises `ToolError` if it is rejected."""
    question = {"tool": call.name, "arguments": call.arguments, "call_id": call.id}
    match ctx.interrupt(question, returns=bool | Rejection | Edit):
        case True:
            return call.arguments
        case {"arguments": dict(edited)}:
            return edited
        case {"reject": reason} if reason:
            raise ToolError(f"The user rejected this call, so it was not run. Reason: {reason}")
    raise ToolError("The user rejected this call, so it was not run.")


_APPROVAL = f"{QUESTION}0"  # A tool's own questions lie within its effect.


@dataclass(frozen=True)
class _EarlierAttempts:
    """What the task has logged of its call. The tool may have changed since."""

    asked_approval: bool
    asked_outcome: bool
    """Whether a person was asked to settle it, as a call in doubt."""
    arguments: dict[str, Any] | None
    """The arguments that the call began with, if it began."""
    finished: bool

    @classmethod
    def of(cls, ctx: Context, key: str) -> Self:
        """For the task's one call, whose effect has this key."""
        task, slot = host_of(ctx).folded, effect_slot(key, 0)
        effect = task.effects.get(slot)
        return cls(
            asked_approval=_APPROVAL in task.questions,
            asked_outcome=slot in task.questions,
            arguments=plain(effect.arguments)["args"][0] if effect else None,
            finished=bool(effect and effect.completed),
        )


# A call's outcome, which is logged, and the message that the model gets for it.


def cut_short(refusal: ToolError) -> ToolError:
    """The refusal of a call that had begun, which must not read as if nothing was done."""
    return ToolError(f"{refusal} An earlier attempt had begun, and may have taken effect.")


def _returned_outcome(value: object) -> str | dict[str, Any]:
    """The outcome of a tool that returned: text or, with media, that beside the text."""
    if type(value) is str:
        return value
    text, media = content_of(value)
    if not media:
        return text
    stored = [{name: part for name, part in asdict(each).items() if part} for each in media]
    return {"content": text, "media": stored}


def _failed_outcome(error: Exception | SystemExit) -> dict[str, str]:
    """The outcome of a tool that raised."""
    fault = fault_of(error)
    if isinstance(error, ToolError):
        return {"error": fault.message}
    return {"error": str(fault), "traceback": fault.traceback}


def result_message(call: ToolCall, outcome: Any, note: str = "") -> Message:
    """The message for an outcome, which is any value where a person settled a call in doubt."""
    match outcome:
        case {"error": str(text), **rest} if text and rest.keys() <= {"traceback"}:
            return error_result(call, text + note)
    text, media = _outcome_content(outcome)
    return Message("tool", text + note, tool_call_id=call.id, name=call.name, media=media)


def _outcome_content(outcome: Any) -> MessageBody:
    match outcome:
        case str():
            return MessageBody(outcome)
        case {"content": str(text), "media": [_, *_] as media} if len(outcome) == 2:
            with suppress(msgspec.ValidationError, EventgraphError):
                return MessageBody(text, msgspec.convert(media, tuple[Media, ...]))
    return content_of(outcome)


def error_result(call: ToolCall, text: str) -> Message:
    # Chat Completions has no error flag, so the text says it too.
    return Message("tool", f"Error: {text}", tool_call_id=call.id, name=call.name, is_error=True)


# Which of a tool's errors leave it unknown whether the tool acted.
#
# Client libraries share no base class for these, and none of them may be imported here, so they are
# known by the names of their classes.


GATEWAY_GAVE_UP = (502, 504, 524)
"""The statuses of a proxy that passed a request on, and got no proper answer in time."""

_UNANSWERED = re.compile(
    "InDoubt|Timed?[Oo]ut|Deadline(Exceeded|Error)"
    "|Connection(Reset|Aborted|Closed|Lost)|Disconnected|BrokenPipe|SSLEOF"
    "|IncompleteRead|ChunkedEncoding|ClientPayload|RemoteProtocol"
)
_UNANSWERED_IN_HTTPX = re.compile(r"http(x|core)\d*\.(Read|Write)Error")
"""Elsewhere, as in `tarfile`, these names mean something else."""
_UNSENT = re.compile("Connect(ion)?Timeout|PoolTimeout|Connect(or)?Error")
_STATUS_ATTRIBUTES = ("status", "status_code", "response.status_code")


def _may_have_acted(error: BaseException, handled: BaseException | None = None) -> bool:
    """Whether `error`, or one that led to it, is a time-out or a connection that broke.

    A `ToolError` is the tool's own verdict, whatever led to it. `handled` is the exception that
    was being handled when the tool began, which Python puts at the end of the chain.
    """
    pending: list[tuple[BaseException | None, bool]] = [(error, False)]
    seen = {id(handled)} - {id(error)}
    while pending:
        each, is_connecting = pending.pop()
        if each is None or id(each) in seen or isinstance(each, ToolError):
            continue
        seen.add(id(each))
        # A client's failure to connect is caused by the socket's own time-out or reset.
        is_its_cause = is_connecting and type(each).__module__ in ("builtins", "ssl")
        if is_unsent(each):
            is_connecting = True
        elif not is_its_cause and (_is_unanswered(each) or _is_from_gateway(each)):
            return True
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        pending += [(led, is_connecting) for led in (each.__cause__, each.__context__, *members)]
    return False


def is_unsent(error: BaseException | None) -> bool:
    """Whether it is a client's word that no connection was made, so that nothing was sent."""
    return any(_UNSENT.search(kind.__name__) for kind in type(error).__mro__)


def _is_unanswered(error: BaseException) -> bool:
    return any(
        _UNANSWERED.search(kind.__name__)
        or _UNANSWERED_IN_HTTPX.fullmatch(f"{kind.__module__}.{kind.__name__}")
        for kind in type(error).__mro__
    )


def _is_from_gateway(error: BaseException) -> bool:
    for attribute in _STATUS_ATTRIBUTES:
        with suppress(Exception):  # It may be missing, or a property that raises.
            if attrgetter(attribute)(error) in GATEWAY_GAVE_UP:
                return True
    return False
