"""What users of LangGraph try first, and our spelling of each, for the errors that they then get.

Nothing here imports LangGraph. Its objects are known by the names of their modules.
"""

from collections.abc import Callable, Mapping
from functools import wraps
from inspect import iscoroutinefunction
from typing import Any, NoReturn, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
Hints = Mapping[str, str]


def _each(names: str, hint: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), hint)


_ON_AN_ENGINE = 'An engine runs a graph: Engine(graph, "runs.db").run(input, thread=...).'
_A_LOG = 'The log is the checkpointer: Engine(graph, "runs.db"), ":memory:" or a PostgreSQL URL.'
_CONFIG = "Name the thread with `thread`, and pass what nodes need as `context`."
_RESUME = "Answer a question with engine.resume(thread, answer)."
_MESSAGES = "Declare the key `messages: Messages`, which is in eventgraph.models."
_MEMORY = "Use ctx.memory, which is kept in the log."
_PROGRESS = "Use ctx.progress(value), which streams as a NodeProgress."
_BREAKPOINT = "Use add_node(name, f, interrupt_before=True), or interrupt_after=True."
_PARENT = "Leave `graph` out: a `goto` finds a node outside the subgraph by itself."
_BY_CLASS = "A stream yields every kind of event. Pick yours by its class, such as StepCompleted."
_DRAW = "Use eventgraph.debug.to_mermaid(graph), or `eventgraph draw`."
_FAILURE = "Use `on_error`."
_EFFECT = "Use ctx.effect(key, function, ...), whose result is logged."
_STEPS = "Use `max_steps`. At the limit the thread pauses with the status `step_limit`."

IMPORT_HINTS = {
    **_each("StateGraph MessageGraph", "Use Graph."),
    **_each("CompiledStateGraph Pregel", _ON_AN_ENGINE),
    **_each("MessagesState add_messages", _MESSAGES),
    **_each("InMemorySaver MemorySaver SqliteSaver AsyncSqliteSaver PostgresSaver", _A_LOG),
    **_each("InMemoryStore BaseStore InjectedStore get_store", _MEMORY),
    **_each("StreamWriter get_stream_writer", _PROGRESS),
    **_each("Runtime RunnableConfig ToolRuntime", "Use Context."),
    **_each("get_runtime get_config", "Use current_context()."),
    **_each("GraphRecursionError RemainingSteps IsLastStep", _STEPS),
    **_each("GraphInterrupt NodeInterrupt", "Ask with interrupt(question)."),
    **_each(
        "HumanMessage AIMessage SystemMessage ToolMessage BaseMessage AnyMessage",
        "Use Message(role, content), which is in eventgraph.models.",
    ),
    "RemoveMessage": "Write Replace(messages), with those that stay.",
    "RetryPolicy": "Use Retry.",
    "TimeoutPolicy": "Use add_node(name, f, timeout=seconds).",
    "CachePolicy": _EFFECT,
    "Overwrite": "Use Replace.",
    "StateSnapshot": "Use ThreadState.",
    "InvalidUpdateError": "Use InvalidValue.",
    "NodeTimeoutError": "Use NodeTimeout.",
    "entrypoint": "Use @workflow.",
    "task": "Use @step.",
    "InjectedState": "A tool takes `ctx: Context`, and reads ctx.state.",
    "ToolNode": "It is in eventgraph.agents.",
    "tools_condition": "Use has_tool_calls, which is in eventgraph.agents.",
    **_each(
        "create_agent create_react_agent", "Use create_react_graph, which is in eventgraph.agents."
    ),
}

# By attribute.

