"""Runs every code sample in the README and the docs.

A page's `python` and `sh` blocks run in order, in one empty folder; its Python blocks share a
namespace. A Python block that begins `# name.py` is saved under that name instead. A command that
ends with `# exits N` must exit so. Other blocks (`text`, `json`) are only shown. The pages
that use a vendor's SDK get a loopback model server.
"""

import json
import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import eventgraph
from eventgraph.core.events import AnyEvent
from eventgraph.models import ToolCall
from tests.models.servers import ModelServer, Says

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
EXITS = re.compile(r"^(.*?)\s+# exits (\d+).*$", re.MULTILINE)

SCRIPTS = {
    "README.md": [Says(calls=[ToolCall("refund", {"order": 17}, "c1")]), Says("It is refunded.")],
    "integrations.md": [Says("Hello, Ada.")],
}
"""The replies that a page's model gives, each of which it must ask for once."""

WEB_CLIENT = """
import json, socket, threading, httpx, uvicorn
from app import app

listener = socket.create_server(("127.0.0.1", 0))
server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
(serving := threading.Thread(target=server.run, args=[[listener]], daemon=True)).start()
url = f"http://127.0.0.1:{listener.getsockname()[1]}"
client = httpx.Client(base_url=url, headers={"x-user": "ada"}, timeout=60, trust_env=False)

def read(thread, headers):
    with client.stream("GET", f"/threads/{thread}/stream", headers=headers) as response:
        yield from (json.loads(line[6:]) for line in response.iter_lines() if line[:5] == "data:")

thread = client.post("/threads", json={"text": "one two three four five"}).json()["thread"]
seen = []
for event in read(thread, {}):
    seen.append(event)
    if event.get("value") == "two":
        break
seen += read(thread, {"last-event-id": seen[-1]["position"]})

words = [event["value"] for event in seen if event["type"] == "NodeProgress"]
assert words == ["one", "two", "three", "four", "five"]
assert seen[-1]["result"]["values"]["text"].endswith("from ada")
assert client.post("/threads", json={"txet": "x"}).status_code == 422
assert [line["thread"] for line in client.get("/threads").json()] == [thread]
assert client.get("/threads", headers={"x-user": "bob"}).json() == []
assert client.get(f"/threads/{thread}/stream", headers={"x-user": "bob"}).status_code == 404
server.should_exit = True
serving.join()
"""
"""Tries the app of docs/web.md. It drops its stream after the second word, and returns."""

RUNNER = """
import json, pathlib, re, subprocess, sys, __main__

for number, (language, code) in enumerate(json.load(sys.stdin), 1):
    if language == "sh":
        subprocess.run(["bash", "-e", "-c", code], check=True, stdin=subprocess.DEVNULL)
    elif name := re.match(r"# ([\\w/]+\\.py)\\n", code):
        pathlib.Path(name[1]).parent.mkdir(parents=True, exist_ok=True)
        pathlib.Path(name[1]).write_text(code, encoding="utf-8")
    else:
        exec(compile(code, f"<block {number}>", "exec"), vars(__main__))
"""


def blocks(page, *languages):
    found = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [(language, code) for language, code in found if language in languages]


@pytest.fixture
def model_variables(page):
    """The environment that leads a page's SDK to its script."""
    if page.name not in SCRIPTS:
        yield {}
        return
    with ModelServer(*SCRIPTS[page.name]) as server:
        yield {
            **dict.fromkeys(["OPENAI_BASE_URL", "OPENAI_API_BASE"], server.url),
            **dict.fromkeys(["LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"], "false"),
            "OPENAI_API_KEY": "none",
        }
    assert len(server.requests) == len(SCRIPTS[page.name])


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python", "sh")], ids=lambda page: page.name
)
def test_the_samples_run(page, model_variables, tmp_path):
    checked = r"status=0; \1 || status=$?; test $status -eq \2"
    samples = [
        (language, EXITS.sub(checked, code) if language == "sh" else code)
        for language, code in blocks(page, "python", "sh")
    ]
    if page.name == "web.md":
        samples.append(("python", WEB_CLIENT))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {k: v for k, v in os.environ.items() if not k.startswith("EVENTGRAPH_")}
    done = subprocess.run(
        [sys.executable, "-c", RUNNER],
        input=json.dumps(samples),
        cwd=tmp_path,
        env=environment | model_variables | {"PATH": path},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    for _, query in blocks(page, "sql"):
        with closing(sqlite3.connect(tmp_path / "runs.db")) as connection:
            assert connection.execute(query).fetchall(), query


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", page.read_text(encoding="utf-8")))
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_headings(page):
    def prose(path):
        return BLOCK.sub("", path.read_text(encoding="utf-8"))

    def anchors(path):
        titles = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    links = re.findall(r"\]\(([\w./-]*)#([\w-]+)\)", prose(page))
    assert [
        (file, anchor)
        for file, anchor in links
        if anchor not in anchors(page.parent / (file or page.name))
    ] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in eventgraph.__all__ if not re.search(rf"`{name}\b", reference)] == []


def test_the_format_page_has_every_event_and_field():
    rows = (ROOT / "docs" / "log-format.md").read_text(encoding="utf-8").splitlines()
    for event in AnyEvent.__args__:
        (row,) = [row for row in rows if row.startswith(f"| `{event.__struct_config__.tag}` |")]
        fields = set(event.__struct_fields__) - {"node", "send", "scope"}
        assert {field for field in fields if f"`{field}`" not in row} == set(), row


def test_each_guarantee_names_a_test_that_exists():
    def letters(text):
        return re.sub(r"[\W_]", "", text.lower())

    def tests_in(file):
        names = re.findall(r"def test_(\w+)", (ROOT / file).read_text(encoding="utf-8"))
        return set(map(letters, names))

    page = (ROOT / "docs" / "guarantees.md").read_text(encoding="utf-8")
    cited = re.findall(r"\[([^]]+)\]\(\.\./(tests/[\w/]+\.py)\)", page)
    assert cited
    assert [text for text, file in cited if letters(text) not in tests_in(file)] == []


def test_the_guarantees_give_each_limit_its_default():
    page = (ROOT / "docs" / "guarantees.md").read_text(encoding="utf-8")
    limits = eventgraph.Limits()
    for name in limits.__struct_fields__:
        assert f"| `Limits({name}=)` | {getattr(limits, name):,} " in page


def test_the_architecture_names_files_that_exist():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    paths = re.findall(r"`(\w+/[\w/]+\.py)`", page)
    assert paths
    assert [path for path in paths if not (ROOT / "eventgraph" / path).exists()] == []
