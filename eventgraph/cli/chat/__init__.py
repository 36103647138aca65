"""The parts of `eventgraph chat`."""
