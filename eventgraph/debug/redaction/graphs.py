"""Stored topologies, with a secret taken out of their initial values."""

from msgspec.structs import replace

from eventgraph.core.codec.wire import to_json
from eventgraph.core.topology import Topology
from eventgraph.debug.redaction.secret import Secret
from eventgraph.debug.redaction.values import Irreplaceable, Scrubber


def scrubbed_topology(topology: Topology, secret: Secret) -> Topology:
    """Raises `Irreplaceable` if the secret is in a name, which the user's code must match."""
    scrubber = Scrubber(secret, lambda _place, text: secret.hide(text))
    channels = {
        name: replace(spec, type=secret.hide(spec.type), initial=scrubber.value(spec.initial, ()))
        for name, spec in topology.channels.items()
    }
    nodes = {
        name: replace(spec, subgraph=spec.subgraph and scrubbed_topology(spec.subgraph, secret))
        for name, spec in topology.nodes.items()
    }
    scrubbed = replace(topology, channels=channels, nodes=nodes)
    if secret.spans(to_json(scrubbed).decode()):
        raise Irreplaceable("part of a name in the graph")
    return scrubbed
