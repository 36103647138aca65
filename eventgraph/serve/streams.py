"""A run's events as server-sent events.

Each has an id of four numbers, which grow along the stream: the log's position, the count of
progress since, the rank of its kind, and its turn among those. A stream is always worded from its
run's start, and leaves out what precedes the client's `Last-Event-ID`. So the ids and the names of
messages are the same on every connection, to any server.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Literal, TypeAlias

import msgspec

from eventgraph.core import events as ev
from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import Wire
from eventgraph.core.fold import AppliedWrite
from eventgraph.core.state import Frame, Task, Thread
from eventgraph.core.status import Status
from eventgraph.engine.attaching import Place, tool_begun_by
from eventgraph.engine.jsondata import to_data
from eventgraph.log.reader import FoldedEvent
from eventgraph.serve.calls import Json, Refusal
from eventgraph.serve.values import (
    holds_messages,
    is_hosted,
    is_message,
    message_id,
    questions_of,
    shown_value,
    values_of,
)

Mode = Literal["values", "updates", "messages", "messages-tuple", "custom", "tools"]
EventId: TypeAlias = tuple[int, ...]
_Part: TypeAlias = tuple[str, Any]
"""An event's name and its data."""

LIMITS = Status.STEP_LIMIT, Status.BUDGET_EXHAUSTED
"""The pauses that clients know as errors."""

_RANKS = ("metadata", "messages-tuple", "messages", "custom", "tools", "updates", "values", "error")
_EVENT_ID = re.compile(r"[0-9]{1,18}(-[0-9]{1,18}){3}")


def parse_event_id(text: str) -> EventId:
    if text in ("", "-", "-1", "0"):  # As clients ask for all.
        return ()
    if not _EVENT_ID.fullmatch(text):
        raise Refusal(422, f"Last-Event-ID is the id of an event of this run, not {text!r:.80}.")
    return tuple(map(int, text.split("-")))


def shown_fault(fault: ev.Fault, user: str | None) -> ev.Fault:
    """A message may quote keys, paths or others' data, so only the log's own token gets it."""
    return fault if user is None else ev.Fault(fault.type, "The run has failed on the server.")


def error_of(end: ev.Released | None, user: str | None) -> Json | None:
    if end and end.error:
        return {"error": end.error.type, "message": to_data(shown_fault(end.error, user).message)}
    if end and end.status in LIMITS:
        message = f"The run has paused at its limit ({end.status}). A run with no input goes on."
        return {"error": "GraphRecursionError", "message": message}
    return None


def interrupts_of(thread: Thread) -> list[Json]:
    return [shown for _, shown in questions_of(thread)]


class ResultWording:
    """Says nothing until a run ends, and then its values, as one JSON object."""

    awaits_mail = True

    def __init__(self, user: str | None) -> None:
        self._user = user
        self._released: ev.Released | None = None

    def event(self, folded: FoldedEvent) -> Iterable[bytes]:
        if type(folded.event) is ev.Released:
            self._released = folded.event
        return ()

    def progress(self, thread: Thread, task: ev.Address, value: Wire, place: Place) -> bytes:
        return b""

    def end(self, thread: Thread, status: Status, place: Place) -> Iterator[bytes]:
        is_last = status is Status.ABANDONED or (self._released and self._released.status is status)
        if error := error_of(self._released if is_last else None, self._user):
            yield msgspec.json.encode({"__error__": error})
        else:
            asked = interrupts_of(thread) if status is Status.INTERRUPTED else []
            questions = {"__interrupt__": asked} if asked else {}
            yield msgspec.json.encode(values_of(thread.top) | questions)


