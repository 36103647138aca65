"""What a step changes in its arguments, so that a call which the log answers changes them too.

    @step
    def reply(messages: list[str]) -> None:
        messages.append(ask(messages))

A change is stored as `[kept, value]`. For a list, `value` is what follows its first `kept` items,
so a chat that grows by one message stores one. Any other argument is stored whole.

A workflow never goes on without a change. If the parameter's hint does not name its items' classes,
it is stored as `[kept, value, "named"]`, with their names, and is refused until the hint does. One
that cannot be stored at all is `UNSTORED`, and is refused until the step has run again.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from eventgraph.core.codec.declared import shape_of
from eventgraph.core.codec.records import RecordShape
from eventgraph.core.codec.shapes import Shape
from eventgraph.core.codec.untyped import OFFERED, SHOWN
from eventgraph.core.codec.wire import Mismatch, Reading, Wire
from eventgraph.core.limits import Limits, check_value

UNSTORED: Wire = [0, None, "unstored"]
_NAMED = "named"


def is_exact(change: Wire) -> bool:
    """Whether it can be made again by the code that made it."""
    return len(change) == 2


def change_of(value: Any, before: Wire, declared: Callable[[], Shape], limits: Limits) -> Wire:
    """None if `value` is still shown as `before`. Raises `Mismatch` if it cannot be stored."""
    check_value(value, limits)
    if (after := SHOWN.encode(value)) == before:
        return None
    if type(value) is list:
        pairs = enumerate(zip(before, after, strict=False))
        kept = next((n for n, (old, new) in pairs if old != new), min(len(before), len(after)))
        return _stored(kept, [value[kept:]], _shape(value, declared()))
    if not (isinstance(value, dict | set | deque) or _is_mutable_record(value)):
        raise Mismatch(f"a {type(value).__name__} cannot be changed in place")
    # The hint of a `Counter`, for one, may call it a dict.
    forms = [value, dict(value)] if isinstance(value, dict) else [value]
    return _stored(0, forms, _shape(value, declared()))


def _stored(kept: int, forms: list[Any], shape: Shape) -> Wire:
    for form in forms:
        with suppress(Mismatch):
            return [kept, shape.encode(form)]
    return [kept, OFFERED.encode(forms[-1]), _NAMED]


def apply_change(value: Any, change: Wire, declared: Shape) -> None:
    """Change `value` in place. Raises `Mismatch` if that would not give what the step left."""
    kept, stored, *_ = change
    if change == UNSTORED:
        raise Mismatch(
            "the log could not hold the change. Have the step return what the workflow needs, and "
            "run it again by recovering with its name in `fresh`"
        )
    try:
        new = _shape(value, declared).decode(stored, Reading(lax=not is_exact(change)))
    except Mismatch as mismatch:
        way_out = "Name its items' classes in the parameter's hint, as in list[Message]"
        raise Mismatch(f"{mismatch}. {way_out}").within(mismatch.path) from None
    if isinstance(value, list):
        value[kept:] = new
    elif isinstance(value, dict):
        items = {k: value[k] if k in value and _is_same(value[k], v) else v for k, v in new.items()}
        value.clear()
        value.update(items)
    elif isinstance(value, set):
        value.clear()
        value.update(new)
    elif isinstance(value, deque):
        value.clear()
        value.extend(new)
    elif isinstance(shape := shape_of(type(value)), RecordShape):
        old = shape.parts(value)
        for name, part in shape.parts(new).items():
            if not (name in old and _is_same(old[name], part)):
                setattr(value, name, part)


def _shape(value: Any, declared: Shape) -> Shape:
    """The items of a plain container have only the parameter's hint to name their classes."""
    own = shape_of(type(value))
    return own if isinstance(own, RecordShape) else declared


def _is_mutable_record(value: Any) -> bool:
    shape = shape_of(type(value))
    return isinstance(shape, RecordShape) and not shape.record.frozen


def _is_same(old: Any, new: Any) -> bool:
    """A part that has not changed stays the very object, which the caller may hold too."""
    return bool(SHOWN.encode(old) == SHOWN.encode(new))
