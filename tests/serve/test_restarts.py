"""The command, its death, and several servers on one log."""

import signal
from itertools import islice

import httpx

from eventgraph.serve import AgentServer
from tests.serve import graphs
from tests.serve.serving import TOKEN, command, data, say, sdk, serving, texts

APPROVE = {"resume": {"decisions": [{"type": "approve"}]}}


def test_a_run_its_stream_and_a_question_outlive_a_kill(db, gate):
    create = {"if_not_exists": "create", "stream_mode": ["custom", "values"]}
    with command(db, "agent", "slow") as (first, url), sdk(url) as client:
        list(client.runs.stream("chat", "agent", input=say("refund 7"), **create))
        stream = client.runs.stream("job", "slow", input={"gate": str(gate)}, **create)
        assert [part.event for part in islice(stream, 3)] == ["metadata", "values", "custom"]
        queued = client.runs.create("job", "slow", input={"gate": str(gate)})
        first.kill()
        first.wait()
        with command(db, "agent", "slow", port=httpx.URL(url).port) as (second, _):
            gate.touch()
            rest = list(stream)  # The client reconnects by itself.
            assert data(rest, "values")[-1]["result"] == [first.pid, second.pid]
            assert [each["attempt"] for each in data(rest, "metadata")] == [2]
            assert client.runs.join("job", queued["run_id"])["result"] == [second.pid] * 2
            assert (
                texts(client.runs.wait("chat", "agent", command=APPROVE))[-1] == "Done: Refunded 7"
            )


def test_the_command_makes_a_token_and_stops_cleanly_with_a_stream_open(db):
    with command(db, "order", token="") as (process, url):
        with sdk(url, process.stderr.readline().removeprefix("Token: ").strip()) as client:
            stream = client.runs.stream(None, "order", input={"item": "a"}, on_disconnect="cancel")
            thread = next(stream).data["thread_id"]
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0
            stream.close()
        assert url.startswith("http://127.0.0.1:")
        assert "Traceback" not in process.stderr.read()
    with serving(AgentServer(graphs.order, log=db, token=TOKEN)) as url, sdk(url) as client:
        assert client.threads.get(thread)["status"] == "busy"


def test_two_servers_share_a_postgresql_log(url):
    apps = [AgentServer(graphs.agent, log=url, token=TOKEN) for _ in range(2)]
    with serving(apps[0]) as a, serving(apps[1]) as b, sdk(a) as one, sdk(b) as two:
        thread, modes = one.threads.create()["thread_id"], ["values", "messages-tuple"]
        two.runs.wait(thread, "agent", input=say("refund 7"))
        parts = list(one.runs.stream(thread, "agent", command=APPROVE, stream_mode=modes))
        assert texts(data(parts, "values")[-1])[2:] == ["Refunded 7", "Done: Refunded 7"]
        rest = two.runs.join_stream(thread, parts[0].data["run_id"], last_event_id=parts[2].id)
        assert list(rest) == parts[3:]
