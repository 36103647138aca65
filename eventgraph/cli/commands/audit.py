"""`eventgraph audit`."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import click
import msgspec

from eventgraph import CorruptLog
from eventgraph.cli import completion, options, output
from eventgraph.cli.exits import Exit
from eventgraph.cli.logs import open_to_read

if TYPE_CHECKING:
    from eventgraph.strict import Finding

_FIELDS = ("thread", "position", "step", "node", "verdict", "problem", "receipt")
_HEADER = ("call", "step", "node", "verdict", "epoch", "outcome", "model")
_COLOURS = {"verified": "green", "redacted": "yellow"}


@click.command("audit")
@click.argument("thread", shell_complete=completion.threads)
@click.option("--requests", is_flag=True, help="With --json, add each rebuilt request.")
@options.db
@options.as_json
@click.pass_context
def command(ctx: click.Context, thread: str, requests: bool, db: str, as_json: bool) -> None:
    """Rebuild each model request from records and epochs, and check it against its receipt.

    Subagents' calls are included. Exits 1 unless every call is verified or redacted, and names
    what is wrong.
    """
    from eventgraph.strict import audit  # It brings asyncio, which `--help` has no need of.

    if requests and not as_json:
        raise click.UsageError("--requests needs --json.")
    lines, ok = [], True
    with open_to_read(db) as log:
        try:
            for finding in audit(log, thread):
                ok &= finding.ok
                lines.append(_data(finding, requests))
        except CorruptLog as error:
            output.error(str(error))
            ok = False
    if as_json:
        output.json_lines(lines)
    elif lines:
        _show(lines)
    elif ok:
        output.line("No model calls.")
    ctx.exit(Exit.OK if ok else Exit.FAILED)


def _data(finding: "Finding", with_request: bool) -> dict[str, Any]:
    names = [*_FIELDS, "request"] if with_request else _FIELDS
    data: dict[str, Any] = msgspec.to_builtins({name: getattr(finding, name) for name in names})
    return data


def _show(lines: list[dict[str, Any]]) -> None:
    output.table(map(_row, lines), header=_HEADER)
    for problem in dict.fromkeys(line["problem"] for line in lines if line["problem"]):
        output.line(problem)
    counts = Counter(line["verdict"] for line in lines)
    output.line(", ".join(f"{n:,} {verdict}" for verdict, n in counts.items()))


def _row(line: dict[str, Any]) -> list[str | output.Cell]:
    receipt, verdict = line["receipt"] or {}, line["verdict"]
    return [
        f"{line['thread']}@{line['position']}",
        str(line["step"]),
        line["node"],
        output.Cell(verdict, _COLOURS.get(verdict, "red")),
        receipt.get("epoch", "")[:12],
        receipt.get("outcome", ""),
        receipt.get("model", ""),
    ]
