"""The names, arguments, attributes, commands and flags that the user docs show exist.

test_docs.py runs the samples. This reads the code spans of the prose and the tables:

| A span such as | Holds if |
|---|---|
| `eventgraph fork --at STEP`, `--at` | The command has the flag; some command has it |
| `Retry(tries=3)`, `log.fork(thread, *, at)` | Something of that name takes those arguments |
| `ctx.thread`, `ThreadState` | The object has the attribute; a package exports the name |
| `park=True` | Some public call takes the keyword |
| `park`, in a column of options or attributes | The row's or section's class has it, or any class |
"""

import builtins
import dis
import inspect
import re
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from typing import get_args

import click
import pytest

from eventgraph.cli import main
from eventgraph.core.events import Fault
from eventgraph.core.topology import ChannelSpec, NodeSpec, Topology
from eventgraph.engine.effects import EffectCall
from eventgraph.graph.builder import AbandonedTask
from eventgraph.log.reader import EffectRecord

ROOT = Path(__file__).parents[1]
NOT_ON_THE_API = {"architecture.md", "contributing.md", "log-format.md", "speed.md"}
PAGES = [ROOT / "README.md", *(p for p in ROOT.glob("docs/*.md") if p.name not in NOT_ON_THE_API)]
PACKAGES = ["eventgraph", *(f"eventgraph.{n}" for n in ("models", "agents", "strict", "debug"))]
PACKAGES += ["eventgraph.testing", "eventgraph.serve"]
PACKAGES += [f"eventgraph.integrations.{name}" for name in ("http", "langgraph", "pydantic_ai")]
EXPORTED = {
    name: getattr(package, name)
    for package in map(import_module, PACKAGES)
    for name in package.__all__
}
HANDED_OUT = {
    "A fault": Fault,
    "An effect": EffectRecord,
    "An effect call": EffectCall,
    "An abandoned task": AbandonedTask,
    "A topology": Topology,
    "A topology channel": ChannelSpec,
    "A topology node": NodeSpec,
}
"""The classes that are not exported, by the name of their row in docs/api.md."""
VARIABLES = {
    "agent": "TypedAgent",
    "bound": "BoundAgent",
    "clock": "Clock",
    "control": "RunControl",
    "ctx": "Context",
    "engine": "Engine",
    "feed": "Feed",
    "graph": "Graph",
    "log": "Log",
    "message": "Message",
    "profile": "StrictRuntimeProfile",
    "provider": "OpenAIProvider",
    "result": "RunResult",
    "worker": "Worker",
}
"""What the docs call an instance of each class."""
NAME_COLUMNS = {"Attribute", "Attributes", "Field", "Fields", "Keys", "Member", "Option"}
NOT_OURS = {
    *("Client", "ConnectTimeout", "Decimal", "Literal", "Path", "PoolTimeout", "ReadTimeout"),
    *("Counter", "Field", "OrderedDict", "RemainingSteps", "SecretStr"),
    *("Agent", "AsyncAnthropic", "ChatOpenAI", "OpenAI", "set_default_openai_client"),
    *("Order", "f", "on_abandon", "route"),
    *("env", "eventgraphignore", "git", "gitignore", "netrc", "ssh"),
    *("Backspace", "Enter", "Esc", "PgDn", "PgUp", "Tab"),
    *("Crash", "added", "changed", "exception", "mode", "pattern", "removed"),
}
"""What only looks like our API: other libraries' names, the reader's own, keys, and quoted text."""


def members_of(cls):
    """Its public attributes, with those that are only annotated or set by `__init__`."""
    names = set(dir(cls))
    for base in cls.__mro__:
        names |= inspect.get_annotations(base).keys()
        if inspect.isfunction(init := inspect.unwrap(vars(base).get("__init__"))):
            names |= {op.argval for op in dis.get_instructions(init) if op.opname == "STORE_ATTR"}
    return {name for name in names if not name.startswith("_")}


