"""Messages, the providers that send them to a language model, and the durable call."""

from eventgraph.models.anthropic import AnthropicProvider
from eventgraph.models.compaction import Compaction, compact_history
from eventgraph.models.durable import ModelCall, acall_model, call_model, model_calls
from eventgraph.models.media import Media
from eventgraph.models.messages import (
    Delta,
    Message,
    Messages,
    Reply,
    Request,
    Settings,
    Thought,
    ToolCall,
    ToolSpec,
    to_message,
)
from eventgraph.models.naming import as_provider
from eventgraph.models.openai import OpenAIProvider
from eventgraph.models.provider import (
    BrokenReply,
    ConnectionFailed,
    ErrorResponse,
    ModelError,
    Provider,
    ScriptExhausted,
    ServerMisconfigured,
    estimate_tokens,
)
from eventgraph.models.responses import OpenAIResponsesProvider
from eventgraph.models.scripted import ScriptedProvider

__all__ = [
    "AnthropicProvider",
    "BrokenReply",
    "Compaction",
    "ConnectionFailed",
    "Delta",
    "ErrorResponse",
    "Media",
    "Message",
    "Messages",
    "ModelCall",
    "ModelError",
    "OpenAIProvider",
    "OpenAIResponsesProvider",
    "Provider",
    "Reply",
    "Request",
    "ScriptExhausted",
    "ScriptedProvider",
    "ServerMisconfigured",
    "Settings",
    "Thought",
    "ToolCall",
    "ToolSpec",
    "acall_model",
    "as_provider",
    "call_model",
    "compact_history",
    "estimate_tokens",
    "model_calls",
    "to_message",
]
