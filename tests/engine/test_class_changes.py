"""A thread that is begun under one version of a class, and continued under another."""

import asyncio
import dataclasses
import random
from collections import OrderedDict, deque, namedtuple
from enum import Enum
from typing import Annotated, Any, NamedTuple, NotRequired
from uuid import UUID, uuid4

import msgspec
import pydantic
import pytest
from typing_extensions import TypedDict

from eventgraph import (
    START,
    Channel,
    Command,
    Engine,
    Graph,
    GraphChanged,
    InputChanged,
    Log,
    NodeFailed,
    Send,
    append,
)
from eventgraph.debug import check, export_thread, import_thread, replay, what_if
from tests.engines import chain

FAMILIES = ["dataclass", "struct", "pydantic", "namedtuple", "typeddict"]


class Field(NamedTuple):
    hint: Any
    default: Any = ...
    factory: Any = None


def define(family, name, **fields):
    if family == "typeddict":
        hints = {
            k: f.hint if f[1:] == (..., None) else NotRequired[f.hint] for k, f in fields.items()
        }
        return TypedDict(name, hints)
    if family == "namedtuple":
        defaults = [f.factory() if f.factory else f.default for f in fields.values()]
        cls = namedtuple(name, fields, defaults=[d for d in defaults if d is not ...])
        cls.__annotations__ = {key: field.hint for key, field in fields.items()}
        return cls
    spec = {"dataclass": dataclasses.field, "struct": msgspec.field, "pydantic": pydantic.Field}
    triples = []
    for key, (hint, default, factory) in fields.items():
        given = {"default_factory": factory} if factory else {"default": default}
        triples.append(
            (key, hint, spec[family](**(given if factory or default is not ... else {})))
        )
    if family == "pydantic":
        config = {"arbitrary_types_allowed": True}
        return pydantic.create_model(name, __config__=config, **{k: (h, f) for k, h, f in triples})
    build = dataclasses.make_dataclass if family == "dataclass" else msgspec.defstruct
    return build(name, triples)


def get(value, name):
    return value.get(name) if isinstance(value, dict) else getattr(value, name, None)


ADDED = {
    "default": Field(str | None, None),
    "list": Field(list[int], factory=list),
    "uuid": Field(UUID, factory=uuid4),
}
CHANGES = [*ADDED, "remove", "widen", "widen_last", "remove_in_union"]
NESTINGS = ["list", "deque", "ordered", "dict", "tuple", "optional", *FAMILIES]
SAVED = ["saved", "appended", "reduced"]
PLACES = ["finished", "channel", *SAVED, "send", "subgraph", "result", "answer"]


class Version:
    """A `Refund` of one family, before or after a change, inside some containers."""

    def __init__(self, family, change, nestings, *, new):
        fields = {"cents": Field(int), "fax": Field(str, "none")}
        rival = define(family, "Charge", **fields)
        if new and change in ADDED:
            fields["added"] = ADDED[change]
        if change == "remove_in_union":
            rival = define(family, "Charge", cents=Field(int))
        if new and change.startswith("remove"):
            del fields["fax"]
        self.hint = self.refund = define(family, "Refund", **fields)
        if change == "remove_in_union" or (new and change == "widen"):
            self.hint = rival | self.refund
        if new and change == "widen_last":
            self.hint = self.refund | rival
        self._wraps, self._unwraps = [], []
        for depth, nesting in enumerate(nestings):
            self._nest(nesting, f"Box{depth}")

    def _nest(self, nesting, name):
        hint = self.hint
        if nesting in FAMILIES:
            box = define(nesting, name, inner=Field(hint))
            parts = box, lambda v: box(inner=v), lambda v: get(v, "inner")
        else:
            parts = {
                "list": (list[hint], lambda v: [v], lambda v: v[0]),
                "deque": (deque[hint], lambda v: deque([v], 3), lambda v: v[0]),
                "ordered": (OrderedDict[str, hint], lambda v: OrderedDict(k=v), lambda v: v["k"]),
                "dict": (dict[str, hint], lambda v: {"k": v}, lambda v: v["k"]),
                "tuple": (tuple[int, hint], lambda v: (1, v), lambda v: v[1]),
                "optional": (hint | None, lambda v: v, lambda v: v),
            }[nesting]
        self.hint = parts[0]
        self._wraps.append(parts[1])
        self._unwraps.insert(0, parts[2])

    def make(self):
        value = self.refund(cents=500)
        for wrap in self._wraps:
            value = wrap(value)
        return value

    def look(self, value):
        for unwrap in self._unwraps:
            value = unwrap(value)
        kind = "dict" if isinstance(value, dict) else type(value).__name__
        return kind, get(value, "cents"), get(value, "added")


