"""Trying today's prompt or model on recorded threads."""

from contextlib import suppress
from itertools import repeat

import openai
import pytest

import eventgraph as eg
from eventgraph import Engine, Usage
from eventgraph.agents import TypedAgent, create_react_graph, tool
from eventgraph.debug import evaluate
from eventgraph.debug.evaluation.evaluating import mean_interval, rate_interval
from eventgraph.integrations.http import client
from eventgraph.models import ScriptedProvider, ToolCall, call_model
from tests.engines import chain
from tests.models.servers import ModelServer, Says, whole


def model(tone, tokens=10, **calls):
    """Answers a user's word with the call of that name, and a tool's result in its tone."""

    def reply(request):
        last = request.messages[-1]
        return f"{tone}: {last.content}" if last.role == "tool" else calls[last.content]

    return ScriptedProvider(repeat(reply), usage=Usage(tokens, 0))


@pytest.fixture
def ran():
    return []


@pytest.fixture
def desk(ran):
    @tool(repeatable=True)
    def look(order: int) -> str:
        ran.append("look")
        return f"order {order} is late"

    @tool(approval=True)
    def refund(amount: int) -> str:
        ran.append("refund")
        return f"refunded {amount}"

    def mail(to: str) -> str:
        ran.append("mail")
        raise ValueError("no such address")

    def build(tone, tokens=10, **changed):
        calls = {
            "look": ToolCall("look", {"order": 1}),
            "refund": ToolCall("refund", {"amount": 5}, id=tone),
            "mail": ToolCall("mail", {"to": "ann"}),
        }
        return create_react_graph(model(tone, tokens, **calls | changed), [look, refund, mail])

    return build


@pytest.fixture
def log(desk, ran, db):
    with Engine(desk("old"), db) as engine:
        engine.run({"messages": "look"}, thread="t")
        engine.resume(engine.run({"messages": "refund"}, thread="t"), True)
        engine.run({"messages": "mail"}, thread="t")
        engine.run({"messages": "look"}, thread="short")
        ran.clear()
        before = engine.log.events("t")
        yield engine.log
        assert (ran, engine.log.events("t")) == ([], before)


def test_turns_and_approvals_are_lived_again_with_a_live_model(desk, log):
    found = evaluate(desk("new", 7), log, ["t", "short"])
    trial = found.trials[0]
    assert trial.new.answers[:2] == ["new: order 1 is late", "new: refunded 5"]
    assert "no such address" in trial.new.answer
    assert trial.old.answers[0] == "old: order 1 is late"
    assert trial.new.calls == trial.old.calls
    assert trial.new.calls[1] == ("tool:refund", {"amount": 5})
    assert (trial.new.status, trial.missing, trial.notes) == ("completed", [], [])
    assert (trial.old.usage.total_tokens, trial.new.usage.total_tokens) == (60, 42)
    tokens = next(metric for metric in found.metrics if metric.name == "tokens")
    assert (tokens.old, tokens.new, tokens.samples) == (40, 28, 2)
    assert len(log.threads()) == 2


@pytest.mark.parametrize(
    "call",
    [
        ToolCall("look", {"order": 2}),
        ToolCall("refund", {"amount": 500}),
        ToolCall("mail", {"to": "bob"}),
    ],
)
def test_a_call_with_no_recorded_result_is_reported_and_never_run(desk, log, call):
    found = evaluate(desk("new", **{call.name: call}), log, "t", score=lambda run, _: 1)
    (trial,) = found.trials
    assert trial.missing == [(f"tool:{call.name}", call.arguments)]
    assert (trial.new.status, trial.new.score, trial.new.answer) == ("held", None, None)
    assert [(metric.name, metric.new) for metric in found.metrics] == [("completed", 0)]


def test_scores_repeats_and_keeping(desk, log):
    def is_new(run, recorded):
        return run.answer.startswith("new")

    found = evaluate(desk("new"), log, "short", score=is_new, repeats=3, keep=True)
    score = next(metric for metric in found.metrics if metric.name == "score")
    assert (score.old, score.new, score.samples) == (0, 1, 3)
    assert score.interval == pytest.approx((0.4385, 1), abs=1e-4)
    assert {log.state(trial.kept).values["messages"][-1]["content"] for trial in found.trials} == {
        "new: order 1 is late"
    }
    with pytest.raises(eg.InvalidArgument, match="finite number"):
        evaluate(desk("new"), log, "short", score=lambda run, _: "good")


