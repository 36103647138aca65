"""The routes of crons, which are the log's schedules."""

from datetime import UTC, datetime
from typing import Any, Literal
from uuid import uuid4

from msgspec import Struct

from eventgraph.engine.jsondata import to_data
from eventgraph.log.access import schedules_of
from eventgraph.log.schedules import Schedule
from eventgraph.serve.calls import (
    ApiCall,
    Json,
    Limit,
    NoArguments,
    Offset,
    Order,
    Refusal,
    given_metadata,
    has_all,
    page_of,
    shown_metadata,
)
from eventgraph.serve.runs import RunSettings, check_input

CRONS_MAX = 1000
"""For each caller."""


class CronChange(RunSettings, kw_only=True):
    schedule: str | None = None
    timezone: str | None = None
    end_time: datetime | None = None
    enabled: bool | None = None
    on_run_completed: Literal["keep"] = "keep"

    @property
    def until(self) -> datetime | None:
        end = self.end_time
        return end and end.replace(tzinfo=end.tzinfo or UTC)


class NewCron(CronChange, kw_only=True):
    assistant_id: str
    schedule: str
    multitask_strategy: Literal["enqueue"] = "enqueue"


def _names(call: ApiCall) -> list[str]:
    return sorted({n for n in schedules_of(call.log).changed(0)[1] if n.startswith(call.prefix)})


def _find(call: ApiCall) -> Schedule:
    name = call.prefix + call.path["cron_id"]
    if name in _names(call) and (schedule := schedules_of(call.log).find(name)):
        return schedule
    raise Refusal(404, f"There is no cron {call.path['cron_id']!r:.100}.")


def _shown_cron(call: ApiCall, schedule: Schedule) -> Json:
    shown = {
        "cron_id": call.id_of(schedule.name),
        "assistant_id": schedule.graph,
        "thread_id": schedule.thread and call.id_of(schedule.thread),
        "schedule": schedule.cron or f"every {schedule.every:g} s",
        "timezone": schedule.timezone,
        "end_time": schedule.until,
        "next_run_date": schedule.next_run,
        "enabled": not schedule.paused,
        "created_at": schedule.created,
        "updated_at": schedule.updated,
        "payload": {"assistant_id": schedule.graph, "input": schedule.input},
        "metadata": shown_metadata(schedule.metadata),
        "user_id": call.user,
        "on_run_completed": None if schedule.thread else "keep",
    }
    return dict(to_data(shown))


def _switched(call: ApiCall, schedule: Schedule, enabled: bool | None) -> Json:
    if enabled is not None:
        switch = call.log.resume_schedule if enabled else call.log.pause_schedule
        schedule = switch(schedule.name)
    return _shown_cron(call, schedule)


def create(call: ApiCall, given: NewCron) -> Json:
    thread = call.thread().name if "thread_id" in call.path else None
    check_input(call, given.assistant_id, given.input)
    if len(_names(call)) >= CRONS_MAX:
        raise Refusal(429, f"There are {CRONS_MAX:,} crons, which is the most. Delete one.")
    schedule = call.log.schedule(
        f"{call.prefix}{uuid4()}",
        given.assistant_id,
        cron=given.schedule,
        timezone=given.timezone,
        input=given.input,
        thread=thread,
        until=given.until,
        metadata=given_metadata(given.metadata) | call.mark,
    )
    return _switched(call, schedule, given.enabled)


def update(call: ApiCall, given: CronChange) -> Json:
    old = _find(call)
    if given.input is not None:
        check_input(call, old.graph, given.input)
    cron = given.schedule or old.cron
    schedule = call.log.schedule(
        old.name,
        old.graph,
        every=None if cron else old.every,
        cron=cron,
        timezone=given.timezone or (cron and old.timezone),
        input=old.input if given.input is None else given.input,
        thread=old.thread,
        until=given.until if "end_time" in (call.body or ()) else old.until,  # Null removes it.
        catch_up=old.catch_up,
        priority=old.priority,
        metadata=old.metadata | given_metadata(given.metadata),
    )
    return _switched(call, schedule, given.enabled)


def delete(call: ApiCall, _given: NoArguments) -> None:
    call.log.remove_schedule(_find(call).name)


class CronQuery(Struct):
    assistant_id: str | None = None
    thread_id: str | None = None
    enabled: bool | None = None
    metadata: Json = {}


class CronSearch(CronQuery):
    limit: Limit = 10
    offset: Offset = 0
    sort_by: Literal[
        "cron_id",
        "assistant_id",
        "thread_id",
        "created_at",
        "updated_at",
        "next_run_date",
        "end_time",
    ] = "created_at"
    sort_order: Order = "desc"
    select: list[str] = []


def _matches(call: ApiCall, given: CronQuery) -> list[Json]:
    fields: dict[str, Any] = {
        n: getattr(given, n) for n in ("assistant_id", "thread_id", "enabled")
    }
    wanted = {name: value for name, value in fields.items() if value is not None}
    found = filter(None, map(schedules_of(call.log).find, _names(call)))
    shown = (_shown_cron(call, schedule) for schedule in found)
    return [c for c in shown if has_all(c, wanted) and has_all(c["metadata"], given.metadata)]


def search(call: ApiCall, given: CronSearch) -> list[Json]:
    return page_of(_matches(call, given), given)


def count(call: ApiCall, given: CronQuery) -> int:
    return len(_matches(call, given))
