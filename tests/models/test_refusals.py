"""What a vendor would refuse, and with it every later turn, is not sent."""

import json
import re

from eventgraph.models import (
    AnthropicProvider,
    Message,
    OpenAIProvider,
    Request,
    ToolCall,
    ToolSpec,
)
from eventgraph.models.http.provider import build_call

CALLS = [ToolCall("tools.search", {}, "x" * 50 + "a"), ToolCall("", {}, "x" * 50 + "b")]
HISTORY = [
    Message("system", " \n"),
    Message("user", "Hi", name="Ada L"),
    Message("assistant", "", CALLS),
    *(Message("tool", "Unknown tool.", tool_call_id=call.id) for call in CALLS),
    Message("assistant", "Well, \n"),
]
REQUEST = Request(HISTORY, [ToolSpec("f", "", {})])


def body_for(provider):
    """What it would send. Nothing is sent."""
    return json.loads(build_call(provider, REQUEST).body)


def test_openai():
    body = body_for(OpenAIProvider(model="m", api_key="k"))
    user, calling, *results, _ = body["messages"]
    ids = [call["id"] for call in calling["tool_calls"]]
    assert [result["tool_call_id"] for result in results] == ids
    assert len(set(ids)) == 2
    assert all(re.fullmatch(r"\w{40}", id) for id in ids)
    assert [call["function"]["name"] for call in calling["tool_calls"]] == ["tools_search", "_"]
    assert user["name"] == "Ada_L"
    assert body["tools"][0]["function"]["parameters"] == {"type": "object", "properties": {}}


def test_another_server_gets_its_own_ids_back(server):
    body = body_for(OpenAIProvider(model="m", base_url=server.url))
    assert body["messages"][2]["tool_call_id"] == CALLS[0].id


def test_anthropic():
    body = body_for(AnthropicProvider(model="m", api_key="k"))
    _, calling, _, last = body["messages"]
    assert [block["name"] for block in calling["content"]] == ["tools_search", "_"]
    assert last["content"] == [{"type": "text", "text": "Well,"}]
    assert "system" not in body
    assert body["tools"][0]["input_schema"] == {"type": "object"}
