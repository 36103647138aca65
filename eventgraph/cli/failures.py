"""How a failure looks to people: where it was raised, and in which Sends."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import eventgraph
from eventgraph import Log, ThreadState
from eventgraph.cli import output
from eventgraph.core.codec.outside import plain
from eventgraph.core.events import Claimed, Dispatch, TaskFailed
from eventgraph.debug.text import preview

_SENDS_MAX = 10
_INPUT_CHARS_MAX = 200
_OUR_FOLDER = re.escape(f"{Path(eventgraph.__file__).parent}{os.sep}")
_OUR_FRAME = rf'  File "{_OUR_FOLDER}(?!examples).*\n(?:    .*\n)*'
_CONTEXTLIB_FRAME = r'  File ".*contextlib\.py", .*\n(?:    .*\n)*'
_OUR_FRAMES = re.compile(rf"^{_OUR_FRAME}(?:{_OUR_FRAME}|{_CONTEXTLIB_FRAME})*", re.MULTILINE)


def print_fault(log: Log, state: ThreadState) -> None:
    if fault := state.error:
        cause = brief(fault.traceback) or str(fault)
        output.block("\n".join([cause, *failed_sends(log, state)]))


def brief(traceback: str) -> str:
    """With one line in place of each run of eventgraph's own frames."""
    return _OUR_FRAMES.sub("  ... in eventgraph (--json has these frames)\n", traceback).rstrip()


def failed_sends(log: Log, state: ThreadState) -> list[str]:
    """A line for each Send that failed in the last call, with its input and its error."""
    if state.error is None:
        return []
    lines = [
        f"{send.node}[{failed.send}] {_input(send)} failed with {failed.error.type}"
        for send, failed in _failed_sends(log, state)
    ]
    if len(lines) > _SENDS_MAX:
        lines[_SENDS_MAX:] = [f"{len(lines) - _SENDS_MAX:,} more failed."]
    return lines


def _input(send: Dispatch) -> str:
    return preview({write.channel: plain(write.value) for write in send.input}, _INPUT_CHARS_MAX)


def _failed_sends(log: Log, state: ThreadState) -> Iterator[tuple[Dispatch, TaskFailed]]:
    replayed, _ = log._threads.load(log._threads.lineage(state.thread), state.checkpoint_id)
    thread = replayed.thread
    unsaved = {
        (scope, index): (send, task.position)
        for scope, frame in sorted(thread.frames.items())
        for index, send in enumerate(frame.sends())
        if (task := frame.send_tasks.get(index)) and task.result is None
    }
    if not unsaved:
        return
    failures: dict[tuple[int, int | None], TaskFailed] = {}
    for entry in log.scan(state.thread, after=min(began for _, began in unsaved.values())):
        if entry.position > thread.position:
            break
        match entry.event:
            case Claimed():
                failures.clear()
            case TaskFailed(scope=scope, send=int(index)) as failed if (scope, index) in unsaved:
                if entry.position > unsaved[scope, index][1]:  # Else it is an earlier step's.
                    failures[scope, index] = failed
    yield from ((send, failures[key]) for key, (send, _) in unsaved.items() if key in failures)
