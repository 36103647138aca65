"""A folded thread as bytes. Only ever a cache: without it the same state is folded again."""

from typing import Any

import msgspec

from eventgraph.core.channels import Cell
from eventgraph.core.state import Thread

LAYOUT = b"5"
"""Change it whenever `Thread` or the fold changes, and older snapshots are passed over."""


def _dump_cell(cell: Cell) -> Any:
    return cell.version, cell.value


def _load_cell(_type: type, data: Any) -> Cell:
    return Cell(*data)


dump = msgspec.json.Encoder(enc_hook=_dump_cell).encode


def load(body: bytes) -> Thread:
    return msgspec.json.decode(body, type=Thread, dec_hook=_load_cell)
