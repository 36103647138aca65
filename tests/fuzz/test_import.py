"""An export comes back the same. A damaged one is refused whole, or gives a sound thread."""

import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from eventgraph import (
    START,
    Channel,
    Command,
    Engine,
    InvalidValue,
    Log,
    Send,
    add,
    append,
    debug,
    merge,
)
from tests.debug.upkeep_support import asking, everything, run
from tests.engines import chain, graph_of
from tests.fuzz import drawing
from tests.fuzz.seeds import for_seeds
from tests.stores import events_text, store_of

RECORDED = Path(__file__).parents[2] / "fixtures" / "runs"


def varied_graph():
    def work(state, ctx):
        ctx.progress((1, b"x"))
        found = ctx.effect("find", lambda log: {1: len(log)}, state["log"])
        return {"log": [{1.5}], "n": 1, "seen": found, "last": [state["x"]]}

    channels = {
        "x": Channel(),
        "log": Channel(reducer=append),
        "n": Channel(int, reducer=add),
        "seen": Channel(dict, reducer=merge),
        "last": Channel(list, reducer=lambda old, new: (old + new)[-2:]),
    }
    graph = graph_of(
        channels,
        plan=lambda state: Command(sends=[Send("work", {"x": (n,)}) for n in range(3)]),
        work=work,
        inner=chain(ask=lambda state, ctx: {"x": ctx.interrupt((1,), returns=list[int])}),
    )
    graph.add_edge(START, "plan")
    graph.add_edge("work", "inner")
    return graph


@cache
def exports():
    with Engine(varied_graph(), ":memory:") as engine:
        engine.run({"x": 2**70, "log": ["a long line " * 30]}, thread="t")
        engine.fork("t", to="fork")
        engine.resume("fork", [1])
        own = [b"".join(debug.export_lines(engine.log, name)) for name in ("t", "fork")]
    return [*own, *own, *(path.read_bytes() for path in sorted(RECORDED.glob("*.jsonl")))]


def import_bytes(log, data):
    with TemporaryDirectory() as folder:
        (path := Path(folder, "t.jsonl")).write_bytes(data)
        return debug.import_thread(log, path).thread


@for_seeds(40)
def test_any_thread_comes_back_however_its_export_is_saved(rng):
    name = drawing.text(rng).replace("\0", "") or "t"
    with Log(":memory:") as log, Log(":memory:") as copy:
        run(asking(), log, name, {"x": drawing.value(rng)})
        export = b"".join(debug.export_lines(log, name))
        assert import_bytes(copy, drawing.saved(rng, export.decode(), ())) == name
        assert b"".join(debug.export_lines(copy, name)) == export
        assert events_text(copy, name) == events_text(log, name)


@for_seeds(250)
def test_a_damaged_export_stores_nothing_or_a_thread_that_every_reader_can_read(rng):
    export = rng.choice(exports())
    if rng.random() < 0.2:
        export = drawing.harm_bytes(rng, export)
    else:
        lines = [json.loads(line) for line in export.splitlines()]
        for _ in range(rng.randint(1, 2)):
            drawing.harm_data(rng, rng.choice([lines, rng.choice(lines)]))
        export = "\n".join(map(json.dumps, lines)).encode()
    with Log(":memory:") as log:
        try:
            name = import_bytes(log, export)
        except InvalidValue:
            assert store_of(log).heads() == store_of(log).digests() == []
            return
        assert debug.verify(log).ok
        ((events, _),) = everything(log).values()
        log.state(name, at=f"{name}@{rng.randint(1, len(events))}")
        log.history(name)
        debug.stats(log)
        debug.search(log, "a")
        debug.draw(log, name)
        assert list(debug.export_lines(log, name))
