from pathlib import Path
from xml.etree import ElementTree

import pytest

from eventgraph.tui import keys
from tests.tui import screenshot

PAGE = Path(__file__).parents[2] / "docs" / "tui.md"


def test_the_key_table_is_the_bindings():
    table = PAGE.read_text(encoding="utf-8").partition("## Keys")[2].partition("\n## ")[0]
    rows = [row for row in table.splitlines() if row.startswith("| `")]
    assert rows == [
        f"| {' '.join(f'`{each}`' for each in key.shown.split())} | {key.help} |"
        for key in (*keys.IN_LISTS, *keys.in_browser())
    ]


@pytest.mark.long
def test_the_pictures_can_be_taken_again_and_fetch_nothing(tmp_path):
    screenshot.main(tmp_path)
    for name, (_, thread, _) in screenshot.PICTURES.items():
        text = "".join(ElementTree.parse(tmp_path / name).getroot().itertext())
        assert thread in text
        assert "http" not in text
