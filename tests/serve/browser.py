"""Runs `use_stream.mjs` against a real server: `python -m tests.serve.browser [FOLDER]`.

It needs Node.js. npm installs the client into FOLDER, or else into a temporary one.
"""

import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.serve.serving import TOKEN, command

PACKAGES = "@langchain/langgraph-sdk@1", "@langchain/core@1", "react@19", "react-dom@19", "jsdom@29"

if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if sys.argv[1:] else scratch).resolve()
        if not (folder / "node_modules").exists():
            install = ["npm", "install", "--no-audit", "--no-fund", "--prefix", folder, *PACKAGES]
            subprocess.run(install, check=True)
        script = shutil.copy(Path(__file__).with_name("use_stream.mjs"), folder)
        with command(Path(scratch, "runs.db"), "agent", "tally") as (_, url):
            sys.exit(subprocess.run(["node", script, url, TOKEN, Path(scratch, "gate")]).returncode)
