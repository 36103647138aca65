"""Reviewing a reply from a server that somebody set up themselves, and may have set up badly.

Such a server answers with a success when it has cut the prompt to fit its context, or has no
parser for its model's tool calls or thinking. `reviewed` puts right what is certain, and raises
`ServerMisconfigured` for the rest. A false alarm would stop a sound thread, so each check lets a
doubtful case pass.

A prompt counts as cut if the server reports under 80% of its words as tokens. Unless the server is
Ollama, a count under 256 may be a placeholder, and only logs a warning.
"""

import logging
import re
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from eventgraph.models.fitting import text_of
from eventgraph.models.messages import Message, Reply, Request, is_cut_off
from eventgraph.models.provider import ServerMisconfigured
from eventgraph.models.thinking import with_thinking_apart
from eventgraph.models.vendors import (
    CALL_MARKUP,
    CONTEXT_SETTINGS,
    CUTS_ON_REQUEST,
    TOOL_PARSER_SETTINGS,
)

_logger = logging.getLogger("eventgraph.models")


def reviewed(reply: Reply, request: Request, server: str, *, counts_truly: bool) -> Reply:
    """`reply` with its thinking and its answer each in their place.

    `counts_truly` says that the server is known to count tokens, however few it reports.
    """
    message = with_thinking_apart(reply.message)
    if request.schema is not None and not is_cut_off(reply):
        message = _with_json_as_answer(message)
    reply = replace(reply, message=message)
    if problem := _cut_prompt(reply, request, counts_truly) or _call_in_text(reply, request):
        spoilt = replace(reply, message=replace(message, partial=True), stop_reason="other")
        raise ServerMisconfigured(f"{server} {problem}", reply=spoilt)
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


_AT_LEAST_A_TOKEN = re.compile(
    r"[\u3040-\u9fff\uac00-\ud7af]{1,3}"  # Chinese, Japanese or Korean.
    r"|[^\W\d_](?:[^\W\d_]|['\u0300-\u1fff\u200c\u200d\u2019]){0,15}"  # A word, with its marks.
    r"|\d{1,3}"
)
_CONTEXT_TOKENS_MIN = 1024
"""No server has a smaller context, so a shorter prompt is never cut."""
_CREDIBLE_TOKENS_MIN = 256
"""A lower count may be the placeholder of a server that does not count."""


def _cut_prompt(reply: Reply, request: Request, counts_truly: bool) -> str | None:
    counted = reply.usage.input_tokens
    if not counted or not CUTS_ON_REQUEST.isdisjoint(request.settings.extra or ()):
        return None
    least = sum(len(_AT_LEAST_A_TOKEN.findall(text)) for text in _texts_of(request))
    if least < _CONTEXT_TOKENS_MIN or counted >= 0.8 * least:
        return None
    problem = (
        f"read {counted:,} tokens of a prompt that has at least {least:,}, so it has cut the "
        f"prompt. Raise its context size: {CONTEXT_SETTINGS}. Or send less, with compact_at."
    )
    if counted < _CREDIBLE_TOKENS_MIN and not counts_truly:
        _logger.warning("Unless it miscounts, the server %s", problem)
        return None
    return problem


def _texts_of(request: Request) -> Iterator[str]:
    """What every chat template shows the model. Many leave out earlier reasoning."""
    for message in request.messages:
        yield message.content
        yield from filter(None, map(text_of, message.media))
        for call in message.tool_calls:
            yield from (value for value in call.arguments.values() if isinstance(value, str))


# A tool call that was left in the text.


_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
_MARKUP = re.compile("|".join(map(re.escape, CALL_MARKUP)))
_CALL_AS_JSON = re.compile(r'[\s>\[]*\{\s*"(name|arguments|parameters)"')
_CALL_AS_PYTHON = re.compile(r"\[([\w-]+)\((\w+=.*)?\)\]", re.DOTALL)
_PROSE = re.compile(r"(?<=\w) +\w")
_LEADS_INTO_A_QUOTE = re.compile(r"""([\w,] |["'\u201c\u2018(*])\Z""")
_NAME_WITHIN_CHARS = 200


def _call_in_text(reply: Reply, request: Request) -> str | None:
    may_call = request.tools and request.settings.tool_choice != "none"
    if not may_call or reply.message.tool_calls or is_cut_off(reply):
        return None
    text = reply.message.content.strip()
    if not (_is_bare_call(text, request) or _has_call_markup(text, request)):
        return None
    return (
        "left a tool call in the text of its reply. Turn on its parser for this model's tool "
        f"calls: {TOOL_PARSER_SETTINGS}."
    )


def _is_bare_call(text: str, request: Request) -> bool:
    """Whether all of `text` is a call to one of the tools, as JSON or as Llama writes it."""
    names = [tool.name for tool in request.tools] if request.schema is None else []
    if call := _CALL_AS_PYTHON.fullmatch(text):
        return call[1] in names
    match _json_in(text.removeprefix("```").removeprefix("json").removesuffix("```")):
        case {"name": name, **rest} | [{"name": name, **rest}, *_]:
            return name in names and not rest.keys().isdisjoint(("arguments", "parameters"))
    return False


def _has_call_markup(text: str, request: Request) -> bool:
    """An answer may be about markup, which then stands in code, in JSON or within a sentence."""
    if _json_in(text) is not None:
        return False
    prose = _CODE.sub("", text)
    ends_as_a_call = text.endswith((">", "}", "]"))
    for markup in _MARKUP.finditer(prose):
        start, end = markup.span()
        is_quoted = _LEADS_INTO_A_QUOTE.search(prose[max(start - 2, 0) : start])
        after = prose[end : end + _NAME_WITHIN_CHARS]
        if (ends_as_a_call or not is_quoted) and _opens_a_call(after, request):
            return True
    return False


def _opens_a_call(text: str, request: Request) -> bool:
    """Whether it begins as a call's JSON, or names a tool before any two words of prose."""
    before_prose = _PROSE.split(text, maxsplit=1)[0]
    return bool(_CALL_AS_JSON.match(text) or tool_named_in(before_prose, request))


def tool_named_in(text: str, request: Request) -> str | None:
    """The first of the request's tools that `text` names."""
    names = {tool.name for tool in request.tools}
    return next((word for word in re.findall(r"[\w-]+", text) if word in names), None)
