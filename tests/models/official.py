"""Checks a request against the types of the vendor's own package.

Those are `TypedDict`s, which the packages never check. This walk refuses an unknown
key at any depth, looks inside an `Iterable`, and converts nothing.
"""

from collections import abc
from functools import cache
from importlib import import_module
from types import UnionType
from typing import Annotated, Any, Literal, NotRequired, Required, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict

_REQUEST_TYPES = {
    "completions": ("openai.types.chat.completion_create_params", "CompletionCreateParams"),
    "responses": ("openai.types.responses.response_create_params", "ResponseCreateParams"),
    "messages": ("anthropic.types.message_create_params", "MessageCreateParams"),
    "beta": ("anthropic.types.beta.message_create_params", "MessageCreateParams"),
}

# What only other servers take. It is sent to one that sent it first, or that has asked for it.
_ELSEWHERE = {
    "ChatCompletionAssistantMessageParam": {"reasoning", "reasoning_content", "reasoning_details"},
    "ChatCompletionMessageFunctionToolCallParam": {"extra_content"},
    # The package speaks version 2026-10-21 of the API. We send 2023-06-01, which has these.
    "MessageCreateParamsStreaming": {"temperature", "top_p"},
    "MessageCreateParamsNonStreaming": {"temperature", "top_p"},
}

_valid_items = set()


def check_request(api, body, headers=()):
    """Raise `AssertionError`, with the path to the fault, unless the vendor's types take `body`."""
    module, name = _REQUEST_TYPES["beta" if "anthropic-beta" in headers else api]
    hint = getattr(import_module(module), name)
    if api == "completions":
        body = {**body, "messages": [*map(_without_thinking_part, body["messages"])]}
    if fault := _fault(body, hint, "body"):
        raise AssertionError(f"The {api} request is invalid: {fault}")


def _without_thinking_part(message):
    """Mistral's own part, which goes back to it alone."""
    match message:
        case {"role": "assistant", "content": [{"type": "thinking"}, *rest]}:
            return {**message, "content": rest}
    return message


def _fault(value, hint, path):
    origin, arguments = get_origin(hint), get_args(hint)
    if hint in (Any, object):
        return None
    if origin in (Required, NotRequired, Annotated):
        return _fault(value, arguments[0], path)
    if origin in (Union, UnionType):
        return _union_fault(value, arguments, path)
    if is_typeddict(hint) and isinstance(value, dict):
        return _fields_fault(value, hint, path)
    if origin in (dict, abc.Mapping) and isinstance(value, dict):
        return _first(_fault(item, arguments[1], f"{path}.{key}") for key, item in value.items())
    if isinstance(value, list) and _is_sequence(origin):
        return _first(
            _item_fault(item, arguments[0], f"{path}[{n}]") for n, item in enumerate(value)
        )
    if origin is Literal:
        fits = any(value == each and type(value) is type(each) for each in arguments)
    else:
        fits = type(value) is hint or (hint is float and type(value) is int)
    return None if fits else f"{path} cannot be {value!r:.60}"


def _item_fault(item, hint, path):
    """Each request of a chat repeats the earlier messages, which need no second look."""
    key = id(hint), hash(repr(item))
    if key in _valid_items:
        return None
    if (fault := _fault(item, hint, path)) is None:
        _valid_items.add(key)
    return fault


def _is_sequence(origin):
    return origin in (list, abc.Iterable, abc.Sequence)


def _union_fault(value, hints, path):
    faults = []
    for hint in hints:
        if (fault := _fault(value, hint, path)) is None:
            return None
        faults.append(fault)
    return max(faults, key=lambda fault: len(fault.split()[0]))  # The one that got furthest.


def _fields_fault(value, hint, path):
    fields, required = _fields(hint)
    known = [key for key in value if key in fields]
    if fault := _first(_fault(value[key], fields[key], f"{path}.{key}") for key in known):
        return fault
    if unknown := value.keys() - fields.keys() - _ELSEWHERE.get(hint.__name__, set()):
        return f"{path}.{min(unknown)} is unknown"
    return f"{path}.{min(missing)} is missing" if (missing := required - value.keys()) else None


@cache
def _fields(hint):
    fields = get_type_hints(hint, include_extras=True)
    return fields, {name for name, kind in fields.items() if get_origin(kind) is Required}


def _first(faults):
    return next(filter(None, faults), None)
