"""What a shell offers for an argument. It imports no graph, and reaches no server."""

import re

import click
from click.shell_completion import CompletionItem

from eventgraph import EventgraphError, Log, Status
from eventgraph.log.locations import is_url

_THREADS_MAX = 200
_NEEDS_NO_QUOTES = re.compile(r"\w[\w@%+./-]*")


def files(_ctx: click.Context, _parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, type="file")]


def statuses(_ctx: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
    return [status.value for status in Status if status.startswith(typed)]


def threads(ctx: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
    """The latest ones. Bash inserts an offer as it is, so ids that need quotes are left out."""
    if is_url(db := ctx.params["db"]):
        return []
    try:
        with Log(db, readonly=True) as log:
            found = log.threads(name_contains=typed or None, limit=_THREADS_MAX)
    except EventgraphError:
        return []
    names = (info.thread for info in found)
    return [name for name in names if name.startswith(typed) and _NEEDS_NO_QUOTES.fullmatch(name)]


def threads_or_files(
    ctx: click.Context, parameter: click.Parameter, typed: str
) -> list[str] | list[CompletionItem]:
    return threads(ctx, parameter, typed) or files(ctx, parameter, typed)


def rejoined(words: list[str]) -> list[str]:
    """Bash hands `flow.py:graph` over as three words, and `--db=FILE` too."""
    joined: list[str] = []
    for word in words:
        if len(joined) > 1 and joined[-1] in (":", "="):
            joined[-2:] = ["".join([*joined[-2:], word])]
        else:
            joined.append(word)
    return joined