def test_an_answer_that_ran_a_held_effect_is_not_given_again(ran):
    graph = chain(pay=lambda state, ctx: ctx.effect("pay", ran.append, state["x"] + ctx.context))
    with Engine(graph, ":memory:") as engine:
        engine.run({"x": 1}, thread="t", context=0)
        engine.fork("t", at=0, to="again")
        engine.resume(engine.resume("again", context=0), "retry", context=0)
        (trial,) = evaluate(graph, engine.log, "again", context=1).trials
    assert (ran, trial.missing) == ([1, 1], [("pay", [2])])


def test_steps_around_models_sleeps_and_questions(ran):
    def build(text):
        provider = ScriptedProvider(repeat(text), usage=Usage(1, 1))

        def ask():
            return call_model(eg.current_context(), provider, "Hi").message.content

        @eg.step(repeatable=True)
        def draft() -> str:
            return ask()

        @eg.step
        def post() -> str:
            ran.append("post")
            return ask()

        @eg.workflow
        def flow(nap: float) -> list:
            made = [draft(), post()]
            eg.sleep(nap if text == "old" else 86400)
            return [*made, eg.interrupt(f"Is {made[0]} good?")]

        return flow

    with Engine(build("old"), ":memory:") as engine:
        engine.resume(engine.run({"nap": 0}, thread="t"), "yes")
        (trial,) = evaluate(build("new"), engine.log, "t").trials
    assert (trial.old.answer, trial.new.answer) == (["old", "old", "yes"], ["new", "old", "yes"])
    assert ran == ["post"]
    assert "'post' got its recorded result" in trial.notes[0]
    assert "has changed" in trial.notes[1]


def test_intervals_match_the_tables():
    assert mean_interval([1]) is None
    assert mean_interval([0, 2] * 5) == pytest.approx((1 - 2.262 / 3, 1 + 2.262 / 3), abs=1e-3)
    assert rate_interval([1] * 8 + [0] * 2) == pytest.approx((0.4902, 0.9433), abs=1e-4)


def test_a_subagent_s_model_is_live_and_its_tools_are_recorded(ran):
    @tool(approval=True)
    def refund(amount: int) -> str:
        ran.append(amount)
        return "refunded"

    def build(tone, amount=5):
        delegate = ToolCall("task", {"subagent_type": "clerk", "description": tone})
        provider = model(tone, go=delegate, **{tone: ToolCall("refund", {"amount": amount})})
        return create_react_graph(
            provider, subagents=[TypedAgent("clerk", "Refunds.", tools=[refund])]
        )

    with Engine(build("old"), ":memory:") as engine:
        engine.resume(engine.run({"messages": "go"}, thread="t"), True)
        (trial,) = evaluate(build("new"), engine.log, "t").trials
        (dearer,) = evaluate(build("new", 9), engine.log, "t").trials
        (alone,) = evaluate(build("old"), engine.log, engine.log.children("t")[0].thread).trials
    assert (trial.new.answer, trial.new.usage.total_tokens) == ("new: new: refunded", 40)
    assert (dearer.missing, ran) == ([("tool:refund", {"amount": 9})], [5])
    assert alone.new.answer == "old: refunded"


def test_a_workflow_s_http_is_recorded_and_its_model_request_is_sent():
    def build(page):
        @eg.workflow
        def digest() -> str:
            news = http.get(f"{site.url}/{page}").text
            http.post(f"{site.url}/seen", json={"n": 1})
            sdk = openai.OpenAI(base_url=server.url, api_key="k", http_client=http)
            said = sdk.chat.completions.create(
                model="m", messages=[{"role": "user", "content": news}]
            )
            return said.choices[0].message.content

        return digest

    with (
        ModelServer(Says("Old."), Says("New.")) as server,
        ModelServer(whole({"news": 1}), whole({})) as site,
        client() as http,
        Engine(build("a"), ":memory:") as engine,
    ):
        engine.run(thread="t")
        (trial,) = evaluate(build("a"), engine.log, "t").trials
        (other,) = evaluate(build("b"), engine.log, "t").trials
        assert (len(site.requests), len(server.requests)) == (2, 2)
    assert (trial.old.answer, trial.new.answer) == ("Old.", "New.")
    assert [key.split()[0] for key, _ in other.missing] == ["http:GET"]


def test_a_trial_works_in_a_folder_of_its_own(tmp_path):
    seen = []

    def build(text):
        provider = ScriptedProvider(repeat(text))

        def write(state, ctx):
            seen.append(ctx.workspace)
            with (ctx.workspace / "notes").open("a") as file:
                file.write(call_model(ctx, provider, "Hi").message.content)
            return {"x": (ctx.workspace / "notes").read_text()}

        return chain(write=write)

    (tmp_path / "notes").write_text("first ")
    with Engine(build("old"), ":memory:") as engine:
        engine.run(thread="t", workspace=tmp_path)
        trials = evaluate(build("new"), engine.log, "t", repeats=2).trials
    assert [trial.new.answer for trial in trials] == [{"x": "first new"}] * 2
    assert (tmp_path / "notes").read_text() == "first old"
    assert [folder.exists() for folder in seen] == [True, False, False]


