import asyncio
import random

import pytest

import eventgraph
from eventgraph import START, Channel, Command, Engine, Graph, Log, NodeFailed, Retry, Send, Usage
from eventgraph.agents import TypedAgent, create_react_graph, tool, workspace_tools
from eventgraph.debug import export_thread, stats, triage, why
from eventgraph.models import ErrorResponse, ScriptedProvider, ToolCall
from tests.debug.diagnosis import faults
from tests.engines import chain
from tests.format_1.reading import lay_out
from tests.processes import die, run_until_killed
from tests.stores import sql


@pytest.fixture
def log():
    with Log(":memory:") as log:
        yield log


@pytest.fixture(autouse=True)
def simulated():
    """With the real clock, a busy machine would give findings of its own."""
    with faults.simulated_clock() as clock:
        yield clock


def run(graph, log, input=None, thread="t", **options):
    with Engine(graph, log) as engine:
        try:
            return engine.run(input, thread=thread, **options)
        except NodeFailed:
            return None


def told(log, thread="t"):
    return [(each.kind, each.step, each.summary) for each in why(log, thread)]


def get_order(order: int) -> str:
    """Get an order."""
    if order == 13:
        raise ValueError("\x1b[2Jno\norder")
    return "shipped"


def asking_for(*orders, **options):
    calls = [ToolCall("get_order", {"order": order}) for order in orders]
    model = ScriptedProvider([*calls, "Done."], usage=Usage(10, 5))
    return create_react_graph(model, [get_order], **options)


def delegating(order):
    model = ScriptedProvider([ToolCall("get_order", {"order": order}), "Done."], usage=Usage(7, 3))
    helper = TypedAgent("policy", "Helps.", tools=[get_order], model=model)
    task = ToolCall("task", {"subagent_type": "policy", "description": "Look."})
    return create_react_graph(
        ScriptedProvider([task, "Ok."], usage=Usage(1, 1)), subagents=[helper]
    )


HELLO = {"messages": "Hello"}


@pytest.mark.parametrize(("chars", "kinds"), [(100, ["error"]), (70_000, ["error", "tokens"])])
def test_a_result_that_made_the_next_request_too_long_is_named(log, chars, kinds):
    def refuse(_request):
        raise ErrorResponse("The request exceeds the context size.", status=400)

    fetch = tool(lambda: "x" * chars, name="fetch", description="Fetch it.")
    model = ScriptedProvider([ToolCall("fetch", {}), refuse], usage=Usage(10, 5))
    run(create_react_graph(model, [fetch]), log, HELLO)
    assert [kind for kind, *_ in told(log)] == kinds
    assert all(summary.startswith("fetch returned") for *_, summary in told(log)[1:])


@pytest.mark.parametrize("shape", faults.SHAPES)
@pytest.mark.sampled
def test_each_planted_fault_is_named_first_and_no_lookalike_is(shape, log, simulated):
    rng = random.Random(3)
    application = faults.Application.draw(shape, rng)
    runs = []
    for plot in (*faults.FAULTS, *faults.LOOKALIKES):
        runs.append(faults.plan(rng, plot, shape, plot, application))
        faults.carry_out(runs[-1], log, simulated, rng)
    missed = [r.plot for r in runs if not r.is_explained_by(why(log, r.thread))]
    assert missed == []
    assert sorted(t for group in triage(log) for t in group.threads) == sorted(faults.FAULTS)


def test_a_failure_is_found_until_it_is_recovered_in_that_thread(any_engine):
    broken = [True]
    engine = any_engine(chain(first=lambda s: None, boom=lambda s: {"x": 1 / (not broken)}))
    with pytest.raises(NodeFailed):
        engine.run(thread="t")
    failure = [("error", 2, "boom raised ZeroDivisionError: division by zero")]
    assert told(engine.log) == failure
    engine.fork("t", to="f")
    assert told(engine.log, "f") == failure
    broken.clear()
    engine.recover("f")
    assert (told(engine.log), told(engine.log, "f")) == (failure, [])


