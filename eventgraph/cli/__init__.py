"""The `eventgraph` command."""

from eventgraph.cli.group import main

__all__ = ["main"]
