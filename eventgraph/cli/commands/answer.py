"""`eventgraph answer`."""

import click

from eventgraph import InvalidResume
from eventgraph.cli import completion, options
from eventgraph.cli.hints import say_how_to_go_on
from eventgraph.cli.inputs import read_json
from eventgraph.cli.logs import open_to_write, question_named
from eventgraph.cli.views import print_state
from eventgraph.log.answers import question_for, store_answers
from eventgraph.log.views import plain_state_of


@click.command("answer")
@click.argument("thread", shell_complete=completion.threads)
@click.argument("answer")
@options.interrupt
@options.db
@options.as_json
def command(thread: str, answer: str, interrupt: str | None, db: str, as_json: bool) -> None:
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
