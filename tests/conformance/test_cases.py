import json
from contextlib import ExitStack

import pytest

from eventgraph import Engine, EventgraphError, Log, UnknownThread
from tests.conformance.cases import CASES, build, make_call, observe
from tests.conformance.script import Scripts


def test_the_corpus_is_whole():
    assert len(CASES) == 315


@pytest.mark.parametrize(
    "reopen",
    [False, pytest.param(True, marks=pytest.mark.long)],  # The test on PostgreSQL reopens too.
    ids=["kept-open", "reopened"],
)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
@pytest.mark.sampled
def test_case(case, reopen, open_engine):
    play(case, open_engine, reopen=reopen)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
@pytest.mark.sampled
def test_case_on_postgres(case, postgres_log):
    for info in postgres_log.threads():
        postgres_log.delete(info.thread)
    with ExitStack() as engines:

        def open_engine(graph, **options):
            return engines.enter_context(Engine(graph, postgres_log, **options))

        play(case, open_engine, reopen=True)


@pytest.fixture(scope="module")
def postgres_log(postgres_server):
    with Log(postgres_server.empty_database("conformance")) as log:
        yield log


def play(case, open_engine, *, reopen):
    scripts = Scripts()
    graph = build(case["graph"], scripts)
    lenient = "undeclared_input" in case["tags"]
    engine = open_engine(graph, ignore_unknown_input=lenient)
    earlier = []
    for number, call in enumerate(case["calls"]):
        if reopen:
            engine.close()
            engine = open_engine(graph, ignore_unknown_input=lenient)
        try:
            result = left = make_call(engine, call, earlier)
        except UnknownThread as error:
            result, left = error, None
        except EventgraphError as error:
            result, left = error, engine.state(call.get("thread", "main"))
        earlier.append(left)
        seen = observe(result) | {"runs": scripts.runs}
        seen = {key: seen.get(key, repr(result)) for key in call["expect"]}
        # As JSON text, so that true is not 1.
        assert as_text(seen) == as_text(call["expect"]), f"call {number}: {call['op']}"


def as_text(data):
    return json.dumps(data, sort_keys=True)
