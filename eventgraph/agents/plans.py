"""Finding the plan in a planner's reply."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_OPENING = re.compile(r'(?<![\w\])])\[(?=\s*["{\]])')  # Not a subscript, as in `row["name"]`.
_ITEM = re.compile(r"^([ \t]*)(?:\**(?:step +)?\d+[.):]\**|[-*+•]) +(?:\[[ x]\] +)?(\S.*)", re.I)


class _Array(NamedTuple):
    """In the order of preference."""

    stands_alone: bool
    length: int
    position: int
    steps: list[str]


def parse_plan(text: str) -> list[str]:
    """The steps of a JSON array or, failing that, of a numbered or bulleted list. Else none.

    Of several arrays, one on lines of its own wins, then the longest, then the last.
    """
    best = max(_arrays(text), default=None)
    if best and (best.steps or best.stands_alone):
        return best.steps
    return _listed(text)


def _arrays(text: str) -> Iterator[_Array]:
    decoder, end = json.JSONDecoder(strict=False), 0
    while opening := _OPENING.search(text, end):
        start = opening.start()
        try:
            items, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            end = opening.end()
            continue
        before = text[text.rfind("\n", 0, start) + 1 : start]
        after = text[end:].partition("\n")[0]
        steps = [step for item in items if (step := _step(item))]
        if not _ITEM.match(before + "["):
            alone = (before + after).strip("` \t\r") in ("", "json")
            yield _Array(alone, len(steps), start, steps)


def _step(item: Any) -> str:
    """Some models give objects, under keys of their own choosing. The step is the longest text."""
    values = item.values() if isinstance(item, dict) else [item]
    return max((value.strip() for value in values if isinstance(value, str)), key=len, default="")


def _listed(text: str) -> list[str]:
    steps: list[str] = []
    margin = 0
    for item in filter(None, map(_ITEM.match, text.splitlines())):
        indent, step = len(item[1]), item[2].strip()
        if steps and indent > margin + 1:  # One space only aligns "9." with "10.".
            steps[-1] += f"\n- {step}"
        else:
            steps.append(step)
            margin = indent
    return steps