GRAPH_HINTS = {
    **_each("compile run invoke ainvoke stream astream", _ON_AN_ENGINE),
    "set_entry_point": "Use add_edge(START, node).",
    "set_conditional_entry_point": "Use add_conditional_edges(START, route).",
    "set_finish_point": "Use add_edge(node, END).",
    "add_sequence": "Use add_node(f) for each, and add_edge(a, b) between them.",
    "set_node_defaults": "Give each add_node(name, f, retry=..., timeout=...) its own.",
    "validate": 'Engine(graph, ":memory:") checks it.',
    "get_graph": _DRAW,
}
ENGINE_HINTS = {
    "invoke": "Use run(input, thread=...), and resume(result, answer) after a question.",
    "ainvoke": "Use run(input, thread=...) of an AsyncEngine.",
    **_each("astream astream_events", "Use stream(input, thread=...) of an AsyncEngine."),
    "stream_events": "Use stream(input, thread=...).",
    **_each("batch abatch", "Use submit(input, thread=...) for each, and a Worker."),
    **_each("get_state aget_state", "Use state(thread)."),
    **_each("history get_state_history aget_state_history", "Use engine.log.history(thread)."),
    **_each("aupdate_state bulk_update_state", "Use update_state(thread, values)."),
    **_each("get_graph aget_graph", _DRAW),
    "checkpointer": "Use engine.log.",
    "with_config": "Use the keywords of each call, as in run(input, thread=..., context=...).",
}
CONTEXT_HINTS = {
    **_each("get configurable", "It is no config. Use ctx.thread, and ctx.context for the rest."),
    "store": _MEMORY,
    "stream_writer": _PROGRESS,
    "execution_info": "Use ctx.thread, ctx.step, ctx.node and ctx.attempt.",
}
RESULT_HINTS = {
    **_each("get items keys value", "The state is its `values`."),
    **_each("result final_output", 'What a workflow returned is values["result"].'),
    **_each("next tasks", "Use `next_nodes`, and `interrupts` for the open questions."),
    **_each("config parent_config", "Use `thread` and `checkpoint_id`."),
}
EVENT_HINTS = _each("get items keys values", f"An event is no dict. {_BY_CLASS} Read its `state`.")
MESSAGE_HINTS = {
    "type": "Use `role`.",
    "text": "Use `content`.",
    "pretty_print": "Use print(message.role, message.content).",
    "args": "Use `arguments`.",
}

# By parameter.

GRAPH_KEYWORDS = {
    "state_schema": "Give the schema first, as in Graph(State).",
    **_each("context_schema config_schema", "Leave it out. A call's `context` is ctx.context."),
    **_each("input_schema input", "Leave it out. An input may write any channels."),
    **_each("output_schema output", "Leave it out, or use `outputs`."),
}
NODE_KEYWORDS = {
    **_each("node action", "Use add_node(name, f), or add_node(f)."),
    "retry_policy": "Use retry=Retry(tries=3).",
    "cache_policy": _EFFECT,
    "error_handler": _FAILURE,
    "destinations": "Leave it out. A `goto` may lead to any node.",
    **_each("metadata trace_policy", "Leave it out."),
    "input_schema": "Leave it out. A node sees every channel, so declare its keys in the graph's.",
}
EDGE_KEYWORDS = {
    **_each("start_key end_key", "Use add_edge(source, target)."),
    "path": "Use add_conditional_edges(source, route, routes).",
}
RETRY_KEYWORDS = {
    "max_attempts": "Use `tries`.",
    "initial_interval": "Use `pause`.",
    "backoff_factor": "Use `factor`.",
    "max_interval": "Use `max_pause`.",
    "retry_on": "Use `when`.",
    "jitter": "Leave it out.",
}
STEP_KEYWORDS = {
    **_each(
        "approval needs_approval requires_approval",
        'Ask in the function, as in `if eventgraph.interrupt("Pay?", returns=bool):`.',
    ),
    "returns": "Give the function a return hint.",
}
COMMAND_KEYWORDS = {"resume": _RESUME, "graph": _PARENT, "arg": "Use Send(node, input)."}
COMMAND_HINTS = {"PARENT": _PARENT}
CALL_KEYWORDS = {
    **_each("config configurable", _CONFIG),
    "thread_id": "Name the thread with `thread`.",
    "recursion_limit": _STEPS,
    **_each("stream_mode version print_mode debug", _BY_CLASS),
    "subgraphs": "Leave it out. A stream has each SubgraphEvent, and a question has its `path`.",
    "output_keys": "Pick them from the result's `values`.",
    "durability": 'Give it to the engine, as in Engine(graph, log, durability="normal").',
    "as_node": "Leave it out. An update does not change which nodes run next.",
    **_each("interrupt_before interrupt_after", _BREAKPOINT),
}
ENGINE_KEYWORDS = {
    "checkpointer": _A_LOG,
    "store": _MEMORY,
    "name": "Use Graph(schema, name=...).",
    **_each("interrupt_before interrupt_after", _BREAKPOINT),
}
NODE_PARAMETERS = {
    "writer": _PROGRESS,
    "store": _MEMORY,
    **_each("config runtime", "Use ctx.thread, and ctx.context for what the call passed."),
}