class EventWording:
    """One client's stream of one run."""

    awaits_mail = True

    def __init__(
        self,
        about: Json,
        run: int,
        modes: Collection[str],
        after: EventId,
        user: str | None,
        *,
        subgraphs: bool,
    ) -> None:
        """`about` names the run and its thread."""
        self._about, self._run, self._after, self._subgraphs = about, run, after, subgraphs
        self._modes = {"metadata", "error", *modes}
        self._user, self._attempts = user, 1
        self._has_values = self._is_running = self._has_failed = False
        self._replies: dict[ev.Address, str] = {}
        """The id of the message that each task's model is writing."""
        self._texts: dict[str, str] = {}
        """The messages that have come in pieces, with their text so far if that is wanted."""

    def opening(self) -> bytes:
        return self._frames((self._run - 1, 0), "metadata", self._metadata)

    def end(self, thread: Thread, status: Status, place: Place) -> Iterator[bytes]:
        if not self._has_failed:
            yield b"event: end\ndata: null\n\n"

    def event(self, folded: FoldedEvent) -> Iterator[bytes]:
        event, self._has_failed = folded.event, self._has_failed and not folded.thread.owner
        if event.scope != ev.TOP and type(event) is not ev.EffectStarted and not self._subgraphs:
            return
        space = "".join(f"|{node}:{event.scope}" for node in _hosts(folded.thread, event.scope))
        for mode, parts in self._parts(folded):
            yield self._frames((folded.position, 0), mode, parts, space * self._subgraphs)

    def _parts(self, folded: FoldedEvent) -> Iterator[tuple[str, Callable[[], Iterable[_Part]]]]:
        """Each mode that the event concerns, by rank, with a way to word it if it is wanted."""
        thread, event = folded.thread, folded.event

        def values() -> Iterator[_Part]:
            yield "values", values_of(thread.frames[event.scope])

        match event:
            case ev.Claimed() | ev.TaskRetried():
                if self._is_running:  # Clients then drop the text of the attempt before.
                    self._attempts += 1
                    self._texts.clear()
                    yield "metadata", self._metadata
                if not self._has_values:
                    yield "values", values
                self._is_running = self._has_values = True
            case ev.TurnStarted():
                self._has_values, self._is_running = True, thread.owner is not None
                yield "values", values
            case ev.Updated() if thread.owner:
                yield "values", values
            case ev.EffectStarted(kind="model"):
                self._replies[event.address] = self._reply_id(thread, event.address)
            case ev.EffectStarted(kind="tool"):
                yield "tools", lambda: _tool_start(thread, event)
            case ev.StepCommitted():
                yield from self._step(folded, event)
                if folded.writes:
                    yield "values", values
            case ev.Released(status=Status.INTERRUPTED):
                self._is_running = False
                yield "updates", lambda: [("updates", {"__interrupt__": interrupts_of(thread)})]
                yield (
                    "values",
                    lambda: [
                        ("values", values_of(thread.top) | {"__interrupt__": interrupts_of(thread)})
                    ],
                )
            case ev.Released():
                self._is_running = False
                if error := error_of(event, self._user):
                    self._has_failed = self._after < (folded.position, 0, _RANKS.index("error"), 0)
                    yield "error", lambda: [("error", error)]

    def _step(
        self, folded: FoldedEvent, event: ev.StepCommitted
    ) -> Iterator[tuple[str, Callable[[], Iterable[_Part]]]]:
        frame = folded.thread.frames[event.scope]
        wants_messages = self._modes & {"messages", "messages-tuple", "tools"}
        said = list(_new_messages(frame, folded.writes)) if wants_messages else []
        about = [(m, self._source(node, event.step)) for node, m in said]
        whole = [[m, source] for m, source in about if m["id"] not in self._texts or _calls(m)]
        for pair in whole:
            if pair[0]["id"] in self._texts:
                pair[0] = _chunk(pair[0]["id"], tool_call_chunks=_call_chunks(pair[0]))
        if is_hosted(frame.topology):  # Its own pieces have had the calls.
            whole = [pair for pair in whole if pair[0]["id"] not in self._texts]
        yield "messages-tuple", lambda: [("messages", pair) for pair in whole]
        yield "messages", lambda: [("messages/complete", [m]) for _, m in said]
        yield "tools", lambda: [_tool_end(m) for _, m in said if m["type"] == "tool"]
        yield "updates", lambda: _updates(frame, event, folded.writes)
        if event.scope == ev.TOP:
            self._replies.clear()

    def progress(self, thread: Thread, task: ev.Address, value: Wire, place: Place) -> bytes:
        (node, send, scope), data = task, to_data(plain(value))
        frame, chunk = thread.frames[scope], None
        if is_hosted(frame.topology):
            if not (isinstance(data, dict) and data.keys() & {"chunk", "custom"}):
                return b""  # A recorded HTTP client tells the same tokens again.
            if "chunk" in data:
                chunk, node = _chunk("") | data["chunk"], data["node"]
            data = data.get("custom")
        elif task in self._replies and _is_calling_model(frame.task(node, send)):
            match data:
                case str():
                    chunk = _chunk(self._replies[task], content=data)
                case {"reasoning": str(text)}:
                    chunk = _chunk(
                        self._replies[task], additional_kwargs={"reasoning_content": text}
                    )
        space = "".join(f"|{host}:{scope}" for host in frame.origin.path) * self._subgraphs
        if chunk is None:
            return self._frames(place, "custom", lambda: [("custom", data)], space)
        return self._piece(place, chunk, self._source(node, frame.step + 1), space)

    def _piece(self, place: Place, chunk: Json, source: Json, space: str) -> bytes:
        id, is_first = chunk["id"], chunk["id"] not in self._texts
        self._texts.setdefault(id, "")
        told = self._frames(place, "messages-tuple", lambda: [("messages", [chunk, source])], space)
        if "messages" not in self._modes:
            return told
        self._texts[id] += chunk["content"] if isinstance(chunk["content"], str) else ""
        parts: list[_Part] = [("messages/metadata", {id: {"metadata": source}})] * is_first
        parts.append(("messages/partial", [_chunk(id, type="ai", content=self._texts[id])]))
        return told + self._frames(place, "messages", lambda: parts, space)

    def _reply_id(self, thread: Thread, task: ev.Address) -> str:
        """The id that the reply will have if it is appended next, unless another has taken that."""
        frame = thread.frames[task[2]]
        chats = [name for name, spec in frame.topology.channels.items() if holds_messages(spec)]
        if chats:
            name = "messages" if "messages" in chats else chats[0]
            id = message_id(len(frame.channels.cells[name].value or ()))
            others = (reply for other, reply in self._replies.items() if other != task)
            if id not in self._texts and id not in others:
                return id
        return f"{self._about['run_id']}-{thread.position}"

    def _source(self, node: str, step: int) -> Json:
        return {**self._about, "langgraph_node": node, "langgraph_step": step, "tags": []}

    def _metadata(self) -> Iterator[_Part]:
        yield "metadata", {**self._about, "attempt": self._attempts}

    def _frames(
        self, place: Place, mode: str, parts: Callable[[], Iterable[_Part]], space: str = ""
    ) -> bytes:
        if mode not in self._modes or place < self._after[:2]:
            return b""
        rank, told = _RANKS.index(mode), b""
        for turn, (name, data) in enumerate(parts()):
            if (id := (*place, rank, turn)) > self._after:
                name += " ".join(space.splitlines()) if mode != "metadata" else ""
                fields = name.encode(), msgspec.json.encode(data), *id
                told += b"event: %s\ndata: %s\nid: %d-%d-%d-%d\n\n" % fields
        return told


