"""A workspace's files: which are ignored, and edits that keep the rest of a file as it is."""

import re
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from eventgraph.agents.workspace.editing import edited, rewritten, with_plain_ends
from eventgraph.core.charsets import as_text_file
from eventgraph.log.files import Files, FileVersion, StoredFile
from eventgraph.workspace.merging import with_edits
from eventgraph.workspace.rules import is_ignored
from tests.fuzz import drawing
from tests.fuzz.seeds import for_seeds

NAMES = ["a", "b", "ab", "1", "a b", "a ", " a", "#a", "!a", "[a]", "*", "a\\", "-", "a\t"]
PARTS = [*"aab1***?///! #-é\t", "**", "/**", "**/", "\\ ", "\\*", "\\\\", "[a-b]"]
PARTS += ["[]a]", "[[:digit:]]"]
ENDS = ["", "", "", "\\", "\r"]


def pattern(rng):
    text = drawing.text(rng, PARTS, 4) + rng.choice(ENDS)
    # Versions of git differ on two stars that follow a letter.
    return pattern(rng) if re.search(r"[^/]\*\*|//", text) else text


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
@for_seeds(10)
def test_any_pattern_ignores_what_it_does_in_git(rng):
    files = {}
    for number in range(20):
        lines = (pattern(rng) for _ in range(rng.randint(1, 2)))
        files[f"{number}/.gitignore"] = "".join(f"{line}\n" for line in lines).encode()
    paths = [
        "/".join([str(number), *rng.choices(NAMES, k=rng.choice([1, 1, 2, 3]))])
        for number in range(20)
        for _ in range(15)
    ]
    with TemporaryDirectory() as folder:
        subprocess.run(["git", "init", "-q", "--template=", folder], check=True)
        for name, content in files.items():
            Path(folder, name).parent.mkdir()
            Path(folder, name).write_bytes(content)
        command = ["git", "-c", "core.excludesFile=", "check-ignore", "-z", "--stdin"]
        said = subprocess.run(
            command, cwd=folder, input="\0".join(paths).encode(), capture_output=True, check=False
        )
    ignored = said.stdout.decode().split("\0")
    for path in paths:
        verdict = is_ignored(path, lambda name: files.get(name, b""))
        assert verdict == (path in ignored), (path, files[f"{path.split('/')[0]}/.gitignore"])


@for_seeds(200)
def test_an_edit_changes_no_other_byte(rng):
    ends = rng.choice([["\n"], ["\r\n"], ["\r"], ["\n", "\r\n"]])
    lines = [drawing.text(rng, "a é語\u2028") + rng.choice(ends) for _ in range(rng.randint(2, 6))]
    lines.insert(rng.randint(0, len(lines)), "old")
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
    file = as_text_file((text := "".join(lines)).encode(encoding))
    new = text.replace("old", "new").encode(encoding)
    assert file.encode(edited(file.text, "old", "new", everywhere=False)) == new
    assert rewritten(file.text, with_plain_ends(file.text)) == text


@for_seeds(200)
def test_a_merge_has_both_edits_or_is_a_conflict(rng):
    halves = [[f"{half}{n}\n" for n in range(rng.randrange(6))] for half in "ab"]
    first, second = (
        [new for line in half for new in rng.choice([[line], [line], [], [line, "x\n"], ["y\n"]])]
        for half in halves
    )
    middle = ["between\n"] * rng.randrange(2)
    base = halves[0] + middle + halves[1]
    edit = stored(base), stored(first + middle + halves[1])
    files, conflicts = with_edits(Files({"f": stored(halves[0] + middle + second)}), [{"f": edit}])
    if files["f"] != stored(first + middle + second).read():
        assert not middle
        assert files["f"] == edit[1].read()
        assert conflicts or files["f"] == stored(halves[0] + second).read()


def stored(lines):
    content = "".join(lines).encode()
    return StoredFile(FileVersion.of(content, 0o644), len(content), 1, lambda: content)
