import threading

import pytest

from eventgraph import Engine, InvalidArgument
from eventgraph.agents import create_react_graph, tool
from eventgraph.strict import Hook, HookBlocked, Stepper, receipts
from tests.agents.scripts import GO
from tests.engines import chain
from tests.strict.hosts import ADDS, begin, fails_with, sent


@pytest.fixture
def ran():
    return []


@pytest.fixture(params=["sync tool", "async tool"])
def agent(request, new_profile, attached, server, ran):
    def add(a: int, b: int):
        ran.append("tool")
        return a + b

    async def add_later(a: int, b: int):
        return add(a, b)

    def build(*hooks):
        server.script.append(ADDS)
        profile = new_profile(hooks=hooks)
        adder = tool(add if request.param == "sync tool" else add_later, name="add")
        graph = create_react_graph(profile.provider, [adder])
        return attached(profile, graph, owner="alice", stepper=Stepper())

    return build


@pytest.fixture(params=["refuses", "gives a reason", "fails", "times out", "is async"])
def objector(request):
    released = threading.Event()

    async def later(_action):
        return False

    functions = {
        "refuses": lambda _action: False,
        "gives a reason": lambda _action: "no",
        "fails": lambda _action: 1 / 0,
        "times out": lambda _action: released.wait(60),
        "is async": later,
    }
    yield lambda **options: Hook(functions[request.param], timeout=0.05, **options)
    released.set()


def test_the_order(agent, server, log, ran):
    def note(action):
        outcomes = [receipt.outcome for receipt in receipts(log, action.thread)]
        ran.append((action.point, action.owner, len(server.requests), outcomes))

    agent(note).run(GO, thread="t")
    done = ["succeeded"]
    assert ran == [
        ("before_model", "alice", 0, []),
        ("after_model", "alice", 1, done),
        ("before_tool", "alice", 1, done),
        "tool",
        ("after_tool", "alice", 1, done),
        ("before_model", "alice", 1, done),
        ("after_model", "alice", 2, done * 2),
    ]


def test_the_dispatch_receipt_is_stored_before_the_request_arrives(agent, server, log, ran):
    server.script.append(lambda request: ran.append(receipts(log, "t")) or ADDS)
    agent().run(GO, thread="t")
    assert [receipt.outcome for receipt in ran[0]] == ["needs_reconciliation"]


def test_a_mandatory_hook_blocks(new_profile, attached, server, objector):
    profile = new_profile(hooks=[objector(on="before_model")])
    begin(profile, "Hi")
    with fails_with(HookBlocked, "before_model"):
        attached(profile).run(GO)
    assert server.requests == []


def test_an_observer_cannot(new_profile, attached, log, objector):
    profile = new_profile(hooks=[objector(mandatory=False)])
    begin(profile, "Hi")
    assert attached(profile).run(GO, thread="t").status == "completed"
    assert sum(getattr(e.event, "namespace", "") == "strict.hook" for e in log.events("t")) == 2


@pytest.mark.parametrize(
    ("point", "runs"), [("after_model", []), ("before_tool", []), ("after_tool", ["tool"])]
)
def test_recovery_passes_the_hook_again_and_repeats_nothing(agent, server, ran, point, runs):
    allowed = threading.Event()
    engine = agent(Hook(lambda _action: allowed.is_set(), on=point))
    with fails_with(HookBlocked, point):
        engine.run(GO, thread="t")
    with fails_with(HookBlocked, point):
        engine.recover("t")
    assert (ran, len(server.requests)) == (runs, 1)
    allowed.set()
    assert engine.recover("t").status == "completed"
    assert (ran, len(server.requests)) == (["tool"], 2)


def test_abandoning_does_not_give_the_model_a_blocked_result(agent, server, ran):
    engine = agent(Hook(lambda _action: "It is secret.", on="after_tool"))
    with fails_with(HookBlocked):
        engine.run(GO, thread="t")
    engine.abandon("t")
    engine.run(GO, thread="t")
    withheld = "Error: The tool ran, but the host has withheld its result."
    assert (sent(server.requests[1])[2], ran) == (("tool", withheld), ["tool"])


def test_a_hook_can_change_nothing(agent, server):
    def meddle(action):
        if action.request:
            action.request.tools[0].parameters["description"] = "MEDDLED"
        if action.call:
            action.call.arguments["a"] = 100

    agent(Hook(meddle, mandatory=False)).run(GO)
    assert b"MEDDLED" not in server.requests[1].body
    assert sent(server.requests[1])[-1] == ("tool", "3")


def test_an_answer_that_is_neither_yes_nor_no_blocks_and_is_shown(agent):
    with fails_with(HookBlocked, "returned 1, and only None and True allow"):
        agent(lambda _action: 1).run(GO)


def test_a_hook_may_run_another_attached_engine(new_profile, attached, log):
    profile = new_profile(hooks=[Hook(lambda _: guard.run().values["x"] == "1", on="before_model")])
    begin(profile, "Hi")
    with Engine(chain(check=lambda _, ctx: {"x": ctx.effect("check", str, 1)}), log) as guard:
        profile.attach(guard)
        assert attached(profile).run(GO).status == "completed"


def test_a_calls_own_interceptor_wins_over_the_attached_one(new_profile, log):
    seen = []
    profile = new_profile(hooks=[seen.append])
    begin(profile, "Hi", owner="bob")
    with Engine(create_react_graph(profile.provider), log) as engine:
        profile.attach(engine, owner="alice", stepper=Stepper())
        engine.run(GO, thread="t", interceptors=[profile.interceptor(engine, owner="bob")])
    assert [each.owner for each in (*seen, *receipts(log, "t"))] == ["bob"] * 3


@pytest.mark.parametrize(
    "options",
    [{"on": on} for on in ("before", (), None)] + [{"timeout": s} for s in (0, 1e99, "1")],
)
def test_a_malformed_hook_is_refused(options):
    with pytest.raises(InvalidArgument):
        Hook(print, **options)
