"""`memory_tools`: tools with which a model keeps facts for later conversations.

The namespace is no argument of theirs, so a model cannot name another. A fact's key is a digest of
its text: two threads never overwrite each other, and a fact that is told twice is kept once.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from hashlib import sha256

from eventgraph.agents.content import content_of
from eventgraph.agents.tools import Tool, ToolError, tool
from eventgraph.core.errors import InvalidArgument
from eventgraph.engine.context import Context
from eventgraph.log.memory.calls import Namespace, labels_of

FACT_CHARS_MAX = 2000
_RECALLED_MAX = 10

_Place = Namespace | Callable[[Context], Namespace]


def memory_tools(namespace: _Place) -> list[Tool[..., str]]:
    """`remember`, `recall` and `forget`, which reach only this namespace and those below it.

    For a namespace for each user, give a function of the task's `Context`.
    """
    if not callable(namespace):
        namespace = _checked(namespace)
    return [
        replace(tool(partial(each, place=namespace), repeatable=True, ordered=True), is_local=True)
        for each in (remember, recall, forget)
    ]


def remember(ctx: Context, fact: str, *, place: _Place) -> str:
    """Keep one fact for later conversations, as a sentence that is clear by itself."""
    if not 0 < len(fact := fact.strip()) <= FACT_CHARS_MAX:
        raise ToolError(f"A fact has 1 to {FACT_CHARS_MAX} characters. Keep a long one in parts.")
    key = sha256(fact.encode(errors="replace")).hexdigest()[:12]
    ctx.memory.put(_namespace(ctx, place), key, fact, version=None)
    return f"Remembered as {key}."


def recall(ctx: Context, query: str = "", *, place: _Place) -> str:
    """Find remembered facts by a question or some words. Without any, get the newest facts."""
    hits = ctx.memory.search(_namespace(ctx, place), query, limit=_RECALLED_MAX)
    lines = (f"[{hit.key}] {content_of(hit.value).text[:FACT_CHARS_MAX]}" for hit in hits)
    return "\n".join(lines) or "Nothing was found." + " Try other words, or none." * bool(query)


def forget(ctx: Context, key: str, *, place: _Place) -> str:
    """Remove a fact that is wrong or out of date, by the key that recall shows in brackets."""
    namespace, key = _namespace(ctx, place), key.strip("[] ")
    if not key or ctx.memory.item(namespace, key) is None:
        raise ToolError(f"No fact that you can remove has the key {key!r:.80}.")
    ctx.memory.delete(namespace, key, version=None)
    return "Forgotten."


def _namespace(ctx: Context, place: _Place) -> tuple[str, ...]:
    return _checked(place(ctx)) if callable(place) else tuple(place)


def _checked(namespace: Namespace) -> tuple[str, ...]:
    if not (labels := labels_of(namespace)):
        raise InvalidArgument(
            'The empty namespace holds all others. Give the tools their own, such as ("facts",).'
        )
    return tuple(labels)


TOOL_KEYS = frozenset(f"tool:{each.__name__}" for each in (remember, recall, forget))
