"""Which of a tool's errors leave it unknown whether the tool acted.

Client libraries share no base class for these, and none of them may be imported here, so they are
known by the names of their classes.
"""

import re
from contextlib import suppress
from operator import attrgetter

from eventgraph.agents.tools import ToolError
from eventgraph.core.errors import InDoubt

GATEWAY_GAVE_UP = (502, 504, 524)
"""The statuses of a proxy that passed a request on, and got no proper answer in time."""

_UNANSWERED = re.compile(
    "InDoubt|Timed?[Oo]ut|Deadline(Exceeded|Error)"
    "|Connection(Reset|Aborted|Closed|Lost)|Disconnected|BrokenPipe|SSLEOF"
    "|IncompleteRead|ChunkedEncoding|ClientPayload|RemoteProtocol"
)
_UNANSWERED_IN_HTTPX = re.compile(r"http(x|core)\d*\.(Read|Write)Error")
"""Elsewhere, as in `tarfile`, these names mean something else."""
_UNSENT = re.compile("Connect(ion)?Timeout|PoolTimeout|Connect(or)?Error")
_STATUS_ATTRIBUTES = ("status", "status_code", "response.status_code")


class CallLost(InDoubt):
    """The call may have taken effect, but whatever ran it has ended, so the run can go on."""


def may_have_acted(error: BaseException, handled: BaseException | None = None) -> bool:
    """Whether `error`, or one that led to it, is a time-out or a connection that broke.

    A `ToolError` is the tool's own verdict, whatever led to it. `handled` is the exception that
    was being handled when the tool began, which Python puts at the end of the chain.
    """
    pending: list[tuple[BaseException | None, bool]] = [(error, False)]
    seen = {id(handled)} - {id(error)}
    while pending:
        each, is_connecting = pending.pop()
        if each is None or id(each) in seen or isinstance(each, ToolError):
            continue
        seen.add(id(each))
        # A client's failure to connect is caused by the socket's own time-out or reset.
        is_its_cause = is_connecting and type(each).__module__ in ("builtins", "ssl")
        if is_unsent(each):
            is_connecting = True
        elif not is_its_cause and (_is_unanswered(each) or _is_from_gateway(each)):
            return True
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        pending += [(led, is_connecting) for led in (each.__cause__, each.__context__, *members)]
    return False


def is_unsent(error: BaseException | None) -> bool:
    """Whether it is a client's word that no connection was made, so that nothing was sent."""
    return any(_UNSENT.search(kind.__name__) for kind in type(error).__mro__)


def _is_unanswered(error: BaseException) -> bool:
    return any(
        _UNANSWERED.search(kind.__name__)
        or _UNANSWERED_IN_HTTPX.fullmatch(f"{kind.__module__}.{kind.__name__}")
        for kind in type(error).__mro__
    )


def _is_from_gateway(error: BaseException) -> bool:
    for attribute in _STATUS_ATTRIBUTES:
        with suppress(Exception):  # It may be missing, or a property that raises.
            if attrgetter(attribute)(error) in GATEWAY_GAVE_UP:
                return True
    return False
