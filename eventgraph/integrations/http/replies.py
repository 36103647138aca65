"""A model's reply between its wire form and a `Reply`, in both directions.

An SDK is normally given the very bytes that its server sent. A reply is written out only where
there are none, or they say something else: it is a stub, or was edited in a what-if, or redacted.
"""

import json
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from eventgraph.integrations.prompts import Json
from eventgraph.models.http.reading import EventDecoder, ReplyReader, is_error, read_error
from eventgraph.models.messages import Delta, Reply, ToolCall


class ReplyParser:
    """Reads a reply from the body of a successful response, be that a stream or one JSON value."""

    def __init__(self, reader: ReplyReader) -> None:
        self._reader, self._events = reader, EventDecoder()
        self._whole = bytearray()
        self._opening = b""
        """The body's first byte that is not blank."""
        self._is_stream = self._is_unreadable = False
        self.error = ""
        """Why the body is no whole reply."""

    @property
    def is_over(self) -> bool:
        """Whether the server has said that nothing follows."""
        return self._reader.ended or bool(self.error)

    def feed(self, chunk: bytes) -> list[Delta]:
        """Take the next bytes, and give the pieces of text that they complete."""
        self._opening = self._opening or chunk.lstrip(b" \t\r\n" + BOM_UTF8)[:1]
        if self._opening == b"{":
            self._whole += chunk
        else:
            self._read_events(self._events.feed(chunk))
        deltas, self._reader.deltas = self._reader.deltas, []
        return deltas

    def finish(self) -> Reply | None:
        """None with an `error` if the reply broke off. None without one if we cannot read it."""
        self._read_events(self._events.close())
        if self._whole:
            self._read(self._reader.read_whole, self._whole.decode("utf-8-sig", "replace"))
        if self.error or self._is_unreadable:
            return None
        reply = self._reader.finish()
        if reply is None and self._is_stream:
            self.error = "The stream ended before the reply was complete."
        elif not (self._is_stream or self._whole):
            self.error = "The response holds no reply."
        return reply

    def _read_events(self, events: Iterable[tuple[str, str]]) -> None:
        for name, data in events:
            self._is_stream = True
            if name == "error":
                self.error = read_error(data).message
            elif data.strip() == "[DONE]":
                self._reader.ended = True
            elif not self.is_over:
                self._read(self._reader.read_event, data)

    def _read(self, read: Callable[[Any], None], text: str) -> None:
        try:
            if is_error(data := json.loads(text)):
                self.error = read_error(text).message
            else:
                read(data)
        except (msgspec.ValidationError, RecursionError):
            self._is_unreadable = True  # The SDK may know a shape that we do not.
        except ValueError:
            self.error = "The reply is not whole JSON."


# Writing replies. A writer gives the reply as one value, and as the events of a stream.


Writer = Callable[[Reply], tuple[Json, list[Json]]]

_ID = "written_by_eventgraph"


def written(write: Writer, reply: Reply, *, is_streamed: bool) -> tuple[str, str]:
    """The media type and the text of a response."""
    whole, events = write(reply)
    if not is_streamed:
        return "application/json", json.dumps(whole)
    names = (f"event: {event['type']}\n" if "type" in event else "" for event in events)
    lines = [f"{name}data: {json.dumps(e)}\n\n" for name, e in zip(names, events, strict=True)]
    return "text/event-stream", "".join(lines) + "data: [DONE]\n\n" * (write is write_chat)


def write_chat(reply: Reply) -> tuple[Json, list[Json]]:
    message: Json = {"role": "assistant", "content": reply.message.content}
    if calls := reply.message.tool_calls:
        message["tool_calls"] = [
            {"index": index, "id": call.id, "type": "function", "function": _function(call)}
            for index, call in enumerate(calls)
        ]
    cuts = {"length": "length", "refusal": "content_filter"}
    reason = cuts.get(reply.stop_reason, "tool_calls" if calls else "stop")
    read, wrote = _tokens(reply)
    usage = {"prompt_tokens": read, "completion_tokens": wrote, "total_tokens": read + wrote}
    head = {"id": _ID, "created": 0, "model": reply.model, "usage": usage}
    choice = {"index": 0, "finish_reason": reason}
    return (
        {**head, "object": "chat.completion", "choices": [{**choice, "message": message}]},
        [{**head, "object": "chat.completion.chunk", "choices": [{**choice, "delta": message}]}],
    )


