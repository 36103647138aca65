"""Index a folder: ask a model for each document's keywords, in parallel and with retries.

The input is `{"folder": PATH}`, and the channel `index` then lists each keyword's documents.
`graph` counts words in place of a model. For a real one, call `build("openai:NAME")`.
"""

import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Annotated, Any, TypedDict
from unicodedata import normalize

import msgspec

from eventgraph import END, START, Command, Context, Graph, Replace, Retry, Send, append
from eventgraph.core.charsets import decode_text
from eventgraph.debug.caseless import fold
from eventgraph.models import (
    ConnectionFailed,
    Message,
    ModelError,
    Provider,
    Reply,
    Request,
    call_model,
)

INSTRUCTIONS = "Reply with a JSON array of this document's three keywords, and nothing else."
SUFFIXES = (".md", ".rst", ".txt")
OPENING_CHARS = 4000
OPENING_BYTES = 2**16


@dataclass(frozen=True)
class Document:
    name: str
    keywords: tuple[str, ...]


class Library(TypedDict):
    folder: str
    name: str
    """The document of one Send."""
    documents: Annotated[list[Document], append]
    index: dict[str, list[str]]


def find(state: Library, ctx: Context) -> Command:
    if not state["folder"]:
        raise ValueError('The pipeline needs the input {"folder": PATH}.')
    # The disk is read only in effects, so a run can be replayed where the folder is gone.
    folder = ctx.effect("locate", _locate, state["folder"], repeatable=True)
    names = ctx.effect("list", _list_documents, folder, repeatable=True)
    return Command(
        update={"folder": folder, "documents": Replace([])},  # A further turn starts afresh.
        sends=[Send("describe", {"name": name}) for name in names],
    )


def collate(state: Library) -> dict[str, Any]:
    index = defaultdict[str, list[str]](list)
    spellings: dict[str, str] = {}  # A word in any case or form is listed as it was first met.
    for document in state["documents"]:
        for keyword in {spellings.setdefault(fold(w), w.lower()) for w in document.keywords}:
            index[keyword].append(document.name)
    return {"index": dict(sorted(index.items()))}


def build(provider: Provider | str) -> Graph:
    def describe(state: Library, ctx: Context) -> dict[str, Any]:
        text = ctx.effect("read", _read_opening, state["folder"], state["name"], repeatable=True)
        if text is None:
            return {}
        reply = call_model(ctx, provider, [("system", INSTRUCTIONS), ("user", text)])
        keywords = msgspec.json.decode(reply.message.content, type=tuple[str, ...])
        return {"documents": Document(state["name"], keywords)}

    # Without `fresh`, each retry would be given the logged reply that it could not read.
    retry = Retry(tries=4, pause=0.2, when=(ModelError, msgspec.DecodeError), fresh=["model"])
    graph = Graph(Library, name="documents")
    graph.add_node("find", find)
    graph.add_node("describe", describe, retry=retry, timeout=120)
    graph.add_node("collate", collate)
    graph.add_edge(START, "find")
    graph.add_edge("find", "collate")  # Its Sends end within its step, and there may be none.
    graph.add_edge("collate", END)
    return graph


def _locate(folder: str) -> str:
    """An absolute path, since the thread may be continued from another working folder."""
    return str(Path(folder).expanduser().absolute())


def _list_documents(folder: str) -> list[str]:
    paths = Path(folder).iterdir()
    return sorted(path.name for path in paths if path.suffix.lower() in SUFFIXES and path.is_file())


def _read_opening(folder: str, name: str) -> str | None:
    """None if the file is not text."""
    with Path(folder, name).open("rb") as file:
        text = decode_text(file.read(OPENING_BYTES), is_whole=not file.read(1))
    return text and StringIO(normalize("NFC", text), newline=None).read(OPENING_CHARS)


class WordCounter(Provider):
    """Stands in for a model on a poor connection: its first request for each text fails."""

    model = "word-counter"

    def __init__(self) -> None:
        self._seen: set[int] = set()

    def complete(self, request: Request, on_delta: object = None) -> Reply:
        text = request.messages[-1].content
        if hash(text) not in self._seen:
            self._seen.add(hash(text))
            raise ConnectionFailed("The connection was dropped on purpose, to show a retry.")
        words = Counter(re.findall(r"\w{6,}", text.lower()))
        return Reply(Message("assistant", json.dumps([word for word, _ in words.most_common(3)])))


graph = build(WordCounter())
