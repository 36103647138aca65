"""The installed command in a pseudo-terminal."""

import fcntl
import os
import re
import select
import struct
import subprocess
import sys
import termios
import time
from pathlib import Path

TIMEOUT_S = 60
_STYLE = re.compile(rb"\x1b\[[0-9;]*m")


class Terminal:
    def __init__(self, *arguments, size=(120, 30)):
        self._screen, child = os.openpty()
        columns, rows = size
        fcntl.ioctl(child, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
        environment = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")}
        self.process = subprocess.Popen(
            [Path(sys.executable).with_name("eventgraph"), *map(str, arguments)],
            stdin=child,
            stdout=child,
            stderr=child,
            env=environment | {"TERM": "xterm-256color", "PYTHONUTF8": "1"},
            start_new_session=True,
        )
        os.close(child)
        self.output = bytearray()
        self._typed_at = 0

    def type(self, keys):
        self._typed_at = len(self.output)
        os.write(self._screen, keys.encode())

    def expect(self, *texts, timeout_s=TIMEOUT_S):
        """Read until each text has been drawn, in any style, since the last keys were typed."""
        deadline = time.monotonic() + timeout_s
        while not all(text.encode() in self._drawn() for text in texts):
            assert self.read(deadline), f"It ended without {texts}: {self._drawn()[-3000:]}"

    def quit(self):
        """Its exit status and its peak memory in MB."""
        self.type("q")
        deadline = time.monotonic() + TIMEOUT_S
        while self.read(deadline):
            pass
        _, status, usage = os.wait4(self.process.pid, 0)
        self.process.returncode = os.waitstatus_to_exitcode(status)
        return self.process.returncode, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)

    def hang_up(self):
        """Close the terminal under the command, and give its exit status."""
        with Path(os.devnull).open() as nothing:
            os.dup2(nothing.fileno(), self._screen)
        return self.process.wait(TIMEOUT_S)

    def _drawn(self):
        return _STYLE.sub(b"", self.output[self._typed_at :])

    def read(self, deadline):
        """Take in what there is. False once the command has ended."""
        left_s = deadline - time.monotonic()
        if left_s < 0 or not select.select([self._screen], [], [], left_s)[0]:
            latest = _STYLE.sub(b"", self.output[-30_000:])  # A soak gets here all the time.
            raise TimeoutError(latest[-3000:].decode(errors="replace"))
        try:
            data = os.read(self._screen, 1 << 16)
        except OSError:  # Linux's way of saying that the other end has closed.
            return False
        self.output += data
        return bool(data)

    def __enter__(self):
        return self

    def __exit__(self, *_error):
        self.process.kill()
        self.process.wait()
        os.close(self._screen)
