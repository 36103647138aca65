"""Reading a docstring in Google's, NumPy's or Sphinx's style."""

import re
from itertools import takewhile
from textwrap import dedent
from typing import NamedTuple

# Each matches a whole section, and captures the entries in it.
_GOOGLE = re.compile(r"^ *(?:Args|Arguments|Parameters): *\n((?:.+\n?|\n(?= +\S))+)", re.MULTILINE)
_NUMPY = re.compile(r"^Parameters\n-+\n((?:(?!.*\n-+$).*\n?)+)", re.MULTILINE)
_SPHINX = re.compile(r"^((?::(?:param|type) .*\n?(?: +.*\n?)*)+)", re.MULTILINE)

# Each matches one entry, and captures the parameter's name and its description.
_STYLES = (
    (_GOOGLE, re.compile(r"(\w+) *(?:\(.*?\))? *:(.*)", re.DOTALL)),
    (_NUMPY, re.compile(r"(\w+)[^\n]*\n(.*)", re.DOTALL)),
    (_SPHINX, re.compile(r":param (?:[^:]* )?(\w+):(.*)", re.DOTALL)),
)


class Docstring(NamedTuple):
    description: str
    """All of the text but the section on the parameters."""
    parameters: dict[str, str]


def parse_docstring(text: str) -> Docstring:
    for section_pattern, entry_pattern in _STYLES:
        if section := section_pattern.search(text):
            lines = _block(section[1])
            entries = filter(None, map(entry_pattern.match, _entries("".join(lines))))
            rest = text[section.start(1) + sum(map(len, lines)) :]
            description = f"{text[: section.start()].strip()}\n\n{rest.strip()}".strip()
            return Docstring(description, {e[1]: " ".join(e[2].split()) for e in entries})
    return Docstring(text.strip(), {})


def _block(text: str) -> list[str]:
    """The lines up to the first that is indented less than the first."""
    margin = text[: len(text) - len(text.lstrip(" "))]
    lines = text.splitlines(keepends=True)
    return list(takewhile(lambda line: line.startswith(margin) or (margin and line == "\n"), lines))


def _entries(block: str) -> list[str]:
    """Each line at the margin, with the indented lines that continue it."""
    return re.split(r"\n(?=\S)", dedent(block))
