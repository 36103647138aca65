"""All that differs between servers which offer the same API, as data.

A request is written in an `ApiDialect`. It starts as the API's usual one or, for a vendor's own
hosts, as that `Vendor`'s. When the server refuses a request, the first of the `MENDS` that matches
its words, and changes what would be sent, gives the dialect for another attempt. So a gateway or a
local server is known by what it says, whatever its address.

To support another server, add a row here.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

CallIds = Literal["given", "plain", "short", "nine"]
SchemaForm = Literal["full", "plain", "basic"]


@dataclass(frozen=True)
class ApiDialect:
    """The form in which a server takes a request."""

    limit_field: str = "max_tokens"
    """What Chat Completions calls the token limit."""
    default_limit: int = 32_000
    """The token limit where the API demands one. A model's thinking counts towards it."""
    call_ids: CallIds = "given"
    """All but `given` are unique. `short` is `plain` in 40 characters, and `nine` is Mistral's."""
    plain_names: bool = False
    """Whether the names of speakers and of past calls must be free of odd characters."""
    takes_speakers: bool = True
    """Whether a message of Chat Completions may have a `name`."""
    system: Literal["anywhere", "first", "none"] = "anywhere"
    """Where system messages stand. With `none`, their text opens the first user message."""
    alternates: bool = False
    """Whether the user and the assistant must take turns."""
    tool_schemas: SchemaForm = "plain"
    """`plain` lacks what Ollama drops without a word, such as `$ref`, and `basic` much more."""
    reasoning: Literal["unless foreign", "own", "none"] = "unless foreign"
    """Which thoughts go back. One that names no server is neither foreign nor its own."""
    calls_need_reasoning: bool = False
    calls_need_signature: bool = False
    drops_stale_thinking: bool = False
    """Whether to ask the server to drop the thinking whose prefix has changed."""
    encrypts_reasoning: bool = True
    thinks_untagged: bool = False
    """Whether the model's last reply began with thinking that only a `LONE_CLOSER` marked."""
    takes_stream_options: bool = True
    takes_old_media: bool = True
    """If not, only the media of the user's newest message are sent."""
    has_responses: bool = True
    """Whether it offers the Responses API beside Chat Completions."""
    may_be_misconfigured: bool = True
    """Whether somebody chose its context size and its chat template, and may have chosen badly."""


@dataclass(frozen=True)
class Vendor:
    """The maker of an API."""

    env_prefix: str
    url: str
    hosts: tuple[str, ...]
    """The only hosts that get the key from the environment."""
    dialect: ApiDialect


_OPENAI_REGIONS = ("ae", "au", "ca", "eu", "gb", "in", "jp", "kr", "sg", "us")

OPENAI = Vendor(
    "OPENAI",
    "https://api.openai.com/v1",
    ("api.openai.com", *(f"{region}.api.openai.com" for region in _OPENAI_REGIONS)),
    ApiDialect(
        limit_field="max_completion_tokens",
        call_ids="short",
        plain_names=True,
        tool_schemas="full",
        may_be_misconfigured=False,
    ),
)
ANTHROPIC = Vendor(
    "ANTHROPIC",
    "https://api.anthropic.com",
    ("api.anthropic.com",),
    ApiDialect(tool_schemas="full", may_be_misconfigured=False),
)


_ONE_SYSTEM_MESSAGE = "qwen|gpt-oss|gemma|stral|llama-?2"
"""The models whose templates refuse any system message but a first one, or silently drop it."""


def usual_dialect(of_server: ApiDialect, model: str) -> ApiDialect:
    """The dialect in which a model is first asked."""
    return replace(of_server, system="first") if says(_ONE_SYSTEM_MESSAGE, model) else of_server


@dataclass(frozen=True)
class Mend:
    """What to change when a server refuses a request in certain words."""

    patterns: tuple[str, ...]
    """All must be found in the server's message, code or parameter, in any case."""
    changes: Mapping[str, Any]
    lasts: bool = True
    """Whether it holds for the model's later requests too, and not just for this conversation."""
    statuses: tuple[int, ...] = (400, 422)


_OR_TEMPLATE = (400, 422, 500)  # llama.cpp reports a chat template's refusal as its own fault.
_CALL_ID = r"(call|tool)\w*[ _.\[\]\d]*ids?\b"
_REASONING = "reasoning|thinking|thought|encrypted|extra_content|server_tool_use"
_UNKNOWN = "unsupported|not (supported|permitted|allowed)|unknown|unrecognized|unexpected|extra"
_STALE = "signature|prefix|bound|different|modified"
_NO_OLD_MEDIA = {"takes_old_media": False}

