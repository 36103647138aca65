"""`--meta`, on the commands that set a thread's metadata and filter by it."""

from eventgraph import Engine
from tests.engines import chain


def test_threads_and_the_inbox_filter_by_metadata(cli, tmp_path):
    graph = chain(ask=lambda state, ctx: {"x": ctx.interrupt("?")})
    with Engine(graph, tmp_path / "eventgraph.db") as engine:
        for n in (1, 2):
            engine.run(thread=f"t{n}", metadata={"owner": "ada", "n": n})
    for command in ("threads", "inbox"):
        lines = cli.lines(command, "--meta", "owner=ada", "--meta", "n=2")
        assert [line["thread"] for line in lines] == ["t2"]
    cli("threads", "--meta", "owner", exits=2)
