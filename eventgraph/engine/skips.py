"""Going on without a task's own result, by its node's `on_error` or by a person's choice.

Either way the log has the task's `TaskFailed`, and then a `TaskCompleted` that says what stands
`instead`. The step commits as any other, and the fold keeps the failure for the rest of the run.
"""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, TypeAlias

from eventgraph.core.channels import Channels
from eventgraph.core.errors import EventgraphError, InvalidArgument, NodeFailed, StorageError
from eventgraph.core.events import TOP, Fault
from eventgraph.core.state import Task, Thread
from eventgraph.engine.failures import outage_behind
from eventgraph.engine.outcomes import Done, Errored, raised, refused
from eventgraph.engine.pool import NoOsThread
from eventgraph.engine.values import StateReader, result_of
from eventgraph.log.tasks import TaskInfo

Sends: TypeAlias = Iterable[int | TaskInfo] | Literal["failed"]
"""Sends of the step that is open, by index or as `failures` lists them, or all that have failed."""

UNENDED = Fault("Skipped", "a person skipped it before it had ended")


def may_give_up(thread: Thread, task: Task, failure: Errored) -> bool:
    """Whether `on_error` may take the failure: the node's own, with no effect left in doubt."""
    return _is_own(failure) and not any(map(_has_doubt, _unfinished(thread, task)))


def must_ask_first(thread: Thread, task: Task, failure: Errored) -> bool:
    """Whether only a question about an effect in its subgraph keeps `on_error` from the failure.

    The task then pauses. If it failed, nobody would be shown that question, however often it ran.
    """
    _, *inner = _unfinished(thread, task)
    return _is_own(failure) and any(each.asks and _has_doubt(each) for each in inner)


def _is_own(failure: Errored) -> bool:
    if failure.is_widespread or not isinstance(failure.error, NodeFailed):
        return False
    return not (
        isinstance(failure.cause, StorageError | NoOsThread) or outage_behind(failure.cause)
    )


def _unfinished(thread: Thread, task: Task) -> Iterator[Task]:
    """The task, and then those of its subgraphs that have no result."""
    yield task
    for _, each in () if task.inner is None else thread.frames[task.inner].in_order():
        if each.result is None:
            yield from _unfinished(thread, each)


def _has_doubt(task: Task) -> bool:
    return any(effect.in_flight and not effect.repeatable for effect in task.effects.values())


def result_instead(
    reader: StateReader, node: str, send: int | None, received: Channels, cause: Exception
) -> Done | Errored:
    """The node's fallback for this error, or an empty result if it has none."""
    fallback = reader.program.nodes[node].on_error
    if fallback is None or isinstance(fallback, str):
        return Done()
    state = reader.state(received)
    try:
        returned = fallback(state, cause) if callable(fallback) else fallback
    except Exception as error:
        return raised(error, node, f"The on_error of node {node!r}")
    try:
        return result_of(reader.program, node, send is not None, returned, received, state)
    except EventgraphError as error:
        return refused(error)


class SendChoices(NamedTuple):
    """What the caller of `recover` chose. A Send is known by the position of its first start."""

    skipped: frozenset[int] = frozenset()
    left_failed: frozenset[int] = frozenset()
    skipping_children: frozenset[tuple[int, int]] = frozenset()
    """The child threads whose failed Sends are skipped too, as `position` and `reached`."""


def choose_sends(name: str, thread: Thread, skip: Sends, retry: Sends | None) -> SendChoices:
    """Raises `InvalidArgument` unless each choice names one Send that has no result."""
    unfinished: dict[int, dict[tuple[str, ...], Task]] = {}
    for index, path, task in _unfinished_sends(thread, TOP):
        unfinished.setdefault(index, {})[path] = task
    failed = {t.position for tasks in unfinished.values() for t in tasks.values() if t.failure}

    def refusal(problem: str) -> InvalidArgument:
        return InvalidArgument(f"{problem} Nothing was stored.", thread=name)

    def position_of(send: object) -> int:
        index = send.send if isinstance(send, TaskInfo) else send
        if type(index) is not int:
            raise refusal(f"Name a Send by its index, or by one of the `failures`, not {send!r}.")
        tasks = unfinished.get(index, {})
        if isinstance(send, TaskInfo):
            is_current = send.step == thread.step + 1
            tasks = {p: t for p, t in tasks.items() if is_current and list(p) == send.path}
        if not tasks:
            raise refusal(
                f"The open step of thread {name!r} has no unfinished Send {index}. "
                "`eventgraph tasks` lists its tasks."
            )
        if len(tasks) > 1:
            raise refusal(f"Several subgraphs have a Send {index}. Pass one of the `failures`.")
        return next(iter(tasks.values())).position

    def positions(option: str, sends: Sends) -> set[int]:
        if isinstance(sends, str) and sends == "failed":
            return failed
        if isinstance(sends, str | bytes) or not isinstance(sends, Iterable):
            raise refusal(f'`{option}` takes a list of Sends, or "failed", not {sends!r}.')
        return set(map(position_of, sends))

    skipped = positions("skip", skip)
    if retry is None:
        tasks = (task for frame in thread.frames.values() for _, task in frame.in_order())
        callers = (task for task in tasks if isinstance(skip, str) and task.failure)
        children = ((c.position, c.reached) for task in callers for c in task.children.values())
        return SendChoices(frozenset(skipped), skipping_children=frozenset(children))
    retried = positions("retry", retry)
    if isinstance(skip, str):
        skipped = skipped - retried
    elif skipped & retried and not isinstance(retry, str):
        raise refusal("A Send is named in both `skip` and `retry`. Choose one for it.")
    return SendChoices(frozenset(skipped), frozenset(failed - retried - skipped))


def _unfinished_sends(thread: Thread, scope: int) -> Iterator[tuple[int, tuple[str, ...], Task]]:
    """A Send's subgraph is part of that Send, so the walk does not enter it."""
    frame = thread.frames[scope]
    for (node, send), task in frame.in_order():
        if task.result is None and send is not None:
            yield send, (*frame.origin.path, node), task
        elif task.result is None and task.inner is not None:
            yield from _unfinished_sends(thread, task.inner)