def _hosts(thread: Thread, scope: int) -> list[str]:
    return thread.frames[scope].origin.path if scope in thread.frames else []


def _is_calling_model(task: Task | None) -> bool:
    effects = reversed(task.effects.values()) if task else ()
    return any(each.kind == "model" and each.in_flight for each in effects)


def _chunk(id: str, **fields: Any) -> Json:
    return {"type": "AIMessageChunk", "id": id, "content": "", **fields}


def _calls(message: Json) -> list[Json]:
    return list(message.get("tool_calls", ()))


def _call_chunks(message: Json) -> list[Json]:
    return [
        {
            "name": c["name"],
            "args": msgspec.json.encode(c["args"]).decode(),
            "id": c["id"],
            "index": n,
        }
        for n, c in enumerate(_calls(message))
    ]


def _added(write: AppliedWrite) -> tuple[Wire, int]:
    """What a write has added to its list, and at which index. Or else all of the new value."""
    old, new = write.old.value, write.new.value
    if type(old) is type(new) is list and new[: len(old)] == old:
        return new[len(old) :], len(old)
    return new, 0


def _new_messages(frame: Frame, writes: list[AppliedWrite]) -> Iterator[tuple[str, Json]]:
    is_app = is_hosted(frame.topology)
    for each in writes:
        spec = frame.topology.channels[each.write.channel]
        if each.task and (is_app or holds_messages(spec)):
            added, first = _added(each)
            known = [] if first else each.old.value
            for index, item in enumerate(added if type(added) is list else (), first):
                if is_message(spec, item) and not (type(known) is list and item in known):
                    yield each.task[0], shown_value(spec, [item], index)[0]


def _updates(frame: Frame, event: ev.StepCommitted, writes: list[AppliedWrite]) -> Iterator[_Part]:
    by_task: dict[ev.TaskKey, Json] = {}
    is_app = is_hosted(frame.topology)
    for each in writes:
        name, spec = each.write.channel, frame.topology.channels[each.write.channel]
        if each.task:
            stored, first = (
                _added(each) if is_app or holds_messages(spec) else (each.write.value, 0)
            )
            update, value = by_task.setdefault(each.task, {}), shown_value(spec, stored, first)
            update[name] = update[name] + value if first and name in update else value
    sends = 0
    for entry in event.trace:
        node = entry.removesuffix("[send]")
        task, sends = ((node, None), sends) if node == entry else ((node, sends), sends + 1)
        if task in by_task or not is_app:
            yield "updates", {node: by_task.get(task)}


def _tool_start(thread: Thread, event: ev.EffectStarted) -> Iterator[_Part]:
    if call := tool_begun_by(thread, event):
        about = {"toolCallId": call.id, "name": call.name, "input": call.arguments}
        yield "tools", {"event": "on_tool_start", **to_data(about)}


def _tool_end(message: Json) -> _Part:
    about = {"toolCallId": message["tool_call_id"], "name": message["name"]}
    if message["status"] == "error":
        return "tools", {"event": "on_tool_error", **about, "error": message["content"]}
    return "tools", {"event": "on_tool_end", **about, "output": message}