def latest(old, new):
    return new


def graph_at(place, version, seen, paid):
    """A graph that pauses with the value in `place`. Each sight of it is added to `seen`."""
    hint = version.hint

    def use(state, ctx):
        if place == "result":
            value = ctx.effect("load", version.make, returns=hint)
        elif place == "answer":
            value = ctx.interrupt("Which?", returns=hint)
        else:
            value = state["items"][0] if place == "appended" else state["value"]
        seen.append(version.look(value))
        ctx.effect("pay", lambda *_, **__: paid.append(1), value, items=state["items"])
        if place != "finished":
            ctx.interrupt({"approve": value})
            ctx.interrupt("Sure?")

    def wait(state, ctx):
        ctx.interrupt("Ready?")

    channels = {"value": Channel(hint), "items": Channel(Annotated[list[hint], append])}
    if place == "reduced":
        channels["value"] = Channel(hint, reducer=latest, initial=None)
    if place in SAVED:
        graph = Graph(channels)
        graph.add_node("write", lambda state: {"value": version.make(), "items": [version.make()]})
        graph.add_node("wait", wait)
        graph.add_node("use", use)
        for edge in [(START, "write"), (START, "wait"), ("wait", "use")]:
            graph.add_edge(*edge)
        return graph
    if place == "send":
        sender = Command(sends=[Send("use", {"value": version.make()})])
        graph = chain(channels, fan=lambda state: sender)
        graph.add_node("use", use)
        return graph
    graph = chain(channels, use=use)
    return chain(channels, host=graph) if place == "subgraph" else graph


def deploy(open_engine, db, family, change, nestings, place):
    """Says whether the thread went on, having checked that it did so with one value."""
    old, new = (Version(family, change, nestings, new=is_new) for is_new in (False, True))
    seen, paid = [], []
    engine = open_engine(graph_at(place, old, seen, paid))
    is_input = place in ("finished", "channel", "subgraph")
    given = {"value": old.make(), "items": [old.make()]} if is_input else {}
    result = engine.run(given, thread="t")
    if place == "answer":
        result = engine.resume(result, old.make())
    seen.clear()
    graph = graph_at(place, new, seen, paid)
    engine, listed, before = open_engine(graph), check(graph, db), engine.log.state("t")
    try:
        result = engine.run(thread="t") if place == "finished" else engine.resume(result, True)
    except GraphChanged:
        assert (seen, engine.log.state("t")) == ([], before)
        assert [each.thread for each in listed] == ["t"]
        return False
    assert listed == []
    if place == "finished":
        result = open_engine(graph).run(thread="t")
    for _ in range(2 if place in SAVED else place != "finished"):
        result = open_engine(graph).resume(result, True)
    assert result.status == "completed"
    assert len(paid) == (3 if place == "finished" else 1)
    if is_input or place == "saved":
        seen += [new.look(result.values["value"]), new.look(engine.state("t").values["value"])]
    assert len(seen) > 1
    assert all(each == seen[0] for each in seen)
    assert seen[0][:2] == old.look(old.make())[:2]
    return True


def may_refuse(family, change, place):
    if change.startswith("remove") and family not in ("struct", "pydantic"):
        return True
    if (change, place) == ("remove", "reduced"):  # A custom reducer takes plain dicts too.
        return True
    in_flight = place in (*SAVED, "send", "subgraph")
    return in_flight and change in ("uuid", "widen", "remove_in_union")


@pytest.mark.parametrize("seed", range(2 * len(PLACES) * len(CHANGES)))
@pytest.mark.long
def test_a_changed_class_gives_a_stable_value_or_an_early_refusal(open_engine, db, seed):
    rng = random.Random(seed)
    place, change = PLACES[seed % len(PLACES)], CHANGES[seed % len(CHANGES)]
    # No call can see the type of a result or an answer before the node runs.
    must_fit = place in ("result", "answer") and change.startswith("remove")
    family = rng.choice(["struct", "pydantic"] if must_fit else FAMILIES)
    nestings = rng.choices(NESTINGS, k=rng.randrange(3))
    went_on = deploy(open_engine, db, family, change, nestings, place)
    assert went_on or may_refuse(family, change, place)


Order = define("pydantic", "Order", sku=Field(str))
Keyed = define("pydantic", "Order", sku=Field(str), key=ADDED["uuid"])
Couponed = define("pydantic", "Order", sku=Field(str), coupon=ADDED["default"])


