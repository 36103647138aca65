"""`eventgraph chat`."""

from pathlib import Path

import click

from eventgraph import Engine
from eventgraph.cli import completion, options
from eventgraph.cli.graphs import import_graph


@click.command("chat")
@click.argument("graph", required=False, shell_complete=completion.files)
@click.option("--thread", default="chat", metavar="THREAD", help="Default: chat.")
@click.option(
    "--folder",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="What the built-in agent may read. Default: the current folder.",
)
@click.option("--model", metavar="NAME", help="Default: $OPENAI_MODEL or $ANTHROPIC_MODEL.")
@click.option("--base-url", metavar="URL", help="Default: $OPENAI_BASE_URL or $ANTHROPIC_BASE_URL.")
@click.option(
    "--api-key-env",
    metavar="VARIABLE",
    help="The variable that holds the server's key. Default: the vendor's, for its own hosts only.",
)
@click.option(
    "--provider",
    type=click.Choice(["openai", "anthropic"]),
    help="The server's format. Default: openai, unless only Anthropic's variables are set.",
)
@options.db
@options.as_json
def command(
    graph: str | None,
    thread: str,
    folder: Path | None,
    model: str | None,
    base_url: str | None,
    api_key_env: str | None,
    provider: str | None,
    db: str,
    as_json: bool,
) -> None:
    """Talk with an agent. Quit or kill it, start it again, and it carries on.

    GRAPH is file.py:name or module:name, and has a `messages` channel. Without one, a built-in
    agent answers questions about a folder, which it can only read.
    """
    # The model layer is slow to import.
    from eventgraph.cli.chat.assistant import assistant_graph, connect
    from eventgraph.cli.chat.session import Session

    if graph is None:
        connected = connect(provider, model, base_url, api_key_env)
        agent = assistant_graph(connected, folder or Path(), Path(db))
    elif folder or model or base_url or api_key_env or provider:
        raise click.UsageError(
            "--folder, --model, --base-url, --api-key-env and --provider are for the built-in "
            "agent. GRAPH brings its own model and tools."
        )
    else:
        agent = import_graph(graph)
    with Engine(agent, db) as engine:
        click.get_current_context().exit(Session(engine, thread, as_json).run())
