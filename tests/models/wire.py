"""Replies as the vendors write them, for test servers to send."""

import json
import re


def sse(event):
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event, ensure_ascii=False)}\n\n".encode()


def chunk(finish_reason=None, **delta):
    """One event of an OpenAI stream."""
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return {"model": "served", "choices": [choice]}


def openai_reply(text, calls, tokens):
    message = {"role": "assistant", "content": text, "tool_calls": [*map(_function_call, calls)]}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
    return {"model": "served", "choices": [choice], "usage": _openai_usage(tokens)}


def openai_events(text, calls, tokens):
    return [
        *(chunk(content=word) for word in _words(text)),
        *(chunk(tool_calls=[{"index": n, **_function_call(c)}]) for n, c in enumerate(calls)),
        chunk("tool_calls" if calls else "stop"),
        {"choices": [], "usage": _openai_usage(tokens)},
        "[DONE]",
    ]


def anthropic_reply(text, calls, tokens):
    uses = [{"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments} for c in calls]
    return {
        "type": "message",
        "model": "served",
        "content": [{"type": "text", "text": text}, *uses] if text else uses,
        "stop_reason": "tool_use" if calls else "end_turn",
        "usage": {"input_tokens": tokens[0], "output_tokens": tokens[1]},
    }


def anthropic_events(text, calls, tokens):
    deltas = [{"type": "text_delta", "text": word} for word in _words(text)]
    blocks = [({"type": "text", "text": ""}, *deltas)] if text else []
    for call in calls:
        start = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(call.arguments)}
        blocks.append((start, delta))
    return block_events(blocks, "tool_use" if calls else "end_turn", tokens)


def block_events(blocks, stop_reason="end_turn", tokens=(10, 5)):
    """An Anthropic stream of `blocks`, each its start followed by its deltas."""
    usage = {"input_tokens": tokens[0], "output_tokens": 1}
    message = {"model": "served", "content": [], "stop_reason": None, "usage": usage}
    events = [{"type": "message_start", "message": message}, {"type": "ping"}]
    for index, (start, *deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events.append({"type": "content_block_stop", "index": index})
    end = {"delta": {"stop_reason": stop_reason}, "usage": {"output_tokens": tokens[1]}}
    return [*events, {"type": "message_delta", **end}, {"type": "message_stop"}]


def _function_call(call):
    function = {"name": call.name, "arguments": json.dumps(call.arguments)}
    return {"id": call.id, "type": "function", "function": function}


def _openai_usage(tokens):
    return {"prompt_tokens": tokens[0], "completion_tokens": tokens[1]}


def _words(text):
    return re.findall(r"\s*\S+|\s+", text)
