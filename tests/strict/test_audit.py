import pytest

from eventgraph import Engine, debug
from eventgraph.agents import create_react_graph
from eventgraph.strict import Artifact, Redacted, Stepper, Tampered, audit, receipts
from tests.agents.scripts import GO, add
from tests.cli.shell import Shell
from tests.models.servers import error
from tests.strict.hosts import (
    ADDS,
    begin,
    connect,
    edit_and_rechain,
    edit_rows,
    fails_with,
    sent,
    verdicts,
)


@pytest.fixture
def engine(profile, attached):
    """It has made one call."""
    begin(profile, "Hello.", "Pay 100 euros.", "Bye.", artifacts=[Artifact("role", "A clerk.")])
    engine = attached(profile)
    engine.run(GO, thread="t")
    return engine


@pytest.fixture
def cli(tmp_path):
    return Shell(tmp_path)


def test_the_rebuilt_request_is_what_the_server_got(engine, server, log):
    (finding,) = audit(log, "t")
    assert [(m.role, m.content) for m in finding.request.messages] == sent(server.requests[0])


@pytest.mark.parametrize("rechained", [False, True])
def test_a_changed_record_fails_the_next_call_and_the_audit(engine, server, log, db, rechained):
    if rechained:
        edit_and_rechain(log, "100 euros", "900 euros")
    else:
        edit_rows(db, "100 euros", "900 euros")
    with fails_with(Tampered, "Record 1 of feed 'chat' of owner 'alice'"):
        engine.run(GO)
    assert len(server.requests) == 1
    (finding,) = audit(log, "t")
    assert (finding.verdict, finding.request) == ("tampered", None)
    assert "Record 1 of feed 'chat'" in finding.problem
    assert debug.verify(log).ok == rechained


@pytest.mark.parametrize(
    ("text", "subject"), [("A clerk.", "Epoch"), ("Add two", "request"), ("Done.", "reply")]
)
@pytest.mark.parametrize("verdict", ["tampered", "redacted"])
def test_any_other_part_is_checked_too(engine, log, text, subject, verdict):
    if verdict == "redacted":
        debug.redact(log, text)
    else:
        edit_and_rechain(log, text, "Other")
    (finding,) = audit(log, "t")
    assert finding.verdict == verdict
    assert subject in finding.problem


@pytest.mark.parametrize("secret", ["100 euros", "A clerk."])
def test_a_redacted_epoch_cannot_dispatch(engine, server, log, secret):
    debug.redact(log, secret)
    with fails_with(Redacted):
        engine.run(GO)
    assert (len(server.requests), verdicts(log)) == (1, ["redacted"])


def test_activating_a_redacted_epoch_again_does_not_revive_it(engine, profile, log):
    redacted = profile.active("alice")
    debug.redact(log, "A clerk.")
    for _ in "while it is active", "and after another":
        with pytest.raises(Redacted):
            profile.activate("alice", redacted)
        profile.activate("alice", profile.feed("alice", "chat").epoch())
    assert verdicts(log) == ["redacted"]


def test_a_supplied_reply_reads_as_redacted_too(engine, server, log):
    server.script.append(error(500))
    engine.run(GO, thread="u")
    engine.resume("u", {"result": {"message": {"role": "assistant", "content": "sk-very-secret"}}})
    debug.redact(log, "sk-very-secret")
    assert verdicts(log, "u") == ["redacted"]


def test_a_what_if_accounts_only_for_what_it_sent(profile, server, log):
    server.script.append(ADDS)
    with Engine(create_react_graph(profile.provider, [add]), log) as engine:
        profile.attach(engine, owner="alice", stepper=Stepper())
        engine.run(GO, thread="t")
        reused = debug.what_if(engine, "t").thread
        assert debug.what_if(engine, "t", result="4").interrupt_value["held"]
        live = {"model": "live"}  # A strict call is not repeatable.
        changed = debug.what_if(engine, "t", result="4", effects=live).thread
        engine.run(GO, thread=debug.what_if(engine, "t", reply="Made up.", effects=live).thread)
    assert verdicts(log, reused) == receipts(log, reused) == []
    assert verdicts(log, changed) == ["verified"] * 2
    assert [sent(request)[1:][-2:] for request in server.requests[2:]] == [
        [("assistant", None), ("tool", "4")],
        [("assistant", "Made up."), ("user", "Go.")],
    ]


def test_redaction_does_not_cover_for_tampering(engine, log, db):
    debug.redact(log, "Hello.")
    edit_rows(db, "100 euros", "[REDACTED]")
    assert verdicts(log) == ["tampered"]


def test_a_raw_call_has_no_receipt(open_engine, server, log):
    open_engine(create_react_graph(connect(server.url), [add]), log).run(GO, thread="t")
    assert verdicts(log) == ["unreceipted"]


@pytest.mark.parametrize("open_engine", ["sync"], indirect=True)
def test_the_command(engine, cli, db, log):
    line = cli.json("audit", "t", "--db", db, "--requests")
    assert (line["verdict"], line["receipt"]["outcome"]) == ("verified", "succeeded")
    assert line["request"]["messages"][1]["content"] == "Hello."
    debug.redact(log, "Hello.")
    assert cli("audit", "t", "--db", db).stdout.endswith("1 redacted\n")
    edit_rows(db, "100 euros", "900 euros")
    assert "Record 1 of feed 'chat'" in cli("audit", "t", "--db", db, exits=1).stdout
    cli("audit", "nobody", "--db", db, exits=2)
    cli("audit", "t", "--db", db, "--requests", exits=2)
    edit_rows(db, "Go.", "No.")
    assert cli("audit", "t", "--db", db, exits=1).stdout == ""
