"""A thread's values and questions in the shapes that clients know, and theirs in ours.

All is made from stored data, so showing a thread needs neither its graph nor LangChain.

A message keeps the id that its client gave it. Any other is named by its index in its channel,
which is known while a model still streams it.

The tool calls that wait for approval are shown as one question, as approval UIs expect:

    {"action_requests": [{"name", "args"}, ...], "review_configs": [...]}
    answered by {"decisions": [{"type": "approve" | "edit" | "reject"}, ...]}
"""

import re
from base64 import b64encode
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import Wire
from eventgraph.core.state import Frame, Thread, Waiting
from eventgraph.core.topology import CUSTOM, ChannelSpec, Topology
from eventgraph.engine.jsondata import to_data
from eventgraph.graph.builder import Replace
from eventgraph.models.messages import Message, as_message
from eventgraph.serve.calls import Json, Refusal, unsupported

_BY_INDEX = "eg-message-"
_HOSTED = f"{CUSTOM}langgraph_reducer"
_REMOVE_ALL = "__remove_all__"
_TYPES = {"user": "human", "assistant": "ai"}
_QUESTION_ID = re.compile(r"q[0-9]+")
_DECISIONS = ["approve", "edit", "reject"]


def holds_messages(spec: ChannelSpec) -> bool:
    match spec.layout:
        case ["list", ["fields", "Message", {"tool_call_id": _, "thoughts": _}, *_]]:
            return True
    return False


def is_hosted(topology: Topology) -> bool:
    """Whether it is a LangGraph app under `host`."""
    return any(spec.reducer == _HOSTED for spec in topology.channels.values())


def message_id(index: int) -> str:
    return f"{_BY_INDEX}{index}"


def values_of(frame: Frame) -> Json:
    cells, is_app = frame.as_shown(frame.channels).cells, is_hosted(frame.topology)
    return {
        name: shown_value(frame.topology.channels[name], cell.value)
        for name, cell in cells.items()
        if cell.version or not is_app
    }


def shown_value(spec: ChannelSpec, stored: Wire, first: int = 0) -> Any:
    """A channel's value, or the part of its list that begins at the index `first`."""
    value = plain(stored)
    if not isinstance(value, list):
        return to_data(value)
    return [
        to_data(_as_langchain(item, index) if is_message(spec, item) else item)
        for index, item in enumerate(value, first)
    ]


def is_message(spec: ChannelSpec, item: Any) -> bool:
    """Whether it is one of ours or of a hosted app's. A user's own dicts are shown as they are."""
    if not (isinstance(item, dict) and "role" in item):
        return False
    return "lc" in item if spec.reducer == _HOSTED else holds_messages(spec)


def _as_langchain(stored: Json, index: int) -> Json:
    fields = dict(stored)
    role, is_error = fields.pop("role"), fields.pop("is_error", False)
    shown = {
        "type": fields.pop("lc", _TYPES.get(role, role)),
        "id": fields.pop("id", None) or message_id(index),
        "content": fields.pop("content", ""),
        "additional_kwargs": {},
        "response_metadata": {"partial": True} if fields.pop("partial", False) else {},
        "name": None,
    }
    if media := fields.pop("media", ()):
        text = [{"type": "text", "text": shown["content"]}] if shown["content"] else []
        shown["content"] = [*text, *map(_media_block, media)]
    shown["content"] = fields.pop("blocks", shown["content"])
    if reasoning := "".join(each.get("text", "") for each in fields.pop("thoughts", ())):
        shown["additional_kwargs"] = {"reasoning_content": reasoning}
    if role == "assistant":
        shown["invalid_tool_calls"] = []
        shown["tool_calls"] = [
            {
                "name": c["name"],
                "args": c.get("arguments", {}),
                "id": c.get("id"),
                "type": "tool_call",
            }
            for c in fields.pop("tool_calls", ())
        ]
    if role == "tool":
        shown["status"] = "error" if is_error else "success"
    return shown | fields


def _media_block(media: Json) -> Json:
    block = {"type": "image" if media["type"].startswith("image/") else "file"}
    if name := media.get("name"):
        block["filename"] = name
    if url := media.get("url"):
        return block | {"url": url}
    return block | {"mime_type": media["type"], "base64": b64encode(media["data"]).decode()}


# What clients send.


def writes_of(given: Json, topology: Topology, frame: Frame | None) -> Json:
    """An input or an update for a graph, whose thread stands at `frame`."""
    writes = dict(given)
    for name in given.keys() & topology.channels.keys():
        if holds_messages(spec := topology.channels[name]):
            cell = frame.channels.cells.get(name) if frame else None
            writes[name] = _merged(spec, cell.value if cell else [], given[name])
    return writes


