"""Differences as lines for people. Changed text is shown word by word."""

import re
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher

from eventgraph.debug.history.values import Difference, Path, shared_length
from eventgraph.debug.text import preview, safe_line

_CONTEXT_CHARS = 40
_VALUE_CHARS_MAX = 400
_WORDS_ALIGNED_MAX = 5000  # Aligning takes quadratic time.


def difference_lines(found: Iterable[Difference], name: str = "") -> Iterator[str]:
    """One terminal-safe line each: `+` added, `-` removed, `~` changed. `name` begins each path."""
    for each in found:
        where = _where(name, each.path)
        before, after = (preview(side, _VALUE_CHARS_MAX) for side in (each.before, each.after))
        if each.kind == "added":
            yield f"+ {where}{after}"
        elif each.kind == "removed":
            yield f"- {where}{before}"
        elif isinstance(each.before, str) and isinstance(each.after, str):
            yield f"~ {where}{word_diff(each.before, each.after)}"
        elif before == after:
            yield f"~ {where}{type(each.before).__name__} -> {type(each.after).__name__} {after}"
        else:
            yield f"~ {where}{before} -> {after}"


def word_diff(before: str, after: str) -> str:
    """A terminal-safe line such as `Answer in [-English-]{+French+}.`, with long context cut."""
    pieces = []
    for old, new in _stretches(_words(before), _words(after)):
        if old == new:
            pieces.append(_cut(old, _CONTEXT_CHARS))
        else:
            old, new = _cut(old, _VALUE_CHARS_MAX // 2), _cut(new, _VALUE_CHARS_MAX // 2)
            pieces += [f"[-{old}-]" if old else "", f"{{+{new}+}}" if new else ""]
    return safe_line("".join(pieces))


def _words(text: str) -> list[str]:
    return re.findall(r"\w+|\s+|.", text)


def _stretches(old: list[str], new: list[str]) -> Iterator[tuple[str, str]]:
    """The two texts in pairs of pieces, each pair either equal or a replacement."""
    head = shared_length(old, new)
    tail = shared_length(old[head:][::-1], new[head:][::-1])
    ends = "".join(old[:head]), "".join(old[len(old) - tail :])
    old, new = old[head : len(old) - tail], new[head : len(new) - tail]
    yield ends[0], ends[0]
    if max(len(old), len(new)) > _WORDS_ALIGNED_MAX:
        yield "".join(old), "".join(new)
    else:
        for _, a, b, c, d in SequenceMatcher(str.isspace, old, new).get_opcodes():
            yield "".join(old[a:b]), "".join(new[c:d])
    yield ends[1], ends[1]


def _cut(text: str, chars_each_end: int) -> str:
    if len(text) <= 2 * chars_each_end:
        return text
    return f"{text[:chars_each_end]}…{text[-chars_each_end:]}"


def path_text(path: Path) -> str:
    """Such as `[0].content`."""
    return "".join(
        f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{preview(key)}]"
        for key in path
    )


def _where(name: str, path: Path) -> str:
    text = safe_line(name + path_text(path)).removeprefix(".")
    return text and f"{text}: "
