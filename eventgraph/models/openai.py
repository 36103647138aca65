"""OpenAI's Chat Completions API: writing its requests and reading its replies.

Many servers offer this format, and few follow it exactly. So requests keep to what OpenAI itself
accepts, and the reader takes the variations that other servers are known to send.

What a server may send, and what the reader makes of it:

- Streamed calls that all have index 0, or no index: separate calls.
- A call with no id, or one id twice in a reply: an id derived from the conversation: the same on
  replay, different in each turn.
- Arguments as an object: the arguments.
- Arguments that are not a JSON object: a call with an `error`.
- Another vendor's word for a cut, such as `MAX_TOKENS` or `SAFETY`: `"length"` or `"refusal"`.
- An error for a call that the model wrote badly, such as Groq's `tool_use_failed`: a call with an
  `error`, so the model tries again. The fourth in a row raises.
- `reasoning`, `reasoning_content`, `reasoning_details` or `thinking` parts: `message.reasoning`,
  sent back in the same form.
- Content that opens with `<think>`, `[THINK]` or the like: `message.reasoning`, not sent back.
- Thinking that ends in `</think>` with no opening tag: the same. It streams as text until the
  provider has seen the model do that.
- The answer to a `schema` as reasoning, with no content: that answer as the content.
- Signed thinking blocks, or `extra_content` on a call: the same, sent back unchanged.
- A "completed" response that used exactly `max_tokens`, as llama.cpp's does: `"length"`.
- Plain JSON for a request to stream: the reply, and its text as deltas.
"""

import json
from collections.abc import Iterable, Iterator
from io import StringIO
from itertools import groupby
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from eventgraph.core.events import Usage
from eventgraph.models.fitting import fitted, flagged_text, is_common_image
from eventgraph.models.http.provider import HttpProvider
from eventgraph.models.http.reading import (
    ReplyReader,
    reported_usage,
    stop_reason_of,
    with_hidden_reasoning,
)
from eventgraph.models.media import PDF, Media, url_of
from eventgraph.models.messages import (
    REASONING_FIELDS,
    UNREPORTED,
    Delta,
    Message,
    Reply,
    Request,
    Thought,
    ToolCall,
    ToolSpec,
)
from eventgraph.models.schemas import reply_schema, tool_schema
from eventgraph.models.thinking import ThinkTags
from eventgraph.models.vendors import MALFORMED_CALL, OPENAI, UNSIGNED_CALL, ApiDialect, says

_Json = dict[str, Any]


class OpenAIProvider(HttpProvider):
    """Any server that offers Chat Completions, such as Ollama, llama.cpp, vLLM or LM Studio.

    OpenAI's newest models take tools only through `OpenAIResponsesProvider`. Reads
    `OPENAI_BASE_URL`, `OPENAI_MODEL` and, for OpenAI's own hosts, `OPENAI_API_KEY`. A `base_url`
    includes the version, as in `http://localhost:11434/v1`.
    """

    _vendor = OPENAI
    _path = "/chat/completions"

    def _new_reader(self) -> ReplyReader:
        return ChatReader()

    def _can_show(self, media: Media) -> bool:
        return is_common_image(media) or (media.type == PDF and not media.url)

    def _body(self, request: Request, dialect: ApiDialect, *, stream: bool) -> _Json:
        settings = request.settings
        messages = fitted(list(_with_media_after_results(request.messages)), dialect)
        body: _Json = {
            "model": request.model,
            "messages": [_message(message, dialect) for message in messages],
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            dialect.limit_field: settings.max_tokens,
            "stop": settings.stop or None,
        }
        if request.tools:
            functions = (function_of(tool, dialect) for tool in request.tools)
            body["tools"] = [{"type": "function", "function": each} for each in functions]
            body["tool_choice"] = _tool_choice(settings.tool_choice)
        if request.schema is not None:
            schema = {"name": "reply", "schema": reply_schema(request.schema)}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        if stream:
            options = {"include_usage": True} if dialect.takes_stream_options else None
            body |= {"stream": True, "stream_options": options}
        return body


