"""Scenarios with a fixed plot, for the events that a random graph never comes to.

A story's `advance` looks at the log, makes the one call that is due, and remembers nothing. So it
goes on from any crash. It gives None until the end, and then what must not depend on the way there.
"""

from contextlib import contextmanager
from dataclasses import field, make_dataclass
from itertools import repeat
from types import SimpleNamespace
from uuid import UUID, uuid4

from eventgraph import Channel, Engine, NodeFailed, UnknownThread, Usage, append, debug, overwrite
from eventgraph.agents import create_react_graph, tool
from eventgraph.models import BrokenReply, Delta, ScriptedProvider, ToolCall
from eventgraph.models.provider import ModelRetry, on_retry
from eventgraph.strict import Hook, Stepper, StrictRuntimeProfile, audit
from tests.engines import chain, parallel
from tests.simulation.acts import answer_to
from tests.simulation.caller import FORK, THREAD
from tests.simulation.graphs import page_with
from tests.simulation.life import Life
from tests.simulation.scenario import Scenario
from tests.simulation.world import Note, receipt
from tests.stores import events_text

_CALLS_MAX = 200
_SCHEMA = {"turn": Channel(), "note": Channel(reducer=overwrite), "trail": Channel(reducer=append)}


class StoryLife(Life):
    def _finish(self):
        self._check_nothing_is_lost(self.engine().log)
        for _ in range(_CALLS_MAX):
            if (outcome := self._scenario.advance(self.next_call())) is not None:
                return outcome
        raise AssertionError("the story never ends")


class Story(Scenario):
    life_class = StoryLife

    def _draw(self, _rng):
        self.graph = self._graph()

    def _state(self, engine, thread=THREAD):
        """A state that the caller has seen must outlast any later crash."""
        try:
            state = engine.log.state(thread)
        except UnknownThread:
            return None
        self.note(Note("shown", (thread, state.checkpoint_id, dict(state.values))))
        return state

    def _did(self, work, **_details):
        self.note(Note("did", work))
        return work

    def _once(self, ctx, key, **details):
        work = ctx.effect(key, self._did, receipt("once", key), **details)
        self.note(Note("finished", {work}))
        return work

    def _types(self, engine, thread=THREAD):
        return [entry.event.type for entry in engine.log.scan(thread)]

    def _go_on(self, engine, state, answer=None, **options):
        """Continue an unfinished thread. Without `answer`, a person answers by the world."""
        options["max_steps"] = self._life.steps_for_a_call()
        if state.status in ("crashed", "failed"):
            engine.recover(state.thread, **options)
            return
        answers = {
            each.id: answer if answer and each.kind == "question" else answer_to(each, self)
            for each in state.interrupts
        }
        engine.resume(state.thread, answers=answers, **options)


class Repairs(Story):
    """A task fails beside a question. A person mends it, a class changes, and a turn is dropped."""

    name = "repairs"
    _QUOTE = make_dataclass("Quote", [("price", int)])
    _LATER_QUOTE = make_dataclass(
        "Quote", [("price", int), ("id", UUID, field(default_factory=uuid4))]
    )

    def _graph(self):
        def ask(state, ctx):
            kind = self._LATER_QUOTE if "class" in self.world.mended else self._QUOTE
            quote = ctx.effect("quote", lambda: kind(7), repeatable=True, returns=kind)
            answer = ctx.interrupt(state["note"][:9], timeout=86400)
            # If a made-up id did not last, this would be refused as a changed effect.
            return {"trail": [answer, self._once(ctx, "order", id=quote.id)]}

        def fetch(state, ctx):
            def look():
                ctx.add_usage(Usage(3, 1))
                return "server" in self.world.mended

            if not ctx.effect("look", look, repeatable=True):
                raise ConnectionError
            return {"trail": [f"fetched {state['turn']}"]}

        copy = chain(_SCHEMA, read=lambda _state: None)
        return parallel(_SCHEMA, ask=ask, fetch=fetch, copy=copy)

    def advance(self, engine):
        state, leaves_it = self._state(engine), self._life.rng.random() < 0.5
        if state is None:
            engine.submit({"turn": 1, "note": "A draft. " * 40}, thread=THREAD, metadata={"a": 1})
        elif state.status == "abandoned":
            if "edited" in state.values["trail"]:
                return {"values": state.values, "metadata": state.metadata}
            engine.update_state(THREAD, {"trail": ["edited"]})
        elif state.status == "completed":
            engine.run({"turn": 2}, thread=THREAD)
        elif state.values["turn"] == 2:
            engine.abandon(THREAD)
        elif state.status == "failed" and state.error.type == "ConnectionError":
            self.note(Note("mended", "server"))
            engine.recover(THREAD, fresh=["look"])
        elif asked := [each.id for each in state.interrupts if each.kind == "question"]:
            self._answer(engine, state, dict.fromkeys(asked, "yes"), leaves_it)
        elif state.status == "crashed" and leaves_it:
            engine.submit_resume(THREAD)
        else:
            with _past(ConnectionError):
                self._go_on(engine, state)
        return None

    def _answer(self, engine, state, answers, leaves_it):
        if state.status != "interrupted":
            with _past(ConnectionError):
                self._go_on(engine, state)
            return
        assert "mended" not in state.values["note"], "an answer was stored without its update"
        self.note(Note("mended", "class"))
        call = engine.submit_resume if leaves_it else engine.resume
        call(THREAD, answers=answers, update={"note": "A mended draft."})


