"""Finding the typed report in a model's reply."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from eventgraph.agents.subagents.schemas import Unfit, convert

_FENCED = re.compile(r"```[\w-]*[ \t]*\n(.*?)```", re.DOTALL)
_OPENING = re.compile(r'\{(?=\s*["}])|\[')
_DECODER = json.JSONDecoder(strict=False)


def read_report(text: str, kind: Any) -> Any:
    """The first JSON value that fits `kind`: the whole reply, then in fences, then in prose.

    Of several in fences or in prose the last is tried first, since a model may quote its input or
    correct itself. Raises `Unfit`, with the problems of the longest.
    """
    if kind is str:
        return text
    unfit: list[tuple[int, Unfit]] = []
    for data, length in [*_whole(text), *reversed(list(_embedded(text)))]:
        try:
            return convert(data, kind)
        except Unfit as error:
            unfit.append((length, error))
    if not unfit:
        raise Unfit(["the reply holds no valid JSON"])
    raise max(unfit, key=lambda found: found[0])[1]


def _whole(text: str) -> Iterator[tuple[Any, int]]:
    for block in (text, *reversed(_FENCED.findall(text))):
        with suppress(ValueError, RecursionError):
            yield _DECODER.decode(block), len(block)


def _embedded(text: str) -> Iterator[tuple[Any, int]]:
    end = 0
    while opening := _OPENING.search(text, end):
        try:
            data, end = _DECODER.raw_decode(text, opening.start())
        except json.JSONDecodeError as error:
            end = max(error.pos, opening.end())  # A part of broken JSON is no report.
        except (ValueError, RecursionError):
            return
        else:
            yield data, end - opening.start()