def _with_media_after_results(messages: Iterable[Message]) -> Iterator[Message]:
    """A tool message holds only text, so its media follow the results in a user message."""
    for are_results, group in groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        yield from run
        if showing := [message for message in run if are_results and message.media]:
            sources = (f"{len(m.media)} from {m.name or m.tool_call_id}" for m in showing)
            media = [each for message in showing for each in message.media]
            yield Message(
                "user", f"Attached to the tool results: {', '.join(sources)}.", media=media
            )


def _message(message: Message, dialect: ApiDialect) -> _Json:
    if message.role == "tool":
        text = flagged_text(message) or ("See the attachment." if message.media else "")
        return {"role": "tool", "content": text, "tool_call_id": message.tool_call_id}
    wire: _Json = {"role": message.role, "content": message.content}
    if message.name and dialect.takes_speakers:
        wire["name"] = message.name
    if message.media:
        wire["content"] = [*_text_parts(message.content), *map(_media_part, message.media)]
    if message.tool_calls:
        wire["content"] = message.content or None
        wire["tool_calls"] = [_tool_call(call) for call in message.tool_calls]
        if dialect.calls_need_signature:
            wire["tool_calls"][0].setdefault("extra_content", UNSIGNED_CALL)
        if dialect.calls_need_reasoning:
            wire["reasoning_content"] = " "  # Kimi takes an empty one for none.
    for thought in message.thoughts:
        if thought.origin in REASONING_FIELDS:
            wire[thought.origin] = thought.text or wire.get(thought.origin, "")
        elif thought.origin == "reasoning_details":
            wire.setdefault("reasoning_details", []).append(thought.data)
        elif thought.origin == "thinking_part":
            part = {"type": "thinking", "thinking": _text_parts(thought.text)}
            wire["content"] = [part, *_text_parts(message.content)]
    return wire


def _text_parts(text: str) -> list[_Json]:
    return [{"type": "text", "text": text}] if text else []


def _media_part(media: Media) -> _Json:
    if media.type == PDF:
        file = {"filename": media.name or "document.pdf", "file_data": url_of(media)}
        return {"type": "file", "file": file}
    detail = {"detail": media.detail} if media.detail else {}
    return {"type": "image_url", "image_url": {"url": url_of(media), **detail}}


def _tool_call(call: ToolCall) -> _Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    wire = {"id": call.id, "type": "function", "function": function}
    return {**wire, "extra_content": call.extra} if call.extra else wire


def function_of(tool: ToolSpec, dialect: ApiDialect) -> _Json:
    """A tool as both of OpenAI's APIs describe a function."""
    schema = tool_schema(tool.parameters, dialect.tool_schemas)
    schema.setdefault("properties", {})  # Without it, OpenAI refuses the whole request.
    return {"name": tool.name, "description": tool.description, "parameters": schema}


def _tool_choice(choice: str | None) -> object:
    if choice in (None, "auto", "none", "required"):
        return choice
    return {"type": "function", "function": {"name": choice}}


# Reading replies.


_ABORT_REASONS = ("error", "abort", "insufficient_system_resource")


class _WireFunction(Struct):
    name: str | None = None
    arguments: Any = None


class _CallFragment(Struct):
    """An entry of `tool_calls` on the wire: a whole call, or any part of one."""

    index: int | None = None
    id: str | int | None = None
    function: _WireFunction | None = None
    extra_content: dict[str, Any] | None = None


class _TextPart(Struct):
    text: str = ""


class _ContentPart(Struct):
    type: str = "text"
    text: str = ""
    thinking: str | list[_TextPart] = ""

    @property
    def reasoning(self) -> str:
        parts = [_TextPart(self.thinking)] if isinstance(self.thinking, str) else self.thinking
        return "".join(part.text for part in parts) + self.text


class _MessagePiece(Struct):
    content: str | list[_ContentPart] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[_Json] | None = None
    tool_calls: list[_CallFragment] | None = None


class _Choice(Struct):
    index: int | None = None
    delta: _MessagePiece | None = None
    message: _MessagePiece | None = None
    finish_reason: str | None = None


