import json

from click.testing import CliRunner

from eventgraph import Log
from eventgraph.cli import main


def test_an_item_is_stored_found_shown_as_text_and_erased(db):
    def memory(*args):
        return CliRunner().invoke(main, ["memory", *args, "--db", str(db)])

    assert memory("put", '["users", "a/b"]', "drink", json.dumps("oolong\x1b[2J")).exit_code == 0
    with Log(db) as log:
        assert log.memory.get(("users", "a/b"), "drink") == "oolong\x1b[2J"
        log.memory.put(("users", "ada"), "pet", {"kind": "axolotl"})
    assert "oolong\\u001b" in memory("search", "users", "What drinks?").stdout
    assert "axolotl" not in memory("search", "users", "What drinks?").stdout
    assert "axolotl" in memory("search", "--filter", '{"kind": "axolotl"}').stdout
    assert "\x1b" not in memory("get", '["users", "a/b"]', "drink").stdout
    assert memory("delete", "users/ada", "pet").exit_code == 0
    assert b"axolotl" not in db.read_bytes()
    assert memory("get", "users/ada", "pet").exit_code == 2
    assert memory("namespaces").stdout.split() == ["users/a/b"]
