"""The application: its screens, its palette, and its watch on the log."""

import os
import time
from collections.abc import Iterable
from functools import partial
from typing import Any

from textual import events
from textual.app import App, SystemCommand
from textual.screen import Screen
from textual.theme import Theme

from eventgraph import EventgraphError, Log
from eventgraph.debug.text import names, safe_text
from eventgraph.tui import keys
from eventgraph.tui.loader import BackgroundLoader, Pace
from eventgraph.tui.screens.browser import Browser
from eventgraph.tui.screens.dialogs import Confirm, RowScreen
from eventgraph.tui.screens.inbox import Inbox
from eventgraph.tui.write_dialogs import WriteDialogs
from eventgraph.tui.writing import LogWriter

_NOTICE_CHARS_MAX = 500
_TICK_S = 0.9  # The clock of a running row moves on about every second.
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
    """Browses a read-only `log`, which it closes. It writes only through `writer`.

    It looks for new commits every `poll_s` seconds. It reloads after `reload_s` even without any,
    since ages move on, and a process that dies commits nothing.
    """

    TITLE = "eventgraph"
    CSS_PATH = "app.tcss"

    def __init__(
        self,
        log: Log,
        writer: LogWriter | None = None,
        *,
        thread: str | None = None,
        poll_s: float = 0.2,
        reload_s: float = 2.0,
    ) -> None:
        super().__init__()
        self.register_theme(_LIGHT)
        self._log_file, self._first_thread = log, thread
        self._poll_s, self._reload_s = poll_s, reload_s
        self._writes = WriteDialogs(self, log, writer, self._written) if writer else None
        self._changes = log.changes(timeout=0)
        self._watch_log = BackgroundLoader(self, self._polled, self._lost_watch)
        self._reloaded = time.monotonic()
        self._pace, self._has_notice = Pace(), False

    def get_default_screen(self) -> Screen[None]:
        self.browser = Browser(self._log_file, self._writes, self._first_thread, self._pace)
        return self.browser

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key) and not event.is_forwarded:
            self._pace.note_key()
            if self._has_notice:
                self._has_notice = False
                self.clear_notifications()
        await super().on_event(event)

    def on_load(self) -> None:
        next(self._changes)  # Before the first read, so that no commit is missed.

    def on_ready(self) -> None:
        self.set_interval(self._poll_s, self.poll)

    def on_unmount(self) -> None:
        """End the reads and runs under way, whose OS threads would keep the process alive."""
        if self._writes:
            self._writes.stop()
        self._log_file.close()

    def poll(self) -> None:
        if not (self.is_headless or os.isatty(0)):  # It has closed, with no signal to say so.
            self.exit(return_code=1)
        self._watch_log.request(lambda: next(self._changes))

    def notify(self, message: str, **options: Any) -> None:
        """Every notice is plain, harmless text, and goes at the next key or notice."""
        self.clear_notifications()
        self._has_notice = True
        super().notify(safe_text(message[:_NOTICE_CHARS_MAX]), **{**options, "markup": False})

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        if screen is self.browser:
            for key in keys.in_browser(writable=self._writes is not None):
                if key.action != "app.command_palette":
                    run = partial(self.run_action, key.action, screen)
                    yield SystemCommand(key.help, f"Key: {key.shown}", run)
        yield SystemCommand("Choose a theme", "", self.action_change_theme)

    def action_inbox(self) -> None:
        answer = self._writes.answer if self._writes else None
        metadata = dict(self.browser.wanted.listed.metadata)
        self.push_screen(Inbox(self._log_file, answer, metadata), self._land)

    def action_overview(self) -> None:
        from eventgraph.tui.screens.overview import Overview  # Few logs need what it imports.

        self.push_screen(Overview(self._log_file), self._land)

    async def action_quit(self) -> None:
        if not (self._writes and self._writes.running):
            self.exit()
            return
        message = f"Quitting cancels the run of {names(self._writes.running)}. It can be recovered."
        self.push_screen(Confirm("Quit", message, "quit"), lambda yes: self.exit() if yes else None)

    def _polled(self, has_changed: bool) -> None:
        scene = self.browser.navigator.scene
        rest_s = min(self._reload_s, _TICK_S) if scene and scene.is_live else self._reload_s
        if has_changed or time.monotonic() - self._reloaded > rest_s:
            self._reload()

    def _lost_watch(self, _error: EventgraphError) -> None:
        """The error has ended the generator of changes, so start another. The panes report it."""
        self._changes = self._log_file.changes(timeout=0)
        self._polled(False)

    def _reload(self) -> None:
        self._reloaded = time.monotonic()
        for screen in self.screen_stack:
            if isinstance(screen, RowScreen):
                screen.reload()

    def _written(self, thread: str | None) -> None:
        self._land(thread)
        self._reload()

    def _land(self, thread: str | None) -> None:
        if thread is not None:
            self.browser.land_on(thread)
