"""docs/log-format.md gives the fields of the classes that a model call stores."""

from pathlib import Path

import pytest

from eventgraph.models import Message, Reply, Request, Settings, Thought, ToolCall, ToolSpec

PAGE = Path(__file__).parents[2] / "docs" / "log-format.md"


@pytest.mark.parametrize("cls", [Request, Reply, Message, ToolCall, Thought, ToolSpec, Settings])
def test_it_has_every_field(cls):
    rows = PAGE.read_text(encoding="utf-8").splitlines()
    (row,) = [row for row in rows if row.startswith(f"| `{cls.__name__}` |")]
    assert [field for field in cls.__struct_fields__ if f"`{field}`" not in row] == []
