"""Commands that read a log. They need no graph, and only `tui` can write."""

import gc
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

import click
import msgspec

from eventgraph import (
    Entry,
    Interrupt,
    InvalidArgument,
    Log,
    Step,
    ThreadInfo,
    debug,
)
from eventgraph.cli import output, params
from eventgraph.cli.files import changed_files, with_files
from eventgraph.cli.hints import (
    command_line,
    say_how_to_go_on,
    say_why_a_copy_waits,
    say_why_copies_wait,
)
from eventgraph.cli.opening import import_graph, open_to_read
from eventgraph.cli.views import (
    VALUE_CHARS_MAX,
    asker,
    copy_mark,
    deadline,
    print_fault,
    print_latest_steps,
    print_state,
    question,
    step_cells,
    steps_until,
)
from eventgraph.core import events as ev
from eventgraph.core.status import FINISHED
from eventgraph.debug.media import media_in, without_bytes
from eventgraph.debug.revisions import FileChanges, PlacedDiff
from eventgraph.debug.steps import (
    VALUE_BYTES_MAX,
    broken_step,
    shown_place,
    step_data,
    with_step_numbers,
)
from eventgraph.debug.text import ago, clock, counted, names, preview, record_data
from eventgraph.log.access import listing_of, read_thread
from eventgraph.log.reader import ThreadReader
from eventgraph.log.store import Query
from eventgraph.log.tasks import TaskInfo
from eventgraph.log.threads import is_experiment
from eventgraph.log.views import checkpoint_id, plain_state_of, to_time
from eventgraph.log.workflows import WorkflowStep, step_names

_FOLLOW_WAIT_S = 60.0
_HITS_SHOWN = 100
_STEPS_HEADER: Sequence[str] = ("step", "time", "checkpoint", "ran", "wrote")
_CALLS_HEADER: Sequence[str] = ("step", "time", "checkpoint", "took", "call", "result")


@click.command("inbox")
@params.meta
@params.limit
@params.db
@params.as_json
def inbox_command(metadata: dict[str, str], limit: int | None, db: str, as_json: bool) -> None:
    """List the open questions of all threads, oldest first."""
    with open_to_read(db) as log:
        query = Query(with_interrupts=True, oldest_first=True, metadata=metadata)
        threads = list(
            islice(filter(attrgetter("interrupts"), listing_of(log).infos(query)), limit)
        )
    found = [(info, waiting) for info in threads for waiting in info.interrupts][:limit]
    if as_json:
        for info, waiting in found:
            output.json_line({"thread": info.thread, "graph": info.graph, **record_data(waiting)})
    elif found:
        timed = any(waiting.deadline for _, waiting in found)
        header = "thread", "id", "since", *(["until"] if timed else []), "node", "question"
        output.table((_question_row(*pair, timed=timed) for pair in found), header=header)
        say_why_copies_wait(threads, db=db)
    else:
        output.remark("No open questions.")


def _question_row(
    info: ThreadInfo, waiting: Interrupt, *, timed: bool
) -> Sequence[str | output.Coloured]:
    until = [deadline(waiting.deadline)] if timed else []
    thread = f"{info.thread} ({copy_mark(info)})" if info.copied else info.thread
    return thread, waiting.id, ago(info.updated), *until, asker(waiting), question(waiting)


@click.command("show")
@params.thread
@params.at
@params.db
@params.as_json
def show_command(thread: str, at: int | str | None, db: str, as_json: bool) -> None:
    """Show a thread's state, now or at an earlier step.

    Long values are cut. --json has them whole.
    """
    with open_to_read(db) as log:
        reader = read_thread(log, thread)
        at = shown_place(reader, at)
        folded, status = reader.fold_with_status(at)
        state = plain_state_of(thread, folded.thread, status)
        if as_json and folded.thread.is_workflow:
            steps = list(map(step_data, steps_until(reader, state)))
            output.json_line(without_bytes(record_data(state) | {"steps": steps}))
            return
        print_state(log, state, as_json=as_json, is_experiment=is_experiment(folded.thread))
        if as_json:
            return
        print_latest_steps(log, state)
        print_fault(state)
    if at is None:
        if reader.row.copied and status not in FINISHED:
            say_why_a_copy_waits(thread, db=db)
        say_how_to_go_on(state, db=db, needs_context=folded.thread.needs_context)