class Memories(Story):
    """Each turn writes to memory beside a question. Odd turns are abandoned, and memory is purged.

    An abandoned step loses its writes to channels, and keeps those to memory.
    """

    name = "memories"
    _TURNS, _SPACE = 4, ("notes",)

    def _graph(self):
        def note(state, ctx):
            turn = state["turn"]
            ctx.memory.update(self._SPACE, "turns", lambda turns: [*turns, turn], [])
            ctx.memory.put(self._SPACE, f"note{turn}", f"Said in turn {turn}.")
            ctx.memory.delete(self._SPACE, f"note{turn - 1}")
            return {"trail": [turn]}

        return parallel(_SCHEMA, note=note, ask=lambda _, ctx: {"note": ctx.interrupt("Keep it?")})

    def advance(self, engine):
        state, memory = self._state(engine), engine.log.memory
        turn = state.values["turn"] if state else 0
        if state and state.status == "interrupted" and turn % 2:
            engine.abandon(THREAD)
        elif state and state.status not in ("completed", "abandoned"):
            self._go_on(engine, state, "yes")
        else:
            kept = {item.key: item.value for item in memory.search(self._SPACE)}
            due = {"turns": list(range(1, turn + 1)), f"note{turn}": f"Said in turn {turn}."}
            assert kept == (due if turn else {}), f"a write to memory was lost or doubled: {kept}"
            if turn == self._TURNS:
                assert list(state.values["trail"]) == [2, 4], "an abandoned step left its writes"
                return {"values": state.values}
            if turn == 2:
                memory.purge()
            engine.run({"turn": turn + 1}, thread=THREAD)
        return None


class Files(Story):
    """Two turns and a person change a folder, which is rewound before a third turn.

    The folder is on no simulated disk. The world keeps its files, and each life lays them anew.
    """

    name = "workspace"

    def _graph(self):
        def write(name, text, work=None):
            path = self._folder / name
            path.unlink(missing_ok=True) if text is None else path.write_text(text)
            self._note_files()
            return work and self._did(work)

        def edit(state, ctx):
            turn = state["turn"]
            ctx.effect("page", write, f"page{turn // 3}", page_with(f"{turn}"), repeatable=True)
            once = receipt("once", turn)
            done = ctx.effect("note", lambda work: write(f"note{turn}", "Done.", work), once)
            return {"trail": [done]}

        def tidy(state):
            write(f"note{state['turn'] - 1}", None)

        return chain(_SCHEMA, edit=edit, tidy=tidy)

    @property
    def _folder(self):
        return self.folder / "work"

    def _on_disk(self):
        return {path.name: path.read_bytes() for path in self._folder.iterdir()}

    def _note_files(self):
        """One at a time, so that a crash may fall between the files of a rewind."""
        found, known = self._on_disk(), self.world.files
        for name in sorted(found.keys() | known.keys()):
            if found.get(name) != known.get(name):
                self.note(Note("file", (name, found.get(name))))

    def _committing(self):
        self._note_files()
        super()._committing()

    def live(self, platter, world, *arguments, **options):
        self._folder.mkdir(exist_ok=True)
        for path in self._folder.iterdir():
            path.unlink()
        for name, content in world.files.items():
            if content is not None:
                (self._folder / name).write_bytes(content)
        return super().live(platter, world, *arguments, **options)

    def _replacements(self):
        # No command runs here, so there is none to look for among the machine's processes.
        return super()._replacements() | {"eventgraph.workspace.binding.end_marked": lambda _: None}

    def advance(self, engine):
        state, log = self._state(engine), engine.log
        if state is None:
            engine.run({"turn": 1}, thread=THREAD, workspace=self._folder)
        elif state.status != "completed":
            self._go_on(engine, state)
        elif state.values["turn"] == 3:
            assert dict(log.files(THREAD)) == self._on_disk(), "the folder and the log differ"
            steps = [step for step in log.history(THREAD) if step.nodes]
            files = [dict(log.files(THREAD, at=step.checkpoint_id)) for step in steps]
            return {"values": state.values, "files": files}
        elif state.values["turn"] == 2:
            debug.rewind(log, THREAD, 2)
        elif "rewound" in self._types(engine):
            engine.run({"turn": 3}, thread=THREAD)
        else:
            (self._folder / "mine").write_text("A person's.")
            self._note_files()
            engine.run({"turn": 2}, thread=THREAD)
        return None


