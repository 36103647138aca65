"""What a person wants to know beside a failure or an approval, from the log alone."""

import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple, TypeAlias

from eventgraph.core.charsets import TextFile, as_text_file
from eventgraph.core.codec.wire import Wire
from eventgraph.core.events import TOP, Fault, TaskFailed
from eventgraph.debug.blaming import ChannelWrite, blame
from eventgraph.debug.browsing.recording import Recording
from eventgraph.debug.browsing.trace import tool_call_in
from eventgraph.debug.browsing.values import as_json, parts, size
from eventgraph.debug.comparison import path_text
from eventgraph.debug.diagnosis.findings import Finding
from eventgraph.debug.file_diffs import FileDiff
from eventgraph.log.files import Files, FileVersion, StoredFile
from eventgraph.log.log import Log
from eventgraph.log.views import checkpoint_id

Proposal: TypeAlias = FileDiff | str | None
"""The change that a call would make, or why it would be refused. None if it edits no file."""

_FILE_TOOLS = "edit_file", "write_file"
_PARTS_MAX = 2000
_DEPTH_MAX = 6
_CUT = re.compile(r"\[Cut at character (\d{1,18}) of (\d{1,18})\. To read on")
_SOURCE_LINE = re.compile(r'^  File ".*\n    (.*)', re.MULTILINE)


def values_named_by(error: Fault, channels: Mapping[str, Wire]) -> list[tuple[str, Wire]]:
    """The parts of a state that the line which raised `error` names, with their paths.

    It goes by names alone, so it proves nothing. Empty values come first, then the deepest.
    """
    words = set(re.findall(r"\w+", " ".join(_SOURCE_LINE.findall(error.traceback)[-1:])))
    found = {
        path: value
        for name, held in channels.items()
        for path, value in islice(_keyed((name,), held), _PARTS_MAX)
        if path[-1] in words and held is not None
    }
    outer = {path[:length] for path in found for length in range(1, len(path))}
    paths = sorted(found.keys() - outer, key=lambda path: (bool(found[path]), -len(path), path))
    return [(path[0] + path_text(path[1:]), found[path]) for path in paths]


class TracedValue(NamedTuple):
    """A value that a failing line names, and the last write that changed it, if any has."""

    path: str
    value: Wire
    write: ChannelWrite | None


def leads_of(log: Log, finding: Finding, count: int) -> list[TracedValue]:
    """The first few, if the finding is the failure of one of its thread's own nodes."""
    if finding.kind != "error" or not finding.evidence.get("fatal"):
        return []
    recording = Recording(log, finding.thread, outline=True)
    event, at = recording.entry(finding.position).event, finding.position
    if not isinstance(event, TaskFailed) or event.scope != TOP or event.send is not None:
        return []
    state = {name: held.value for name, held in recording.moment(at).top.channels.items()}
    leads = []
    for path, value in values_named_by(event.error, state)[:count]:
        writes = blame(log, finding.thread, path, at=checkpoint_id(finding.thread, at), limit=1)
        leads.append(TracedValue(path, value, next(iter(writes), None)))
    return leads


def part_shown(recording: Recording, result: int, request: int) -> tuple[int, int] | None:
    """How many characters of a tool's result a model was shown, and of how many, if not all.

    The two are the positions of the result, and of the model call that followed it.
    """
    text = getattr(recording.entry(result).event, "result", None)
    sent = as_json(getattr(recording.entry(request).event, "arguments", None))
    cuts = [(int(shown), int(total)) for shown, total in _CUT.findall(sent)]
    return next((c for c in reversed(cuts) if not isinstance(text, str) or c[1] == len(text)), None)


def _keyed(path: tuple[str, ...], value: Wire) -> Iterator[tuple[tuple[str, ...], Wire]]:
    yield path, value
    if len(path) < _DEPTH_MAX and isinstance(value, dict) and size(value):
        for key, part in islice(parts(value), _PARTS_MAX):
            if isinstance(key, str):
                yield from _keyed((*path, key), part)


def proposal_of(recording: Recording, position: int, question: Wire) -> Proposal:
    """What the call that a question asks to approve would do to the files as they are there."""
    call = tool_call_in(question)
    if not (call and call[0] in _FILE_TOOLS and recording.moment(position).has_workspace):
        return None
    at = checkpoint_id(recording.thread, position)
    return _proposed_edit(recording.log.files(recording.thread, at=at), *call)


def _proposed_edit(files: Files, tool: str, arguments: Wire) -> Proposal:
    from eventgraph.agents.tools import ToolError  # The agent layer is slow to import.
    from eventgraph.agents.workspace.editing import edited, rewritten

    if not isinstance(arguments, dict) or not isinstance(path := arguments.get("path"), str):
        return None
    path = "/".join(part for part in path.split("/") if part not in ("", "."))
    before = files.entries.get(path)
    if path.startswith("..") or arguments["path"].startswith("/") or (before and before.is_link):
        return None  # Only the folder itself knows where that leads.
    file = as_text_file(before.read()) if before else TextFile()
    try:
        match tool, arguments:
            case "write_file", {"content": str(content)}:
                file = file or TextFile()
                data = file.encode(rewritten(file.text, content))
            case "edit_file", {"old_text": str(old), "new_text": str(new)}:
                if not (before and file):
                    return f"The log has no text file {path!r}."
                everywhere = arguments.get("replace_all") is True
                data = file.encode(edited(file.text, old, new, everywhere=everywhere))
            case _:
                return None
    except (ToolError, UnicodeEncodeError) as refusal:
        return f"It would be refused: {refusal}"
    version = FileVersion.of(data, before.mode if before else 0o644)
    return FileDiff(path, before, StoredFile(version, len(data), 0, lambda: data))
