"""Using the interface as a person does: by keys and clicks, and by what is on the screen."""

import asyncio
from contextlib import asynccontextmanager

from eventgraph import Log
from eventgraph.tui.app import EventgraphApp
from eventgraph.tui.desk import Desk

WIDE, NARROW = (120, 30), (80, 24)
PATIENCE_S = 60


class User:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def lines(self):
        return [strip.text for strip in self.app.screen._compositor.render_strips()]

    @property
    def screen(self):
        return "\n".join(self.lines)

    async def press(self, *keys):
        for key in keys:
            await self.pilot.press(key)
            await self.settle()

    async def settle(self):
        """Until no message is queued and nothing is being read, twice over."""
        calm = 0
        while calm < 2:
            await self.pilot.pause(0)
            calm = 0 if any(not worker.is_finished for worker in self.app.workers) else calm + 1
            await asyncio.sleep(0.002)


@asynccontextmanager
async def using(path, size=WIDE, *, thread=None, graph=None, read_only=False):
    desk = Desk(str(path), graph, lambda verb, thread: f"eventgraph {verb} GRAPH {thread}")
    app = EventgraphApp(Log(path, readonly=True), None if read_only else desk, thread=thread)
    async with app.run_test(size=size, notifications=True) as pilot:
        user = User(pilot)
        await user.settle()
        yield user
