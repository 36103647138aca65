"""The query behind a page of the thread list."""

from collections.abc import Collection, Mapping
from typing import Any

from msgspec.structs import asdict

from eventgraph.log.postgres.schema import encoded, last_commit
from eventgraph.log.store import Query, added_column

SUMMARY = "s.position, s.time_us, s.status, s.graph, s.owner, s.interrupts, s.due_us"
COPIED = added_column("threads", "t.id", "copied", "text")

_LISTING = f"""
SELECT t.name, p.name, t.base, t.created_us, c.last, c.step, c.time_us, k.name, {COPIED}, {SUMMARY}
FROM summaries s JOIN threads t ON t.id = s.thread LEFT JOIN threads p ON p.id = t.parent
LEFT JOIN threads k ON k.id = t.caller
CROSS JOIN LATERAL ({last_commit("t.id", "last, step, time_us")}) c
WHERE NOT t.deleted
"""
_FILTERS = {
    "status": "s.status = %(status)s",
    "graph": "s.graph = %(graph)s",
    "parent": """t.parent = (
        SELECT id FROM threads WHERE sha256(name) = sha256(%(parent)s) AND NOT deleted
    )""",
    "name_contains": "position(%(name_contains)s IN t.lower_name) > 0",
    "since_us": "s.time_us >= %(since_us)s",
    "before_us": "s.time_us < %(before_us)s",
    "due_by_us": f"s.due_us <= %(due_by_us)s AND {COPIED} IS NULL",
}
_REPAIR_COLUMNS = {
    "thread": "bigint",
    "position": "bigint",
    "time_us": "bigint",
    "status": "bytea",
    "graph": "bytea",
    "owner": "bytea",
    "interrupts": "bytea",
    "due_us": "bigint",
}
# It hides the table, as the latest of each thread's stored and repaired summaries.
_WITH_REPAIRS = f"""
WITH summaries AS (
    SELECT DISTINCT ON (thread) * FROM (
        SELECT *, false AS repaired FROM eventgraph.summaries UNION ALL SELECT *, true FROM unnest(
            {", ".join(f"%(all_{name})s::{kind}[]" for name, kind in _REPAIR_COLUMNS.items())}
        )
    ) AS either ORDER BY thread, position DESC, repaired DESC
)
"""


def page_query(
    query: Query, limit: int, repairs: Collection[Mapping[str, Any]]
) -> tuple[str, dict[str, Any]]:
    """The SQL and its parameters. `repairs` are rows of `summaries` that could not be stored."""
    values = {k: encoded(v) if isinstance(v, str) else v for k, v in asdict(query).items()}
    terms = [term for name, term in _FILTERS.items() if values[name] is not None]
    if query.name_contains:
        values["name_contains"] = bytes.lower(values["name_contains"] or b"")
    if query.with_interrupts:
        terms.append("s.interrupts IS NOT NULL AND t.caller IS NULL")
    if query.with_interrupts or query.status not in (None, "completed"):
        terms.append("s.status != 'completed'")  # Says that the partial index serves.
    beyond, order = (">", "ASC") if query.oldest_first else ("<", "DESC")
    if query.after:
        values["time"], values["name"] = query.after[0], encoded(query.after[1])
        terms.append(
            f"s.time_us {beyond}= %(time)s AND (s.time_us, t.name) {beyond} (%(time)s, %(name)s)"
        )
    sql = f"{' AND '.join([_LISTING, *terms])} ORDER BY s.time_us {order}, t.name {order}"
    if repairs:
        sql = _WITH_REPAIRS + sql
        values |= {f"all_{name}": [row[name] for row in repairs] for name in _REPAIR_COLUMNS}
    return f"{sql} LIMIT {limit:d}", values