_OBJECTS = {
    **IMPORT_HINTS,
    **_each("Command Send", "Import it from eventgraph."),
    **_each(
        "StateGraph CompiledStateGraph Pregel",
        "Build a Graph, or run the compiled one with eventgraph.integrations.langgraph.host.",
    ),
}


def object_hint(value: object) -> str:
    """For an object of LangGraph, a sentence after a space. For any other, nothing."""
    kind = type(value)
    if not kind.__module__.startswith("langgraph.") or kind.__name__ not in _OBJECTS:
        return ""
    hint = _OBJECTS[kind.__name__] if getattr(value, "resume", None) is None else _RESUME
    return f" This {kind.__name__} is LangGraph's. {hint}"


def config_hint(value: object) -> str:
    """The same, for a dict that was given in place of a thread."""
    is_config = isinstance(value, Mapping) and "configurable" in value
    return f" There is no config. {_CONFIG}" if is_config else ""


def error_hint(error: BaseException) -> str:
    """The same, for what LangGraph's own functions raise in a node of ours."""
    if isinstance(error, RuntimeError) and "outside of a runnable context" in str(error.args):
        return " In place of LangGraph's functions, use ctx.interrupt, ctx.progress or ctx.context."
    return ""


def no_attribute(owner: object, name: str, hints: Hints) -> AttributeError:
    """Python's own error for a missing attribute, with the way on if `hints` has one."""
    message = f"{type(owner).__name__!r} object has no attribute {name!r}"
    if name in hints:
        return AttributeError(f"{message}. {hints[name]}", name=name, obj=None)
    return AttributeError(message, name=name, obj=owner)


def hinting(hints: Hints) -> Callable[[object, str], NoReturn]:
    """A `__getattr__`. Hide it from type checkers, to which it says that every name exists."""

    def missing(owner: object, name: str) -> NoReturn:
        raise no_attribute(owner, name, hints)

    return missing


def no_name(module: str, name: str, hints: Hints = IMPORT_HINTS) -> Exception:
    """For a module's `__getattr__`. An import would drop the message of an `AttributeError`."""
    if name in hints:
        return ImportError(f"{module} has no {name!r}. {hints[name]}")
    return AttributeError(f"module {module!r} has no attribute {name!r}")


def check_keywords(given: Mapping[str, object], hints: Hints) -> None:
    for name in given:
        if name in hints:
            raise TypeError(f"Unexpected keyword argument {name!r}. {hints[name]}")


def with_hints(hints: Hints) -> Callable[[F], F]:
    """Decorates a method, which then refuses these keywords, and a config, with the way on."""

    def check(args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        check_keywords(kwargs, hints)
        if hints is CALL_KEYWORDS and len(args) > 2 and (hint := config_hint(args[2])):
            raise TypeError(f"Unexpected second argument.{hint}")

    def decorate(method: F) -> F:
        def call(*args: Any, **kwargs: Any) -> Any:
            check(args, kwargs)
            return method(*args, **kwargs)

        async def acall(*args: Any, **kwargs: Any) -> Any:
            return await call(*args, **kwargs)

        return cast(F, wraps(method)(acall if iscoroutinefunction(method) else call))

    return decorate