def holding(hint):
    return chain({"order": Channel(hint)}, work=lambda state: None)


def test_an_added_field_that_is_set_changes_the_effect(open_engine):
    def paying(order):
        def pay(state, ctx):
            ctx.effect("pay", lambda order: None, order)
            ctx.interrupt("Go ahead?")

        return open_engine(chain({}, pay=pay))

    paying(Order(sku="a")).run(thread="t")
    with pytest.raises(NodeFailed, match="EffectChanged"):
        paying(Couponed(sku="a", coupon="HALF")).resume("t", True)


def test_ensure_knows_its_input_under_the_new_class(open_engine):
    open_engine(holding(Order)).ensure({"order": {"sku": "a"}}, thread="t")
    engine = open_engine(holding(Couponed))
    assert engine.ensure({"order": {"sku": "a"}}, thread="t").values["order"] == Couponed(sku="a")
    with pytest.raises(InputChanged):
        engine.ensure({"order": {"sku": "a", "coupon": "HALF"}}, thread="t")


def test_state_makes_up_no_default_that_is_not_stored(open_engine):
    open_engine(holding(Order)).run({"order": {"sku": "a"}}, thread="t")
    engine = open_engine(holding(Keyed))
    with pytest.raises(GraphChanged, match=r"lacks Order\.key.*update_state"):
        engine.state("t")
    assert engine.update_state("t", {}).values == engine.state("t").values


def test_a_later_default_does_not_change_a_value_that_took_the_first(open_engine):
    open_engine(holding(Order)).run({"order": {"sku": "a"}}, thread="t")
    for tax in (7, 19):
        taxed = define("pydantic", "Order", sku=Field(str), tax=Field(int, tax))
        assert open_engine(holding(taxed)).run(thread="t").values["order"].tax == 7


Color, Team = Enum("Color", {"RED": "red"}), Enum("Team", {"RED": "red"})
Charge, Refund = (define("dataclass", name, cents=Field(int)) for name in ("Charge", "Refund"))


@pytest.mark.parametrize(
    ("old", "new", "value"),
    [
        (str, Color | str, "red"),
        (Team, Color | Team, Team.RED),
        (Team, str | Team, Team.RED),
        (dict[str, int], Charge | dict[str, int], {"cents": 1}),
        (Refund | Charge, Charge | Refund, Refund(1)),
        (Refund | Charge, Charge | Refund, Charge(1)),
        (list[Refund], list[Charge] | list[Refund], [Refund(1)]),
        (list[Refund] | None, list[Charge | Refund] | None, [Refund(1)]),
        (frozenset[Team], frozenset[Color | Team], frozenset({Team.RED})),
        (int, float | int, 1),
    ],
)
def test_a_value_keeps_its_member_of_a_union(open_engine, old, new, value):
    open_engine(holding(old)).run({"order": value}, thread="t")
    engine = open_engine(holding(new))
    for values in (engine.state("t").values, engine.run(thread="t").values):
        assert repr(values["order"]) == repr(value)


def test_a_member_that_is_gone_is_refused_until_the_value_is_replaced(open_engine, db):
    open_engine(holding(Refund | Charge)).run({"order": Refund(1)}, thread="t")
    engine = open_engine(holding(Charge))
    [found] = check(holding(Charge), db)
    assert (found.status, "update_state" in found.remedy) == ("completed", True)
    with pytest.raises(GraphChanged, match="expected Charge, got Refund"):
        engine.run(thread="t")
    engine.update_state("t", {"order": Charge(2)})
    assert check(holding(Charge), db) == []


def test_an_answer_in_json_takes_one_default(open_engine):
    keys = []

    def ask(state, ctx):
        keys.append(ctx.interrupt("Which?", returns=Keyed).key)
        ctx.interrupt("Sure?")

    engine = open_engine(chain({}, ask=ask))
    engine.resume(engine.resume(engine.run(thread="t"), {"sku": "a"}), True)
    assert keys == [keys[0]] * 2


def asking(hint, answers):
    def ask(state, ctx):
        answers.append(ctx.interrupt("Which?", returns=hint))
        ctx.interrupt("Sure?")

    return chain({}, ask=ask)


@pytest.mark.parametrize(("old", "new"), [(Order, Keyed), (Keyed, Order)])
def test_an_open_question_takes_an_instance_of_the_new_class(open_engine, old, new):
    answers, answer = [], new(sku="a")
    open_engine(asking(old, answers)).run(thread="t")
    open_engine(asking(new, answers)).resume("t", answer)
    assert answers == [answer]


