"""A URL in place of a file."""

import json

from tests.cli.shell import next_command

FLOW = """
from eventgraph import START, Channel, Graph

graph = Graph({"x": Channel()}, name="asks")
graph.add_node("ask", lambda state, ctx: {"x": ctx.interrupt("Go?")})
graph.add_edge(START, "ask")
"""


def test_the_commands_work_and_never_show_the_password(cli, postgres_server, url):
    (cli.folder / "asks.py").write_text(FLOW)
    said = []

    def command(*args, **options):
        said.append(done := cli(*args, "--db", url, **options))
        return done

    command("submit", "asks.py:graph", "--thread", "t")
    command("worker", "asks.py:graph", "--drain")
    hint = next_command(command("wait", "t", exits=3))
    cli.env["PGPASSWORD"] = postgres_server.password
    cli.paste(hint.replace("GRAPH", "asks.py:graph").replace("JSON", "'\"hush-hush-now\"'"))
    del cli.env["PGPASSWORD"]
    assert json.loads(command("show", "t", "--json").stdout)["values"] == {"x": "hush-hush-now"}
    command("fork", "t", "--at", "0")
    command("replay", "asks.py:graph", "t")
    command("show", "missing", exits=2)
    command("show", url, exits=2)
    redacted = command("redact", "--yes", stdin=b"hush-hush-now", exits=1)
    assert "server's WAL" in redacted.stderr
    assert [
        done.args for done in said if postgres_server.password in done.stdout + done.stderr
    ] == []
