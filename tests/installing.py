"""Installs the committed project in each way that a user may, and tries it outside the checkout.

    python -m tests.installing PYTHON...

For each interpreter: a wheel, an sdist and a git URL, plain; the wheel with each extra alone; the
git URL with all extras; and the lowest versions that pyproject.toml allows. It needs `uv` on the
path, and a package index.
"""

import os
import select
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[1]
EXTRAS = {
    "dask": "distributed",
    "embeddings": "eventgraph.log.memory.embeddings",
    "http": "eventgraph.integrations.http",
    "langgraph": "eventgraph.integrations.langgraph",
    "mcp": "mcp.server",
    "otlp": "opentelemetry.exporter.otlp.proto.http.trace_exporter",
    "postgres": "eventgraph.log.postgres.store",
    "prices": "genai_prices",
    "pydantic-ai": "eventgraph.integrations.pydantic_ai",
    "serve": "eventgraph.serve",
}
"""For each extra, a module that it makes importable."""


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
    return {"wheel": wheel.as_uri(), "sdist": sdist.as_uri(), "git": f"git+{clone.as_uri()}"}


def install(venv, source, extras):
    """Afterwards the environment holds nothing else."""
    requirement = f"eventgraph[{','.join(extras)}] @ {source}"
    run("uv", "pip", "install", "--python", venv, "--exact", requirement)


def install_lowest(venv, clone):
    lowest = "uv", "pip", "install", "--python", venv, "--resolution", "lowest-direct"
    extras = [f"--extra={extra}" for extra in EXTRAS]
    # An old release may have no wheel for a new Python, nor compile for it.
    run(*lowest, "--only-binary=:all:", "--requirements", clone / "pyproject.toml", *extras)
    run(*lowest, "--no-deps", clone)


def run_demo(venv, extras):
    folder = tempfile.mkdtemp(dir=venv.parent)
    run(venv / "bin" / "eventgraph", "demo", "--db", "eventgraph.db", cwd=folder)
    for extra in extras:
        run(venv / "bin" / "python", "-c", f"import {EXTRAS[extra]}", cwd=folder)
    return folder


def try_plain(venv):
    command, here = venv / "bin" / "eventgraph", {"cwd": run_demo(venv, [])}
    assert run(command, "--version", **here).startswith("eventgraph 0.")
    asks = {
        "_EVENTGRAPH_COMPLETE": "bash_complete",
        "COMP_WORDS": "eventgraph thr",
        "COMP_CWORD": "1",
    }
    assert run(command, env=os.environ | asks, **here) == "plain,threads\n"
    for extra in "http", "langgraph", "pydantic-ai", "serve":
        said = run(venv / "bin" / "python", "-c", f"import {EXTRAS[extra]}", exits=1, **here)
        assert f"the `{extra}` extra" in said, said
    said = run(command, "threads", "--db", "postgresql:///runs", exits=2, **here)
    assert "pip install 'eventgraph[postgres] @ " in said, said
    open_tui(command, here["cwd"])


def open_tui(command, folder):
    screen, terminal = os.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120", "LINES": "30"}
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    with subprocess.Popen([command, "tui"], cwd=folder, env=env, **streams) as process:
        os.close(terminal)
        seen, has_quit, deadline = b"", False, time.monotonic() + 60
        with suppress(OSError):  # Linux ends a terminal with EIO.
            while time.monotonic() < deadline:
                if select.select([screen], [], [], 1)[0]:
                    seen += os.read(screen, 65536)
                if not has_quit and b"FINDING" in seen and b"demo-" in seen:
                    has_quit = os.write(screen, b"q")
        os.close(screen)
        assert (bool(has_quit), process.wait(60)) == (True, 0), seen[-2000:]


def try_each_way(python, sources, folder):
    """Gives the name of each way, once it has worked."""
    run(python, "-m", "venv", venv := Path(tempfile.mkdtemp(dir=folder)))
    run(venv / "bin" / "pip", "install", "--no-compile", sources["git"])
    try_plain(venv)
    yield "git, with pip"
    install(venv, sources["git"], EXTRAS)
    run_demo(venv, EXTRAS)
    yield "git, with all extras"
    for kind in "sdist", "wheel":
        install(venv, sources[kind], [])
        try_plain(venv)
        yield kind
    for extra in EXTRAS:
        install(venv, sources["wheel"], [extra])
        run_demo(venv, [extra])
        yield f"wheel, with {extra}"
    run("uv", "venv", "--python", python, venv := Path(tempfile.mkdtemp(dir=folder)))
    install_lowest(venv, folder / "clone")
    open_tui(venv / "bin" / "eventgraph", run_demo(venv, EXTRAS))
    yield "lowest versions, with all extras"


def main(*pythons):
    with tempfile.TemporaryDirectory() as name:
        sources = build(folder := Path(name))
        for python in pythons:
            version = run(python, "--version").strip()
            for way in try_each_way(python, sources, folder):
                print(f"{version}, {way}: it works", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:] or [sys.executable])
