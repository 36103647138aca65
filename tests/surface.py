"""Every public name, argument, command and flag, read from the code.

`python -m tests.surface` adds the new ones to fixtures/surface.txt. It never removes one.
"""

import inspect
import re
from enum import Enum
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import get_args

import click

from eventgraph.cli import main
from eventgraph.core import events
from eventgraph.core.topology import ChannelSpec, NodeSpec, Topology
from eventgraph.engine.effects import EffectCall
from eventgraph.graph.builder import AbandonedTask
from eventgraph.log.reader import EffectRecord

LIST = Path(__file__).parents[1] / "fixtures" / "surface.txt"
PACKAGES = ["eventgraph", *(f"eventgraph.{n}" for n in ("models", "agents", "strict", "debug"))]

_ONLY_HANDED_OUT = {"BoundAgent", "Context", "Feed", "Tool"}
"""Their constructors are not for users."""

UNEXPORTED = {
    "fault": (events.Fault, "type message traceback"),
    "effect": (EffectRecord, "position step node key args kwargs result start end"),
    "effect call": (
        EffectCall,
        "context key occurrence arguments repeatable has_result result supply",
    ),
    "abandoned task": (AbandonedTask, "node input writes results in_doubt"),
    "topology": (Topology, "name channels nodes edges conditions"),
    "topology channel": (ChannelSpec, "type reducer initial"),
    "topology node": (NodeSpec, "wait_for failure_exit interrupt_before interrupt_after subgraph"),
}
"""What public calls hand out, with the members that docs/api.md promises."""

_EVENT_PARTS = {
    "change": events.Change,
    "send": events.Dispatch,
    "send input": events.Write,
    "ending": events.Ending,
    "stall": events.Stall,
}

_HEADING = """\
# What programs may rely on. A later release may add to this list, and may take nothing from it.
# An argument is given by position or by name up to the *, and by name after it. = marks a default,
# and < a base class. A name in brackets is an object that calls hand out, whose class is private.
"""


def current():
    """{name: its arguments, in order}."""
    found = {}
    for package in map(import_module, PACKAGES):
        for name in package.__all__:
            found |= _describe(f"{package.__name__}.{name}", getattr(package, name))
    for name, cls, members in _unexported():
        described = _describe(f"[{name}]", cls)
        found |= {key: described[key] for m in members if (key := f"[{name}].{m}") in described}
    context = click.Context(main)
    for name in main.list_commands(context):
        found[f"$ eventgraph {name}"] = _flags(main.get_command(context, name))
    return found


def listed():
    lines = [line for line in LIST.read_text().splitlines() if not line.startswith("#")]
    entries = (line.partition(": ") for line in lines)
    return {name: arguments.split() for name, _, arguments in entries}


def breaks(old, new):
    """What a program written against `old` would miss in `new`."""
    for name, before in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        after = new[name]
        for word in before:
            if word != "*" and word not in after and f"{word}=" not in after:
                yield f"{name} has lost {word}"
        for word in after:
            if re.fullmatch(r"\w+", word) and word not in before:
                yield f"{name} now needs {word}"
        if _by_position(after)[: len(_by_position(before))] != _by_position(before):
            yield f"{name} takes its arguments in another order"


def _unexported():
    for name, (cls, members) in UNEXPORTED.items():
        yield name, cls, members.split()
    for cls in get_args(events.AnyEvent):
        yield f"event {cls.__struct_config__.tag}", cls, ["type", *cls.__struct_fields__]
    for name, cls in _EVENT_PARTS.items():
        yield name, cls, cls.__struct_fields__


def _by_position(arguments):
    leading = arguments[: arguments.index("*")] if "*" in arguments else arguments
    return [word.rstrip("=") for word in leading if not word.startswith(("**", "<"))]


def _describe(name, thing):
    if not inspect.isclass(thing):
        return {name: _arguments(thing) if inspect.isfunction(thing) else []}
    public = [base for base in thing.__mro__[1:] if base in _exported()]
    is_made = issubclass(thing, Enum | BaseException) or thing.__name__ in _ONLY_HANDED_OUT
    found = {name: ([] if is_made else _arguments(thing)) + [f"<{b.__name__}" for b in public[:1]]}
    for base in reversed(thing.__mro__):
        if base.__module__.startswith("eventgraph") and base not in public:
            for member in [*inspect.get_annotations(base), *vars(base), *_assigned(base)]:
                if not member.startswith("_"):
                    value = getattr(thing, member, None)
                    is_method = callable(value) and not inspect.isclass(value)
                    found[f"{name}.{member}"] = _arguments(value) if is_method else []
    return found


@cache
def _exported():
    things = (getattr(p, name) for p in map(import_module, PACKAGES) for name in p.__all__)
    return set(filter(inspect.isclass, things))


def _assigned(cls):
    """The attributes that its `__init__` sets."""
    try:
        return re.findall(r"self\.(\w+)(?=[^=(\n]* = )", inspect.getsource(cls.__init__))
    except (OSError, TypeError):
        return []


def _arguments(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return []
    words = []
    for each in parameters:
        if each.name == "self":
            continue
        if each.kind is each.VAR_POSITIONAL:
            words.append(f"*{each.name}")
        if each.kind >= each.VAR_POSITIONAL and "*" not in words:
            words.append("*")
        if each.kind is each.VAR_KEYWORD:
            keys = [key for typed in get_args(each.annotation) for key in typed.__annotations__]
            words += [f"{key}=" for key in keys if not key.startswith("_")] or [f"**{each.name}"]
        elif each.kind is not each.VAR_POSITIONAL and not each.name.startswith("_"):
            words.append(each.name + "=" * (each.default is not each.empty))
    return words


def _flags(command):
    def word(parameter, name):
        return name + "=" * (not parameter.required)

    arguments = [p for p in command.params if isinstance(p, click.Argument)]
    flags = [word(p, flag) for p in command.params if p not in arguments for flag in p.opts]
    return [*(word(p, p.name.upper()) for p in arguments), "*", *flags]


if __name__ == "__main__":
    if problems := list(breaks(listed() if LIST.exists() else {}, current())):
        raise SystemExit("\n".join(problems))
    rows = (f"{name}: {' '.join(words)}" if words else name for name, words in current().items())
    LIST.write_text(_HEADING + "".join(f"{row}\n" for row in rows))
