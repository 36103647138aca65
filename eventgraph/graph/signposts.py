"""What to use in place of a name that a user of LangGraph tries first."""

_ON_AN_ENGINE = 'An engine runs a graph: Engine(graph, "runs.db").run(input, thread=...).'

ON_GRAPH = {
    **dict.fromkeys(["compile", "run", "invoke", "ainvoke", "stream", "astream"], _ON_AN_ENGINE),
    "set_entry_point": "Use add_edge(START, node).",
    "set_conditional_entry_point": "Use add_conditional_edges(START, route).",
    "set_finish_point": "Use add_edge(node, END).",
}
ON_ENGINE = {
    "invoke": "Use run(input, thread=...), and resume(result, answer) after a question.",
    "ainvoke": "Use run(input, thread=...) of an AsyncEngine.",
    "astream": "Use stream(input, thread=...) of an AsyncEngine.",
    "get_state": "Use state(thread).",
    **dict.fromkeys(["history", "get_state_history"], "Use engine.log.history(thread)."),
}
IN_CALLS = {
    "config": "Name the thread with `thread`, and pass what nodes need as `context`.",
    "thread_id": "Name the thread with `thread`.",
    "recursion_limit": "Use `max_steps`.",
    "stream_mode": "A stream yields every kind of event. Pick yours by its class.",
}


def no_attribute(owner: object, name: str, signposts: dict[str, str]) -> AttributeError:
    """Python's own error for a missing attribute, with the way on if `signposts` has one."""
    message = f"{type(owner).__name__!r} object has no attribute {name!r}"
    if name in signposts:
        return AttributeError(f"{message}. {signposts[name]}", name=name, obj=None)
    return AttributeError(message, name=name, obj=owner)
