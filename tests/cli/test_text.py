from datetime import date

import pytest

from eventgraph.debug.text import preview, safe_line, safe_text


def test_controls_become_visible_and_other_text_stays():
    assert safe_line("\0\t\n\x1b\x7f\x9b\u2066\udcff") == r"\x00\t\n\x1b\x7f\x9b\u2066\udcff"
    assert safe_line("é 語 👩\u200d🔬 [b] \\") == "é 語 👩\u200d🔬 [b] \\"


def test_line_breaks_and_tabs_are_layout_but_a_lone_return_is_not():
    assert safe_text("a\r\n\tb\rc") == "a\n    b\\rc"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"a": [None, True], 1: (2.5,)}, '{"a": [null, true], 1: [2.5]}'),
        ([date(2030, 1, 2), b"\x1b"], r"[2030-01-02, b'\x1b']"),
        ("x" * 28, f'"{"x" * 28}"'),
        ("x" * 29, f'"{"x" * 28}…'),
        pytest.param(16**5000, f"0x1{'0' * 26}…", id="huge"),
    ],
)
def test_previews(value, expected):
    assert preview(value, 30) == expected


def test_a_preview_formats_only_what_fits():
    class Unreached:
        def __str__(self):
            raise AssertionError

    assert preview([*range(100), Unreached()], 10) == "[0, 1, 2,…"
