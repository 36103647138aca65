"""Running code in a child process that has little memory and processor time."""

import subprocess
import sys
from pathlib import Path

_CAPS = """
import resource
resource.setrlimit(resource.RLIMIT_AS, ({memory},) * 2)
resource.setrlimit(resource.RLIMIT_CPU, ({cpu_s},) * 2)
"""


def run_capped(code, *args, memory_mib, cpu_s):
    """The lines that `code` prints. It fails the test by raising or by passing a cap."""
    caps = _CAPS.format(memory=memory_mib * 2**20, cpu_s=cpu_s)
    done = subprocess.run(
        [sys.executable, "-c", caps + code, *map(str, args)],
        cwd=Path(__file__).parent.parent,
        env={"MALLOC_ARENA_MAX": "1"},  # Else glibc reserves 64 MiB of addresses for each thread.
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout.splitlines()
