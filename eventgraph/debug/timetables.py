"""Schedules and shared limits in words, as the commands and the TUI show them."""

from eventgraph.debug.text import time_left
from eventgraph.log.schedules import Schedule
from eventgraph.log.shared_limits import SharedLimit

SCHEDULE_COLUMNS = "schedule", "graph", "when", "next", "runs", "latest"
LIMIT_COLUMNS = "limit", "running", "waiting", "calls/min", "tokens/min", "covers"


def schedule_row(schedule: Schedule) -> tuple[str, ...]:
    """Its cells hold the user's text, which is not yet safe to print."""
    when = (
        f"{schedule.cron} ({schedule.timezone})"
        if schedule.cron
        else f"every {schedule.every:,.10g}s"
    )
    if schedule.next_run:
        next_run = time_left(schedule.next_run)
    elif schedule.copied:
        next_run = f"copy from {schedule.copied}"
    else:
        next_run = "paused" if schedule.paused else "ended"
    latest = schedule.error or schedule.last_thread or ""
    return schedule.name, schedule.graph, when, next_run, f"{schedule.runs:,}", latest


def limit_row(limit: SharedLimit) -> tuple[str, ...]:
    """Like `schedule_row`."""
    covered = {"model": limit.models, "tool": limit.tools, "step": limit.steps, "node": limit.nodes}
    return (
        limit.name,
        _share(len(limit.running), limit.concurrency),
        f"{len(limit.waiting):,}",
        _share(limit.calls, limit.calls_per_minute),
        _share(limit.tokens, limit.tokens_per_minute),
        ", ".join(f"{kind} {name}" for kind, names in covered.items() for name in names),
    )


def _share(used: int, most: int | None) -> str:
    return f"{used:,} of {most:,}" if most else f"{used:,}"
