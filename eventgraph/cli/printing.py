"""Sharing the screen with a graph that prints, such as an agent that streams a model's tokens.

What the graph prints arrives unchanged and at once. The command's live line makes way for it, and
comes back when the printed line has ended.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import (
    AbstractContextManager,
    contextmanager,
    nullcontext,
    redirect_stderr,
    redirect_stdout,
    suppress,
)
from typing import Any, TextIO

_REDRAW_S = 0.1


class _WatchedStream:
    """Stands in for stdout or stderr, and knows whether its last line is unfinished."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._process = stream, os.getpid()
        self.is_mid_line = False
        self.make_way: Callable[[], AbstractContextManager[None]] = nullcontext

    def write(self, text: str) -> int:
        if os.getpid() != self._process:  # A forked child may have inherited a held lock.
            return self._stream.write(text)
        with self.make_way():
            count = self._stream.write(text)
            if text:
                self.is_mid_line = not text.endswith("\n")
        return count

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def whole_lines() -> Iterator[list[_WatchedStream]]:
    """End a line that the graph leaves unfinished, so that the command's report starts its own."""
    streams = [_WatchedStream(sys.stdout), _WatchedStream(sys.stderr)]
    try:
        with redirect_stdout(streams[0]), redirect_stderr(streams[1]):
            yield streams
    finally:
        for stream in streams:
            if stream.is_mid_line:
                with suppress(OSError, ValueError):  # The report deals with a closed stream.
                    print(file=stream, flush=True)


@contextmanager
def live_line(describe: Callable[[], str]) -> Iterator[None]:
    """`whole_lines`, and on a terminal keep drawing what `describe` gives, from an OS thread."""
    terminal = sys.stderr
    with whole_lines() as streams:
        if not terminal.isatty():
            yield
            return
        line = _LiveLine(describe, terminal, [stream for stream in streams if stream.isatty()])
        line.start()
        try:
            yield
        finally:
            line.ended.set()
            line.join()


class _LiveLine(threading.Thread):
    """Rich's own redirection would end the line at each flush, and read the text as markup."""

    def __init__(
        self, describe: Callable[[], str], terminal: TextIO, streams: list[_WatchedStream]
    ) -> None:
        # Rich is slow to import, and most runs have nobody watching.
        from rich.console import Console
        from rich.live import Live
        from rich.spinner import Spinner
        from rich.text import Text

        super().__init__(name="eventgraph-live-line", daemon=True)
        spinner = Spinner("dots", style="cyan")

        def draw() -> Spinner:
            spinner.update(text=Text(describe(), no_wrap=True, overflow="ellipsis"))
            return spinner

        self._live = Live(
            console=Console(file=terminal),
            get_renderable=draw,
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._streams, self._screen, self.ended = streams, threading.RLock(), threading.Event()
        for stream in streams:
            stream.make_way = self._erased

    def run(self) -> None:
        try:
            while not self.ended.wait(_REDRAW_S):
                with self._screen:
                    if not any(stream.is_mid_line for stream in self._streams):
                        self._live.start()
                        self._live.refresh()
        finally:
            with self._screen:
                self._live.stop()

    @contextmanager
    def _erased(self) -> Iterator[None]:
        with self._screen:
            self._live.stop()
            yield
            for stream in self._streams:
                stream.flush()
