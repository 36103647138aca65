"""Finding the plan in a planner's reply.

Models write plans in many forms, so `parse_plan` takes JSON arrays and Markdown lists, alone or in
prose. What the model only considered is left out, and each step keeps all that was said of it.
"""

import json
import re
import warnings
from ast import literal_eval
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from eventgraph.models.vendors import THINK_TAGS

# Not a subscript, as in `row["name"]`.
_OPENING = re.compile(r"""(?<![\w\])])\[(?=\s*(?:["'{\]]|\[\s*["']))""")
_ITEM = re.compile(
    r"^(?P<indent>[ \t]*)(?:#+ +)?"
    r"(?:(?P<number>\**(?:step +)?\d+[.):]\**)(?: +|(?=[^\W\d]))|[-*+•] +)"
    r"(?:\[[ x]\] +)?(?P<step>\S.*)",
    re.IGNORECASE,
)
_INTRODUCTION = re.compile(r"(plan|steps)\W*:\W*$", re.IGNORECASE)
_TEXT_OR_CLOSING = re.compile(r"""(["'])(?:\\.|(?!\1)[^\\\n])*+\1|\\.|]""")
_STEP_KEYS = ("description", "step", "task", "action")
_NUMBER_KEYS = ("step", "step_number", "step_id", "number", "index", "order", "id")
_KEY = re.compile(r"""["']\s*:\s*$""")
_DETAIL = re.compile(r"\W*(arg(ument)?s|param(eter)?s|inputs?|tool|function|command)\W*:", re.I)
_REASONING = "reasoning|thoughts?|thinking|analysis|rationale|(options|alternatives)( considered)?"
_REASONING_HEADING = re.compile(rf"[#* ]*(my )?({_REASONING})[* ]*(:.*|$)", re.IGNORECASE)
_REASONING_KEY = re.compile(rf"""["']({_REASONING})["']\s*:\s*$""", re.IGNORECASE)
# A model that is stuck repeats itself to its token limit. These keep the search linear.
_OPENINGS_TRIED, _CLOSINGS_TRIED, _TOKENS_SCANNED = 200, 20, 2000
_INTRODUCTION_CHARS = 80


class _Array(NamedTuple):
    """An array found in a reply. The fields are ordered so that the likeliest plan is greatest."""

    stands_alone: bool
    position: int
    steps: list[str]


def parse_plan(text: str) -> list[str] | None:
    """The steps of a JSON array, or of a numbered or bulleted list. None if it holds neither.

    An array on lines of its own wins; then a list of several items; then the last array that
    stands in prose, where brackets are as likely to hold an example as the plan.
    """
    text = "\n".join(_outside_reasoning_sections(_after_thinking(text)))
    arrays = [array for array in _arrays(text) if array.steps or array.stands_alone]
    best, listed = max(arrays, default=None), _list_items(text)
    return best.steps if best and (best.stands_alone or len(listed) < 2) else listed or None


def _after_thinking(text: str) -> str:
    """Without thinking that the provider left in the text. Its opening tag may be missing."""
    for opener, closer in THINK_TAGS.items():
        if text.lstrip().startswith(opener):
            return text.partition(closer)[2]
        if alone := re.search(rf"^{re.escape(closer)}|{re.escape(closer)} *$", text, re.MULTILINE):
            return text[alone.end() :]
    return text


def _outside_reasoning_sections(text: str) -> Iterator[str]:
    """The lines, but for the list that follows a heading such as "Reasoning:"."""
    is_reasoning = has_items = False
    for line in text.split("\n"):
        if _REASONING_HEADING.match(line.rstrip()) and not line.startswith((" ", "* ")):
            is_reasoning, has_items = line.rstrip("*\r ").endswith(":") or ":" not in line, False
            if is_reasoning:
                line = "#"  # It still ends the step before it.
        elif is_reasoning and (_ITEM.match(line) or (has_items and line.startswith(" "))):
            has_items = True
            continue
        elif line.strip() or has_items:
            is_reasoning = False
        yield line


def _arrays(text: str) -> Iterator[_Array]:
    end, follows_broken = 0, False
    for _ in range(_OPENINGS_TRIED):
        if not (opening := _OPENING.search(text, end)):
            return
        start = opening.start()
        items, end = _array_at(text, start) or (None, opening.end())
        before = text[text.rfind("\n", 0, start) + 1 : start]
        after = text[end:].partition("\n")[0]
        item, lead = _ITEM.match(before + "["), before[-_INTRODUCTION_CHARS:]
        is_fragment = follows_broken and (_KEY.search(lead) or lead.strip()[-1:] in ("[", ","))
        if items is None:
            follows_broken = True
        elif not (is_fragment or (item and item["number"]) or _REASONING_KEY.search(lead)):
            introduced = not item and _INTRODUCTION.search(lead)
            alone = (before + after).strip("` \t\r") in ("", "json") or bool(introduced)
            steps = [step for n, each in enumerate(items, 1) if (step := _step(each, n))]
            if steps or not items:
                yield _Array(alone, start, steps)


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


def _step(item: Any, number: int) -> str:
    """An item as text. An object gives its description, and then its other fields as JSON."""
    if isinstance(item, dict):
        fields = {k: v for k, v in item.items() if not _is_numbering(k, v, number)}
        texts = [k for k, v in fields.items() if isinstance(v, str) and v.strip()]
        usual = (k for k in _STEP_KEYS if k in texts and not fields[k].isdecimal())
        key = next(usual, texts[0] if len(texts) == len(fields) == 1 else None)
        text = f"{fields.pop(key).strip() if key else ''} {_as_json(fields)}"
    else:
        text = item if isinstance(item, str) else _as_json(item)
    return _without_lone_surrogates(text).strip()


def _is_numbering(key: object, value: object, number: int) -> bool:
    """Whether a field only counts the steps, from 0 or from 1."""
    return key in _NUMBER_KEYS and value in (number, number - 1, str(number), str(number - 1))


def _as_json(data: Any) -> str:
    try:
        return json.dumps(data, ensure_ascii=False) if data else ""
    except TypeError:  # It was spelled as in Python, which has sets and bytes too.
        return repr(data)


def _without_lone_surrogates(text: str) -> str:
    """An escape can spell half of a surrogate pair, which no request could carry."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _list_items(text: str) -> list[str]:
    lines = [(line, _ITEM.match(line)) for line in text.splitlines()]
    numbered = any(item and item["number"] for _, item in lines)
    steps: list[str] = []
    margin, is_open = 0, False
    for line, item in lines:
        indent = len(line) - len(line.lstrip())
        if is_open and line.strip() and indent > margin + 1:  # One space aligns "9." with "10.".
            steps[-1] += f"\n- {item['step'].strip()}" if item else f" {line.strip()}"
        elif is_open and _is_detail(line, item, numbered=numbered):
            steps[-1] += f"\n{line.strip()}"
        elif item and (item["number"] or not numbered):
            steps.append(item["step"].strip())
            margin, is_open = indent, True
        elif line.strip():
            is_open = False
    return steps


def _is_detail(line: str, item: re.Match[str] | None, *, numbered: bool) -> bool:
    """Whether a line that is not indented belongs to the step above it, as "Args: ..." does."""
    return (numbered and not item["number"]) if item else bool(_DETAIL.match(line))
