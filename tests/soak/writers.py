"""The processes of the storm: writers that compete for the same threads, a reader, and upkeep."""

import fcntl
import os
import random
import signal
import time
from contextlib import contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from pathlib import Path

import eventgraph as eg
from eventgraph import END, START, Channel, Command, Engine, Graph, Log, Send
from eventgraph.cli.running import cancel_on_signal
from eventgraph.debug import backup, prune, verify

ROUNDS, PARTS, OPEN_THREADS = 3, 2, 12
EXPECTED = [
    f"{round}.{name}"
    for round in range(ROUNDS)
    for name in ["split", *(f"part{n}" for n in range(PARTS)), "pay"]
]
_PAGE = random.Random(0).randbytes(20_000)


def page(round):
    """Large values that all threads share. From round to round, the text changes a little."""
    return {"image": _PAGE, "text": f"{_PAGE[:5000].hex()} {round} {_PAGE[5000:9000].hex()}"}


def mark(path, line):
    with path.open("a") as file:
        file.write(f"{line}\n")


def marks(folder, thread):
    """(task or payment, process id) for each time that one was done."""
    path = folder / "marks" / thread
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


@contextmanager
def working(ctx, task):
    """The lock is the storm's own, and so does not depend on the log's."""
    path = ctx.context / "marks" / ctx.thread
    with Path(f"{path}.{task}").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            mark(ctx.context / "faults", f"thread {ctx.thread} has two runners in {task}")
        time.sleep(0.002)
        yield
    mark(path, f"{task} {os.getpid()}")


def split(state, ctx):
    with working(ctx, task := f"{state['round']}.split"):
        sends = [Send("part", {"part": n}) for n in range(PARTS)]
        return Command(update={"done": [task], "page": page(state["round"])}, sends=sends)


def part(state, ctx):
    with working(ctx, task := f"{state['round']}.part{state['part']}"):
        return {"done": [task], "bulk": os.urandom(1000 + 2000 * state["part"]).hex()}


def pay(state, ctx):
    def transfer(payment):
        mark(ctx.context / "marks" / ctx.thread, f"{payment} {os.getpid()}")

    if state["round"] == 1:
        ctx.interrupt("go on?")
    with working(ctx, task := f"{state['round']}.pay"):
        ctx.effect("transfer", transfer, f"payment{state['round']}")
        return {"done": [task], "round": 1}


GRAPH = Graph(
    {
        "round": Channel(int, reducer=eg.add, initial=0),
        "done": Channel(reducer=eg.append),
        "part": Channel(),
        "page": Channel(),
        "bulk": Channel(reducer=eg.overwrite),
    },
    name="storm",
)
for node in (split, part, pay):
    GRAPH.add_node(node.__name__, node)
GRAPH.add_edge(START, "split")
GRAPH.add_edge("split", "pay")
GRAPH.add_conditional_edges("pay", lambda state: "split" if state["round"] < ROUNDS else END)


def finish(engine, folder, thread, **options):
    result = engine.ensure(thread=thread, context=folder, **options)
    while result.interrupted:
        answers = {each.id: _answer(folder, thread, each) for each in result.interrupts}
        result = engine.resume(thread, answers=answers, context=folder, **options)
    mark(folder / "acknowledged", thread)


def _answer(folder, thread, question):
    if question.kind == "question":
        return True
    (payment,) = question.value["arguments"]["args"]
    return {"result": None} if payment in dict(marks(folder, thread)) else "retry"


def write(folder, path, tally):
    """Until it is stopped. `tally` has each lane's next thread, and counts `ThreadBusy` last."""
    rng = random.Random(os.getpid())
    # As the command line does, or as a program does that knows nothing of signals.
    handling = cancel_on_signal() if rng.random() < 0.5 else nullcontext()
    with _reporting(folder), handling as control, Engine(GRAPH, path) as engine:
        while not (control and control.cancelled):
            lane = rng.randrange(OPEN_THREADS)
            number = tally[lane]
            try:
                finish(engine, folder, f"t{lane}-{number}", control=control)
                tally[lane] = number + 1
            except (eg.ThreadBusy, eg.InvalidResume):
                tally[-1] += 1
                time.sleep(0.005)


def read(folder, path):
    """Opens the log again and again. Whatever it is shown must be a state that a run passes."""
    with _reporting(folder):
        while True:
            with Log(path, readonly=True) as log:
                log.inbox()
                for info in log.threads(limit=5):
                    with suppress(eg.UnknownThread):  # It has been pruned.
                        check(log.state(info.thread).values)
            time.sleep(0.05)


def check(values):
    done = values["done"]
    assert done == EXPECTED[: len(done)], done
    assert not done or values["page"] == page(int(done[-1][0])), f"the page is wrong at {done[-1]}"


def keep_up(folder, path, tally):
    """Prunes threads that share the writers' values, and backs up. `tally` counts the rounds."""
    with _reporting(folder), Engine(GRAPH, path) as engine:
        while True:
            engine.submit({"bulk": [page(tally.value % ROUNDS), os.urandom(50_000)]})
            backup(engine.log, folder / "backup.db", overwrite=True)
            prune_doomed(engine.log)
            with Log(folder / "backup.db", readonly=True) as copy:
                for info in copy.threads(limit=5):
                    check(copy.state(info.thread).values)
                if tally.value % 10 == 0:
                    assert not (problems := verify(copy).problems), problems
            tally.value += 1
            time.sleep(0.2)


def prune_doomed(log):
    prune(log, before=datetime(3000, 1, 1, tzinfo=UTC), statuses=["submitted"])


@contextmanager
def _reporting(folder):
    try:
        with suppress(KeyboardInterrupt, eg.RunCancelled):
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            yield
    except Exception as error:
        mark(folder / "faults", repr(error))
        raise
