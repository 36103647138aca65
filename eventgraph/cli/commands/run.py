"""Commands that start a thread or move it on, here in this process."""

import encodings
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import gettempdir
from typing import TYPE_CHECKING, Any

import click

from eventgraph import Engine, InvalidResume, Log
from eventgraph.cli import output, params
from eventgraph.cli.commands.read import browse, has_terminal
from eventgraph.cli.files import print_diff_lines
from eventgraph.cli.hints import command_line, say_how_to_go_on
from eventgraph.cli.opening import import_graph, open_to_run, open_to_write
from eventgraph.cli.output import ExitStatus
from eventgraph.cli.params import read_json, read_values
from eventgraph.cli.running import WatchedRun
from eventgraph.cli.views import print_latest_steps, print_state
from eventgraph.engine.options import DEFAULT_MAX_CONCURRENCY
from eventgraph.engine.skips import Sends
from eventgraph.log.access import answers_of, read_thread
from eventgraph.log.drafts import scratch_folder
from eventgraph.log.views import new_thread_id
from eventgraph.log.waiting import Target, question_for

if TYPE_CHECKING:
    from eventgraph.examples.demo import DemoStep


_max_concurrency = click.option(
    "--max-concurrency",
    type=click.IntRange(1),
    metavar="N",
    help=f"Run at most N tasks at once. Default: {DEFAULT_MAX_CONCURRENCY}.",
)


@click.command("run")
@params.graph
@params.input
@click.option("--thread", metavar="ID", default=new_thread_id, help="Default: a new, random id.")
@params.workspace
@params.context
@params.max_steps
@_max_concurrency
@params.renames
@params.db
@params.as_json
def run_command(graph: str, input: str | None, thread: str, db: str, **options: Any) -> None:
    """Start a new thread, or a further turn on a finished one.

    GRAPH is file.py:name or module:name.
    """
    values = read_values(input, "--input")
    with open_to_run(import_graph(graph), db, values, thread) as engine:
        stream = partial(engine.stream, values, thread=thread)
        WatchedRun(engine, graph, thread, **options).finish(stream)


@click.command("resume")
@params.graph
@params.thread
@click.option("--answer", metavar=params.JSON, help="The answer to an open question.")
@params.interrupt
@click.option("--update", metavar=params.JSON, help="Channel values to write first.")
@params.workspace
@params.context
@params.max_steps
@_max_concurrency
@params.renames
@params.db
@params.as_json
def resume_command(
    graph: str,
    thread: str,
    answer: str | None,
    interrupt: str | None,
    update: str | None,
    db: str,
    **options: Any,
) -> None:
    """Continue a paused thread, with an answer if it asked.

    GRAPH is file.py:name or module:name. THREAD:ID, as in t1:q12, names the question.
    """
    given = {"update": read_values(update, "--update"), **_answer_arguments(answer, interrupt)}
    with open_to_write(db) as log, Engine(import_graph(graph), log) as engine:
        target = _question_named(log, thread, interrupt)
        stream = partial(engine.stream_resume, thread, **given)
        WatchedRun(engine, graph, target.thread, **options).finish(stream)


def _question_named(log: Log, thread: str, interrupt: str | None) -> Target:
    """The thread and the question that a THREAD argument and --interrupt name."""
    target = answers_of(log).target_of(thread)
    if interrupt is not None and target.question not in (None, interrupt):
        raise click.UsageError(f"{thread!r} and --interrupt name different questions. Give one.")
    return target if interrupt is None else Target(target.thread, interrupt)


def _answer_arguments(answer: str | None, interrupt: str | None) -> dict[str, Any]:
    if answer is None:
        if interrupt is not None:
            raise click.UsageError("--interrupt needs --answer.")
        return {}
    value = read_json(answer, "--answer")
    return {"answer": value} if interrupt is None else {"answers": {interrupt: value}}


