"""`workspace_tools`: reading, changing and searching the thread's folder, and a shell in it.

The docstrings of the tools are written for a model. What they change is recorded by the engine, as
any other change of the folder is.
"""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from hashlib import sha256
from pathlib import Path, PurePosixPath
from time import monotonic

from eventgraph.agents.notes import change_note, read_note
from eventgraph.agents.tools import Approval, Escalation, Tool, ToolError, check_timeout, tool
from eventgraph.agents.workspace.editing import edited, rewritten, with_plain_ends
from eventgraph.agents.workspace.folder import ConfinedFolder
from eventgraph.agents.workspace.shell import run_command
from eventgraph.core.charsets import TextFile, as_text_file
from eventgraph.core.errors import InvalidArgument
from eventgraph.engine.context import Context, host_of, slots_of
from eventgraph.engine.host import TaskFolder

_RESULT_CHARS_MAX = 20_000
_HIT_CHARS_MAX = 300
_SEARCH_S_MAX = 20
_LOCKS = [threading.Lock() for _ in range(64)]


def workspace_tools(
    *, shell_approval: Approval = True, shell_timeout: float = 120
) -> list[Tool[..., str]]:
    """The tools of a coding agent, for the folder of `engine.run(..., workspace=FOLDER)`.

        read_file(path, first_line=1)
        write_file(path, content)
        edit_file(path, old_text, new_text, replace_all=False)
        list_files(path=".")
        search_files(text, path=".")
        shell(command)

    The file tools cannot leave the folder. `shell` is no sandbox: it can do whatever this process
    can. So it waits for a person's approval, unless `shell_approval` is False or a rule as for
    `tool`. A command is stopped after `shell_timeout` seconds.

    In `eventgraph.debug`, `blame_file` finds the call that changed a file, and `rewind` undoes it.
    """
    check_timeout("shell_timeout", shell_timeout)
    run = partial(shell, timeout_s=shell_timeout)
    in_shell = tool(run, approval=shell_approval, ordered=True)
    file_tools = [
        tool(each, repeatable=True, ordered=each in (write_file, edit_file))
        for each in (read_file, write_file, edit_file, list_files, search_files)
    ]
    return [
        *(replace(each, is_local=True) for each in file_tools),
        in_shell,
    ]


def read_file(ctx: Context, path: str, first_line: int = 1) -> str:
    """Read a text file. A long one is cut, and a later first_line reads on."""
    folder = _folder(ctx)
    text = with_plain_ends(_text_of(_contents(folder, folder.find(path)), path).text)
    lines, shown, chars = text.split("\n"), list[str](), 0
    if first_line > len(lines):
        raise ToolError(f"{path!r} ends before line {first_line}.")
    for index in range(max(first_line, 1) - 1, len(lines)):
        if chars > _RESULT_CHARS_MAX:
            shown.append(f"(There is more. Read on with first_line={index + 1}.)")
            break
        shown.append(_cut(lines[index], _RESULT_CHARS_MAX))
        chars += len(shown[-1]) + 1
    return "\n".join(shown) or "(The file is empty.)"


def write_file(ctx: Context, path: str, content: str) -> str:
    """Create a text file, with its folders, or replace all that a file holds."""
    folder = _folder(ctx)
    found = folder.find(path)
    with _lock_for(folder, found):
        old = as_text_file(folder.read(found) or b"") or TextFile()
        folder.write(found, _encoded(old, rewritten(old.text, content)))
    return f"Wrote {found}."


def edit_file(
    ctx: Context, path: str, old_text: str, new_text: str, replace_all: bool = False
) -> str:
    """Replace old_text in a file. It must match exactly, and only once unless replace_all."""
    folder = _folder(ctx)
    found = folder.find(path)
    with _lock_for(folder, found):
        if not _was_edited(ctx, found, before := _contents(folder, found)):
            file = _text_of(before, path)
            if _encoded(file, file.text) != before:
                raise ToolError(f"{path!r} cannot be edited without changing other bytes of it.")
            after = _encoded(file, edited(file.text, old_text, new_text, everywhere=replace_all))
            _announce_edit(ctx, found, before, after)
            folder.write(found, after)
    return f"Edited {found}."


def list_files(ctx: Context, path: str = ".") -> str:
    """List the files in a folder and in the folders below it, without ignored ones."""
    names = map(_printable, _files_under(ctx, path))
    return _bounded(names, "List a folder further down.") or "(No files.)"


def search_files(ctx: Context, text: str, path: str = ".") -> str:
    """Find the lines that contain text, literally but in any case, in a file or below a folder."""
    if not text or "\n" in text:
        raise ToolError("Give the text to look for, on one line.")
    hits = _hits(ctx, text.casefold(), path)
    return _bounded(hits, "Search for a longer text, or in less.") or "(No line contains that.)"


