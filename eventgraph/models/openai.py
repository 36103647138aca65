"""OpenAI's Chat Completions API: writing its requests and reading its replies.

Many servers offer this format, and few follow it exactly. So requests keep to what OpenAI itself
accepts, and the reader takes the variations that other servers are known to send.
"""

import json
import re
from collections.abc import Callable
from io import StringIO
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from eventgraph.core.events import Usage
from eventgraph.models.http.provider import HttpProvider, acceptable_name
from eventgraph.models.http.reading import ReplyReader, reported_usage, stop_reason_of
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

_ID_CHARS_MAX = 40
_REGIONS = ("ae", "au", "ca", "eu", "gb", "in", "jp", "kr", "sg", "us")


class OpenAIProvider(HttpProvider):
    """OpenAI, or any server compatible with it, such as Ollama, llama.cpp, vLLM or LM Studio.

    Reads `OPENAI_BASE_URL`, `OPENAI_MODEL` and, for OpenAI's own hosts, `OPENAI_API_KEY`. A
    `base_url` includes the version, as in `http://localhost:11434/v1`.
    """

    _env_prefix = "OPENAI"
    _vendor_url = "https://api.openai.com/v1"
    _vendor_hosts = ("api.openai.com", *(f"{region}.api.openai.com" for region in _REGIONS))
    _path = "/chat/completions"

    def _new_reader(self) -> ReplyReader:
        return ChatReader()

    def _headers(self, api_key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {api_key}"} if api_key else {}

    def _body(self, request: Request, *, stream: bool) -> dict[str, Any]:
        settings = request.settings
        # OpenAI's reasoning models refuse the older name, and many other servers know no other.
        is_vendor = self._endpoint.host.endswith((".openai.com", ".openai.azure.com"))
        messages = map(_for_vendor, request.messages) if is_vendor else request.messages
        body: dict[str, Any] = {
            "model": request.model,
            "messages": [_message(message) for message in messages],
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "max_completion_tokens" if is_vendor else "max_tokens": settings.max_tokens,
            "stop": settings.stop or None,
        }
        if request.tools:
            body["tools"] = [_tool(tool) for tool in request.tools]
            body["tool_choice"] = _tool_choice(settings.tool_choice)
        if request.schema is not None:
            schema = {"name": "reply", "schema": request.schema}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        if stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        return body


def _for_vendor(message: Message) -> Message:
    """OpenAI refuses ids and names that other servers, and so earlier turns, may have given."""

    def short(id: str) -> str:
        return id if len(id) <= _ID_CHARS_MAX else acceptable_name(id, _ID_CHARS_MAX)

    calls = (replace(c, id=short(c.id), name=acceptable_name(c.name)) for c in message.tool_calls)
    return replace(
        message,
        name=message.name and re.sub(r"[\s<|\\/>]", "_", message.name),
        tool_calls=tuple(calls),
        tool_call_id=message.tool_call_id and short(message.tool_call_id),
    )


def _message(message: Message) -> dict[str, Any]:
    wire: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.role == "tool":
        wire["tool_call_id"] = message.tool_call_id
    elif message.name:
        wire["name"] = message.name
    if message.tool_calls:
        wire["content"] = message.content or None
        wire["tool_calls"] = [_tool_call(call) for call in message.tool_calls]
    for thought in message.thoughts:
        if thought.origin in REASONING_FIELDS:
            wire[thought.origin] = thought.text
    return wire


def _tool_call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    wire = {"id": call.id, "type": "function", "function": function}
    return {**wire, "extra_content": call.extra} if call.extra else wire


def _tool(tool: ToolSpec) -> dict[str, Any]:
    schema = dict(tool.parameters)  # Without both keys, OpenAI refuses the whole request.
    schema.setdefault("type", "object")
    schema.setdefault("properties", {})
    function = {"name": tool.name, "description": tool.description, "parameters": schema}
    return {"type": "function", "function": function}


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


class _MessagePiece(Struct):
    content: str | list[_TextPart] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_CallFragment] | None = None


class _Choice(Struct):
    index: int | None = None
    delta: _MessagePiece | None = None
    message: _MessagePiece | None = None
    finish_reason: str | None = None


class _TokenDetails(Struct):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _ChatUsage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _TokenDetails | None = None
    completion_tokens_details: _TokenDetails | None = None


class _Chunk(Struct):
    model: str | None = None
    choices: list[_Choice] | None = None
    usage: _ChatUsage | None = None


class ChatReader(ReplyReader):
    """Reads the first choice of a completion. A whole one is a stream of one chunk."""

    def __init__(self) -> None:
        super().__init__()
        self._tags = ThinkTags()
        self._calls = _CallAssembler()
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
        if not reason and self._calls.lacks_arguments:
            return None  # Some servers give no reason, but this would run a call with its defaults.
        self._emit(self._tags.close())
        calls = self._calls.calls()
        thought = Thought(self._reasoning.getvalue(), self._reasoning_field)
        # A server that wants reasoning back with its calls wants it even when it was empty.
        thoughts = (thought,) if thought.text or (calls and thought.origin) else ()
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
        if isinstance(content := piece.content or "", list):
            content = "".join(part.text for part in content)
        self._emit(self._tags.feed(content + (piece.refusal or "")))
        self._refused |= bool(piece.refusal)
        for fragment in piece.tool_calls or ():
            self._calls.add(fragment)
            self.called = True

    def _emit(self, delta: Delta) -> None:
        self._content.write(delta.text)
        self._reasoning.write(delta.reasoning)
        self.deltas.append(delta)


def _usage(counts: _ChatUsage) -> Usage:
    return reported_usage(
        counts.prompt_tokens,
        counts.completion_tokens,
        (counts.prompt_tokens_details or _TokenDetails()).cached_tokens,
        (counts.completion_tokens_details or _TokenDetails()).reasoning_tokens,
    )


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


_OPEN, _CLOSE = "<think>", "</think>"


class ThinkTags:
    """Splits `<think>reasoning</think> answer`, wherever its pieces are cut.

    Some servers leave both in the content. Only a tag that opens the content counts, so an answer
    may still talk about such tags.
    """

    def __init__(self) -> None:
        self._blanks: list[str] = []
        """What came before the first word or tag."""
        self._held = ""
        self._state: Callable[[str], Delta] = self._undecided

    def feed(self, piece: str) -> Delta:
        """Return what is now certain, holding back whatever may yet turn out to be a tag."""
        text, self._held = self._held + piece, ""
        return self._state(text)

    def close(self) -> Delta:
        """Return what was held back."""
        if self._state == self._undecided:
            return Delta("".join(self._blanks) + self._held)
        return Delta(reasoning=self._held)

    def _undecided(self, text: str) -> Delta:
        start = text.lstrip()
        if start.startswith(_OPEN):
            self._state = self._thinking
            return self._thinking(start.removeprefix(_OPEN))
        if _OPEN.startswith(start):
            self._blanks.append(text.removesuffix(start))
            self._held = start
            return Delta()
        self._state = self._answering
        return Delta("".join(self._blanks) + text)

    def _thinking(self, text: str) -> Delta:
        reasoning, closed, rest = text.partition(_CLOSE)
        if closed:
            self._state = self._before_answer
            return Delta(self._before_answer(rest).text, reasoning)
        self._held = max(_CLOSE[:n] for n in range(len(_CLOSE)) if text.endswith(_CLOSE[:n]))
        return Delta(reasoning=text.removesuffix(self._held))

    def _before_answer(self, text: str) -> Delta:
        if answer := text.lstrip():
            self._state = self._answering
        return Delta(answer)

    def _answering(self, text: str) -> Delta:
        return Delta(text)
