"""After any edits, kills, forks and rewinds, each checkpoint has the files of its time."""

import os
import random
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from eventgraph import Engine
from eventgraph.debug import verify
from eventgraph.workspace.restoring import checkout, rewind
from tests.engines import chain
from tests.processes import die, run_until_killed
from tests.sweeps import sweep
from tests.workspace.folders import on_disk, write

PATHS = ["a", "b.txt", "d", "d/a", "d/e", "d/e/f", "new\nline", os.fsdecode(b"\xff")]
EDITS = ["text", "binary", "large", "remove", "link", "mode", "shell", "move", "disguised"]
ACTS = ["turn"] * 4 + ["person", "person", "fork", "fork", "rewind", "rewind", "undo", "kill"]


def make_room(folder, name):
    """Remove what stands at the path, and whatever is no folder above it."""
    for above in reversed(Path(name).parents):
        if (folder / above).is_symlink() or (folder / above).is_file():
            (folder / above).unlink()
        (folder / above).mkdir(exist_ok=True)
    if (path := folder / name).is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
    return path


def disguised_edit(path):
    """It keeps the file's size, inode and modification time."""
    before = path.stat()
    with path.open("r+b") as file:
        flipped = bytes(byte ^ 1 for byte in file.read())
        file.seek(0)
        file.write(flipped)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def edit(folder, seed):
    rng = random.Random(seed)
    kind, name = rng.choice(EDITS), rng.choice(PATHS)
    files = sorted(path for path, (mode, _) in on_disk(folder).items() if mode != "link")
    if files and kind == "disguised":
        disguised_edit(folder / rng.choice(files))
    elif files and kind == "mode":
        (folder / rng.choice(files)).chmod(rng.choice([0o600, 0o644, 0o755]))
    elif files and kind in ("shell", "move"):
        script = 'echo more >> "$1"' if kind == "shell" else 'mv "$1" "moved $2"'
        arguments = ["sh", "-c", script, "sh", rng.choice(files), str(seed)]
        subprocess.run(arguments, cwd=folder, check=True)
    elif kind == "link":
        make_room(folder, name).symlink_to(rng.choice(["..", "a", "/nowhere"]))
    elif kind == "remove":
        make_room(folder, name)
    else:
        size = rng.randrange(20_000 if kind == "large" else 4)
        content = rng.randbytes(size)
        make_room(folder, name).write_bytes(content.hex().encode() if kind == "text" else content)


def editor(after_edit):
    """Each seed of the input is an effect's edit, but for the last, which the node makes itself."""

    def perform(folder, seed):
        edit(folder, seed)
        after_edit(folder)

    def work(state, ctx):
        *seeds, last = state["x"]
        for seed in seeds:
            ctx.effect(f"edit {seed}", lambda seed: perform(ctx.workspace, seed), seed)
        perform(ctx.workspace, last)
        return {"log": [last]}

    return chain(work=work)


def die_in_an_edit(location, thread, seeds):
    Engine(editor(lambda _: die()), location).run({"x": seeds}, thread=thread)


class Story:
    """Acts on threads, and keeps a copy of the folder for each checkpoint on the way."""

    def __init__(self, open_engine, location, folder, rng):
        self.seen, self.copies, self.last_rewind = [], {}, None
        self.engine = open_engine(editor(lambda at: self.seen.append(on_disk(at))), location)
        self.log, self.location, self.rng, self.thread = self.engine.log, location, rng, "t"
        self.turn(workspace=folder)

    @property
    def folder(self):
        return Path(self.log.state(self.thread).workspace)

    def seeds(self):
        return self.rng.sample(range(10**9), self.rng.randint(2, 4))

    def note_copies(self, call):
        """An effect that ran, and a task, each took a copy as its last act."""
        known = len(self.log.events(self.thread)) if self.copies else 0
        call()
        for entry in self.log.events(self.thread, after=known):
            event = entry.event
            if event.type == "completed" or (
                event.type == "effect_completed" and not event.settled
            ):
                self.copies[self.thread, entry.position] = self.seen.pop(0)
        assert not self.seen
        self.note_now()

    def note_now(self):
        self.copies[self.thread, len(self.log.events(self.thread))] = on_disk(self.folder)

    def earlier(self):
        return self.rng.choice([place for place in self.copies if place[0] == self.thread])

    def turn(self, **options):
        self.note_copies(
            lambda: self.engine.run({"x": self.seeds()}, thread=self.thread, **options)
        )

    def person(self):
        for seed in self.seeds():
            edit(self.folder, seed)
        left = on_disk(self.folder)
        self.turn()
        start = [e.position for e in self.log.events(self.thread) if e.event.type == "input"][-1]
        self.copies[self.thread, start] = left

    def kill(self):
        run_until_killed(die_in_an_edit, self.location, self.thread, self.seeds())
        left = on_disk(self.folder)
        asked = self.engine.recover(self.thread)
        assert on_disk(self.folder) == left
        self.note_now()
        self.note_copies(lambda: self.engine.resume(asked, {"result": None}))

    def fork(self):
        source, (thread, position) = self.folder, self.earlier()
        untouched, self.thread = on_disk(source), f"fork {len(self.copies)}"
        if self.log.fork(thread, at=f"{thread}@{position}", to=self.thread).status != "completed":
            self.engine.abandon(self.thread)
        self.last_rewind = None
        self.turn()
        start = [e.position for e in self.log.events(self.thread) if e.event.type == "input"][-1]
        self.copies[self.thread, start] = self.copies[thread, position]
        assert on_disk(source) == untouched

    def rewind(self):
        edit(self.folder, self.seeds()[0])
        self.go_back(*self.earlier())

    def undo(self):
        self.go_back(*(self.last_rewind or self.earlier()))

    def go_back(self, thread, position):
        left, at = on_disk(self.folder), f"{thread}@{position}"
        done = rewind(self.log, thread, at)
        self.last_rewind = thread, int(done.undo.rpartition("@")[2])
        self.copies[self.last_rewind] = left
        assert on_disk(self.folder) == self.copies[thread, position]
        assert self.log.state(thread).values == self.log.state(thread, at=at).values
        self.note_now()


@pytest.mark.parametrize("seed", sweep(range(int(os.environ.get("WORKSPACE_SEEDS", 2))), first=1))
@pytest.mark.sampled
def test_each_checkpoint_has_the_files_of_its_time(open_engine, location, folder, tmp_path, seed):
    rng = random.Random(seed)
    story = Story(open_engine, location, folder, rng)
    for act in rng.sample(ACTS, len(ACTS)):
        getattr(story, act)()
    assert len(story.copies) > 30
    for number, ((thread, position), copy) in enumerate(story.copies.items()):
        out = checkout(story.log, thread, tmp_path / f"out{number}", at=f"{thread}@{position}")
        assert on_disk(out) == copy
    assert verify(story.log).ok


@pytest.mark.parametrize("still_s", [0, 0.1])
def test_an_edit_that_keeps_size_and_time_is_seen(open_engine, tmp_path, still_s):
    """Both just after the last scan, and once the file's status has come to be relied on."""

    def work(state, ctx):
        for _ in range(4):
            ctx.effect("wait", time.sleep, still_s)
            ctx.effect("edit", lambda: disguised_edit(ctx.workspace / "a"))

    engine = open_engine(chain(work=work))
    engine.run(thread="t", workspace=write(tmp_path / "project", {"a": "0"}))
    ends = [e.position for e in engine.log.events("t") if e.event.type == "effect_completed"]
    assert [engine.log.files("t", f"t@{end}")["a"] for end in ends[1::2]] == [b"1", b"0"] * 2
