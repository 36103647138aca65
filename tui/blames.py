"""The writes to a channel around the cursor, kept for as long as the cursor stays among them."""

from msgspec.structs import replace

from eventgraph.debug import ChannelWrite, blame
from eventgraph.debug.browsing.recording import Recording
from eventgraph.debug.text import value_data
from eventgraph.log.positions import checkpoint_id

WRITES_EACH_WAY = 12

_WRITES_READ = 200
_STEPS_READ_AHEAD = 80


class Blames:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._channel: str | None = None
        self._writes: list[ChannelWrite] = []

    def around(self, channel: str, position: int, version: int) -> list[ChannelWrite]:
        """Oldest first, with values as stored. The one that made `version` is among them."""
        recording = self._recording
        if channel != self._channel or not self._covers(version):
            ahead = min(recording.step_at(position).number + _STEPS_READ_AHEAD, recording.last_step)
            self._read(channel, recording.step(ahead).last)
        if not self._covers(version):
            self._read(channel, position)
        return self._writes

    def _covers(self, version: int) -> bool:
        versions = [write.version for write in self._writes]
        if len(versions) < _WRITES_READ:  # These are the first that were ever made.
            return version in (0, *versions)
        return version in versions[WRITES_EACH_WAY:]

    def _read(self, channel: str, position: int) -> None:
        log, thread = self._recording.log, self._recording.thread
        writes = blame(log, thread, channel, at=checkpoint_id(thread, position), limit=_WRITES_READ)
        self._writes = [replace(write, value=value_data(write.value)) for write in writes]
        self._channel = channel