def test_a_failed_send_in_a_subgraph_is_one_finding(log):
    inner = Graph({"x": Channel()})
    inner.add_node("split", lambda s: Command(sends=[Send("parse", {"x": n}) for n in range(9)]))
    inner.add_node("parse", lambda s: 1 / (s["x"] - 7) and None)
    inner.add_edge(START, "split")
    run(chain(host=inner), log)
    (finding,) = why(log, "t")
    assert finding.summary.startswith("host > parse[7] raised ZeroDivisionError, 1 of 9")
    assert finding.evidence["fatal"]


def test_a_condition_that_raises_is_found(log):
    graph = chain(pick=lambda s: None)
    graph.add_conditional_edges("pick", lambda s: {}["route"])
    run(graph, log)
    (finding,) = why(log, "t")
    assert (finding.kind, finding.name, finding.step) == ("error", "pick", 1)


def test_a_subagents_tool_is_found_from_the_parent_and_from_its_export(log, tmp_path):
    run(delegating(13), log, HELLO)
    (finding,) = why(log, "t")
    assert finding.summary == r"policy > get_order raised ValueError: \x1b[2Jno order"
    assert (finding.step, finding.evidence["thread"]) == (2, log.children("t")[0].thread)
    export_thread(log, "t", tmp_path / "t.jsonl")
    assert why(tmp_path / "t.jsonl", "t") == [finding]
    assert [group.threads for group in triage(tmp_path / "t.jsonl")] == [["t"]]


def test_a_workflows_finding_has_the_step_that_history_shows(log):
    @eventgraph.step(repeatable=True, retry=Retry(tries=2, pause=0))
    def price(item: int) -> float:
        return 1 / (item - 2)

    @eventgraph.step(repeatable=True)
    def total() -> float:
        return sum(price(item) for item in range(4))

    @eventgraph.workflow
    def flow() -> float:
        eventgraph.interrupt("Go on?")
        eventgraph.sleep(0)
        return price(9) + total()

    with Engine(flow, log) as engine, pytest.raises(NodeFailed):
        engine.resume(engine.run(thread="t"), True)
    (finding,) = why(log, "t")
    step = log.history("t")[finding.step]
    assert (finding.name, step.name, step.status) == ("total > price", "price", "failed")
    assert step.position == finding.position


def test_steps_that_go_round_until_the_limit_are_a_loop(log):
    graph = chain(draft=lambda s: None, review=lambda s: None)
    graph.add_edge("review", "draft")
    run(graph, log, max_steps=20)
    run(graph, log, thread="stepped", max_steps=2)
    assert told(log) == [("loop", 1, "draft, review x10, until the step limit")]
    assert told(log, "stepped") == []


def test_a_loop_is_counted_across_its_approvals(log):
    calls = [ToolCall("get_order", {"order": 1})] * 6
    graph = create_react_graph(ScriptedProvider([*calls, "No."]), [tool(get_order, approval=True)])
    with Engine(graph, log) as engine:
        result = engine.run(HELLO, thread="t")
        while result.interrupts:
            result = engine.resume(result, True)
    assert told(log) == [("loop", 2, "get_order x6, with the same arguments and result")]


def test_the_loser_of_a_race_is_no_error(log):
    async def race(state, ctx):
        begun = asyncio.Event()

        async def hang():
            begun.set()
            await asyncio.Event().wait()

        loser = asyncio.ensure_future(ctx.aeffect("hang", hang, repeatable=True))
        await ctx.aeffect("win", begun.wait, repeatable=True)
        loser.cancel()
        await asyncio.gather(loser, return_exceptions=True)

    assert run(chain(race=race), log).status == "completed"
    assert told(log) == []


def test_the_same_call_in_each_turn_of_a_chat_is_no_loop(log):
    for _ in range(6):
        run(asking_for(1), log, HELLO)
    assert told(log) == []


