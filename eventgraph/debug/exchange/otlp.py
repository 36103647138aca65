"""Sending recorded runs to an OpenTelemetry collector."""

from collections.abc import Iterable
from contextlib import closing
from itertools import islice
from urllib.parse import urlsplit

from eventgraph.core.errors import EventgraphError, InvalidArgument
from eventgraph.debug.exchange.selection import select_threads
from eventgraph.debug.exchange.spans import spans_of
from eventgraph.debug.progress import Meter, OnProgress
from eventgraph.extras import missing_extra
from eventgraph.log.log import Log

_SPANS_PER_REQUEST = 500


def export_otlp(
    log: Log,
    url: str,
    threads: str | Iterable[str] | None = None,
    *,
    progress: OnProgress | None = None,
) -> int:
    """Send those threads, or all, as traces with their recorded times. Returns how many spans.

    `url` is an OTLP/HTTP endpoint; without a path, "/v1/traces" is added. Headers and time-outs
    come from OpenTelemetry's environment variables. It needs the `otlp` extra.

    Names and error types are sent. Values, prompts, replies and error messages are not.
    """
    endpoint = _endpoint(url)
    try:
        from eventgraph.debug.exchange.otlp_sender import Sender
    except ImportError as error:
        raise missing_extra("otlp", "Sending traces") from error
    chosen = select_threads(log, threads)
    meter, sent = Meter(len(chosen), progress), 0
    spans = (span for info in meter.over(chosen) for span in spans_of(log, info))
    with closing(Sender(endpoint)) as sender:
        while batch := list(islice(spans, _SPANS_PER_REQUEST)):
            if not sender.send(batch):
                raise EventgraphError(
                    f"The collector took {sent:,} spans, and then no more. Check its address, and "
                    "that it speaks OTLP over HTTP. Sending again repeats the same span ids."
                )
            sent += len(batch)
    return sent


def _endpoint(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise InvalidArgument("A collector's address is a URL such as http://collector:4318.")
    return url if parts.path.strip("/") else parts._replace(path="/v1/traces").geturl()
