"""Take the manual's pictures, from a log that real runs have just written.

python -m tests.tui.screenshot docs
"""

import asyncio
import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.tui import help_desk, incidents
from tests.tui.driving import using

PICTURES = {
    "tui.svg": (incidents.build, "ticket-4031", ""),
    "tui-trace.svg": (incidents.build, "ticket-4015", "4"),
    "tui-workflow.svg": (help_desk.build, "ticket-3", ":ticket-3\nt"),
}
"""What writes the log of each, a thread that it shows, and the keys that are pressed."""


async def take(db, keys):
    async with using(db, (100, 24)) as user:
        await user.press(*("enter" if key == "\n" else key for key in keys))
        svg = user.app.export_screenshot(title="eventgraph tui", simplify=True)
    local_fonts = "Fira Code, DejaVu Sans Mono, Menlo, Consolas, monospace"
    svg = re.sub(r"@font-face \{.*?\}", "", svg, flags=re.DOTALL)  # They would be fetched.
    svg = svg.replace("Fira Code, monospace", local_fonts)
    return svg.replace("<svg ", '<svg xml:space="preserve" ', 1)


def main(folder):
    for name, (build, _, keys) in PICTURES.items():
        with TemporaryDirectory() as scratch:
            build(db := Path(scratch, "runs.db"))
            Path(folder, name).write_text(asyncio.run(take(db, keys)), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1])