@pytest.mark.parametrize(("changes", "kinds"), [(False, ["loop"]), (True, [])])
def test_large_results_are_told_apart_without_being_read(tmp_path, changes, kinds):
    numbers = iter(range(10))

    def fetch(page):
        return str(next(numbers) * changes).ljust(20_000, "x")

    def node(state, ctx):
        for _ in range(10):
            ctx.effect("fetch", fetch, 1)

    run(chain(node=node), db := tmp_path / "runs.db")
    sql(db, "DELETE FROM large_values")
    assert [finding.kind for finding in why(db, "t")] == kinds


def test_slowness_is_judged_by_peers_where_there_are_any(log, simulated):
    def taking(seconds):
        return chain(a=lambda s: None, b=lambda s: None, work=lambda s: simulated.move(seconds))

    run(taking(6), log)
    assert told(log) == [("slow", 3, "work took 6.0s, 100% of the run")]
    run(taking(0.03), log, thread="quick")
    assert told(log) == [("slow", 3, "work took 6.0s, usually 30ms")]
    for number in range(3):
        run(taking(5), log, thread=str(number))
    assert told(log) == []


def test_an_open_question_becomes_a_finding_even_from_the_cache(tmp_path, simulated):
    run(chain(review=lambda s, ctx: ctx.interrupt("Ok?")), db := tmp_path / "runs.db")
    assert triage(db) == []
    simulated.move(2 * 86400)
    assert [g.summary for g in triage(db)] == ["review is waiting for an answer, for 2d now"]


def crash_in_an_effect(db):
    run(chain(pay=lambda s, ctx: ctx.effect("charge", die)), db)


def test_a_crash_names_the_call_that_was_cut_off(tmp_path):
    run_until_killed(crash_in_an_effect, db := str(tmp_path / "runs.db"))
    assert told(db) == [("error", 1, "pay > charge was cut off: its process ended")]
    with Engine(chain(pay=lambda s, ctx: ctx.effect("charge", die)), db) as engine:
        engine.recover("t")
    assert why(db, "t")[0].summary.startswith("pay > charge is in doubt")


def test_damage_is_a_finding(tmp_path):
    run(asking_for(1, 2), db := tmp_path / "runs.db", HELLO)
    sql(db, "UPDATE commits SET time_us = 1 WHERE step = 2")
    assert [(g.name, g.count) for g in triage(db)] == [("log", 1)]


def test_threads_of_format_1_are_explained_and_left_unchanged(tmp_path):
    before = lay_out(db := tmp_path / "old.db").read_bytes()
    with Log(db, readonly=True) as log:
        found = {info.thread: (info.status, why(log, info.thread)) for info in log.threads()}
    bad = "failed", "crashed", "failure_exit", "barrier_stalled"
    firsts = [findings[0].kind for status, findings in found.values() if status in bad]
    assert set(firsts) == {"error"}
    assert [f for _, findings in found.values() for f in findings if f.name == "log"] == []
    assert db.read_bytes() == before


def test_a_shell_command_is_slow_only_beside_itself(log, simulated):
    seconds = {"rm": 0.01, "pytest": 10}

    def shell(command: str) -> str:
        simulated.move(seconds[command.split()[0]])
        return command

    def work(thread, *commands):
        calls = [ToolCall("shell", {"command": command}) for command in commands]
        run(create_react_graph(ScriptedProvider([*calls, "Done."]), [shell]), log, HELLO, thread)
        return [finding.summary for finding in why(log, thread)]

    assert work("usual", "rm a", "rm b", "rm c", "pytest a", "pytest b") == []
    seconds["pytest"] = 200
    assert "usually 10" in work("late", "rm a", "pytest a")[0]


