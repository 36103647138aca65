"""The group that finds the commands, and turns their errors into messages."""

import pkgutil
from importlib import import_module
from typing import Any

import click

from eventgraph import EventgraphError
from eventgraph.cli import commands, completion, output
from eventgraph.cli.exits import Exit
from eventgraph.core.errors import suggest


class Commands(click.Group):
    """Each module of `commands` is a command, and is imported only when it is needed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = import_module(f"{commands.__name__}.{cmd_name}").command
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if ctx.resilient_parsing:
            return super().resolve_command(ctx, completion.rejoined(args))
        if args[0] != "search" and any(map(_is_stray_url, ["", *args], args)):
            ctx.fail("A log's URL goes after --db.")  # Any other error would show its password.
        known = self.list_commands(ctx)
        if args[0] not in known:
            ctx.fail(f"No such command {args[0]!r}. {suggest(args[0], known)}")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        """An `EventgraphError` that a command lets through is its caller's mistake."""
        output.set_up(ctx)
        try:
            return super().invoke(ctx)
        except EventgraphError as error:
            output.error(str(error))
            ctx.exit(Exit.USAGE)


def _is_stray_url(previous: str, argument: str) -> bool:
    return previous != "--db" and argument.lower().startswith(("postgresql://", "postgres://"))


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="eventgraph", message="%(package)s %(version)s")
def main() -> None:
    """Run durable workflows, and look into their log.

    GRAPH is file.py:name or module:name. The exit status is 0 for completed, 1 for failed,
    2 for bad usage or input, and 3 for paused.
    """