def _merged(spec: ChannelSpec, stored: Wire, given: Any) -> list[Message] | Replace:
    """As in LangGraph, a message with a known id replaces that one, and "remove" removes it."""
    shown = shown_value(spec, stored or [])
    known = {each.get("id"): index for index, each in enumerate(shown)}
    changed: dict[int, Message | None] = {}
    added: dict[object, Message] = {}
    for number, item in enumerate(given if isinstance(given, list) else [given]):
        id = item.get("id") if isinstance(item, dict) else None
        if not isinstance(id, str | None):
            raise Refusal(422, f"A message's `id` is text, not {id!r:.80}.")
        if id and item.get("type") == "remove":
            if id not in known and id != _REMOVE_ALL:
                raise Refusal(422, f"There is no message {id!r:.100} to remove.")
            changed |= dict.fromkeys(known.values() if id == _REMOVE_ALL else [known[id]])
            known = {} if id == _REMOVE_ALL else known
        elif not id or id not in known:
            added[id or number] = _message(item)
        elif (new := _message(item)) != _message(shown[known[id]]):
            changed[known[id]] = new
    if not changed:
        return list(added.values())
    kept = (changed.get(index, each) for index, each in enumerate(plain(stored)))
    return Replace([*(as_message(each) for each in kept if each), *added.values()])


def _message(item: Any) -> Message:
    if not isinstance(item, dict):
        return as_message(tuple(item) if isinstance(item, list) else item)
    fields = dict(item)
    id = fields.pop("id", None)
    if isinstance(blocks := fields.get("content"), list):
        fields["content"] = [_with_python_names(block) for block in blocks]
    return replace(as_message(fields), id=None if not id or id.startswith(_BY_INDEX) else id)


def _with_python_names(block: Any) -> Any:
    if isinstance(block, dict) and "mimeType" in block:
        return block | {"mime_type": block["mimeType"]}
    return block


# Questions and answers.


def questions_of(thread: Thread) -> list[tuple[Waiting, Json]]:
    """The open questions as they are shown, each beside the first of ours that it stands for."""
    approvals, shown = _approvals(thread), []
    for waiting in thread.waiting():
        if approvals and waiting.id == approvals[0][0].id:
            shown.append((waiting, {"id": waiting.id, "value": _review([c for _, c in approvals])}))
        elif waiting.question and not _tool_call(waiting):
            value = to_data(plain(waiting.question.value))
            shown.append((waiting, {"id": waiting.id, "value": value}))
    return shown


def _tool_call(waiting: Waiting) -> Json | None:
    """The call, if this is an agent's question whether a tool may run."""
    if waiting.question and "Rejection" in str(waiting.question.expects):
        match asked := plain(waiting.question.value):
            case {"tool": str(), "arguments": dict(), "call_id": str()}:
                return dict(asked)
    return None


def _approvals(thread: Thread) -> list[tuple[Waiting, Json]]:
    return [(waiting, call) for waiting in thread.waiting() if (call := _tool_call(waiting))]


def _review(calls: list[Json]) -> Json:
    requests = [
        {
            "name": call["tool"],
            "args": to_data(call["arguments"]),
            "description": call.get("reason") or f"May {call['tool']} run?",
        }
        for call in calls
    ]
    configs = [{"action_name": call["tool"], "allowed_decisions": _DECISIONS} for call in calls]
    return {"action_requests": requests, "review_configs": configs}


def answers_of(resume: Any, thread: Thread) -> Json:
    """`{question id: answer}` for a `resume`, which was sent by someone who saw `thread`."""
    is_map = isinstance(resume, dict) and resume and all(map(_QUESTION_ID.fullmatch, resume))
    questions = [each.id for each in thread.waiting() if each.question]
    if not (is_map or questions):
        raise Refusal(409, "The thread has no open question to resume. Nothing was stored.")
    approvals, answers = _approvals(thread), Json()
    for id, answer in (resume if is_map else {questions[0]: resume}).items():
        is_review = approvals and id == approvals[0][0].id and isinstance(answer, Mapping)
        if is_review and "decisions" in answer:
            answers |= dict(_decided(approvals, answer["decisions"]))
        else:
            answers[id] = answer
    return answers


def _decided(approvals: list[tuple[Waiting, Json]], decisions: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(decisions, list) or len(decisions) != len(approvals):
        raise Refusal(422, f"`decisions` needs one entry for each of {len(approvals)} actions.")
    for (waiting, call), decision in zip(approvals, decisions, strict=True):
        match decision:
            case {"type": "approve"}:
                yield waiting.id, True
            case {"type": "reject"}:
                yield waiting.id, {"reject": decision.get("message") or ""}
            case {"type": "edit", "edited_action": {"args": dict(arguments)} as action}:
                if action.get("name", call["tool"]) != call["tool"]:
                    raise unsupported("An `edited_action` with another `name`", "Reject the call.")
                yield waiting.id, {"arguments": arguments}
            case _:
                raise unsupported(f"The decision {decision!r:.100}", f"Use one of {_DECISIONS}.")
