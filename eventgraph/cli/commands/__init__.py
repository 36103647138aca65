"""The commands, in modules by topic. `eventgraph NAME` is the function `NAME_command`.

To add one, write that function and list its name in `COMMANDS` below. A command loads its whole
module, so a slow import belongs inside the function that needs it. For the same reason the tools of
`eventgraph.debug` are called as `debug.name`, which loads late.
"""

COMMANDS: dict[str, dict[str, tuple[str, ...]]] = {
    "Run": {"run": ("run", "resume", "recover", "answer", "fork", "abandon", "chat", "demo")},
    "Unattended": {
        "workers": ("submit", "wait", "worker"),
        "mail": ("send", "cancel", "runs"),
        "serve": ("serve",),
        "schedules": ("schedule", "schedules", "limit", "limits"),
    },
    "Read": {
        "threads": ("threads",),
        "read": ("inbox", "show", "tasks", "media", "history", "events", "search", "tui"),
        "memory": ("memory",),
    },
    "Explain": {
        "explain": ("why", "triage"),
        "rerun": ("replay", "whatif"),
        "changes": ("diff", "blame"),
        "reports": ("check", "stats", "draw", "audit"),
        "trials": ("eval", "mcp"),
    },
    "Files": {"workspace": ("checkout", "rewind")},
    "Move": {"exchange": ("export", "import", "takeup")},
    "Upkeep": {"upkeep": ("verify", "rebuild", "backup", "restore", "delete", "prune", "redact")},
}
"""Under each heading of `--help`, the commands of each module in this package."""
