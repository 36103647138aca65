"""An agent on a thread of its own: run, resume and recover."""

import asyncio
import subprocess
import sys
from typing import TypedDict

import msgspec
import pydantic
import pytest

from eventgraph import (
    InputChanged,
    InvalidArgument,
    InvalidResume,
    InvalidValue,
    NothingToRecover,
    RunCancelled,
    RunControl,
    Usage,
    UsageAccumulator,
)
from eventgraph.agents import (
    Blocked,
    Child,
    Failed,
    NotStarted,
    OutputInvalid,
    Refused,
    Reported,
    StepLimitReached,
    Suspended,
    TokenLimitReached,
    TypedAgent,
    ValidationError,
    tool,
)
from tests.agents.scripts import calls
from tests.agents.subagents.cast import (
    ONE_CALL,
    Finding,
    Topic,
    agent,
    echo,
    failing_once,
    model,
    pay,
    tick,
)

GOOD = '{"text": "ok", "score": 3}'
PAY_TWICE = calls(("pay", {"amount": 1}), ("pay", {"amount": 2}))


class AsStruct(msgspec.Struct):
    text: str
    score: int


class AsDict(TypedDict):
    text: str
    score: int


class AsModel(pydantic.BaseModel):
    text: str
    score: int


KINDS = [Finding, AsStruct, AsDict, AsModel]


@pytest.mark.parametrize("kind", KINDS)
def test_a_typed_input_gives_a_typed_report(bind, kind):
    provider, value = model(a=[GOOD]), kind(text="ok", score=3)
    outcome = bind(agent("a", input=kind, output=kind), provider).run(value)
    assert outcome == Reported(value, Child(outcome.child.thread, "a", 0, None), ONE_CALL)
    (request,) = provider.requests
    assert request.messages[1].content == GOOD
    assert set(request.schema["required"]) == {"text", "score"}


@pytest.mark.parametrize(
    "text",
    [
        f"```json\n{GOOD}\n```",
        f"As [1] says, it is {GOOD}, I think.",
        f'You gave {{"name": "x"}}, so: {GOOD}',
        f'First {{"text": "no", "score": 1}}, or rather {GOOD}',
        f"In {{braces}} and [brackets]:\n```\n{GOOD}\n```\nSee [2].",
    ],
)
def test_the_report_is_read_out_of_fences_or_prose(log, text):
    provider = model(a=[text])
    assert agent("a", output=Finding).bind(provider, log).run("Go.").report == Finding("ok", 3)
    assert len(provider.requests) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_an_invalid_report_gets_one_corrective_call_that_lists_the_problems(log, kind):
    provider = model(a=['{"score": "high"}', GOOD])
    outcome = agent("a", output=kind, tools=[tick]).bind(provider, log).run("Go.")
    assert (outcome.report, outcome.usage) == (kind(text="ok", score=3), Usage(20, 10))
    first, second = provider.requests
    assert all(field in second.messages[-1].content for field in ("text", "score"))
    assert (first.schema, second.tools, bool(second.schema)) == (None, (), True)


def test_a_second_invalid_report_is_refused(bind):
    provider = model(a=["No.", '{"text": "x"}'])
    outcome = bind(agent("a", output=Finding), provider).run("Go.")
    assert outcome.reason == OutputInvalid(["'score' is missing"], '{"text": "x"}')
    assert len(provider.requests) == 2


def test_an_input_of_the_wrong_type_raises_and_its_json_spelling_is_taken(bind, log):
    bound = bind(agent("a", input=Topic), model(a=["Done."]))
    with pytest.raises(InvalidValue, match="input of agent 'a'"):
        bound.run("cats")
    assert log.threads() == []
    assert bound.run({"name": "cats"}).report == "Done."


