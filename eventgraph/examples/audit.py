"""Audit a folder: read every file, find the duplicates, and ask before writing a report.

The input is `{"folder": PATH}`, and `"report": PATH` to choose where the report goes.
"""

import hashlib
import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypedDict

from eventgraph import END, START, Command, Context, Graph, Replace, Send, append
from eventgraph.debug.text import safe_line

# Listing and measuring the files of a folder. Nothing here knows of graphs.


_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class File:
    name: str
    size: int
    digest: str
    """SHA-256, in hex."""
    lines: int | None
    """None for a binary file."""


@dataclass(frozen=True)
class Skipped:
    name: str
    reason: str


def list_files(folder: Path) -> tuple[list[str], list[Skipped]]:
    """The names of all but folders under `folder`, and the subfolders that cannot be listed.

    Links are not followed, so a loop of them is harmless. Raises if `folder` cannot be listed.
    """
    names, skipped, pending = list[str](), list[Skipped](), [""]
    while pending:
        prefix = pending.pop()
        try:
            with os.scandir(folder / prefix) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(f"{prefix}{entry.name}/")
                    else:
                        names.append(prefix + entry.name)
        except OSError as error:
            if not prefix:
                raise
            skipped.append(Skipped(prefix, _reason(error)))
    return sorted(names), skipped


def measure(folder: str, name: str) -> File | Skipped:
    """Read one file, in constant memory, or say why not."""
    path = Path(folder, name)
    try:
        reason = _reason_to_skip(path)
        return Skipped(name, reason) if reason else _read(path, name)
    except OSError as error:
        return Skipped(name, _reason(error))


def _reason_to_skip(path: Path) -> str | None:
    mode = path.lstat().st_mode
    if stat.S_ISLNK(mode):
        return "Symbolic link"
    if not stat.S_ISREG(mode):
        return "Not a regular file"  # Reading a FIFO or a device may never end.
    # The run's own log may be here, and a database in use has no hash that lasts.
    database = re.sub(r"-(wal|shm|owner-[0-9a-f]+)$", "", str(path))
    return "Database in use" if os.path.lexists(f"{database}-shm") else None


def _read(path: Path, name: str) -> File:
    digest, size, breaks, is_binary, last = hashlib.sha256(), 0, 0, False, b"\n"
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
            size, breaks, last = size + len(chunk), breaks + chunk.count(b"\n"), chunk[-1:]
            is_binary = is_binary or b"\0" in chunk
    return File(name, size, digest.hexdigest(), None if is_binary else breaks + (last != b"\n"))


def _reason(error: OSError) -> str:
    return error.strerror or type(error).__name__


# The graph.


REPORT_DEFAULT = "audit-report.txt"


class Audit(TypedDict):
    folder: str
    report: str
    name: str
    """The file of one Send."""
    files: Annotated[list[File], append]
    skipped: Annotated[list[Skipped], append]
    duplicates: list[list[str]]
    written: bool


def scan(state: Audit) -> Command:
    if not state.get("folder"):
        raise ValueError('The audit needs the input {"folder": PATH}.')
    # Absolute paths, since the thread may be continued from another working folder.
    folder = Path(state["folder"]).expanduser().absolute()
    report = Path(state.get("report") or REPORT_DEFAULT).expanduser().absolute()
    names, skipped = list_files(folder)
    return Command(
        update={
            "folder": str(folder),
            "report": str(report),
            "files": Replace([]),  # A further turn starts afresh.
            "skipped": Replace(skipped),
            "written": False,
        },
        sends=[Send("read", {"name": name}) for name in names],
    )


def read(state: Audit, ctx: Context) -> dict[str, Any]:
    found = ctx.effect(
        "measure", measure, state["folder"], state["name"], repeatable=True, returns=File | Skipped
    )
    return {"files" if isinstance(found, File) else "skipped": [found]}


def compare(state: Audit) -> dict[str, Any]:
    alike = defaultdict[str, list[str]](list)
    for file in state["files"]:
        if file.size:  # Empty files are all alike, and waste nothing.
            alike[file.digest].append(file.name)
    return {"duplicates": [names for names in alike.values() if len(names) > 1]}


def publish(state: Audit, ctx: Context) -> dict[str, Any]:
    question = {
        "ask": "Write the report? Answer true or false.",
        "report": state["report"],
        "files": len(state["files"]),
        "duplicates": sum(len(names) - 1 for names in state["duplicates"]),
    }

    def write(path: str) -> None:
        text = "".join(f"{safe_line(line)}\n" for line in _report_lines(state))
        Path(path).write_text(text, encoding="utf-8")

    if approved := ctx.interrupt(question, returns=bool):
        # Not repeatable, so that no fork overwrites the report.
        ctx.effect("write", write, state["report"])
    return {"written": approved}


def _report_lines(state: Audit) -> Iterator[str]:
    files = state["files"]
    yield f"Audit of {state['folder']}"
    yield from ("", f"Sets of duplicates: {len(state['duplicates'])}")
    for number, names in enumerate(state["duplicates"], 1):
        yield from (f"{number:>6}  {name}" for name in names)
    yield from ("", f"Skipped: {len(state['skipped'])}")
    yield from (f"  {skipped.name}: {skipped.reason}" for skipped in state["skipped"])
    yield from ("", f"Files: {len(files)}, of {sum(file.size for file in files):,} bytes")
    yield f"{'bytes':>14} {'lines':>10}  {'SHA-256':<64}  name"
    for file in files:
        lines = "binary" if file.lines is None else file.lines
        yield f"{file.size:>14} {lines:>10}  {file.digest}  {file.name}"


graph = Graph(Audit, name="audit")
graph.add_node("scan", scan)
graph.add_node("read", read)
graph.add_node("compare", compare)
graph.add_node("publish", publish)
graph.add_edge(START, "scan")
graph.add_edge("scan", "compare")  # Its Sends end within its step, and there may be none.
graph.add_edge("compare", "publish")
graph.add_edge("publish", END)
