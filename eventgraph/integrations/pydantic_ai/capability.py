"""Each of an agent's operations as an effect of the running task.

pydantic-ai hands its backend every operation that touches the world, with a codec for the result.
A model request becomes a model call, a tool call an effect of the kind "tool", and any other, such
as listing an MCP server's tools, a plain effect. Only a tool call, an event handler, a workspace
call or a capability's own operation can have acted, so only those are in doubt after a crash.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Literal

from pydantic_ai import durable_exec as durable
from pydantic_ai.agent import EventStreamHandler
from pydantic_ai.models import Model
from pydantic_ai.tools import AgentDepsT
from pydantic_ai.toolsets import FunctionToolset

from eventgraph.core.codec.untyped import SHOWN
from eventgraph.core.codec.wire import Mismatch
from eventgraph.core.errors import EffectChanged
from eventgraph.core.events import EffectKind
from eventgraph.engine.context import Context, effect_call
from eventgraph.engine.current import current_context, watch_threads
from eventgraph.engine.outcomes import Halt
from eventgraph.integrations.prompts import model_call
from eventgraph.integrations.pydantic_ai.messages import (
    as_reply,
    as_request,
    comparable,
    response_data,
    without_stamps,
)
from eventgraph.models.messages import Reply
from eventgraph.workflows.steps import is_step

_Operation = durable.DurableOperation[Any, Any, Any]
_ToolCall = durable.ToolsetCallToolParams | durable.DynamicToolsetCallToolParams

_METADATA_KEY = "eventgraph"
_WHOLE_OUTCOME = "pydantic_ai"
"""The one key of a tool's logged result that is more than a value, such as a `ModelRetry`."""
_MAY_ACT = durable.CapabilityOperationId | durable.EventStreamHandlerId


class Durability(durable.BaseDurabilityCapability[AgentDepsT]):
    """Logs an agent's model requests and tool calls, with their arguments and results.

    Outside any run it changes nothing. A tool that is safe to run twice says so with
    `metadata={"eventgraph": {"repeatable": True}}`, or by being such a step.
    """

    engine_spec: ClassVar = durable.DurabilityEngineSpec(
        engine_name="eventgraph",
        durable_unit_noun="effect",
        durable_container_noun="workflow",
        codec=durable.JSON_CODEC,
        control_flow_error_types=(Halt,),
        nondeterminism_error_types=(EffectChanged,),
    )

    def __init__(
        self,
        *,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
        name: str = "agent",
    ) -> None:
        """The arguments are pydantic-ai's own. Effects match by arguments, so names may repeat."""
        super().__init__(models=models, event_stream_handler=event_stream_handler, name=name)
        watch_threads()

    @property
    def in_durable_context(self) -> bool:
        return current_context() is not None

    def get_durable_operation_backend(self) -> durable.DurableOperationBackend[None]:
        return _EffectBackend(durable.JournalOperationNamer(self.name))


class _EffectBackend(durable.DurableOperationBackend[None]):
    def __init__(self, namer: durable.DurableOperationNamer) -> None:
        self._namer = namer

    def bind(self, operation: _Operation) -> "_BoundOperation":
        return _BoundOperation(operation, self._namer.operation_name(operation.operation_id))

    def config_for_tool(
        self, operation: _Operation, *, tool: object | None, tool_name: str
    ) -> Literal[False] | None:
        return None

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()


