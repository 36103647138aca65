import re

from tests.cli.flows import NASTY

OUR_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\r\n]")
SHOWN = r"\x9b31m\u202e[/x][bold]"


def assert_harmless(screen):
    assert OUR_ESCAPES.sub("", screen).isprintable()
    assert SHOWN in screen


def test_stored_text_stays_text_in_every_command(cli):
    for args in [
        ("run", "flows.py:nasty", "--thread", NASTY),
        ("inbox",),
        ("answer", NASTY, "1"),
        ("resume", "flows.py:nasty", NASTY),
        ("fork", NASTY),
        ("threads",),
        ("show", NASTY),
        ("show", "unknown"),
        ("history", NASTY),
        ("events", NASTY),
        ("abandon", "flows.py:nasty", NASTY),
    ]:
        assert_harmless(cli.on_terminal(*args))


def test_progress_is_drawn_while_the_node_runs(cli):
    go = (cli.folder / "go").touch
    screen = cli.on_terminal("run", "flows.py:holding", cue="holding", then=go)
    assert_harmless(screen)
    assert screen.index("step 2  hold") < screen.index("completed")


def test_a_long_value_is_cut_to_the_terminal_and_says_its_size(cli):
    cli("run", "flows.py:simple", "--thread", "t", "--input", f'{{"x": "{"語" * 5000}"}}')
    cli.env["NO_COLOR"] = "1"
    screen = cli.on_terminal("show", "t")
    assert "(5,000 characters)" in screen
    assert screen.count("語") < 50
    assert "\x1b" not in screen


def test_a_locale_that_lacks_a_character_shows_its_escape(cli):
    cli.env["PYTHONIOENCODING"] = "latin-1"
    assert r"\u8a9e" in cli("run", "flows.py:simple", "--input", '{"x": "語"}').stdout
