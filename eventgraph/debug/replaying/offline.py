"""Keeping the user's code from acting on the world during a replay.

A context variable marks the guarded code, so the rest of the process is not affected. It is handed
on to the threads, pool jobs and asyncio tasks that this code starts. An audit hook sees most acts,
and a few methods that raise no audit event are wrapped. Python cannot remove an audit hook, so the
first replay installs both for good. This stops mistakes, and is no sandbox.

The network, programs and changes to files or logs are refused. That includes loopback and
sockets that were open before, as well as psycopg, signals and
`sqlite3.connect` without `mode=ro`. Allowed are socket pairs, reading, `tempfile` in its default
folder, `logging`'s files, logs in memory, and what a library does as it is imported. A thread that
a node starts stays offline for life. The replay waits 2 seconds for it, then lists it in `skipped`.

The function of a repeatable effect that an experiment runs is guarded less: see `online`.
"""

import asyncio
import gc
import inspect
import linecache
import os
import platform
import socket
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, replace
from functools import cache, partial, wraps
from importlib import import_module
from itertools import takewhile
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn
from urllib.parse import unquote, urlsplit

from msgspec import UNSET

from eventgraph.debug.replaying.reports import Divergence, ReplayPlace
from eventgraph.log.journal import WRITE_EVENT

# Which of Python's audit events act on the world, and how to say each in a sentence.


_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_SINKS = (os.devnull, "/dev/stdout", "/dev/stderr", "/dev/tty")

Describe = Callable[..., str | None]
"""Takes an event's arguments. Gives what the code does, or None if that is harmless."""


def _address(address: Any) -> str:
    if isinstance(address, tuple):
        return ":".join(_address(part) for part in address[:2] if part is not None)
    return address.decode(errors="replace") if isinstance(address, bytes) else str(address)


def _connects(_socket: object, address: Any = None, *_rest: object) -> str:
    return f"connects to {_address(address)}"


def _sends_to(sock: socket.socket, *arguments: Any) -> str | None:
    """The address is the last argument. Without one, the socket is connected."""
    address = arguments[-1] if arguments else None
    return _uses(sock) if address is None else f"sends to {_address(address)}"


def _uses(sock: socket.socket, *_rest: object) -> str | None:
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


_NETWORK: dict[str, Describe] = {
    "socket.connect": _connects,
    "socket.sendto": _sends_to,
    "socket.sendmsg": _sends_to,
    "socket.getaddrinfo": _looks_up,
    "socket.gethostbyname": _looks_up,
    "socket.gethostbyaddr": _looks_up,
    "socket.getnameinfo": _looks_up,
}

