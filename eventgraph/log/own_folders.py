"""Where the folders are that forks and copies work in.

They are under the user's state folder, and not beside the log. The log may be inside the source's
folder, and so would the fork's be, where `git` and other tools would find the source's repository.
"""

import os
from hashlib import sha256
from pathlib import Path


def own_folders_root() -> Path:
    from platformdirs import user_state_path  # It is slow to import.

    return Path(os.path.realpath(user_state_path("eventgraph") / "workspaces"))


def own_folders_of(log: str, thread: str) -> Path:
    """The parent of the folders of one thread. `log` is the log's location."""
    key = sha256(os.fsencode(f"{log}\0{thread}")).hexdigest()
    return own_folders_root() / key[:16]


def remove_own_folders(log: str, *threads: str) -> None:
    """Remove the folders of deleted threads, which hold copies of their files."""
    from shutil import rmtree  # It is slow to import.

    for thread in threads if own_folders_root().exists() else ():
        rmtree(own_folders_of(log, thread), ignore_errors=True)
