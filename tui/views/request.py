"""The exact request behind a model's reply."""

from itertools import takewhile

from eventgraph import InvalidArgument, Log
from eventgraph.debug.recording import Recording
from eventgraph.debug.stored import parts
from eventgraph.debug.text import value_data
from eventgraph.models import ModelCall, model_calls
from eventgraph.tui.rows import ShowRequest
from eventgraph.tui.sheet import Sheet
from eventgraph.tui.spot import Place
from eventgraph.tui.text import FAINT, NAME, counted, tokens
from eventgraph.tui.views.chat import replies_back, reply_behind, show_earlier, show_message

_MESSAGES_AT_FIRST = 200


def read_call(log: Log, cursor: Place, wanted: ShowRequest | None) -> ModelCall:
    """The call that gave a reply or, with none named, the last call up to the cursor."""
    recording = Recording(log, cursor.thread)
    if wanted is None:  # A call of this step may have no reply.
        calls = model_calls(log, cursor.thread, after=recording.step_at(cursor.position).first - 1)
        if begun := list(takewhile(lambda call: call.position <= cursor.position, calls)):
            return begun[-1]
    replies = replies_back(recording, cursor.position, None)
    if reply := reply_behind(wanted, replies) if wanted else next(replies, None):
        return next(model_calls(log, cursor.thread, after=reply.call - 1))
    what = "gave this message" if wanted else "was made up to the cursor"
    raise InvalidArgument(f"No recorded model call {what}.")


def show_request(sheet: Sheet, call: ModelCall) -> None:
    request = call.request
    data = value_data(request)
    title = request.model or "Request"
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
    if reply := call.reply:
        cost = f"stop: {reply.stop_reason} · {tokens(reply.usage)}"
        sheet.heading("Reply", right=(cost, FAINT), value=value_data(reply))
        show_message(sheet, value_data(reply.message), ("reply",))
    elif call.partial:
        show_message(sheet, value_data(call.partial), ("reply",))
    if call.error:
        sheet.heading("The call failed")
        sheet.fault(call.error, ("error",))