@click.command("tasks")
@params.thread
@params.at
@click.option("--failed", is_flag=True, help="List the run's failures, with those it skipped.")
@params.db
@params.as_json
def tasks_command(thread: str, at: int | str | None, failed: bool, db: str, as_json: bool) -> None:
    """List the open step's tasks, each with its input and its result or error."""
    with open_to_read(db) as log:
        tasks = log.state(thread, at=at).failures if failed else log.tasks(thread, at=at)
    if as_json:
        output.json_lines(without_bytes(record_data(task)) for task in tasks)
    elif tasks:
        output.table(map(_task_row, tasks), header=("step", "task", "status", "input", "outcome"))
    else:
        output.remark("No task has failed." if failed else "No step is open. Try --failed.")


def _task_row(task: TaskInfo) -> Sequence[str]:
    written = ", ".join(f"{name}={preview(value)}" for name, value in task.writes)
    outcome = str(task.error or written)[:VALUE_CHARS_MAX]
    name = " > ".join([*task.path[:-1], task.name])
    return str(task.step), name, task.status, preview(task.input), outcome


@click.command("media")
@params.thread
@params.at
@click.option(
    "--save",
    type=(click.IntRange(1), click.Path(dir_okay=False)),
    metavar="N FILE",
    help="Write number N to FILE, which must be new.",
)
@params.db
@params.as_json
def media_command(
    thread: str, at: int | str | None, save: tuple[int, str] | None, db: str, as_json: bool
) -> None:
    """List the images and documents in a thread's state, or save one."""
    with open_to_read(db) as log:
        found = dict(enumerate(media_in(log.state(thread, at=at).values), 1))
        if save:
            number, path = save
            if number not in found:
                has = counted(len(found), "image or document", "images and documents")
                raise InvalidArgument(f"There is no number {number}: {thread!r} has {has}.")
            _write_new(log, path, found[number].data())
            saved = {"number": number, **found[number].facts(), "file": path}
            output.report(saved, f"Saved {found[number]} to {path}.", as_json=as_json)
        elif as_json:
            output.json_lines({"number": n, **media.facts()} for n, media in found.items())
        elif found:
            output.table(
                ((str(n), str(media)) for n, media in found.items()), header=("n", "media")
            )
        else:
            output.remark("No images or documents.")


def _write_new(log: Log, path: str, data: bytes) -> None:
    from eventgraph.debug.files import expanded, new_file

    if os.path.lexists(expanded(path)):
        raise InvalidArgument(f"{path!r} exists already. Name a new file.")
    with new_file(log, path, overwrite=False) as draft:
        draft.write_bytes(data)


@click.command("history")
@params.thread
@params.db
@params.as_json
def history_command(thread: str, db: str, as_json: bool) -> None:
    """List a thread's steps: what ran, what it wrote, and which files changed.

    A workflow's steps are its calls, each with its arguments, its time and its result.
    """
    with open_to_read(db) as log:
        reader = read_thread(log, thread)
        if reader.is_workflow():
            header, lines = _CALLS_HEADER, _call_lines(reader, as_json)
        else:
            header, lines = _STEPS_HEADER, _step_lines(log, reader, as_json)
        later: list[PlacedDiff] = []
        files = [later] * len(lines)
        if reader.has_workspace():
            files, later = FileChanges(reader).by_step([each.checkpoint_id for each in lines])
    has_files, pairs = bool(later or any(files)), zip(lines, files, strict=True)
    if as_json:
        output.json_lines(with_files(e.shown, made) if has_files else e.shown for e, made in pairs)
        return
    rows = ([*each.shown, *[changed_files(made)] * has_files] for each, made in pairs)
    output.table(rows, header=(*header, *["files"] * has_files))
    if later:
        output.line(f"Since then: {changed_files(later)}")


