r"""Changing a file's text while its line ends stay as they are.

A model reads and writes "\n" alone. Each line that it leaves alone keeps the end that it had, and
a new line ends as the one that it replaces or follows, so a diff shows only what was meant.
"""

import re
from bisect import bisect_left
from difflib import SequenceMatcher

from eventgraph.agents.tools import ToolError


def with_plain_ends(text: str) -> str:
    """The text as a model sees it."""
    return _line_end(text).sub("\n", text)


def rewritten(text: str, content: str) -> str:
    """`content` in place of all of `text`."""
    ends = _line_end(text)
    first = ends.search(text)
    return _with_ends_of(text, content, ends, first[0]) if first else content


def edited(text: str, old: str, new: str, *, everywhere: bool) -> str:
    """`text` with `new` in place of `old`, which must be there once unless `everywhere`."""
    if not old:
        raise ToolError("old_text is empty. To write a whole file, use write_file.")
    ends = _line_end(text)
    pattern = re.compile(f"(?:{ends.pattern})".join(map(re.escape, re.split(r"\r?\n", old))))
    count = len(pattern.findall(text))
    if count == 0:
        raise ToolError("old_text is not in the file. Read it again, and copy the text exactly.")
    if not everywhere and _occurs_twice(with_plain_ends(text), old.replace("\r\n", "\n")):
        raise ToolError(
            f"old_text is in the file {max(count, 2)} times. Add the lines around it to pick one, "
            "or pass replace_all."
        )
    breaks = list(ends.finditer(text))

    def replacement(match: re.Match[str]) -> str:
        index = min(bisect_left(breaks, match.start(), key=re.Match.start), len(breaks) - 1)
        return _with_ends_of(match[0], new, ends, breaks[index][0] if breaks else "\n")

    return pattern.sub(replacement, text)


def _occurs_twice(text: str, part: str) -> bool:
    """The two places may overlap."""
    return text.find(part) != text.rfind(part)


def _line_end(text: str) -> re.Pattern[str]:
    """A lone carriage return is data, unless the file has no other line end."""
    return re.compile(r"\r" if "\r" in text and "\n" not in text else r"\r?\n")


def _with_ends_of(old: str, new: str, pattern: re.Pattern[str], default: str) -> str:
    """`new`, with the line ends of the lines in `old` that its own lines stand for."""
    *lines, rest = re.split(r"\r?\n", new)
    old_ends = pattern.findall(old) or [default]
    ends = old_ends[:1] * len(lines)
    if len(set(old_ends)) > 1:
        blocks = SequenceMatcher(None, pattern.split(old)[:-1], lines).get_opcodes()
        for _, start, stop, new_start, new_stop in blocks:
            for offset in range(new_stop - new_start):
                ends[new_start + offset] = old_ends[max(min(start + offset, stop - 1), 0)]
    return "".join(line + end for line, end in zip(lines, ends, strict=True)) + rest