MENDS = (
    # OpenAI's reasoning models, wherever they are served, and the servers that are older.
    Mend(
        ("max_tokens", f"max_completion_tokens|{_UNKNOWN}"),
        {"limit_field": "max_completion_tokens"},
    ),
    Mend(("max_completion_tokens", _UNKNOWN), {"limit_field": "max_tokens"}),
    Mend(("stream_options",), {"takes_stream_options": False}),
    Mend((r"encrypted.content|\binclude\b", _UNKNOWN), {"encrypts_reasoning": False}),
    Mend((), {"has_responses": False}, statuses=(404, 405, 501)),
    # A model with a lower limit than the default, or a context that has no room for it.
    Mend(("max_tokens|context (length|limit)",), {"default_limit": 8192}, lasts=False),
    Mend(("max_tokens|context (length|limit)",), {"default_limit": 4096}, lasts=False),
    # Mistral, then OpenAI behind a gateway.
    Mend((_CALL_ID, r"\b(9|nine)\b"), {"call_ids": "nine"}, statuses=_OR_TEMPLATE),
    Mend((_CALL_ID, "long|length|characters|pattern|unique|duplicate"), {"call_ids": "short"}),
    Mend((r"\bname\b", "pattern|must match|empty"), {"plain_names": True}),
    Mend((r"messages\W.*\bname\b", _UNKNOWN), {"takes_speakers": False}),
    # Gemini, given a keyword that is not in its subset of JSON Schema.
    Mend(("unknown name.*function_declarations",), {"tool_schemas": "basic"}),
    # The templates of Qwen, Mistral and Gemma. The last two also refuse a late system message so.
    Mend(
        ("system.*(message|role|prompt)|role.*system|alternat",),
        {"system": "first"},
        statuses=_OR_TEMPLATE,
    ),
    Mend(
        ("alternat|consecutive|successive|after (the )?role|role.* after|must (start|begin) with",),
        {"alternates": True},
        statuses=_OR_TEMPLATE,
    ),
    Mend(
        ("(system|developer) (role|message|instruction)s?( is| are)? not (supported|enabled)",),
        {"system": "none"},
        statuses=_OR_TEMPLATE,
    ),
    # DeepSeek and Kimi, then Gemini, given calls that another server's model made.
    Mend(("reasoning_content", "missing|passed back|required"), {"calls_need_reasoning": True}),
    Mend(("thought.?signature", "missing|required"), {"calls_need_signature": True}),
    # Claude, once anything before a thinking block has changed.
    Mend(("thinking", _STALE), {"drops_stale_thinking": True}),
    Mend(
        (f"block.binding|anthropic-beta|adaptive|thinking.*({_STALE})|({_STALE}).*thinking",),
        {"drops_stale_thinking": False, "reasoning": "none"},
        lasts=False,
    ),
    # Any server, given reasoning that it did not make, cannot verify or does not take back.
    Mend((_REASONING,), {"reasoning": "own"}),
    Mend((r"messages\W.*reasoning", _UNKNOWN), {"reasoning": "none"}),
    Mend((_REASONING,), {"reasoning": "none"}, lasts=False),
    # A model that cannot see, given a chat that began with one that can.
    Mend(
        (r"\b(image|vision|multi-?modal)",),
        _NO_OLD_MEDIA,
        lasts=False,
        statuses=(400, 404, 422, 500),
    ),
    Mend((r"\bfile|document|pdf",), _NO_OLD_MEDIA, lasts=False),
)


def mends_for(status: int, words: str) -> Iterator[Mend]:
    """The mends that may answer a refusal, the best first."""
    return (m for m in MENDS if status in m.statuses and all(says(p, words) for p in m.patterns))


def mended(dialect: ApiDialect, mend: Mend) -> ApiDialect:
    """`dialect` with the changes of `mend`."""
    return replace(dialect, **mend.changes)


def says(pattern: str, words: str) -> bool:
    """Whether a pattern of this module is found in a server's words."""
    return re.search(pattern, words, re.IGNORECASE | re.DOTALL) is not None


UNSIGNED_CALL = {"google": {"thought_signature": "skip_thought_signature_validator"}}
"""What Gemini takes in place of a signature, on a call that it did not make."""

THINKING_BINDING_BETA = "thinking-binding-controls-2026-08-01"

OLLAMA = r":11434\b|fp_ollama"
"""Found in Ollama's usual address, and in the fingerprint of its replies."""

MALFORMED_CALL = (
    "tool_use_failed|output_parse_failed|(error parsing|failed to parse) tool call"
    "|XML syntax error|expected element type <function>|failed to parse input at pos"
    "|malformed_function_call"
)
"""How Groq, Ollama, llama.cpp and Gemini report a call that the model wrote badly."""

ADVICE = {
    r"v1/responses|responses api": "Use OpenAIResponsesProvider, or the model 'openai:NAME'.",
    r"^(?=.*(temperature|top_p))(?=.*(deprecated|removed|unsupported|not support))": (
        "This model chooses its own sampling. Leave temperature and top_p out of its Settings."
    ),
}
"""What to add to an error in which the server says these words."""

THINK_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|channel|>analysis<|message|>": "<|end|><|start|>assistant<|channel|>final<|message|>",
}
"""What models put around their reasoning, which a server may leave in the text."""

LONE_CLOSER = "</think>"
"""All that marks the reasoning, if the chat template has put the opening tag into the prompt."""

CALL_MARKUP = (
    "<tool_call>",
    "<|tool_call",
    "<function=",
    "<function_call",
    "<invoke name=",
    "[TOOL_CALLS]",
    "[TOOL_REQUEST]",
    "<|python_tag|>",
    "tool\u2581call\u2581begin",
    "to=functions.",
)
"""What models open a tool call with, which a server may leave in the text."""

CUTS_ON_REQUEST = frozenset(
    {"context_management", "truncation", "transforms", "truncate_prompt_tokens"}
)
"""The fields of `Settings.extra` that ask a server to shorten the prompt."""

CONTEXT_SETTINGS = (
    "OLLAMA_CONTEXT_LENGTH (or a model's num_ctx) for Ollama, --ctx-size for llama.cpp, "
    "--max-model-len for vLLM, or Context Length in LM Studio"
)
TOOL_PARSER_SETTINGS = (
    "--jinja and the model's chat template for llama.cpp, --enable-auto-tool-choice and "
    "--tool-call-parser for vLLM, or a model whose template has tools for Ollama and LM Studio"
)
