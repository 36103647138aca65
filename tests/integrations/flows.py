"""Workflows around one function, which run it live and then from the log."""

from inspect import iscoroutinefunction

import eventgraph


def then_asks(function):
    """A workflow that asks about the function's result, so that an answer has it run again."""

    @eventgraph.workflow(name="flow")
    def flow():
        eventgraph.interrupt(result := function())
        return result

    @eventgraph.workflow(name="flow")
    async def async_flow():
        eventgraph.interrupt(result := await function())
        return result

    return async_flow if iscoroutinefunction(function) else flow


def run_twice(engine, thread="t"):
    """The result of `then_asks`, which must be the same from the log as it was live."""
    asked = engine.run(thread=thread)
    finished = engine.resume(asked, True)
    assert finished.values["result"] == asked.interrupt_value
    return asked.interrupt_value
