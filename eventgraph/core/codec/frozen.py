"""Lists and dicts that refuse changes, yet still are `list` and `dict` to other libraries."""

from collections.abc import Callable
from typing import Any, NoReturn

from eventgraph.core.errors import FrozenState


def _refusal(kind: str, example: str) -> Callable[..., NoReturn]:
    def refuse(*_args: object, **_kwargs: object) -> NoReturn:
        raise FrozenState(
            f"This {kind} is part of the state, which changes only through the log. "
            f"Return the change from the node instead, as in `return {example}`, "
            f"or work on a copy: `{kind}(value)`."
        )

    return refuse


class FrozenList(list[Any]):
    """A read-only list. Slices, sums and copies of it are ordinary lists."""

    __slots__ = ()
    _refuse: Any = _refusal("list", '{"channel": [item]}')
    append = extend = insert = remove = pop = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class FrozenDict(dict[Any, Any]):
    """A read-only dict. Unions and copies of it are ordinary dicts."""

    __slots__ = ()
    _refuse: Any = _refusal("dict", '{"channel": value}')
    update = setdefault = pop = popitem = clear = _refuse
    __setitem__ = __delitem__ = __ior__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