def test_a_trial_may_take_as_many_steps_as_its_recording_and_still_ends():
    def counting(end):
        graph = chain({"n": eg.Channel(int, initial=0)}, add=lambda state: {"n": state["n"] + 1})
        graph.add_conditional_edges("add", lambda state: eg.END if state["n"] == end else "add")
        return graph

    with Engine(counting(-1), ":memory:") as engine:
        limit = engine.run().values["n"]
    with Engine(counting(limit + 5), ":memory:") as engine:
        engine.run(thread="t", max_steps=limit + 10)
        trials = [evaluate(counting(end), engine.log, "t").trials[0] for end in (limit + 5, -1)]
    assert [trial.new.status for trial in trials] == ["completed", "step_limit"]


@pytest.mark.parametrize("place", ["node", "async", "caught", "parallel", "step", "subagent"])
def test_code_outside_effects_is_offline(tmp_path, place):
    provider = ScriptedProvider(repeat("Hi"))

    def write(text):
        (tmp_path / "report").write_text(text)

    def save(state, ctx):
        write(call_model(ctx, provider, "Hello").message.content)

    async def save_later(state):
        write("made")

    def try_twice(state, ctx):
        for _ in range(2):
            with suppress(OSError):
                save(state, ctx)

    def in_step(state, ctx):
        ctx.effect("draft", lambda: save(state, ctx), repeatable=True)

    fan = chain(plan=lambda state: eg.Command(sends=[eg.Send("save", {"x": n}) for n in (1, 2)]))
    fan.add_node("save", save)
    clerk = TypedAgent("clerk", "Saves.", model=provider, output_guardrails=[write])
    delegate = ToolCall("task", {"subagent_type": "clerk", "description": "Save."})
    boss = create_react_graph(model("a", go=delegate), subagents=[clerk])
    nodes = {"node": save, "async": save_later, "caught": try_twice, "step": in_step}
    graph = {"parallel": fan, "subagent": boss}.get(place) or chain(n=nodes[place])
    with Engine(graph, ":memory:") as engine:
        engine.run({"messages": "go"} if graph is boss else None, thread="t")
        (tmp_path / "report").unlink()
        trials = evaluate(graph, engine.log, "t", repeats=2).trials
    assert list(tmp_path.iterdir()) == []
    assert [trial.new.status for trial in trials] == ["held"] * 2
    assert "outside an effect" in trials[1].notes[0]


def test_an_effect_that_is_only_named_like_memory_is_not_run(ran):
    def look(state, ctx):
        ctx.effect("memory.search", ran.append, ctx.context, repeatable=True)

    with Engine(graph := chain(look=look), ":memory:") as engine:
        engine.run(thread="t", context="old")
        (trial,) = evaluate(graph, engine.log, "t", context="new").trials
    assert (ran, trial.missing) == (["old"], [("memory.search", ["new"])])


def test_a_score_that_trips_over_a_failed_trial_loses_no_other(desk, log):
    def reply(request):
        if len(request.messages) > 2:
            raise ValueError("too long")
        return "Sorry."

    graph = create_react_graph(ScriptedProvider(repeat(reply)))
    found = evaluate(graph, log, ["short", "t"], score=lambda run, _: "Sorry" in run.answers[-1])
    good, bad = sorted(found.trials, key=lambda trial: trial.thread)
    assert (good.new.score, bad.new.status, bad.new.score) == (1, "failed", None)
    assert bad.notes[-1].startswith("It has no score: TypeError")


def test_a_recording_that_failed_can_be_tried_with_any_score():
    def agent(*replies):
        return create_react_graph(ScriptedProvider(replies))

    def apologises(run, _):
        return "Sorry" in run.answer

    with eg.Log(":memory:") as log:
        for thread, reply in ("bad", lambda _: 1 / 0), ("good", "Late."):
            with Engine(agent(reply), log) as engine, suppress(eg.NodeFailed):
                engine.run({"messages": "Hi"}, thread=thread)
        found = evaluate(agent("Sorry.", "Sorry."), log, ["bad", "good"], score=apologises)
        with pytest.raises(eg.InvalidArgument, match=r"AttributeError.* recording of 'good'"):
            evaluate(agent(), log, "good", score=lambda run, _: run.text)
    bad = next(trial for trial in found.trials if trial.thread == "bad")
    assert (bad.old.score, bad.new.score) == (None, 1)
    assert bad.notes[0].startswith("The recording has no score: TypeError")
    completed = found.metrics[0]
    assert (completed.old, completed.new, completed.change_interval) == (0.5, 1, (-1, 1))
