"""Using the interface as a person does: by keys and clicks, and by what is on the screen."""

import asyncio
from contextlib import asynccontextmanager

from rich.cells import cell_len
from textual import events
from textual.keys import _character_to_key

from eventgraph import Log
from eventgraph.tui.app import EventgraphApp
from eventgraph.tui.writing import LogWriter

WIDE, NARROW = (120, 30), (80, 24)
TIMEOUT_S = 60
QUICK_POLLS = {"poll_s": 0.05, "reload_s": 0.2}


class User:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def lines(self):
        return [strip.text for strip in self.app.screen._compositor.render_strips()]

    @property
    def screen(self):
        """Its text, with each run of spaces as one."""
        screen = "\n".join(" ".join(line.split()) for line in self.lines)
        assert "Unexpected" not in screen, screen
        return screen

    async def sees(self, *texts, without=()):
        """Waits until the screen holds all of `texts`, and nothing of `without`."""

        def is_so():
            screen = self.screen
            return all(t in screen for t in texts) and not any(t in screen for t in without)

        await self.until(is_so, f"{texts} without {without}")

    async def until(self, is_so, what=""):
        deadline = asyncio.get_running_loop().time() + TIMEOUT_S
        while not is_so():
            assert asyncio.get_running_loop().time() < deadline, f"{what}\n{self.screen}"
            await asyncio.sleep(0.01)

    async def press(self, *keys):
        for key in keys:
            self.strike(key)
            await self.settle()

    async def type(self, text):
        for character in text:
            self.strike(character)
        await self.settle()

    async def go_to(self, target):
        await self.press(":")
        await self.type(target)
        await self.press("enter")

    def strike(self, key):
        """Without the pilot's wait for an idle CPU, which a busy machine never has."""
        is_character = len(key) == 1
        name = _character_to_key(key) if is_character else key
        self.app.post_message(events.Key(name, key if is_character else None))

    async def click(self, text):
        """On the last place where the screen shows `text`."""
        await self.sees(text)
        y, line = [(y, line) for y, line in enumerate(self.lines) if text in line][-1]
        await self.pilot.click(offset=(cell_len(line[: line.rindex(text)]), y))
        await self.settle()

    async def settle(self):
        """Until nothing has been read, laid out or queued for a few turns of the event loop."""
        timers, calm = list(self.app._timers), 0
        for timer in timers:  # On a busy machine, one poll's reads would run into the next's.
            timer.pause()
        while calm < 3:
            await self.pilot.pause(0)
            assert self.app.return_code is None, "The interface has ended."
            screen = self.app.screen
            if laying_out := screen._layout_required:
                screen._on_timer_update()  # Now, and not at the next frame.
            reading = [worker for worker in self.app.workers if not worker.is_finished]
            queued = any(node.message_queue_size for node in (self.app, screen))
            calm = 0 if reading or queued or laying_out else calm + 1
            await asyncio.gather(*(worker.wait() for worker in reading), return_exceptions=True)
        for timer in timers:
            timer.resume()


@asynccontextmanager
async def using(path, size=WIDE, *, thread=None, graph=None, read_only=False, **options):
    writer = LogWriter(str(path), graph, lambda verb, thread: f"eventgraph {verb} GRAPH {thread}")
    app = EventgraphApp(
        Log(path, readonly=True), None if read_only else writer, thread=thread, **options
    )
    async with app.run_test(size=size, notifications=True) as pilot:
        user = User(pilot)
        await user.settle()
        yield user
