import pytest
from msgspec.structs import replace

from eventgraph import InvalidArgument
from eventgraph.models import ScriptedProvider
from eventgraph.strict import Artifact, EpochError, RecordedProfile, Stepper
from tests.strict.hosts import begin

A, B = Artifact("a", "First."), Artifact("b", "Second.")


@pytest.fixture
def feed(profile):
    return begin(profile, "one", "two", artifacts=[A, B])


def test_an_epoch_is_known_by_its_content(profile, feed):
    epoch = profile.active("alice")
    assert epoch.id == feed.epoch(artifacts=[A, B]).id != feed.epoch(artifacts=[B, A]).id
    with pytest.raises(AttributeError):
        epoch.end = 1


def test_an_extension_is_active_after_a_restart(profile, feed, db):
    feed.append("three")
    epoch = feed.epoch(extends=profile.active("alice"))
    profile.activate("alice", epoch)
    with RecordedProfile(ScriptedProvider([]), db) as restarted:
        restarted.activate("alice", epoch)
        assert restarted.active("alice") == epoch
        assert restarted.active("bob") is None
    assert (epoch.end, epoch.artifacts) == (3, (A, B))


def other_feed(profile, _feed, active):
    other = profile.feed("alice", "other")
    for text in "one", "two", "three":
        other.append(text)
    return other.epoch(extends=active)


FALSE = {
    "starts elsewhere": lambda _, feed, active: feed.epoch(extends=active, start=1),
    "ends no later": lambda _, feed, active: feed.epoch(extends=active, end=2),
    "their order": lambda _, feed, active: feed.epoch(extends=active, artifacts=[B, A]),
    "artifacts": lambda _, feed, active: feed.epoch(extends=active, artifacts=[A]),
    "feed differs": other_feed,
    "another epoch": lambda _, feed, _active: feed.epoch(extends=feed.epoch(end=1)),
    "is not the one": lambda _, feed, _active: replace(feed.epoch(), digest="0" * 64),
    "is missing": lambda _, feed, _active: replace(feed.epoch(), end=9),
    "belongs to 'bob'": lambda profile, _feed, _active: profile.feed("bob", "chat").epoch(),
}


@pytest.mark.parametrize("problem", FALSE)
def test_a_false_claim_leaves_the_active_epoch(profile, feed, problem):
    active = profile.active("alice")
    feed.append("three")
    with pytest.raises(EpochError, match=problem):
        profile.activate("alice", FALSE[problem](profile, feed, active))
    assert profile.active("alice") == active


def test_a_claim_needs_a_real_predecessor(profile):
    feed = profile.feed("alice", "chat")
    feed.append("one")
    first = feed.epoch()
    feed.append("two")
    forged = replace(first, digest="0" * 64)
    for claimed, given in (first, None), (forged, forged):
        with pytest.raises(EpochError):
            profile.activate("alice", feed.epoch(extends=claimed), given)
    assert profile.active("alice") is None
    profile.activate("alice", feed.epoch(extends=first), predecessor=first)


@pytest.mark.parametrize(
    "options", [{"start": -1}, {"end": 3}, *({"artifacts": a} for a in (["a"], [A, A], A))]
)
def test_a_malformed_epoch_is_refused(feed, options):
    with pytest.raises(InvalidArgument):
        feed.epoch(**options)


def test_other_malformed_arguments_are_refused(profile, new_profile):
    async def later(_message):
        return False

    for build in (
        lambda: Artifact("a", b"bytes"),
        lambda: Stepper(accept=True),
        lambda: Stepper(accept=later),
        lambda: new_profile(hooks=print),
        lambda: new_profile(required=None),
        lambda: profile.attach("engine", owner="alice"),
    ):
        with pytest.raises(InvalidArgument):
            build()
