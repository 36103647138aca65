"""The crash test, on programs that are sound and on ones that a crash breaks."""

import asyncio
import queue
import random
import sqlite3
import uuid
from contextlib import closing
from datetime import timedelta
from itertools import count
from unittest.mock import Mock

import httpx
import pytest

import eventgraph
from eventgraph import Command, InvalidArgument, NodeFailed, Retry, Send, step, workflow
from eventgraph.agents import TypedAgent, create_react_graph, tool
from eventgraph.models import ScriptedProvider, ToolCall
from eventgraph.testing import CrashTestFailed, crash_test, node_context
from tests.engines import chain, parallel


class Bank:
    def __init__(self):
        self.payments, self.balance = [], 100

    def pay(self, amount):
        self.payments.append(amount)
        self.balance -= amount
        return f"receipt-{len(self.payments)}"


def problems(*args, **kwargs):
    with pytest.raises(CrashTestFailed) as caught:
        crash_test(*args, **kwargs)
    return "\n".join(caught.value.report.problems)


def test_a_payment_outside_an_effect_is_caught_and_one_inside_passes():
    bank = Bank()
    found = problems(chain(pay=lambda state: {"x": bank.pay(5)}))
    assert "in 'pay': `bank.payments` changes by 2, not by 1" in found
    assert "`bank.balance` changes by -10, not by -5" in found
    bank.payments.clear()
    report = crash_test(chain(pay=lambda state, ctx: {"x": ctx.effect("pay", bank.pay, 5)}))
    assert (report.crashes, report.unchecked) == (report.commits, ["values['x']"])
    assert len(bank.payments) == report.crashes + 3  # Once in each run, also when left in doubt.


def test_a_mock_and_a_fake_in_the_context_are_found():
    client = Mock()
    assert "`client` changes by 2" in problems(chain(a=lambda state: client.post(1) and None))
    node = chain(a=lambda state, ctx: {"x": ctx.context["bank"].pay(1)})
    assert "`context['bank'].payments`" in problems(node, context={"bank": Bank()})


@pytest.mark.parametrize("fake", ["database", "outbox", "accounts", "bank"])
def test_other_kinds_of_fake_are_found(fake):
    bank, outbox, accounts = Bank(), queue.Queue(), dict.fromkeys(range(1500), 100)
    transport = httpx.MockTransport(lambda request: httpx.Response(200, text=bank.pay(5)))
    with (
        closing(sqlite3.connect(":memory:", check_same_thread=False)) as database,
        httpx.Client(transport=transport, trust_env=False) as client,
    ):
        database.execute("create table paid (amount)")
        act = {
            "database": lambda: database.execute("insert into paid values (5)"),
            "outbox": lambda: outbox.put(5),
            "accounts": lambda: accounts.update({1400: accounts[1400] - 5}),
            "bank": lambda: client.post("http://127.0.0.1/pay"),
        }[fake]

        def pay(state=None):
            act()

        assert f"`{fake}" in problems(chain(a=pay))
        assert not crash_test(chain(a=lambda state, ctx: ctx.effect("pay", pay))).problems


def test_a_skip_that_only_a_crash_causes_is_reported():
    def build():
        def once(state):
            next(tickets)

        tickets = iter([1])
        return chain(a=(once, {"on_error": "skip"}))

    assert "failures ends as ['a skipped'], not as []" in problems(build)


def test_a_real_act_is_named_by_its_line(tmp_path):
    def write():
        with (tmp_path / "ledger").open("a") as ledger:
            ledger.write("paid\n")

    found = problems(chain(a=lambda state: write()))
    assert f"{__file__}:{write.__code__.co_firstlineno + 1} writes" in found
    assert not crash_test(chain(a=lambda state, ctx: ctx.effect("write", write))).problems


def test_watch_shows_what_cannot_be_found_and_holds_a_repeatable_effect_to_its_word():
    bank = Bank()
    graph = chain(a=lambda state, ctx: {"x": ctx.effect("pay", bank.pay, 5, repeatable=True)})
    assert not crash_test(graph).problems
    assert "'pay' ran again, as it is `repeatable`" in problems(graph, watch=lambda: bank.payments)


def test_an_idempotency_key_makes_a_repeatable_effect_safe():
    paid = {}

    def pay(state, ctx):
        ctx.effect(
            "pay", lambda key: paid.setdefault(key, 5), ctx.idempotency_key("pay"), repeatable=True
        )

    assert not crash_test(chain(pay=pay), watch=lambda: paid).problems


def test_an_effect_whose_key_or_arguments_change_is_caught():
    graph = chain(a=lambda state, ctx: ctx.effect(f"pay-{uuid.uuid4()}", lambda: None))
    assert "node 'a' performs 2 effects, not 1" in problems(graph)
    graph = chain(a=lambda state, ctx: ctx.effect("pay", lambda _: None, random.random()))
    assert "EffectChanged" in problems(graph)


def test_a_result_that_depends_on_the_process_is_caught():
    def build():
        tickets = count()
        return chain(a=lambda state: {"x": next(tickets)})

    assert "values['x'] ends as 1, not as 0" in problems(build)


