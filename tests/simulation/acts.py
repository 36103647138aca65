"""What a drawn node may do, and what the person who answers its questions says.

An act is given a receipt, and gives the same result however often its node is cut off. Where the
world may change under a node, the act itself notes a promise that it sees broken.
"""

import asyncio
import random
from contextlib import contextmanager

from eventgraph import EffectChanged, EventgraphError, Retry, step
from tests.simulation.world import Note, receipt

SYNC_ACTS = ["ask", "steps", "once", "safe", "progress", "raise", "refused", "sleep", "drawn"]
SYNC_ACTS += ["caught", "approve", "changed", "swallow"]
ASYNC_ACTS = ["gather", "race", "beside"]


class Swallowed(Exception):
    """The node has swallowed one of the engine's own errors, and tries to complete."""


class Declined(LookupError):
    pass


class Acts:
    """`stage` has the `world` as it is now, and takes each `note`."""

    def __init__(self, stage, seed):
        self._stage, self._delays = stage, random.Random(seed)
        self.performed = set()

    def perform(self, act, ctx, work):
        """For an async act it gives an awaitable."""
        self.performed.add(act)
        return getattr(self, f"_{act}")(ctx, work)

    def did(self, work, **_details):
        self._stage.note(Note("did", work))
        return work

    def remember(self, ctx, work):
        """Every task adds to one list. Whatever is added must be there once in the end."""
        ctx.memory.update((ctx.thread,), "all", lambda works: [*works, work], [])
        self._stage.note(Note("remembered", work))

    def _expect(self, holds, problem):
        if not holds:
            self._stage.note(Note("broken", problem))

    def _effect(self, ctx, key, work, **details):
        result = ctx.effect(key, self.did, work, repeatable=work.startswith("safe"), **details)
        self._stage.note(Note("finished", {work}))
        return result

    def _ask(self, ctx, work):
        return ctx.interrupt(work, update={"window": [f"asked {work[5:]}"]})

    def _once(self, ctx, work):
        return self._effect(ctx, "once", work)

    def _safe(self, ctx, work):
        return self._effect(ctx, "safe", work)

    def _steps(self, ctx, work):
        """A step fails after the step inside it has acted, is tried again, and changes a list."""
        once = receipt("once", work)

        @step
        def pay(work):
            return self.did(work)

        @step(repeatable=True, retry=Retry(tries=2, pause=0))
        def order(paid):
            paid[:] = [pay(once)]
            if work not in self._stage.world.mended:
                self._stage.note(Note("mended", work))
                raise OSError("try again")

        order(paid := [])
        self._expect(paid == [once], "a step's change to its argument was lost")
        self._stage.note(Note("finished", {once}))
        return paid

    def _progress(self, ctx, work):
        ctx.progress("working")

    def _sleep(self, ctx, work):
        ctx.sleep(0)

    def _raise(self, ctx, work):
        if ctx.attempt == 1:
            raise OSError("try again")

    def _refused(self, ctx, work):
        try:
            ctx.effect("refused", int, "no number", repeatable=True)
        except ValueError:
            return "refused"

    def _drawn(self, ctx, work):
        return self._effect(ctx, "drawn", receipt("once", work), at=ctx.now(), id=ctx.uuid())

    def _caught(self, ctx, work):
        """An unrepeatable effect raises, and the node falls back on another."""

        def charge(work):
            raise Declined(self.did(work))

        try:
            return ctx.effect("charge", charge, receipt("fail", work))
        except Declined:
            return self._effect(ctx, "fallback", receipt("once", work))

    def _approve(self, ctx, work):
        """A draft changes once it has been approved, and the question about it does not."""
        day = "Tuesday" if work in self._stage.world.answered else "Monday"
        draft = ctx.effect("draft", str.upper, day, repeatable=True)
        self._stage.note(Note("drafted", (work, draft)))
        approved = ctx.interrupt(work)
        self._expect(approved == draft, "an answer held for a draft that nobody saw")
        return draft

    def _changed(self, ctx, work):
        """After the answer an effect has other arguments, until the node has met the error."""
        world = self._stage.world
        is_changed = work in world.answered and work not in world.mended
        try:
            paid = self._effect(ctx, "pay", receipt("once", work), amount=1 + is_changed)
        except EffectChanged:
            self._expect(is_changed, "an effect was said to have changed")
            self._stage.note(Note("mended", work))
            raise Swallowed from None
        return paid, ctx.interrupt(work)

    def _swallow(self, ctx, work):
        try:
            return ctx.interrupt(work)
        except BaseException:
            raise Swallowed from None

    async def _slowly(self, work, **_details):
        for _ in range(self._delays.randrange(30)):
            await asyncio.sleep(0)
        return self.did(work)

    async def _gather(self, ctx, work):
        """Branches share each key. In their second step they have equal arguments too."""

        async def branch(number):
            first, second, third = (receipt(k, work, number, n) for n, k in enumerate(kinds))

            async def link():
                return await self._slowly(second)

            results = [
                await ctx.aeffect("fetch", self._slowly, first),
                await ctx.aeffect("link", link, repeatable=True),
                await ctx.aeffect("store", self._slowly, third),
            ]
            self._expect(results == [first, second, third], "a branch got another's result")
            return results

        kinds = "once", "safe", "once"
        return await asyncio.gather(branch(0), branch(1)), ctx.interrupt(work)

    async def _race(self, ctx, work):
        """Whichever offer comes first is taken, so another winner would change the hire."""
        offers = [ctx.aeffect("offer", self._slowly, receipt("once", work, n)) for n in range(3)]
        tasks = list(map(asyncio.ensure_future, offers))
        try:
            winner = await next(asyncio.as_completed(tasks))
            hired = await ctx.aeffect("hire", self._slowly, receipt("once", work), winner=winner)
        finally:
            ends = await asyncio.gather(*tasks, return_exceptions=True)
        for end in ends:
            if isinstance(end, BaseException):
                raise end
        return hired, ctx.interrupt(work)

    async def _beside(self, ctx, work):
        """One branch of a `TaskGroup` asks while the other's effect is in flight."""
        began = asyncio.Event()

        async def look_up(work):
            began.set()
            await asyncio.sleep(0.002)
            return self.did(work)

        async def act():
            result = await ctx.aeffect("look_up", look_up, receipt("once", work))
            began.set()
            return result

        async def ask():
            await began.wait()
            return ctx.interrupt(work)

        try:
            async with asyncio.TaskGroup() as group:
                branches = group.create_task(act()), group.create_task(ask())
        except ExceptionGroup as errors:  # A disk's fault must reach the caller as itself.
            raise errors.exceptions[0] from None
        return [branch.result() for branch in branches]


def answer_to(question, stage):
    """What a person says who can see the world."""
    world, asked = stage.world, question.value
    if question.kind == "question":
        if not isinstance(asked, str):
            return True
        stage.note(Note("answered", asked))
        return world.drafts.get(asked, asked)
    (argument,) = asked["arguments"]["args"] or asked["arguments"]["kwargs"].values()
    work = argument if isinstance(argument, str) else argument["work"][::-1]
    if world.done[work] and not work.startswith("fail"):
        return {"result": work}
    stage.note(Note("allowed", work))
    return "retry"


@contextmanager
def past_changed_effects():
    """Lets a call fail with `EffectChanged`, if that is the one that the act "changed" provokes."""
    try:
        yield
    except EventgraphError as error:
        causes = error, error.__cause__
        if not any(isinstance(each, EffectChanged) and "'pay'" in str(each) for each in causes):
            raise
