"""Which paths of a folder are recorded, and which paths of a log may be written.

A *protected* path is never recorded and never written, whatever an ignore file or a log says: a
repository's own data, and the usual homes of secrets. An *ignored* one is what an ignore file
names, by git's rules. Paths here are relative to the folder, with "/" between their names.
"""

import os
import re
import stat
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from pathspec import GitIgnoreSpec

from eventgraph.core.charsets import as_unicode_file
from eventgraph.core.errors import InvalidValue

IGNORE_FILES = ".gitignore", ".eventgraphignore"
"""Each holds for its own folder and those below. The later one has the last word."""
_IGNORED_BY_DEFAULT = b"__pycache__/"
"""Other tools' caches hold an ignore file of their own. Any ignore file overrules this."""
DRAFT_PREFIX = ".eventgraph-tmp-"
"""Of a file that is being written, and has yet to get its name."""

DEPTH_MAX = 100
PATH_BYTES_MAX = 1000

_PROTECTED_NAME = re.compile(
    r"""(?xs)
      \.(git|hg|svn|jj|bzr) | git~1 | \.eventgraph-(tmp|draft)-.*
    | \.(ssh|aws|gnupg|azure|kube)
    | \.env(rc)? | .+\.env | \.env[.-](?!(example|sample|template|dist)$).+
    | [._]netrc | \.(pgpass|npmrc|pypirc|git-credentials|htpasswd) | credentials\.json
    | \.(vault-token|dockercfg|s3cfg|my\.cnf|dev\.vars) | secrets\.toml | .+\.tfstate(\.backup)?
    | id_(rsa|dsa|ecdsa|ed25519)(_sk)? | .+\.(pem|key|p12|pfx|jks|keystore|ppk)
    """
)
_PRIVATE_KEY = re.compile(
    rb"\s*-----BEGIN [A-Z0-9 ]*PRIVATE KEY|\s*\{.*\"private_key\":\s*\"-----BEGIN ", re.DOTALL
)
_KEY_HEAD_BYTES = 1024
_END = "\0"
"""No name has it, so it can mark the end of a path and of a pattern."""
_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "blank": " \t",
    "digit": "0-9",
    "lower": "a-z",
    "space": " \t\r\n",
    "upper": "A-Z",
    "xdigit": "0-9A-Fa-f",
}
"""git reads `[[:digit:]]` as `[0-9]`, and pathspec does not."""
_UNSEEN_BY_DISKS = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")


def _as_a_disk_may_see(name: str) -> str:
    """Some file systems ignore case, Unicode form and certain invisible marks."""
    if name.isascii():
        return name.lower()
    return normalize("NFD", normalize("NFD", _UNSEEN_BY_DISKS.sub("", name)).casefold())


def is_protected(path: str) -> bool:
    names = _as_a_disk_may_see(path).split("/")
    return any(_PROTECTED_NAME.fullmatch(name.rstrip(". ")) for name in names)


def is_private_key(content: bytes) -> bool:
    """A key file may have any name."""
    return _PRIVATE_KEY.match(content, 0, _KEY_HEAD_BYTES) is not None


class _IgnoreFile(NamedTuple):
    for_files: GitIgnoreSpec
    for_folders: GitIgnoreSpec


class IgnoreRules(NamedTuple):
    """The ignore files that hold in one folder, outermost first, each with its folder's prefix."""

    files: tuple[tuple[str, _IgnoreFile], ...] = ()
    root: str = ""
    """The prefix of the workspace itself, if it lies inside a repository."""

    def below(self, prefix: str, contents: Iterable[bytes]) -> "IgnoreRules":
        """With the ignore files of the folder `prefix`, which is empty or ends in "/"."""
        added = tuple((self.root + prefix, _compiled(content)) for content in contents if content)
        return self._replace(files=self.files + added) if added else self

    def ignores(self, path: str, *, is_folder: bool) -> bool:
        """Only for a path whose folders are not ignored."""
        path = self.root + path
        for prefix, file in reversed(self.files):
            spec = file.for_folders if is_folder else file.for_files
            if (verdict := spec.check_file(path[len(prefix) :] + _END).include) is not None:
                return verdict
        return False