def test_questions_sleeps_retries_sends_subgraphs_and_draws_pass():
    bank = Bank()

    def approve(state, ctx):
        if ctx.attempt == 1:
            raise OSError
        ctx.sleep(timedelta(days=7))
        said = [ctx.interrupt("Pay?"), ctx.interrupt("Sure?", timeout=3600, default="late")]
        assert said == ["yes", "late"]
        return {"x": [ctx.random(), ctx.now()]}

    graph = chain(
        approve=(approve, {"retry": Retry(pause=600, when=OSError)}),
        fan=(
            lambda state: Command(sends=[Send("inner", {"x": n}) for n in (1, 2)]),
            {"interrupt_before": True},
        ),
    )
    graph.add_node("inner", chain(pay=lambda s, ctx: ctx.effect("pay", bank.pay, s["x"]) and None))
    report = crash_test(graph, answers=["yes"], watch=lambda: bank.balance)
    assert report.unchecked == []
    assert bank.payments == [1, 2] * (report.crashes + 3)


@pytest.mark.parametrize("is_inside", [True, False])
def test_async_nodes_in_parallel(is_inside):
    bank = Bank()

    async def send(amount):
        return bank.pay(amount)

    async def node(state, ctx):
        await asyncio.gather(
            *(ctx.aeffect("pay", send, n) if is_inside else send(n) for n in (1, 2))
        )

    graph = parallel(a=node, b=node)
    assert not crash_test(graph).problems if is_inside else "bank.payments" in problems(graph)


@pytest.mark.parametrize("is_inside", [True, False])
def test_a_workflow(is_inside):
    bank = Bank()
    pay = step(bank.pay) if is_inside else bank.pay

    @workflow
    def order(amount: int) -> int:
        if eventgraph.interrupt("Pay?", returns=bool):
            pay(amount)
        return amount

    call = {"graph": order, "input": {"amount": 5}, "answers": lambda question: True}
    assert not crash_test(**call).problems if is_inside else "payments" in problems(**call)


def test_an_agent_asks_its_model_once_and_pays_once_in_each_run():
    bank = Bank()

    @tool(approval=True)
    def refund(amount: int) -> str:
        return bank.pay(amount)

    clerk = ScriptedProvider([ToolCall("refund", {"amount": 5}), "Refunded."])
    boss = ScriptedProvider(
        [ToolCall("task", {"subagent_type": "clerk", "description": "Refund."}), "Done."]
    )
    graph = create_react_graph(
        boss, subagents=[TypedAgent("clerk", "Refunds.", tools=[refund], model=clerk)]
    )
    report = crash_test(graph, {"messages": "Hi."}, answers=[True])
    assert (len(boss.requests), len(clerk.requests)) == (2, 2)
    assert len(bank.payments) == report.crashes + 3


def test_setup_comes_before_each_run_and_a_workspace_is_copied(tmp_path):
    def note(state, ctx):
        ctx.effect("write", lambda: (ctx.workspace / "note").write_text("a"))
        return {"log": len(state["log"])}

    graph = chain(a=lambda state, ctx: note(state, ctx) if state["x"] else {"log": 0})
    report = crash_test(
        graph, {"x": 1}, thread="t", workspace=tmp_path, setup=lambda e: e.run(thread="t")
    )
    assert (report.problems, list(tmp_path.iterdir())) == ([], [])


def test_a_long_run_is_sampled_up_to_its_end():
    sent = []
    graph = chain(**dict.fromkeys("abcdef", lambda state: None), z=lambda state: sent.append(1))
    with pytest.raises(CrashTestFailed, match=r"^2 crashes in .* 8 commits"):
        crash_test(graph, max_crashes=2)


def test_a_run_that_cannot_be_tested_says_why():
    with pytest.raises(NodeFailed, match="ZeroDivisionError"):
        crash_test(chain(a=lambda state: 1 / 0))
    with pytest.raises(InvalidArgument, match=r"asks 'Pay\?', and `answers` has none left"):
        crash_test(chain(a=lambda state, ctx: ctx.interrupt("Pay?")))
    stock = [1]
    with pytest.raises(InvalidArgument, match="builds the graph with new ones"):
        crash_test(chain(a=lambda state, ctx: {"x": ctx.effect("take", stock.pop)}))
    with pytest.raises(InvalidArgument, match="must return a number"):
        crash_test(chain(a=lambda state: None), watch=lambda: "text")


def test_mail_is_taken_once_and_a_wait_for_it_times_out():
    taken = []

    def read(state, ctx):
        got = [ctx.receive("paid"), ctx.receive("paid"), ctx.receive(timeout=3600, default="none")]
        ctx.effect("note", taken.append, got)

    report = crash_test(chain(read=read), messages={"paid": [1, 2]})
    assert taken == [[1, 2, "none"]] * (report.crashes + 3)
    with pytest.raises(InvalidArgument, match="`messages` has none left"):
        crash_test(chain(read=read), messages={"paid": [1]})
    with node_context(messages={"paid": [3, 4]}) as ctx:
        read({}, ctx)
    assert taken[-1] == [3, 4, "none"]
