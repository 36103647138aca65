"""Scenarios in which a thread is sent mail, inputs with metadata, steering and cancellations.

The posts are made in a fixed order, by the caller or by a task of the running thread. After a crash
the unacknowledged ones are made again, as a webhook's are. Each turn receives `WANTED` messages.
"""

import random
from contextlib import suppress
from itertools import repeat

import eventgraph
from eventgraph import (
    Channel,
    Command,
    Retry,
    RunCancelled,
    Send,
    UnknownThread,
    append,
    debug,
    step,
    workflow,
)
from eventgraph.agents import TypedAgent, create_react_graph, tool
from eventgraph.log.access import mail_of, read_thread
from eventgraph.log.held_mail import not_stored
from eventgraph.models import Message, ScriptedProvider, ToolCall
from tests.engines import chain
from tests.simulation.caller import FORK, THREAD
from tests.simulation.life import Life
from tests.simulation.scenario import Scenario
from tests.simulation.world import Note

RECEIVERS = ["retry", "parallel", "subgraph", "subagent", "workflow"]
WANTED = 2
SCHEMA = {"wanted": Channel(int)} | {n: Channel(list, reducer=append) for n in ("got", "inputs")}
_CALLS_MAX = 200


class MailLife(Life):
    def _finish(self):
        self._events(self.engine().log)
        self._check_nothing_is_lost(self.engine().log)
        for _ in range(_CALLS_MAX):
            engine, rng = self.next_call(), self.rng
            while rng.random() < 0.5 and self.post_next(engine):
                pass
            try:
                status = engine.state(THREAD).status
            except UnknownThread:
                continue
            if status != "completed":
                call = (
                    engine.recover
                    if status in ("crashed", "cancelled", "failed")
                    else engine.resume
                )
                with suppress(RunCancelled):
                    call(
                        THREAD,
                        max_steps=100
                        if self._scenario.receiver == "subagent"
                        else rng.choice([1, 100]),
                    )
            elif not self.post_next(engine):
                return self._outcome(engine)
        raise AssertionError("the thread never ends")

    def post_next(self, engine):
        """False if every post is acknowledged. Now and then the last is made once more."""
        posts = self._scenario.posts
        done = sum(key in self.world.finished for _, key, _ in posts)
        for kind, key, value in posts[max(done - (self.rng.random() < 0.3), 0) : done + 1]:
            if kind == "mail":
                engine.log.send(THREAD, value, key=key)
            elif kind != "cancel":
                engine.submit(value, thread=THREAD, if_busy=kind, key=key, metadata={key: kind})
            elif key not in self.world.finished:
                engine.log.cancel(THREAD)
            self.note(Note("finished", {key}))
            self.figures[f"posts: {kind}"] += 1
        return done < len(posts)

    def post_from_a_task(self):
        """A failing disk could keep the run from ever taking what its own task waits to post."""
        if not self._scenario.disk.fault and self.rng.random() < 0.5:
            self.figures["posts to a running thread"] += 1
            self.post_next(eventgraph.Engine(self._scenario.graph, self._log))

    def _check_nothing_is_lost(self, log):
        stored, held = [], []
        with suppress(UnknownThread):
            reader = read_thread(log, THREAD)
            waiting = mail_of(log).held.read(reader.row.id, THREAD)
            held = [message.key for message in not_stored(reader, waiting)]
            events = (entry.event for entry in log.scan(THREAD))
            stored = [
                e.key for e in events if e.type in ("mail", "enqueued", "submitted") and e.key
            ]
        expected = [key for kind, key, _ in self._scenario.posts if kind != "cancel"]
        if self._scenario.is_frozen:  # An input may overtake mail that is held.
            stored = _mail_last(stored + held)
            expected[: len(stored)] = _mail_last(expected[: len(stored)])
        assert stored == expected[: len(stored)], "a post is doubled or out of order"
        assert self.world.finished & set(expected) <= set(stored), "an acknowledged post is lost"
        labels = {key: kind for kind, key, _ in self._scenario.posts if kind != "mail"}
        for key in self.world.finished & set(stored) & set(labels):
            found = log.threads(metadata={key: labels[key]})
            assert THREAD in [each.thread for each in found], "a post's metadata is lost"

    def _outcome(self, engine):
        scenario, log = self._scenario, engine.log
        self._check_nothing_is_lost(log)
        state = engine.state(THREAD)
        got, inputs = state.values.get("got"), state.values.get("inputs")
        if scenario.receiver == "workflow":
            ends = [log.state(THREAD, at=run.checkpoint_id).values for run in log.runs(THREAD)]
            got = [message for end in ends for message in end["result"]]
            inputs = [name for end in ends for name in end["inputs"]]
        elif scenario.receiver == "parallel":  # Which Send of a turn is the first to ask is open.
            got = [n for at in range(0, len(got), WANTED) for n in sorted(got[at : at + WANTED])]
        assert got == scenario.values_of("mail"), f"mail is lost, doubled or reordered: {got}"
        for kind in "enqueue", "steer":
            given = [name for value in scenario.values_of(kind) for name in value["inputs"]]
            assert [name for name in inputs if name.startswith(kind)] == given, inputs
        assert (state.unread, state.queued) == ({}, []), "something is left over"
        if self.rng.random() < 0.2:
            self._check_fork_and_replay(engine)
        return {"got": got}

    def _check_fork_and_replay(self, engine):
        """A fork has the mail that was unread where it was taken, and none of the queue."""
        at = f"{THREAD}@{self.rng.randint(5, len(engine.log.events(THREAD)))}"
        with suppress(UnknownThread):
            engine.log.delete(FORK)
        fork = engine.fork(THREAD, at=at, to=FORK)
        assert (fork.unread, fork.queued) == (engine.state(THREAD, at=at).unread, [])
        assert fork.metadata == engine.state(THREAD).metadata != {}
        report = debug.replay(self._scenario.graph, engine.log, THREAD)
        assert report.ok, report
        self.figures["replays"] += 1


