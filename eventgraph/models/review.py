"""Reviewing a reply from a server that somebody set up themselves, and may have set up badly.

Such a server answers with a success when it has cut the prompt to fit its context, or has no
parser for its model's tool calls or thinking. `reviewed` puts right what is certain, and raises
`ServerMisconfigured` for the rest.
"""

import logging
import re
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from eventgraph.models.messages import Delta, Message, Reply, Request, Thought, ToolCall, is_cut_off
from eventgraph.models.provider import ServerMisconfigured
from eventgraph.models.vendors import (
    CALL_MARKUP,
    CONTEXT_SETTINGS,
    CUTS_ON_REQUEST,
    THINK_TAGS,
    TOOL_PARSER_SETTINGS,
)

logger = logging.getLogger("eventgraph.models")


def reviewed(reply: Reply, request: Request, server: str) -> Reply:
    """`reply` with its thinking and its answer each in their place."""
    message = _with_thinking_apart(reply.message)
    if request.schema is not None and not is_cut_off(reply):
        message = _with_json_as_answer(message)
    reply = replace(reply, message=message)
    _check_prompt_was_whole(reply, request, server)
    _check_no_call_in_text(reply, request, server)
    return reply


def _json_in(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def _with_json_as_answer(message: Message) -> Message:
    """Under a schema, a model cannot close its thinking, so LM Studio takes the answer for that."""
    if message.content.strip() or message.tool_calls or _json_in(message.reasoning) is None:
        return message
    return replace(message, content=message.reasoning, thoughts=())


# A prompt that was cut.


_AT_LEAST_A_TOKEN = re.compile(r"[\u3040-\u9fff\uac00-\ud7af]{1,3}|[^\W\d_]{1,16}|\d{1,3}")
_CONTEXT_TOKENS_MIN = 1024
"""No server has a smaller context, so a shorter prompt is never cut."""
_CREDIBLE_TOKENS_MIN = 256
"""A lower count may be a placeholder, or leave out what the server had cached."""


def _check_prompt_was_whole(reply: Reply, request: Request, server: str) -> None:
    counted = reply.usage.input_tokens
    if not counted or not CUTS_ON_REQUEST.isdisjoint(request.settings.extra or ()):
        return
    texts = [message.content for message in request.messages]
    if counted * 4 > sum(map(len, texts)):  # The usual case, which is spared the search below.
        return
    least = sum(len(_AT_LEAST_A_TOKEN.findall(text)) for text in texts)
    if least < _CONTEXT_TOKENS_MIN or counted >= 0.8 * least:
        return
    problem = (
        f"{server} read {counted:,} tokens of a prompt that has at least {least:,}, so it has cut "
        f"the prompt. Raise its context size: {CONTEXT_SETTINGS}. Or send less, with compact_at."
    )
    if counted < _CREDIBLE_TOKENS_MIN:
        logger.warning("Unless it miscounts, %s", problem)
        return
    error = "The server cut the prompt, so the call was not run."
    calls = tuple(replace(call, error=error) for call in reply.message.tool_calls)
    raise _unusable(problem, reply, calls)


def _unusable(problem: str, reply: Reply, calls: tuple[ToolCall, ...]) -> ServerMisconfigured:
    message = replace(reply.message, tool_calls=calls, partial=True)
    return ServerMisconfigured(problem, reply=replace(reply, message=message, stop_reason="other"))


# A tool call that was left in the text.


_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
_MARKUP = re.compile("|".join(map(re.escape, CALL_MARKUP)))
_NAME_WITHIN_CHARS = 200


def _check_no_call_in_text(reply: Reply, request: Request, server: str) -> None:
    may_call = request.tools and request.settings.tool_choice != "none"
    if not may_call or reply.message.tool_calls or is_cut_off(reply):
        return
    if name := _tool_called_in(reply.message.content, request):
        problem = (
            f"{server} left a call to {name!r} in the text of its reply. Turn on its parser for "
            f"this model's tool calls: {TOOL_PARSER_SETTINGS}."
        )
        error = "The call came as text, so it was not run. Make it as a tool call."
        raise _unusable(problem, reply, (ToolCall(name, error=error),))


def _tool_called_in(text: str, request: Request) -> str | None:
    """Markup counts only outside code, and before a tool's name: an answer may be about it."""
    match _json_in(text) if request.schema is None else None:
        case {"name": str(name), **rest} | [{"name": str(name), **rest}, *_]:
            is_call = not rest.keys().isdisjoint(("arguments", "parameters"))
            return name if is_call and any(name == tool.name for tool in request.tools) else None
    prose = _CODE.sub("", text)
    for markup in _MARKUP.finditer(prose):
        if named := tool_named_in(prose[markup.end() : markup.end() + _NAME_WITHIN_CHARS], request):
            return named
    return None


def tool_named_in(text: str, request: Request) -> str | None:
    """The first of the request's tools that `text` names."""
    names = {tool.name for tool in request.tools}
    return next((word for word in re.findall(r"[\w-]+", text) if word in names), None)


# Thinking that was left in the text.


_CLOSERS = "|".join(map(re.escape, THINK_TAGS.values()))
# In prose about such a tag, a space or a quote precedes it, and the line goes on.
_LONE_CLOSER = re.compile(rf"(?<![ `'\"])(?:{_CLOSERS})|(?:{_CLOSERS})(?= *\n)")


def _with_thinking_apart(message: Message) -> Message:
    if message.reasoning:
        return message
    tags = ThinkTags()
    first, last = tags.feed(message.content), tags.close()
    reasoning, answer = first.reasoning + last.reasoning, first.text + last.text
    # A template that opens the tag in the prompt leaves the model only its end to write.
    if not reasoning and (closer := _LONE_CLOSER.search(answer)):
        before = answer[: closer.start()]
        if before.count("```") % 2 == 0 and not any(opener in before for opener in THINK_TAGS):
            reasoning, answer = before, answer[closer.end() :].lstrip()
    thoughts = (*message.thoughts, Thought(reasoning)) if reasoning else message.thoughts
    return replace(message, content=answer, thoughts=thoughts)


class ThinkTags:
    """Splits `<think>reasoning</think> answer`, wherever its pieces are cut.

    Some servers leave both in the content. Only a tag that opens the content counts, so an answer
    may still talk about such tags.
    """

    def __init__(self) -> None:
        self._blanks: list[str] = []
        """What came before the first word or tag."""
        self._held = ""
        self._closer = ""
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
        for opener, closer in THINK_TAGS.items():
            if start.startswith(opener):
                self._state, self._closer = self._thinking, closer
                return self._thinking(start.removeprefix(opener))
        if any(opener.startswith(start) for opener in THINK_TAGS):
            self._blanks.append(text.removesuffix(start))
            self._held = start
            return Delta()
        self._state = self._answering
        return Delta("".join(self._blanks) + text)

    def _thinking(self, text: str) -> Delta:
        closer = self._closer
        reasoning, closed, rest = text.partition(closer)
        if closed:
            self._state = self._before_answer
            return Delta(self._before_answer(rest).text, reasoning)
        self._held = max(closer[:n] for n in range(len(closer)) if text.endswith(closer[:n]))
        return Delta(reasoning=text.removesuffix(self._held))

    def _before_answer(self, text: str) -> Delta:
        if answer := text.lstrip():
            self._state = self._answering
        return Delta(answer)

    def _answering(self, text: str) -> Delta:
        return Delta(text)
