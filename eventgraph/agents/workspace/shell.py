"""Running a shell command so that nothing of it outlives the call.

Each command runs under `supervisor.py`, which ends the command's processes however this process
ends. They also carry the marks of the call and of the folder. If the supervisor itself was killed,
or cannot adopt orphans, as on macOS, `end_marked` finds them by those.
"""

import os
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import monotonic
from uuid import uuid4

from eventgraph.agents.tools import ToolError
from eventgraph.workflows.signatures import HIDDEN
from eventgraph.workspace.processes import end_marked, mark_of

_HEAD_BYTES = 6_000
_TAIL_BYTES = 14_000
"""The end of a long output says more than its start: that is where the summary and errors are."""
_POLL_S = 0.05
_ENDING_S_MAX = 5

_SECRET_NAME = re.compile(
    r"(?i)(KEY|TOKEN|SECRET|PASS(WORD|WD|PHRASE)?|_PWD|_PAT|CREDENTIALS?|AUTH|COOKIE)(_?\d+)?$"
    r"|SECRET_KEY_"
)
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/\s]+)@")
_SECRET_CHARS_MIN = 12
"""A shorter value, such as the password "postgres", is in outputs by coincidence."""


def run_command(
    command: str, folder: Path, timeout_s: float, is_cancelled: Callable[[], bool]
) -> str:
    """The command's output and exit status. Raises `ToolError` if it had to be stopped."""
    mark = mark_of(folder, uuid4().hex)
    supervisor = _start(command, folder, mark)
    assert supervisor.stdout
    assert supervisor.stderr
    with supervisor:
        output = _Output(supervisor.stdout.fileno())
        try:
            stopped = _wait(supervisor, timeout_s, is_cancelled)
        finally:
            _end(supervisor, mark)
        status, text = supervisor.stderr.read().decode(errors="replace"), output.text()
    if stopped or not status.removeprefix("-").isdigit():
        why = stopped or "was killed"
        raise ToolError(f"{text}The command {why}, and all its processes have been ended.")
    return f"{text}(Exit status {status}.)"


def _start(command: str, folder: Path, mark: str) -> subprocess.Popen[bytes]:
    script, marks = Path(__file__).with_name("supervisor.py"), [mark, mark_of(folder)]
    try:
        return subprocess.Popen(
            [sys.executable, "-I", "-S", script, command, str(os.getpid()), *marks],
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # It has no terminal to read a password from, or to write to.
        )
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise ToolError(f"The command could not be started: {reason}.") from None


def _wait(
    supervisor: subprocess.Popen[bytes], timeout_s: float, is_cancelled: Callable[[], bool]
) -> str:
    """Why the command must be stopped, or nothing once it has ended."""
    deadline = monotonic() + timeout_s
    while not is_cancelled():
        with suppress(subprocess.TimeoutExpired):
            supervisor.wait(_POLL_S)
            return ""
        if monotonic() >= deadline:
            return f"timed out after {timeout_s:g} s"
    return "was cancelled before its end"


def _end(supervisor: subprocess.Popen[bytes], mark: str) -> None:
    assert supervisor.stdin
    supervisor.stdin.close()
    try:
        with suppress(subprocess.TimeoutExpired):
            supervisor.wait(_ENDING_S_MAX)
    finally:
        supervisor.kill()
        end_marked(mark)


def _secrets() -> list[bytes]:
    """The credentials in the environment, longest first. A path to one is none."""
    found = set()
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and not os.path.exists(value):  # noqa: PTH110 - never raises
            found.add(value.strip())
        found.update(_URL_PASSWORD.findall(value))
    secrets = (os.fsencode(each) for each in found if len(each) >= _SECRET_CHARS_MIN)
    return sorted(secrets, key=len, reverse=True)


def _hiding(secrets: list[bytes], chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The end of each chunk is held back, since a secret may go on in the next."""
    held, held_max = b"", max(map(len, secrets), default=0)
    for chunk in chunks:
        held += chunk
        for secret in secrets:
            held = held.replace(secret, HIDDEN.encode())
        ready = max(len(held) - held_max, 0)
        yield held[:ready]
        held = held[ready:]
    yield held


class _Output:
    """The start and the end of all that comes from a pipe, which an OS thread keeps draining."""

    def __init__(self, pipe: int) -> None:
        self._kept, self._dropped = bytearray(), 0
        self._secrets = _secrets()
        self._reader = threading.Thread(target=self._drain, args=[os.dup(pipe)], daemon=True)
        self._reader.start()

    def _drain(self, pipe: int) -> None:
        with open(pipe, "rb", buffering=0) as file:
            for chunk in _hiding(self._secrets, iter(partial(file.read, 2**16), b"")):
                self._kept += chunk
                if (excess := len(self._kept) - _HEAD_BYTES - _TAIL_BYTES) > 0:
                    del self._kept[_HEAD_BYTES : _HEAD_BYTES + excess]
                    self._dropped += excess

    def text(self) -> str:
        """As whole lines. A process that could not be killed may still hold the pipe."""
        self._reader.join(_ENDING_S_MAX)
        gap = f"\n({self._dropped:,} bytes are left out.)\n".encode() if self._dropped else b""
        data = self._kept[:_HEAD_BYTES] + gap + self._kept[_HEAD_BYTES:]
        text = data.decode(errors="replace").replace("\0", "\ufffd")
        return f"{text}\n" if text and not text.endswith("\n") else text
