"""The Markdown that models write, as styled lines.

It only styles. A link or an image keeps its address in sight as text, and nothing can be opened.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

from textual.content import Content

from eventgraph.debug.text import safe_text
from eventgraph.tui.text import FAINT, NAME, STRONG, Part

_CODE = "$text-accent"
_BLOCK = re.compile(r"( *)(#{1,6} |[-*+] |> ?|\d{1,9}[.)] )?(.*)")
_RULE = re.compile(r" {0,3}([-*_])\1{2,} *")
_INLINE = re.compile(
    r"`(?P<code>[^`]+)`"
    r"|\*\*(?P<bold>[^*\s][^*]*)\*\*"
    r"|(?<![\w*])\*(?P<italic>[^*\s](?:[^*]*[^*\s])?)\*(?![\w*])"
    r"|(?P<image>!?)\[(?P<label>[^\[\]]*)\]\((?P<address>[^()\s]+)\)"
)


def markdown_lines(text: str, width: int, lines_max: int) -> tuple[list[Content], bool]:
    """The text's first lines at that width, and whether more follow."""
    width = max(width, 8)
    chars_max = 2 * (width + 1) * (lines_max + 1)
    lines = _rendered(text[:chars_max], width)
    return lines[:lines_max], len(lines) > lines_max or len(text) > chars_max


@lru_cache(maxsize=256)
def _rendered(text: str, width: int) -> list[Content]:
    lines: list[Content] = []
    is_code = False
    for each in safe_text(text).split("\n"):
        if each.lstrip().startswith("```") and "`" not in each.lstrip(" `"):
            is_code = not is_code
        elif is_code:
            lines += _hanging("│ ", "│ ", Content.styled(each, _CODE), width)
        elif _RULE.fullmatch(each):
            lines.append(Content.styled("─" * width, FAINT))
        else:
            lines += _block(each, width)
    return lines


def _block(text: str, width: int) -> Iterator[Content]:
    match = _BLOCK.fullmatch(text)
    assert match
    margin, marker = match[1][: width // 3], match[2] or ""
    body = Content.assemble(*_inline(match[3]))
    if marker.startswith("#"):
        return _hanging("", "", body.stylize_before(f"{STRONG} {NAME}"), width)
    if marker.startswith(">"):
        return _hanging(f"{margin}▎ ", f"{margin}▎ ", body.stylize_before("italic"), width)
    lead = margin + ("• " if marker[:1] in ("-", "*", "+") else marker)
    return _hanging(lead, " " * len(lead), body, width)


def _hanging(first: str, later: str, body: Content, width: int) -> Iterator[Content]:
    room = max(width - len(first), 4)
    for index, part in enumerate(body.wrap(room) if body.cell_length > room else [body]):
        yield Content.assemble((later if index else first, FAINT), part)


def _inline(text: str) -> Iterator[Part]:
    at = 0
    for match in _INLINE.finditer(text):
        yield text[at : match.start()]
        at = match.end()
        if match["address"]:
            yield f"image: {match['label']}" if match["image"] else match["label"], "underline"
            yield f" ({match['address']})", FAINT
        elif match["code"]:
            yield match["code"], _CODE
        else:
            yield (match["bold"], STRONG) if match["bold"] else (match["italic"], "italic")
    yield text[at:]
