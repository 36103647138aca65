"""Picking a model with one string, such as "anthropic:claude-opus-5-5" or "ollama:qwen3:8b"."""

import os
from collections.abc import Callable

from eventgraph.core.errors import InvalidArgument, suggest
from eventgraph.models.anthropic import AnthropicProvider
from eventgraph.models.http.call import WrittenRequest
from eventgraph.models.messages import Request
from eventgraph.models.openai import OpenAIProvider
from eventgraph.models.provider import Provider
from eventgraph.models.responses import OpenAIResponsesProvider
from eventgraph.models.vendors import ApiDialect

_OLLAMA_PORT = 11434


def as_provider(model: Provider | str) -> Provider:
    """Return a provider as it is, or build the one that "VENDOR:NAME" stands for.

    Addresses and keys come from the environment. Nothing is sent.
    """
    if isinstance(model, Provider):
        return model
    if isinstance(model, str) and names_provider(model):
        vendor, _, name = model.partition(":")
        if name.strip():
            return _VENDORS[vendor](name.strip())
    forms = ", ".join(f"'{vendor}:NAME'" for vendor in _VENDORS)
    problem = f"A model is a Provider or one of {forms}, not "
    if not isinstance(model, str):
        raise InvalidArgument(f"{problem}a {type(model).__name__}.")
    vendor, _, name = model.partition(":")
    raise InvalidArgument(f"{problem}{model!r:.80}. {suggest(vendor, _VENDORS) if name else ''}")


def names_provider(text: str) -> bool:
    """Whether `text` begins with a vendor, where a bare name such as "qwen3:8b" does not."""
    vendor, colon, _ = text.partition(":")
    return bool(colon) and vendor in _VENDORS


class OpenAIEitherApi(OpenAIResponsesProvider):
    """The Responses API or, if the server at `OPENAI_BASE_URL` lacks it, Chat Completions."""

    def __init__(self, name: str) -> None:
        super().__init__(model=name)
        self._chat = OpenAIProvider(model=name)

    def _write(self, request: Request, dialect: ApiDialect, *, stream: bool) -> WrittenRequest:
        if dialect.has_responses and not request.settings.stop:
            return super()._write(request, dialect, stream=stream)
        return self._chat._write(request, dialect, stream=stream)


def _openai(name: str) -> Provider:
    is_elsewhere = os.environ.get("OPENAI_BASE_URL")
    return OpenAIEitherApi(name) if is_elsewhere else OpenAIResponsesProvider(model=name)


def _ollama(name: str) -> Provider:
    """`OLLAMA_HOST` is read as Ollama reads it: the scheme and the port may be left out."""
    address = os.environ.get("OLLAMA_HOST", "").strip().strip("\"' ").rstrip("/")
    if "://" not in address:
        host, slash, path = address.partition("/")
        if host.count(":") > 1 and not {"[", "@"} & set(host):  # An IPv6 address, such as ::1.
            host = f"[{host}]"
        elif not host.partition(":")[0]:
            host = f"127.0.0.1{host}"
        port = "" if ":" in host.rpartition("]")[2] else f":{_OLLAMA_PORT}"
        address = f"http://{host}{port}{slash}{path}"
    return OpenAIProvider(model=name, base_url=f"{address.removesuffix('/v1')}/v1", api_key="")


_VENDORS: dict[str, Callable[[str], Provider]] = {
    "openai": _openai,
    "anthropic": lambda name: AnthropicProvider(model=name),
    "ollama": _ollama,
}
