"""One module for each command, named after it, whose `command` is the click command.

`--help` imports them all, so a slow import (httpx, Textual) belongs inside the command's function.
"""
