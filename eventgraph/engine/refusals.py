"""The error for a call that does not suit its thread, which names the call that does."""

from eventgraph.core.errors import (
    EventgraphError,
    IncompleteRun,
    InvalidResume,
    NodeFailed,
    NothingToRecover,
    PendingInterrupts,
    RunCancelled,
)
from eventgraph.core.state import Thread
from eventgraph.core.status import BROKEN, FINISHED, Status
from eventgraph.log.journal import Journal
from eventgraph.log.tasks import failure_lines, failures_of
from eventgraph.log.views import (
    interrupts_of,
)


def run_refusal(journal: Journal) -> EventgraphError:
    interrupted = journal.status is Status.INTERRUPTED
    problem = "it cannot take new input until that run ends, or you abandon it"
    return refusal(PendingInterrupts if interrupted else IncompleteRun, journal, problem)


def resume_refusal(journal: Journal) -> EventgraphError:
    return refusal(InvalidResume, journal, "there is no pause to resume from")


def answer_refusal(journal: Journal) -> EventgraphError:
    return refusal(InvalidResume, journal, "it takes no answer")


def recover_refusal(journal: Journal) -> EventgraphError:
    interrupted = journal.status is Status.INTERRUPTED
    kind = PendingInterrupts if interrupted else NothingToRecover
    return refusal(kind, journal, "there is nothing to recover")


def abandon_refusal(journal: Journal) -> EventgraphError:
    return refusal(NothingToRecover, journal, "there is no run to abandon")


def list_failures(error: EventgraphError, thread: Thread) -> None:
    """Give the error that a run ended with its `failures`, and a note that names the Sends."""
    failures = vars(error)["failures"] = failures_of(thread)
    if len(failures) > 1 or any(task.send is not None for task in failures):
        error.add_note("\n".join(failure_lines(failures)))


def result_refusal(journal: Journal) -> EventgraphError:
    name, released = journal.name, journal.thread.released
    if released and (fault := released.error):
        where = f" in node {released.node!r}" if released.node else ""
        message = f"Thread {name!r} has failed{where} with {fault}"
        error = NodeFailed(message, thread=name, node=released.node)
        list_failures(error, journal.thread)
        error.add_note(f"{fault.traceback}Mend the cause, then recover it.")
        return error
    kind = RunCancelled if journal.status is Status.CANCELLED else IncompleteRun
    return refusal(kind, journal, "it has no result")


def refusal(kind: type[EventgraphError], journal: Journal, problem: str) -> EventgraphError:
    status = journal.status
    interrupts = interrupts_of(journal.name, journal.thread) if status is Status.INTERRUPTED else []
    questions = [f"{i.id} from {i.node!r}" for i in interrupts if i.kind != "breakpoint"]
    if questions:
        more = ", ..." if len(questions) > 5 else ""
        stands = f"is waiting for an answer to {', '.join(questions[:5])}{more}"
        way_on = "Answer with `resume`"
    elif status in FINISHED:
        stands, way_on = f"has finished ({status})", "Start a further turn with `run`, or fork it"
    elif status in (Status.SUBMITTED, Status.SLEEPING):
        stands, way_on = f"is {status}", "Leave it to a worker, or continue it with `resume`"
    elif status in BROKEN:
        stands, way_on = f"was broken off ({status})", "Continue it with `recover`"
    else:
        stands, way_on = f"is paused ({status}) with no open question", "Continue it with `resume`"
    return kind(
        f"Thread {journal.name!r} {stands}, so {problem}. {way_on}. Nothing was stored.",
        thread=journal.name,
        status=status,
        interrupts=interrupts,
    )
