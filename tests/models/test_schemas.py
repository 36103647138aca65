import json

import pytest

from eventgraph.models import Message, Request, ToolSpec
from eventgraph.models.schemas import closed_schema, reply_schema, tool_schema

TEXT = {"type": "string"}


def having(**properties):
    return {"type": "object", "properties": properties}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


TREE = {**ref("Node"), "$defs": {"Node": having(kids={"type": "array", "items": ref("Node")})}}


def test_every_api_is_sent_a_plain_object_without_refs(write):
    choice = [having(id=ref("Id")), having(id=TEXT, tags={"type": "array"})]
    schema = {"oneOf": choice, "$defs": {"Id": {"type": "integer"}}}
    (tool,) = write(Request([Message("user", "Hi")], [ToolSpec("f", "", schema)]))["tools"]
    sent = tool.get("input_schema") or tool.get("function", tool)["parameters"]
    assert "oneOf" in sent.pop("description")
    tags = {"type": "array", "items": {}}
    assert sent == having(id={"anyOf": [{"type": "integer"}, TEXT]}, tags=tags)


def test_data_and_names_are_not_taken_for_keywords():
    schema = having(**{"$ref": TEXT, "items": {"default": {"$ref": "x", "type": "array"}}})
    assert tool_schema(schema, "plain") == schema


def test_a_wrapped_ref_is_unwrapped():
    schema = {**having(a={"allOf": [ref("A")], "description": "An A."}), "$defs": {"A": TEXT}}
    assert tool_schema(schema, "plain") == having(a={**TEXT, "description": "An A."})


def test_recursion_is_cut_only_where_it_must_be():
    cut = {"type": "object", "description": "Another Node."}
    assert tool_schema(TREE, "plain") == having(kids={"type": "array", "items": cut})
    assert tool_schema(TREE, "full")["$defs"] == TREE["$defs"]
    assert reply_schema(TREE) == TREE


def test_a_schema_that_doubles_at_every_level_stays_small():
    levels = {str(n): having(a=ref(n + 1), b=ref(n + 1)) for n in range(100)}
    assert len(json.dumps(tool_schema({**ref(0), "$defs": levels}, "plain"))) < 200_000


def test_closing_keeps_in_words_what_it_cannot_enforce():
    schema = {**having(to=ref("A")), "$defs": {"A": having(n={"type": "integer", "minimum": 1})}}
    number = {"type": "integer", "description": 'Must also satisfy: {"minimum": 1}'}
    shut = {"additionalProperties": False}
    assert closed_schema(schema) == having(to=having(n=number) | shut) | shut


@pytest.mark.parametrize(
    "schema", [TREE, having(a={}), having(a={"type": "object", "additionalProperties": TEXT})]
)
def test_a_schema_is_not_closed_if_that_would_rule_out_answers(schema):
    assert closed_schema(schema) is None
