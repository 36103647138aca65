"""Middleware that keeps a request within a model's context: huge results cut, old turns summarised.

Both see the conversation message for message as the state has it, so they come before any
middleware of the user's.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from operator import attrgetter
from typing import Annotated
from zlib import crc32

from msgspec import Meta
from msgspec.structs import replace

from eventgraph.agents.middleware import (
    BY_MIDDLEWARE,
    AskModel,
    Middleware,
    ModelStep,
    RunTool,
    ToolStep,
)
from eventgraph.agents.notes import (
    agent_name,
    change_note,
    logged_finding,
    read_note,
    tasks_abreast,
)
from eventgraph.agents.tools import ToolError, tool
from eventgraph.core import events as ev
from eventgraph.core.limits import check_count
from eventgraph.engine.context import Context, host_of
from eventgraph.graph.builder import Replace
from eventgraph.models.compaction import Summarising, summary_in, with_summary
from eventgraph.models.messages import Message, Reply
from eventgraph.models.provider import estimate_tokens

RESULT_CHARS_MAX = 30_000
"""About 10,000 tokens."""

_RESULT_CHARS_LEAST = 2000
_END_CHARS = 300
"""A result's end is shown too, since a log's verdict and any remark of the agent's are there."""
READER = "read_cut_result"
_content, _name = attrgetter("content"), attrgetter("name")


def result_chars_for(compact_at: int | None) -> int:
    """The default length of a result: no more than half of what a compacted history may take."""
    if compact_at is None:
        return RESULT_CHARS_MAX
    check_count("compact_at", compact_at, least=1)
    return min(max(compact_at * 3 // 2, _RESULT_CHARS_LEAST), RESULT_CHARS_MAX)


class ResultCutter(Middleware):
    """Shows a model the start of a long result, and then offers it a tool that reads on.

    Only the request is cut. The state and the log have the whole result.
    """

    def __init__(self, channel: str, chars: int) -> None:
        check_count("max_result_chars", chars, least=_RESULT_CHARS_LEAST)
        self._channel, self._chars = channel, chars
        self._reader = tool(self._read, name=READER, repeatable=True)

    async def around_model(self, step: ModelStep, proceed: AskModel) -> Reply:
        derived, key = host_of(step.ctx).reader.derived, (READER, self._channel, self._chars)
        messages, plain = list(step.messages), derived.get(key, [])
        # What the last request showed to need neither a cut nor the tool is not looked at again.
        new = messages[len(plain) :] if messages[: len(plain)] == plain else messages
        is_cut = False
        if max(map(len, map(_content, new)), default=0) > self._chars:
            messages = [self._shown(message) for message in messages]
            is_cut = messages != list(step.messages)
        if is_cut or READER in map(_name, new):
            tools = [spec for spec in step.tools if spec.name != READER]
            step = step.replace(messages=messages, tools=[*tools, self._reader.spec])
        else:
            derived[key] = messages
        return await proceed(step)

    async def around_tool(self, step: ToolStep, proceed: RunTool) -> Message:
        return await proceed(step.replace(tool=self._reader) if step.call.name == READER else step)

    def _shown(self, message: Message) -> Message:
        text = message.content
        if message.role != "tool" or len(text) <= self._chars:
            return message
        return replace(message, content=f"{self._page(text, 0)}\n{text[-_END_CHARS:]}")

    def _page(self, text: str, offset: int) -> str:
        """It leaves room for its footer and the text's end, so that it is never cut itself."""
        end = offset + self._chars - 2 * _END_CHARS
        if end >= len(text):
            return text[offset:]
        return (
            f"{text[offset:end]}\n[Cut at character {end} of {len(text)}. To read on, call "
            f'{READER} with id="{_id_of(text)}" and offset={end}.]'
        )

    def _read(self, ctx: Context, id: str, offset: Annotated[int, Meta(ge=0)]) -> str:
        """Read on in a result that was cut.

        Args:
            id: As given where the result was cut.
            offset: The character to start at.
        """
        for text in self._results(ctx):
            if id.startswith(f"{len(text)}-") and id == _id_of(text):
                return self._page(text, offset) or f"The result has only {len(text)} characters."
        raise ToolError(f"No result has the id {id!r}.")

    def _results(self, ctx: Context) -> Iterator[str]:
        """The texts in the conversation, and then in the log, which has what a summary replaced."""
        yield from map(_content, reversed(ctx.state[self._channel]))
        for entry in host_of(ctx).as_parent().log.scan(ctx.thread):
            if isinstance(entry.event, ev.ChannelWritten):
                written = entry.event.value
                for item in written if isinstance(written, list) else [written]:
                    if isinstance(item, dict) and isinstance(item.get("content"), str):
                        yield item["content"]


def _id_of(text: str) -> str:
    """A call's id would not do, since some servers use the same one in each reply."""
    return f"{len(text)}-{crc32(text.encode(errors='replace')):08x}"


@dataclass(frozen=True)
class Compactor(Middleware):
    """Past `max_tokens`, has the old messages summarised, and puts the summary in their place.

    Replacing the channel would erase what a parallel task adds to it. So beside such a task only
    the request is shortened, and the summary is kept in a note for the agent's later calls.
    """

    channel: str
    max_tokens: int

    async def around_model(self, step: ModelStep, proceed: AskModel) -> Reply:
        if estimate_tokens(step.messages) <= self.max_tokens:
            return await proceed(step)
        ctx, key = step.ctx, f"summary:{agent_name(step.ctx)}"
        found = (read_note(ctx, key) or "none") if tasks_abreast(ctx) > 1 else ""
        noted = await logged_finding(ctx, "summary beside other tasks", found)
        messages = _with_noted_summary(step.messages, noted)
        work = Summarising(messages, self.max_tokens)
        if summary := await _summary(work, step, proceed):
            cut = len(step.messages) - len(messages) + work.cut
            messages = with_summary(messages, work.cut, summary)
            if noted:
                change_note(ctx, key, lambda _: f"{cut} {_digest(step.messages[:cut])} {summary}")
            else:
                kept = with_summary(_stored(step, self.channel), cut, summary)
                step.writes.append((self.channel, Replace(kept)))
        return await proceed(step.replace(messages=messages))


def _stored(step: ModelStep, channel: str) -> Sequence[Message]:
    """The conversation with nothing cut, as this step has so far left it."""
    replaced = (v.value for c, v in reversed(step.writes) if c == channel and type(v) is Replace)
    messages: Sequence[Message] = next(replaced, step.state[channel])
    return messages


async def _summary(work: Summarising, step: ModelStep, proceed: AskModel) -> str | None:
    """Its calls go through the inner middleware, so a fallback, a budget or a filter holds."""
    summary = None
    for piece in work.pieces:
        instructions, transcript = work.request(piece, summary).messages
        reply = await proceed(
            step.replace(
                instructions=instructions.content,
                messages=[transcript],
                tools=(),
                schema=None,
                purpose="summary",
            )
        )
        if reply.model == BY_MIDDLEWARE or not (summary := summary_in(reply)):
            return None
    return summary


def _with_noted_summary(messages: Sequence[Message], noted: str) -> Sequence[Message]:
    """A note is the number of messages that it sums up, their digest, and its text."""
    match noted.split(" ", 2):
        case [cut, digest, summary] if cut.isdigit() and _digest(messages[: int(cut)]) == digest:
            return with_summary(messages, int(cut), summary)
    return messages


def _digest(messages: Sequence[Message]) -> str:
    said = ascii([(message.role, message.content, message.tool_calls) for message in messages])
    return sha256(said.encode()).hexdigest()[:16]