def test_guardrails_block_the_input_before_a_child_exists_and_the_output_after(bind, log):
    def polite(text):
        return "rude" if "!" in text else None

    guarded = agent("a", input_guardrails=[polite], output_guardrails=[polite])
    bound = bind(guarded, model(a=["No!"]))
    assert bound.run("Go!") == NotStarted(Blocked("rude", "input"), Usage())
    assert log.threads() == []
    assert bound.run("Go.").reason == Blocked("rude", "output")


@pytest.mark.parametrize(
    ("limit", "reason"),
    [({"max_steps": 4}, StepLimitReached(4)), ({"token_budget": 20}, TokenLimitReached(30))],
)
def test_a_limit_holds_for_the_whole_run_until_it_is_raised(bind, limit, reason):
    provider = model(a=[*[calls(("tick", {}))] * 3, "Done."])
    bound = bind(agent("a", tools=[tick], **limit), provider)
    for _ in range(2):
        assert bound.run("Go.", thread="t") == Refused(Child("t", "a"), reason, Usage(20, 10))
    assert bound.run("Go.", thread="t", **dict.fromkeys(limit, 100)).report == "Done."
    assert len(provider.requests) == 4


def test_an_agent_has_its_own_model_or_provider(log):
    given, own = model(a=["Given."]), model(a=["Own."])
    agent("a", model="small").bind(given, log).run("Go.")
    assert given.requests[0].model == "small"
    assert agent("a", model=own).bind(given, log).run("Go.").report == "Own."


def test_resume_answers_some_questions_and_leaves_the_rest_parked(bind):
    bound = bind(agent("a", tools=[pay]), model(a=[PAY_TWICE, echo]))
    first = bound.run("Go.")
    one, two = first.interrupts
    child = msgspec.json.decode(msgspec.json.encode(first.child), type=Child)
    with pytest.raises(InvalidResume):
        bound.resume(child, {"q999": True})
    with pytest.raises(NothingToRecover):
        bound.recover(child)
    assert bound.resume(child, {two.id: True}) == Suspended(child, [one], ONE_CALL)
    assert bound.resume(child, {one.id: True}) == Reported("paid 1 | paid 2", child, Usage(20, 10))
    with pytest.raises(InvalidResume, match="not suspended"):
        bound.resume(child, {})


def test_a_failure_names_its_thread_and_recover_runs_only_what_is_left(bind):
    provider, spent = model(a=[calls(("tick", {})), failing_once("Done.")]), UsageAccumulator()
    bound = bind(agent("a", tools=[tick]), provider)
    failed = bound.run("Go.", usage=spent)
    assert (failed.reason, failed.usage) == (Failed("the line is down", "OSError"), ONE_CALL)
    assert bound.recover(failed.child, usage=spent).report == "Done."
    assert (len(provider.requests), spent.usage) == (3, Usage(20, 10))
    with pytest.raises(NothingToRecover):
        bound.recover(failed.child)


def test_a_named_run_starts_recovers_or_gives_its_stored_outcome(bind):
    provider = model(a=[failing_once("Done.")])
    bound = bind(agent("a"), provider)
    assert isinstance(bound.run("Go.", thread="t").reason, Failed)
    assert bound.run("Go.", thread="t") == bound.run("Go.", thread="t")
    assert len(provider.requests) == 2
    with pytest.raises(InputChanged):
        bound.run("Stop.", thread="t")


def test_a_cancelled_run_deletes_only_a_thread_that_nobody_can_name(bind, log):
    @tool(repeatable=True)
    def cancel(ctx) -> None:
        ctx.context.cancel()

    bound = bind(agent("a", tools=[cancel]), model(a=[calls(("cancel", {})), "Done."]))
    with pytest.raises(RunCancelled) as raised:
        bound.run("Go.", control=(control := RunControl()), context=control)
    assert (raised.value.thread, log.threads()) == (None, [])
    with pytest.raises(RunCancelled):
        bound.run("Go.", thread="t", control=(control := RunControl()), context=control)
    assert bound.recover(Child("t", "a"), context={}).report == "Done."


