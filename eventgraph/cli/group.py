"""The group that finds the commands, and turns their errors into messages."""

from importlib import import_module
from typing import Any

import click

from eventgraph import EventgraphError
from eventgraph.cli import commands, output
from eventgraph.cli.arguments import rejoined
from eventgraph.cli.output import Exit
from eventgraph.core.errors import suggest

_COMMANDS_BY_MODULE = {
    "run": "run resume recover answer fork abandon submit wait worker chat demo",
    "read": "threads inbox show history events search tui",
    "debug": "replay whatif diff blame check stats draw audit",
    "exchange": "export import takeup",
    "upkeep": "verify rebuild backup delete prune redact",
}
_MODULE_OF = {name: m for m, names in _COMMANDS_BY_MODULE.items() for name in names.split()}


class Commands(click.Group):
    """Imports a module of `commands` only when one of its commands is needed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULE_OF)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        module = import_module(f"{commands.__name__}.{_MODULE_OF[cmd_name]}")
        command: click.Command = getattr(module, f"{cmd_name}_command")
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if ctx.resilient_parsing:
            return super().resolve_command(ctx, rejoined(args))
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
