"""The lines of an export file, and reading them however the file was saved since."""

import io
import json
import os
from collections.abc import Iterator
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Annotated, TypeAlias

import msgspec
from msgspec import Meta, Struct

from eventgraph.core.errors import InvalidArgument, InvalidValue, LimitExceeded
from eventgraph.core.events import AnyEvent
from eventgraph.core.jsontext import END_OF_FILE, check_is_text
from eventgraph.core.topology import Topology
from eventgraph.debug.progress import Meter, OnProgress
from eventgraph.log.lineage import unknown_word
from eventgraph.log.store import FORMAT_VERSION

LINE_CHARS_MAX = 256 * 2**20

_PIECE_CHARS = 2**20


class _Line(Struct, frozen=True, omit_defaults=True, tag_field="kind"):
    pass


class Header(_Line, frozen=True, tag="eventgraph"):
    version: int


class ThreadLine(_Line, frozen=True, tag="thread"):
    """The events that follow are this thread's. After an ancestor's come those of its fork."""

    name: str
    ancestor: bool = False
    performed: list[tuple[str, int]] | None = None
    """For a fork: how often its sources had performed each effect after the fork point."""


class GraphLine(_Line, frozen=True, tag="graph"):
    digest: str
    topology: Topology


class EventLine(_Line, frozen=True, tag="event"):
    """Consecutive events with the same time were committed together."""

    position: int
    event: AnyEvent
    time: Annotated[datetime, Meta(tz=True)]


class End(_Line, frozen=True, tag="end"):
    """Ends a thread, and shows that nothing was cut off."""

    events: int
    children: list[tuple[int, str]] = []
    """The position and the agent of each child. Their lines follow, each ended in this way."""


Line: TypeAlias = Header | ThreadLine | GraphLine | EventLine | End


class Reader:
    """The lines after the header, one at a time. `label` names the file in errors."""

    def __init__(
        self, path: Path, label: str, max_line_chars: int, progress: OnProgress | None
    ) -> None:
        if type(max_line_chars) is not int or max_line_chars < 1:
            raise InvalidArgument(
                f"`max_line_chars` is a positive integer, not {max_line_chars!r}."
            )
        self._path, self._label, self._progress = path, label, progress
        self._max_line_chars = max_line_chars
        self._number = 0

    def __iter__(self) -> Iterator[Line]:
        decode, lines = msgspec.json.Decoder(Line).decode, self._texts()
        self._check_header(next(lines, ""))
        for text in lines:
            try:
                yield decode(text)
            except UnicodeError:
                raise self.error("it is not UTF-8 or UTF-16 text. Save it as UTF-8") from None
            except (msgspec.DecodeError, RecursionError) as error:
                unknown = unknown_word(error)
                newer = f"{unknown} is unknown. If a newer release wrote it, upgrade eventgraph"
                raise self.error(newer if unknown else str(error)) from None

    def error(self, problem: str) -> InvalidValue:
        return InvalidValue(
            f"{self._label!r} cannot be imported, at line {self._number}: {problem}. "
            "Nothing was stored."
        )

    def _check_header(self, text: str) -> None:
        if not text:
            raise InvalidValue(f"{self._label!r} is empty, where an export was expected.")
        try:
            version = msgspec.json.decode(text, type=Header).version
        except (ValueError, RecursionError, msgspec.DecodeError):
            raise InvalidValue(
                f"{self._label!r} is not an export, which has one JSON object a line and begins "
                f"with {msgspec.json.encode(Header(FORMAT_VERSION)).decode()}."
            ) from None
        if not 1 <= version <= FORMAT_VERSION:
            raise self.error(
                f"it has format {version}, and this eventgraph reads formats up to "
                f"{FORMAT_VERSION}. A newer eventgraph may import it"
            )

    def _texts(self) -> Iterator[str]:
        try:
            with self._path.open("rb") as file:
                meter = Meter(os.fstat(file.fileno()).st_size, self._progress)
                check_is_text(start := file.peek(), repr(self._label))
                encoding = json.detect_encoding(start[:4])
                # Bad UTF-8 is let through, for the line that holds it to be refused.
                with io.TextIOWrapper(file, encoding, "surrogateescape") as text:
                    for line in iter(partial(self._read_line, text), ""):
                        meter.advance(len(line))
                        if stripped := line.strip(f" \t\n\ufeff{END_OF_FILE}"):
                            yield stripped
        except UnicodeError:
            raise self.error("the UTF-16 text after it is damaged") from None
        except OSError as error:
            raise InvalidValue(f"{self._label!r} cannot be read: {error.strerror}.") from error

    def _read_line(self, text: io.TextIOWrapper) -> str:
        """In pieces, so that a line that is too long is refused before it is joined."""
        pieces, length, limit = list[str](), 0, self._max_line_chars
        while piece := text.readline(_PIECE_CHARS):
            self._number += not pieces
            pieces.append(piece)
            ended = piece.endswith("\n")
            length += len(piece) - ended
            if length > limit:
                problem = (
                    f"it is longer than {limit:,} characters. If that is intended, raise "
                    "--max-line-chars (max_line_chars=)"
                )
                raise LimitExceeded(str(self.error(problem)), limit=limit)
            if ended:
                break
        return "".join(pieces)