@pytest.mark.parametrize(
    ("commands", "output_end"),
    [
        (["true", "echo 1 failed; exit 1"], "1 failed"),
        (["seq 3000; exit 1"], "2999\n3000"),  # It is stored as a large value.
        (["exit 1", "true"], None),
        (["echo a | grep 'b|c'"], None),
    ],
)
def test_an_agent_that_ends_on_a_failing_command(log, tmp_path, commands, output_end):
    model = ScriptedProvider([*(ToolCall("shell", {"command": c}) for c in commands), "All pass."])
    graph = create_react_graph(model, workspace_tools(shell_approval=False))
    run(graph, log, HELLO, workspace=tmp_path)
    if output_end is None:
        assert told(log) == []
        return
    (finding,) = why(log, "t")
    assert finding.summary == "the last command of shell exited with status 1"
    assert finding.evidence["output"].endswith(output_end)
    assert finding.evidence["last_reply"] == '"All pass."'


def test_a_failing_command_is_no_finding_while_the_agent_is_at_work(log, tmp_path):
    model = ScriptedProvider([ToolCall("shell", {"command": "exit 1"}), "Done."])
    graph = create_react_graph(model, workspace_tools(shell_approval=False))
    assert run(graph, log, HELLO, workspace=tmp_path, max_steps=2).status == "step_limit"
    assert told(log) == []


# Triage.


@pytest.fixture
def support(tmp_path):
    with Log(db := tmp_path / "runs.db", durability="normal") as log:
        for number in range(10):
            is_bad = number in (5, 7, 9)
            text = {"messages": "About my customs fees" if is_bad else "About my parcel"}
            run(asking_for(13 if is_bad else number), log, text, f"ticket-{number}")
    return db


def test_a_group_says_when_it_began_and_what_sets_it_apart(support):
    (group,) = triage(support)
    assert (group.count, group.sound) == (3, 7)
    assert group.examples == ["ticket-9", "ticket-7", "ticket-5"]
    assert 'input messages has "customs"' in [each.trait for each in group.apart]
    with Log(support) as log:
        assert group.began == log.threads(name_contains="ticket-5")[0].updated


def test_of_groups_of_one_size_the_gravest_is_first(log, simulated):
    run(chain(ask=lambda state, ctx: ctx.interrupt("Go on?")), log, thread="run-1")
    simulated.move(7200)
    run(asking_for(13), log, HELLO, "run-2")
    assert [group.kind for group in triage(log)] == ["error", "wait"]
    with pytest.raises(eventgraph.UnknownThread, match="Did you mean 'run-2'"):
        why(log, "2")


@pytest.mark.parametrize("harm", ["none", "drop", "garble", "swap"])
def test_the_cache_changes_nothing_and_follows_the_threads(support, harm):
    triage(support)
    cache = support.with_name("runs.db-triage")
    run(asking_for(13), support, HELLO, "ticket-0")
    if harm == "drop":
        cache.unlink()
    elif harm == "garble":
        cache.write_bytes(b"no database" * 999)
    elif harm == "swap":
        sql(cache, "UPDATE entries SET entry = (SELECT entry FROM entries WHERE thread = 2)")
    assert triage(support) == triage(support) == triage(support, cache=False)
    assert triage(support)[0].count == 4


@pytest.mark.parametrize("remove", ["delete", "redact"])
def test_deletion_and_redaction_leave_nothing_in_the_cache(support, remove):
    def stored():
        return b"".join(path.read_bytes() for path in support.parent.iterdir())

    run(asking_for(13), support, {"messages": "My word is swordfish"}, "secret")
    triage(support)
    assert b"swordfish" in support.with_name("runs.db-triage").read_bytes()
    with Log(support) as log:
        log.delete("secret") if remove == "delete" else eventgraph.debug.redact(log, "swordfish")
    assert b"swordfish" not in stored()


def test_stats_names_tools_and_counts_children_once(log):
    run(delegating(13), log, HELLO)
    for lines in stats(log, "t"), stats(log):
        assert sum(line.usage.total_tokens for line in lines) == 24
        assert [(n.graph, n.path) for n in lines if n.failures] == [
            ("policy", ("tool", "get_order"))
        ]
    assert log.state("t").usage.total_tokens == 24
