"""Finding the plan in a planner's reply."""

import json
import re
import warnings
from ast import literal_eval
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

_OPENING = re.compile(r"""(?<![\w\])])\[(?=\s*["'{\]])""")  # Not a subscript, as in `row["name"]`.
_ITEM = re.compile(
    r"^(?P<indent>[ \t]*)(?:#+ +)?"
    r"(?:(?P<number>\**(?:step +)?\d+[.):]\**)(?: +|(?=[^\W\d]))|[-*+•] +)"
    r"(?:\[[ x]\] +)?(?P<step>\S.*)",
    re.IGNORECASE,
)
_INTRODUCTION = re.compile(r"(plan|steps)\W*:\W*$", re.IGNORECASE)
_TEXT_OR_CLOSING = re.compile(r"""(["'])(?:\\.|(?!\1)[^\\\n])*+\1|\\.|]""")
_STEP_KEYS = ("description", "step", "task", "action")
# A model that is stuck repeats itself to its token limit. These keep the search linear.
_OPENINGS_TRIED, _CLOSINGS_TRIED, _TOKENS_SCANNED = 200, 20, 2000
_INTRODUCTION_CHARS = 80


class _Array(NamedTuple):
    """In the order of preference."""

    stands_alone: bool
    position: int
    steps: list[str]


def parse_plan(text: str) -> list[str]:
    """The steps of a JSON array, or of a numbered or bulleted list. Else none.

    An array on lines of its own wins; then a list of several items; then the last array that
    stands in prose, where brackets are as likely to hold an example as the plan.
    """
    arrays = [array for array in _arrays(text) if array.steps or array.stands_alone]
    best, listed = max(arrays, default=None), _listed(text)
    return best.steps if best and (best.stands_alone or len(listed) < 2) else listed


def _arrays(text: str) -> Iterator[_Array]:
    end = 0
    for _ in range(_OPENINGS_TRIED):
        if not (opening := _OPENING.search(text, end)):
            return
        start = opening.start()
        items, end = _array_at(text, start) or (None, opening.end())
        before = text[text.rfind("\n", 0, start) + 1 : start]
        after = text[end:].partition("\n")[0]
        item = _ITEM.match(before + "[")
        if items is not None and not (item and item["number"]):
            introduced = not item and _INTRODUCTION.search(before[-_INTRODUCTION_CHARS:])
            alone = (before + after).strip("` \t\r") in ("", "json") or bool(introduced)
            yield _Array(alone, start, [step for each in items if (step := _step(each))])


def _array_at(text: str, start: int) -> tuple[list[Any], int] | None:
    """The items and the end of an array, which may also be spelled as in Python."""
    with suppress(ValueError, RecursionError):
        return json.JSONDecoder(strict=False).raw_decode(text, start)
    tokens = islice(_TEXT_OR_CLOSING.finditer(text, start), _TOKENS_SCANNED)
    closings = (token for token in tokens if token[0] == "]")
    for closing in islice(closings, _CLOSINGS_TRIED):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            with warnings.catch_warnings(action="ignore"):
                items = literal_eval(text[start : closing.end()])
            return list(items), closing.end()
    return None


def _step(item: Any) -> str:
    """Some models give objects. The step is under a usual key, or else it is the longest text."""
    fields = item if isinstance(item, dict) else {"step": item}
    texts = {key: _mended(value).strip() for key, value in fields.items() if isinstance(value, str)}
    usual = (texts[key] for key in _STEP_KEYS if texts.get(key) and not texts[key].isdecimal())
    return next(usual, None) or max(texts.values(), key=len, default="")


def _mended(text: str) -> str:
    """An escape can spell half of a surrogate pair, which no request could carry."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _listed(text: str) -> list[str]:
    lines = [(line, _ITEM.match(line)) for line in text.splitlines()]
    numbered = any(item and item["number"] for _, item in lines)
    steps: list[str] = []
    margin, is_open = 0, False
    for line, item in lines:
        indent = len(line) - len(line.lstrip())
        if is_open and line.strip() and indent > margin + 1:  # One space aligns "9." with "10.".
            steps[-1] += f"\n- {item['step'].strip()}" if item else f" {line.strip()}"
        elif item and (item["number"] or not numbered):
            steps.append(item["step"].strip())
            margin, is_open = indent, True
        elif line.strip():
            is_open = False
    return steps
