"""Taking a thread to its end whatever has become of it, and killing that at any commit.

A *life* is a function `(location, thread, folder, *args)` at the top of a test module, which starts
the thread if it is new, and takes it to its end. So it is both what is killed and what recovers.
"""

import json
import os
import signal
import sys
import traceback
from importlib import import_module
from itertools import count
from pathlib import Path

import pytest

import eventgraph
from eventgraph import Log, debug
from tests.processes import calling, die
from tests.stores import store_of

SWEEPS = [
    pytest.param(store, None, marks=pytest.mark.long, id=f"{store}-everywhere")
    for store in ("sqlite", "postgres")
]


def with_kills(moment):
    """One kill on SQLite for `make test`, and one at each moment on each store for the long run."""
    cases = [pytest.param("sqlite", [moment], id="once"), *SWEEPS]
    return pytest.mark.parametrize(("location", "moments"), cases, indirect=["location"])


@eventgraph.step
def pay(folder: str) -> str:
    """The act that must never happen twice."""
    with (Path(folder) / "payments").open("a") as file:
        print(eventgraph.current_context().thread.partition("/")[0], file=file)
    return "paid"


def payments(folder, thread):
    file = Path(folder) / "payments"
    return file.read_text().split().count(thread) if file.exists() else 0


def answer_to(question, folder):
    """As a person would, who looks at the bank before settling a payment that is in doubt."""
    if not (isinstance(question.value, dict) and "effect" in question.value):
        return True
    return {"result": "paid"} if payments(folder, question.thread) else "retry"


def finish(engine, thread, folder, input=None, *, mail=(), **options):
    """Gives the last state. Each `(topic, value)` of `mail` is sent when the thread waits."""
    if not engine.log.threads(name_contains=thread):
        engine.run(input, thread=thread, park=True, **options)
    for _ in range(20):
        state = engine.state(thread)
        if state.status in ("completed", "failed"):
            return state
        if state.status == "crashed":
            engine.recover(thread, park=True)
        elif state.interrupts:
            question = state.interrupts[0]
            engine.resume(question, answer_to(question, folder), park=True)
        else:
            for number, (topic, value) in enumerate(mail):
                if topic in state.awaits and engine.log.send(thread, value, topic, key=str(number)):
                    break
            engine.resume(thread, park=True)
    raise AssertionError(f"The thread does not end: {state}")


def killed_lives(life, location, folder, moments, *args):
    """Yields the name of a thread for each moment, once it has been killed there and has ended.

    Moment 2n is just before commit n, of the thread or of any other, and 2n + 1 just after it.
    None stands for every moment. At the given ones, or else at each third, a fork is killed too,
    which starts from the input of the thread that has just ended.
    """

    def dies(thread):
        call = [location, thread, str(folder), *args]
        print(json.dumps([moment, call]), file=killer.stdin, flush=True)
        status = int(killer.stdout.readline())
        assert status == -signal.SIGKILL or (status == 0 and not moments and moment > 10)
        life(*call)
        return bool(status)

    with calling(_kill_on_request, life.__module__, life.__name__) as killer:
        for moment in moments or count():
            if not dies(thread := f"t{moment}-"):
                return
            yield thread
            if moments or moment % 3 == 0:
                with Log(location) as log:
                    fork = log.fork(thread, at=0, to=f"fork{moment}-").thread
                dies(fork)
                yield fork


def _kill_on_request(module, name):
    """It imports the libraries once, has no threads, and forks a process for each kill."""
    life = getattr(import_module(module), name)
    for line in sys.stdin:
        moment, call = json.loads(line)
        if not (pid := os.fork()):
            try:
                _die_at(moment, call[0])
                life(*call)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


def _die_at(moment, location):
    with Log(location) as log:
        kind = type(store_of(log))
    append, moments = kind.append, count()

    def dying(*arguments):
        if next(moments) == moment:
            die()
        result = append(*arguments)
        if next(moments) == moment:
            die()
        return result

    kind.append = dying


def forks_of(log, thread, **options):
    """Yields a fork at each step."""
    for step in log.history(thread):
        yield log.fork(thread, at=step.step, **options).thread


def assert_replays(graph, log, thread):
    report = debug.replay(graph, log, thread)
    assert report.ok, report.divergence
    assert not report.failure
