"""Child processes that tests kill, or that kill themselves.

A child calls one function from the top level of a module, which may be the test's own:

    def pay_and_die(db):
        Engine(chain(pay=lambda state: die()), db).run(thread="t")

    def test_a_killed_run_is_crashed(db):
        run_until_killed(pay_and_die, db)

The arguments travel as JSON, so a path arrives as text. The `spawn` fixture starts such a child
for a test that talks to it, or that picks the moment of the kill.
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parents[1]
_LIFE_S_MAX = 300


def die():
    """End this process at once, with no chance to clean up."""
    os.kill(os.getpid(), signal.SIGKILL)


@contextmanager
def running(command, **options):
    """A `Popen`, whose process is killed at the end of the block if it is still alive."""
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def calling(function, *args):
    """Like `running`, for a child that calls `function(*args)`. Its stdin and stdout are pipes."""
    call = json.dumps([function.__module__, function.__name__, args], default=os.fspath)
    command = [sys.executable, "-W", "ignore", "-m", "tests.processes", call]
    return running(command, cwd=ROOT, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def run_until_killed(function, *args, stdin=None):
    """Call `function(*args)` in a child, which must end by SIGKILL."""
    with calling(function, *args) as child:
        child.communicate(stdin, timeout=_LIFE_S_MAX)
    assert child.returncode == -signal.SIGKILL


if __name__ == "__main__":
    # A shell's background jobs inherit an ignored SIGINT, and tests send it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    module, name, arguments = json.loads(sys.argv[1])
    getattr(import_module(module), name)(*arguments)
