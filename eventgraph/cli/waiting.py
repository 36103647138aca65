"""What `wait` and `submit --wait` share: wait for a thread, then say how it stands."""

from contextlib import suppress
from typing import NoReturn

import click

from eventgraph import Log, WaitTimeout
from eventgraph.cli import output
from eventgraph.cli.exits import Exit
from eventgraph.cli.failures import print_fault
from eventgraph.cli.hints import say_how_to_go_on
from eventgraph.cli.views import print_state


def wait_and_report(
    log: Log, thread: str, timeout: float | None, *, graph: str = "GRAPH", as_json: bool
) -> NoReturn:
    try:
        state = log.wait(thread, timeout=timeout)
        status = Exit.of_run(state.status)
    except WaitTimeout as error:
        output.remark(str(error))
        state, status = log.state(thread), Exit.PAUSED
    with suppress(output.ReaderLeft):  # The exit status is still the run's.
        print_state(state, as_json=as_json)
        if not as_json:
            print_fault(log, state)
    say_how_to_go_on(state, db=log.path, graph=graph)
    click.get_current_context().exit(status)
