"""The durable model call, and reading such calls back from a log.

A call is a repeatable effect of the kind "model". Its argument is the prepared request and its
result is the reply, so a task that runs again with the same request pays nothing. The reply's text
is streamed as the node's progress, from which `model_calls` recovers a reply that broke off.

A kill loses up to the last quarter second of that text. After a failure or a cancellation it is
also a `model.partial` extension event, and each retry of a provider is a `model.retried` one. When
its run is cancelled, `acall_model` ends at once, and `call_model` at its next piece of text.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeAlias, TypeVar

from msgspec.structs import asdict, replace

from eventgraph.core import events as ev
from eventgraph.core.codec.declared import shape_of
from eventgraph.core.codec.wire import Reading, Wire
from eventgraph.core.showing import bounded
from eventgraph.engine.attempts import call_aside
from eventgraph.engine.context import Context, aeffect_of_kind, effect_of_kind, host_of
from eventgraph.engine.pool import on_worker
from eventgraph.log.log import Log
from eventgraph.log.reader import EffectRecord
from eventgraph.models.messages import (
    Delta,
    Message,
    MessageLike,
    OnDelta,
    Reply,
    Request,
    Said,
    as_message,
    settle,
)
from eventgraph.models.naming import as_provider
from eventgraph.models.provider import (
    ModelRetry,
    Provider,
    ServerMisconfigured,
    Supervisor,
    on_retry,
)

Prompt: TypeAlias = Request | Iterable[Said] | MessageLike | str

REQUEST = "model_request"
"""The name of a model call's one argument."""

PARTIAL = "model.partial"
"""The namespace of the record that holds the text of a reply that broke off."""

RETRIED = "model.retried"
"""The namespace of the record that holds a `ModelRetry`."""


def call_model(
    ctx: Context,
    provider: Provider | str,
    prompt: Prompt,
    *,
    key: str = "model",
    stream: bool = True,
) -> Reply:
    """Ask the model once: when the task runs again with the same request, the log answers.

    `prompt` is a `Request`, a list of messages, or one message. Each piece of text is sent to
    `ctx.progress` as a string, and each piece of reasoning as `{"reasoning": text}`. `key` names
    the effect, for `fresh=`.
    """
    provider = as_provider(provider)
    if isinstance(provider, Supervisor):
        return provider.call(ctx, _request(provider, prompt), key=key, stream=stream)

    def complete(model_request: Request) -> Reply:
        return complete_with_progress(ctx, provider, model_request, stream=stream)

    return effect_of_kind(ctx, "model", key, complete, **_effect_options(provider, prompt))


async def acall_model(
    ctx: Context,
    provider: Provider | str,
    prompt: Prompt,
    *,
    key: str = "model",
    stream: bool = True,
) -> Reply:
    """`call_model` for an async node. Cancelling it ends the call at once."""
    provider = as_provider(provider)
    if isinstance(provider, Supervisor):
        return await on_worker(call_model, ctx, provider, prompt, key=key, stream=stream)

    async def complete(model_request: Request) -> Reply:
        with _relaying(ctx) as relay:
            reply = await provider.acomplete(model_request, relay if stream else None)
        return _as_logged(reply, provider, model_request)

    return await aeffect_of_kind(ctx, "model", key, complete, **_effect_options(provider, prompt))


def call_model_aside(
    ctx: Context, provider: Provider | str, request: Request, *, key: str, stream: bool
) -> Reply:
    """`call_model` with `complete` on another OS thread, so that cancelling ends it at once."""
    provider = as_provider(provider)

    def complete(model_request: Request) -> Reply:
        with _relaying(ctx) as relay:
            call = partial(provider.complete, model_request, relay if stream else None)
            reply = call_aside(host_of(ctx), call)
        return _as_logged(reply, provider, model_request)

    return effect_of_kind(ctx, "model", key, complete, **_effect_options(provider, request))


def complete_with_progress(
    ctx: Context, provider: Provider, request: Request, *, stream: bool
) -> Reply:
    """What happens inside the effect: the provider's reply, with its text as progress."""
    with _relaying(ctx) as relay:
        reply = provider.complete(request, relay if stream else None)
    return _as_logged(reply, provider, request)


def _as_logged(reply: Reply, provider: Provider, request: Request) -> Reply:
    return settle(replace(reply, server=reply.server or provider.server), request.messages)


def stored_request(arguments: Wire) -> Wire:
    """The request among the stored arguments of an effect whose kind is "model"."""
    return arguments["kwargs"].get(REQUEST)


def _request(provider: Provider, prompt: Prompt) -> Request:
    if not isinstance(prompt, Request):
        said = [prompt] if isinstance(prompt, str | Mapping | Message) else prompt
        prompt = Request(tuple(map(as_message, said)))
    return provider.prepare(prompt)


