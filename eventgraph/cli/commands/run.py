"""`eventgraph run`."""

import encodings
import logging
import sys
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from eventgraph import Engine, InvalidResume, Log, Worker
from eventgraph.cli import arguments, output
from eventgraph.cli.arguments import (
    check_is_shared,
    files,
    import_graph,
    open_to_read,
    open_to_run,
    open_to_write,
    question_named,
    read_json,
    read_values,
    threads,
)
from eventgraph.cli.commands.read import browse, has_terminal
from eventgraph.cli.output import Exit
from eventgraph.cli.running import Runner, on_signal, wait_and_report
from eventgraph.cli.views import command_line, print_state, say_how_to_go_on
from eventgraph.debug.text import clock, safe_line
from eventgraph.engine.worker import DEFAULT_CONCURRENCY, DEFAULT_MAX_CRASHES, logger
from eventgraph.log.views import new_thread_id, plain_state_of
from eventgraph.log.waiting import question_for, store_answers


@click.command("run")
@click.argument("graph", shell_complete=files)
@click.option("--input", metavar="JSON|@FILE|-", help="An object of channel values.")
@click.option("--thread", metavar="ID", default=new_thread_id, help="Default: a new, random id.")
@arguments.max_steps
@arguments.renames
@arguments.db
@arguments.as_json
def run_command(
    graph: str,
    input: str | None,
    thread: str,
    max_steps: int | None,
    renames: dict[str, str],
    db: str,
    as_json: bool,
) -> None:
    """Start a new thread, or a further turn on a finished one.

    GRAPH is file.py:name or module:name.
    """
    values = read_values(input, "--input")
    with open_to_run(import_graph(graph), db, values, thread) as engine:
        stream = partial(engine.stream, values)
        Runner(engine, graph, thread, as_json).finish(stream, max_steps=max_steps, renames=renames)


@click.command("resume")
@click.argument("graph", shell_complete=files)
@click.argument("thread", shell_complete=threads)
@click.option("--answer", metavar="JSON|@FILE|-", help="The answer to an open question.")
@arguments.interrupt
@click.option("--update", metavar="JSON|@FILE|-", help="Channel values to write first.")
@arguments.max_steps
@arguments.renames
@arguments.db
@arguments.as_json
def resume_command(
    graph: str,
    thread: str,
    answer: str | None,
    interrupt: str | None,
    update: str | None,
    max_steps: int | None,
    renames: dict[str, str],
    db: str,
    as_json: bool,
) -> None:
    """Continue a paused thread, with an answer if it asked.

    GRAPH is file.py:name or module:name. THREAD:ID, as in t1:q12, names the question.
    """
    given = {"update": read_values(update, "--update"), **_answering(answer, interrupt)}
    with open_to_write(db) as log, Engine(import_graph(graph), log) as engine:
        runner = Runner(engine, graph, question_named(log, thread, interrupt).thread, as_json)
        stream = partial(engine.stream_resume, thread, **given)
        runner.finish(lambda thread, **run: stream(**run), max_steps=max_steps, renames=renames)


def _answering(answer: str | None, interrupt: str | None) -> dict[str, Any]:
    if answer is None:
        if interrupt is not None:
            raise click.UsageError("--interrupt needs --answer.")
        return {}
    value = read_json(answer, "--answer")
    return {"answer": value} if interrupt is None else {"answers": {interrupt: value}}


@click.command("recover")
@click.argument("graph", shell_complete=files)
@click.argument("thread", shell_complete=threads)
@click.option(
    "--fresh", metavar="KEY", multiple=True, help="Discard this effect's results. Repeatable."
)
@arguments.max_steps
@arguments.renames
@arguments.db
@arguments.as_json
def recover_command(
    graph: str,
    thread: str,
    fresh: tuple[str, ...],
    max_steps: int | None,
    renames: dict[str, str],
    db: str,
    as_json: bool,
) -> None:
    """Continue a failed, cancelled or crashed thread.

    No finished task runs again. GRAPH is file.py:name or module:name.
    """
    with open_to_write(db) as log, Engine(import_graph(graph), log) as engine:
        stream = partial(engine.stream_recover, fresh=fresh)
        Runner(engine, graph, thread, as_json).finish(stream, max_steps=max_steps, renames=renames)


@click.command("answer")
@click.argument("thread", shell_complete=threads)
@click.argument("answer")
@arguments.interrupt
@arguments.db
@arguments.as_json
def answer_command(thread: str, answer: str, interrupt: str | None, db: str, as_json: bool) -> None:
    """Record an answer for the thread's runner, a worker or the next resume.

    THREAD:ID, as in t1:q12, names the question. ANSWER is JSON, @FILE, or - for standard input.
    """
    value = read_json(answer, "ANSWER")
    with open_to_write(db) as log:
        target = question_named(log, thread, interrupt)
        replayed, status = log._threads.load(log._threads.lineage(target.thread))
        if (question := question_for(target, replayed.thread, value)) is None:
            message = f"Thread {target.thread!r} ({status}) has no open question."
            raise InvalidResume(message, thread=target.thread)
        stored = store_answers(log._threads, target.thread, {question: value}, bare=target.is_bare)
    state = plain_state_of(target.thread, *stored)
    print_state(state, as_json=as_json)
    say_how_to_go_on(state, db=db)


