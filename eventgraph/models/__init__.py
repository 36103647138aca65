"""Messages, the providers that send them to a language model, and the durable call."""

from eventgraph.models.anthropic.provider import AnthropicProvider
from eventgraph.models.channel import Messages
from eventgraph.models.compaction import Compaction, compact_history
from eventgraph.models.durable import acall_model, call_model
from eventgraph.models.errors import (
    BrokenReply,
    ConnectionFailed,
    ErrorResponse,
    ModelError,
    ScriptExhausted,
)
from eventgraph.models.message_dicts import to_message
from eventgraph.models.messages import Message, Thought, ToolCall
from eventgraph.models.openai.provider import OpenAIProvider
from eventgraph.models.provider import Provider
from eventgraph.models.recorded import ModelCall, model_calls
from eventgraph.models.reply import Delta, Reply
from eventgraph.models.request import Request, Settings, ToolSpec
from eventgraph.models.scripted import ScriptedProvider
from eventgraph.models.tokens import estimate_tokens

__all__ = [
    "AnthropicProvider",
    "BrokenReply",
    "Compaction",
    "ConnectionFailed",
    "Delta",
    "ErrorResponse",
    "Message",
    "Messages",
    "ModelCall",
    "ModelError",
    "OpenAIProvider",
    "Provider",
    "Reply",
    "Request",
    "ScriptExhausted",
    "ScriptedProvider",
    "Settings",
    "Thought",
    "ToolCall",
    "ToolSpec",
    "acall_model",
    "call_model",
    "compact_history",
    "estimate_tokens",
    "model_calls",
    "to_message",
]