@pytest.mark.parametrize("is_delegated", [False, True])
def test_a_cancelled_run_that_has_acted_keeps_its_record(bind, is_delegated):
    paid = []

    def charge(ctx) -> None:
        paid.append(ctx.context.cancel())

    payer, script = agent("a", tools=[charge]), {"a": [calls(("charge", {})), "Done."]}
    if is_delegated:
        payer = agent("b", subagents=[payer])
        script["b"] = [calls(("task", {"subagent_type": "a", "description": "Go."})), "Done."]
    bound = bind(payer, model(**script))
    with pytest.raises(RunCancelled) as raised:
        bound.run("Go.", control=(control := RunControl()), context=control)
    outcome = bound.recover(Child(raised.value.thread, payer.id), context=RunControl())
    assert (isinstance(outcome, Reported | Suspended), len(paid)) == (True, 1)


@pytest.mark.parametrize("repeatable", [False, True])
def test_cancelling_the_asyncio_task_deletes_the_thread_unless_it_acted(log, repeatable):
    async def main():
        began = asyncio.Event()

        @tool(repeatable=repeatable)
        async def wait() -> None:
            began.set()
            await asyncio.Event().wait()

        bound = agent("a", tools=[wait]).bind(model(a=[calls(("wait", {}))]), log)
        running = asyncio.create_task(bound.arun("Go."))
        await began.wait()
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running

    asyncio.run(main())
    assert len(log.threads()) == (not repeatable)


def test_a_safe_point_suspends_with_no_question(bind):
    bound, control = bind(agent("a"), model(a=["Done."])), RunControl()
    control.request_safe_point()
    paused = bound.run("Go.", control=control)
    assert paused == Suspended(paused.child, [])
    assert bound.resume(paused.child, {}).report == "Done."


def test_another_agents_child_is_refused_whatever_its_label_says(bind):
    child = bind(agent("a", tools=[pay]), model(a=[PAY_TWICE])).run("Go.").child
    other = bind(agent("b"), model())
    for label in (child, Child(child.thread, "b")):
        with pytest.raises(ValidationError, match="belongs to 'a'"):
            other.resume(label, {})
        with pytest.raises(ValidationError):
            other.recover(label)
    with pytest.raises(ValidationError):
        other.run("Go.", thread=child.thread)


@pytest.mark.parametrize(
    "options",
    [
        {"id": "a b"},
        {"description": None},
        {"prompt": ["Be brief."]},
        {"model": None},
        {"max_steps": 0},
        {"output": complex},
        {"input_guardrails": [1]},
        {"output_guardrails": len},
        {"subagents": TypedAgent("b", "")},
        {"delegation": {"max_depth": 2}},
    ],
)
def test_a_bad_description_is_refused_at_once(options):
    with pytest.raises(InvalidArgument):
        TypedAgent(**{"id": "a", "description": "", **options})


def test_guardrails_and_tools_may_come_from_a_generator():
    guarded = agent("a", input_guardrails=(check for check in [lambda _: "No."]))
    with guarded.bind(model(), ":memory:") as bound:
        assert bound.run("Go.") == NotStarted(Blocked("No.", "input"))
    equipped, provider = agent("a", tools=iter([pay])), model(a=["Done."])
    for _ in range(2):
        with equipped.bind(provider, ":memory:") as bound:
            bound.run("Go.")
    assert [len(request.tools) for request in provider.requests] == [1, 1]


TYPED = """
from typing import assert_type
from eventgraph.agents import BoundAgent, Reported, TypedAgent
from eventgraph.models import ScriptedProvider

class Finding: ...

assert_type(TypedAgent("a", ""), TypedAgent[str, str])
bound = TypedAgent("a", "", output=Finding).bind(ScriptedProvider([]), ":memory:")
assert_type(bound, BoundAgent[str, Finding])
match bound.run("Go."):
    case Reported(report, child):
        assert_type(report, Finding)
"""


@pytest.mark.long
def test_mypy_sees_the_type_of_the_report(request):
    pytest.importorskip("mypy")
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "-c", TYPED]
    checked = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