def shell(ctx: Context, command: str, *, timeout_s: float) -> str:
    """Run a shell command in the folder, and give its output and exit status.

    It gets no input. When it ends, so does all that it has started in the background.
    """
    return run_command(command, _root(ctx), timeout_s, lambda: ctx.cancelled)


def _folder(ctx: Context) -> ConfinedFolder:
    return ConfinedFolder(_root(ctx), _workspace(ctx).is_private)


def _root(ctx: Context) -> Path:
    try:
        return ctx.workspace
    except InvalidArgument as error:  # No model can mend that.
        raise Escalation(str(error)) from None


def _workspace(ctx: Context) -> TaskFolder:
    workspace = host_of(ctx).workspace
    assert workspace is not None
    return workspace


def _lock_for(folder: ConfinedFolder, path: PurePosixPath) -> threading.Lock:
    """Parallel nodes and subagents share the folder, and neither may lose the other's edit."""
    return _LOCKS[hash(str(folder.root / path).casefold()) % len(_LOCKS)]


def _contents(folder: ConfinedFolder, path: PurePosixPath) -> bytes:
    if (data := folder.read(path)) is None:
        raise ToolError(f"There is no file {str(path)!r}.")
    return data


def _text_of(data: bytes, path: str) -> TextFile:
    if (file := as_text_file(data)) is None:
        raise ToolError(f"{path!r} is not text. It has {len(data):,} bytes.")
    return file


def _encoded(file: TextFile, text: str) -> bytes:
    try:
        return file.encode(text)
    except UnicodeEncodeError as error:
        raise ToolError(
            f"The file is in {file.encoding}, which has no {text[error.start]!a}. It is unchanged."
        ) from None


# An edit that runs again. `old_text` may still be there once it is made, as when a line is added
# after it. So the digests of the file before and after are made durable before it is written.


def _announce_edit(ctx: Context, path: PurePosixPath, before: bytes, after: bytes) -> None:
    note = " ".join([_edit_id(ctx), _digest(before), _digest(after)])
    change_note(ctx, _edit_note(path), lambda _: note)
    host_of(ctx).flush()


def _was_edited(ctx: Context, path: PurePosixPath, data: bytes) -> bool:
    """Whether this very call has changed the file, in an attempt that a crash cut short."""
    call, *digests = read_note(ctx, _edit_note(path)).split() or [""]
    if call != _edit_id(ctx):
        return False
    if _digest(data) not in digests:
        raise ToolError(
            "This edit was interrupted, and the file has changed since. Read it, to see whether "
            "the edit is in it."
        )
    return _digest(data) == digests[-1]


def _edit_id(ctx: Context) -> str:
    effect = slots_of(ctx).enclosing()
    return _digest(f"{host_of(ctx).folded.position} {effect and effect.slot}".encode())


def _edit_note(path: PurePosixPath) -> str:
    return f"edit:{_digest(os.fsencode(path))}"


def _digest(data: bytes) -> str:
    return sha256(data).hexdigest()[:32]


# Listing and searching


def _files_under(ctx: Context, path: str) -> list[str]:
    """A file that is named is taken even if it is ignored."""
    folder = _folder(ctx)
    found = folder.find(path)
    if not (folder.root / found).is_dir():
        _contents(folder, found)  # It says what is wrong with the file.
        return [str(found)]
    prefix = f"{found}/" if found.parts else ""
    return [name for name in _workspace(ctx).paths() if name.startswith(prefix)]


def _hits(ctx: Context, wanted: str, path: str) -> Iterator[str]:
    folder, deadline = _folder(ctx), monotonic() + _SEARCH_S_MAX
    for name in _files_under(ctx, path):
        if ctx.cancelled or monotonic() > deadline:
            yield f"(The search was stopped at {_printable(name)}. Search in less.)"
            return
        with suppress(ToolError):  # It is a link, or too large, or binary.
            text = _text_of(_contents(folder, PurePosixPath(name)), name).text
            if wanted in text.casefold():
                for number, line in enumerate(with_plain_ends(text).split("\n"), 1):
                    if (index := line.casefold().find(wanted)) >= 0:
                        yield f"{_printable(name)}:{number}: {_around(line, index)}"


def _around(line: str, index: int) -> str:
    start = max(index - _HIT_CHARS_MAX // 2, 0) if len(line) > _HIT_CHARS_MAX else 0
    return "…" * bool(start) + _cut(line[start:], _HIT_CHARS_MAX)


def _bounded(lines: Iterable[str], advice: str) -> str:
    text = ""
    for line in lines:
        if len(text) > _RESULT_CHARS_MAX:
            return f"{text}(There is more. {advice})"
        text += f"{line}\n"
    return text


def _cut(line: str, chars: int) -> str:
    if len(line) <= chars:
        return line
    return f"{line[:chars]}… (This line has {len(line) - chars:,} more characters.)"


def _printable(name: str) -> str:
    """A name may hold a line break, or bytes that are not UTF-8."""
    return name if name.isprintable() else ascii(name)
