"""HTTP clients whose requests are effects of the task that makes them.

    openai = OpenAI(http_client=client())

`clients` moves the bytes, and `exchange` decides what each outcome means. `requests` says what is
logged of a request, and `credentials` what never is. `formats` and `replies` know the wire formats
of model calls.
"""

from typing import Any

from eventgraph.engine.current import watch_threads
from eventgraph.extras import missing_extra

try:
    import httpx2
except ImportError as error:
    raise missing_extra("http", "Recorded HTTP") from error

from eventgraph.integrations.http.clients import AsyncRecordingClient, RecordingClient

__all__ = ["async_client", "client"]

_AS_IN_THE_SDKS = {
    "follow_redirects": True,
    "limits": httpx2.Limits(max_connections=1000, max_keepalive_connections=100),
}


def client(**options: Any) -> httpx2.Client:
    """A client for an SDK's `http_client=`, or for your own requests. Outside a run it is plain.

    In a run, each response is logged, and a task that runs again gets it from the log. A model
    request that a crash cut short is sent again. Any other POST is in doubt, and the thread asks.
    An async SDK, such as `AsyncOpenAI`, takes `async_client()`.

    `options` are those of `httpx2.Client`. Unless they say otherwise, it follows redirects.
    """
    watch_threads()
    return RecordingClient(**{**_AS_IN_THE_SDKS, **options})


def async_client(**options: Any) -> httpx2.AsyncClient:
    """`client` for async code. One serves any number of event loops."""
    watch_threads()
    return AsyncRecordingClient(**{**_AS_IN_THE_SDKS, **options})
