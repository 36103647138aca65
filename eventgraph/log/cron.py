"""When a cron expression next fires, across changes of the clocks.

An expression that names its hours keeps to the wall clock, and each time that it names fires once
a day. Where the clocks repeat an hour, it fires the first time round. Where they skip one, it fires
an hour later, so 02:30 becomes 03:30. An expression for every hour keeps to elapsed time.

`cronsim` does the same only for some expressions, and may give a time that has passed. So it is
asked about plain wall times, which are placed in the zone here.
"""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from eventgraph.core.errors import InvalidArgument

_DAY = timedelta(days=1)
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_UP_TO_SUNDAY = re.compile(r"(MON|TUE|WED|THU|FRI|SAT)-SUN", re.IGNORECASE)
"""`cronsim` reads SUN as 0, and so refuses SAT-SUN. Sunday is also 7."""


def next_time(cron: str, timezone: str, after: datetime) -> datetime | None:
    """The first time past `after`, in UTC. Raises `InvalidArgument` for a bad `cron` or zone."""
    zone = _zone(timezone)
    local = after.astimezone(zone)
    fields = _NICKNAMES.get(cron.strip().lower()) or _UP_TO_SUNDAY.sub(r"\1-7", cron)
    try:
        is_hourly = len((ticks := CronSim(fields, local)).hours) == 24
    except (CronSimError, ValueError) as error:
        raise InvalidArgument(
            f"`cron` is minute, hour, day, month and weekday, as in '0 7 * * MON-FRI', "
            f"not {cron!r:.80}: {error}."
        ) from None
    times: Iterator[datetime]
    if is_hourly:
        if ticks.fixup_tz:  # It takes "0-23" for named hours, unless there is a field of seconds.
            ticks = CronSim(f"0 {fields}", local)
        times = (tick.astimezone(UTC) for tick in ticks)
    else:
        times = _by_wall_clock(fields, zone, after)
    return next((time for time in times if time > after), None)


def _by_wall_clock(cron: str, zone: ZoneInfo, after: datetime) -> Iterator[datetime]:
    """The times in order, from about `after` on."""
    # Just after the clocks went forward, a skipped time may still be to come.
    offset = min(time.astimezone(zone).utcoffset() or timedelta() for time in (after - _DAY, after))
    skipped: list[datetime] = []
    for wall in CronSim(cron, (after.astimezone(UTC) + offset).replace(tzinfo=None)):
        time = wall.replace(tzinfo=zone).astimezone(UTC)
        if time.astimezone(zone).replace(tzinfo=None) != wall:
            skipped.append(time)
            continue
        while skipped and skipped[0] <= time:
            yield skipped.pop(0)
        yield time
    yield from skipped


def _zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidArgument(
            f"`timezone` is a name such as 'Europe/Paris' or 'UTC', not {name!r:.80}."
        ) from None
