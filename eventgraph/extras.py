"""Saying how to install an extra."""

import json

from eventgraph.core.errors import EventgraphError
from eventgraph.core.quoting import shell_word


def missing_extra(extra: str, purpose: str) -> EventgraphError:
    # Never by name alone: on the package index, "eventgraph" is another project.
    source = _source()
    requirement = shell_word(f"eventgraph[{extra}] @ {source}" if source else f".[{extra}]")
    where = "" if source else ", in eventgraph's source folder"
    return EventgraphError(f"{purpose} needs the `{extra}` extra{where}: pip install {requirement}")


def _source() -> str | None:
    """The folder, file or repository that this installation came from."""
    from importlib.metadata import PackageNotFoundError, distribution  # It is slow to import.

    try:
        origin = json.loads(distribution("eventgraph").read_text("direct_url.json") or "{}")
    except PackageNotFoundError:
        return None
    if vcs := origin.get("vcs_info"):
        return f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    return str(origin["url"]) if origin else None
