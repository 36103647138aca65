"""What a log shows of a run's tasks: those of the step that is open, and those that failed.

A step's writes reach the state only when it commits. Until then its finished tasks hold them, and
these records are the way to read them. Their values are plain data, so they need no graph.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from eventgraph.core.codec.untyped import plain
from eventgraph.core.events import TOP, Fault, TaskKey, Write, task_name
from eventgraph.core.showing import Rows, bounded
from eventgraph.core.state import Frame, Task, TaskOrigin, Thread

TaskStatus: TypeAlias = Literal["pending", "waiting", "done", "failed", "skipped", "fell_back"]

_STATUS_INSTEAD: dict[str, TaskStatus] = {"skip": "skipped", "fallback": "fell_back"}
_VERBS = {"failed": "failed with", "skipped": "was skipped after", "fell_back": "fell back after"}
_PART_CHARS_MAX = 200
_FAILURES_LISTED = 10


@bounded
@dataclass(frozen=True)
class TaskInfo:
    """One task of a step."""

    step: int
    node: str
    send: int | None
    """The index of its Send. In the subgraph of a Send, it and `input` are that Send's."""
    status: TaskStatus
    """A "pending" task is running or has yet to. A "waiting" one has asked, or sleeps."""
    input: dict[str, Any]
    error: Fault | None = field(repr=False)
    writes: list[tuple[str, Any]] = field(repr=False)
    """Its result or its fallback, as (channel, value) pairs."""
    path: list[str] = field(repr=False)
    """The nodes that host its subgraph, and then its own."""

    @property
    def name(self) -> str:
        return task_name(self.node, self.send)

    def __str__(self) -> str:
        return ": ".join(_sentences(self))


@bounded
@dataclass(frozen=True)
class SendCounts:
    """How far the Sends of the open step have got. `skipped` includes those that fell back."""

    total: int
    done: int = 0
    failed: int = 0
    skipped: int = 0

    def __str__(self) -> str:
        others = {"failed": self.failed, "skipped": self.skipped}
        rest = "".join(f", {count:,} {word}" for word, count in others.items() if count)
        return f"{self.done:,} of {self.total:,} done{rest}"


def tasks_of(thread: Thread) -> list[TaskInfo]:
    return Rows(_described(thread, *each) for each in _open_tasks(thread, TOP))


def failures_of(thread: Thread) -> list[TaskInfo]:
    """The tasks that the latest run went on without, and those that have failed in its step."""
    if not (thread.skipped or thread.top.tasks):
        return Rows()
    failures = [
        _info(each.step, each.task, _STATUS_INSTEAD[each.instead], each.error, each.writes)
        for each in thread.skipped
    ]
    if thread.top.tasks:
        tasks = _open_tasks(thread, TOP, resting=False)
        failures += (_described(thread, *each) for each in tasks if _status(each[2]) == "failed")
    return Rows(sorted(failures, key=lambda task: (task.step, task.send or 0, task.path)))


def progress_of(thread: Thread) -> SendCounts | None:
    if not any(frame.send_tasks for frame in thread.frames.values()):
        return None
    sent = [task for _, (_, send), task in _open_tasks(thread, TOP) if send is not None]
    if not sent:
        return None
    counts = Counter(_status(task) for task in sent if task.result or task.failure)
    skipped = counts["skipped"] + counts["fell_back"]
    return SendCounts(len(sent), counts["done"], counts["failed"], skipped)


def failure_lines(failures: Sequence[TaskInfo]) -> list[str]:
    """The first few, each with its error's message below it, and a count of the rest."""
    first = sorted(failures, key=lambda task: task.status != "failed")[:_FAILURES_LISTED]
    rest = len(failures) - len(first)
    lines = "\n".join("\n  ".join(_sentences(task)) for task in first).splitlines()
    return [*lines, f"{rest:,} more failed."] if rest else lines


def _sentences(task: TaskInfo) -> list[str]:
    """What became of the task, and its error's message if there is one."""
    import json  # Only failures pay for this import.

    try:
        given = json.dumps(task.input, ensure_ascii=False)
    except TypeError:
        given = repr(task.input)
    subject = f"{task.name} {_cut(given)}" if task.input else task.name
    if task.error is None:
        return [f"{subject} is {task.status}"]
    outcome = f"{subject} {_VERBS[task.status]} {task.error.type}"
    return [outcome, _cut(task.error.message)] if task.error.message else [outcome]


def _open_tasks(
    thread: Thread, scope: int, *, resting: bool = True
) -> Iterator[tuple[Frame, TaskKey, Task]]:
    """A subgraph under way is listed as its own tasks, unless it is a Send or failed by itself.

    `resting` is whether to list the Sends that are done or parked.
    """
    frame = thread.frames[scope]
    for key, task in frame.in_order() if resting else thread.under_way(scope):
        if task.inner is not None and task.result is None and key[1] is None:
            inner = list(_open_tasks(thread, task.inner, resting=resting))
            yield from inner
            if inner and not (task.failure and all(_status(e[2]) != "failed" for e in inner)):
                continue
        yield frame, key, task


def _status(task: Task) -> TaskStatus:
    if task.result:
        return _STATUS_INSTEAD.get(task.result.instead or "", "done")
    if task.failure:
        return "failed"
    return "waiting" if task.questions and task.parked else "pending"


def _described(thread: Thread, frame: Frame, key: TaskKey, task: Task) -> TaskInfo:
    writes = task.writes if task.result else []
    return _info(thread.step + 1, frame.origin_of(*key), _status(task), task.failure, writes)


def _info(
    step: int, task: TaskOrigin, status: TaskStatus, error: Fault | None, writes: list[Write]
) -> TaskInfo:
    given = {write.channel: plain(write.value) for write in task.input}
    written = [(write.channel, plain(write.value)) for write in writes]
    return TaskInfo(step, task.path[-1], task.send, status, given, error, written, list(task.path))


def _cut(text: str) -> str:
    line = " ".join(text[: _PART_CHARS_MAX + 1].splitlines())
    return line if len(text) <= _PART_CHARS_MAX else f"{line[: _PART_CHARS_MAX - 1]}…"
