"""Middleware that keeps a run going, or stops it: fallbacks, budgets and bounds on repetition."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import NoReturn

from msgspec.structs import replace

from eventgraph.agents.conversation import since_user
from eventgraph.agents.middleware import AskModel, Middleware, ModelStep, RunTool, ToolStep
from eventgraph.agents.notes import agent_name, change_note, read_note
from eventgraph.core.errors import EventgraphError, InvalidArgument
from eventgraph.core.events import Spending
from eventgraph.core.limits import check_count
from eventgraph.core.status import Status
from eventgraph.engine.context import Context, host_of
from eventgraph.engine.host import halt
from eventgraph.engine.outcomes import Halted, fault_of
from eventgraph.log.views import now_us, to_time
from eventgraph.models.messages import Message, Reply
from eventgraph.models.naming import as_provider
from eventgraph.models.prices import cost_of
from eventgraph.models.provider import ModelError, Provider


class Fallback(Middleware):
    """If a model call fails, ask each of these in turn.

    A failure is logged, so a task that runs again goes straight to the model that answered. If
    all fail, so does the node, and `recover` starts again from the first.
    """

    def __init__(self, provider: Provider | str, *further: Provider | str) -> None:
        self.providers = [as_provider(each) for each in (provider, *further)]

    async def around_model(self, step: ModelStep, proceed: AskModel) -> Reply:
        failures: list[Exception] = []
        for each in (step, *(step.replace(provider=p, model="") for p in self.providers)):
            try:
                return await proceed(each)
            except Exception as error:
                if isinstance(error, EventgraphError) and not isinstance(error, ModelError):
                    raise
                failures.append(error)
        reasons = "; ".join(str(fault_of(failure)) for failure in failures)
        failed = ModelError(f"Every model failed: {reasons}")
        failed.retryable = any(getattr(failure, "retryable", True) for failure in failures)
        raise failed from ExceptionGroup("The failure of each model", failures)


@dataclass(frozen=True, kw_only=True)
class Budget(Middleware):
    """Pause as `budget_exhausted` before a model call, once the thread has spent this much.

    It counts what the log holds: every turn, with summaries and finished subagents.
    """

    tokens: int | None = None
    dollars: float | Decimal | None = None

    def __post_init__(self) -> None:
        if self.tokens is not None:
            check_count("tokens", self.tokens, least=0)
        elif self.dollars is None:
            raise InvalidArgument("A Budget needs `tokens`, `dollars` or both.")
        dollars = self.dollars
        if dollars is not None and not (type(dollars) in (int, float, Decimal) and dollars >= 0):
            raise InvalidArgument(f"`dollars` is a number, 0 or more, not {dollars!r:.80}.")

    async def around_model(self, step: ModelStep, proceed: AskModel) -> Reply:
        host = host_of(step.ctx)
        paid = sum(e.kind == "model" and bool(e.completed) for e in host.folded.effects.values())
        is_paid_for = len(step.replies) < paid  # The task runs again, and the log will answer.
        if host.thread.frames and not is_paid_for and self._is_spent(list(host.thread.spending)):
            _pause(step.ctx, Status.BUDGET_EXHAUSTED)
        return await proceed(step)

    def _is_spent(self, lines: Sequence[Spending]) -> bool:
        if self.tokens is not None and sum(map(_tokens, lines)) >= self.tokens:
            return True
        return self.dollars is not None and sum(map(_dollars, lines)) >= self.dollars


def _tokens(line: Spending) -> int:
    if line.usage.total_tokens is None:
        raise InvalidArgument(
            f"The Budget cannot be kept, because model {line.model!r} did not report its usage. "
            "Recover the thread with a graph that has no Budget."
        )
    return line.usage.total_tokens


def _dollars(line: Spending) -> Decimal:
    if (cost := cost_of(line, to_time(now_us()))) is None:
        raise InvalidArgument(
            f"The Budget cannot be kept, because the cost of model {line.model!r} is unknown. "
            "Install the `prices` extra, or recover the thread with a Budget of tokens."
        )
    return cost


@dataclass(frozen=True)
class CallLimit(Middleware):
    """Pause as `step_limit` after so many replies in a turn, and allow as many again on resume.

    A graph's own limit does this where each round has the same number of steps.
    """

    replies: int

    async def around_model(self, step: ModelStep, proceed: AskModel) -> Reply:
        ctx, host = step.ctx, host_of(step.ctx)
        if frame := host.thread.frames.get(scope := host.address[2]):
            key, turn = f"replies:{agent_name(ctx)}", f"{scope}.{frame.turn_step}"
            noted_turn, *counts = read_note(ctx, key).split() or [""]
            last_step, made = map(int, counts) if noted_turn == turn else (0, 0)
            if last_step != ctx.step:
                if made >= self.replies:
                    change_note(ctx, key, lambda _: "")
                    _pause(ctx, Status.STEP_LIMIT)
                change_note(ctx, key, lambda _: f"{turn} {ctx.step} {made + 1}")
        return await proceed(step)


def _pause(ctx: Context, status: Status) -> NoReturn:
    host = host_of(ctx)
    with host.recording(new_work=True):
        halt(host, Halted(status))


# A model that goes round in a circle.


_REPEATS_TOLD = 3
_REPEATS_STOPPED = 8

_REMARK = (
    "\n\n(You have repeated this call {} times, with the same result each time. Do something "
    "else, or answer with what you have.)"
)
_REMARK_PATTERN = re.compile(re.escape(_REMARK).replace(r"\{\}", r"(\d{1,9})") + r"\Z")


class RepeatedCall(EventgraphError):
    """A subagent went round in a circle. Its parent's model is told so."""


