"""The real command, in a child process."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.processes import running

COMMAND = [sys.executable, "-P", "-m", "eventgraph"]


class Shell:
    """Runs `eventgraph` in one folder."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {k: v for k, v in os.environ.items() if k not in ("EVENTGRAPH_DB", "NO_COLOR")}
        self.env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

    def __call__(self, *args, exits=0, stdin=b""):
        return self._run([*COMMAND, *args], exits, stdin)

    def paste(self, line, *, exits=0):
        return self._run(["bash", "-c", line], exits, b"")

    def json(self, *args, **options):
        (data,) = self.lines(*args, **options)
        return data

    def lines(self, name, *args, **options):
        done = self(name, "--json", *args, **options)
        assert done.stdout.isascii()
        return [json.loads(line) for line in done.stdout.splitlines()]

    def start(self, *args, **streams):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
        command = [*COMMAND, *args]
        return running(command, cwd=self.folder, env=self.env, text=True, **streams)

    def on_terminal(self, *args, cue=None, then=None):
        """All that a pseudo-terminal receives. `then` is called once `cue` has been drawn."""
        self.env |= {"TERM": "xterm", "COLUMNS": "100"}
        screen, terminal = os.openpty()
        seen = b""
        with (
            os.fdopen(screen, "rb", 0) as reader,
            self.start(*args, stdout=terminal, stderr=terminal),
        ):
            os.close(terminal)
            with suppress(OSError):  # Linux ends a terminal with EIO.
                while chunk := reader.read(4096):
                    seen += chunk
                    if cue and cue.encode() in seen:
                        cue = None
                        then()
        return seen.decode()

    def _run(self, command, exits, stdin):
        done = subprocess.run(
            command, cwd=self.folder, env=self.env, input=stdin, capture_output=True, timeout=120
        )
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        assert done.returncode == exits, done.stdout + done.stderr
        assert exits == 1 or "Traceback" not in done.stderr
        return done


def next_command(done):
    line = done.stderr.splitlines()[-1].strip()
    assert line.startswith("eventgraph "), done.stderr
    return line
