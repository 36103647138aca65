"""How an effect's arguments are stored, so that a growing conversation is not logged at each call.

Two things make them short. A list may borrow a run of items from a channel. And large arguments
are stored as a change to those of the last effect with the same key.
"""

from msgspec import Struct

from eventgraph.core.changes import diff, patch
from eventgraph.core.channels import Channels
from eventgraph.core.codec.wire import TAG, Wire, to_json

BORROWED = "borrowed"
"""The tag of `[items, channel, start, stop, items]`: a list with a channel's slice inside it."""

_BYTES_WORTH_SHARING = 256
_KEYS_KEPT = 8


def resolve(stored: Wire, channels: Channels) -> Wire:
    """The arguments with every borrowed run filled in."""
    if type(stored) is list:
        return [resolve(item, channels) for item in stored]
    if type(stored) is not dict:
        return stored
    if stored.get(TAG) == BORROWED:
        before, channel, start, stop, after = stored["v"]
        borrowed = channels.cells[channel].value[start:stop]
        return resolve(before, channels) + borrowed + resolve(after, channels)
    return {key: resolve(item, channels) for key, item in stored.items()}


class Precedents(Struct):
    """The latest arguments of the effects that asked to be remembered, by key."""

    latest: dict[str, Wire] = {}

    def shorten(self, key: str, arguments: Wire) -> tuple[str | None, Wire]:
        """The `op` and `arguments` of the event that stores these arguments."""
        if len(to_json(arguments)) < _BYTES_WORTH_SHARING:
            return None, arguments
        return diff(self.latest.get(key), arguments)

    def restore(self, key: str, op: str | None, stored: Wire) -> Wire:
        if op is None:
            return stored
        self.latest[key] = arguments = patch(self.latest.pop(key, None), op, stored)
        if len(self.latest) > _KEYS_KEPT:
            del self.latest[next(iter(self.latest))]
        return arguments