@click.command("fork")
@click.argument("thread", shell_complete=threads)
@arguments.at
@click.option("--to", metavar="ID", help="The new thread. Default: a random id.")
@click.option(
    "--experiment",
    is_flag=True,
    help="Reuse recorded results, and hold other unrepeatable effects.",
)
@arguments.effects
@arguments.db
@arguments.as_json
def fork_command(thread: str, db: str, as_json: bool, **how: Any) -> None:
    """Start a new thread from any point of this one's history.

    No node runs, and THREAD is unchanged. The fork asks before it runs an unrepeatable effect
    that THREAD has performed since that point.
    """
    with open_to_write(db) as log:
        state = log.fork(thread, **how)
    print_state(state, as_json=as_json)
    say_how_to_go_on(state, db=db)


@click.command("abandon")
@click.argument("graph", shell_complete=files)
@click.argument("thread", shell_complete=threads)
@arguments.db
@arguments.as_json
def abandon_command(graph: str, thread: str, db: str, as_json: bool) -> None:
    """Give up an unfinished run, so that a new one may follow.

    The uncommitted step is dropped. GRAPH is file.py:name or module:name.
    """
    with open_to_write(db) as log, Engine(import_graph(graph), log) as engine:
        abandoned = engine.abandon(thread)
        print_state(log.state(thread, at=abandoned.checkpoint_id), as_json=as_json)


@click.command("submit")
@click.argument("graph", shell_complete=files)
@click.option("--input", metavar="JSON|@FILE|-", help="An object of channel values.")
@click.option("--thread", metavar="ID", help="Default: a new, random id.")
@click.option("--wait", is_flag=True, help="Wait for a worker's result, and exit as `run` does.")
@arguments.renames
@arguments.db
@arguments.as_json
def submit_command(
    graph: str,
    input: str | None,
    thread: str | None,
    wait: bool,
    renames: dict[str, str],
    db: str,
    as_json: bool,
) -> None:
    """Log a run for a worker. No node runs.

    GRAPH is file.py:name or module:name.
    """
    check_is_shared(db)
    values = read_values(input, "--input")
    with open_to_run(import_graph(graph), db, values, thread) as engine:
        state = engine.submit(values, thread=thread, renames=renames)
        if wait:
            output.remark(f"Waiting for a worker to run thread {state.thread!r}.")
            wait_and_report(engine.log, state.thread, None, graph=graph, as_json=as_json)
        print_state(engine.log.state(state.thread, at=state.checkpoint_id), as_json=as_json)
        worker = command_line("worker", graph, db=engine.log.path)
        output.remark(f"To run it, unless a worker is running already:\n  {worker}")


@click.command("wait")
@click.argument("thread", shell_complete=threads)
@click.option("--timeout", type=float, metavar="SECONDS", help="Then exit 3. Default: no limit.")
@arguments.db
@arguments.as_json
def wait_command(thread: str, timeout: float | None, db: str, as_json: bool) -> None:
    """Wait until a thread ends, or waits for a person.

    The exit status is that of its run.
    """
    with open_to_read(db) as log:
        wait_and_report(log, thread, timeout, as_json=as_json)


@click.command("worker")
@click.argument("graphs", metavar="GRAPH...", nargs=-1, required=True, shell_complete=files)
@click.option(
    "--concurrency",
    type=int,
    default=DEFAULT_CONCURRENCY,
    metavar="N",
    help=f"Run at most N threads at once. Default: {DEFAULT_CONCURRENCY}.",
)
@click.option(
    "--max-crashes",
    type=int,
    default=DEFAULT_MAX_CRASHES,
    metavar="N",
    help=f"Give a thread up after N crashes in a row. Default: {DEFAULT_MAX_CRASHES}.",
)
@click.option("--drain", is_flag=True, help="Exit once nothing is due.")
@arguments.renames
@arguments.db
@arguments.as_json
def worker_command(
    graphs: tuple[str, ...],
    concurrency: int,
    max_crashes: int,
    drain: bool,
    renames: dict[str, str],
    db: str,
    as_json: bool,
) -> None:
    """Run submitted threads, and continue crashed, answered and woken ones.

    GRAPH is file.py:name or module:name. SIGTERM or Ctrl-C stops it at safe points, and a second
    one at once.
    """
    imported = [import_graph(graph) for graph in dict.fromkeys(graphs)]
    check_is_shared(db)
    with ExitStack() as stack:

        def worker_on(log: Log) -> Worker:
            engines = [stack.enter_context(Engine(graph, log)) for graph in imported]
            return Worker(
                *engines, concurrency=concurrency, max_crashes=max_crashes, renames=renames
            )

        worker_on(stack.enter_context(Log(":memory:")))  # So that a refusal creates no log.
        worker = worker_on(log := stack.enter_context(Log(db)))
        logger.addHandler(_Printer(as_json=as_json))
        logger.setLevel(logging.INFO)
        logger.propagate = False
        with on_signal(worker.stop):
            names = ", ".join(repr(graph.name) for graph in imported)
            output.remark(f"Working on {names} in {log.path}.")
            worker.run(drain=drain)


