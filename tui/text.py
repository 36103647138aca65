"""Styled lines. All text reaches the screen through `line`, which makes it harmless."""

from collections.abc import Iterable
from functools import lru_cache

from rich.cells import cell_len
from textual.content import Content

from eventgraph import Status, Usage
from eventgraph.core.status import PAUSED
from eventgraph.debug.text import safe_line, safe_text

Part = str | tuple[str, str] | Content
"""Plain text, text with its style, or a finished line."""

GOOD = "$text-success"
BAD = "$text-error"
WAITING = "$text-warning"
NAME = "$text-primary"
KEY = "bold $text-accent"
FAINT = "$foreground 60%"
FUTURE = "not bold $foreground 40%"
STRONG = "bold"

_PART_CHARS_MAX = 1000  # No terminal is wider.
_STATUS_STYLES = {
    Status.COMPLETED: GOOD,
    Status.RUNNING: f"bold {NAME}",
    Status.SUBMITTED: NAME,
    Status.ABANDONED: FAINT,
}


def line(*parts: Part) -> Content:
    """The parts as one line, in which neither markup nor control characters mean anything."""
    return Content.assemble(*map(_harmless, parts))


def _harmless(part: Part) -> Part:
    if isinstance(part, Content):
        return part
    if isinstance(part, str):
        return safe_line(part[:_PART_CHARS_MAX])
    return safe_line(part[0][:_PART_CHARS_MAX]), part[1]


def spread(left: Part, right: Part, width: int) -> Content:
    """`left`, and `right` at the far edge. If both do not fit, `left` keeps half the width."""
    right = line(right)
    if not right:
        return line(left).truncate(width, ellipsis=True)
    left = line(left)
    right = right.truncate(max(width // 2, width - left.cell_length - 1), ellipsis=True)
    room = max(width - right.cell_length - 1, 1)
    return line(left.truncate(room, ellipsis=True, pad=True), " ", right)


def shortened(name: str, width: int) -> str:
    """The name, cut in the middle, since ids tend to differ at their ends."""
    name = safe_line(name)
    if cell_len(name) <= width:
        return name
    kept = width - 1
    while cell_len(short := f"{name[: kept - kept // 2]}…{name[len(name) - kept // 2 :]}") > width:
        if (kept := kept - 1) < 0:
            return ""
    return short


def column(names: Iterable[str], cells_max: int) -> list[Content]:
    """The names, padded to one width with a space to spare."""
    cells = [line(shortened(name, cells_max)) for name in names]
    width = max((cell.cell_length for cell in cells), default=0) + 1
    return [cell.truncate(width, pad=True) for cell in cells]


def wrapped(text: str, width: int, lines_max: int) -> tuple[list[str], bool]:
    """The text's first lines at that width, and whether more follow."""
    width = max(width, 8)
    lines = _wrapped(text[: (width + 1) * (lines_max + 1)], width)
    return lines[:lines_max], len(lines) > lines_max


@lru_cache(maxsize=256)
def _wrapped(text: str, width: int) -> list[str]:
    """A line that is broken keeps its indentation."""
    lines = []
    for each in safe_text(text).split("\n"):
        if cell_len(each) <= width:
            lines.append(each)
            continue
        margin = min(len(each) - len(each.lstrip(" ")), width // 2)
        lines += [" " * margin + part.plain for part in Content(each[margin:]).wrap(width - margin)]
    return lines


def tokens(usage: Usage) -> str:
    if usage.total_tokens is None:
        return "tokens not reported"
    return f"{usage.input_tokens:,} in, {usage.output_tokens:,} out"


def amount(tokens: int | None) -> str:
    """Such as "759", "1.5k" or "201k". Empty for none."""
    if not tokens or tokens < 1000:
        return str(tokens or "")
    size, unit = (tokens / 1e6, "M") if tokens >= 999_500 else (tokens / 1e3, "k")
    return f"{size:.{int(size < 9.95)}f}{unit}"


def status_word(status: Status) -> tuple[str, str]:
    """The word that the commands use, and its style. Capitals mark trouble without colour."""
    if style := _STATUS_STYLES.get(status, WAITING if status in PAUSED else None):
        return status.value, style
    return status.upper(), BAD
