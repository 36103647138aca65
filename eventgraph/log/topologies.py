"""The topologies of a log, by digest."""

import msgspec

from eventgraph.core.errors import CorruptLog
from eventgraph.core.topology import Topology, digest_of
from eventgraph.log.store import Store


class Topologies:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: dict[str, Topology] = {}
        self.texts: dict[str, bytes] = {}
        """The JSON of those offered by an engine, to be stored with the event that names one."""

    def offer(self, topology: Topology) -> str:
        """Make a topology available to this log's threads. Returns its digest."""
        text = msgspec.json.encode(topology)
        digest = digest_of(text)
        self._known[digest], self.texts[digest] = topology, text
        return digest

    def __call__(self, digest: str) -> Topology:
        if digest not in self._known:
            text = self._store.topology(digest)
            if text is None or digest_of(text) != digest:
                raise CorruptLog(
                    f"The stored graph {digest!r} is missing or damaged. An engine built on the "
                    "same graph can still open its threads."
                )
            self._known[digest] = msgspec.json.decode(text, type=Topology)
        return self._known[digest]
