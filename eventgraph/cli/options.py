"""Options that several commands share."""

import re
from datetime import UTC, datetime, timedelta
from typing import Any

import click

from eventgraph.cli import completion, output
from eventgraph.cli.inputs import read_json

DB_VARIABLE = "EVENTGRAPH_DB"
DB_DEFAULT = "eventgraph.db"

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def age(text: str) -> datetime:
    """An option's `type`: the moment that lies `text`, such as "90m", in the past."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", text.strip())
    if not match:
        raise ValueError(f"{text!r} is not an age such as 30s, 10m, 2h, 7d or 4w.")
    try:
        return datetime.now(UTC) - timedelta(**{_UNITS[match[2]]: float(match[1])})
    except OverflowError:
        raise ValueError(f"{text!r} is too long ago.") from None


def place(text: str) -> int | str:
    return int(text) if re.fullmatch(r"-?\d+", text) else text


def _rename(text: str) -> tuple[str, str]:
    old, _, new = text.partition("=")
    if not (old and new):
        raise ValueError(f"{text!r} is not of the form OLD=NEW.")
    return old, new


def _effect_choice(text: str) -> tuple[str, Any]:
    """Keys and JSON may both hold "=", so the text is split where a choice begins."""
    if match := re.fullmatch(r"(.+?)=(live|held|recorded|\{.*|@.+)", text, re.DOTALL):
        key, choice = match.groups()
        return key, choice if choice.isalpha() else read_json(choice, "--effect")
    raise ValueError(
        f"""{text!r} is not KEY=live, KEY=held, KEY=recorded or KEY='{{"result": ...}}'."""
    )


def _reserve_stdout(ctx: click.Context, _option: click.Parameter, as_json: bool) -> bool:
    if as_json and not ctx.resilient_parsing:  # Completions go to stdout too.
        output.reserve_stdout(ctx)
    return as_json


db = click.option(
    "--db",
    metavar="FILE|URL",
    envvar=DB_VARIABLE,
    default=DB_DEFAULT,
    shell_complete=completion.files,
    help=f"The log. Default: ${DB_VARIABLE}, else {DB_DEFAULT}.",
)
as_json = click.option(
    "--json", "as_json", is_flag=True, callback=_reserve_stdout, help="Print JSON, and only JSON."
)
at = click.option(
    "--at", type=place, metavar="STEP", help="A step number or checkpoint id. Default: the end."
)
limit = click.option("--limit", type=click.IntRange(1, 2**31), metavar="N", help="List at most N.")
interrupt = click.option(
    "--interrupt", metavar="ID", help="The question to answer, as in THREAD:ID."
)
max_steps = click.option(
    "--max-steps", type=click.IntRange(0), metavar="N", help="Pause after N more steps."
)
renames = click.option(
    "--rename",
    "renames",
    type=_rename,
    metavar="OLD=NEW",
    multiple=True,
    callback=lambda _ctx, _option, pairs: dict(pairs),
    help="A node, channel or reducer renamed since the thread last ran. Repeatable.",
)
effects = click.option(
    "--effect",
    "effects",
    type=_effect_choice,
    metavar="KEY=CHOICE",
    multiple=True,
    callback=lambda _ctx, _option, pairs: dict(pairs),
    help='live, held, recorded, or {"result": JSON} for a stub. The KEY * is every other '
    "unrepeatable effect. Repeatable.",
)
