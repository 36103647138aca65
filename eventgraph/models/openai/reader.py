"""Reading replies in the Chat Completions format."""

from io import StringIO

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from eventgraph.core.usage import Usage
from eventgraph.models.http.reader import ReplyReader, reported_usage, stop_reason_of
from eventgraph.models.messages import REASONING_FIELDS, Message, Thought
from eventgraph.models.openai.think_tags import ThinkTags
from eventgraph.models.openai.tool_calls import Fragment, ToolCallAssembler
from eventgraph.models.reply import UNREPORTED, Delta, Reply

_GAVE_UP = ("error", "abort", "insufficient_system_resource")


class _Part(Struct):
    text: str = ""


class _Piece(Struct):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Fragment] | None = None


class _Choice(Struct):
    index: int | None = None
    delta: _Piece | None = None
    message: _Piece | None = None
    finish_reason: str | None = None


class _Details(Struct):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Counts(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Chunk(Struct):
    model: str | None = None
    choices: list[_Choice] | None = None
    usage: _Counts | None = None


class ChatReader(ReplyReader):
    """Reads the first choice of a completion. A whole one is a stream of one chunk."""

    def __init__(self) -> None:
        super().__init__()
        self._tags = ThinkTags()
        self._calls = ToolCallAssembler()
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
        if chunk.usage and chunk.usage != _Counts():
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
        if not (self._began and (reason or self.ended)) or reason in _GAVE_UP:
            return None
        if not reason and self._calls.lacks_arguments:
            return None  # Some servers give no reason, but this would run a call with its defaults.
        self._say(self._tags.close())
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
        if choice.delta is not None and (choice.delta != _Piece() or choice.message is None):
            self._read_piece(choice.delta)
        elif choice.message is not None and not self._began:
            calls = enumerate(choice.message.tool_calls or ())
            numbered = [replace(call, index=index) for index, call in calls]
            self._read_piece(replace(choice.message, tool_calls=numbered))

    def _read_piece(self, piece: _Piece) -> None:
        self._began = True
        for field in REASONING_FIELDS:
            if (text := getattr(piece, field)) is not None:
                self._reasoning_field = self._reasoning_field or field
            if text:
                self._say(Delta(reasoning=text))
                break  # Some servers send the same text under both names.
        if isinstance(content := piece.content or "", list):
            content = "".join(part.text for part in content)
        self._say(self._tags.feed(content + (piece.refusal or "")))
        self._refused |= bool(piece.refusal)
        for fragment in piece.tool_calls or ():
            self._calls.add(fragment)
            self.called = True

    def _say(self, delta: Delta) -> None:
        self._content.write(delta.text)
        self._reasoning.write(delta.reasoning)
        self.deltas.append(delta)


def _usage(counts: _Counts) -> Usage:
    return reported_usage(
        counts.prompt_tokens,
        counts.completion_tokens,
        (counts.prompt_tokens_details or _Details()).cached_tokens,
        (counts.completion_tokens_details or _Details()).reasoning_tokens,
    )
