import pytest

from eventgraph import Engine
from tests.cli import flows


def offers(cli, words):
    """What bash is told. It splits words at colons and equals signs, as `words` must."""
    cli.env |= {
        "_EVENTGRAPH_COMPLETE": "bash_complete",
        "COMP_WORDS": f"eventgraph {words}",
        "COMP_CWORD": str(len(words.split(" "))),
    }
    done = cli.paste("eventgraph")
    assert done.stderr == ""
    return sorted(done.stdout.split())


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("thr", ["plain,threads"]),
        ("resume --json --a", ["plain,--answer"]),
        ("threads --status cr", ["plain,crashed"]),
        ("run fl", ["file,fl"]),
        ("show --db ru", ["file,ru"]),
        ("show ", ["plain,order-1", "plain,reorder"]),
        ("resume flows.py : simple or", ["plain,order-1"]),
        ("replay flows.py : simple runs/", ["file,runs/"]),
        ("show --db = other.db ", ["plain,other"]),
        ("show --db missing.db ", []),
        ("show --db flows.py ", []),
    ],
)
@pytest.mark.sampled
def test_what_is_offered(cli, words, expected):
    logs = {"eventgraph.db": ["order-1", "reorder", "or $(x)", "*"], "other.db": ["other"]}
    for name, threads in logs.items():
        with Engine(flows.simple, cli.folder / name) as engine:
            for thread in threads:
                engine.run(thread=thread)
    assert offers(cli, words) == expected
    assert not (cli.folder / "missing.db").exists()
