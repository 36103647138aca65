"""The exact request behind a model's reply, with its receipt if a strict profile sent it.

It needs the model layer, which is slow to import, so the browser imports it on first use.
"""

from dataclasses import dataclass
from itertools import takewhile

from eventgraph import InvalidArgument, Log
from eventgraph.core.codec.wire import Wire
from eventgraph.debug.browsing.recording import Recording
from eventgraph.debug.browsing.values import parts
from eventgraph.debug.text import counted, duration, value_data
from eventgraph.models import ModelCall, model_calls
from eventgraph.strict import Finding, Outcome, Verdict, audit_call
from eventgraph.tui.cursor import ID_CHARS, ThreadPlace, call_after, dispatched_epoch, epoch_of_call
from eventgraph.tui.rows import RowSheet, ShowRequest
from eventgraph.tui.text import BAD, FAINT, GOOD, NAME, WAITING, tokens
from eventgraph.tui.views.chat import replies_back, reply_behind, show_earlier, show_message

_MESSAGES_AT_FIRST = 200
_VERDICT_STYLES = {Verdict.VERIFIED: GOOD, Verdict.REDACTED: WAITING}
_OUTCOME_STYLES = {Outcome.SUCCEEDED: GOOD, Outcome.FAILED: BAD}


@dataclass(frozen=True)
class InspectedCall:
    call: ModelCall
    finding: Finding | None
    """What an audit says of the call, if it has a receipt."""


def read_request(log: Log, place: ThreadPlace, wanted: ShowRequest | None) -> InspectedCall:
    recording = Recording(log, place.thread)
    call = _find_call(recording, place, wanted)
    has_receipt = epoch_of_call(recording, recording.step_at(call.position), call.position)
    return InspectedCall(
        call, audit_call(log, place.thread, call.position) if has_receipt else None
    )


def _find_call(recording: Recording, place: ThreadPlace, wanted: ShowRequest | None) -> ModelCall:
    """The call that gave a reply or, with none named, the last call up to the cursor."""
    log = recording.log
    if wanted is None:  # A call of this step may have no reply.
        entry = recording.entry(place.position)
        last = (dispatched_epoch(entry.event) and call_after(recording, entry)) or place.position
        calls = model_calls(log, place.thread, after=recording.step_at(place.position).first - 1)
        if begun := list(takewhile(lambda call: call.position <= last, calls)):
            return begun[-1]
    replies = replies_back(recording, place.position, None)
    if reply := reply_behind(wanted, replies) if wanted else next(replies, None):
        return next(model_calls(log, place.thread, after=reply.call - 1))
    what = "gave this message" if wanted else "was made up to the cursor"
    raise InvalidArgument(f"No recorded model call {what}.")


def show_request(sheet: RowSheet, inspected: InspectedCall) -> None:
    call, finding = inspected.call, inspected.finding
    if finding:
        _show_finding(sheet, finding)
    request = finding.request if finding and finding.request else call.request
    data = value_data(request)
    title = f"Request to {request.model}" if request.model else "Request"
    extent = f"{counted(len(request.messages), 'message')}, {counted(len(request.tools), 'tool')}"
    sheet.heading(title, right=(extent, FAINT), value=data)
    settings = {k: v for k, v in value_data(request.settings).items() if v is not None}
    for name, value in {**settings, "schema": request.schema}.items():
        if value is not None:
            sheet.value((name, NAME), value, ("setting", name))
    for tool in request.tools:
        spec = {"description": tool.description, "parameters": tool.parameters}
        sheet.value((f"tool {tool.name}", NAME), spec, ("tool", tool.name), open_levels=0)
    messages = [message for _, message in parts(data["messages"])]
    start = show_earlier(sheet, messages, ("messages",), _MESSAGES_AT_FIRST)
    for index, message in enumerate(messages[start:], start):
        show_message(sheet, message, ("messages", index))
    for retry in call.retries:
        wait = f"tried again after {duration(retry.wait)}"
        sheet.heading((f"Attempt {retry.attempt} failed", WAITING), right=(wait, FAINT))
        sheet.note(retry.error, indent=2)
    if reply := call.reply:
        cost = f"stop: {reply.stop_reason} · {tokens(reply.usage)}"
        sheet.heading("Reply", right=(cost, FAINT), value=value_data(reply))
        show_message(sheet, value_data(reply.message), ("reply",))
    elif call.partial:
        show_message(sheet, value_data(call.partial), ("reply",))
    if call.error:
        sheet.heading("The call failed")
        sheet.fault(call.error, ("error",))


def _show_finding(sheet: RowSheet, finding: Finding) -> None:
    def fact(name: str, text: str, value: Wire, style: str = "") -> None:
        sheet.add((f"{name:<10}", NAME), (text, style), indent=2, key=("fact", name), value=value)

    receipt, epoch = finding.receipt, finding.epoch
    style = _VERDICT_STYLES.get(finding.verdict, BAD)
    verdict = finding.verdict.upper() if style == BAD else finding.verdict.value
    sheet.heading("Receipt: ", (verdict, style), value=value_data(receipt))
    if finding.problem:
        sheet.note(finding.problem, style, indent=2)
    if receipt:
        outcome = receipt.outcome.replace("_", " ") + f": {receipt.error}" * bool(receipt.error)
        fact("outcome", outcome, outcome, _OUTCOME_STYLES.get(receipt.outcome, WAITING))
        fact("provider", receipt.provider, receipt.provider)
        fact("request", receipt.request_digest[:ID_CHARS], receipt.request_digest)
        fact("epoch", f"{receipt.epoch[:ID_CHARS]} of {receipt.owner}", receipt.epoch)
    if epoch:
        records = f"{counted(epoch.end - epoch.start, 'record')} from number {epoch.start:,}"
        fact("feed", f"{epoch.feed}: {records}", value_data(epoch))
        if epoch.artifacts:
            listed = ", ".join(f"{each.name} ({each.kind})" for each in epoch.artifacts)
            fact("artifacts", listed, value_data(epoch.artifacts))
        if epoch.extends:
            fact("extends", epoch.extends[:ID_CHARS], epoch.extends)
    if finding.request is None:
        sheet.gap()
        sheet.note("What was sent cannot be rebuilt. This is only what the graph presented:", style)
