"""The stored spelling of each scalar that JSON lacks."""

import re
from base64 import b64decode, b64encode
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple
from uuid import UUID

from eventgraph.core.codec.wire import Mismatch, Wire

_ESCAPED = re.compile(r"(?:[^\\]++|\\[\\nrtxuU])*+")


class Scalar(NamedTuple):
    tag: str
    type: type
    write: Callable[[Any], Wire]
    read: Callable[[Wire], Any]


def _write_clock(value: datetime | time) -> Wire:
    """ISO text, or `[text, details]` for what ISO leaves out."""
    from zoneinfo import ZoneInfo  # Slow to import, and rarely needed.

    details: dict[str, Wire] = {"fold": 1} if value.fold else {}
    zone = value.tzinfo
    if isinstance(zone, ZoneInfo) and zone.key:
        details["zone"] = zone.key
    elif zone is not None:
        offset = zone.utcoffset(None)
        if offset is None:
            raise Mismatch("its time zone cannot be stored; use zoneinfo.ZoneInfo(key)")
        if zone.tzname(None) != timezone(offset).tzname(None):
            details["name"] = zone.tzname(None)
        if offset and abs(offset) < timedelta(seconds=1):  # `fromisoformat` may read it as UTC.
            raise Mismatch("a time zone less than a second from UTC cannot be stored")
    return [value.isoformat(), details] if details else value.isoformat()


def _read_clock(kind: type[datetime] | type[time], data: Wire) -> datetime | time:
    from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

    details: dict[str, Wire]
    text, details = data if type(data) is list else [data, {}]
    value = kind.fromisoformat(text).replace(fold=details.get("fold", 0))
    if "zone" in details:
        try:
            return value.replace(tzinfo=ZoneInfo(details["zone"]))
        except ZoneInfoNotFoundError:
            return value  # A log must open on any machine. The offset keeps the instant.
    if details.get("name") is not None and (offset := value.utcoffset()) is not None:
        return value.replace(tzinfo=timezone(offset, details["name"]))
    return value


def _unescape(data: str) -> str:
    if not _ESCAPED.fullmatch(data):  # The codec would only warn, and guess.
        raise ValueError("it has an unknown escape")
    return data.encode("ascii").decode("unicode_escape")


SCALARS = (
    Scalar("int", int, hex, lambda data: int(data, 16)),
    Scalar("float", float, repr, float),
    Scalar("str", str, lambda value: value.encode("unicode_escape").decode(), _unescape),
    Scalar(
        "bytes", bytes, lambda value: b64encode(value).decode(), partial(b64decode, validate=True)
    ),
    Scalar("datetime", datetime, _write_clock, lambda data: _read_clock(datetime, data)),
    Scalar("time", time, _write_clock, lambda data: _read_clock(time, data)),
    Scalar("date", date, date.isoformat, date.fromisoformat),
    Scalar(
        "timedelta",
        timedelta,
        lambda value: [value.days, value.seconds, value.microseconds],
        lambda data: timedelta(*data),
    ),
    Scalar("decimal", Decimal, str, Decimal),
    Scalar("uuid", UUID, str, UUID),
    Scalar("path", type(Path()), str, Path),
    Scalar("posix_path", PurePosixPath, str, PurePosixPath),
    Scalar("windows_path", PureWindowsPath, str, PureWindowsPath),
)
BY_TYPE = {scalar.type: scalar for scalar in SCALARS}
BY_TAG = {scalar.tag: scalar for scalar in SCALARS}
