"""A log that the first release stored opens, whole, in every later one."""

import json
import re

import pytest
from msgspec import inspect

from eventgraph import Engine, Log, Worker, debug
from eventgraph.core.events import AnyEvent
from eventgraph.strict import RecordedProfile, Stepper, audit, receipts
from tests.format_1.depot import depot_graph, gate_graph, hosted_graph, hosted_profile
from tests.format_1.program import EXACT, Bag, Size, agent_graph, model, order_graph
from tests.format_1.reading import FOLDER, lay_out, states
from tests.stores import sql

EXPECTED = json.loads((FOLDER / "states.json").read_text())
EVENT_TYPES = """
    graph submitted claimed released write shared input step updated abandoned forked breakpoint
    started completed retry failed progress subgraph asked slept woke answered reworded
    effect_started effect_completed effect_failed effects_discarded
    child_started child_advanced child_stopped extension
"""
NAMESPACES = """
    shop.note depot.note model.partial eventgraph.redaction strict.dispatch strict.outcome
    strict.unsent strict.hook strict.record strict.epoch strict.turn
"""


@pytest.fixture
def log(location):
    with Log(lay_out(location)) as opened:
        yield opened


@pytest.fixture
def engine(log):
    with Engine(order_graph(), log) as opened:
        yield opened


@pytest.fixture
def events(db):
    rows = sql(lay_out(db), "SELECT value FROM commits, json_each(events)")
    return [json.loads(event) for (event,) in rows]


def _is_of_format_1(event_type):
    return event_type.__struct_config__.tag in EVENT_TYPES.split()


def field_uses(kind, values):
    """Each field of a type and of the types inside it, with whether any of `values` stores it."""
    match kind:
        case inspect.UnionType(types=types):
            for each in types:
                yield from field_uses(each, values)
        case inspect.ListType(item_type=item):
            yield from field_uses(item, [each for value in values for each in value or ()])
        case inspect.StructType(cls=cls, tag=tag, fields=fields):
            own = [value for value in values if value and (not tag or value["type"] == tag)]
            for field in fields:
                held = [value[field.encode_name] for value in own if field.encode_name in value]
                yield f"{cls.__name__}.{field.name}", any(each != field.default for each in held)
                yield from field_uses(field.type, held)


def test_it_has_every_event_type_of_its_format(events):
    assert {event["type"] for event in events} == set(EVENT_TYPES.split())


def test_it_has_every_field_of_every_event_but_those_that_the_page_gives_to_format_2(events):
    uses = list(field_uses(inspect.type_info(AnyEvent), events))
    later = {field for field, _ in uses} - {field for field, is_stored in uses if is_stored}
    page = (FOLDER.parents[1] / "docs" / "log-format.md").read_text(encoding="utf-8")
    new_types = [cls for cls in AnyEvent.__args__ if not _is_of_format_1(cls)]
    later -= {f"{cls.__name__}.{name}" for cls in new_types for name in ("node", "send", "scope")}
    names = {field.partition(".")[2] for field in later}
    assert names == set(re.findall(r"`(\w+)`²", page))


def test_it_has_every_namespace_of_the_upper_layers(events):
    assert {e["namespace"] for e in events if e["type"] == "extension"} == set(NAMESPACES.split())


def test_it_verifies_and_reads_as_it_did_with_its_caches_and_without(log):
    assert debug.verify(log).ok
    assert states(log) == EXPECTED
    assert debug.rebuild(log) == []
    assert states(log) == EXPECTED


def test_its_values_are_exact(engine):
    values = engine.state("completed").values
    assert (repr(values["exact"]), values["parcel"]) == (repr(EXACT), Bag(Size.LARGE))


def test_its_paused_thread_resumes(engine):
    assert engine.resume("paused", "large").values["notes"] == ["large", "label by None", "posted"]


def test_its_failed_thread_recovers(engine):
    assert engine.recover("failed").values["notes"] == ["large", "label by fail", "posted"]


def test_its_crashed_thread_recovers_with_its_effect_in_doubt(engine):
    assert engine.recover("crashed").interrupts[0].kind == "effect"
    result = engine.resume("crashed", {"result": "found"})
    assert result.values["notes"] == ["large", "label by crash", "found"]


def test_its_fork_of_a_deleted_thread_goes_on(engine):
    assert engine.resume("fork").interrupts[0].value == {"total": 6}
    assert engine.resume("fork", "large").interrupts[0].value["held"]
    assert engine.resume("fork", "retry").status == "completed"


def test_its_finished_thread_takes_another_turn_and_forks(engine):
    engine.fork("completed", at=1, to="again")
    assert engine.resume("again").interrupts[0].value == {"total": 6}
    assert engine.run(thread="completed").values["total"] == 13
    assert debug.verify(engine.log).ok


def test_its_strict_feed_takes_another_entry(log):
    feed = hosted_profile(log).feed("kiosk", "chat")
    feed.append({"role": "user", "content": "And close?"})
    assert [each.message.content for each in feed.records()] == ["When do you open?", "And close?"]
    assert debug.verify(log).ok


def test_its_submitted_thread_is_taken_by_a_worker(engine):
    Worker(engine).run(drain=True)
    assert engine.state("submitted").interrupts[0].value == {"total": 6}


def test_its_runs_replay(log):
    for thread in ("paused", "refused"):
        assert debug.replay(order_graph(), log, thread).ok


def test_its_strict_agent_goes_on_through_its_child_and_passes_the_audit(log):
    profile = RecordedProfile(provider := model(), log)
    with Engine(agent_graph(profile.provider), log) as engine:
        profile.attach(engine, owner="shop", stepper=Stepper())
        result = engine.resume("agent", True)
    assert result.output["final_response"] == "Done: Done: Refunded 7."
    assert (len(provider.requests), result.usage.total_tokens) == (2, 60)
    assert {finding.verdict for finding in audit(log, "agent")} == {"verified"}


def test_its_refused_answer_is_put_right_two_subgraphs_deep(log):
    with Engine(depot_graph(log), log) as engine:
        (question,) = engine.state("miscounted").interrupts
        assert "never negative" in question.refusal
        assert question.deadline.year > 3000
        result = engine.resume("miscounted", {"count": 3})
    assert result.values["notes"] == ["left", "right", "Unlocked.", "3 crates"]
    assert result.barrier_stalled


def test_its_renamed_thread_opens_the_barrier_that_its_input_signalled(log):
    with Engine(gate_graph("guard"), log) as engine:
        result = engine.resume("renamed", "Ada")
    assert result.values == {"text": "Knock. Knock.", "notes": ["Ada", "entered"]}


def test_its_hosted_calls_keep_their_receipts_and_their_epoch(log):
    outcomes = {t: [r.outcome for r in receipts(log, t)] for t in ("settled", "answered", "unsent")}
    assert outcomes == {"settled": ["settled"], "answered": ["succeeded"], "unsent": []}
    assert [finding.verdict for finding in audit(log, "answered")] == ["verified"]
    profile = hosted_profile(log)
    with Engine(hosted_graph(profile.provider), log) as engine:
        profile.attach(engine, owner="kiosk")
        engine.run(thread="new")
    assert receipts(log, "new")[0].request_digest == receipts(log, "answered")[0].request_digest


def test_its_export_imports():
    with debug.open_export(FOLDER / "agent.jsonl") as log:
        assert states(log) == {
            k: v for k, v in EXPECTED.items() if k.startswith(("agent", "clerk"))
        }
