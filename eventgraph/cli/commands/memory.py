"""`eventgraph memory`: looking into what threads remember, and changing it."""

from typing import Any

import click

from eventgraph.cli import output, params
from eventgraph.cli.opening import check_is_shared, open_to_read, open_to_write
from eventgraph.core.errors import InvalidArgument
from eventgraph.debug.text import ago, counted, preview, value_data
from eventgraph.log.log import Log
from eventgraph.log.memory.calls import MemoryItem


def _parse_namespace(text: str) -> tuple[str, ...]:
    is_list = text.startswith("[")
    labels = params.read_json(text, "NAMESPACE") if is_list else filter(None, text.split("/"))
    return tuple(labels)


_namespace = click.argument("namespace", type=_parse_namespace)
_prefix = click.argument("namespace", type=_parse_namespace, default="/")


@click.group("memory")
def memory_command() -> None:
    """Search and change what threads remember.

    NAMESPACE is users/ada, or a JSON list of labels. / stands for all.
    """


@memory_command.command("search")
@_prefix
@click.argument("text", required=False)
@click.option("--filter", metavar=params.JSON, help="The values that fields must have.")
@params.limit
@params.db
@params.as_json
def _search(
    namespace: tuple[str, ...],
    text: str | None,
    filter: str | None,
    limit: int | None,
    db: str,
    as_json: bool,
) -> None:
    """List the 20 items that match TEXT best, or else the newest."""
    wanted = None if filter is None else params.read_json(filter, "--filter")
    with open_to_read(db) as log:
        hits = log.memory.search(namespace, text, filter=wanted, limit=limit or 20)
    if as_json:
        output.json_lines(map(_item_data, hits))
    elif not hits:
        output.remark("No item was found.")
    else:
        rows = (
            [
                "/".join(hit.namespace),
                hit.key,
                hit.thread or "",
                ago(hit.updated),
                preview(hit.value),
            ]
            for hit in hits
        )
        output.table(rows, header=["namespace", "key", "thread", "updated", "value"])


@memory_command.command("namespaces")
@_prefix
@params.limit
@params.db
@params.as_json
def _namespaces(namespace: tuple[str, ...], limit: int | None, db: str, as_json: bool) -> None:
    """List the namespaces that have items."""
    with open_to_read(db) as log:
        found = log.memory.namespaces(namespace, limit=limit or 2**31)
    if as_json:
        output.json_lines({"namespace": labels} for labels in found)
    else:
        output.table(["/".join(labels)] for labels in found)


@memory_command.command("get")
@_namespace
@click.argument("key")
@params.db
@params.as_json
def _get(namespace: tuple[str, ...], key: str, db: str, as_json: bool) -> None:
    """Show an item's value."""
    with open_to_read(db) as log:
        item = _existing(log, namespace, key)
    if as_json:
        output.json_line(_item_data(item))
    else:
        output.block(item.value if isinstance(item.value, str) else preview(item.value, 2**24))


@memory_command.command("put")
@_namespace
@click.argument("key")
@click.argument("value")
@params.db
@params.as_json
def _put(namespace: tuple[str, ...], key: str, value: str, db: str, as_json: bool) -> None:
    """Store VALUE, which is JSON, @FILE, or - for standard input."""
    data = params.read_json(value, "VALUE")
    check_is_shared(db)
    with Log(db) as log:
        log.memory.put(namespace, key, data)
    output.report({"namespace": namespace, "key": key}, f"Stored {key}.", as_json=as_json)


@memory_command.command("delete")
@_namespace
@click.argument("key")
@params.db
@params.as_json
def _delete(namespace: tuple[str, ...], key: str, db: str, as_json: bool) -> None:
    """Remove an item, and erase it from the log's files, as `purge` does."""
    with open_to_write(db) as log:
        log.memory.delete(namespace, key, version=_existing(log, namespace, key).version)
        log.memory.purge()
    output.report({"namespace": namespace, "key": key}, f"Deleted {key}.", as_json=as_json)


@memory_command.command("purge")
@params.db
@params.as_json
def _purge(db: str, as_json: bool) -> None:
    """Erase deleted items and replaced values from the log's files."""
    with open_to_write(db) as log:
        count = log.memory.purge()
    output.report({"erased": count}, f"Erased {counted(count, 'old write')}.", as_json=as_json)


def _existing(log: Log, namespace: tuple[str, ...], key: str) -> MemoryItem:
    if item := log.memory.item(namespace, key):
        return item
    raise InvalidArgument(
        f"Memory has no item {key!r} in {namespace!r}. `eventgraph memory search` lists them."
    )


def _item_data(item: MemoryItem) -> dict[str, Any]:
    times = {"created": item.created.isoformat(), "updated": item.updated.isoformat()}
    return vars(item) | times | {"value": value_data(item.value)}
