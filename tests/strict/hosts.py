"""Short ways to play the host, to read what a server got, and to damage a log."""

from contextlib import closing, contextmanager

import apsw
import pytest
from msgspec.structs import replace

from eventgraph import NodeFailed
from eventgraph.log.store import commit_hash, root_hash
from eventgraph.log.views import LATEST
from eventgraph.models import OpenAIProvider, ToolCall
from eventgraph.strict import audit
from tests.models.servers import Says
from tests.stores import store_of

ADDS = Says(calls=[ToolCall("add", {"a": 1, "b": 2}, "c1")])


def connect(url):
    return OpenAIProvider(base_url=url, model="m", api_key="", backoff=0)


def begin(profile, *messages, owner="alice", **options):
    """Append the messages to the owner's feed, and activate them."""
    feed = profile.feed(owner, "chat")
    for message in messages:
        feed.append(message)
    profile.activate(owner, feed.epoch(**options))
    return feed


def sent(request):
    return [(message["role"], message["content"]) for message in request.json["messages"]]


def verdicts(log, thread="t"):
    return [finding.verdict for finding in audit(log, thread)]


@contextmanager
def fails_with(kind, match=None):
    with pytest.raises(NodeFailed, match=match) as caught:
        yield caught
    assert isinstance(caught.value.__cause__, kind), caught.value


def edit_rows(db, old, new):
    """As someone would with plain SQL."""
    with closing(apsw.Connection(str(db))) as connection:
        connection.execute("UPDATE commits SET events = replace(events, ?, ?)", (old, new))


def edit_and_rechain(log, old, new):
    """So that the log's own hashes show nothing."""
    with store_of(log).edit() as editor:
        for head in editor.heads():
            previous = root_hash(head.name)
            for c in editor.read(head.id, 1, LATEST, 10_000):
                events = c.events.replace(old.encode(), new.encode())
                previous = commit_hash(previous, c.position, c.last, c.step, c.time_us, events)
                editor.rewrite(head.id, replace(c, events=events, hash=previous))
