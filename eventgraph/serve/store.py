"""The routes of the store, which is the log's memory: for a user, the part that is theirs."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from eventgraph.engine.jsondata import to_data
from eventgraph.log.memory.calls import MemoryItem
from eventgraph.log.metadata import memory_root
from eventgraph.log.views import LATEST
from eventgraph.serve.calls import ApiCall, Json, Limit, Offset, Refusal


def _rooted(call: ApiCall, namespace: list[str]) -> list[str]:
    return [*memory_root(call.user), *namespace]


def _shown_item(call: ApiCall, item: MemoryItem) -> Json:
    return {
        "namespace": item.namespace[len(memory_root(call.user)) :],
        "key": item.key,
        "value": to_data(item.value),
        "created_at": item.created.isoformat(),
        "updated_at": item.updated.isoformat(),
    }


class ItemName(Struct):
    namespace: list[str]
    key: str


class NewItem(ItemName):
    value: Any


def put(call: ApiCall, given: NewItem) -> None:
    if any("." in label for label in given.namespace):
        raise Refusal(422, "A label of a `namespace` cannot have a '.', which parts them in a URL.")
    call.log.memory.put(_rooted(call, given.namespace), given.key, given.value)


def delete(call: ApiCall, given: ItemName) -> None:
    call.log.memory.delete(_rooted(call, given.namespace), given.key)


class ItemQuery(Struct):
    key: str
    namespace: str = ""
    refresh_ttl: bool = False
    """Nothing expires, so either holds."""


def get(call: ApiCall, given: ItemQuery) -> Json | bytes:
    labels = given.namespace.split(".") if given.namespace else []
    item = call.log.memory.item(_rooted(call, labels), given.key)
    return _shown_item(call, item) if item else b"null"


class ItemSearch(Struct):
    namespace_prefix: list[str] = []
    query: str | None = None
    filter: Json = {}
    limit: Limit = 10
    offset: Offset = 0
    refresh_ttl: bool = False


def search(call: ApiCall, given: ItemSearch) -> Json:
    namespace = _rooted(call, given.namespace_prefix)
    found = call.log.memory.search(
        namespace, given.query, filter=given.filter, limit=given.limit, offset=given.offset
    )
    return {"items": [_shown_item(call, item) | {"score": item.score} for item in found]}


class NamespaceQuery(Struct):
    prefix: list[str] = []
    suffix: list[str] = []
    max_depth: Annotated[int, Meta(ge=1, le=100)] | None = None
    limit: Limit = 100
    offset: Offset = 0


def namespaces(call: ApiCall, given: NamespaceQuery) -> Json:
    """A "*" in the prefix or the suffix stands for any label."""
    fixed = given.prefix[: [*given.prefix, "*"].index("*")]
    stored = call.log.memory.namespaces(_rooted(call, fixed), limit=LATEST)
    own = (each[len(memory_root(call.user)) :] for each in stored)
    found = (n for n in own if _begins(n, given.prefix) and _begins(n[::-1], given.suffix[::-1]))
    cut = list(dict.fromkeys(each[: given.max_depth] for each in found))
    return {"namespaces": cut[given.offset :][: given.limit]}


def _begins(labels: tuple[str, ...], pattern: list[str]) -> bool:
    pairs = zip(labels, pattern, strict=False)
    return len(labels) >= len(pattern) and all(wanted in ("*", label) for label, wanted in pairs)
