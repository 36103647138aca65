"""Take the manual's pictures, from a log that real runs have just written.

python -m tests.tui.screenshot docs
"""

import asyncio
import re
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.tui import help_desk, shop
from tests.tui.driving import using

_PACE_S = 0.04

PICTURES = {
    "tui.svg": (partial(shop.build, pace_s=_PACE_S), "order-17", "h,,p"),
    "tui-chat.svg": (partial(shop.build, pace_s=_PACE_S), "chat-2", ""),
    "tui-workflow.svg": (help_desk.build, "ticket-3", ""),
}
"""What writes the log of each, the thread that it shows, and the keys that are pressed there."""


async def take(db, thread, keys):
    async with using(db, thread=thread) as user:
        await user.press(*keys)
        svg = user.app.export_screenshot(title="eventgraph tui", simplify=True)
    local_fonts = "Fira Code, DejaVu Sans Mono, Menlo, Consolas, monospace"
    svg = re.sub(r"@font-face \{.*?\}", "", svg, flags=re.DOTALL)  # They would be fetched.
    svg = svg.replace("Fira Code, monospace", local_fonts)
    return svg.replace("<svg ", '<svg xml:space="preserve" ', 1)


def main(folder):
    for name, (build, thread, keys) in PICTURES.items():
        with TemporaryDirectory() as scratch:
            build(db := Path(scratch, "runs.db"))
            Path(folder, name).write_text(asyncio.run(take(db, thread, keys)), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1])