def _mail_last(keys):
    return sorted(keys, key=lambda key: key.startswith("mail"))


class MailScenario(Scenario):
    life_class, name = MailLife, "mail"

    def __init__(self, seed):
        super().__init__(seed)
        rng, self.features = random.Random(seed), set()
        self.receiver = RECEIVERS[seed % len(RECEIVERS)]
        self.is_frozen = seed // len(RECEIVERS) % 2 == 1
        """Whether a sender finds every runner unresponsive, so that its mail is held."""
        self.graph = getattr(self, f"_{self.receiver}")()
        kinds = ["enqueue", "cancel", *["mail"] * (2 * WANTED)]
        kinds += ["steer"] * (self.receiver != "workflow")
        rng.shuffle(kinds)
        self.posts = []
        for number, kind in enumerate(["enqueue", *kinds]):
            key = f"{kind} {number}"
            given = {"inputs": [key]} | ({"wanted": WANTED} if kind == "enqueue" else {})
            self.posts.append((kind, key, number if kind == "mail" else given))

    def values_of(self, wanted):
        return [value for kind, _, value in self.posts if kind == wanted]

    def _replacements(self):
        waits = ["log.mail.RELEASE_WAIT_S"]
        waits += ["log.mail.HOLD_AFTER_S", "engine.mail.HOLD_AFTER_S"] * self.is_frozen
        return super()._replacements() | {f"eventgraph.{name}": 0 for name in waits}

    def _receive(self, count):
        ctx, got = eventgraph.current_context(), []
        for _ in range(count):
            ctx.effect("post", lambda: self._life.post_from_a_task(), repeatable=True)
            got.append(ctx.receive())
        return got

    def _with_reset(self, **nodes):
        """A steering input that comes too late is a turn, which wants no mail."""
        return chain(SCHEMA, **nodes, reset=lambda state: {"wanted": 0})

    def _retry(self):
        def take(state, ctx):
            got = self._receive(state["wanted"])
            if ctx.attempt == 1:
                raise OSError("try again")
            return {"got": got}

        return self._with_reset(take=(take, {"retry": Retry(pause=0)}))

    def _parallel(self):
        def fan_out(state):
            return Command(update={"wanted": 0}, sends=[Send("take", {})] * state["wanted"])

        graph = chain(SCHEMA, fan_out=fan_out)
        graph.add_node("take", lambda state: {"got": self._receive(1)})
        return graph

    def _subgraph(self):
        def take(state):
            return {"got": self._receive(min(state["wanted"], 1))}

        return self._with_reset(inner=chain(SCHEMA, first=take, second=take))

    def _subagent(self):
        @tool(repeatable=True)
        def read() -> str:
            """Read the mail."""
            return " ".join(map(str, self._receive(WANTED)))

        def reply(request):
            if (last := request.messages[-1]).role == "tool":
                return last.content
            if request.tools[0].name == "read":
                return ToolCall("read", {})
            return ToolCall("task", {"subagent_type": "reader", "description": "Read."})

        reader = TypedAgent("reader", "Reads.", tools=[read])
        agent = create_react_graph(ScriptedProvider(repeat(reply)), subagents=[reader])

        def take(state):
            if not state["wanted"]:
                return None
            said = eventgraph.run_graph(agent, {"messages": [Message("user", "Go.")]})
            return {"got": list(map(int, said["messages"][-1].content.split()))}

        return self._with_reset(take=take)

    def _workflow(self):
        @step(repeatable=True)
        def take():
            return self._receive(1)

        @workflow
        def listen(wanted: int, inputs: list[str]):
            return take() + self._receive(wanted - 1)

        return listen
