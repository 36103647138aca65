"""The commands, in modules by topic. `eventgraph NAME` is the function `NAME_command`.

To add one, write that function and list its name in `COMMANDS` below. A command loads its whole
module, and `--help` loads them all, so a slow import belongs inside the function that needs it.
For the same reason the tools of `eventgraph.debug` are called as `debug.name`, which loads late.
"""

COMMANDS = {
    "run": ("run", "resume", "recover", "answer", "fork", "abandon", "chat", "demo"),
    "workers": ("submit", "wait", "worker"),
    "schedules": ("schedule", "schedules", "limit", "limits"),
    "mail": ("send", "cancel", "runs"),
    "threads": ("threads",),
    "read": ("inbox", "show", "tasks", "media", "history", "events", "search", "tui"),
    "explain": ("why", "triage"),
    "debug": ("replay", "whatif", "diff", "blame", "check", "stats", "draw", "audit"),
    "trials": ("eval", "mcp"),
    "memory": ("memory",),
    "workspace": ("checkout", "rewind"),
    "exchange": ("export", "import", "takeup"),
    "upkeep": ("verify", "rebuild", "backup", "restore", "delete", "prune", "redact"),
}
"""The commands of each module in this package."""
