"""Reading the errors that servers report, whose shapes differ from one to the next."""

import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import NamedTuple

import msgspec

# Once a reply has begun its status is spent, and only its name tells an error's kind.
_STATUS_BY_CODE = {
    "invalid_request_error": 400,
    "context_length_exceeded": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "conflict_error": 409,
    "request_too_large": 413,
    "insufficient_quota": 429,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "timeout_error": 504,
    "overloaded_error": 529,
}
# Both vendors report an empty account with the status of a rate limit.
_OUT_OF_FUNDS = frozenset({"insufficient_quota", "enforced_spend_limit_reached"})


class Complaint(NamedTuple):
    """What a server said was wrong."""

    message: str
    code: str | None = None
    status: int = 500
    out_of_funds: bool = False


def is_error(data: object) -> bool:
    """Whether JSON that came with a successful status reports an error all the same."""
    return isinstance(data, dict) and (bool(data.get("error")) or data.get("object") == "error")


def read_complaint(body: str) -> Complaint:
    """Find the message and the code in `body`. If it has no known shape, it is the message."""
    try:
        data = msgspec.json.decode(body)
    except (msgspec.DecodeError, RecursionError):
        return Complaint(body)
    match data:
        case {"error": dict(error)} | [{"error": dict(error)}] | dict(error):
            message = error.get("message") or error.get("error") or error.get("detail") or body
            code, kind = error.get("code"), error.get("type")
            details = error.get("details")
            detail = details.get("error_code") if isinstance(details, dict) else None
            names = [name for name in (detail, code, kind) if isinstance(name, str)]
            statuses = [code] if isinstance(code, int) and 400 <= code < 600 else []
            statuses += [_STATUS_BY_CODE[name] for name in names if name in _STATUS_BY_CODE]
            name, status = next(iter(names), None), next(iter(statuses), 500)
            return Complaint(str(message), name, status, not _OUT_OF_FUNDS.isdisjoint(names))
    return Complaint(body)


def is_passing(status: int, said: Complaint, headers: Mapping[str, str]) -> bool:
    """Whether the same request may succeed later."""
    if (advice := headers.get("x-should-retry")) in ("true", "false"):
        return advice == "true"
    if said.out_of_funds:
        return read_retry_after(headers) is not None
    return status in (408, 409, 429) or status >= 500


def read_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the seconds that a response asks its client to wait, if it does."""
    for name, unit_s in ("retry-after-ms", 0.001), ("retry-after", 1.0):
        with suppress(KeyError, ValueError):
            return max(0.0, float(headers[name]) * unit_s)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(0.0, mktime_tz(date) - time.time())
    return None