class _Unsteady(ScriptedProvider):
    """Until a person has seen it fail, it tries again by itself and then breaks off."""

    def __init__(self, story, reply):
        super().__init__(repeat(reply), usage=Usage(10, 5))
        self._story = story

    def complete(self, request, on_delta=None):
        if "model" in self._story.world.mended:
            return super().complete(request, on_delta)
        on_retry.get()(ModelRetry(1, "It is overloaded.", 503, 0))
        on_delta(Delta("I will"))
        raise BrokenReply("The line went dead.")


class Approvals(Story):
    """An agent pays twice in each of two turns. A person approves that once, for always."""

    name = "approvals"

    def _graph(self):
        @tool(approval=True)
        def pay(work: str) -> str:
            """Pay."""
            return self._did(work[::-1])

        def reply(request):
            turns = sum(message.role == "user" for message in request.messages)
            paid = sum(message.role == "tool" for message in request.messages)
            # Spelt backwards, a receipt can be an argument without seeming to be saved.
            call = ToolCall("pay", {"work": receipt("once", paid)[::-1]}, f"c{paid}")
            return "Paid." if paid == 2 * turns else call

        return create_react_graph(_Unsteady(self, reply), [pay])

    def advance(self, engine):
        state = self._state(engine)
        said = [each.get("content") for each in state.values["messages"]] if state else []
        if state and state.status == "failed" and state.error.type == "BrokenReply":
            self.note(Note("mended", "model"))
        with _past(BrokenReply):
            if state and state.status != "completed":
                self._go_on(engine, state, "always")
            elif said.count("Pay.") < 2:
                engine.run({"messages": "Pay."}, thread=THREAD, max_steps=2)
            else:
                events = (entry.event for entry in engine.log.scan(THREAD))
                asked = [e for e in events if e.type == "asked" and "tool" in e.question]
                assert len(asked) == 1, "a standing approval was asked for again"
                return {"said": [text for text in said if text]}
        return None


