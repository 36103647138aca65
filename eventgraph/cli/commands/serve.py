"""The command that serves graphs over HTTP."""

import logging
import os
import secrets
from typing import Any

import click

from eventgraph import Log
from eventgraph.cli import output, params
from eventgraph.cli.opening import import_graph
from eventgraph.cli.running import on_signal
from eventgraph.extras import missing_extra


@click.command("serve")
@click.argument(
    "graphs", metavar="GRAPH...", nargs=-1, required=True, shell_complete=params.complete_files
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=2024,
    metavar="N",
    help="Default: 2024. With 0, any that is free.",
)
@click.option("--host", default="127.0.0.1", metavar="ADDRESS", help="Default: 127.0.0.1.")
@click.option("--allow-host", multiple=True, metavar="NAME", help="Also answer to this host name.")
@click.option("--allow-origin", multiple=True, metavar="URL", help="Let this site's pages call it.")
@click.option("--concurrency", type=int, metavar="N", help="Run at most N threads. Default: 256.")
@params.context
@params.db
def serve_command(
    graphs: tuple[str, ...],
    port: int,
    host: str,
    allow_host: tuple[str, ...],
    allow_origin: tuple[str, ...],
    concurrency: int | None,
    context: Any,
    db: str,
) -> None:
    """Serve graphs to LangGraph's clients, and run their threads.

    GRAPH is file.py:name or module:name. Every request needs the token in EVENTGRAPH_TOKEN, or else
    the one that is printed. SIGTERM or Ctrl-C stops it at safe points.
    """
    try:
        from eventgraph.serve.app import DEFAULT_CONCURRENCY, AgentServer
        from eventgraph.serve.listening import HttpServer, bind
    except ImportError as error:
        raise missing_extra("serve", "Serving") from error

    given = os.environ.pop("EVENTGRAPH_TOKEN", "").strip()  # No tool's process inherits it.
    token, name = given or secrets.token_urlsafe(32), f"[{host}]" if ":" in host else host
    app = AgentServer(
        *map(import_graph, dict.fromkeys(graphs)),
        log=db,
        token=token,
        hosts=[name, *allow_host],
        origins=allow_origin,
        concurrency=DEFAULT_CONCURRENCY if concurrency is None else concurrency,
        context_for=None if context is None else lambda _: context,
    )
    with bind(host, port) as listener:
        with Log(db) as log:  # So that a bad one is refused as by any command.
            output.remark(f"Serving {log.path} on http://{name}:{listener.getsockname()[1]}")
        if not given:
            output.remark(f"Token: {token}")
        logging.basicConfig(format="%(asctime)s  %(message)s", datefmt="%H:%M:%S")
        server = HttpServer(app)
        with on_signal(lambda: setattr(server, "should_exit", True)):  # uvicorn raises it again.
            server.run([listener])
