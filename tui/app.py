"""The application: its screens, its palette, and its watch on the log."""

import time
from collections.abc import Iterable
from functools import partial
from typing import Any

from textual.app import App, SystemCommand
from textual.screen import Screen
from textual.theme import Theme

from eventgraph import EventgraphError, Log
from eventgraph.debug.text import names, safe_text
from eventgraph.tui import keys
from eventgraph.tui.clerk import WriteDialogs
from eventgraph.tui.loader import Loader
from eventgraph.tui.screens.browser import Browser
from eventgraph.tui.screens.dialogs import Confirm
from eventgraph.tui.screens.inbox import Inbox
from eventgraph.tui.writing import LogWriter

_POLL_S = 0.2
_RELOAD_S = 2.0  # Ages move on, and a process that dies commits nothing.
_NOTICE_CHARS_MAX = 500
_LIGHT = Theme(  # In place of Textual's, whose amber on grey is hard to read.
    name="textual-light",
    primary="#0969da",
    accent="#bc4c00",
    warning="#bf8700",
    error="#cf222e",
    success="#1a7f37",
    foreground="#101418",
    background="#ffffff",
    surface="#f0f2f5",
    panel="#e6e9ed",
    dark=False,
)


class EventgraphApp(App[None]):
    """Browses a read-only `log`, which it closes. It writes only through `desk`, if given one."""

    TITLE = "eventgraph"
    CSS_PATH = "app.tcss"
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (110, "-wide")]  # noqa: RUF012 - Textual's own type.

    def __init__(
        self, log: Log, desk: LogWriter | None = None, *, thread: str | None = None
    ) -> None:
        super().__init__()
        self.register_theme(_LIGHT)
        self._log_file, self._first_thread = log, thread
        self._clerk = WriteDialogs(self, log, desk, self._written) if desk else None
        self._changes = log.changes(timeout=0)
        self._watch_log = Loader(self, self._polled, self._lost_watch)
        self._reloaded = time.monotonic()

    def get_default_screen(self) -> Screen[None]:
        self.browser = Browser(self._log_file, self._clerk, self._first_thread)
        return self.browser

    def on_load(self) -> None:
        next(self._changes)  # Before the first read, so that no commit is missed.

    def on_ready(self) -> None:
        self.set_interval(_POLL_S, self.poll)

    def on_unmount(self) -> None:
        """Reads and runs that are still under way end here, or their threads would keep us."""
        if self._clerk:
            self._clerk.stop()
        self._log_file.close()

    def poll(self) -> None:
        self._watch_log.request(lambda: next(self._changes))

    def notify(self, message: str, **options: Any) -> None:
        """Every notice is plain, harmless text, and takes the place of the last."""
        self.clear_notifications()
        super().notify(safe_text(message[:_NOTICE_CHARS_MAX]), **{**options, "markup": False})

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        if screen is self.browser:
            for key in keys.in_browser(writable=self._clerk is not None):
                if key.action != "app.command_palette":
                    run = partial(self.run_action, key.action, screen)
                    yield SystemCommand(key.help, f"Key: {key.shown}", run)
        yield SystemCommand("Choose a theme", "", self.action_change_theme)

    def action_inbox(self) -> None:
        answer = self._clerk.answer if self._clerk else None
        self.push_screen(Inbox(self._log_file, answer), self._land)

    async def action_quit(self) -> None:
        if not (self._clerk and self._clerk.running):
            self.exit()
            return
        message = f"Quitting cancels the run of {names(self._clerk.running)}. It can be recovered."
        self.push_screen(Confirm("Quit", message, "quit"), lambda yes: self.exit() if yes else None)

    def _polled(self, has_changed: bool) -> None:
        if has_changed or time.monotonic() - self._reloaded > _RELOAD_S:
            self._reload()

    def _lost_watch(self, _error: EventgraphError) -> None:
        """An error ends a generator. The panes report it, and go on trying."""
        self._changes = self._log_file.changes(timeout=0)
        self._polled(False)

    def _reload(self) -> None:
        self._reloaded = time.monotonic()
        for screen in self.screen_stack:
            if isinstance(screen, Browser | Inbox):
                screen.reload()

    def _written(self, thread: str | None) -> None:
        self._land(thread)
        self._reload()

    def _land(self, thread: str | None) -> None:
        if thread is not None:
            self.browser.land_on(thread)