class Receipts(Story):
    """An agent under the strict runtime, and a second thread that reuses its replies.

    In every other one the host makes the epoch, and the agent has no tool to call.
    """

    name = "strict"

    def _graph(self):
        return None  # It needs the log.

    def open_engine(self, log):
        def look() -> str:
            """Look."""
            return "Seen."

        def reply(request):
            is_done = is_hosted or request.messages[-1].role == "tool"
            return "Done." if is_done else ToolCall("look", {}, "c1")

        is_hosted = self.seed % 2
        observer = Hook(lambda _: "Too chatty.", on="before_model", mandatory=False)
        model = ScriptedProvider(repeat(reply))
        profile = StrictRuntimeProfile(model, log, max_input_tokens=8000, hooks=[observer])
        engine = Engine(create_react_graph(profile.provider, [tool(look, repeatable=True)]), log)
        profile.attach(engine, owner="shop", stepper=None if is_hosted else Stepper())
        if is_hosted and profile.active("shop") is None:
            feed = profile.feed("shop", "chat")
            if not list(feed.records()):
                feed.append({"role": "user", "content": "Look."})
            profile.activate("shop", feed.epoch())
        return engine

    def advance(self, engine):
        for thread in THREAD, "again":
            state = self._state(engine, thread)
            if state and state.status == "completed":
                continue
            options = {"max_steps": self._life.steps_for_a_call()}
            if thread != THREAD:
                options["interceptors"] = [debug.reuse_replies(engine.log, THREAD)]
            if state is None:
                engine.run({"messages": "Look."}, thread=thread, **options)
            elif state.status in ("crashed", "failed"):
                engine.recover(thread, **options)
            else:
                answers = {each.id: "retry" for each in state.interrupts}
                engine.resume(thread, answers=answers, **options)
            return None
        verdicts = {finding.verdict for finding in audit(engine.log, THREAD)}
        assert verdicts == {"verified"}, f"the audit finds {verdicts}"
        return {"said": [each.get("content") for each in state.values["messages"]]}


class Copies(Story):
    """A fork is exported and imported, goes on without paying again, and a secret is redacted."""

    name = "copies"
    _COPY, _SECRET = "copy", "hunter2-is-the-password"

    def _graph(self):
        def order(_state, ctx):
            ctx.progress(f"Signing in with {self._SECRET}.")
            return {"trail": [self._once(ctx, "order")]}

        return chain(_SCHEMA, order=order, pay=lambda _, ctx: {"trail": [self._once(ctx, "pay")]})

    def advance(self, engine):
        log, export = engine.log, self.folder / "fork.jsonl"
        state, copy = self._state(engine), self._state(engine, self._COPY)
        if state is None:
            engine.run({"turn": 1}, thread=THREAD)
        elif state.status != "completed":
            self._go_on(engine, state)
        elif self._state(engine, FORK) is None:
            engine.fork(THREAD, at=1, to=FORK)
        elif copy is None:
            debug.export_thread(log, FORK, export, overwrite=True)
            debug.import_thread(log, export, to=self._COPY)
        elif copy.status != "completed":
            self._go_on(engine, copy)
        else:
            has_it = {self._SECRET in events_text(log, each) for each in (THREAD, FORK, self._COPY)}
            assert len(has_it) == 1, "a redaction changed only some threads"
            if "redacted" in self.world.mended:
                assert has_it == {False}, "an acknowledged redaction is undone"
                for path in self.path.parent.iterdir():
                    assert self._SECRET.encode() not in path.read_bytes(), f"{path.name} has it"
                return {"values": copy.values}
            debug.redact(log, self._SECRET)
            self.note(Note("mended", "redacted"))
        return None


class Checkpoints(Story):
    """A LangGraph app on our saver, with parallel nodes and an interrupt."""

    name = "langgraph"

    def _graph(self):
        from langgraph.graph import MessagesState, StateGraph
        from langgraph.types import interrupt

        def says(name):
            return lambda _state: {"messages": ("ai", self._did(receipt("task", name)))}

        builder = StateGraph(MessagesState)
        builder.add_node("ask", lambda _state: {"messages": ("ai", interrupt("Go on?"))})
        for name in "left", "right":
            builder.add_node(name, says(name)).set_entry_point(name)
        return builder.add_edge(["left", "right"], "ask")

    def open_engine(self, log):
        from eventgraph.integrations.langgraph import Saver

        app = self.graph.compile(checkpointer=Saver(log))
        return SimpleNamespace(log=log, app=app, close=lambda: None)

    def advance(self, engine):
        from langgraph.types import Command

        config = {"configurable": {"thread_id": THREAD}}
        saved = engine.app.get_state(config)
        self._state(engine)
        if saved.created_at is None:
            given = {"messages": "Go."}
        elif saved.tasks:
            given = Command(resume="Yes.") if saved.interrupts else None
        else:
            return {"said": [message.content for message in saved.values["messages"]]}
        engine.app.invoke(given, config, durability="sync")
        return None


@contextmanager
def _past(kind):
    """Lets a node fail with an error of this kind."""
    try:
        yield
    except NodeFailed as error:
        if not isinstance(error.__cause__, kind):
            raise


STORIES = [Repairs, Memories, Files, Approvals, Receipts, Copies, Checkpoints]