def keywords_of(function):
    """The names of its parameters, with the keys of an `Unpack`ed dict in place of `**options`."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return set()
    unpacked = (
        typed for p in parameters if p.kind is p.VAR_KEYWORD for typed in get_args(p.annotation)
    )
    return {p.name for p in parameters}.union(*(typed.__annotations__ for typed in unpacked))


class Surface:
    """What the product has, to hold a page against."""

    def __init__(self):
        classes = [*filter(inspect.isclass, EXPORTED.values()), *HANDED_OUT.values()]
        self.members = {cls: members_of(cls) for cls in classes}
        self.named = defaultdict(list, {name: [thing] for name, thing in EXPORTED.items()})
        for cls, members in self.members.items():
            for name in members:
                self.named[name].append(getattr(cls, name, None))
        for tool in EXPORTED["workspace_tools"]():
            self.named[tool.name].append(tool.function)
        self.keywords = set().union(*(keywords_of(t) for ts in self.named.values() for t in ts))
        context = click.Context(main)
        self.flags = {
            name: {
                flag for p in main.get_command(context, name).get_params(context) for flag in p.opts
            }
            for name in main.list_commands(context)
        }
        self.flags[""] = {"--version"}.union(*self.flags.values())

    def missing(self, page):
        """The spans of this Markdown text that show something which the product lacks."""
        return [span for span, *place in spans_of(page) if not self._has(span, *place)]

    def _has(self, span, column, subject):
        if found := re.match(r"eventgraph ([a-z]+)|--\w", span):
            flags = self.flags.get(found[1] or "")
            return flags is not None and flags >= set(re.findall(r"--[\w-]+", span))
        if found := re.fullmatch(r"(?:await |with )?(\w*\.)?(\w+)(?:\((.*)\)(?: as \w+)?)?", span):
            variable, name, arguments = found.groups()
            if variable or arguments is not None:
                return self._has_member((variable or "").rstrip("."), name, arguments or "")
            return self._has_name(name, column, subject)
        if found := re.match(r"([a-z_]+)=", span):
            return found[1] in self.keywords or found[1] in NOT_OURS
        return True

    def _has_name(self, name, column, subject):
        if name in NOT_OURS:
            return True
        if re.match(r"[A-Z][a-z]", name):
            return name in EXPORTED or hasattr(builtins, name)
        if column not in NAME_COLUMNS or not name.islower():
            return True
        if cls := HANDED_OUT.get(subject) or EXPORTED.get(subject):
            return name in (self.members.get(cls) or self.named)
        return name in self.named or name in self.keywords

    def _has_member(self, variable, name, arguments):
        if name in NOT_OURS:
            return True
        if not variable:
            things = self.named.get(name, [])
        elif cls := EXPORTED.get(VARIABLES.get(variable, variable)):
            things = [getattr(cls, name, None)] * (name in self.members.get(cls, ()))
        else:
            return True
        return any(keywords_of(thing) >= keywords_in(arguments) for thing in things)


def keywords_in(arguments):
    """In a call or a signature: the names before an `=`, and those after a lone `*`."""
    nested = re.compile(r"\([^()]*\)|\[.*?\]|\{.*?\}|\".*?\"")
    while nested.search(arguments):
        arguments = nested.sub("", arguments)
    named_only = re.split(r"(?:^|, )\*, ", arguments)[1:]
    return {*re.findall(r"(\w+)=", arguments), *re.findall(r"(?:^|, )(\w+)", "".join(named_only))}


def spans_of(page):
    """Each code span, with its column's title and the subject of its row or else its section."""
    section, titles = "", []
    for block in re.sub(r"(?ms)^```.*?^```$", "", page).split("\n\n"):
        block = block.strip()
        if block.startswith("#"):
            section = block.strip("#` ")
        rows = [row.strip("|").split("|") for row in block.splitlines()]
        if not block.startswith("|"):
            rows = [[""], [" ".join(block.split())]]
        titles = [title.strip() for title in rows[0]]
        for row in rows:
            first = row[0].strip("` ")
            subject = first if first in HANDED_OUT or first in EXPORTED else section
            for title, cell in zip(titles, row, strict=False):
                if "LangGraph" not in title:
                    yield from ((span, title, subject) for span in re.findall("`([^`]+)`", cell))


@pytest.fixture(scope="module")
def surface():
    return Surface()


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_what_a_page_shows_exists(page, surface):
    assert surface.missing(page.read_text(encoding="utf-8")) == []


@pytest.mark.parametrize(
    ("page", "right", "wrong"),
    [
        ("See `{}`.", "ThreadState", "ThreadStatus"),
        ("See `{}`.", "ctx.thread", "ctx.threads"),
        ("See `{}`.", "log.fork(thread)", "log.recover(thread)"),
        ("See `{}`.", "verify(log)", "validate(log)"),
        ("See `{}`.", "Retry(tries=3)", "Retry(timeout=3)"),
        ("See `{}`.", "fork(thread, *, at, to)", "fork(thread, *, at, limit)"),
        ("See `{}`.", "run(input, park=True)", "submit(input, park=True)"),
        ("See `{}`.", "park=True", "parked=True"),
        ("See `{}`.", "eventgraph fork", "eventgraph clone"),
        ("See `{}`.", "eventgraph fork --at 1", "eventgraph threads --at 1"),
        ("See `{}`.", "--drain", "--drained"),
        ("| Option |\n|---|\n| `{}` |", "token_budget", "budget_of_tokens"),
        ("## `RunResult`\n\n| Attribute |\n|---|\n| `{}` |", "output", "failed_node"),
        ("| Object | Attributes |\n|---|---|\n| A fault | `{}` |", "traceback", "node"),
    ],
)
def test_what_does_not_exist_is_found(page, right, wrong, surface):
    assert surface.missing(page.format(right)) == []
    assert surface.missing(page.format(wrong)) == [wrong]
