"""Which of Python's audit events act on the world, and how to say each in a sentence."""

import os
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_SINKS = (os.devnull, "/dev/stdout", "/dev/stderr", "/dev/tty")

Describe = Callable[..., str | None]
"""Takes an event's arguments. Gives what the code does, or None if that is harmless."""


def _address(address: Any) -> str:
    if isinstance(address, tuple):
        return ":".join(_address(part) for part in address[:2] if part is not None)
    return address.decode(errors="replace") if isinstance(address, bytes) else str(address)


def connects(_socket: object, address: Any = None, *_rest: object) -> str:
    return f"connects to {_address(address)}"


def sends_to(sock: socket.socket, *arguments: Any) -> str | None:
    """The address is the last argument. Without one, the socket is connected."""
    address = arguments[-1] if arguments else None
    return uses(sock) if address is None else f"sends to {_address(address)}"


def uses(sock: socket.socket, *_rest: object) -> str | None:
    """A socket pair, with which an event loop wakes itself, has no name at either end."""
    try:
        peer = sock.getpeername()
    except OSError:
        return "uses a socket"
    ends = peer or sock.getsockname()
    return f"uses a connection to {_address(ends)}" if ends else None


def _looks_up(host: Any, port: Any = None, *_rest: object) -> str:
    return f"looks up the address {_address(host if port is None else (host, port))}"


def _starts(program: Any, *_rest: object) -> str:
    """Its arguments are left out, since they may hold a secret."""
    return f"starts the program {_address(program)!r}"


NETWORK: dict[str, Describe] = {
    "socket.connect": connects,
    "socket.sendto": sends_to,
    "socket.sendmsg": sends_to,
    "socket.getaddrinfo": _looks_up,
    "socket.gethostbyname": _looks_up,
    "socket.gethostbyaddr": _looks_up,
    "socket.getnameinfo": _looks_up,
}

MACHINE: dict[str, Describe] = {
    "socket.bind": lambda _socket, address: f"listens at {_address(address)}",
    "subprocess.Popen": _starts,
    "os.exec": _starts,
    "os.posix_spawn": _starts,
    "os.system": lambda _command: "runs a shell command",
    "os.fork": lambda: "starts a process",
    "os.forkpty": lambda: "starts a process",
    "os.kill": lambda pid, signal: f"signals process {pid}" if signal else None,
    "os.killpg": lambda group, signal: f"signals process group {group}" if signal else None,
}


class Files:
    """The file events of one replay. What it makes with `tempfile` is its own to change."""

    def __init__(self) -> None:
        # The first `gettempdir` writes a file, so it must not be left to the guarded code.
        self._temporary, self._own = Path(tempfile.gettempdir()).resolve(), set[Path]()

    def reserve(self, path: Any) -> None:
        if (entry := _entry(path)).parent == self._temporary:
            self._own.add(entry)

    def open(self, path: Any, _mode: object, flags: int) -> str | None:
        if not flags & _WRITING or path in _SINKS or _is_directory(path):
            return None  # `tempfile` opens a directory, to make a file that has no name.
        return self._act("writes", path, follows_links=True)

    def open_database(self, database: Any) -> str | None:
        name = os.fsdecode(database)
        is_uri = name.startswith("file:")
        if name in ("", ":memory:") or (
            is_uri and any(word in name for word in (":memory:", "mode=memory", "mode=ro"))
        ):
            return None
        return self._act("opens for writing the database", name, follows_links=True)

    def make_directory(self, path: Any, *_rest: object) -> str | None:
        return None if _is_directory(path) else self._act("makes the directory", path)

    def delete(self, path: Any, *_rest: object) -> str | None:
        return self._act("deletes", path)

    def change(self, path: Any, *_rest: object) -> str | None:
        return self._act("changes", path, follows_links=True)

    def move(self, source: Any, target: Any, *_rest: object) -> str | None:
        return self._act("writes", target) or self._act("changes", source)

    def link(self, _source: object, target: Any, *_rest: object) -> str | None:
        return self._act("writes", target)

    def _act(self, verb: str, path: Any, *, follows_links: bool = False) -> str | None:
        if isinstance(path, int):  # A descriptor, which was judged when it was opened.
            return None
        entry = Path(os.path.realpath(os.fsdecode(path))) if follows_links else _entry(path)
        is_own = not self._own.isdisjoint([entry, *entry.parents])
        return None if is_own else f"{verb} {os.fsdecode(path)!r}"


FILES: dict[str, Describe] = {
    "tempfile.mkstemp": Files.reserve,
    "tempfile.mkdtemp": Files.reserve,
    "open": Files.open,
    "sqlite3.connect": Files.open_database,
    "os.mkdir": Files.make_directory,
    "os.rename": Files.move,
    "os.link": Files.move,
    "os.symlink": Files.link,
    **dict.fromkeys(["os.remove", "os.rmdir", "shutil.rmtree"], Files.delete),
    **dict.fromkeys(["os.truncate", "os.chmod", "os.chown", "os.utime"], Files.change),
    **dict.fromkeys(["os.chflags", "os.setxattr", "os.removexattr"], Files.change),
}


def _entry(path: Any) -> Path:
    """The absolute path of the name itself, even if it is a link."""
    named = Path(os.fsdecode(path))
    return Path(os.path.normpath(Path(os.path.realpath(named.parent), named.name)))


def _is_directory(path: Any) -> bool:
    return not isinstance(path, int) and os.path.isdir(path)  # noqa: PTH112 - takes bytes too