@pytest.mark.parametrize("nestings", [[], ["list"], ["pydantic"], ["dataclass", "optional"]])
@pytest.mark.parametrize("change", ["widen", "uuid", "remove"])
@pytest.mark.parametrize("family", ["struct", "pydantic"])
@pytest.mark.sampled
def test_an_answer_in_json_keeps_its_class(open_engine, family, change, nestings):
    old, new = (Version(family, change, nestings, new=is_new) for is_new in (False, True))
    answers, data = [], {"cents": 500, "fax": "1"}
    if nestings:
        data = [data] if nestings == ["list"] else {"inner": data}
    if (family, nestings) == ("struct", ["pydantic"]):
        data = old.make()  # pydantic builds no Struct from JSON.
    engine = open_engine(asking(old.hint, []))
    result = engine.resume(engine.run(thread="t"), data)
    result = open_engine(asking(new.hint, answers)).resume(result, True)
    assert (result.status, new.look(answers[0])[:2]) == ("completed", ("Refund", 500))


def test_a_renamed_channel_keeps_its_class(open_engine):
    open_engine(holding(Refund)).run({"order": Refund(1)}, thread="t")
    graph = chain({"action": Channel(Charge | Refund)}, work=lambda state: None)
    result = open_engine(graph).run(thread="t", renames={"order": "action"})
    assert result.values["action"] == Refund(1)


def test_what_was_made_up_survives_an_export_and_a_fork(open_engine, db, tmp_path):
    def version(kind):
        def work(state, ctx):
            loaded = ctx.effect("load", lambda: kind(sku="b"), returns=kind)
            seen.append((state["order"], loaded))
            for question in "abc":
                ctx.interrupt(question)

        return chain({"order": Channel(kind)}, work=work)

    seen = []
    open_engine(version(Order)).run({"order": {"sku": "a"}}, thread="t")
    engine = open_engine(version(Keyed))
    engine.resume("t", 1)
    engine.resume(engine.fork("t", to="fork").thread, 2)
    export_thread(engine.log, "t", tmp_path / "t.jsonl")
    with Log(tmp_path / "copy.db") as copy:
        import_thread(copy, tmp_path / "t.jsonl")
    imported = open_engine(version(Keyed), tmp_path / "copy.db").state("t")
    assert (imported.values["order"], seen[1:]) == (seen[1][0], [seen[1]] * 2)
    assert replay(version(Keyed), tmp_path / "copy.db", "t").ok


def test_a_replay_and_a_what_if_take_recorded_effects_of_an_older_class(open_engine, db):
    def version(order, returns):
        def work(state, ctx):
            action = ctx.effect("decide", lambda order: Refund(1), order(sku="a"), returns=returns)
            return {"done": type(action).__name__}

        return chain({"done": Channel(str), "note": Channel(str)}, work=work)

    open_engine(version(Order, Refund)).run(thread="t")
    assert replay(version(Couponed, Charge | Refund), db, "t").ok
    with Engine(version(Order, Charge | Refund), db) as engine:
        tried = what_if(engine, "t", at=0, values={"note": "again"})
        assert engine.state(tried.thread).values["done"] == "Refund"


def test_an_answer_that_takes_a_default_is_validated_once(open_engine):
    class Doubled(pydantic.BaseModel):
        count: Annotated[int, pydantic.AfterValidator(lambda count: 2 * count)]
        key: UUID = pydantic.Field(default_factory=uuid4)

    answers = []
    engine = open_engine(asking(Doubled | None, answers))
    engine.resume(engine.resume(engine.run(thread="t"), {"count": 1}), True)
    assert (answers[0].count, answers) == (2, [answers[0]] * 2)


def test_the_parallel_calls_and_questions_of_a_task_keep_their_records(open_engine):
    def version(kind, skus):
        async def order(ctx, sku):
            paid_for = await ctx.aeffect("pay", lambda o: paid.append(o) or o.sku, kind(sku=sku))
            return paid_for, ctx.interrupt(kind(sku=sku))

        async def work(state, ctx):
            return {"done": dict(await asyncio.gather(*(order(ctx, sku) for sku in skus)))}

        return open_engine(chain({"done": Channel(dict)}, work=work))

    paid = []
    result = version(Order, "ab").run(thread="t")
    result = version(Order, "ab").resume(result, result.interrupts[0].value["sku"])
    result = version(Couponed, "ba").resume(result, result.interrupts[0].value["sku"])
    assert (result.values["done"], len(paid)) == ({"a": "a", "b": "b"}, 2)
