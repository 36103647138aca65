from importlib.metadata import version
from pathlib import Path

import click
import pytest

from eventgraph.cli import main

CONTEXT = click.Context(main)
DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("name", main.list_commands(CONTEXT))
def test_a_command_has_help_docs_and_the_shared_options(name):
    command = main.get_command(CONTEXT, name)
    manual = "".join(page.read_text(encoding="utf-8") for page in DOCS.glob("*.md"))
    assert command.name == name
    assert f"eventgraph {name}" in manual
    for leaf in command.commands.values() if isinstance(command, click.Group) else [command]:
        options = [option for option in leaf.params if isinstance(option, click.Option)]
        flags = {max(option.opts, key=len) for option in options}
        assert leaf.help
        assert [option.name for option in options if not option.help] == []
        assert flags >= ({"--db"} if name in ("tui", "mcp", "serve") else {"--db", "--json"})
        assert [flag for flag in flags if flag not in manual] == []


def test_the_help_names_every_command_on_one_screen(cli):
    cli.env["COLUMNS"] = "80"
    lines = cli("--help").stdout.splitlines()
    assert len(lines) < 24
    assert max(map(len, lines)) <= 80
    assert set(main.list_commands(CONTEXT)) <= set(" ".join(lines).replace(",", "").split())


def test_the_version(cli):
    assert cli("--version").stdout == f"eventgraph {version('eventgraph')}\n"


@pytest.mark.parametrize(("args", "status"), [("--help", 0), ("threads", 2)])
def test_slow_libraries_are_not_imported(cli, args, status):
    cli.env["PYTHONPROFILEIMPORTTIME"] = "1"
    imported = {line.split()[-1] for line in cli(args, exits=status).stderr.splitlines()}
    assert "click" in imported
    slow = {"httpx", "textual", "asyncio", "rich.console", "pdb", "charset_normalizer"}
    assert imported & slow == set()