class _HistoryLine(NamedTuple):
    checkpoint_id: str
    shown: Any
    """The line as JSON data, or as the cells of a table's row."""


def _call_lines(reader: ThreadReader, as_json: bool) -> list[_HistoryLine]:
    calls = (reader if as_json else reader.outline(VALUE_BYTES_MAX)).workflow_steps().steps
    return [
        _HistoryLine(c.checkpoint_id, without_bytes(step_data(c)) if as_json else _call_row(c))
        for c in calls
    ]


def _step_lines(log: Log, reader: ThreadReader, as_json: bool) -> list[_HistoryLine]:
    steps = log.history(reader.name)
    if as_json:
        lines = [_HistoryLine(step.checkpoint_id, record_data(step)) for step in steps]
    else:
        lines = list(_table_lines(reader, steps))
    if broken := broken_step(reader):
        cause = f": {str(broken.error)[:VALUE_CHARS_MAX]}" if broken.error else ""
        row = *_step_row(broken.step)[:-1], f"({broken.status}{cause})"
        shown = broken.data() if as_json else row
        lines.append(_HistoryLine(broken.step.checkpoint_id, shown))
    return lines


def _table_lines(reader: ThreadReader, steps: Sequence[Step]) -> Iterator[_HistoryLine]:
    """Each step with the tools that it called, and between them the inputs of later turns."""
    following = iter(steps[1:])
    tools: list[str] = []
    given: list[str] = []
    turns = 0
    yield from (_HistoryLine(step.checkpoint_id, _step_row(step)) for step in steps[:1])
    for commit, events in reader.outline().read():
        for position, event in enumerate(events, commit.position):
            match event:
                case ev.EffectStarted(kind="tool"):
                    tools.append(step_names(event.key)[-1])
                case ev.ChannelWritten(node=None, scope=ev.TOP):
                    given.append(event.channel)
                case ev.Updated():
                    given = []
                case ev.TurnStarted(scope=ev.TOP):
                    if turns:  # It is no step, so only its checkpoint names it.
                        place, time = checkpoint_id(reader.name, position), to_time(commit.time_us)
                        wrote = names(dict.fromkeys(given))
                        yield _HistoryLine(place, ("", clock(time), place, "(input)", wrote))
                    turns, tools, given = turns + 1, [], []
                case ev.StepCommitted(scope=ev.TOP):
                    if (step := next(following, None)) is None:  # The thread has gone on since.
                        return
                    yield _HistoryLine(step.checkpoint_id, _step_row(step, tools))
                    tools = []


def _call_row(call: WorkflowStep) -> Sequence[str | output.Coloured]:
    return str(call.step), clock(call.time), call.checkpoint_id, *step_cells(call)


def _step_row(step: Step, tools: Sequence[str] = ()) -> Sequence[str | output.Coloured]:
    ran = names(re.sub(r"\[send\]$", "", task) for task in step.nodes) or "(input)"
    if tools:
        ran += f" > {names(sorted(tools))}"
    if step.skipped:
        ran += f" ({len(step.skipped):,} skipped)"
    return str(step.step), clock(step.time), step.checkpoint_id, ran, names(step.writes)


@click.command("events")
@params.thread
@click.option(
    "--after", type=click.IntRange(0), default=0, metavar="N", help="Start past position N."
)
@click.option("--follow", "-f", is_flag=True, help="Keep printing new events, until Ctrl-C.")
@params.limit
@params.db
@params.as_json
def events_command(
    thread: str, after: int, follow: bool, limit: int | None, db: str, as_json: bool
) -> None:
    """List a thread's events: position, step, time, type and fields."""
    with open_to_read(db) as log:
        entries = _tail(log, thread, after) if follow else log.scan(thread, after=after)
        with suppress(KeyboardInterrupt) if follow else nullcontext():
            _print_events(
                with_step_numbers(read_thread(log, thread), islice(entries, limit)), as_json
            )


