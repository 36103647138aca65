"""Messages, and the providers that send them to a language model."""

from eventgraph.models.anthropic.provider import AnthropicProvider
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
from eventgraph.models.reply import Delta, Reply
from eventgraph.models.request import Request, Settings, ToolSpec
from eventgraph.models.scripted import ScriptedProvider

__all__ = [
    "AnthropicProvider",
    "BrokenReply",
    "ConnectionFailed",
    "Delta",
    "ErrorResponse",
    "Message",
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
    "to_message",
]
