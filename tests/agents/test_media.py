"""Images and documents in tools' results and agents' inputs."""

from base64 import b64encode
from dataclasses import dataclass

import pytest

from eventgraph import Engine, debug
from eventgraph.agents import TypedAgent, create_plan_execute_graph, create_react_graph
from eventgraph.models import Media, Message, ScriptedProvider, compact_history
from eventgraph.strict import Stepper, StrictRuntimeProfile, audit
from tests.agents.scripts import GO, calls, results

PNG = Media("image/png", b"\x89PNG\r\n" + bytes(range(256)) * 400)
ENCODED = b64encode(PNG.data).decode()
PART = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{ENCODED}"}}
ASKED = {"role": "user", "content": [{"type": "text", "text": "What is it?"}, PART]}


@dataclass
class Scan:
    title: str
    page: Media


def looking_at(value):
    def look():
        return value

    provider = ScriptedProvider([calls(("look", {})), "A cat.", "A dog."])
    return provider, look


@pytest.mark.parametrize(
    ("value", "text", "media"),
    [
        (PNG, "", (PNG,)),
        (["Here.", PNG, PNG], "Here.", (PNG, PNG)),
        (ASKED["content"], "What is it?", (PNG,)),
        (
            {"scans": [Scan("a", PNG)]},
            f'{{"scans": [{{"title": "a", "page": "{PNG!r}"}}]}}',
            (PNG,),
        ),
        ([{"type": "file", "name": "a"}], '[{"type": "file", "name": "a"}]', ()),
        ({"content": "a", "media": ["b"]}, '{"content": "a", "media": ["b"]}', ()),
    ],
    ids=["alone", "list", "parts", "nested", "data like a part", "data like an outcome"],
)
def test_a_result_reaches_the_model(open_engine, value, text, media):
    provider, look = looking_at(value)
    open_engine(create_react_graph(provider, [look])).run(GO)
    (result,) = results(provider.requests[1].messages)
    assert (result.content, result.media) == (text, media)


def test_a_replay_and_a_fork_have_the_stored_image(db):
    provider, look = looking_at(PNG)
    graph = create_react_graph(provider, [look])
    with Engine(graph, db) as engine:
        engine.run(GO, thread="t")
        assert debug.replay(graph, engine.log, "t").ok
        engine.resume(engine.fork("t", at=2))
    assert results(provider.requests[2].messages)[0].media == (PNG,)


def test_a_strict_profile_sends_and_audits_media(db):
    provider, look = looking_at(PNG)
    with StrictRuntimeProfile(provider, db, max_input_tokens=8000) as profile:
        with Engine(create_react_graph(profile.provider, [look]), profile.log) as engine:
            profile.attach(engine, owner="me", stepper=Stepper())
            engine.run({"messages": [ASKED]}, thread="t")
        assert [finding.ok for finding in audit(profile.log, "t")] == [True, True]
    assert [each.media for each in provider.requests[1].messages] == [(PNG,), (), (PNG,)]


@pytest.mark.parametrize(
    ("kind", "input"), [(str, ASKED["content"]), (Media, PNG), (Scan, Scan("a", PNG))]
)
def test_an_agent_is_shown_the_media_of_its_input(kind, input):
    provider = ScriptedProvider(["A cat."])
    with TypedAgent("eye", "Looks.", input=kind).bind(provider, ":memory:") as agent:
        assert agent.run(input).report == "A cat."
    (said,) = provider.requests[0].messages
    assert said.media == (PNG,)
    assert len(said.content) < 100


def test_every_phase_of_a_plan_sees_the_objectives_media(open_engine):
    provider = ScriptedProvider(['["Look"]', "A cat.", "It is a cat."] * 2)
    engine = open_engine(create_plan_execute_graph(provider, [], "", "", ""))
    engine.run({"messages": [ASKED]}, thread="t")
    engine.run(GO, thread="t")
    assert [request.messages[-1].media for request in provider.requests] == [(PNG,)] * 3 + [()] * 3


def test_a_summary_names_old_media_and_recent_media_stays():
    provider, shown = ScriptedProvider(["Cats."]), Message("user", media=[PNG])
    history = [shown, Message("assistant", "A cat."), shown]
    assert compact_history(history, provider, max_tokens=10, recent_keep=1).messages[1:] == [shown]
    assert provider.requests[0].messages[1].content == f"user shows {PNG!r}\n\nassistant: A cat."
