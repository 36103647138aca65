"""The type of a channel that holds a conversation."""

from typing import Annotated, TypeAlias

from eventgraph.core.codec.declared import Accepting
from eventgraph.core.errors import InvalidArgument
from eventgraph.graph.channels import append
from eventgraph.models.message_dicts import MessageLike, to_message
from eventgraph.models.messages import Message
from eventgraph.models.reply import Reply

Said: TypeAlias = MessageLike | str | tuple[str, str]
"""A message, its dict, a (role, content) pair, or just the text that a user says."""


def as_message(value: Said) -> Message:
    """Like `to_message`, but it also takes the two short forms."""
    match value:
        case str():
            return Message("user", value)
        case (str(role), str(content)):
            return to_message({"role": role, "content": content})
        case Reply():
            raise InvalidArgument("A Reply is not a message. Give its `message`.")
    return to_message(value)


Messages: TypeAlias = Annotated[list[Annotated[Message, Accepting(as_message)]], append]
"""Declare `messages: Messages`. Nodes read `Message`s, and may write one or a list in any form."""
