"""The durable model call: a repeatable effect, whose tokens are the node's progress."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

from eventgraph.core.codec.wire import Wire
from eventgraph.engine.durable.context import Context
from eventgraph.models.blocking import on_worker
from eventgraph.models.channel import Said, as_message
from eventgraph.models.message_dicts import MessageLike
from eventgraph.models.messages import Message
from eventgraph.models.provider import Provider
from eventgraph.models.reply import Delta, OnDelta, Reply, settle
from eventgraph.models.request import Request
from eventgraph.models.supervisor import Supervisor

Prompt: TypeAlias = Request | Iterable[Said] | MessageLike | str

REQUEST = "model_request"
"""The effect's one argument, by whose name a reader of the log knows a model call."""

PARTIAL = "model.partial"
"""The namespace of the record that holds the text of a reply that broke off."""


def call_model(
    ctx: Context, provider: Provider, prompt: Prompt, *, key: str = "model", stream: bool = True
) -> Reply:
    """Ask the model once: when the task runs again with the same request, the log answers.

    `prompt` is a `Request`, a list of messages, or one message. Each piece of text is sent to
    `ctx.progress` as a string, and each piece of reasoning as `{"reasoning": text}`. `key` names
    the effect, for `fresh=`.
    """
    if isinstance(provider, Supervisor):
        return provider.call(ctx, _request(provider, prompt), key=key, stream=stream)

    def complete(model_request: Request) -> Reply:
        return relayed(ctx, provider, model_request, stream=stream)

    return ctx.effect(key, complete, **_effect_options(provider, prompt))


async def acall_model(
    ctx: Context, provider: Provider, prompt: Prompt, *, key: str = "model", stream: bool = True
) -> Reply:
    """`call_model` for an async node. Cancelling it ends the call at once."""
    if isinstance(provider, Supervisor):
        return await on_worker(call_model, ctx, provider, prompt, key=key, stream=stream)

    async def complete(model_request: Request) -> Reply:
        with _relaying(ctx) as relay:
            reply = await provider.acomplete(model_request, relay if stream else None)
        return settle(reply, model_request.messages)

    return await ctx.aeffect(key, complete, **_effect_options(provider, prompt))


def relayed(ctx: Context, provider: Provider, request: Request, *, stream: bool) -> Reply:
    """What happens inside the effect: the provider's reply, with its text as progress."""
    with _relaying(ctx) as relay:
        reply = provider.complete(request, relay if stream else None)
    return settle(reply, request.messages)


def stored_request(arguments: Wire) -> Wire:
    """The request among an effect's stored arguments, or None if it is no model call."""
    return arguments["kwargs"].get(REQUEST)


def _request(provider: Provider, prompt: Prompt) -> Request:
    if not isinstance(prompt, Request):
        said = [prompt] if isinstance(prompt, str | Mapping | Message) else prompt
        prompt = Request(tuple(map(as_message, said)))
    return provider.prepare(prompt)


def _effect_options(provider: Provider, prompt: Prompt) -> dict[str, Any]:
    # By keyword, since the log stores a dict as its changes but a list's items whole.
    return {REQUEST: _request(provider, prompt), "repeatable": True, "returns": Reply}


@contextmanager
def _relaying(ctx: Context) -> Iterator[OnDelta]:
    """Pass deltas on as progress and, if the call breaks off, record the text that was seen."""
    seen: list[str] = []

    def relay(delta: Delta) -> None:
        if delta.reasoning:
            ctx.progress({"reasoning": delta.reasoning})
        if delta.text:
            ctx.progress(delta.text)
            seen.append(delta.text)

    try:
        yield relay
    except BaseException:
        if seen:
            ctx.record(PARTIAL, Message("assistant", "".join(seen), partial=True))
        raise
