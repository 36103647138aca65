"""The filter of the table of threads, as it is typed."""

import shlex
from dataclasses import dataclass, field

from eventgraph import InvalidArgument, Status
from eventgraph.core.errors import suggest
from eventgraph.core.status import SHORT_WORDS
from eventgraph.debug.browsing.threads import ThreadFilter
from eventgraph.debug.diagnosis.overview import KINDS, LineFilter, parse_time, parse_tokens
from eventgraph.log.metadata import parse_terms

FILTER_HINT = (
    "Part of an id, status:failed, graph:NAME, has:error, tool:NAME, time:>2s, tokens:>50k, "
    'meta:KEY=VALUE, text:"words in any event"'
)

_STATUSES = {each.value: each for each in Status} | SHORT_WORDS
_TERMS = "status", "graph", "text", "has", "tool", "time", "tokens", "meta"
_HAS = *KINDS, "finding", "none"


@dataclass(frozen=True)
class TypedFilter:
    """A filter as it was typed, and what it means."""

    typed: str = ""
    listed: ThreadFilter = field(default_factory=ThreadFilter)
    assessed: LineFilter = field(default_factory=LineFilter)
    text: str | None = None
    """What some event of the thread must hold."""


def words_of(typed: str) -> list[str]:
    """As a shell splits them, unless a quote is left open."""
    try:
        return shlex.split(typed)
    except ValueError:
        return typed.split()


def parse_filter(typed: str) -> TypedFilter:
    """All that is no term is part of the thread's id."""
    words = words_of(typed)
    pairs = [word.partition(":") for word in words]
    terms = {name: value for name, _, value in pairs if name in _TERMS and value}
    name = " ".join(word for word in words if word.partition(":")[0] not in terms)
    status, has = terms.get("status", "").lower(), terms.get("has", "").lower()
    if status and status not in _STATUSES:
        raise InvalidArgument(f"{status!r} is not a status. {suggest(status, _STATUSES)}")
    if has and has not in _HAS:
        raise InvalidArgument(f"{has!r} is not a kind of finding. {suggest(has, _HAS)}")
    assessed = LineFilter(
        has or None,
        terms.get("tool"),
        parse_time(terms["time"]) if "time" in terms else None,
        parse_tokens(terms["tokens"]) if "tokens" in terms else None,
    )
    metadata = parse_terms(value for term, _, value in pairs if term == "meta" and value)
    listed = ThreadFilter(
        name or None, _STATUSES.get(status), terms.get("graph"), (*metadata.items(),)
    )
    return TypedFilter(typed.strip(), listed, assessed, terms.get("text"))
