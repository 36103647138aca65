"""The subagents of a fork follow its policy for effects."""

import pytest

from eventgraph import Engine, Log
from eventgraph.agents import Delegation, create_react_graph, tool
from eventgraph.debug import export_thread, import_thread, replay, verify
from tests.agents.scripts import GO, calls
from tests.agents.subagents.cast import agent, echo, model, tasks
from tests.engine.test_forks import answer, experiment, held
from tests.engines import chain


class Family:
    def __init__(self, *, approval=False):
        self.paid = []

        @tool(approval=approval)
        def pay(amount: int) -> str:
            self.paid.append(amount)
            return f"receipt {len(self.paid)}"

        self.provider = model(
            boss=[tasks("mid"), echo],
            mid=[tasks("low"), echo],
            low=[calls(("pay", {"amount": 1})), echo],
        )
        self.low = agent("low", tools=[pay])
        self.graph = create_react_graph(
            self.provider,
            instructions="boss",
            subagents=[agent("mid", subagents=[self.low])],
            delegation=Delegation(max_depth=2),
        )

    def with_named_thread(self, log):
        bound = self.low.bind(self.provider, log)
        return chain(a=lambda s, ctx: {"log": bound.run(s["x"], thread="low", context=ctx).report})


@pytest.mark.sampled
def test_an_experiments_subagents_get_recorded_results_and_stubs(open_engine, location):
    family = Family()
    engine = open_engine(family.graph, location)
    engine.run(GO, thread="t")
    result = experiment(engine)
    assert (result.output["final_response"], len(family.provider.requests)) == ("receipt 1", 6)
    stubbed = experiment(engine, to="g", effects={"tool:pay": {"result": "declined"}})
    assert (stubbed.output["final_response"], family.paid) == ("declined", [1])
    assert all(replay(family.graph, engine.log, thread).ok for thread in "fg")


def test_a_tool_is_chosen_by_its_whole_key(open_engine):
    engine = open_engine(Family().graph)
    engine.run(GO, thread="t")
    with pytest.raises(ValueError, match="Did you mean 'tool:pay'"):
        engine.fork("t", effects={"pay": "held"})


@pytest.mark.parametrize(("told", "paid"), [("retry", [1, 1]), ({"result": "done"}, [1])])
@pytest.mark.sampled
def test_a_fork_holds_what_the_sources_subagent_performed(open_engine, location, told, paid):
    family = Family(approval=True)
    engine = open_engine(family.graph, location)
    engine.run(GO, thread="t")
    engine.fork("t", to="f")
    answer(engine, "t", True)
    assert (held(answer(engine, "f", True)), family.paid) == (["tool:pay"], [1])
    assert replay(family.graph, engine.log, "f").ok
    assert (answer(engine, "f", told).status, family.paid) == ("completed", paid)


@pytest.mark.parametrize("is_experiment", [False, True])
@pytest.mark.long
def test_no_fork_point_in_the_family_pays_again(open_engine, is_experiment):
    family = Family()
    engine = open_engine(family.graph)
    engine.run(GO, thread="t")
    engine.fork("t", at=0, to="f")
    engine.resume("f")
    answer(engine, "f", "retry")
    for entry in engine.log.events("f")[4:]:
        fork = engine.fork("f", at=f"f@{entry.position}", experiment=is_experiment)
        if fork.status != "completed":
            engine.resume(fork.thread)
    assert family.paid == [1, 1]


def test_an_experiments_child_is_an_experiment_on_its_own(open_engine, tmp_path):
    family = Family(approval=True)
    engine = open_engine(family.graph)
    engine.run(GO, thread="t")
    experiment(engine)
    (mid,) = engine.log.children("f")
    (low,) = engine.log.children(mid.thread)
    export_thread(engine.log, low.thread, tmp_path / "low.jsonl")
    import_thread(engine.log, tmp_path / "low.jsonl", to="imported")
    engine.fork(low.thread, to="forked")
    alone = open_engine(family.low.bind(family.provider, engine.log).graph)
    for thread in ("imported", "forked"):
        assert held(answer(alone, thread, True)) == ["tool:pay"]
    assert family.paid == []


@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_an_experiment_leaves_a_named_thread_alone(db, tmp_path, is_elsewhere):
    family = Family(approval=True)
    with Log(db) as log, Log(tmp_path / "agents.db") as other:
        agents = other if is_elsewhere else log
        with Engine(family.with_named_thread(agents), log) as engine:
            engine.run({"x": "Pay."}, thread="t")
            before = agents.events("low")
            engine.fork("t", to="under-way", experiment=True)
            result = answer(engine, "under-way", True)
            if is_elsewhere:  # That thread could not be forked, so the agent began anew.
                result = answer(engine, "under-way", True)
            assert held(result) == ["tool:pay"]
            experiment(engine, to="anew", values={"x": "Pay twice."})
            assert held(answer(engine, "anew", True)) == ["tool:pay"]
            assert (agents.events("low"), family.paid, verify(log).ok) == (before, [], True)

        export_thread(log, "under-way", tmp_path / "f.jsonl")
        import_thread(other, tmp_path / "f.jsonl")
        with Engine(family.with_named_thread(agents), other) as engine:
            assert answer(engine, "under-way", {"result": "done"}).values["log"] == ["done"]