class _TokenDetails(Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class _ChatUsage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: _TokenDetails | None = None
    completion_tokens_details: _TokenDetails | None = None


class _Chunk(Struct):
    model: str | None = None
    system_fingerprint: Any = None
    choices: list[_Choice] | None = None
    usage: _ChatUsage | None = None


class ChatReader(ReplyReader):
    """Reads the first choice of a completion. A whole one is a stream of one chunk."""

    def __init__(self) -> None:
        super().__init__()
        self._tags = ThinkTags()
        self._calls = _CallAssembler()
        self._details = _ReasoningDetails()
        self._content, self._reasoning = StringIO(), StringIO()
        self._reasoning_field: str | None = None
        self._finish_reason: str | None = None
        self._began = False
        self._refused = False
        self._model = ""
        self._usage = UNREPORTED

    def read_event(self, data: object) -> None:
        chunk = msgspec.convert(data, _Chunk, strict=False)
        self._model = chunk.model or self._model
        self.fingerprint = str(chunk.system_fingerprint or self.fingerprint)
        if chunk.usage and chunk.usage != _ChatUsage():
            self._usage = _usage(chunk.usage)
        for choice in chunk.choices or ():
            if not choice.index:
                self._read_choice(choice)

    def read_whole(self, data: object) -> None:
        self.read_event(data)
        self._finish_reason = self._finish_reason or "stop"
        self.ended = True

    def finish(self) -> Reply | None:
        reason = self._finish_reason
        if not (self._began and (reason or self.ended)) or reason in _ABORT_REASONS:
            return None
        if reason and says(MALFORMED_CALL, reason):
            self.complaint = reason
            return None
        if not reason and self._calls.lacks_arguments:
            return None  # Some servers give no reason, but this would run a call with its defaults.
        self._emit(self._tags.close())
        calls = self._calls.calls()
        thought = Thought(self._reasoning.getvalue(), self._reasoning_field)
        # A server that wants reasoning back with its calls wants it even when it was empty.
        thoughts = [thought] if thought.text or (calls and thought.origin) else []
        thoughts += self._details.thoughts()
        stop_reason = "refusal" if self._refused else stop_reason_of(reason)
        message = Message("assistant", self._content.getvalue(), calls, thoughts=thoughts)
        return Reply(message, stop_reason, self._model, self._usage)

    def _read_choice(self, choice: _Choice) -> None:
        if stop_reason_of(self._finish_reason) in ("end", "other"):  # No later chunk undoes a cut.
            self._finish_reason = choice.finish_reason or self._finish_reason
        if choice.delta is not None and (choice.delta != _MessagePiece() or choice.message is None):
            self._read_piece(choice.delta)
        elif choice.message is not None and not self._began:
            calls = enumerate(choice.message.tool_calls or ())
            numbered = [replace(call, index=index) for index, call in calls]
            self._read_piece(replace(choice.message, tool_calls=numbered))

    def _read_piece(self, piece: _MessagePiece) -> None:
        self._began = True
        for field in REASONING_FIELDS:
            if (text := getattr(piece, field)) is not None:
                self._reasoning_field = self._reasoning_field or field
            if text:
                self._emit(Delta(reasoning=text))
                break  # Some servers send the same text under both names.
        for detail in piece.reasoning_details or ():
            readable = self._details.add(detail)
            if not (piece.reasoning or piece.reasoning_content):
                self._emit(Delta(reasoning=readable))
        content = piece.content or ""
        for part in [_ContentPart(text=content)] if isinstance(content, str) else content:
            if part.type in ("thinking", "reasoning"):
                self._reasoning_field = "thinking_part"
                self._emit(Delta(reasoning=part.reasoning))
            else:
                self._emit(self._tags.feed(part.text))
        if piece.refusal:
            self._emit(self._tags.feed(piece.refusal))
            self._refused = True
        for fragment in piece.tool_calls or ():
            self._calls.add(fragment)
            self.called = True

    def _emit(self, delta: Delta) -> None:
        self._content.write(delta.text)
        self._reasoning.write(delta.reasoning)
        self.deltas.append(delta)


def _usage(counts: _ChatUsage) -> Usage:
    read = counts.prompt_tokens_details or _TokenDetails()
    usage = reported_usage(
        counts.prompt_tokens,
        counts.completion_tokens,
        read.cached_tokens,
        (counts.completion_tokens_details or _TokenDetails()).reasoning_tokens,
        read.cache_write_tokens or 0,
    )
    return with_hidden_reasoning(usage, counts.total_tokens)


_READABLE_KEYS = {"reasoning.text": "text", "reasoning.summary": "summary"}


class _ReasoningDetails:
    """Collects a gateway's `reasoning_details`, whose texts are streamed in pieces."""

    def __init__(self) -> None:
        self._details: list[tuple[_Json, str, list[str]]] = []
        """Each with the key of its readable text, if it has one, and the pieces of that."""

    def add(self, detail: _Json) -> str:
        """Take a detail or a piece of one, and return its readable text."""
        key = _READABLE_KEYS.get(str(detail.get("type")))
        text = str(detail.get(key) or "") if key else ""
        if key and self._continues_last(detail):
            last, _, pieces = self._details[-1]
            last.update({name: value for name, value in detail.items() if value})
            pieces.append(text)
        else:
            self._details.append((dict(detail), key or "", [text]))
        return text

    def thoughts(self) -> Iterator[Thought]:
        for detail, key, pieces in self._details:
            whole = {**detail, key: "".join(pieces)} if key in detail else detail
            yield Thought(origin="reasoning_details", data=whole)

    def _continues_last(self, detail: _Json) -> bool:
        last = self._details[-1][0] if self._details else {}
        is_alike = all(last.get(key) == detail.get(key) for key in ("type", "index"))
        return is_alike and not last.get("signature")


class _PartialCall:
    """A tool call as far as it has arrived."""

    def __init__(self, fragment: _CallFragment) -> None:
        function = fragment.function or _WireFunction()
        given = "" if function.arguments is None else function.arguments
        self.index, self.extra = fragment.index, fragment.extra_content
        self.id, self.name = str(fragment.id or ""), function.name or ""
        text = given if isinstance(given, str) else msgspec.json.encode(given).decode()
        self.pieces = [text] if text else []
        self.last_char = text.rstrip()[-1:]

    @property
    def arguments(self) -> str:
        return "".join(self.pieces)

    def extend(self, part: "_PartialCall") -> None:
        self.id = self.id or part.id
        self.name = self.name or part.name
        self.extra = self.extra or part.extra
        self.pieces += part.pieces
        self.last_char = part.last_char or self.last_char

    def is_whole(self) -> bool:
        return self.last_char == "}" and ToolCall.parse("", self.arguments).error is None


class _CallAssembler:
    """Collects fragments into calls, in the order in which the calls began.

    By the protocol, a fragment's index says which call it belongs to. Local servers give every call
    index 0, or no index, or no id, so a fragment is also judged by what it holds.
    """

    def __init__(self) -> None:
        self._calls: list[_PartialCall] = []
        self._latest: dict[tuple[int | None, str], _PartialCall] = {}
        """The latest call of each index and id, where None and "" stand for any."""

    def add(self, fragment: _CallFragment) -> None:
        """Start a call with `fragment`, or extend the one that it belongs to."""
        part = _PartialCall(fragment)
        call = self._latest.get((part.index, part.id)) or self._latest.get((part.index, ""))
        if call is None or _starts_another(part, call):
            self._start(part)
        elif part.arguments.lstrip().startswith("{") and call.is_whole():
            if call.arguments.strip() == "{}":  # That was a placeholder for these arguments.
                call.pieces, call.last_char = part.pieces, part.last_char
            else:
                part.name = part.name or call.name
                self._start(part)
        else:
            call.extend(part)
            if call.id:
                self._register(call, call.id)

    @property
    def lacks_arguments(self) -> bool:
        """Whether the last call has a name and, so far, nothing else."""
        return any(call.name and not call.pieces for call in self._calls[-1:])

    def calls(self) -> tuple[ToolCall, ...]:
        """Return the calls so far, leaving out the empty fragments that some servers pad with."""
        return tuple(
            ToolCall.parse(call.name, call.arguments, id=call.id, extra=call.extra)
            for call in self._calls
            if call.name or call.pieces
        )

    def _start(self, call: _PartialCall) -> None:
        self._calls.append(call)
        self._register(call, "")
        self._register(call, call.id)

    def _register(self, call: _PartialCall, id: str) -> None:
        self._latest[call.index, id] = self._latest[None, id] = call


def _starts_another(part: _PartialCall, call: _PartialCall) -> bool:
    if not (part.name and call.name):
        return False
    if part.name != call.name or (part.id and call.id and part.id != call.id):
        return True
    # The same name again: a second call to that tool, or a server that names every fragment.
    if part.id and not part.pieces:
        return False
    return call.is_whole()
