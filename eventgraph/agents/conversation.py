"""Matching the tool calls of a conversation with their results."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, takewhile

from eventgraph.models.messages import Message, ToolCall


def error_result(call: ToolCall, text: str) -> Message:
    # Chat Completions has no error flag, so the text says it too.
    return Message("tool", f"Error: {text}", tool_call_id=call.id, name=call.name, is_error=True)


def open_calls(messages: Sequence[Message], *, have_begun: bool = False) -> list[ToolCall]:
    """The calls of the last reply that have no result yet.

    Once they `have_begun`, an assistant's text after them is no reply: a tool or a pause added it.
    """
    index = _last_reply(messages, have_begun=have_begun)
    if index is None:
        return []
    answered = {message.tool_call_id for message in messages[index:]}
    return [call for call in messages[index].tool_calls if call.id not in answered]


def ends_with_result(messages: Sequence[Message]) -> bool:
    """Whether the last message is a result, apart from any text of an assistant's after it."""
    others = (each for each in reversed(messages) if each.role != "assistant" or each.tool_calls)
    return any(each.role == "tool" for each in islice(others, 1))


def _last_reply(messages: Sequence[Message], *, have_begun: bool = False) -> int | None:
    """Its index. A result shows that calls have begun, so text before it is passed over too."""
    for index in range(len(messages) - 1, -1, -1):
        message = messages[index]
        if message.role == "assistant" and (message.tool_calls or not have_begun):
            return index
        have_begun |= message.role == "tool"
    return None


def since_user(messages: Sequence[Message]) -> Iterator[Message]:
    """The messages after the user's last, newest first."""
    return takewhile(lambda message: message.role != "user", reversed(messages))


def with_results_first(messages: list[Message]) -> list[Message]:
    """The conversation with the last reply's results directly after it. Itself, if they are."""
    if (index := _last_reply(messages)) is None:
        return messages
    after = messages[index + 1 :]
    ordered = sorted(after, key=lambda message: message.role != "tool")
    return messages if ordered == after else [*messages[: index + 1], *ordered]


def sendable(messages: Iterable[Message]) -> list[Message]:
    """The conversation as servers demand it: each reply followed by one result for each call.

    An agent's own messages are so already. A caller's input or update may part a call from its
    result, or give it none or two. This runs before each model call, on conversations of any
    length, so the usual path through the loop calls no Python function.
    """
    sent: list[Message] = []
    waiting: dict[str | None, ToolCall] = {}
    held: list[Message] = []
    for message in messages:
        if message.role == "assistant" and (message.tool_calls or not waiting):
            if waiting:
                sent += map(_no_result, waiting.values())
                waiting = {}
            if held:
                sent += held
                held = []
            for call in message.tool_calls:
                waiting[call.id] = call
            sent.append(message)
        elif message.role != "tool":
            held.append(message)
        elif waiting.pop(message.tool_call_id, None):
            sent.append(message)
    return [*sent, *map(_no_result, waiting.values()), *held]


class SendableCache:
    """`sendable`, but it skips the start of a conversation if that is what it last returned."""

    def __init__(self) -> None:
        self._last: list[Message] = []

    def of(self, messages: list[Message]) -> list[Message]:
        last = self._last  # Read once: parallel tasks replace it.
        known = messages[: len(last)]
        if known != last:
            known = []
        self._last = sent = known + sendable(messages[len(known) :])
        return sent


def _no_result(call: ToolCall) -> Message:
    return error_result(call, "This call has no result.")
