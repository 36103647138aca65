"""Take the manual's pictures, from a log that real runs have just written.

python -m tests.tui.screenshot docs
"""

import asyncio
import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.tui import shop
from tests.tui.driving import using

PICTURES = {"tui.svg": ("order-17", "h,,p"), "tui-chat.svg": ("chat-2", "")}
"""The thread that each shows, and the keys that are pressed there."""

_PACE_S = 0.04


async def take(db, thread, keys):
    async with using(db, thread=thread) as user:
        await user.press(*keys)
        svg = user.app.export_screenshot(title="eventgraph tui", simplify=True)
    local_fonts = "Fira Code, DejaVu Sans Mono, Menlo, Consolas, monospace"
    svg = re.sub(r"@font-face \{.*?\}", "", svg, flags=re.DOTALL)  # They would be fetched.
    svg = svg.replace("Fira Code, monospace", local_fonts)
    return svg.replace("<svg ", '<svg xml:space="preserve" ', 1)


def main(folder):
    with TemporaryDirectory() as scratch:
        db = Path(scratch, "runs.db")
        shop.build(db, _PACE_S)
        for name, (thread, keys) in PICTURES.items():
            Path(folder, name).write_text(asyncio.run(take(db, thread, keys)), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1])
