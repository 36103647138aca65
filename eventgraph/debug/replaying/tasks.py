"""Checking one task against today's graph. Each function raises `Differs`."""

from eventgraph.core import events as ev
from eventgraph.core.codec.wire import Wire
from eventgraph.core.errors import EventgraphError, NodeTimeout
from eventgraph.core.state import Task
from eventgraph.debug.replaying.matching import (
    Differs,
    by_channel,
    described,
    expect,
    expect_failure,
)
from eventgraph.debug.replaying.prompter import Prompter
from eventgraph.debug.replaying.scopes import Scope
from eventgraph.debug.replaying.stage import Stage
from eventgraph.debug.replaying.takes import Take
from eventgraph.engine.stepping import subgraphs
from eventgraph.engine.stepping.outcomes import Done, Failed, Outcome, cause_of, fault_of
from eventgraph.engine.values.draft import private


def check_function(stage: Stage, scope: Scope, key: ev.TaskKey, task: Task) -> Exception | None:
    """Run the task's attempts again. Gives the exception, if the last one fails as it did."""
    take = scope.takes[key]
    for earlier, as_it_was in take.retried:
        if earlier.asked:
            _check_attempt(stage, scope, key, earlier, as_it_was)
        elif not timed_out(earlier):
            _check_retried(stage, scope, key, earlier, as_it_was)
    return _check_attempt(stage, scope, key, take, task)


def timed_out(take: Take) -> bool:
    return take.fault is not None and take.fault.type == NodeTimeout.__name__


def _check_attempt(
    stage: Stage, scope: Scope, key: ev.TaskKey, take: Take, task: Task
) -> Exception | None:
    outcome, prompter = _perform(stage, scope, key, take, task)
    if prompter.differs:
        raise prompter.differs
    error = outcome.cause if isinstance(outcome, Failed) else None
    if take.fault and isinstance(outcome, Done):
        error = _refusal(scope, key, outcome)
    expect_failure(take.fault, error)
    if isinstance(outcome, Done) and not take.fault:
        prompter.check_nothing_is_left_out()
        _check_result(task, outcome)
    elif take.fault:
        _check_calls_before_failure(scope, key, take, prompter)
    return error


def _check_calls_before_failure(
    scope: Scope, key: ev.TaskKey, take: Take, prompter: Prompter
) -> None:
    """When one branch of an async node fails, how far the others have got is a matter of time."""
    if not (take.faults and scope.function(key[0]).is_async):
        prompter.check_nothing_is_left_out()


def check_inputs(outer: Scope, key: ev.TaskKey, recorded: list[ev.Write]) -> None:
    host, send = key
    received = outer.received(outer.frame.channels, send)
    writes = subgraphs.inputs(outer.reader, received, host, outer.subgraph(host))
    expect("write", "its subgraph's input differs.", by_channel(recorded), by_channel(writes))


def check_outputs(outer: Scope, host: str, task: Task, exports: list[ev.Write]) -> None:
    writes = subgraphs.outputs(outer.reader.program, host, outer.subgraph(host), exports)
    expect("write", "its subgraph's output differs.", by_channel(task.writes), by_channel(writes))


def _perform(
    stage: Stage, scope: Scope, key: ev.TaskKey, take: Take, task: Task
) -> tuple[Outcome, Prompter]:
    node, send = key
    assert take.end is not None
    prompter = Prompter(task, take, concurrent=scope.function(node).is_async)
    received = scope.received(take.end.channels, send)
    scope.reader.state(received)  # A value that no longer fits its type is not the node's fault.
    return stage.perform(scope.reader, scope.frame.step, key, received, take, prompter), prompter


def _check_retried(stage: Stage, scope: Scope, key: ev.TaskKey, take: Take, task: Task) -> None:
    """The attempt may fail in any way, since the thread kept nothing of it but its effects.

    It need not fail at all, unless an effect made it: a failure outside effects comes and goes.
    """
    assert take.fault is not None
    outcome, prompter = _perform(stage, scope, key, take, task)
    if prompter.differs and prompter.differs.kind != "failure":
        raise prompter.differs
    if isinstance(outcome, Failed) and not prompter.differs:
        retry = scope.reader.program.nodes[key[0]].retry
        if retry is None or take.number >= retry.tries:
            summary = f"its attempt {take.number} fails, and is no longer retried."
            raise Differs("failure", summary, error=outcome.cause)
        if described(fault_of(outcome.cause)) == described(take.fault):
            _check_calls_before_failure(scope, key, take, prompter)
    elif any(described(fault) == described(take.fault) for fault in take.faults.values()):
        summary = f"its attempt {take.number} no longer fails with its effect."
        raise Differs("failure", summary, described(take.fault))
    elif isinstance(outcome, Done):
        prompter.check_nothing_is_left_out()


def _check_result(task: Task, done: Done) -> None:
    assert task.result is not None
    expect("write", "its writes differ.", by_channel(task.writes), by_channel(done.writes))
    expect("route", "its Command differs.", _command(task.result), _command(done))


def _command(result: ev.TaskCompleted | Done) -> Wire:
    sends = [{"node": send.node, "input": by_channel(send.input)} for send in result.sends]
    return {"goto": result.goto and sorted(result.goto), "sends": sends}


def _refusal(scope: Scope, key: ev.TaskKey, done: Done) -> Exception | None:
    """What a reducer raises on the task's result, which the log shows as the task's failure."""
    node, _ = key
    tasks = scope.frame.in_order()
    earlier = tasks[: [other for other, _ in tasks].index(key)]
    try:
        channels = scope.written(scope.widened(scope.frame.channels), earlier)
        channels = private(scope.reader, channels, done.writes, node)
        for dispatch in done.sends:
            private(scope.reader, channels, dispatch.input, node)
    except EventgraphError as error:
        return cause_of(error)
    return None