def _read_sends(text: str) -> Sends:
    if text == "failed":
        return "failed"
    spans = [
        re.fullmatch(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*", part) for part in text.split(",")
    ]
    ranges = [range(int(span[1]), int(span[2] or span[1]) + 1) for span in spans if span]
    if len(ranges) < len(spans) or not all(ranges):
        raise click.BadParameter(
            f"{text!r} names no Sends. Give indexes, as in 7,100-120, or failed."
        )
    return chain.from_iterable(ranges)


def _sends_option(name: str, help: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The option may be repeated, which must not drop all but the last."""
    return click.option(
        name,
        metavar="SENDS",
        multiple=True,
        help=help,
        callback=lambda _ctx, _option, texts: _read_sends(",".join(texts)) if texts else None,
    )


@click.command("recover")
@params.graph
@params.thread
@click.option(
    "--fresh", metavar="KEY", multiple=True, help="Discard this effect's results. Repeatable."
)
@_sends_option("--skip", "Go on without these Sends: indexes, as in 7,100-120, or failed.")
@_sends_option("--retry", "Of the Sends that failed, run only these again.")
@params.workspace
@params.context
@params.max_steps
@_max_concurrency
@params.renames
@params.db
@params.as_json
def recover_command(
    graph: str,
    thread: str,
    fresh: tuple[str, ...],
    skip: Sends | None,
    retry: Sends | None,
    db: str,
    **options: Any,
) -> None:
    """Continue a failed, cancelled or crashed thread.

    No finished task runs again. GRAPH is file.py:name or module:name.
    """
    with open_to_write(db) as log, Engine(import_graph(graph), log) as engine:
        stream = partial(engine.stream_recover, thread, fresh=fresh, skip=skip or (), retry=retry)
        WatchedRun(engine, graph, thread, **options).finish(stream)


@click.command("answer")
@params.thread
@click.argument("answer")
@params.interrupt
@params.db
@params.as_json
def answer_command(thread: str, answer: str, interrupt: str | None, db: str, as_json: bool) -> None:
    """Record an answer for the thread's runner, a worker or the next resume.

    THREAD:ID, as in t1:q12, names the question. ANSWER is JSON, @FILE, or - for standard input.
    """
    value = read_json(answer, "ANSWER")
    with open_to_write(db) as log:
        target = _question_named(log, thread, interrupt)
        folded, status = read_thread(log, target.thread).fold_with_status()
        if (question := question_for(target, folded.thread, value)) is None:
            message = f"Thread {target.thread!r} ({status}) has no open question."
            raise InvalidResume(message, thread=target.thread)
        state = answers_of(log).store(target.thread, {question: value}, bare=target.is_bare)
        print_state(log, state, as_json=as_json)
    say_how_to_go_on(state, db=db, needs_context=folded.thread.needs_context)


@click.command("fork")
@params.thread
@params.at
@params.to
@click.option(
    "--experiment",
    is_flag=True,
    help="Reuse recorded results, and hold other unrepeatable effects.",
)
@params.effects
@params.db
@params.as_json
def fork_command(thread: str, db: str, as_json: bool, **how: Any) -> None:
    """Start a new thread from any point of this one's history.

    No node runs, and THREAD is unchanged. The fork asks before it runs an unrepeatable effect
    that THREAD has performed since that point.
    """
    with open_to_write(db) as log:
        state = log.fork(thread, **how)
        print_state(log, state, as_json=as_json)
        if not as_json:
            print_latest_steps(log, state)
    say_how_to_go_on(state, db=db)


@click.command("abandon")
@params.graph
@params.thread
@params.db
@params.as_json
def abandon_command(graph: str, thread: str, db: str, as_json: bool) -> None:
    """Give up an unfinished run, so that a new one may follow.

    The uncommitted step is dropped. GRAPH is file.py:name or module:name.
    """
    with open_to_write(db) as log, Engine(import_graph(graph), log) as engine:
        abandoned = engine.abandon(thread)
        print_state(log, log.state(thread, at=abandoned.checkpoint_id), as_json=as_json)


@click.command("chat")
@click.argument("graph", required=False, shell_complete=params.complete_files)
@click.option("--thread", default="chat", metavar="THREAD", help="Default: chat.")
@click.option(
    "--folder",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="What the built-in agent may read. Default: the current folder.",
)
@params.workspace
@click.option(
    "--model",
    metavar="[VENDOR:]NAME",
    help="Such as openai:NAME or ollama:NAME. Default: $OPENAI_MODEL or $ANTHROPIC_MODEL.",
)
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
@params.db
@params.as_json
def chat_command(
    graph: str | None,
    thread: str,
    folder: Path | None,
    workspace: Path | None,
    model: str | None,
    base_url: str | None,
    api_key_env: str | None,
    provider: str | None,
    db: str,
    as_json: bool,
) -> None:
    """Talk with an agent. Quit or kill it, start it again, and it carries on.

    GRAPH is file.py:name or module:name, and has a `messages` channel. Without one, a built-in
    agent answers questions about a folder, which it can only read. With --workspace it is a coding
    agent, which edits files and asks before it runs a command. /undo then takes a turn back, and
    keeps what you edited by hand. /help lists the chat's commands.
    """
    # The model layer is slow to import.
    from eventgraph.cli.assistant import assistant_graph, coder_graph, connect
    from eventgraph.cli.chat import ChatSession

    if folder and workspace:
        raise click.UsageError("--folder is only read, and --workspace is changed. Give one.")
    if graph is None:
        connected = connect(provider, model, base_url, api_key_env)
        agent = (
            coder_graph(connected)
            if workspace
            else assistant_graph(connected, folder or Path(), Path(db))
        )
    elif folder or model or base_url or api_key_env or provider:
        raise click.UsageError(
            "--folder, --model, --base-url, --api-key-env and --provider are for the built-in "
            "agent. GRAPH brings its own model and tools."
        )
    else:
        agent = import_graph(graph)
    with Engine(agent, db) as engine:
        session = ChatSession(engine, thread, as_json, workspace, is_built_in=graph is None)
        click.get_current_context().exit(session.run())


@click.command("demo")
@click.argument(
    "folder",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default=Path(encodings.__file__).parent,
)
@click.option(
    "--db",
    metavar="FILE",
    shell_complete=params.complete_files,
    help="Keep the log in this file. Default: a temporary one.",
)
@click.option(
    "--report",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Keep the report in this file. Default: a temporary one.",
)
@params.as_json
@click.pass_context
def demo_command(
    ctx: click.Context, folder: Path, db: str | None, report: Path | None, as_json: bool
) -> None:
    """Kill a real run halfway, then recover, answer and fork it.

    The run audits FOLDER, by default a part of Python's standard library, which it only reads.
    Then an agent breaks a test in a temporary folder, the log names the call that did it, and a
    fork from before that call passes. In a terminal, the demo ends in `eventgraph tui`.
    """
    scratch = ctx.with_resource(scratch_folder(Path(gettempdir())))
    thread = f"demo-{new_thread_id()[:6]}"
    log = db or str(scratch / "demo.db")
    for scene in _scenes(folder, log, report or scratch / "report.txt", thread):
        if as_json:
            output.json_line({"scene": scene.name, "ok": scene.ok, **scene.facts})
        else:
            output.line(
                output.Coloured(f"{scene.name:<7}", "green" if scene.ok else "red"), str(scene)
            )
            print_diff_lines(scene.facts.get("lines", ()), indent=9)
        if not scene.ok:
            ctx.exit(ExitStatus.FAILED)
    if has_terminal() and not as_json:
        output.remark("Press Enter to browse this log. There, ? is help and q quits.")
        sys.stdin.readline()
        browse(log, thread, graph="eventgraph.examples.audit:graph")
    if db:
        output.remark(f"To see for yourself:\n  {command_line('events', thread, db=db)}")
    else:
        output.remark("The log was temporary. To keep one and look into it, add --db demo.db.")


def _scenes(folder: Path, log: str, report: Path, thread: str) -> Iterator["DemoStep"]:
    from eventgraph.examples import coding, demo  # They bring the model layer.

    yield from demo.play(folder, log, report, thread)
    if sys.platform != "win32":  # It has no workspaces.
        yield from coding.play(log, f"{thread}-agent")