def _effect_options(provider: Provider, prompt: Prompt) -> dict[str, Any]:
    return {**effect_arguments(provider, _request(provider, prompt)), "repeatable": True}


def effect_arguments(provider: Provider, request: Request) -> dict[str, Any]:
    """What `effect_of_kind` takes for a model call with this prepared request."""
    former = provider.formerly_prepared(request)
    # By keyword, since the log stores a dict as its changes but a list's items whole.
    return {REQUEST: request, "returns": Reply, "formerly": former and {REQUEST: former}}


@contextmanager
def _relaying(ctx: Context) -> Iterator[OnDelta]:
    """Pass deltas on as progress, and record retries and what came of a call that fails."""
    seen: list[str] = []

    def relay(delta: Delta) -> None:
        if delta.reasoning:
            ctx.progress({"reasoning": delta.reasoning})
        if delta.text:
            ctx.progress(delta.text)
            seen.append(delta.text)

    token = on_retry.set(partial(_record_retry, ctx))
    try:
        yield relay
    except ServerMisconfigured as error:
        ctx.record(PARTIAL, error.reply.message)
        ctx.add_usage(error.reply.usage)
        raise
    except BaseException:
        if seen:
            ctx.record(PARTIAL, Message("assistant", "".join(seen), partial=True))
        raise
    finally:
        with suppress(ValueError):  # A coroutine that is collected ends in another context.
            on_retry.reset(token)


def _record_retry(ctx: Context, retry: ModelRetry) -> None:
    ctx.record(RETRIED, retry)
    ctx.progress({"retry": asdict(retry)})
    host_of(ctx).flush()  # Whoever watches the thread sees why it waits, while it waits.


# Reading a thread's model calls back from the log. It needs no graph.


T = TypeVar("T")


@bounded
@dataclass(frozen=True)
class ModelCall:
    """One request to a model, and what came of it."""

    position: int
    step: int
    node: str
    """The node that called, which may be inside a subgraph."""
    reply: Reply | None
    """None if the call failed, was cut short, or is under way."""
    error: ev.Fault | None
    partial: Message | None
    """The text that had arrived, if there is any but no reply."""
    _stored_request: Wire = field(repr=False)
    retries: tuple[ModelRetry, ...] = ()
    """The provider's attempts that failed before the last, each with its wait."""

    @cached_property
    def request(self) -> Request:
        """Exactly what the provider was given. It is rebuilt when first read.

        A strict profile sends its epoch in place of the messages: `strict.audit_call` has those.
        """
        return _rebuilt(Request, self._stored_request)


def model_calls(log: Log, thread: str, *, after: int = 0) -> Iterator[ModelCall]:
    """The model calls begun past position `after`, in order, those of subgraphs included."""
    retries = _retries_by_call(log, thread, after)
    for effect in log.effects(thread, after=after):
        if effect.kind != "model":
            continue
        request, end = stored_request(effect.stored_arguments), effect.end
        reply = _rebuilt(Reply, end.result) if isinstance(end, ev.EffectCompleted) else None
        error = end.error if isinstance(end, ev.EffectFailed) else None
        text = "" if reply else "".join(_streamed(log, thread, effect))
        partial = Message("assistant", text, partial=True) if text else None
        retried = tuple(retries.get(effect.position, ()))
        yield ModelCall(
            effect.position, effect.step, effect.node, reply, error, partial, request, retried
        )


def _retries_by_call(log: Log, thread: str, after: int) -> dict[int, list[ModelRetry]]:
    """Each retry under the position of the model call that its task began last."""
    retries: dict[int, list[ModelRetry]] = {}
    latest: dict[object, int] = {}
    for entry in log.scan(thread, after=after):
        match entry.event:
            case ev.EffectStarted(kind="model") as start:
                latest[start.address] = entry.position
            case ev.Extension() as record if record.namespace == RETRIED:
                position = latest.get((record.node, record.send, record.scope), 0)
                retries.setdefault(position, []).append(_rebuilt(ModelRetry, record.data))
    return retries


def _streamed(log: Log, thread: str, effect: EffectRecord) -> Iterator[str]:
    """Read from progress, since a call that was killed or timed out could record nothing more."""
    task = effect.start.node, effect.start.send, effect.start.scope
    for entry in log.scan(thread, after=effect.position):
        event = entry.event
        if isinstance(event, ev.Claimed | ev.Released):
            return
        if isinstance(event, ev.TaskEvent) and event.address == task:
            if isinstance(event, ev.Progressed):
                yield from (value for value in event.values if isinstance(value, str))
            elif isinstance(
                event, ev.EffectEvent | ev.TaskRetried | ev.TaskFailed | ev.TaskCompleted
            ):
                return


def _rebuilt(kind: type[T], wire: Wire) -> T:
    value: T = shape_of(kind).decode(wire, Reading())
    return value
