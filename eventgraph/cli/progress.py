"""A live line on the terminal that says what a run is doing."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from eventgraph import (
    NodeCompleted,
    NodeProgress,
    NodeRetry,
    NodeStarted,
    StepCompleted,
    StreamEvent,
    SubgraphEvent,
)
from eventgraph.debug.text import preview, safe_line


class Activity:
    """The step in flight, from its stream events."""

    def __init__(self) -> None:
        self._step = 0
        self._started: Counter[str] = Counter()
        self._completed: Counter[str] = Counter()
        self._news = ""

    def update(self, event: StreamEvent) -> None:
        match event:
            case NodeStarted():
                self._step = event.step
                self._started[event.node] += 1
            case NodeCompleted():
                self._completed[event.node] += 1
            case StepCompleted():
                self._started, self._completed, self._news = Counter(), Counter(), ""
            case _:
                self._news = _news(event) or self._news

    def __str__(self) -> str:
        tasks = ", ".join(
            node if count == 1 else f"{node} {self._completed[node]}/{count}"
            for node, count in self._started.copy().items()  # Rich draws on a thread of its own.
            if self._completed[node] < count
        )
        return safe_line(f"step {self._step}  {tasks}  {self._news}".rstrip())


@contextmanager
def live_progress() -> Iterator[Callable[[StreamEvent], None]]:
    """Gives the function to call with each event. Nothing is drawn unless stderr is a terminal."""
    if not sys.stderr.isatty():
        yield lambda _event: None
        return
    # Rich is slow to import, and most runs have nobody watching.
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    activity, spinner = Activity(), Spinner("dots", style="cyan")

    def draw() -> Spinner:
        spinner.update(text=Text(str(activity), no_wrap=True, overflow="ellipsis"))
        return spinner

    with Live(
        console=Console(stderr=True),
        get_renderable=draw,
        transient=True,
        refresh_per_second=10,
        redirect_stdout=sys.stdout.isatty(),
    ):
        yield activity.update


def _news(event: StreamEvent) -> str:
    match event:
        case NodeProgress():
            return f"{event.node}: {preview(event.value)}"
        case NodeRetry():
            cause = type(event.cause).__name__
            return f"{event.node}: try {event.attempt} raised {cause}, next in {event.pause:g} s"
        case NodeStarted():
            return event.node
        case SubgraphEvent() if inner := _news(event.event):
            return f"{event.node} > {inner}"
        case _:
            return ""