@dataclass(frozen=True)
class RepeatGuard(Middleware):
    """Tells a model that makes the same calls with the same results, and then stops it.

    The count is in the remark on each result, so it outlasts a compaction.
    """

    channel: str
    asks: bool
    """Whether a person may let it go on. Otherwise the node fails."""

    async def around_tool(self, step: ToolStep, proceed: RunTool) -> Message:
        result = await proceed(step)
        times = _times_in_a_row(step.state[self.channel], result)
        if times < _REPEATS_TOLD:
            return result
        return replace(result, content=result.content + _REMARK.format(times))

    async def around_model(self, step: ModelStep, proceed: AskModel) -> Reply:
        reply = await proceed(step)
        last, _ = next(_rounds(step.messages), (None, {}))
        if last and _calls(last) == _calls(reply.message) and (why := repetition(step.messages)):
            stopped = f"The agent was stopped: {why}."
            if not self.asks:
                raise RepeatedCall(stopped)
            step.ctx.interrupt(f"{stopped} Give any answer to let it go on, or abandon the turn.")
        return reply


def repetition(messages: Sequence[Message]) -> str:
    """Why the model is to be stopped if it makes its last calls again. Empty if it is not."""
    last, results = next(_rounds(messages), (None, {}))
    times = min((_without_remark(result)[1] for result in results.values()), default=0)
    if not (last and times) or times % _REPEATS_STOPPED:
        return ""
    names = ", ".join(dict.fromkeys(call.name for call in last.tool_calls))
    return f"it has repeated the same call of {names} {times} times, with the same result"


def _rounds(messages: Sequence[Message]) -> Iterator[tuple[Message, dict[str | None, Message]]]:
    """Each reply of the turn with its results by call, newest first."""
    results: dict[str | None, Message] = {}
    for message in since_user(messages):
        if message.role == "assistant":
            yield message, results
            results = {}
        elif message.role == "tool":
            results[message.tool_call_id] = message


def _times_in_a_row(messages: Sequence[Message], result: Message) -> int:
    """In how many rounds up to this one the reply had these calls, and this one this result."""
    rounds, times = _rounds(messages), 1
    reply, _ = next(rounds, (Message("assistant"), None))
    ids = [call.id for call in reply.tool_calls]
    if result.tool_call_id not in ids:
        return times
    for earlier, results in rounds:
        if _calls(earlier) != _calls(reply):
            break
        its = results.get(earlier.tool_calls[ids.index(result.tool_call_id)].id)
        if its is None or its.media != result.media:
            break
        content, counted = _without_remark(its)
        if content != result.content:
            break
        if counted:
            return times + counted
        times += 1
    return times


def _calls(reply: Message) -> list[object]:
    return [(call.name, call.arguments) for call in reply.tool_calls]


def _without_remark(result: Message) -> tuple[str, int]:
    """A result's own text, and the count in its remark or else 0."""
    text = result.content
    found = _REMARK_PATTERN.search(text, max(len(text) - 2 * len(_REMARK), 0))
    return (text[: found.start()], int(found[1])) if found else (text, 0)
