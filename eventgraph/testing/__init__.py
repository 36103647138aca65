"""For the tests of programs that are built on eventgraph. It needs no test framework."""

from eventgraph.log.clock import Clock

__all__ = ["Clock"]
