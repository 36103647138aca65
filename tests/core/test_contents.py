"""An event's annotations say where its values are, and one walk finds them all."""

import doctest
from typing import Any, get_args

import pytest

from eventgraph import CorruptLog
from eventgraph.core import contents as contents_module
from eventgraph.core import events as ev
from eventgraph.core.codec.untyped import SHOWN, Traversal, plain
from eventgraph.core.contents import check_values, contents, map_contents
from eventgraph.core.events import Role
from eventgraph.debug.searching import text_of

BAD = {"$": "bytes", "v": "!!"}


class Noted(ev.TaskEvent, frozen=True, kw_only=True, tag="noted"):
    topic: str
    notes: dict[str, list[ev.Value]]
    extra: ev.Value | None = None


def borrowing(value):
    return {"$": "borrowed", "v": [[], "x", 0, 2, [value]]}


def holding(value):
    """An event for each place in which a value can stand."""
    return [
        ev.ChannelWritten("x", value),
        ev.TaskCompleted("a", sends=[ev.Dispatch("b", [ev.Write("x", value)])]),
        ev.Updated([ev.Change("append"), ev.Change("overwrite", value)]),
        ev.StepCommitted(step=1, trace=["a"], changes=[ev.Change("splice", [0, 1, [value], 0])]),
        ev.TurnStarted(changes=[ev.Change("edit", [{"k": ["overwrite", value]}, []])]),
        ev.Forked("t", "seed", ev.EffectPolicy(stubs=[ev.Stub("k", value)])),
        ev.Progressed("a", values=[value]),
        ev.Asked("a", slot="?0", question=value),
        ev.Reworded("a", slot="?0", question=value),
        ev.Answered("a", slot="?0", answer=value),
        ev.EffectStarted("a", key="k", arguments={"args": [value], "kwargs": {}}),
        ev.EffectStarted("a", key="k", arguments=borrowing(value)),
        ev.EffectStarted("a", key="k", op="edit", arguments=[{"args": ["append", [value]]}, []]),
        ev.EffectStarted("a", key="k", arguments={"$": "tuple", "v": borrowing(value)}),
        ev.EffectCompleted("a", key="k", result=value),
        ev.Extension("audit", value),
        Noted("a", topic="t", notes={"k": [value]}),
        Noted("a", topic="t", notes={}, extra=value),
    ]


def test_the_example_in_the_module_runs():
    assert doctest.testmod(contents_module) == (0, 3)


def test_the_union_has_every_event_type_with_a_tag():
    classes = [each for each in vars(ev).values() if isinstance(each, type)]
    tagged = {c for c in classes if issubclass(c, ev.Event) and c.__struct_config__.tag.islower()}
    assert set(get_args(ev.AnyEvent)) == tagged


@pytest.mark.parametrize("event_type", get_args(ev.AnyEvent))
def test_every_field_of_every_event_can_be_walked(event_type):
    event = event_type(**dict.fromkeys(event_type.__struct_fields__))
    assert contents(event, frozenset()) == []


def test_a_value_that_is_not_declared_as_one_is_refused():
    class Vague(ev.Event, frozen=True, tag="vague"):
        data: Any

    with pytest.raises(TypeError, match="as `Value`"):
        contents(Vague(1))


@pytest.mark.parametrize("event", holding(BAD), ids=lambda event: event.type)
def test_a_malformed_value_is_found_wherever_it_stands(event):
    with pytest.raises(CorruptLog, match="malformed"):
        check_values(event)


@pytest.mark.parametrize("event", holding(SHOWN.encode((b"needle",))), ids=lambda event: event.type)
def test_a_sound_value_passes_is_searched_and_survives_the_walk(event):
    check_values(event)
    assert "needle" in text_of(event)
    assert map_contents(event, lambda content: content.stored, frozenset(Role)) == event


@pytest.mark.parametrize(
    "event",
    [
        ev.Asked("a", slot="?0", question=1, expects=["nonsense"]),
        ev.Updated([ev.Change("splice", 7)]),
        ev.Updated([ev.Change("overwrite", borrowing(1))]),
        ev.EffectStarted("a", key="k", arguments={"$": "borrowed", "v": 7}),
    ],
)
def test_a_malformed_type_change_or_borrowing_is_found(event):
    with pytest.raises(CorruptLog, match="malformed"):
        check_values(event)


def test_the_deepest_value_passes_as_an_argument():
    deepest = []
    for _ in range(127):
        deepest = [deepest]
    check_values(ev.EffectStarted("a", key="k", arguments={"args": [deepest], "kwargs": {}}))


def test_text_is_told_from_the_words_of_the_log():
    event = ev.GraphAdopted("abc", {"old": "new"})
    shouted = map_contents(event, lambda content: content.stored.upper(), frozenset({Role.TEXT}))
    assert shouted == ev.GraphAdopted("abc", {"OLD": "NEW"})


def test_a_traversal_reaches_text_inside_every_tag():
    class Shouting(Traversal):
        def text(self, text, path):
            return text.upper()

        def binary(self, data, path):
            return data.upper()

    value = {"k": [("a",), {"b"}, {1: "c"}, b"d", "e\ud800", float("inf")]}
    shouted = {"k": [("A",), {"B"}, {1: "C"}, b"D", "E\ud800", float("inf")]}
    assert plain(Shouting().value(SHOWN.encode(value))) == shouted
