"""SIGKILL at each point in the order of a call, against a server that counts requests."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.models.servers import Response
from tests.strict.hosts import verdicts
from tests.strict.victim import build


@pytest.mark.parametrize(
    ("point", "arrived", "in_doubt"),
    [
        ("assembly", 0, False),
        ("before_model", 0, False),
        ("after the dispatch receipt", 0, True),
        ("inside the server", 1, True),
        ("before the outcome receipt", 1, True),
        ("after_model", 1, False),
    ],
)
def test_no_crash_causes_a_silent_second_send(server, db, point, arrived, in_doubt):
    if point == "inside the server":
        server.script.append(lambda _request: victim.kill() or Response(status=None))
    command = [sys.executable, "-m", "tests.strict.victim", db, server.url, point]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as victim:
        assert victim.wait(120) == -signal.SIGKILL
    assert len(server.requests) == arrived

    reached = []
    with build(db, server.url, reached.append) as engine:
        result = engine.recover("t")
        assert result.interrupted == in_doubt
        if in_doubt:
            assert len(server.requests) == arrived
            result = engine.resume("t", "retry")
        assert result.output["final_response"] == "Done."
        assert len(server.requests) == (arrived + 1 if in_doubt else 1)
        assert reached[-1] == "after_model"
        assert verdicts(engine.log) == ["verified"] * (1 + in_doubt)
