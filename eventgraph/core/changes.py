"""The difference between two wire values, small enough that a growing value costs linear space."""

from eventgraph.core.codec.wire import Wire, identical

_WORTH_SHARING = 32  # Characters. A shorter text is cheaper to repeat.


def diff(old: Wire, new: Wire) -> tuple[str, Wire]:
    """An operation and operand such that `patch(old, op, operand)` is `new`."""
    if type(old) is type(new) is list:
        return _diff_lists(old, new)
    if type(old) is type(new) is dict:
        return _diff_dicts(old, new)
    if type(old) is type(new) is str and len(old) > _WORTH_SHARING and new.startswith(old):
        return "concat", new[len(old) :]
    return "overwrite", new


def patch(old: Wire, op: str, operand: Wire) -> Wire:
    match op:
        case "overwrite":
            return operand
        case "append" | "concat":
            return old + operand
        case "splice":
            start, stop, items, tail = operand
            return old[start:stop] + items + old[len(old) - tail :]
        case "edit":
            edits, dropped = operand[0], set(operand[1])
            kept = {key: value for key, value in old.items() if key not in dropped}
            return kept | {key: patch(old.get(key), *edit) for key, edit in edits.items()}
    raise ValueError(f"unknown change {op!r}")


def _diff_lists(old: list[Wire], new: list[Wire]) -> tuple[str, Wire]:
    shared = _common(old, new)
    if shared == len(old):
        return "append", new[shared:]
    start = 0
    if new and not shared:  # Perhaps a window that has moved on.
        start = next((i for i, item in enumerate(old) if identical(item, new[0])), 0)
        shared = _common(old[start:], new)
    tail = _common(old[::-1], new[shared:][::-1])
    if not shared and not tail:
        return "overwrite", new
    return "splice", [start, start + shared, new[shared : len(new) - tail], tail]


def _common(old: list[Wire], new: list[Wire]) -> int:
    """How many leading items are the same."""
    differing = (i for i, (a, b) in enumerate(zip(old, new, strict=False)) if not identical(a, b))
    return next(differing, min(len(old), len(new)))


def _diff_dicts(old: dict[str, Wire], new: dict[str, Wire]) -> tuple[str, Wire]:
    kept = [key for key in old if key in new]
    if not kept or kept != list(new)[: len(kept)]:
        return "overwrite", new
    edits = {
        key: list(diff(old.get(key), value))
        for key, value in new.items()
        if key not in old or not identical(old[key], value)
    }
    return "edit", [edits, [key for key in old if key not in new]]