def write_responses(reply: Reply) -> tuple[Json, list[Json]]:
    text, calls = reply.message.content, reply.message.tool_calls
    part = {"type": "output_text", "text": text, "annotations": []}
    items: list[Json] = [
        *[{"type": "message", "id": _ID, "role": "assistant", "content": [part]}] * bool(text),
        *({"type": "function_call", "id": c.id, "call_id": c.id, **_function(c)} for c in calls),
    ]
    read, wrote = _tokens(reply)
    usage = {
        "input_tokens": read,
        "output_tokens": wrote,
        "total_tokens": read + wrote,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    head = {"id": _ID, "object": "response", "created_at": 0, "model": reply.model, "tools": []}
    output = [{**item, "status": "completed"} for item in items]
    whole = {**head, "status": "completed", "output": output, "usage": usage}
    if cut := {"length": "max_output_tokens", "refusal": "content_filter"}.get(reply.stop_reason):
        whole |= {"status": "incomplete", "incomplete_details": {"reason": cut}}
    events: list[Json] = [{"type": "response.created", "response": {**head, "output": []}}]
    for index, item in enumerate(output):
        events += _item_events(item, {"output_index": index, "item_id": item["id"]})
    events.append({"type": f"response.{whole['status']}", "response": whole})
    return whole, [event | {"sequence_number": number} for number, event in enumerate(events)]


def _item_events(item: Json, place: Json) -> list[Json]:
    events: list[tuple[str, Json]]
    if item["type"] == "message":
        part = item["content"][0]
        events = [
            ("output_item.added", {"item": {**item, "content": []}}),
            ("content_part.added", {"content_index": 0, "part": {**part, "text": ""}}),
            ("output_text.delta", {"content_index": 0, "delta": part["text"], "logprobs": []}),
        ]
    else:
        events = [("output_item.added", {"item": item})]
    events.append(("output_item.done", {"item": item}))
    return [{"type": f"response.{name}", **place, **fields} for name, fields in events]


def write_messages(reply: Reply) -> tuple[Json, list[Json]]:
    text, calls = reply.message.content, reply.message.tool_calls
    blocks: list[Json] = [
        *[{"type": "text", "text": text}] * bool(text),
        *({"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments} for c in calls),
    ]
    cuts = {"length": "max_tokens", "refusal": "refusal"}
    reason = cuts.get(reply.stop_reason, "tool_use" if calls else "end_turn")
    usage = dict(zip(("input_tokens", "output_tokens"), _tokens(reply), strict=True))
    head = {"id": _ID, "type": "message", "role": "assistant", "model": reply.model, "usage": usage}
    events: list[Json] = [{"type": "message_start", "message": {**head, "content": []}}]
    for index, block in enumerate(blocks):
        events += _block_events(block, index)
    events.append({"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage})
    return {**head, "content": blocks, "stop_reason": reason}, [*events, {"type": "message_stop"}]


def _block_events(block: Json, index: int) -> list[Json]:
    if block["type"] == "text":
        start, delta = {**block, "text": ""}, {"type": "text_delta", "text": block["text"]}
    else:
        start = {**block, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
    return [
        {"type": "content_block_start", "index": index, "content_block": start},
        {"type": "content_block_delta", "index": index, "delta": delta},
        {"type": "content_block_stop", "index": index},
    ]


def _function(call: ToolCall) -> Json:
    return {"name": call.name, "arguments": json.dumps(call.arguments)}


def _tokens(reply: Reply) -> tuple[int, int]:
    return reply.usage.input_tokens or 0, reply.usage.output_tokens or 0