_MACHINE: dict[str, Describe] = {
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

_ONLINE = frozenset({"socket.bind", "os.kill", "os.killpg"})
"""Beside the network, what a live effect may do. It may have to end a program that it began."""


class _FileRules:
    """The file events of one replay. What it makes with `tempfile` is its own to change."""

    def __init__(self, own: Iterable[Path]) -> None:
        # The first `gettempdir` writes a file, so it must not be left to the guarded code.
        self._temporary, self._own = Path(tempfile.gettempdir()).resolve(), set(own)

    def reserve(self, path: Any) -> None:
        if (entry := _entry(path)).parent == self._temporary:
            self._own.add(entry)

    def open(self, path: Any, _mode: object, flags: int) -> str | None:
        if not flags & _WRITING or path in _SINKS or _is_directory(path):
            return None  # `tempfile` opens a directory, to make a file that has no name.
        return self._act("writes", path, follows_links=True)

    def is_own(self, path: Any) -> bool:
        """Whether the file that it names or links to is."""
        return self._holds(_real(path))

    def _holds(self, entry: Path) -> bool:
        return not self._own.isdisjoint([entry, *entry.parents])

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
        is_own = self.is_own(path) if follows_links else self._holds(_entry(path))
        return None if is_own else f"{verb} {os.fsdecode(path)!r}"


_FILES: dict[str, Describe] = {
    "tempfile.mkstemp": _FileRules.reserve,
    "tempfile.mkdtemp": _FileRules.reserve,
    "open": _FileRules.open,
    "sqlite3.connect": _FileRules.open_database,
    "os.mkdir": _FileRules.make_directory,
    "os.rename": _FileRules.move,
    "os.link": _FileRules.move,
    "os.symlink": _FileRules.link,
    **dict.fromkeys(["os.remove", "os.rmdir", "shutil.rmtree"], _FileRules.delete),
    **dict.fromkeys(["os.truncate", "os.chmod", "os.chown", "os.utime"], _FileRules.change),
    **dict.fromkeys(["os.chflags", "os.setxattr", "os.removexattr"], _FileRules.change),
}


def _real(path: Any) -> Path:
    return Path(os.path.realpath(os.fsdecode(path)))


def _entry(path: Any) -> Path:
    """The absolute path of the name itself, even if it is a link."""
    named = Path(os.fsdecode(path))
    return Path(os.path.normpath(Path(os.path.realpath(named.parent), named.name)))


def _is_directory(path: Any) -> bool:
    return not isinstance(path, int) and os.path.isdir(path)  # noqa: PTH112 - takes bytes too


# The guard, and how it follows the code into threads, pools and tasks.


LEFT_RUNNING_WAIT_S = 2.0
_POLL_S = 0.005
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_POOLS = ("concurrent.futures.", "multiprocessing.", "eventgraph.engine.")
"""Their threads serve any caller, so their jobs are guarded instead."""

Function = Callable[..., Any]
Line = tuple[str, int]


class RefusedInReplay(PermissionError):
    """An `OSError`, so that libraries close what they had opened."""


class _RefusedAgain(BaseException):
    """Not an `Exception`, so that it ends a loop which retries until the server answers."""


class OfflineGuard:
    """What the user's code tried to do in one replay."""

    def __init__(self, workspaces: Path | None = None) -> None:
        """`workspaces` is where a guarded engine makes its thread's folder, which may change."""
        with _installing:
            _install()
        self.workspaces = workspaces
        self.files = _FileRules([workspaces] if workspaces else [])
        self.refused: Divergence | None = None
        """The first refusal. It is kept here, since the code may catch the exception."""
        self.started: dict[Callable[[], bool], _Watch] = {}
        """Threads and pool jobs, each by a function that tells whether it has ended."""

    @contextmanager
    def at(self, place: ReplayPlace) -> Iterator[None]:
        """Guard the block. After a refusal, whatever the block raises is only its consequence."""
        token = _watch.set(_Watch(self, place))
        try:
            yield
        except BaseException as error:
            if not self.refused or isinstance(error, KeyboardInterrupt):
                raise
        finally:
            _watch.reset(token)
            self._forget_ended()

    @staticmethod
    @contextmanager
    def lifted() -> Iterator[None]:
        """For a call that an experiment runs live, and that is known to harm no file."""
        token = _watch.set(None)
        try:
            yield
        finally:
            _watch.reset(token)

    @staticmethod
    @contextmanager
    def online(folder: str | None) -> Iterator[None]:
        """For a user's repeatable function, which an experiment calls with values that it made up.

        It may use the network, and run a program in a temporary folder. Outside the thread's
        `folder`, it may use databases and append to a file as a trace does. It may change no other
        file or log.
        """
        watch = _watch.get()
        token = _watch.set(watch and replace(watch, is_online=True, folder=folder))
        try:
            yield
        finally:
            _watch.reset(token)

    def permits(self, act: str, line: Line | None, *, by_user: bool) -> bool:
        """Whether the act may happen all the same. It is `by_user` unless eventgraph makes it."""
        return False

    def left_running(self) -> list[str]:
        """Wait a little for what the code started and did not wait for. Says what still runs."""
        deadline = time.monotonic() + LEFT_RUNNING_WAIT_S
        while self.started and not self.refused and time.monotonic() < deadline:
            time.sleep(_POLL_S)
            self._forget_ended()
        watches = self.started.copy().values()
        notes = (f"{w.place.where}: the rest of a thread that it left running." for w in watches)
        return list(dict.fromkeys(notes))

    def _forget_ended(self) -> None:
        for has_ended in self.started.copy():
            if has_ended():
                del self.started[has_ended]


@dataclass(frozen=True)
class _Watch:
    """Marks code as guarded, and says for which task of which replay."""

    guard: OfflineGuard
    place: ReplayPlace
    origin: Line | None = None
    """The user's line that started this thread, job or task, whose own stack may have none."""
    is_online: bool = False
    folder: str | None = None
    """`OfflineGuard.online` sets `is_online` and `folder`."""

    def lets_through(self, event: str, arguments: tuple[Any, ...]) -> bool:
        """Whether code that is online may do what this audit event announces."""
        match event, arguments:
            case "open", (str() | bytes() | os.PathLike() as path, _, flags):
                may_rewrite = flags & (os.O_TRUNC | os.O_RDWR)  # As with "a+" and `truncate`.
                return bool(flags & os.O_APPEND and not (may_rewrite or self._is_in_folder(path)))
            case "sqlite3.connect", (database,):
                name = os.fsdecode(database)
                path = unquote(urlsplit(name).path) if name.startswith("file:") else name
                return not self._is_in_folder(path)
            case "subprocess.Popen", (_, _, cwd, _):
                return cwd is not None and self.guard.files.is_own(cwd)
        return event in _NETWORK or event in _ONLINE

    def _is_in_folder(self, path: Any) -> bool:
        return bool(self.folder and _real(path).is_relative_to(_real(self.folder)))

    def handed_on(self) -> "_Watch":
        return replace(self, origin=self.line())

    def line(self) -> Line | None:
        """The user's line that is running. In an installed program, the outermost frame's."""
        frames, origin = list(_stack()), _this_thread.origin or self.origin
        found = next(filter(_is_users, frames), None)
        if found is None and origin is None:
            found = next((each for each in reversed(frames) if _is_installed(each)), None)
        return (found.f_code.co_filename, found.f_lineno) if found else origin

    def refuse(self, act: str) -> NoReturn:
        line = self.line()
        at = f", at {line[0]}:{line[1]}" if line else ""
        summary = (
            f"it {act} in a repeatable effect{at}. An experiment leaves your files and logs alone."
            if self.is_online
            else f"it {act} outside an effect{at}. "
            "A replay refuses that. Do it in a node's `ctx.effect`."
        )
        message = f"At {self.place.where}: {summary}"
        if self.guard.refused:
            raise _RefusedAgain(message)
        error, source = RefusedInReplay(message), line and linecache.getline(*line).strip()
        self.guard.refused = Divergence(
            **vars(self.place),
            kind="offline",
            summary=summary,
            recorded=UNSET,
            replayed=source or UNSET,
            error=error,
        )
        raise error


class _ThisThread(threading.local):
    is_collecting = False
    origin: Line | None = None
    """The origin of the thread's job. `asyncio.to_thread` brings a context with an older one."""


_watch: ContextVar[_Watch | None] = ContextVar("replay", default=None)
_installing = threading.Lock()
_this_thread = _ThisThread()


def new_loop() -> asyncio.AbstractEventLoop:
    """An event loop whose tasks know which of the user's lines started them."""

    def create_task(loop: Any, coroutine: Any, context: Any = None, **options: Any) -> Any:
        if context is None and (watch := _watch.get()):
            context = copy_context()
            context.run(_watch.set, watch.handed_on())
        return asyncio.Task(coroutine, loop=loop, context=context, **options)

    loop = asyncio.new_event_loop()
    loop.set_task_factory(create_task)
    return loop


def _stack() -> Iterator[FrameType]:
    """The frames of the guarded code, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if (module := _module(frame)) != __name__:
            if module.startswith("eventgraph.debug.replaying."):
                return
            yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_ours(frame: FrameType) -> bool:
    package, _, rest = _module(frame).partition(".")
    return package == "eventgraph" and not rest.startswith("examples")


def _is_installed(frame: FrameType) -> bool:
    return _is_installed_file(frame.f_code.co_filename) and not _is_ours(frame)


def _is_users(frame: FrameType) -> bool:
    return is_users_file(frame.f_code.co_filename) and not _is_ours(frame)


def is_users_file(file: str) -> bool:
    """Whether it is neither Python's own nor of an installed package."""
    return not (file.startswith((_STANDARD_LIBRARY, "<frozen ")) or _is_installed_file(file))


def _is_installed_file(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file


def _is_excused(event: str) -> bool:
    """Whether a library acts for itself here, and not for the user's code."""
    if _this_thread.is_collecting:  # The garbage collector finalizes objects of the whole process.
        return True
    for frame in takewhile(lambda frame: not _is_users(frame), _stack()):
        module, code = _module(frame), frame.f_code
        if module.startswith("eventgraph.log.") and event != WRITE_EVENT:
            return True
        # An import writes bytecode, and many libraries probe the machine as they load.
        if code.co_filename.startswith("<frozen importlib") and event not in _NETWORK:
            return True
        if event in _FILES and (
            (module.partition(".")[0], code.co_name) == ("logging", "emit")
            # `rmtree` was judged by its root. The names below are relative to descriptors.
            or (module == "shutil" and code.co_name.startswith("_rmtree"))
        ):
            return True
    return False


def _keeps_workspace(watch: _Watch, event: str) -> bool:
    """Whether a guarded engine tends its folder, by names that are relative to descriptors."""
    if not (watch.guard.workspaces and event in _FILES):
        return False
    frames = takewhile(lambda frame: not _is_users(frame), _stack())
    return any(_module(frame).startswith("eventgraph.workspace.") for frame in frames)


def _judge(watch: _Watch, event: str, act: str | None, arguments: tuple[Any, ...] = ()) -> None:
    if watch.is_online and watch.lets_through(event, arguments):
        return
    if act and not (_is_excused(event) or _keeps_workspace(watch, event)):
        actor = next((frame for frame in _stack() if _is_users(frame) or _is_ours(frame)), None)
        if not watch.guard.permits(act, watch.line(), by_user=bool(actor and _is_users(actor))):
            watch.refuse(act)


def _on_audit_event(watch: _Watch, event: str, arguments: tuple[Any, ...]) -> None:
    if event == WRITE_EVENT:
        _judge(watch, event, "writes to a log")
    elif event in _FILES:
        _judge(watch, event, _FILES[event](watch.guard.files, *arguments), arguments)
    else:
        _judge(watch, event, (_NETWORK.get(event) or _MACHINE[event])(*arguments), arguments)


_STARTING = ("threading", "eventgraph.engine.current")
"""The modules whose frames may lie between a call of `Thread.start` and its guard."""


def _start_thread(watch: _Watch, start: Function, thread: Any) -> None:
    """The thread stays guarded for its whole life, which may be longer than the replay's."""
    starter = next((name for name in map(_module, _stack()) if name not in _STARTING), "")
    is_followed = not (starter.startswith(_POOLS) or _is_excused("thread"))
    if is_followed:
        thread.run = partial(_run_aside, watch.handed_on(), thread.run)
    start(thread)
    if is_followed:
        watch.guard.started[lambda: not thread.is_alive()] = watch


def _run_job(watch: _Watch, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    token, outer = _watch.set(watch), _this_thread.origin
    _this_thread.origin = watch.origin
    try:
        return function(*args, **kwargs)
    except _RefusedAgain as error:  # It would end a thread of a `multiprocessing` pool.
        raise RefusedInReplay(*error.args) from None
    finally:
        _this_thread.origin = outer
        _watch.reset(token)


def _run_aside(watch: _Watch, function: Function, /, *args: Any) -> None:
    """For a function that has no caller to raise to. The replay may be over, so it prints."""
    try:
        _run_job(watch, function, *args)
    except Exception as error:
        if not watch.guard.refused:
            raise
        print(f"A thread of a replay ended on {error!r}", file=sys.stderr)


def _submit(watch: _Watch, method: Function, pool: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a method of a thread pool or a future, with the functions that it takes guarded."""
    bound, watch = inspect.signature(method).bind(pool, *args, **kwargs), watch.handed_on()
    for name, function in bound.arguments.items():
        if name in ("fn", "func", "callback", "error_callback", "initializer") and function:
            is_job = name in ("fn", "func") and method.__name__ != "add_done_callback"
            bound.arguments[name] = partial(_run_job if is_job else _run_aside, watch, function)
    pending = method(*bound.args, **bound.kwargs)
    if has_ended := getattr(pending, "done", None) or getattr(pending, "ready", None):
        watch.guard.started[has_ended] = watch
    return pending


def _submit_to_pool(watch: _Watch, method: Function, pool: Any, /, *args: Any, **kw: Any) -> Any:
    if not isinstance(pool, import_module("multiprocessing.pool").ThreadPool):
        _judge(watch, "os.fork", "gives work to another process")
        return method(pool, *args, **kw)
    return _submit(watch, method, pool, *args, **kw)


def _judged_as(event: str, act: Describe | str) -> Function:
    """For a method that is to be judged as if it raised this audit event."""

    def call(watch: _Watch, method: Function, /, *args: Any, **kwargs: Any) -> Any:
        _judge(watch, event, act if isinstance(act, str) else act(*args))
        return method(*args, **kwargs)

    return call


_uses_socket = _judged_as("socket.sendmsg", _uses)
_uses_postgres = _judged_as("socket.connect", "uses a PostgreSQL server")
_WRAPPED: list[tuple[str, str, Function]] = [
    # These resolve a host's name before they raise their audit event.
    ("socket.socket", "connect connect_ex", _judged_as("socket.connect", _connects)),
    ("socket.socket", "sendto", _judged_as("socket.sendto", _sends_to)),
    ("socket.socket", "send sendall sendfile accept", _uses_socket),
    ("socket.socket", "recv recv_into recvfrom recvfrom_into recvmsg recvmsg_into", _uses_socket),
    ("ssl.SSLSocket", "send write read", _uses_socket),
    ("psycopg.Connection", "_get_connection_params wait", _uses_postgres),
    ("psycopg.AsyncConnection", "_get_connection_params wait", _uses_postgres),
    ("multiprocessing.process.BaseProcess", "start", _judged_as("os.fork", "starts a process")),
    (
        "concurrent.futures.ProcessPoolExecutor",
        "submit",
        _judged_as("os.fork", "gives work to another process"),
    ),
    ("threading.Thread", "start", _start_thread),
    ("concurrent.futures.ThreadPoolExecutor", "__init__ submit", _submit),
    ("concurrent.futures.Future", "add_done_callback", _submit),
    ("multiprocessing.pool.ThreadPool", "__init__", _submit),
    ("multiprocessing.pool.Pool", "apply_async imap imap_unordered", _submit_to_pool),
    ("multiprocessing.pool.Pool", "map map_async starmap starmap_async", _submit_to_pool),
]


def _wrap(owner: type, name: str, guarded: Function) -> None:
    found, current = inspect.getattr_static(owner, name), _watch.get
    method = found.__func__ if isinstance(found, classmethod) else found

    @wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if watch := current():
            return guarded(watch, method, *args, **kwargs)
        return method(*args, **kwargs)

    setattr(owner, name, classmethod(wrapper) if isinstance(found, classmethod) else wrapper)


@cache
def _install() -> None:
    """The hooks hold what they need, since Python empties this module before it stops them."""
    platform.platform()  # SDKs ask for it, and only its first call starts a program.
    events = {*_NETWORK, *_MACHINE, *_FILES, WRITE_EVENT}
    current, here = _watch.get, _this_thread

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in events and (watch := current()):
            _on_audit_event(watch, event, arguments)

    def note_collection(phase: str, _info: object) -> None:
        here.is_collecting = phase == "start"

    for path, names, guarded in _WRAPPED:
        module, _, owner = path.rpartition(".")
        for name in names.split():
            with suppress(ImportError, AttributeError):  # psycopg and ssl are optional.
                _wrap(getattr(import_module(module), owner), name, guarded)
    gc.callbacks.append(note_collection)
    sys.addaudithook(hook)
