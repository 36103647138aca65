"""Showing a conversation: the agent's text on stdout, and all else as remarks."""

from collections.abc import Mapping
from typing import Any

import click

from eventgraph import NodeCompleted, NodeProgress, NodeRetry, StreamEvent, SubgraphEvent
from eventgraph.cli import output
from eventgraph.debug.text import preview, safe_text
from eventgraph.models import Message, ToolCall
from eventgraph.models.channel import as_message

_RECALLED_MESSAGES = 4


class Transcript:
    def __init__(self) -> None:
        self._is_mid_line = False
        self._last_text = ""
        self._shown_calls: set[tuple[int, ...]] = set()

    def recall(self, values: Mapping[str, Any]) -> None:
        """Show where an earlier session left off."""
        spoken = [m for m in _messages(values) if m.content and m.role in ("user", "assistant")]
        for message in spoken[-_RECALLED_MESSAGES:]:
            output.remark("> " * (message.role == "user") + message.content)

    def show(self, event: StreamEvent, steps: tuple[int, ...] = ()) -> None:
        """`steps` are those of the subgraphs that the event is inside."""
        match event:
            case SubgraphEvent():
                self.show(event.event, (*steps, event.step))
            case NodeProgress(value=str(text), send=None):
                self._write(text)
            case NodeRetry():
                self.end_line()
                output.remark(f"[{event.node} failed, and is tried again: {event.cause}]")
            case NodeCompleted(send=int(send)):
                self._show_call(event.state, (*steps, event.step, send))
            case NodeCompleted():
                self.end_line()

    def conclude(self, values: Mapping[str, Any]) -> None:
        """Show the answer, if it came from the log or from a model that does not stream."""
        for last in _messages(values)[-1:]:
            if last.role == "assistant" and last.content != self._last_text:
                self._write(last.content)
                self.end_line()
            if last.partial:
                output.remark("[The reply was cut off by the token limit or a filter.]")
        self._last_text = ""

    def end_line(self) -> None:
        if self._is_mid_line:
            click.echo()
        self._is_mid_line = False

    def _write(self, text: str) -> None:
        self._last_text = self._last_text + text if self._is_mid_line else text
        self._is_mid_line = True
        click.echo(safe_text(text), nl=False)

    def _show_call(self, state: Mapping[str, Any], task: tuple[int, ...]) -> None:
        # Each resume tells again of the step's finished tasks.
        if isinstance(call := state.get("tool_call"), ToolCall) and task not in self._shown_calls:
            self._shown_calls.add(task)
            lasts = (value[-1] for value in state.values() if isinstance(value, list) and value)
            errors = (m.content for m in lasts if isinstance(m, Message) and m.is_error)
            failure = "".join(f" {preview(text)}" for text in errors)
            output.remark(f"[{call.name} {preview(call.arguments)}]{failure}")


def _messages(values: Mapping[str, Any]) -> list[Message]:
    return [as_message(message) for message in values.get("messages") or ()]
