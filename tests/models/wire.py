"""Replies as the vendors write them, for test servers to send."""

import json
import re

_CHUNK = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "served"}
_MESSAGE = {"id": "m", "type": "message", "role": "assistant", "model": "served"}


def sse(event):
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event, ensure_ascii=False)}\n\n".encode()


def chunk(finish_reason=None, **delta):
    """One event of an OpenAI stream."""
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return {**_CHUNK, "choices": [choice]}


def openai_reply(text, calls, tokens):
    message = {"role": "assistant", "content": text, "tool_calls": [*map(_function_call, calls)]}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
    return {
        **_CHUNK,
        "object": "chat.completion",
        "choices": [choice],
        "usage": _openai_usage(tokens),
    }


def openai_events(text, calls, tokens):
    return [
        chunk(role="assistant"),
        *(chunk(content=word) for word in _words(text)),
        *(chunk(tool_calls=[{"index": n, **_function_call(c)}]) for n, c in enumerate(calls)),
        chunk("tool_calls" if calls else "stop"),
        {**_CHUNK, "choices": [], "usage": _openai_usage(tokens)},
        "[DONE]",
    ]


def anthropic_reply(text, calls, tokens):
    uses = [{"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments} for c in calls]
    return {
        **_MESSAGE,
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
    message = {**_MESSAGE, "content": [], "stop_reason": None, "usage": usage}
    events = [{"type": "message_start", "message": message}, {"type": "ping"}]
    for index, (start, *deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events.append({"type": "content_block_stop", "index": index})
    end = {"delta": {"stop_reason": stop_reason}, "usage": {"output_tokens": tokens[1]}}
    return [*events, {"type": "message_delta", **end}, {"type": "message_stop"}]


def responses_reply(text, calls, tokens):
    return response(_output(text, calls), tokens)


def responses_events(text, calls, tokens):
    return item_events(_output(text, calls), tokens)


def said(text, **fields):
    """A message among the items of a response."""
    content = [{"type": "output_text", "text": text, "annotations": []}]
    message = {"id": "msg", "type": "message", "role": "assistant", "status": "completed"}
    return {**message, "content": content, **fields}


def called(call):
    """A call among the items of a response."""
    function = _function_call(call)["function"]
    return {"id": f"fc_{call.id}", "type": "function_call", "call_id": call.id, **function}


def response(output, tokens=(10, 5), **fields):
    usage = {"input_tokens": tokens[0], "output_tokens": tokens[1], "total_tokens": sum(tokens)}
    usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": 0}
    head = {"id": "r", "object": "response", "created_at": 1, "model": "served", "error": None}
    echo = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    return {**head, **echo, "status": "completed", "output": output, "usage": usage, **fields}


def item_events(output, tokens=(10, 5), **fields):
    """A stream of the Responses API, of the items `output`."""
    events = [("created", {"response": response([], status="in_progress", usage=None)})]
    for index, item in enumerate(output):
        events += [(name, {"output_index": index, **data}) for name, data in _item_events(item)]
    last = response(output, tokens, **fields)
    events.append((last["status"], {"response": last}))
    return [
        {"type": f"response.{name}", "sequence_number": number, **data}
        for number, (name, data) in enumerate(events)
    ]


def _item_events(item):
    blank = {"content": [], "summary": [], "arguments": "", "encrypted_content": None}
    yield "output_item.added", {"item": {key: blank.get(key, item[key]) for key in item}}
    of_item = {"item_id": item["id"]}
    if item["type"] == "message":
        (part,) = item["content"]
        of_part = {**of_item, "content_index": 0}
        yield "content_part.added", {**of_part, "part": {**part, "text": ""}}
        for word in _words(part["text"]):
            yield "output_text.delta", {**of_part, "delta": word, "logprobs": []}
    elif item["type"] == "function_call":
        yield "function_call_arguments.delta", {**of_item, "delta": item["arguments"]}
    for index, part in enumerate(item.get("summary", ())):
        of_part = {**of_item, "summary_index": index}
        yield "reasoning_summary_part.added", {**of_part, "part": {**part, "text": ""}}
        yield "reasoning_summary_text.delta", {**of_part, "delta": part["text"]}
    yield "output_item.done", {"item": item}


def _output(text, calls):
    return [*([said(text)] if text else []), *map(called, calls)]


def _function_call(call):
    function = {"name": call.name, "arguments": json.dumps(call.arguments)}
    return {"id": call.id, "type": "function", "function": function}


def _openai_usage(tokens):
    return {"prompt_tokens": tokens[0], "completion_tokens": tokens[1], "total_tokens": sum(tokens)}


def _words(text):
    return re.findall(r"\s*\S+|\s+", text)
