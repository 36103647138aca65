"""Putting an agent's open question to the person at the terminal."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from eventgraph import Interrupt, InvalidValue
from eventgraph.core.jsontext import parse_json
from eventgraph.debug.text import value_data


class Question(NamedTuple):
    text: str
    read: Callable[[str], Any]
    """Turns a typed line into the answer. Raises `InvalidValue` for one that is none."""


def question_for(waiting: Interrupt) -> Question:
    match waiting.value:
        case {"effect": key, "arguments": arguments, "held": True, "reason": why} if (
            waiting.kind == "effect"
        ):
            return Question(
                f"{key} {_whole(arguments['args'] or arguments['kwargs'])} is held: {why}.\n"
                "r to run it for real, or d [RESULT] to go on as if it was done",
                _settlement,
            )
        case {"effect": key, "arguments": arguments} if waiting.kind == "effect":
            reason = f" ({waiting.value['reason']})" if "reason" in waiting.value else ""
            return Question(
                f"{key} {_whole(arguments['args'] or arguments['kwargs'])} was interrupted"
                f"{reason}, and may or may not have happened.\n"
                "r to run it again, or d [RESULT] if it was done",
                _settlement,
            )
        case {"tool": name, "arguments": arguments, "call_id": _}:
            return Question(
                f"Approve {name} {_whole(arguments)}?\n"
                "y to run it, n [REASON] to reject it, or e JSON to run it with other arguments",
                _approval,
            )
        case str(text):
            return Question(text, _json_or_text)
    return Question(_whole(waiting.value), _json_or_text)


def _approval(line: str) -> Any:
    match _words(line):
        case "y" | "yes", "":
            return True
        case "n" | "no", reason:
            return {"reject": reason} if reason else False
        case "e" | "edit", arguments:
            return {"arguments": parse_json(arguments, "The edit")}
    raise InvalidValue("Answer y, n or e.")


def _settlement(line: str) -> Any:
    match _words(line):
        case "r" | "retry", "":
            return "retry"
        case "d" | "done", result:
            return {"result": _json_or_text(result or "Done.")}
    raise InvalidValue("Answer r or d.")


def _json_or_text(line: str) -> Any:
    try:
        return parse_json(line, "The answer")
    except InvalidValue:
        return line


def _words(line: str) -> tuple[str, str]:
    first, _, rest = line.partition(" ")
    return first.lower().rstrip(","), rest.strip()


def _whole(value: Any) -> str:
    """Never cut short: nobody can approve what they were not shown."""
    return json.dumps(value_data(value), ensure_ascii=False)