class _BoundOperation(durable.BoundDurableOperation[Any, Any, Any]):
    def __init__(self, operation: _Operation, name: str) -> None:
        self._operation, self._name = operation, name

    @property
    def operation(self) -> _Operation:
        return self._operation

    async def __call__(self, params: Any, *, config: object | None = None) -> Any:
        ctx, id = current_context(), self._operation.operation_id
        if ctx is None or (isinstance(id, durable.ToolsetCallToolId) and _calls_step(params)):
            return await self._handle(params)
        if isinstance(id, durable.ModelRequestId):
            data = await self._ask_model(ctx, id, params)
        elif isinstance(id, durable.ToolsetCallToolId):
            data = await self._call_tool(ctx, params)
        else:
            run, arguments = partial(self._result_data, params), _arguments_of(params)
            repeatable = not isinstance(id, _MAY_ACT)
            data = await _effect(ctx, "plain", self._name, run, arguments, repeatable=repeatable)
        return self._operation.result_codec.load(data)

    async def _handle(self, params: Any) -> Any:
        with durable.durable_unit_scope():
            return await self._operation.handler(params)

    async def _result_data(self, params: Any) -> Any:
        return self._operation.result_codec.dump(await self._handle(params))

    async def _ask_model(
        self, ctx: Context, id: durable.ModelRequestId, params: durable.ModelRequestParams
    ) -> Any:
        async def ask(**_logged: Any) -> Reply:
            return as_reply(await self._result_data(params))

        call = model_call(ctx, ask, as_request(id.model_name, params))
        return response_data(await call.aperform())

    async def _call_tool(self, ctx: Context, call: _ToolCall) -> Any:
        """The result is the tool's own value, which is what a person answers or stubs."""

        async def run() -> Any:
            match outcome := await self._result_data(call):
                case {"kind": "tool_return", "result": value, **rest} if not any(rest.values()):
                    if not _is_whole_outcome(value):
                        return value
            return {_WHOLE_OUTCOME: outcome}

        key, arguments = f"tool:{call.name}", _storable(call.tool_args)
        result = await _effect(ctx, "tool", key, run, arguments, repeatable=_is_repeatable(call))
        if _is_whole_outcome(result):
            return result[_WHOLE_OUTCOME]
        return {"kind": "tool_return", "result": result}


async def _effect(
    ctx: Context,
    kind: EffectKind,
    key: str,
    run: Callable[[], Awaitable[Any]],
    arguments: dict[str, Any],
    *,
    repeatable: bool,
) -> Any:
    async def function(**_logged: Any) -> Any:
        return await run()

    return await effect_call(ctx, kind, key, function, arguments, repeatable, Any).aperform()


def _storable(arguments: dict[str, Any]) -> dict[str, Any]:
    """As they are if the log can hold them, since JSON would give a set an arbitrary order."""
    try:
        SHOWN.encode(arguments)
    except Mismatch:
        return comparable(arguments)
    return arguments


def _is_whole_outcome(result: object) -> bool:
    return isinstance(result, dict) and result.keys() == {_WHOLE_OUTCOME}


def _calls_step(call: _ToolCall) -> bool:
    """A tool that is a step logs itself, with its own options."""
    toolset = (
        call.tool.toolset if isinstance(call, durable.ToolsetCallToolParams) and call.tool else None
    )
    tool = toolset.tools.get(call.name) if isinstance(toolset, FunctionToolset) else None
    return tool is not None and is_step(tool.function)


def _is_repeatable(call: _ToolCall) -> bool:
    if isinstance(call, durable.ToolsetCallToolParams):
        definition = call.tool.tool_def if call.tool else None
    else:
        definition = call.tool_def
    metadata = (definition.metadata if definition else None) or {}
    return metadata.get(_METADATA_KEY) == {"repeatable": True}


def _arguments_of(params: object) -> dict[str, Any]:
    """Never the run context, whose dependencies may hold secrets."""
    match params:
        case durable.ToolsetCallToolParams() | durable.DynamicToolsetCallToolParams():
            arguments: dict[str, Any] = {"tool": params.name, "arguments": params.tool_args}
        case durable.CapabilityOperationParams():
            arguments = params.arguments
        case durable.EventStreamHandlerParams():
            arguments = {"event": params.event}
        case durable.WorkspaceCallParams():
            arguments = {"call": params.call}
        case durable.ModelRequestParams():
            arguments = {"messages": params.messages}
        case durable.ModelCompactMessagesParams():
            messages = params.request_context.messages
            arguments = {"messages": messages, "instructions": params.instructions}
        case _:
            arguments = {}
    return dict(without_stamps(comparable(arguments)))