@lru_cache(maxsize=256)
def _compiled(content: bytes) -> _IgnoreFile:
    """git tries a pattern on each name of a path in turn, and pathspec on all of them at once.

    The two differ once a pattern is negated. With `_END` a pattern matches only the last name.
    """
    for_files, for_folders = list[str](), list[str]()
    # A carriage return inside a line is part of a name: macOS has a file "Icon\r".
    file = as_unicode_file(content)
    lines = os.fsdecode(file.text.encode() if file else content.removeprefix(BOM_UTF8))
    for line in re.split("\r?\n" if "\n" in lines else "\r", lines):
        text = re.sub(r"(\\.)| +$|(\*\*)\*+", r"\1\2", line)  # Blanks at the end, and a third star.
        if re.sub(r"\\.", "", text.removesuffix("/")).endswith("\\"):
            continue  # To git, a Windows habit such as `build\` names nothing.
        text = re.sub(r"\[:(\w+):\](?=.*\])", lambda name: _CLASSES.get(name[1], name[0]), text)
        anchored = re.sub(r"/\*\*$", "/**/*", text.removesuffix("/")) + _END
        with suppress(ValueError, re.error):  # git passes over a malformed line too.
            _spec_of([anchored])
            for_folders.append(anchored)
            if not text.endswith("/"):
                for_files.append(anchored)
    return _IgnoreFile(_spec_of(for_files), _spec_of(for_folders))


def _spec_of(lines: list[str]) -> GitIgnoreSpec:
    return GitIgnoreSpec.from_lines(lines, backend="simple")


def repository_rules(folder: Path) -> IgnoreRules:
    """What holds in `folder` by default, and by the repository that it is, or is part of.

    A folder that its repository ignores as a whole is no part of it.
    """
    top = next((each for each in (folder, *folder.parents) if os.path.lexists(each / ".git")), None)
    defaults = IgnoreRules().below("", [_IGNORED_BY_DEFAULT])
    if top is None:
        return defaults
    rules, prefix = defaults.below("", [_read(_git_folder(top) / "info/exclude")]), ""
    for name in folder.relative_to(top).parts:
        rules = rules.below(prefix, (_read(top / prefix / file) for file in IGNORE_FILES))
        if rules.ignores(prefix + name, is_folder=True):
            return defaults
        prefix += f"{name}/"
    return rules._replace(root=prefix)


def _git_folder(top: Path) -> Path:
    """In a submodule or a worktree, `.git` is a file that leads to it."""
    pointer = os.fsdecode(_read(top / ".git")).strip()
    if not pointer.startswith("gitdir: "):
        return top / ".git"
    own = top / pointer.removeprefix("gitdir: ")
    return own / os.fsdecode(_read(own / "commondir")).strip()


def _read(file: Path) -> bytes:
    with suppress(OSError, ValueError):
        if stat.S_ISREG(file.lstat().st_mode):
            return file.read_bytes()
    return b""


def is_ignored(path: str, read: Callable[[str], bytes]) -> bool:
    """By the ignore files that `read` gives for their paths. It gives b"" where there is none."""
    rules, prefix = IgnoreRules(), ""
    for name in path.split("/"):
        rules = rules.below(prefix, (read(prefix + file) for file in IGNORE_FILES))
        if rules.ignores(prefix + name, is_folder=prefix + name != path):
            return True
        prefix += f"{name}/"
    return False


def check_writable(paths: Iterable[str], is_case_blind: Callable[[], bool]) -> None:
    """Raise `InvalidValue` unless all these files can be written, each inside the folder.

    `is_case_blind` says whether the disk is, and is asked only if that matters.
    """
    paths = list(paths)
    for path in paths:
        if problem := _problem_with(path):
            raise _refusal(f"{path!r:.200} {problem}")
    if pair := _collision(paths, str):
        raise _refusal(f"{pair[1]!r} would lie inside {pair[0]!r}, which is no folder")
    if (pair := _collision(paths, _as_a_disk_may_see)) and is_case_blind():
        raise _refusal(f"{pair[0]!r} and {pair[1]!r} would collide on a disk that ignores case")


def _collision(paths: list[str], key_of: Callable[[str], str]) -> tuple[str, str] | None:
    """A file, and another that has its key or lies inside it."""
    files: dict[str, str] = {}
    folders: dict[str, str] = {}
    for path in paths:
        if (twin := files.setdefault(key := key_of(path), path)) != path:
            return twin, path
        while (key := key.rpartition("/")[0]) and key not in folders:
            folders[key] = path
    return min(((files[key], folders[key]) for key in files.keys() & folders.keys()), default=None)


def is_inside(path: str) -> bool:
    """Whether it names something inside the folder, as every path that a scan gives does."""
    return "\0" not in path and {"", ".", ".."}.isdisjoint(path.split("/"))


def _problem_with(path: str) -> str | None:
    if not is_inside(path):
        return "is no path inside a folder"
    try:
        size = len(os.fsencode(path))
    except UnicodeError:
        return "is no name that this system can store"
    if size > PATH_BYTES_MAX or path.count("/") > DEPTH_MAX:
        return "is too long"
    return "is a repository's own file or a secret one" if is_protected(path) else None


def _refusal(problem: str) -> InvalidValue:
    return InvalidValue(
        f"The thread's files cannot be written: {problem}. No file was changed. "
        "`log.files` still reads them all."
    )