def _tail(log: Log, thread: str, after: int) -> Iterator[Entry]:
    for _ in log.changes(timeout=_FOLLOW_WAIT_S):
        for entry in log.scan(thread, after=after):
            after = entry.position
            yield entry


def _print_events(entries: Iterator[Entry], as_json: bool) -> None:
    for entry in entries:
        data = record_data(entry)
        if as_json:
            output.json_line(data)
            continue
        fields = {key: value for key, value in data["event"].items() if key != "type"}
        output.line(
            f"{entry.position:>5} {entry.step:>4}",
            clock(entry.time),
            output.Coloured(f"{entry.event.type:<17}", "cyan"),
            " ".join(f"{key}={preview(value)}" for key, value in fields.items()),
        )


@click.command("search")
@click.argument("text")
@click.option("--thread", metavar="ID", help="Only this thread, with what it inherits.")
@params.limit
@params.db
@params.as_json
def search_command(
    text: str, thread: str | None, limit: int | None, db: str, as_json: bool
) -> None:
    """List the events that hold TEXT, taken literally but in any case.

    Without --limit, the table has the first 100, and --json has all.
    """
    if limit is None and not as_json:
        limit = _HITS_SHOWN
    with open_to_read(db) as log, output.progress_bar("Indexing") as progress:
        hits = debug.search(log, text, thread=thread, limit=limit and limit + 1, progress=progress)
    if as_json:
        output.json_lines(map(msgspec.to_builtins, hits[:limit]))
    elif hits:
        output.table(
            map(_hit_row, hits[:limit]), header=("thread", "step", "node", "event", "text")
        )
    else:
        output.remark("No hits.")
    if limit and len(hits) > limit:
        output.remark(f"There are more than these {limit}. Raise --limit to see them.")


def _hit_row(hit: "debug.Hit") -> Sequence[str]:
    text = f"{hit.file}: " * (hit.file not in (None, hit.snippet)) + " ".join(hit.snippet.split())
    return hit.thread, str(hit.step), hit.node or "", hit.type, text


@click.command("tui")
@click.argument("thread", required=False, shell_complete=params.complete_threads)
@click.option(
    "--graph",
    metavar="GRAPH",
    shell_complete=params.complete_files,
    help="Lets you resume and recover this graph's threads.",
)
@click.option("--read-only", is_flag=True, help="Write nothing to the log, or beside it.")
@params.db
def tui_command(thread: str | None, graph: str | None, read_only: bool, db: str) -> None:
    """Browse threads, travel in time, answer questions and fork.

    It opens at THREAD, or else at the newest. GRAPH is file.py:name or module:name.
    """
    if graph and read_only:
        raise click.UsageError("--graph is for running threads, which --read-only forbids.")
    browse(db, thread, graph=graph, read_only=read_only)


def has_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def browse(db: str, thread: str | None, *, graph: str | None, read_only: bool = False) -> None:
    """Run the interface until the user quits."""

    def command_to_paste(verb: str, thread: str) -> str:
        """The interface runs the threads of `graph` itself, and offers this for the others."""
        return command_line(verb, "GRAPH", thread, db=db)

    with open_to_read(db) as log:
        if thread is not None:
            log.events(thread, limit=0)  # Raises for a thread that is not there.
        if not has_terminal():
            raise InvalidArgument("The interface needs a terminal. Try `eventgraph threads`.")
        os.environ.setdefault("TEXTUAL_FPS", "240")  # Each key waits for the next frame.
        gc.disable()  # Imports make little garbage, and looking for it delays the first screen.
        from eventgraph.tui.app import EventgraphApp
        from eventgraph.tui.writing import LogWriter

        gc.freeze()
        gc.enable()
        code = import_graph(graph) if graph else None
        app = EventgraphApp(
            log, None if read_only else LogWriter(db, code, command_to_paste), thread=thread
        )
        gc.freeze()  # Full collections would walk all that was imported, and make keys stutter.
        app.run()
    if app.return_code:
        click.get_current_context().exit(app.return_code)