class _Printer(logging.Handler):
    """How runs ended is data. Trouble is remarked on."""

    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def emit(self, record: logging.LogRecord) -> None:
        time, text = datetime.fromtimestamp(record.created, UTC), record.getMessage()
        with suppress(output.ReaderLeft, OSError):  # The work matters more than its reader.
            if self._as_json:
                facts = {n: getattr(record, f"eventgraph_{n}", None) for n in ("thread", "status")}
                output.json_line({"time": time.isoformat(), **facts, "message": text})
            if record.levelno >= logging.WARNING:
                output.remark(f"{clock(time)}  {safe_line(text)}")
            elif not self._as_json:
                output.line(clock(time), text)


@click.command("chat")
@click.argument("graph", required=False, shell_complete=files)
@click.option("--thread", default="chat", metavar="THREAD", help="Default: chat.")
@click.option(
    "--folder",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="What the built-in agent may read. Default: the current folder.",
)
@click.option("--model", metavar="NAME", help="Default: $OPENAI_MODEL or $ANTHROPIC_MODEL.")
@click.option("--base-url", metavar="URL", help="Default: $OPENAI_BASE_URL or $ANTHROPIC_BASE_URL.")
@click.option(
    "--api-key-env",
    metavar="VARIABLE",
    help="The variable that holds the server's key. Default: the vendor's, for its own hosts only.",
)
@click.option(
    "--provider",
    type=click.Choice(["openai", "anthropic"]),
    help="The server's format. Default: openai, unless only Anthropic's variables are set.",
)
@arguments.db
@arguments.as_json
def chat_command(
    graph: str | None,
    thread: str,
    folder: Path | None,
    model: str | None,
    base_url: str | None,
    api_key_env: str | None,
    provider: str | None,
    db: str,
    as_json: bool,
) -> None:
    """Talk with an agent. Quit or kill it, start it again, and it carries on.

    GRAPH is file.py:name or module:name, and has a `messages` channel. Without one, a built-in
    agent answers questions about a folder, which it can only read.
    """
    # The model layer is slow to import.
    from eventgraph.cli.chat import Session, assistant_graph, connect

    if graph is None:
        connected = connect(provider, model, base_url, api_key_env)
        agent = assistant_graph(connected, folder or Path(), Path(db))
    elif folder or model or base_url or api_key_env or provider:
        raise click.UsageError(
            "--folder, --model, --base-url, --api-key-env and --provider are for the built-in "
            "agent. GRAPH brings its own model and tools."
        )
    else:
        agent = import_graph(graph)
    with Engine(agent, db) as engine:
        click.get_current_context().exit(Session(engine, thread, as_json).run())


@click.command("demo")
@click.argument(
    "folder",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default=Path(encodings.__file__).parent,
)
@click.option(
    "--db",
    metavar="FILE",
    shell_complete=files,
    help="Keep the log in this file. Default: a temporary one.",
)
@click.option(
    "--report",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Keep the report in this file. Default: a temporary one.",
)
@arguments.as_json
@click.pass_context
def demo_command(
    ctx: click.Context, folder: Path, db: str | None, report: Path | None, as_json: bool
) -> None:
    """Kill a real run halfway, then recover, answer and fork it.

    The run audits FOLDER, by default a part of Python's standard library, which it only reads.
    In a terminal, the demo ends by opening its log in `eventgraph tui`.
    """
    from eventgraph.examples.demo import play

    scratch = Path(ctx.with_resource(TemporaryDirectory(prefix="eventgraph-demo-")))
    thread = f"demo-{new_thread_id()[:6]}"
    log = db or str(scratch / "demo.db")
    for scene in play(folder, log, report or scratch / "report.txt", thread):
        if as_json:
            output.json_line({"scene": scene.name, "ok": scene.ok, **scene.facts})
        else:
            output.line(output.Cell(f"{scene.name:<7}", "green" if scene.ok else "red"), str(scene))
        if not scene.ok:
            ctx.exit(Exit.FAILED)
    if has_terminal() and not as_json:
        output.remark("Press Enter to browse this log. There, ? is help and q quits.")
        sys.stdin.readline()
        browse(log, thread, graph="eventgraph.examples.audit:graph")
    if db:
        output.remark(f"To see for yourself:\n  {command_line('events', thread, db=db)}")
    else:
        output.remark("The log was temporary. To keep one and look into it, add --db demo.db.")
