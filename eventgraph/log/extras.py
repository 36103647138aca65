"""The former place of `eventgraph.extras`."""

from eventgraph.extras import missing_extra

__all__ = ["missing_extra"]
