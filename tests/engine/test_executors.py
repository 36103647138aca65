"""Remote nodes, on a pool of processes and on a Dask cluster."""

import logging
import os
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import pytest

from eventgraph import Engine, InvalidArgument, InvalidGraph, NodeFailed, NodeTimeout, Retry
from eventgraph.debug import replay
from tests.engine import heavy
from tests.engines import KINDS, chain, parallel


def processes(count):
    return ProcessPoolExecutor(count, mp_context=get_context("spawn"))


@pytest.fixture(scope="module")
def dask():
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            protocol="tcp://",
            dashboard_address="127.0.0.1:0",
            silence_logs=logging.CRITICAL,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.fixture(scope="module", params=["processes", "dask"])
def executor(request):
    if request.param == "dask":
        yield request.getfixturevalue("dask").get_executor()
    else:
        with processes(2) as pool:
            yield pool


def calls(folder):
    return [len(path.read_text()) for path in sorted(folder.iterdir())]


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.sampled
def test_sends_run_in_other_processes_and_merge_in_order(kind, executor):
    engine = kind(heavy.fan_out(heavy.square), ":memory:", executor=executor)
    squares, pids = zip(*engine.run({"n": 6}).values["done"], strict=True)
    engine.close()
    assert squares == (0, 1, 4, 9, 16, 25)
    assert os.getpid() not in pids


def test_a_remote_node_may_be_async_and_read_its_context(executor):
    graph = heavy.fan_out(heavy.describe)
    with Engine(graph, ":memory:", executor=executor) as engine:
        assert engine.run({"n": 1}, thread="t").values["done"] == ["t work 1 1"]
        assert replay(graph, engine.log, "t").ok


def test_a_retry_really_runs_again(executor, tmp_path):
    graph = heavy.fan_out(heavy.fail_once, retry=Retry(pause=0, when=ValueError))
    with Engine(graph, ":memory:", executor=executor) as engine:
        assert engine.run({"n": 2, "folder": str(tmp_path)}).values["done"] == [0, 1]
    assert calls(tmp_path) == [2, 2]


@pytest.mark.parametrize(("node", "name"), [(heavy.ask, "interrupt"), (heavy.act, "effect")])
def test_questions_and_effects_fail_clearly_with_or_without_one(node, name, executor, tmp_path):
    for given in (executor, None):
        with (
            Engine(heavy.fan_out(node), ":memory:", executor=given) as engine,
            pytest.raises(NodeFailed, match=f"'work' is remote, so it cannot use `ctx.{name}`"),
        ):
            engine.run({"n": 1, "folder": str(tmp_path)})
    assert not calls(tmp_path)


def test_what_cannot_travel_back_fails_its_own_task_and_no_other(executor):
    def run(node):
        with Engine(heavy.fan_out(node, timeout=60), ":memory:", executor=executor) as engine:
            return engine.run({"n": 1})

    with pytest.raises(NodeFailed, match="RefusedError: Not today") as caught:
        run(heavy.refuse)
    assert (type(caught.value.__cause__), caught.value.__cause__.code) == (heavy.RefusedError, 429)
    with pytest.raises(NodeFailed, match=r"cannot be sent back.*lock"):
        run(heavy.return_a_lock)
    assert run(heavy.square).status == "completed"


def test_a_killed_dask_worker_loses_only_its_task_in_flight(dask, tmp_path):
    graph = heavy.fan_out(heavy.die_once_at_three)
    with Engine(graph, ":memory:", executor=dask, max_concurrency=1) as engine:
        assert engine.run({"n": 6, "folder": str(tmp_path)}).values["done"] == [*range(6)]
    assert calls(tmp_path) == [1, 1, 1, 2, 1, 1]


def test_a_broken_pool_leaves_the_finished_results_saved(tmp_path):
    graph, log = heavy.fan_out(heavy.die_once_at_three), tmp_path / "log.db"
    (folder := tmp_path / "calls").mkdir()
    with (
        processes(1) as pool,
        Engine(graph, log, executor=pool, max_concurrency=1) as engine,
        pytest.raises(NodeFailed, match="BrokenProcessPool"),
    ):
        engine.run({"n": 6, "folder": str(folder)}, thread="t")
    with processes(1) as pool, Engine(graph, log, executor=pool) as engine:
        assert engine.recover("t").values["done"] == [*range(6)]
    assert calls(folder) == [1, 1, 1, 2, 1, 1]


def test_only_the_nodes_that_opt_in_go_there():
    def where(state):
        return {"log": threading.current_thread().name.startswith("pool")}

    graph = parallel(a=where, b=(where, {"remote": True}))
    with (
        ThreadPoolExecutor(thread_name_prefix="pool") as pool,
        Engine(graph, ":memory:", executor=pool) as engine,
    ):
        assert engine.run().values["log"] == [False, True]


def test_a_task_that_times_out_in_the_queue_never_starts():
    ran, free = [], threading.Event()
    graph = chain(late=(ran.append, {"remote": True, "timeout": 0.05}))
    with ThreadPoolExecutor(1) as pool, Engine(graph, ":memory:", executor=pool) as engine:
        pool.submit(free.wait)
        with pytest.raises(NodeFailed) as caught:
            engine.run()
        free.set()
    assert isinstance(caught.value.__cause__, NodeTimeout)
    assert not ran


def test_mistakes_are_named_when_the_engine_is_built():
    with pytest.raises(InvalidArgument, match="executor"):
        Engine(heavy.fan_out(heavy.square), ":memory:", executor=ThreadPoolExecutor)
    with pytest.raises(InvalidGraph, match="subgraph, which cannot be remote"):
        Engine(heavy.fan_out(chain(a=heavy.square)), ":memory:")
