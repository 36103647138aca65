"""The `eventgraph` command.

`group` finds a command in `commands`. A command declares its parameters with `params`, gets its
graph and its log from `opening`, and calls the library. `views` and `hints` put the result into
words, and `output` prints it.
"""

from eventgraph.cli.group import main

__all__ = ["main"]
