"""The answers that a question's type suggests."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from eventgraph.core.state import is_held
from eventgraph.debug.browsing.moments import OpenQuestion
from eventgraph.debug.browsing.stored import Wire, glimpse

_BLANKS: dict[str, Wire] = {
    "str": "",
    "int": 0,
    "float": 0.0,
    "bool": False,
    "list": [],
    "dict": {},
}
_LABELS_BY_FIELD = {
    "reject": "Reject, with a reason",
    "arguments": "Edit the arguments",
    "result": "It happened: give its result",
}


@dataclass(frozen=True)
class Suggestion:
    label: str
    value: Wire
    is_whole: bool = False
    """It can be sent as it is."""
    is_text: bool = False
    """It is typed bare, and not as JSON."""


def suggestions(question: OpenQuestion) -> list[Suggestion]:
    found = list(_suggest(question.expects, question))
    if question.kind == "effect" and is_held(question.value):
        retry, result = found  # The one that does not act comes first, under the cursor.
        return [replace(result, label="Give it a result"), replace(retry, label="Run it for real")]
    return found


def _suggest(expects: Wire, question: OpenQuestion) -> Iterator[Suggestion]:
    match expects:
        case None | "unchecked":
            yield from _suggest(["union", ["bool", "str"]], question)
            yield Suggestion("Type JSON", None)
        case "bool":
            yield Suggestion("Approve", True, is_whole=True)
            yield Suggestion("Reject", False, is_whole=True)
        case "None":
            yield Suggestion("No value", None, is_whole=True)
        case "str":
            yield Suggestion("Type an answer", "", is_text=True)
        case ["one_of", choices]:
            for choice in choices:
                label = "Run it again" if question.kind == "effect" else glimpse(choice)
                yield Suggestion(label, choice, is_whole=True)
        case ["union", members]:
            for member in members:
                yield from _suggest(member, question)
        case ["fields", name, fields, *_]:
            label = _LABELS_BY_FIELD.get(",".join(fields), f"Fill in a {name}")
            asked = question.value if isinstance(question.value, dict) else {}
            yield Suggestion(label, {k: asked.get(k, _blank(v)) for k, v in fields.items()})
        case [kind, *_] | kind:
            yield Suggestion(f"Type JSON ({kind})", _blank(expects))


def _blank(expects: Wire) -> Wire:
    match expects:
        case ["fields", _, fields, *_]:
            return {name: _blank(field) for name, field in fields.items()}
        case ["one_of", [first, *_]]:
            return first
        case [kind, *_] | kind:
            return _BLANKS.get(kind)
    return None
