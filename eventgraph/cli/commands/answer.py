"""`eventgraph answer`."""

import click

from eventgraph import InvalidResume, ThreadState
from eventgraph.cli import completion, options
from eventgraph.cli.hints import say_how_to_go_on
from eventgraph.cli.inputs import read_json
from eventgraph.cli.logs import open_to_write
from eventgraph.cli.views import print_state


@click.command("answer")
@click.argument("thread", shell_complete=completion.threads)
@click.argument("answer")
@options.interrupt
@options.db
@options.as_json
def command(thread: str, answer: str, interrupt: str | None, db: str, as_json: bool) -> None:
    """Record an answer for a worker or the next resume. No node runs.

    ANSWER is JSON, @FILE, or - for standard input.
    """
    value = read_json(answer, "ANSWER")
    with open_to_write(db) as log:
        question = _first_question(log.state(thread)) if interrupt is None else interrupt
        state = log.answer(thread, {question: value})
    print_state(state, as_json=as_json)
    say_how_to_go_on(state, db=db)


def _first_question(state: ThreadState) -> str:
    for waiting in state.interrupts:
        if waiting.kind != "breakpoint":
            return waiting.id
    message = f"Thread {state.thread!r} ({state.status}) has no open question."
    if state.status == "running":
        message = (
            f"Thread {state.thread!r} is running. Name the question with --interrupt, or `wait` "
            "to see which are still open. Nothing was stored."
        )
    raise InvalidResume(message, thread=state.thread)
