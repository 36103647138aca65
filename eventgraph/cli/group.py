"""The entry point: it loads the command that was named, and turns its errors into messages."""

import gc
import re
from importlib import import_module
from itertools import chain
from typing import Any

import click

from eventgraph import EventgraphError, StorageError
from eventgraph.cli import output
from eventgraph.cli.commands import COMMANDS
from eventgraph.cli.output import ExitStatus
from eventgraph.core.errors import suggest

_MODULE_OF = {
    name: module
    for modules in COMMANDS.values()
    for module, names in modules.items()
    for name in names
}
_THREAD_AS_GRAPH = re.compile(r"[^:]*(?<!\.py)(:q\d+)?")
"""What a user gave who left GRAPH out, such as t1 or t1:q12."""


class _LazyGroup(click.Group):
    """Imports a module of `commands` only when one of its commands is needed."""

    def main(self, *args: Any, **options: Any) -> Any:
        """On Windows, click would expand ~, * and %NAME% in ids and JSON, even inside quotes."""
        return super().main(*args, **{"windows_expand_args": False, **options})

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULE_OF)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Names alone, by topic, since a line for each would not fit a screen."""
        rows = [(topic, ", ".join(chain(*each.values()))) for topic, each in COMMANDS.items()]
        with formatter.section("Commands, each with its own --help"):
            formatter.write_dl(rows)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULE_OF:
            return None
        gc.disable()  # What is imported is no garbage, and walking it slows a short command.
        try:
            module = import_module(f"eventgraph.cli.commands.{_MODULE_OF[cmd_name]}")
        finally:
            gc.freeze()
            gc.enable()
        command: click.Command = getattr(module, f"{cmd_name}_command")
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if ctx.resilient_parsing:  # The shell is asking for completions.
            return super().resolve_command(ctx, _rejoined(args))
        if args[0] != "search" and any(map(_is_stray_url, ["", *args], args)):
            ctx.fail("A log's URL goes after --db.")  # Any other error would show its password.
        if args[0] not in _MODULE_OF:
            ctx.fail(f"No such command {args[0]!r}. {suggest(args[0], self.list_commands(ctx))}")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        """An `EventgraphError` that a command lets through is its caller's mistake."""
        output.set_up(ctx)
        try:
            return super().invoke(ctx)
        except EventgraphError as error:
            output.error(str(error))
            if isinstance(error, StorageError):
                from eventgraph.cli.hints import say_how_to_name_a_log  # Only errors need it.

                say_how_to_name_a_log(ctx)
            ctx.exit(ExitStatus.USAGE)
        except click.MissingParameter as error:
            graph = error.ctx and error.ctx.params.get("graph")
            lacks_thread = error.param and error.param.name == "thread"
            if lacks_thread and isinstance(graph, str) and _THREAD_AS_GRAPH.fullmatch(graph):
                message = f"GRAPH, which is file.py:name or module:name, goes before {graph!r}."
                raise click.UsageError(message, error.ctx) from None
            raise


def _rejoined(words: list[str]) -> list[str]:
    """Undo Bash's splitting of `flow.py:graph` and `--db=FILE` into three words each."""
    joined: list[str] = []
    for word in words:
        if len(joined) > 1 and joined[-1] in (":", "="):
            joined[-2:] = ["".join([*joined[-2:], word])]
        else:
            joined.append(word)
    return joined


def _is_stray_url(previous: str, argument: str) -> bool:
    return previous != "--db" and argument.lower().startswith(("postgresql://", "postgres://"))


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="eventgraph", message="%(package)s %(version)s")
def main() -> None:
    """Run durable workflows, and look into their log. To see one, try `eventgraph demo`.

    GRAPH is file.py:name or module:name. The exit status is 0 for completed, 1 for failed,
    2 for bad usage or input, and 3 for paused.
    """
