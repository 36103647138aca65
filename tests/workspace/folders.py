"""Folders to work in, a graph that runs shell commands there, and a look at what a folder holds."""

import os
import stat
import subprocess
from pathlib import Path

from tests.engines import chain


def write(folder, files):
    """Make the folder, with these texts or bytes by their paths."""
    folder.mkdir(parents=True, exist_ok=True)
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def on_disk(folder):
    """Each file's mode and bytes, and each link's target, by path. No link is followed."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + files):
            name, mode = str(path.relative_to(folder)), path.lstat().st_mode
            if stat.S_ISLNK(mode):
                found[name] = "link", os.fsencode(path.readlink())
            elif stat.S_ISREG(mode):
                found[name] = stat.S_IMODE(mode), path.read_bytes()
    return found


def texts(folder):
    return {path: content.decode() for path, (_, content) in on_disk(folder).items()}


def shell(ctx, command):
    def run(command):
        return subprocess.run(command, shell=True, cwd=ctx.workspace, check=True).returncode

    return ctx.effect("shell", run, command)


def commands():
    """A graph that runs each command of its input `x` as an effect."""

    def work(state, ctx):
        for command in state["x"]:
            shell(ctx, command)
        return {"log": list(state["x"])}

    return chain(work=work)


def changes(log, thread):
    """Who changed which paths, event by event."""
    events = (entry.event for entry in log.events(thread) if entry.event.type == "files")
    return [(event.key or event.by, [change.path for change in event.changes]) for event in events]
