"""The two agents of `docs/custom-agents.md`, loaded from that page, and a model for each."""

import re
import sys
from functools import cache
from itertools import repeat
from pathlib import Path
from types import ModuleType

from eventgraph.models import ScriptedProvider, ToolCall

PAGE = Path(__file__).parents[2] / "docs" / "custom-agents.md"

INPUTS = {
    "support": {
        "messages": "Call the refund function with dollars 250.",
        "customer": {"name": "Ada"},
    },
    "desk": {"messages": "Call transfer_to_billing. Is invoice 7 paid?"},
}
"""They name the tool, since the live tests' small model would otherwise call none."""

_REPLIES = {
    "support": [
        ToolCall("refund", {"dollars": 250}),
        "I have refunded it.",
        '{"summary": "Refunded.", "solved": true}',
    ],
    "desk": [ToolCall("transfer_to_billing"), ToolCall("get_invoice", {"number": 7}), "Paid."],
}


def source(name):
    return re.search(rf"```python\n# {name}\.py\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]


@cache
def sample(name):
    module = sys.modules[f"sample_{name}"] = ModuleType(f"sample_{name}")
    exec(source(name), vars(module))
    return module


def model_for(name):
    """It goes by the request alone, so it answers alike in any process."""

    def answer(request):
        return _REPLIES[name][sum(message.role == "assistant" for message in request.messages)]

    return ScriptedProvider(repeat(answer))


def finish(engine, result):
    """Approve each call, and have one that is in doubt run again."""
    while result.interrupted:
        result = engine.resume(result, "retry" if result.interrupts[0].kind == "effect" else True)
    return result
