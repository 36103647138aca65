"""Installs the committed project in each way that a user may, and tries it outside the checkout.

    python -m tests.installing PYTHON...

For each interpreter: a wheel, an sdist and a git URL, each with pip and with uv, and then the
lowest versions that pyproject.toml allows. It needs `uv` on the path, and a package index.
"""

import os
import select
import subprocess
import sys
import tempfile
from contextlib import suppress
from itertools import product
from pathlib import Path

ROOT = Path(__file__).parents[1]
EXTRAS = "postgres,dask,mcp,otlp,prices,http,pydantic-ai"


def run(*command, exits=0, **options):
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options
    )
    assert done.returncode == exits, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout + done.stderr


def build(folder):
    run("git", "clone", ROOT, clone := folder / "clone")
    run("uv", "build", "--out-dir", folder, clone)  # The wheel is built from the sdist.
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return {"wheel": str(wheel), "sdist": str(sdist), "git": f"git+{clone.as_uri()}"}


def install(python, installer, source, venv):
    if installer == "pip":
        run(python, "-m", "venv", venv)
        run(venv / "bin" / "pip", "install", source)
        return
    run("uv", "venv", "--python", python, venv)
    run("uv", "pip", "install", "--python", venv, source)


def install_lowest(python, venv, clone):
    run("uv", "venv", "--python", python, venv)
    lowest = "uv", "pip", "install", "--python", venv, "--resolution", "lowest-direct"
    run(
        *lowest,
        "--requirements",
        clone / "pyproject.toml",
        *(f"--extra={e}" for e in EXTRAS.split(",")),
    )
    run(*lowest, "--no-deps", clone)


def try_out(venv, *, has_extras):
    command, here = venv / "bin" / "eventgraph", {"cwd": venv}
    assert run(command, "--version", **here).startswith("eventgraph 0.")
    run(command, "demo", "--db", "eventgraph.db", **here)
    asks = {
        "_EVENTGRAPH_COMPLETE": "bash_complete",
        "COMP_WORDS": "eventgraph thr",
        "COMP_CWORD": "1",
    }
    assert run(command, env=os.environ | asks, **here) == "plain,threads\n"
    for module, extra in ("http", "http"), ("pydantic_ai", "pydantic-ai"):
        imports = venv / "bin" / "python", "-c", f"import eventgraph.integrations.{module}"
        said = run(*imports, exits=0 if has_extras else 1, **here)
        assert has_extras or f"the `{extra}` extra" in said, said
    if not has_extras:
        said = run(command, "threads", "--db", "postgresql:///runs", exits=2, **here)
        assert "pip install 'eventgraph[postgres] @ " in said, said
    open_tui(command, venv)


def open_tui(command, folder):
    screen, terminal = os.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120", "LINES": "30"}
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    with subprocess.Popen([command, "tui"], cwd=folder, env=env, **streams) as process:
        os.close(terminal)
        seen, has_quit = b"", False
        with suppress(OSError):  # Linux ends a terminal with EIO.
            while select.select([screen], [], [], 60)[0] and (chunk := os.read(screen, 65536)):
                seen += chunk
                if not has_quit and b"STEP" in seen and b"demo-" in seen:
                    has_quit = os.write(screen, b"q")
        os.close(screen)
        assert (bool(has_quit), process.wait(60)) == (True, 0), seen[-2000:]


def main(*pythons):
    with tempfile.TemporaryDirectory() as name:
        sources = build(folder := Path(name))
        for python in pythons:
            version = run(python, "--version").strip()
            for installer, kind in product(["uv", "pip"], sources):
                install(
                    python, installer, sources[kind], venv := Path(tempfile.mkdtemp(dir=folder))
                )
                try_out(venv, has_extras=False)
                print(version, installer, kind, "works", flush=True)
            install_lowest(python, venv := Path(tempfile.mkdtemp(dir=folder)), folder / "clone")
            try_out(venv, has_extras=True)
            print(version, "lowest versions work", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:] or [sys.executable])
